"""A computation that is no audit, named by its settings, so that it can be cached, recorded and replayed.

A kind of study is a frozen, keyword-only dataclass under `Study`, listed in `KINDS`. Its fields are its
settings, and hold only what JSON can. A study that builds on another calls `perform` on it.
"""

import json
import random
import shutil
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import pandas as pd
import safetensors.torch
import torch

from xaibook import paths, settings
from xaibook.datasets.sample import Dataset
from xaibook.errors import WeightsUnavailable, XaibookError, unknown
from xaibook.experiments.recording import Recording, read_recording
from xaibook.experiments.table import options_text
from xaibook.experiments.training import Trained
from xaibook.models.devices import hardware
from xaibook.seeding import fingerprint

CACHE_FORMAT = 1
KINDS = {
    "concept_model": "concept_study.ConceptStudy",
    "bcos": "bcos_study.BcosStudy",
    "dictionary": "dictionary_study.DictionaryStudy",
    "stability": "dictionary_study.StabilityStudy",
    "encoder": "consistency_study.EncoderStudy",
    "consistency": "consistency_study.ConsistencyStudy",
    "concept_deletion": "deletion_study.DeletionStudy",
    "naming": "naming_study.NamingStudy",
    "overhead": "overhead_study.OverheadStudy",
    "metric_trial": "metric_study.MetricStudy",
}
_WEIGHTS = "weights.safetensors"


@dataclass(frozen=True, eq=False)
class Outcome:
    """What a study found.

    Attributes:
        tables: Its rows. Floats are measurements, and the other columns say what was measured.
        facts: Plain values of its own, and the `seconds`, `hardware` and `data` fingerprints of the run.
        weights: A safetensors file. A replay has it only if the chapter kept it.
    """

    tables: dict[str, pd.DataFrame] = field(repr=False)
    facts: dict[str, Any] = field(default_factory=dict, repr=False)
    weights: bytes | None = field(default=None, repr=False)
    study: Any = None

    def state(self) -> dict[str, torch.Tensor]:
        if self.weights is None:
            raise WeightsUnavailable("Their weights were not kept; a run with mode compute has them.")
        return safetensors.torch.load(self.weights)

    def model(self) -> Any:
        """What it trained, on the CPU."""
        return self.study.rebuilt(self)

    def repeatable(self) -> "Study":
        """Its study, set to read the same labels from any copy of the data."""
        return self.study.pinned(self.facts)

    def read_the_same(self, known: dict[str, str] | None = None) -> bool:
        """Whether this machine has the very data that it ran on."""
        return list(self.repeatable().data_prints(known).values()) == list(self.facts["data"].values())


Find = Callable[["Study"], Outcome]  # from the cache in a run, and from the recording in a check


@dataclass(frozen=True, kw_only=True)
class Study(ABC):
    kind: ClassVar[str]
    version: ClassVar[int]  # raise it whenever the results change: it is part of every stored key
    seed: settings.Seed = settings.Seed(0)  # noqa: RUF009

    @abstractmethod
    def datasets(self) -> Sequence[Dataset]:
        """All the data that it reads."""

    @abstractmethod
    def run(self, device: torch.device) -> Outcome:
        """Compute it. Every run of one kind gives a table the same columns."""

    @abstractmethod
    def recheck(
        self, recorded: Find, photos: int, draws: random.Random, device: torch.device
    ) -> dict[str, pd.DataFrame]:
        """Some of its rows, of about `photos` images, made afresh from `recorded` weights and with no cache.

        It raises WeightsUnavailable if those were not kept.
        """

    @abstractmethod
    def rebuilt(self, outcome: Outcome) -> Any:
        """What `outcome.model()` returns."""

    def grades(self, outcome: Outcome) -> Mapping[str, Collection[float]]:
        """If it trains a model: by measure, that model's score from 0 to 1 on each test image."""
        return {}

    def pinned(self, facts: Mapping[str, Any]) -> "Study":
        """This study with each choice that it left to the data set fixed, as `facts` of a run record it."""
        return self

    def key(self) -> str:
        """Its kind, its version and the settings that differ from the defaults, as JSON."""
        given = settings.changed(self.kind, type(self), vars(self))
        return json.dumps({"kind": self.kind, "version": self.version, "settings": given}, sort_keys=True)

    def data_prints(self, known: dict[str, str] | None = None) -> dict[str, str]:
        """A fingerprint of each data set, by its name and options. `known` saves reading one twice."""
        known = {} if known is None else known
        named = {f"{each.name} {options_text(each.options)} ({len(each)})": each for each in self.datasets()}
        known |= {name: each.fingerprint() for name, each in named.items() if name not in known}
        return {name: known[name] for name in named}


