"""The study that tries the metrics themselves, on planted digits and on maps whose worth is known."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any, get_args

import safetensors.torch
import torch
from torch import Tensor, nn

from xaibook.datasets.catalog import load_dataset
from xaibook.datasets.sample import Dataset, Sample
from xaibook.errors import DataMissing
from xaibook.experiments import training
from xaibook.experiments.audit import audit_samples
from xaibook.experiments.context import Context, Recheck, in_parts, joined, split
from xaibook.experiments.plan import Plan, make_plan
from xaibook.experiments.studies import Outcome, Study, Tables
from xaibook.experiments.training import Training
from xaibook.experiments.worker import Worker
from xaibook.explainers.catalog import METHODS
from xaibook.metrics.catalog import METRICS
from xaibook.models.loading import load_model
from xaibook.models.model import frozen_eval
from xaibook.papers.metric_trial.ground_truth import Damage, damaged, fit_templates, linear_reader
from xaibook.store.snapshots import PartResult
from xaibook.store.table import KEY, as_table

Entries = Sequence[Sequence[Any]]  # pairs of a name and its settings
LEAST_BATCH = 32  # the networks and the digits are so small that fewer waste time, even on a CPU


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

    def datasets(self, context: Context) -> Sequence[Dataset]:
        train_set = context.dataset("planted", split="train", copies=1)
        return [context.dataset("planted", split="test")[: self.n], train_set[: self.n_train]]

    def builds_on(self) -> dict[str, int]:
        versions = {f"method {name}": METHODS[name].version for name, _ in self.maps if name in METHODS}
        versions |= {f"metric {name}": METRICS[name].version for name, _ in self.metrics if name in METRICS}
        return versions | ({} if self.classifier is None else {"training": training.VERSION})

    def run(self, context: Context) -> Outcome:
        test_set, train_set = self.datasets(context)
        weights: bytes | None
        if self.classifier is None:
            weights = safetensors.torch.save({"templates": fit_templates(train_set)})
        else:
            weights = context.outcome(self.classifier).weights
        parts = self._score(Outcome({}, weights=weights), test_set, context)
        return Outcome(
            {"scores": joined(parts, "scores")}, {"correct": [part["correct"] for part in parts]}, weights
        )

    def rebuild(self, outcome: Outcome) -> Callable[[Sample], nn.Module]:
        """Return a function from a sample to its classifier: the linear reader has other weights for each."""
        return partial(self._classifier_of, self._module(outcome))

    def recheck(self, context: Recheck) -> Tables:
        test_set = self.datasets(context)[0]
        drawn = context.sample(test_set, test_set.ids)
        rows = joined(self._score(context.outcome(self), drawn, context), "scores")
        failed = (
            context.outcome(self).tables["scores"].query("status == 'failed'")
        )  # they say nothing of the code
        return {"scores": rows[~rows.set_index(KEY).index.isin(failed.set_index(KEY).index)]}

    def test_scores(self, outcome: Outcome) -> dict[str, list[bool]]:
        """Return only the linear reader's: a classifier is among its chapter's trainings."""
        return {"accuracy": outcome.facts["correct"]} if self.classifier is None else {}

    @staticmethod
    def method(name: str, given: Mapping[str, Any], sample: Sample | None = None) -> Any:
        """Return a map of the trial as a function, or for one of the package's methods its settings.

        The map "mask" is that of `sample`. With none, it is the `true_mask` set on the model.
        """

        def mask(model: Any, images: Tensor, targets: Tensor) -> Tensor:
            return torch.as_tensor(model.true_mask if sample is None else sample.mask)[None].float()

        if name in get_args(Damage):
            return partial(damaged, **{"kind": name, **given})
        return mask if name == "mask" else given

    def _module(self, outcome: Outcome) -> nn.Module:
        """Load the classifier, or the linear reader's templates."""
        if self.classifier is None:
            return nn.ParameterDict(outcome.state()).requires_grad_(False)
        channels, side, _ = load_dataset("planted", split="test")[0].image.shape
        model = Training(**self.classifier).build([channels, 10, side], trained=True)
        model.network.load_state_dict(outcome.state())
        return model.eval()

    def _classifier_of(self, module: Any, sample: Sample) -> nn.Module:
        return linear_reader(module["templates"].cpu(), sample) if self.classifier is None else module

    def _name(self) -> str:
        return "Linear reader" if self.classifier is None else self.classifier["title"]

    def _score(self, outcome: Outcome, test_set: Dataset, context: Context) -> list[PartResult]:
        module = self._module(outcome)
        maps = [(_title(name, given), self.method(name, given)) for name, given in self.maps]
        metrics = [_metric(name, given) for name, given in self.metrics]
        plan = make_plan(module, maps, metrics, test_set, seed=self.seed)
        work = partial(self._score_one, replace(plan, models={}, data=None))  # each part is sent its own
        parts = [(digit,) for digit in split(test_set, 1)]
        return in_parts(f"Trying the metrics on {self._name()}", work, module, parts, context)

    def _score_one(self, plan: Plan, module: nn.Module, digit: Dataset, context: Context) -> PartResult:
        (sample,) = digit
        model = load_model(self._classifier_of(module, sample)).to(context.device)
        model.true_mask = sample.mask  # type: ignore[assignment]
        with torch.no_grad():
            correct = int(model(sample.image[None].to(context.device)).argmax()) == sample.label
        with frozen_eval(model), warnings.catch_warnings(action="ignore"):  # Quantus warns of constant maps
            worker = Worker(plan, model, max(context.batch_size, LEAST_BATCH))
            ((_, scores),) = audit_samples(worker, self._name(), digit)
        rows = as_table(scores)
        # Quantus also refuses some, by an assertion that would fail again in every run.
        refused = rows["detail"].str.match("(?i)AssertionError.*attribution", na=False)
        rows.loc[refused & (rows["metric"] == "mprt"), "status"] = "not_applicable"
        return {"scores": rows, "correct": correct}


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
