"""A study: a computation that is no audit, named by its settings so that it can be cached and replayed."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd
import safetensors.torch
import torch

from xaibook import settings
from xaibook.datasets.sample import Dataset
from xaibook.errors import InputError, WeightsUnavailable, unknown
from xaibook.store.recording import Recording
from xaibook.store.studies import from_recording, kind_of, short_id

if TYPE_CHECKING:
    from xaibook.experiments.context import Context, Recheck

Tables = dict[str, pd.DataFrame]
STUDIES: dict[str, type["Study"]] = {}  # by kind; each class adds itself when it is defined
# A key omits whatever is still at its first version, as it omits default settings. All others began at 1.
_FIRST_VERSIONS = {"study dictionary": 2}
_CACHED_WITHOUT_INPUTS = ("concept_model", "metric_trial")  # as in the first release


@dataclass(frozen=True, eq=False)
class Outcome:
    """The result of a study.

    Args:
        tables: Its rows, by name. Floats are measurements, and the other columns say what was measured.
        facts: Values that JSON can hold. The run adds its `seconds`, `hardware` and `data` fingerprints.
        weights: A safetensors file. A replay has it only if the chapter kept it.
        study: The study that gave it, which the run fills in.
    """

    tables: Tables = field(repr=False)
    facts: dict[str, Any] = field(default_factory=dict, repr=False)
    weights: bytes | None = field(default=None, repr=False)
    study: Any = None

    def state(self) -> dict[str, torch.Tensor]:
        """Return the weights as a state dict."""
        if self.weights is None:
            raise WeightsUnavailable("The weights were not recorded. Rerun with `-p mode compute`.")
        return safetensors.torch.load(self.weights)

    def model(self) -> Any:
        """Return the model that the study trained, on the CPU."""
        return self.study.rebuild(self)


@dataclass(frozen=True, kw_only=True)
class Study(ABC):
    """The base of an experiment that is no audit.

    A subclass is a frozen, keyword-only dataclass. Its fields are its settings, and hold only what JSON can.

    Attributes:
        kind: The name under which it is stored. No two classes share one.
        version: Raise it whenever the results change, since it is part of every stored key.
        seed: It fixes every random draw.
    """

    kind: ClassVar[str]
    version: ClassVar[int] = 1
    outcome_class: ClassVar[type[Outcome]] = Outcome
    allows_tf32: ClassVar[bool] = False  # on a GPU; FaCT's contributions do not sum to the logit under it
    seed: settings.Seed = settings.Seed(0)  # noqa: RUF009

    def __init_subclass__(cls) -> None:
        if "kind" not in vars(cls):
            return
        former = STUDIES.get(cls.kind, cls)  # a notebook's cell may define the same class again
        if (former.__module__, former.__qualname__) != (cls.__module__, cls.__qualname__):
            raise InputError(f"The kind {cls.kind!r} belongs to {former.__qualname__}. Choose another.")
        STUDIES[cls.kind] = cls

    @classmethod
    def from_key(cls, key: str) -> "Study":
        """Return the study that a recorded key names, at today's version."""
        return make_study(cls, json.loads(key)["settings"])

    @abstractmethod
    def datasets(self, context: "Context") -> Sequence[Dataset]:
        """List all the data that the study reads, since the cache answers only for the very same data.

        Args:
            context: Its `dataset` loads one.

        Returns:
            The data sets, which may be none.
        """

    @abstractmethod
    def run(self, context: "Context") -> Outcome:
        """Compute the study.

        Args:
            context: The device and batch size to use, and the outcomes of other studies.

        Returns:
            Its results. Every run of one kind must give a table the same columns.
        """

    def recheck(self, context: "Recheck") -> Tables:
        """Recompute a sample of the rows for `xaibook verify`.

        Args:
            context: It has the recorded outcomes, this study's among them, and draws the sample.

        Returns:
            The fresh rows by table. By default there are none.
        """
        return {}

    def rebuild(self, outcome: Outcome) -> Any:
        """Load the model that the study trained, for `Outcome.model`.

        Args:
            outcome: Its `state()` has the weights.

        Returns:
            The model, on the CPU.
        """
        raise InputError(f"The {self.kind} study trains no model.")

    def test_scores(self, outcome: Outcome) -> Mapping[str, Collection[float]]:
        """Return a trained model's scores from 0 to 1 on each test image, by measure, for `--retrain`.

        A Series whose index is named "label" is averaged within each class first.
        """
        return {}

    def pinned(self, facts: Mapping[str, Any]) -> "Study":
        """Return this study with each choice that it left to the data set fixed, as a run's `facts` say."""
        return self

    def to_retrain(self, outcome: Outcome, context: "Context") -> "Study | None":
        """Return the study that gives `outcome`'s test scores again, or None if the data here differ."""
        return self.pinned(outcome.facts) if context.has_data_of(outcome) else None

    def builds_on(self) -> dict[str, int]:
        """List the versions of the studies, trainings, methods and metrics beneath it, at any depth."""
        return {}

    def key(self) -> str:
        """Return its identity in a recording, as JSON: kind, versions and the settings off their defaults."""
        changed = settings.changed(self.kind, type(self), vars(self))
        identity = {"kind": self.kind, "version": self.version, "settings": changed}
        raised = {name: now for name, now in self.builds_on().items() if now != _FIRST_VERSIONS.get(name, 1)}
        return json.dumps(identity | ({"builds_on": raised} if raised else {}), sort_keys=True)

    def cache_key(self) -> str:
        """Return its identity in the cache, to which the context adds data, inputs and a reader's code."""
        return self.key()

    def passed_studies(self) -> list["Study"]:
        """List the studies whose outcomes were passed to it as settings."""
        return [as_study(value) for value in vars(self).values() if _is_key(value)]

    def inputs(self) -> list["Study"]:
        """List those of the passed studies that enter its name in the cache."""
        is_counted = self.kind not in _CACHED_WITHOUT_INPUTS
        return [study for study in self.passed_studies() if is_counted or study.has_readers_code()]

    def trains_a_model(self) -> bool:
        """Say whether its outcome is incomplete without weights."""
        return type(self).rebuild is not Study.rebuild

    def code(self) -> Any:
        """Return the class or function that decides its results."""
        return type(self)

    def has_readers_code(self) -> bool:
        """Say whether that code lies outside the package, where no one raises a version on each edit."""
        return not self.code().__module__.startswith("xaibook.")

    def label(self) -> str:
        """Name it in a message."""
        return f"{self.kind} {short_id(self.key())}"


