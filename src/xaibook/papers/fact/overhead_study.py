"""The study that times FaCT beside the networks that it is made from."""

import random
import time
from dataclasses import dataclass

import pandas as pd
import torch

from xaibook.experiments.context import BATCH, Context
from xaibook.experiments.studies import Outcome
from xaibook.models.devices import synchronise
from xaibook.papers.fact.dictionary_study import OnBackbone
from xaibook.papers.fact.passes import batches


@dataclass(frozen=True, kw_only=True)
class OverheadStudy(OnBackbone):
    """The `seconds` that each network takes for an image. A time belongs to its machine, and is not verified.

    The networks take turns on one batch, so that they share any load.
    """

    kind = "overhead"
    version = 3
    rounds: int = 20

    @torch.no_grad()
    def run(self, context: Context) -> Outcome:
        networks = {
            "standard": self.bcos().standard_model(context),
            "bcos": self.channels(context),
            "fact": self.fact(context),
        }
        images, _ = next(
            batches(self.bcos().photos(context), context, BATCH)
        )  # the size is part of what is measured
        rows = []
        for turn in range(self.rounds + 1):
            for name in random.Random(turn).sample(list(networks), len(networks)):
                synchronise(context.device)
                started = time.perf_counter()
                networks[name](images)
                synchronise(context.device)
                if turn:  # the first warms up
                    rows.append([turn, name, (time.perf_counter() - started) / len(images)])
        return Outcome({"times": pd.DataFrame(rows, columns=["round", "network", "seconds"])})
