"""What every metric is handed: one map with what is known of its sample, and never its batch mates."""

from dataclasses import dataclass

from torch import Tensor

from xaibook.models.model import Model


class Unscored(Exception):
    """Raised by a metric that has no value to give: `status` says why."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status


@dataclass(frozen=True, eq=False)
class Case:
    map: Tensor  # (H, W), in double precision on the CPU
    mask: Tensor | None = None
    ignore: Tensor | None = None
    boxes: Tensor | None = None
    model: Model | None = None
    image: Tensor | None = None
    target: int | None = None
    id: str = ""
    seed: int = 0