def make_study(kind: str | type[Study], given: Mapping[str, Any]) -> Study:
    """Build a study from its checked settings. An outcome among them stands for the study that gave it."""
    if isinstance(kind, str):
        if kind not in STUDIES:
            raise unknown("study", kind, STUDIES)
        kind = STUDIES[kind]
    if not (isinstance(kind, type) and issubclass(kind, Study) and "kind" in vars(kind)):
        raise InputError(f"A study is a name, or a subclass of Study that sets its own `kind`, not {kind!r}.")
    if kind.__abstractmethods__:
        raise InputError(f"{kind.__name__} must define {' and '.join(sorted(kind.__abstractmethods__))}.")
    if "__dataclass_fields__" not in vars(kind) or not settings.declared(kind).keys() >= _fields(kind):
        raise InputError(f"Put `@dataclass(frozen=True, kw_only=True)` above the class {kind.__name__}.")
    plain = {
        name: json.loads(value.study.key()) if isinstance(value, Outcome) else value
        for name, value in given.items()
    }
    return kind(**settings.changed(kind.kind, kind, plain))


def as_study(study: Study | Mapping[str, Any]) -> Study:
    """Turn the setting that stands for a study back into that study."""
    if isinstance(study, Study):
        return study
    if not _is_key(study):
        raise InputError(f"{study!r} is no study. Pass what `chapter.train` or `chapter.study` returned.")
    key = json.dumps(study)
    return STUDIES[kind_of(key)].from_key(key)


def recorded_outcomes(recording: Recording) -> dict[str, Outcome]:
    """Return a recording's studies by key, but for those of a kind that no imported class has."""
    outcomes = {}
    for key, stored in from_recording(recording).items():
        if kind := STUDIES.get(kind_of(key)):
            outcomes[key] = kind.outcome_class(*stored, kind.from_key(key))
    return outcomes


def _is_key(value: object) -> bool:
    names = value.keys() if isinstance(value, Mapping) else set()
    return names >= {"kind", "version", "settings"} or names >= {"network", "shape", "recipe", "version"}


def _fields(kind: type[Study]) -> set[str]:
    return {setting.name for setting in fields(kind)}
