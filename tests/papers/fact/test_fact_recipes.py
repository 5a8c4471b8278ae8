from types import SimpleNamespace

import pandas as pd

from xaibook.papers.fact.recipes import FactStudies
from xaibook.publish.notebooks import chapters


def studies(accuracies, **changes):
    """With a stand-in for the chapter, whose SAEs have these accuracies and one concept that may be dead."""

    def study(kind, dictionary, **_):
        accuracy, active = accuracies[dictionary["size"], dictionary["rate"]]
        concepts = pd.DataFrame({"active": [1, active]})
        return SimpleNamespace(facts={"held_out": accuracy}, tables={"concepts": concepts})

    values = chapters()["fact"].resolve({"sizes": [64, 64, 64], "rate": 0.003} | changes).values
    chapter = SimpleNamespace(parameters=SimpleNamespace(**values), study=study, choose=lambda *_: 16)
    return FactStudies(chapter)


def chosen(settings):
    return settings["dictionary"]["size"], settings["dictionary"]["rate"]


def test_a_sweep_chooses_the_size_and_then_the_rate_and_every_seed_takes_them():
    swept = studies({(32, 0.003): (0.5, 1), (64, 0.003): (0.6, 0), (64, 0.001): (0.7, 0)})
    seeds = swept.seeds("layer3")
    assert [chosen(settings) for settings in seeds] == [(64, 0.001)] * 3
    assert [settings["dictionary"].get("start") for settings in seeds] == [None, 1, 2]


def test_among_close_saes_the_fewest_dead_concepts_win_and_other_studies_can_take_that_choice():
    swept = studies({(32, 0.003): (0.49, 1), (64, 0.003): (0.5, 0), (32, 0.001): (0.4, 1)})
    assert chosen(swept.sae("layer3")) == (32, 0.003)
    assert chosen(FactStudies(studies({}).chapter, like=swept).sae("layer3")) == (32, 0.003)


def test_with_no_sweep_nothing_is_trained():
    assert chosen(studies({}, sweep=False).sae("layer3")) == (64, 0.003)
    assert chosen(studies({}, held_out=0).sae("layer3")) == (64, 0.003)
