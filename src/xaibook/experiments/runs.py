"""The two ways to answer a chapter's audits, trainings and studies: compute them, or replay them."""

import time
from collections.abc import Mapping
from typing import Any

import pandas as pd

from xaibook import paths
from xaibook.errors import InputError, XaibookError
from xaibook.experiments.audit_runs import LiveAudits, replay_table
from xaibook.experiments.parts import Resources
from xaibook.experiments.plan import Plan
from xaibook.experiments.studies import Outcome, Study, outcomes_for_recording, recorded_outcomes, run_cached
from xaibook.experiments.training import (
    Trained,
    Training,
    classifiers_for_recording,
    recorded_classifiers,
    train,
)
from xaibook.models.devices import choose_batch_size, choose_device
from xaibook.store import provenance
from xaibook.store.index import RowIndex
from xaibook.store.recording import Recording

Contents = tuple[dict[str, pd.DataFrame], dict[str, bytes]]  # a recording's tables and its other files
STUDY_BATCH = 16  # the least by default: the studies' networks and images are small


class LiveRun:
    """Computes each plan, and keeps all that a recording of them needs."""

    def __init__(
        self,
        device: str,
        batch_size: int | None,
        scheduler: str | None = None,
        earlier: Mapping[str, Recording] | None = None,
    ) -> None:
        self.device, self.batch_size, self.scheduler = device, batch_size, scheduler
        indices = [RowIndex(recording, name) for name, recording in (earlier or {}).items()]
        self.audits = LiveAudits(device, batch_size, scheduler, paths.cache_dir(), indices)
        self.hardware: set[str] = set()
        self.started = time.perf_counter()
        self.commit = provenance.commit()
        self.classifiers: dict[str, Trained] = {}
        self.outcomes: dict[str, Outcome] = {}
        self.data_fingerprints: dict[str, str] = {}
        self.kept: set[str] = set()

    def study(self, study: Study, keep: bool) -> Outcome:
        if (key := study.key()) not in self.outcomes:
            resources = Resources(
                self.batch_size or max(STUDY_BATCH, choose_batch_size(self.device)),
                self.scheduler,
                self.device,
            )
            self.outcomes[key] = run_cached(
                study, choose_device(self.device), self.data_fingerprints, resources
            )
        self.hardware.update(self.outcomes[key].facts["hardware"].split("; "))
        if keep:
            self.kept.add(key)
        return self.outcomes[key]

    def train(self, training: Training, keep: bool) -> Trained:
        if training.name not in self.classifiers:
            self.classifiers[training.name] = train(training, self.device)
        if self.classifiers[training.name].training != training:
            raise InputError(
                f"Two classifiers are called {training.name}, so their rows would mix. Retitle one."
            )
        if keep:
            self.kept.add(training.name)
        return self.classifiers[training.name]

    def table(self, plan: Plan, curves: bool = False) -> pd.DataFrame:
        return self.audits.table(plan, curves)

    def manifest(self) -> dict[str, Any]:
        audits = self.audits.manifest()
        return audits | {
            "commit": self.commit,
            "seeds": sorted(audits["seeds"] | {each.study.seed for each in self.outcomes.values()}),
            "libraries": provenance.libraries(),
            "hardware": "; ".join(sorted(audits["hardware"] | self.hardware)),
            "batch_size": choose_batch_size(self.device, self.batch_size),
            "data": audits["data"]
            | {name: {"fingerprint": each} for name, each in self.data_fingerprints.items()},
            "run_seconds": round(time.perf_counter() - self.started),
            "training_seconds": sum(each.facts["seconds"] for each in self.classifiers.values())
            + sum(each.facts["seconds"] for each in self.outcomes.values()),
        }

    def contents(self) -> Contents:
        trainings, files = classifiers_for_recording(self.classifiers.values(), self.kept)
        studies, weights = outcomes_for_recording(self.outcomes, self.kept)
        return self.audits.tables() | trainings | studies, files | weights


class Replay:
    """Looks each plan's rows up. It loads no model and no data set, and never invents or skips a row."""

    def __init__(self, recording: Recording, command: str) -> None:
        self.recording, self.command = recording, command
        self.index = RowIndex(recording)
        self.classifiers = recorded_classifiers(recording)
        self.outcomes = recorded_outcomes(recording)
        # A study that names its labels is also answered by one that left them open and read those.
        current = [each for key, each in self.outcomes.items() if key == each.study.key()]
        self.outcomes = {each.repeatable().key(): each for each in current} | self.outcomes

    def study(self, study: Study, keep: bool) -> Outcome:
        if study.key() not in self.outcomes:
            raise self._lacks(f"the study {study.key()}")
        return self.outcomes[study.key()]

    def train(self, training: Training, keep: bool) -> Trained:
        found = self.classifiers.get(training.name)
        if found is None or found.training.as_json() != training.as_json():
            raise self._lacks(f"the classifier {training.name}, trained as {training.as_json()}")
        return found

    def table(self, plan: Plan, curves: bool = False) -> pd.DataFrame:
        return replay_table(plan, curves, self.index, self.classifiers, self._lacks)

    def manifest(self) -> dict[str, Any]:
        return self.recording.manifest

    def contents(self) -> Contents:
        return self.recording.tables, self.recording.files

    def _lacks(self, what: str) -> XaibookError:
        return XaibookError(f"The recorded results lack {what}. To compute it, run `{self.command}`.")
