"""Concepts inside a trained network: dictionaries, their traces, and the baselines beside them."""
