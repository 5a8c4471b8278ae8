"""Networks: how they load, and where their layers, tokens and attention are."""
