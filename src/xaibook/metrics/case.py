"""What every metric is handed: one map with what is known of its sample, and never its batch mates."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from xaibook.explainers.batch import Batch
from xaibook.explainers.method import Method


class Unscored(Exception):
    """Raised by a metric that has no value to give: `status` says why."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class Score(NamedTuple):
    value: float = math.nan
    status: str = "ok"
    detail: str = ""
    fractions: list[float] | None = None  # where `value` is the area under a curve, that curve's x and y
    curve: list[float] | None = None


@dataclass(frozen=True, eq=False)
class Case:
    map: Tensor  # (H, W), in double precision on the CPU
    mask: Tensor | None
    ignore: Tensor | None
    boxes: Tensor | None
    sample: Batch  # a batch of one, which all of this sample's maps share
    method: Method | None = None
    others: Tensor | None = None  # the mask of the objects that the target does not name
