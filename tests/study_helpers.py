"""Small studies of every kind. As a program, it runs some and kills itself after so many parts."""

import os
import random
import signal
import sys

import pandas as pd
import torch

from xaibook import papers
from xaibook.experiments import context
from xaibook.experiments.context import Context, Recheck
from xaibook.experiments.runs import LiveRun
from xaibook.experiments.studies import make_study
from xaibook.store.snapshots import PartCache

papers.load()
CPU = torch.device("cpu")
ENCODER = "resnet18.a1_in1k"
BACKBONE = {"network": "bcos_resnet18", "data": "planted", "n_train": 10, "n_test": 12, "pretrained": False}
AT = {"backbone": BACKBONE, "layer": "layer2", "dictionary": {"size": 16, "k": 2, "steps": 8, "held_out": 2}}
JUDGED = {"concepts": 3, "encoders": [ENCODER], "side": 64}
BY_CLASS = {"backbone": BACKBONE | {"n_test": 42}, "craft_photos": 1, **JUDGED}  # two classes have five
TRIAL = {"maps": [["saliency", {}], ["mask", {}]], "metrics": [["ebpg", {}]], "n": 3, "n_train": 30}
STUDIES = {
    "bcos": make_study("bcos", BACKBONE),
    "dictionary": make_study("dictionary", AT),
    "fact": make_study("consistency", AT | JUDGED | {"source": "fact"}),
    "crp": make_study("consistency", {"backbone": BACKBONE, "source": "crp", **JUDGED}),
    "craft": make_study("consistency", BY_CLASS | {"source": "craft"}),
    "class_marker": make_study("consistency", BY_CLASS | {"source": "class_marker"}),
    "deletion": make_study("concept_deletion", AT | {"n": 2, "n_sobol": 1, "designs": 2, "steps": 2}),
    "naming": make_study("naming", AT | {"namer": ENCODER, "top": 2, "side": 64}),
    "trial": make_study("metric_trial", TRIAL),
}


def outcomes(*names, batch_size=16, scheduler=None):
    live = LiveRun("cpu", batch_size, scheduler)
    return [live.study(STUDIES[name], keep=False) for name in names]


def cached(study, device=CPU):
    return Context(device, progress=False).outcome(study)


def uncached(study, device=CPU):
    return study.run(Context(device))


def rechecking(count, *recorded):
    return Recheck(CPU, recorded={x.study.key(): x for x in recorded}, count=count, draws=random.Random(0))


def assert_same(found, expected, tolerance=1e-3):
    for one, other in zip(found, expected, strict=True):
        assert one.tables.keys() == other.tables.keys()
        for title, table in one.tables.items():
            pd.testing.assert_frame_equal(table, other.tables[title], atol=tolerance, rtol=tolerance)


if __name__ == "__main__":
    context.PART_SIZE, saved, save = 4, [], PartCache.save

    def fatal(*given):
        saved.append(save(*given))
        if len(saved) == int(sys.argv[1]):
            os.kill(os.getpid(), signal.SIGKILL)

    PartCache.save = fatal
    outcomes(*sys.argv[2:])
