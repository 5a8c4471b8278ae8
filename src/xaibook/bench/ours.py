"""The benchmark's work, done through the package's public functions at their default batch size."""

from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from xaibook.bench.peers import Inputs, Results
from xaibook.datasets.sample import Sample
from xaibook.experiments.audit import audit
from xaibook.experiments.plan import Metrics
from xaibook.metrics.metric import score
from xaibook.models.model import Precision

# The benchmark paper's protocol, which is also Quantus's.
CORRELATION: dict[str, Any] = {"unit": "value", "transform": "abs", "fill": "min"}


def maps_and_scores(
    inputs: Inputs, methods: Sequence[str], *, scored: bool, precision: Precision = "fp32"
) -> Results:
    """Return the maps by method and, if `scored`, their Faithfulness Correlations as "<method> score"."""
    kept: list[Tensor] = []

    def keep(maps: Tensor) -> float:
        kept.append(maps[0])
        return 0.0

    samples = list(map(Sample, inputs.ids, inputs.images, inputs.targets.tolist()))
    metrics: Metrics = [keep, ("faithfulness_correlation", CORRELATION)] if scored else [keep]
    table = audit(
        inputs.network, methods, metrics, samples, targets="label", precision=precision, progress=False
    )
    statuses = table.loc[table["metric"] == "keep", "status"]
    blank = torch.zeros(inputs.images.shape[-2:], dtype=torch.float64)  # a degenerate map reaches no metric
    maps = torch.stack([kept.pop(0) if status == "ok" else blank for status in statuses])
    results = {name: maps[index :: len(methods)].float() for index, name in enumerate(methods)}
    for name, group in table[table["metric"] != "keep"].groupby("method"):
        results[f"{name} score"] = torch.tensor(group["value"].tolist())
    return results


def correlation(inputs: Inputs, maps: Results) -> Results:
    values = score(
        "faithfulness_correlation",
        torch.cat(list(maps.values())),
        model=inputs.network,
        images=inputs.images.repeat(len(maps), 1, 1, 1),
        targets=inputs.targets.repeat(len(maps)),
        ids=inputs.ids * len(maps),
        **CORRELATION,
    )
    return dict(zip(maps, values.view(len(maps), -1), strict=True))


def deletion(inputs: Inputs, maps: Tensor, steps: int) -> Results:
    given: dict[str, Any] = {"model": inputs.network, "images": inputs.images, "targets": inputs.targets}
    return {"curves": score("deletion", maps, steps=steps, unit="value", curves=True, **given)}


def deletion_as_loaded(inputs: Inputs, maps: Tensor, steps: int) -> Results:
    """The same curves by the same code, on the model as it was loaded."""
    with mock.patch("xaibook.models.model.fused", lambda model, image: model):
        return deletion(inputs, maps, steps)
