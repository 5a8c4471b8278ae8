"""Linear heads for a data set's categories on a frozen ViT, cross-fitted so that every photo is held out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor, nn

from xaibook.datasets.sample import Dataset
from xaibook.experiments.context import Context, Recheck, in_parts, split
from xaibook.experiments.studies import Outcome, Study, Tables
from xaibook.models.attention import plain_vit
from xaibook.models.kernels import fast_kernels
from xaibook.models.loading import load_model
from xaibook.models.model import Model, frozen_eval
from xaibook.store.snapshots import PartResult

UNSEEN = -30.0  # the logit of a category that a fold's training photos never show


@dataclass(frozen=True, kw_only=True)
class CategoryHeads(Study):
    """One logistic regression for each category and fold, on the class token of a frozen `backbone`.

    Photo i is in fold i mod `folds`, whose heads are fitted to all the other folds. With one fold nothing
    is held out, which serves only to try the code. The table `logits` has each photo's `logit` for each
    `category` that has a head, and whether it is `present`.
    """

    kind = "category_heads"

    backbone: str
    data: str
    folds: int = 4

    def datasets(self, context: Context) -> Sequence[Dataset]:
        return [context.dataset(self.data)]

    def run(self, context: Context) -> Outcome:
        (photos,) = self.datasets(context)
        features, present = self._features(photos, context)
        categories = sorted({name for names in present for name in names})
        labels = np.array([[name in names for name in categories] for names in present])
        fold = np.arange(len(photos)) % self.folds
        seen = [(fold != k) | (self.folds == 1) for k in range(self.folds)]
        # Rounded at once, so that what is scored is what is stored.
        heads = torch.stack([fit_heads(features[rows], labels[rows]) for rows in seen]).half()
        folds = dict(zip(photos.ids, fold.tolist(), strict=True))
        logits = _held_out_logits(heads, folds, features, present, categories)
        return Outcome(
            {"logits": logits}, {"categories": categories}, safetensors.torch.save({"heads": heads})
        )

    def rebuild(self, outcome: Outcome) -> Tensor:
        """Return the heads as (folds, categories, features + 1), with the bias last."""
        return outcome.state()["heads"].float()

    def recheck(self, context: Recheck) -> Tables:
        outcome = context.outcome(self)
        heads = outcome.model()
        recorded = folds_of(outcome)
        photos = context.sample(self.datasets(context)[0], recorded)
        folds = {name: recorded[name] for name in photos.ids}
        features, present = self._features(photos, context)
        return {"logits": _held_out_logits(heads, folds, features, present, outcome.facts["categories"])}

    def _features(self, photos: Dataset, context: Context) -> tuple[np.ndarray, list[list[str]]]:
        model = with_head(load_model(self.backbone), None)
        parts = in_parts("Features", _class_tokens, model, [(part,) for part in split(photos)], context)
        features = torch.cat([part["features"] for part in parts]).double().numpy()
        return features, [names for part in parts for names in part["present"]]


def with_head(model: Model, outputs: int | None) -> Model:
    """Give a ViT a new head of so many outputs, in place. With None it returns its class token."""
    vit = plain_vit(model)
    vit.head = nn.Identity() if outputs is None else nn.Linear(vit.num_features, outputs).to(model.device)
    model.class_names = None
    return model


def folds_of(heads: Outcome) -> dict[str, int]:
    return heads.tables["logits"].groupby("sample", sort=False)["fold"].first().to_dict()


def fit_heads(features: np.ndarray, labels: np.ndarray) -> Tensor:
    """Fit scikit-learn's default logistic regression to each column of `labels`, with balanced classes."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    # A blank photo with no category gives even one that is in every photo a negative example.
    features = np.vstack([features, np.zeros(features.shape[1])])
    heads = np.zeros((labels.shape[1], features.shape[1] + 1))
    heads[:, -1] = UNSEEN
    for index in np.flatnonzero(labels.any(0)):
        fitted = LogisticRegression(class_weight="balanced", max_iter=1000)
        fitted.fit(features, [*labels[:, index], False])
        heads[index] = [*fitted.coef_[0], *fitted.intercept_]
    return torch.from_numpy(heads)


def _class_tokens(model: Any, photos: Dataset, context: Context) -> PartResult:
    features = []
    present = []
    with frozen_eval(model), torch.no_grad(), fast_kernels(model):
        for samples in photos.batches(min(context.batch_size, 32)):
            features.append(model(model.place(torch.stack([sample.image for sample in samples]))).cpu())
            present += [[category.name for category in sample.categories] for sample in samples]
    return {"features": torch.cat(features), "present": present}


def _held_out_logits(
    heads: Tensor,
    folds: dict[str, int],
    features: np.ndarray,
    present: Sequence[Sequence[str]],
    categories: Sequence[str],
) -> pd.DataFrame:
    weights = heads.double().numpy()
    rows = [
        (sample, fold, category, category in names, head[:-1] @ token + head[-1])
        for (sample, fold), token, names in zip(folds.items(), features, present, strict=True)
        for category, head in zip(categories, weights[fold], strict=True)
        if head[:-1].any()
    ]
    return pd.DataFrame(rows, columns=["sample", "fold", "category", "present", "logit"])
