"""The studies of a trained SAE's concepts: deleting them, naming them, and timing them."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from timm.data import ImageNetInfo
from torch import Tensor

from xaibook import settings
from xaibook.datasets.sample import Dataset
from xaibook.errors import InputError
from xaibook.experiments.context import BATCH, Context, Recheck, in_parts, joined, resumed, split
from xaibook.experiments.studies import Outcome, Tables
from xaibook.models.devices import synchronise
from xaibook.models.loading import load_model
from xaibook.papers.fact.baselines import saliency, sobol
from xaibook.papers.fact.bcos_study import batches, map_batches, map_in_parts
from xaibook.papers.fact.dictionary_study import OnBackbone
from xaibook.papers.fact.measures import (
    LEAST_IMAGES,
    clip_describer,
    deletion_logits,
    is_clip,
    top_images,
    word_scores,
)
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


SHOWN = 5  # top images of each concept


@dataclass(frozen=True, kw_only=True)
class NamingStudy(OnBackbone):
    """The top `photos` and three best `words` of each concept that fires on `top` images.

    A name's `fit` is the namer's mean probability of its first word on those images.

    Attributes:
        namer: A CLIP from transformers, with "clip" in its name. Any other name is an ImageNet classifier,
            whose softmax stands in for it.
        words: CLIP's vocabulary, if not ImageNet's class names.
        top: The images from which a concept is named.
        side: The size at which the namer sees them.
        data: A data set to search in place of the test images. A concept fires on one of its images only if
            it is as strong there as on one of the test images that C² would score.
    """

    kind = "naming"
    version = 4
    namer: str
    words: Sequence[str] | None = None
    top: int = 100
    side: int = 224
    data: str | None = None

    def datasets(self, context: Context) -> Sequence[Dataset]:
        return [*super().datasets(context), *([self.photos(context)] if self.data else [])]

    def photos(self, context: Context, size: int | None = None) -> Dataset:
        if self.data:
            return context.dataset(self.data, size=size or self.bcos().size)
        return self.bcos().photos(context, size=size)

    def run(self, context: Context) -> Outcome:
        data = self.photos(context)
        words, describe = self._describer(context)
        activate = partial(map_in_parts, "Activating concepts", Fact.activations, self.fact(context))
        activations = activate(data, context)[0]
        if self.data:
            usual = activate(self.bcos().photos(context), context)[0].T
            least = [
                own[top].min() if len(top := top_images(own)) >= LEAST_IMAGES else torch.inf for own in usual
            ]
            activations = activations * (activations >= torch.tensor(least))
        named = ((activations > 0).sum(0) >= self.top).nonzero()[:, 0]
        if not len(named):
            raise InputError(f"No concept is active on {self.top} images. Name concepts from fewer.")

        def describe_part(part: Dataset) -> PartResult:
            return {"words": map_batches(describe, part, context)[0]}

        parts = split(self.photos(context, self.side))
        descriptions = torch.cat(
            [resumed(part.ids, partial(describe_part, part), context)["words"] for part in parts]
        )
        best = word_scores(activations[:, named], descriptions, self.top).topk(min(3, len(words))).indices
        tops = activations[:, named].topk(self.top, 0).indices.T
        rows = [
            [data.ids[i], concept, float(activations[i, concept])]
            for concept, top in zip(named.tolist(), tops, strict=True)
            for i in top[:SHOWN]
        ]
        names = {
            "concept": named.numpy(),
            "words": [", ".join(words[i] for i in row) for row in best],
            "fit": descriptions[tops, best[:, :1]].mean(1).numpy(),
        }
        listed = pd.DataFrame(rows, columns=["sample", "concept", "activation"])
        return Outcome({"photos": listed, "words": pd.DataFrame(names)})

    def recheck(self, context: Recheck) -> Tables:
        """Recompute the activations alone, since a name depends on every image."""
        rows = context.outcome(self).tables["photos"]
        data = context.sample(self.photos(context), rows["sample"])
        activations = map_batches(self.fact(context).activations, data, context)[0]
        rows = rows[rows["sample"].isin(data.ids)]
        fresh = [float(activations[data.ids.index(row.sample), row.concept]) for row in rows.itertuples()]
        return {"photos": rows.assign(activation=fresh)}

    def _describer(self, context: Context) -> tuple[Sequence[str], Callable[[Tensor], Tensor]]:
        words = self.words or [text.split(",")[0] for text in ImageNetInfo().label_descriptions()]
        if is_clip(self.namer):
            return words, clip_describer(self.namer, words, context.device)
        if self.words:
            raise InputError(f"{self.namer} knows only ImageNet's classes. Name a CLIP to use other words.")
        classifier = load_model(self.namer).to(context.device)
        return words, lambda images: classifier(images).softmax(1)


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
