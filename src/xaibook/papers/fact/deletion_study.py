"""The study that deletes an image's concepts in the order of each ranking."""

from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from xaibook import settings
from xaibook.datasets.sample import Dataset
from xaibook.experiments.context import Context, Recheck
from xaibook.experiments.parts import in_parts, joined, split
from xaibook.experiments.studies import Outcome, Tables
from xaibook.papers.fact.baselines import saliency, sobol
from xaibook.papers.fact.dictionary_study import OnBackbone
from xaibook.papers.fact.measures import deletion_logits
from xaibook.papers.fact.traces import Fact
from xaibook.seeding import derive_seed, global_seed
from xaibook.store.snapshots import PartResult

PART_SIZE = 4  # images: each takes hundreds of passes, or with Sobol's ranking thousands


@dataclass(frozen=True, kw_only=True)
class DeletionStudy(OnBackbone):
    """The `curves` of the predicted logit and of accuracy. Where they are `spared`, the concepts that are
    active on every test image are never deleted.

    Attributes:
        n: The number of images.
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

    def run(self, context: Context) -> Outcome:
        data = self.bcos().photos(context)[: self.n]
        return Outcome(self._tables(data, data.ids[: self.n_sobol], context))

    def recheck(self, context: Recheck) -> Tables:
        """Recompute all but Sobol's curves, which take thousands of passes for an image."""
        recorded = context.outcome(self).tables["curves"]["sample"]
        return self._tables(context.sample(self.bcos().photos(context), recorded), [], context)

    def _tables(self, data: Dataset, with_sobol: list[str], context: Context) -> Tables:
        classes = context.outcome(self.bcos()).facts["classes"]
        always_active = (context.outcome(self.sae()).tables["concepts"]["active"] == 1).tolist()
        work = partial(self._curves, torch.tensor(classes), torch.tensor(always_active))
        parts = [(part, [name for name in part.ids if name in with_sobol]) for part in split(data, PART_SIZE)]
        results = in_parts("Deleting concepts", work, self.fact(context), parts, context)
        return {"curves": joined(results, "curves")}

    @torch.no_grad()
    def _curves(
        self,
        classes: Tensor,
        always_active: Tensor,
        model: Fact,
        data: Dataset,
        with_sobol: list[str],
        context: Context,
    ) -> PartResult:
        size = context.batch_size
        curves = []
        for sample in data:
            codes = model.codes(sample.image[None].to(context.device))
            target = int(model.logits(codes).argmax())
            seed = derive_seed(self.seed, sample.id, "deletion")
            shares = model.contributions(codes, [target])[0]
            codes = codes[0]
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
                        removable = active & ~always_active.to(context.device) if spared else active
                        logits = deletion_logits(model, codes, importance, removable, self.steps, size).cpu()
                    best = logits == logits.amax(1, keepdim=True)  # with no concept left, all classes tie
                    curve = {
                        "step": range(self.steps + 1),
                        "logit": logits[:, target].numpy(),
                        "correct": ((best & (classes == sample.label)).sum(1) / best.sum(1)).numpy(),
                    }
                    curves.append(
                        pd.DataFrame({"sample": sample.id, "ranking": name, "spared": spared, **curve})
                    )
        return {"curves": pd.concat(curves, ignore_index=True)}
