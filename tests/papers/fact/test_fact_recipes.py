from types import SimpleNamespace

from xaibook.papers.fact.recipes import FactStudies
from xaibook.publish.notebooks import chapters


def studies(accuracies, **changes):
    """With a stand-in for the chapter, whose SAEs have these held-out accuracies by size and rate."""

    def study(kind, dictionary, **_):
        return SimpleNamespace(facts={"held_out": accuracies[dictionary["size"], dictionary["rate"]]})

    values = chapters()["fact"].resolve({"sizes": [64, 64, 64], "rate": 0.003} | changes).values
    chapter = SimpleNamespace(parameters=SimpleNamespace(**values), study=study, choose=lambda *_: 16)
    return FactStudies(chapter)


def chosen(settings):
    return settings["dictionary"]["size"], settings["dictionary"]["rate"]


def test_a_sweep_chooses_the_size_and_then_the_rate_and_every_seed_takes_them():
    swept = studies({(32, 0.003): 0.5, (64, 0.003): 0.6, (64, 0.001): 0.7})
    seeds = swept.seeds("layer3")
    assert [chosen(settings) for settings in seeds] == [(64, 0.001)] * 3
    assert [settings["dictionary"].get("start") for settings in seeds] == [None, 1, 2]


def test_a_tie_goes_to_the_smaller_sae_and_with_no_sweep_nothing_is_trained():
    assert chosen(studies({(32, 0.003): 0.5, (64, 0.003): 0.5, (32, 0.001): 0.4}).sae("layer3")) == (
        32,
        0.003,
    )
    assert chosen(studies({}, sweep=False).sae("layer3")) == (64, 0.003)
    assert chosen(studies({}, held_out=0).sae("layer3")) == (64, 0.003)
