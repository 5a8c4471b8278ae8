"""A computation that is no audit, named by its settings, so that it can be cached, recorded and replayed.

A kind of study is a frozen, keyword-only dataclass under `Study`, listed in `KINDS`. Its fields are its
settings, and hold only what JSON can. A study that builds on another calls `run_cached` on it, and
names it in `builds_on`.
"""

import json
import random
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
import safetensors.torch
import torch

from xaibook import paths, settings
from xaibook.datasets.sample import Dataset
from xaibook.errors import WeightsUnavailable, XaibookError, unknown
from xaibook.experiments.parts import Progress, Resources, current, failed_rows, running
from xaibook.experiments.training import Trained
from xaibook.files import replacing
from xaibook.models.devices import hardware, ieee_fp32
from xaibook.seeding import fingerprint
from xaibook.store.recording import Recording, read_recording
from xaibook.store.table import options_text

CACHE_FORMAT = 1
KINDS = {
    "concept_model": "ascent.study.ConceptStudy",
    "bcos": "fact.bcos_study.BcosStudy",
    "dictionary": "fact.dictionary_study.DictionaryStudy",
    "stability": "fact.dictionary_study.StabilityStudy",
    "encoder": "fact.consistency_study.EncoderStudy",
    "consistency": "fact.consistency_study.ConsistencyStudy",
    "concept_deletion": "fact.deletion_study.DeletionStudy",
    "naming": "fact.naming_study.NamingStudy",
    "overhead": "fact.overhead_study.OverheadStudy",
    "metric_trial": "metric_trial.study.MetricStudy",
}
_WEIGHTS = "weights.safetensors"
# A key omits whatever is still at its first version, as it omits default settings. All others began at 1.
_FIRST_VERSIONS = {"study dictionary": 2}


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
        return list(self.repeatable().data_fingerprints(known).values()) == list(self.facts["data"].values())


StudyLoader = Callable[["Study"], Outcome]  # from the cache in a run, and from the recording in a check


@dataclass(frozen=True, kw_only=True)
class Study(ABC):
    kind: ClassVar[str]
    version: ClassVar[int]  # raise it whenever the results change: it is part of every stored key
    seed: settings.Seed = settings.Seed(0)  # noqa: RUF009

    def __init_subclass__(cls) -> None:
        """Hold every kind to IEEE fp32, whoever calls it: FaCT's sums do not close in TF32."""
        for name in {"run", "recheck"} & vars(cls).keys():
            setattr(cls, name, ieee_fp32()(vars(cls)[name]))

    @abstractmethod
    def datasets(self) -> Sequence[Dataset]:
        """All the data that it reads."""

    @abstractmethod
    def run(self, device: torch.device) -> Outcome:
        """Compute it. Every run of one kind gives a table the same columns."""

    @abstractmethod
    def recheck(
        self, recorded: StudyLoader, photos: int, draws: random.Random, device: torch.device
    ) -> dict[str, pd.DataFrame]:
        """Some of its rows, of about `photos` images, made afresh from `recorded` weights and with no cache.

        It raises WeightsUnavailable if those were not kept.
        """

    @abstractmethod
    def rebuilt(self, outcome: Outcome) -> Any:
        """What `outcome.model()` returns."""

    def test_scores(self, outcome: Outcome) -> Mapping[str, Collection[float]]:
        """If it trains a model: by measure, that model's score from 0 to 1 on each test image."""
        return {}

    def pinned(self, facts: Mapping[str, Any]) -> "Study":
        """This study with each choice that it left to the data set fixed, as `facts` of a run record it."""
        return self

    def builds_on(self) -> dict[str, int]:
        """List the versions of the studies, trainings, methods and metrics beneath it, at any depth."""
        return {}

    def key(self) -> str:
        """Its kind, its version, the settings that differ from the defaults and the raised versions of
        what it builds on, as JSON.
        """
        given = settings.changed(self.kind, type(self), vars(self))
        named = {"kind": self.kind, "version": self.version, "settings": given}
        raised = {name: now for name, now in self.builds_on().items() if now != _FIRST_VERSIONS.get(name, 1)}
        return json.dumps(named | ({"builds_on": raised} if raised else {}), sort_keys=True)

    def data_fingerprints(self, known: dict[str, str] | None = None) -> dict[str, str]:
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
    build = settings.import_function("papers", KINDS[kind])
    # A trained classifier is named by how it is trained.
    named = {
        name: json.loads(each.training.as_json()) for name, each in given.items() if isinstance(each, Trained)
    }
    given = {**given, **named}
    return build(**settings.changed(kind, build, given))


def run_cached(
    study: Study,
    device: torch.device,
    known: dict[str, str] | None = None,
    resources: Resources | None = None,
) -> Outcome:
    """Run a study, or the rest of an interrupted one, unless the cache has it for the very same data.

    Inside another study, `known` and `resources` default to that study's.
    """
    known = current().data_fingerprints if known is None else known
    prints = study.data_fingerprints(known)
    name = fingerprint(study.key(), sorted(prints.items()))
    folder = paths.cache_dir() / f"studies-v{CACHE_FORMAT}" / name
    if stored := _stored(study, folder):
        return stored
    parts = paths.cache_dir() / f"parts-v{CACHE_FORMAT}" / name
    progress, started = Progress(resources or current().resources, parts, known), time.perf_counter()
    with running(progress):
        found = study.run(device)
    seconds = round(time.perf_counter() - started + progress.earlier_seconds)
    machines = "; ".join([hardware(device), *sorted(progress.hardware)])
    facts = json.loads(json.dumps(found.facts))  # as it will be read back
    facts |= {"seconds": seconds, "hardware": machines, "data": prints}
    outcome = replace(found, facts=facts, study=study)
    if failed := failed_rows(outcome.tables):
        warnings.warn(
            f"{len(failed)} rows of the {study.kind} study failed, and the next run tries them again. "
            f"The first says: {failed[0]}",
            stacklevel=2,
        )
    elif _store(outcome, folder):
        progress.discard()
    return outcome


def _stored(study: Study, folder: Path) -> Outcome | None:
    with suppress(XaibookError, KeyError):  # absent or damaged
        stored = read_recording(folder)
        facts = stored.manifest["facts"]
        # The first release kept failed rows, and no checksum of the facts.
        intact = stored.manifest.get("facts_checksum", fingerprint(facts)) == fingerprint(facts)
        if intact and not stored.altered() and not failed_rows(stored.tables):
            return Outcome(stored.tables, facts, stored.files.get(_WEIGHTS), study)
    return None


def _store(outcome: Outcome, folder: Path) -> bool:
    facts, files = outcome.facts, {} if outcome.weights is None else {_WEIGHTS: outcome.weights}
    manifest = {"study": outcome.study.key(), "facts": facts, "facts_checksum": fingerprint(facts)}
    try:
        with replacing(folder) as draft:  # `write` itself refuses to replace a damaged folder
            Recording(manifest, outcome.tables, [], files).write(draft)
    except OSError as error:
        warnings.warn(
            f"Cannot write to the cache in {folder} ({error.strerror}), so this study would be run again. "
            "Free some space, or point XAIBOOK_CACHE elsewhere.",
            stacklevel=3,
        )
        return False
    return True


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
