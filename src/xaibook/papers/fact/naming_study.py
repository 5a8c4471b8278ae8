"""The study that names an SAE's concepts, and lists their top images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from timm.data import ImageNetInfo
from torch import Tensor

from xaibook.datasets.sample import Dataset
from xaibook.errors import InputError
from xaibook.experiments.context import Context, Recheck
from xaibook.experiments.parts import resumed, split
from xaibook.experiments.studies import Outcome, Tables
from xaibook.models.loading import load_model
from xaibook.papers.fact.dictionary_study import OnBackbone
from xaibook.papers.fact.measures import clip_describer, is_clip, word_scores
from xaibook.papers.fact.passes import map_batches, map_in_parts
from xaibook.papers.fact.traces import Fact
from xaibook.store.snapshots import PartResult

SHOWN = 5  # top images of each concept


@dataclass(frozen=True, kw_only=True)
class NamingStudy(OnBackbone):
    """The top `photos` and three best `words` of each concept that is active on `top` images.

    Attributes:
        namer: A CLIP from transformers, with "clip" in its name. Any other name is an ImageNet classifier,
            whose softmax stands in for it.
        words: CLIP's vocabulary, if not ImageNet's class names.
        top: The images from which a concept is named.
        side: The size at which the namer sees them.
    """

    kind = "naming"
    version = 3
    namer: str
    words: Sequence[str] | None = None
    top: int = 100
    side: int = 224

    def run(self, context: Context) -> Outcome:
        data = self.bcos().photos(context)
        words, describe = self._describer(context)
        model = self.fact(context)
        activations = map_in_parts("Activating concepts", Fact.activations, model, data, context)[0]
        named = ((activations > 0).sum(0) >= self.top).nonzero()[:, 0]
        if not len(named):
            raise InputError(f"No concept is active on {self.top} images. Name concepts from fewer.")

        def describe_part(part: Dataset) -> PartResult:
            return {"words": map_batches(describe, part, context)[0]}

        parts = split(self.bcos().photos(context, size=self.side))
        descriptions = torch.cat(
            [resumed(part.ids, partial(describe_part, part), context)["words"] for part in parts]
        )
        best = word_scores(activations[:, named], descriptions, self.top).topk(min(3, len(words))).indices
        rows = [
            [data.ids[i], concept, float(activations[i, concept])]
            for concept in named.tolist()
            for i in activations[:, concept].topk(min(SHOWN, self.top)).indices
        ]
        names = {"concept": named.numpy(), "words": [", ".join(words[i] for i in row) for row in best]}
        listed = pd.DataFrame(rows, columns=["sample", "concept", "activation"])
        return Outcome({"photos": listed, "words": pd.DataFrame(names)})

    def recheck(self, context: Recheck) -> Tables:
        """Recompute the activations alone, since a name depends on every image."""
        rows = context.outcome(self).tables["photos"]
        data = context.sample(self.bcos().photos(context), rows["sample"])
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