def short_id(key: str) -> str:
    return fingerprint(key)[:8]


def make_study(kind: str, given: Mapping[str, Any]) -> Study:
    if kind not in KINDS:
        raise unknown("study", kind, KINDS)
    build = settings.resolve("experiments", KINDS[kind])
    # A trained classifier is named by how it is trained.
    named = {
        name: json.loads(each.training.as_json()) for name, each in given.items() if isinstance(each, Trained)
    }
    given = {**given, **named}
    return build(**settings.changed(kind, build, given))


def perform(study: Study, device: torch.device, known: dict[str, str] | None = None) -> Outcome:
    """Run a study, unless the cache has it for the very same data."""
    prints = study.data_prints(known)
    folder = paths.cache_dir() / f"studies-v{CACHE_FORMAT}" / fingerprint(study.key(), sorted(prints.items()))
    with suppress(XaibookError):  # absent or damaged
        if not (stored := read_recording(folder)).altered():
            return Outcome(stored.tables, stored.manifest["facts"], stored.files.get(_WEIGHTS), study)
    started = time.perf_counter()
    with torch.inference_mode(False):
        found = study.run(device)
    seconds = round(time.perf_counter() - started)
    facts = json.loads(json.dumps(found.facts))  # as it will be read back
    facts |= {"seconds": seconds, "hardware": hardware(device), "data": prints}
    files = {} if found.weights is None else {_WEIGHTS: found.weights}
    try:
        shutil.rmtree(folder, ignore_errors=True)
        Recording({"study": study.key(), "facts": facts}, found.tables, [], files).write(folder)
    except OSError as error:
        warnings.warn(
            f"Cannot write to the cache in {folder} ({error.strerror}), so this study would be run again. "
            "Free some space, or point XAIBOOK_CACHE elsewhere.",
            stacklevel=2,
        )
    return replace(found, facts=facts, study=study)


def outcomes_for_recording(
    outcomes: Mapping[str, Outcome], kept: Collection[str]
) -> tuple[dict[str, pd.DataFrame], dict[str, bytes]]:
    """The table `studies`, a table `<kind>_<name>` for each of theirs, and the weights of those in `kept`."""
    rows, files, parts = [], {}, dict[str, list[pd.DataFrame]]()
    for key, each in outcomes.items():
        name, file = short_id(key), ""
        if key in kept and each.weights is not None:
            file = f"{each.study.kind}-{name}.safetensors"
            files[file] = each.weights
        rows.append([name, key, json.dumps(each.facts), json.dumps(list(each.tables)), file])
        for title, table in each.tables.items():
            parts.setdefault(f"{each.study.kind}_{title}", []).append(table.assign(study=name))
    if not rows:
        return {}, {}
    listed = pd.DataFrame(rows, columns=["study", "key", "facts", "tables", "weights"])
    joined = {title: pd.concat(each, ignore_index=True) for title, each in parts.items()}
    return {"studies": listed} | joined, files


def recorded_outcomes(recording: Recording) -> dict[str, Outcome]:
    """The studies of a recorded run, by key. One of an earlier version has that version's key."""
    found = {}
    for row in recording.tables.get("studies", pd.DataFrame()).itertuples():
        named = json.loads(row.key)
        tables = {}
        for title in json.loads(row.tables):
            table = recording.tables[f"{named['kind']}_{title}"]
            tables[title] = table[table["study"] == row.study].drop(columns="study").reset_index(drop=True)
        study = make_study(named["kind"], named["settings"])
        found[row.key] = Outcome(tables, json.loads(row.facts), recording.files.get(row.weights), study)
    return found
