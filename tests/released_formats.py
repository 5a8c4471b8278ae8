"""What the files in released/ hold. They were written by version 0.1.0 (commit 6e11dc3): never rewrite them.

To keep a later release's formats, run this file with that release and an empty folder as XAIBOOK_CACHE.
"""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from torch import nn

import xaibook as xb
from xaibook import paths
from xaibook.datasets.wm811k_pickle import converted
from xaibook.experiments.context import Context
from xaibook.experiments.studies import Outcome, Study
from xaibook.models.model import Model
from xaibook.store.recording import Recording
from xaibook.store.snapshots import Snapshots

FOLDER = Path(__file__).with_name("released")
PICKLE = Path(__file__).parent / "datasets/pickles/python3-pandas1.5.pkl"
STATE = {"weights": torch.arange(6.0).view(2, 3), "history": [0.5, 0.25]}
TABLE = pd.DataFrame({"name": ["é", None], "count": [1, 2], "value": [0.1, float("nan")]})


def pattern(*shape, step):
    """Sixteenths, which are the same bits on every machine."""
    return (torch.arange(torch.Size(shape).numel()) * step % 17 / 16).view(shape)


def model():
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 2))
    network.load_state_dict({"1.weight": (pattern(2, 768, step=3) - 0.5) / 8, "1.bias": torch.zeros(2)})
    return Model(network.eval(), "linear")


def samples():
    mask = pattern(16, 16, step=1) > 0.5
    return [
        xb.Sample(f"s{i}", pattern(3, 16, 16, step=i + 2), mask=mask if i < 3 else None) for i in range(4)
    ]


def audit(network):
    metrics = ["ebpg", "deletion"]
    return xb.audit(network, ["saliency", "random"], metrics, samples(), curves=True, progress=False)


def audit_report(network):
    return xb.audit_report(network, samples()[:2], methods="saliency", metrics="ebpg", progress=False)


@dataclass(frozen=True, kw_only=True)
class Constant(Study):
    __module__ = "xaibook.papers"  # as one of the package's own, whose code is no part of its key
    kind = "constant"
    version = 1

    def datasets(self, context):
        return []

    def run(self, *_):
        return Outcome({"rows": TABLE}, {"answer": 42}, b"weights")


if __name__ == "__main__":
    audit(model()).to_json(paths.cache_dir() / "audit.json", orient="records", double_precision=15)
    audit_report(model())
    Snapshots("released", 0).save(7, STATE)
    Context(torch.device("cpu")).outcome(Constant())
    converted(PICKLE)
    Recording({}, {"rows": TABLE}, [{"id": "1a"}], {"a.bin": b"\0"}).write(paths.cache_dir() / "recording-v1")
