"""The study that names a dictionary's concepts, and lists their top photos."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from timm.data import ImageNetInfo
from torch import Tensor

from xaibook.datasets.sample import Dataset
from xaibook.errors import InputError
from xaibook.experiments.parts import PartResult, resumed, split
from xaibook.experiments.studies import Outcome, StudyLoader
from xaibook.models.loading import load_model
from xaibook.papers.fact.bcos_study import drawn
from xaibook.papers.fact.dictionary_study import OnBackbone, from_cache
from xaibook.papers.fact.measures import clip_describer, word_scores
from xaibook.papers.fact.passes import over, over_in_parts
from xaibook.papers.fact.traces import Fact

SHOWN = 5  # top photos of each concept


@dataclass(frozen=True, kw_only=True)
class NamingStudy(OnBackbone):
    """The top `photos` and three best `words` of each concept that is active on `top` photos.

    Attributes:
        namer: A CLIP from transformers, with "clip" in its name. Any other name is an ImageNet classifier,
            whose softmax stands in for it.
        words: CLIP's vocabulary, if not ImageNet's class names.
        top: The photos from which a concept is named.
        side: The size at which the namer sees them.
    """

    kind = "naming"
    version = 3
    namer: str
    words: Sequence[str] | None = None
    top: int = 100
    side: int = 224

    def run(self, device: torch.device) -> Outcome:
        data, (words, describe) = self.bcos().photos(), self._describer(device)
        model = self.fact(from_cache(device), device)
        activations = over_in_parts("Activating concepts", Fact.activations, model, data, device)[0]
        named = ((activations > 0).sum(0) >= self.top).nonzero()[:, 0]
        if not len(named):
            raise InputError(f"No concept is active on {self.top} photos. Name concepts from fewer.")

        def described(some: Dataset) -> PartResult:
            return {"words": over(describe, some, device)[0]}

        parts = split(self.bcos().photos(size=self.side))
        seen = torch.cat([resumed(some.ids, partial(described, some))["words"] for some in parts])
        best = word_scores(activations[:, named], seen, self.top).topk(min(3, len(words))).indices
        photos = [
            [data.ids[at], concept, float(activations[at, concept])]
            for concept in named.tolist()
            for at in activations[:, concept].topk(min(SHOWN, self.top)).indices
        ]
        names = {"concept": named.numpy(), "words": [", ".join(words[at] for at in row) for row in best]}
        listed = pd.DataFrame(photos, columns=["sample", "concept", "activation"])
        return Outcome({"photos": listed, "words": pd.DataFrame(names)})

    def recheck(
        self, recorded: StudyLoader, photos: int, draws: random.Random, device: torch.device
    ) -> dict[str, pd.DataFrame]:
        """The activations alone: a name depends on every photo."""
        some = drawn(self.bcos().photos(), recorded(self), photos, draws)
        found = over(self.fact(recorded, device).activations, some, device)[0]
        rows = recorded(self).tables["photos"]
        rows = rows[rows["sample"].isin(some.ids)]
        now = [float(found[some.ids.index(row.sample), row.concept]) for row in rows.itertuples()]
        return {"photos": rows.assign(activation=now)}

    def _describer(self, device: torch.device) -> tuple[Sequence[str], Callable[[Tensor], Tensor]]:
        words = self.words or [each.split(",")[0] for each in ImageNetInfo().label_descriptions()]
        if "clip" in self.namer.lower():
            return words, clip_describer(self.namer, words, device)
        if self.words:
            raise InputError(f"{self.namer} knows only ImageNet's classes. Name a CLIP to use other words.")
        classifier = load_model(self.namer).to(device)
        return words, lambda images: classifier(images).softmax(1)
