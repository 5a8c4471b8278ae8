"""The study that deletes a photo's concepts in the order of each ranking."""

import random
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from xaibook import settings
from xaibook.datasets.sample import Dataset
from xaibook.experiments.parts import PartResult, batch_size, in_parts, joined, split
from xaibook.experiments.studies import Outcome, StudyLoader
from xaibook.papers.fact.baselines import saliency, sobol
from xaibook.papers.fact.bcos_study import drawn
from xaibook.papers.fact.dictionary_study import OnBackbone, from_cache
from xaibook.papers.fact.measures import deletion_logits
from xaibook.papers.fact.traces import Fact
from xaibook.seeding import derive_seed, global_seed

PART = 4  # photos: each takes hundreds of passes, or with Sobol's ranking thousands


@dataclass(frozen=True, kw_only=True)
class DeletionStudy(OnBackbone):
    """The `curves` of the predicted logit and of accuracy. Where they are `spared`, the concepts that are
    active on every test photo are never deleted.

    Attributes:
        n: Photos.
        n_sobol: How many of them also get Sobol's ranking.
        designs: Sobol's passes for each active concept.
        steps: Points on a curve, after the intact one.
    """

    kind = "concept_deletion"
    version = 3
    n: int
    n_sobol: settings.ZeroOrMore
    designs: int = 32
    steps: int = 20

    def run(self, device: torch.device) -> Outcome:
        data = self.bcos().photos()[: self.n]
        return Outcome(self._tables(from_cache(device), data, data.ids[: self.n_sobol], device))

    def recheck(
        self, recorded: StudyLoader, photos: int, draws: random.Random, device: torch.device
    ) -> dict[str, pd.DataFrame]:
        """All but Sobol's curves, which take thousands of passes a photo."""
        return self._tables(recorded, drawn(self.bcos().photos(), recorded(self), photos, draws), [], device)

    def _tables(
        self, find: StudyLoader, data: Dataset, with_sobol: list[str], device: torch.device
    ) -> dict[str, pd.DataFrame]:
        classes = find(self.bcos()).facts["classes"]
        always = (find(self.trained()).tables["concepts"]["active"] == 1).tolist()
        work = partial(self._curves, torch.tensor(classes), torch.tensor(always))
        jobs = [(some, [name for name in some.ids if name in with_sobol]) for some in split(data, PART)]
        return {
            "curves": joined(
                in_parts("Deleting concepts", work, self.fact(find, device), jobs, device), "curves"
            )
        }

    @torch.no_grad()
    def _curves(
        self,
        classes: Tensor,
        always: Tensor,
        model: Fact,
        data: Dataset,
        with_sobol: list[str],
        device: torch.device,
    ) -> PartResult:
        parts, always, size = [], always.to(device), batch_size()
        for sample in data:
            codes = model.codes(sample.image[None].to(device))
            target, seed = int(model.logits(codes).argmax()), derive_seed(self.seed, sample.id, "deletion")
            shares, codes = model.contributions(codes, [target])[0], codes[0]
            rankings = {
                "contribution": shares,
                "magnitude": shares.abs(),
                "saliency": saliency(model, codes, target),
                "random": torch.zeros_like(shares),  # all tied
            }
            if sample.id in with_sobol:
                rankings["sobol"] = sobol(model, codes, target, self.designs, seed, size)
            active = codes.flatten(1).any(1)
            for name, importance in rankings.items():
                for spared in (False, True):
                    with global_seed(seed):
                        removable = active & ~always if spared else active
                        logits = deletion_logits(model, codes, importance, removable, self.steps, size).cpu()
                    best = logits == logits.amax(1, keepdim=True)  # with no concept left, all classes tie
                    curve = {
                        "step": range(self.steps + 1),
                        "logit": logits[:, target].numpy(),
                        "correct": ((best & (classes == sample.label)).sum(1) / best.sum(1)).numpy(),
                    }
                    parts.append(
                        pd.DataFrame({"sample": sample.id, "ranking": name, "spared": spared, **curve})
                    )
        return {"curves": pd.concat(parts, ignore_index=True)}
