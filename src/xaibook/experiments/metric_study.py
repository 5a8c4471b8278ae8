"""The study that tries the metrics themselves, on planted digits and on maps whose worth is known."""

import random
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, get_args

import pandas as pd
import safetensors.torch
import torch
from torch import Tensor, nn
from tqdm import tqdm

from xaibook.datasets.catalog import load_dataset
from xaibook.datasets.sample import Dataset, Sample
from xaibook.errors import DataMissing
from xaibook.experiments.grid import compute
from xaibook.experiments.plan import make_plan
from xaibook.experiments.studies import Find, Outcome, Study
from xaibook.experiments.table import as_table
from xaibook.experiments.training import Training, train
from xaibook.explainers.damage import Damage, damaged
from xaibook.models.reader import fit_templates, linear_reader

Entries = Sequence[Sequence[Any]]  # each a name and its settings


@dataclass(frozen=True, kw_only=True)
class MetricStudy(Study):
    """Every map under every metric, on the first `n` test digits.

    Its model is the trained `classifier`, or with none the linear reader. A map may be a method, a kind of
    `Damage` with its `amount`, or the digit's "mask". A metric may be one of ours, or Quantus's "mprt".
    """

    kind = "metric_trial"
    version = 1

    classifier: Any = None
    maps: Entries = ()
    metrics: Entries = ()
    n: int = 100
    n_train: int | None = None  # the digits to which the linear reader is fitted

    def datasets(self) -> Sequence[Dataset]:
        taught = load_dataset("planted", split="train", copies=1)
        return [load_dataset("planted", split="test")[: self.n], taught[: self.n_train]]

    def run(self, device: torch.device) -> Outcome:
        tested, taught = self.datasets()
        weights: bytes | None
        if self.classifier is None:
            weights = safetensors.torch.save({"templates": fit_templates(taught)})
        else:
            weights = train(Training(**self.classifier), str(device)).weights
        build = self.rebuilt(Outcome({}, weights=weights))
        with torch.no_grad():
            hits = [int(build(each)(each.image[None]).argmax()) == each.label for each in tested]
        return Outcome({"scores": self._score(build, tested, device)}, {"correct": hits}, weights)

    def rebuilt(self, outcome: Outcome) -> Callable[[Sample], nn.Module]:
        """From a sample to its classifier: the linear reader has other weights for each."""
        if self.classifier is None:
            return partial(linear_reader, outcome.state()["templates"])
        channels, side, _ = self.datasets()[0][0].image.shape
        model = Training(**self.classifier).build([channels, 10, side], trained=True)
        model.network.load_state_dict(outcome.state())
        return lambda _: model.eval()

    def recheck(
        self, recorded: Find, photos: int, draws: random.Random, device: torch.device
    ) -> dict[str, pd.DataFrame]:
        tested = self.datasets()[0]
        some = tested.only(draws.sample(tested.ids, min(photos, len(tested))))
        return {"scores": self._score(recorded(self).model(), some, device)}

    def grades(self, outcome: Outcome) -> dict[str, list[bool]]:
        """Only the reader's: a classifier is among its chapter's trainings."""
        return {"accuracy": outcome.facts["correct"]} if self.classifier is None else {}

    @staticmethod
    def method(name: str, given: Mapping[str, Any], sample: Sample) -> Any:
        """A map of the trial as a function, or for one of the package's methods its settings."""

        def mask(model: nn.Module, images: Tensor, targets: Tensor) -> Tensor:
            assert sample.mask is not None
            return sample.mask[None].float()

        if name in get_args(Damage):
            return partial(damaged, **{"kind": name, **given})
        return mask if name == "mask" else given

    def _score(
        self, build: Callable[[Sample], nn.Module], tested: Dataset, device: torch.device
    ) -> pd.DataFrame:
        rows, metrics = [], [_metric(*each) for each in self.metrics]
        title = "Linear reader" if self.classifier is None else self.classifier["title"]
        for sample in tqdm(tested, f"Trying the metrics on {title}", unit="image"):
            maps = [(_title(name, given), self.method(name, given, sample)) for name, given in self.maps]
            plan = make_plan({title: build(sample)}, maps, metrics, tested.only([sample.id]), seed=self.seed)
            with warnings.catch_warnings(action="ignore"):  # Quantus warns of every constant map
                rows += compute(plan, device=str(device), batch_size=32, cache=False, progress=False).rows
        return as_table(rows)


def _title(name: str, given: Mapping[str, Any]) -> str:
    return f"{name} {given['amount']:g}" if name in get_args(Damage) else name


def _metric(name: str, given: Mapping[str, Any]) -> Any:
    if name != "mprt":
        return name, given
    if find_spec("quantus") is None:
        raise DataMissing("The metric mprt is Quantus's. Run: pip install quantus==0.6.0")
    import quantus

    last_only: dict[str, Any] = {"skip_layers": True, "return_last_correlation": True}
    return name, quantus.MPRT(disable_warnings=True, **last_only | dict(given))
