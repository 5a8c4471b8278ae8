"""An audit in which each photo meets the category heads that were fitted without it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor

from xaibook.datasets.images import box_mask
from xaibook.datasets.sample import Category, Dataset, Sample, with_categories
from xaibook.experiments.audit import audit_samples
from xaibook.experiments.context import Context, Recheck, in_parts, split
from xaibook.experiments.plan import Plan, as_dataset, make_plan, sparse_plan
from xaibook.experiments.studies import Outcome, Study, Tables, as_study
from xaibook.experiments.worker import Worker
from xaibook.explainers.catalog import METHODS
from xaibook.metrics.catalog import METRICS
from xaibook.models.attention import plain_vit
from xaibook.models.loading import load_model
from xaibook.models.model import frozen_eval
from xaibook.papers.bicam.heads import CategoryHeads, folds_of, with_head
from xaibook.store.snapshots import PartResult
from xaibook.store.table import Row, as_table

PHOTOS_A_PART = 10


@dataclass(frozen=True, kw_only=True)
class HeldOutAudit(Study):
    """An audit of the strongest category that is present, whose table `scores` is a long table.

    Attributes:
        heads: The outcome of `CategoryHeads`.
        audits: Pairs (methods, metrics), as `audit` takes them. A photo's maps are made once for all.
        photos: Which photos count: "any" with a category that has a head; those whose top category is
            "correct"; or those with a "pair" or more, when the model chooses between the strongest two alone.
        truth: With "boxes", a category's filled boxes stand for its mask.
        n: Use the first n of the photos that count.
    """

    kind = "held_out_audit"

    heads: Any
    audits: Sequence[Sequence[Any]]
    photos: Literal["any", "correct", "pair"] = "any"
    truth: Literal["masks", "boxes"] = "masks"
    n: int | None = None

    def datasets(self, context: Context) -> Sequence[Dataset]:
        return self._heads().datasets(context)

    def builds_on(self) -> dict[str, int]:
        versions = {"study category_heads": CategoryHeads.version}
        for method, metric, _ in self._cells():
            versions |= {f"method {method}": METHODS[method].version}
            versions |= {f"metric {metric}": METRICS[metric].version}
        return versions

    def run(self, context: Context) -> Outcome:
        heads = context.outcome(self.heads)
        ids = chosen_photos(heads.tables["logits"], self.photos)[: self.n]
        return Outcome({"scores": self._score(heads, self._cells(), ids, context)})

    def recheck(self, context: Recheck) -> Tables:
        # Attacks and Chefer's LRP amplify rounding, so their rows differ from machine to machine.
        cells = [x for x in self._cells() if x[1] != "under_attack" and not METHODS[x[0]].unsteady]
        recorded = context.outcome(self).tables["scores"]
        if not cells or recorded.empty:
            return {}
        ids = context.sample(self.datasets(context)[0], recorded["sample"]).ids
        return {"scores": self._score(context.outcome(self.heads), cells, ids, context)}

    def _heads(self) -> Any:
        return as_study(self.heads)

    def _cells(self) -> list[tuple[str, str, str]]:
        heads = self._heads()
        plans = (
            make_plan(heads.backbone, _as_choices(methods), _as_choices(metrics), heads.data)
            for methods, metrics in self.audits
        )
        return [(x["method"], x["metric"], x["settings"]) for plan in plans for x in plan.cells]

    def _score(
        self, heads: Outcome, cells: Sequence[Sequence[str]], ids: list[str], context: Context
    ) -> pd.DataFrame:
        backbone = heads.study.backbone
        plan = sparse_plan(backbone, cells, heads.study.data, targets="present", seed=self.seed)
        names = heads.facts["categories"]
        model = with_head(load_model(backbone), 2 if self.photos == "pair" else len(names))
        for weight in plain_vit(model).head.parameters():
            weight.detach().zero_()  # the weights name a part, which then loads each photo's own
        fitted = [dict(zip(names, fold, strict=True)) for fold in heads.model()]
        own = {photo: fitted[fold] for photo, fold in folds_of(heads).items() if photo in ids}
        if self.photos == "pair":
            present = heads.tables["logits"].query("present").sort_values("logit", ascending=False)
            strongest = present.groupby("sample")["category"].agg(list)
            own = {photo: {name: own[photo][name] for name in strongest[photo][:2]} for photo in own}
        work = partial(self._score_part, replace(plan, models={}), own)
        parts = [(part,) for part in split(self.datasets(context)[0].only(ids), PHOTOS_A_PART)]
        results = in_parts(f"Held-out {plan.dataset}", work, model, parts, context)
        return pd.concat([as_table([]), *(result["scores"] for result in results)], ignore_index=True)

    def _score_part(
        self, plan: Plan, heads: dict[str, dict[str, Tensor]], model: Any, photos: Dataset, context: Context
    ) -> PartResult:
        """Audit each photo under its own `heads`, which are by category and have the bias last."""
        rows: list[Row] = []
        with frozen_eval(model):
            worker = Worker(plan, model, min(context.batch_size, 32))
            for photo in photos:
                own = heads[photo.id]
                weights = torch.stack(list(own.values()))
                plain_vit(model).head.load_state_dict({"weight": weights[:, :-1], "bias": weights[:, -1]})
                numbers = {name: index for index, name in enumerate(own) if own[name][:-1].any()}
                one = as_dataset([self._renumbered(photo, numbers)])
                ((_, scores),) = audit_samples(worker, self._heads().backbone, one)
                rows += scores
        return {"scores": as_table(rows)}

    def _renumbered(self, photo: Sample, numbers: dict[str, int]) -> Sample:
        """Put the heads' classes in place of ImageNet's, and if asked the boxes in place of the masks."""

        def renumbered(kind: Category) -> Category:
            kind = replace(kind, classes=(numbers[kind.name],) if kind.name in numbers else ())
            if self.truth == "masks":
                return kind
            return replace(
                kind, mask=None if kind.boxes is None else box_mask(kind.boxes, *photo.image.shape[1:])
            )

        photo = photo if self.truth == "masks" else replace(photo, ignore=None)
        return with_categories(photo, map(renumbered, photo.categories))


def chosen_photos(logits: pd.DataFrame, rule: str) -> list[str]:
    """List the photos that count under a rule of `HeldOutAudit.photos`, from the heads' table."""
    by_photo = logits.groupby("sample", sort=False)
    if rule == "correct":
        counts = logits.loc[by_photo["logit"].idxmax()].set_index("sample")["present"]
    else:
        kinds = by_photo["present"].sum()
        counts = kinds >= (2 if rule == "pair" else 1)
    return list(counts.index[counts])


def _as_choices(listed: Sequence[Any]) -> list[Any]:
    """A study's settings come back from JSON, in which a pair (name, settings) is a list."""
    return [choice if isinstance(choice, str) else tuple(choice) for choice in listed]
