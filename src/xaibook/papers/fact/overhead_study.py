"""The study that times FaCT beside the networks that it is made from."""

import random
import time
from dataclasses import dataclass

import pandas as pd
import torch

from xaibook.experiments.parts import BATCH
from xaibook.experiments.studies import Outcome, StudyLoader
from xaibook.models.devices import synchronise
from xaibook.papers.fact.dictionary_study import OnBackbone, from_cache
from xaibook.papers.fact.passes import batches
from xaibook.papers.fact.traces import Fact


@dataclass(frozen=True, kw_only=True)
class OverheadStudy(OnBackbone):
    """The `seconds` a photo of each network. They take turns on one batch, so that they share any load."""

    kind = "overhead"
    version = 3
    rounds: int = 20

    @torch.no_grad()
    def run(self, device: torch.device) -> Outcome:
        find, rows = from_cache(device), []
        networks = {
            "standard": self.bcos().standard_model(device),
            "bcos": Fact(find(self.bcos()).model(), self.layer).to(device),
            "fact": self.fact(find, device),
        }
        images, _ = next(batches(self.bcos().photos(), device, BATCH))  # the size is part of what is measured
        for turn in range(self.rounds + 1):
            for name in random.Random(turn).sample(list(networks), len(networks)):
                synchronise(device)
                started = time.perf_counter()
                networks[name](images)
                synchronise(device)
                if turn:  # the first warms up
                    rows.append([turn, name, (time.perf_counter() - started) / len(images)])
        return Outcome({"times": pd.DataFrame(rows, columns=["round", "network", "seconds"])})

    def recheck(
        self, recorded: StudyLoader, photos: int, draws: random.Random, device: torch.device
    ) -> dict[str, pd.DataFrame]:
        """Nothing: a time belongs to its machine."""
        return {}
