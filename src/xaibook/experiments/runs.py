"""The two ways to answer a chapter's audits and studies: compute them, or replay them."""

import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import pandas as pd

from xaibook import paths
from xaibook.errors import InputError, XaibookError
from xaibook.experiments.audit_runs import LiveAudits, replay_table
from xaibook.experiments.context import BATCH, Context
from xaibook.experiments.plan import Plan
from xaibook.experiments.studies import Outcome, Study, Tables
from xaibook.models.devices import choose_batch_size, choose_device
from xaibook.store import provenance
from xaibook.store.index import RowIndex
from xaibook.store.recording import Recording
from xaibook.store.studies import StoredStudy, from_recording, kind_of, to_recording

Contents = tuple[Tables, dict[str, bytes]]  # a recording's tables and its other files


class LiveRun:
    """Computes each plan and study, and keeps all that a recording of them needs."""

    def __init__(
        self,
        device: str,
        batch_size: int | None,
        scheduler: str | None = None,
        earlier: Mapping[str, Recording] | None = None,
    ) -> None:
        indices = [RowIndex(recording, name) for name, recording in (earlier or {}).items()]
        self.audits = LiveAudits(device, batch_size, scheduler, paths.cache_dir(), indices)
        self.started = time.perf_counter()
        self.commit = provenance.commit()
        self.outcomes: dict[str, Outcome] = {}
        self.kept: set[str] = set()

    @cached_property
    def context(self) -> Context:
        """Made on first use: an audit on a cluster may name a device that this machine lacks."""
        device = self.audits.device
        # The studies' networks and images are small, so by default their batches are larger than an audit's.
        max_batch = self.audits.batch_size or max(BATCH, choose_batch_size(device))
        return Context(choose_device(device), max_batch, self.audits.scheduler, device)

    def study(self, study: Study, keep: bool) -> Outcome:
        key = study.key()
        label = study.label()
        if any(known.study.label() == label for other, known in self.outcomes.items() if other != key):
            raise InputError(f"Two classifiers are called {label}, so their rows would mix. Retitle one.")
        name = self.context.cache_name(study) or object()  # it changes if a notebook's code is edited
        self.outcomes[key] = self.context.remember(key, name, lambda: self.context.outcome(study))
        if keep:
            self.kept.add(key)
        return self.outcomes[key]

    def table(self, plan: Plan, curves: bool = False) -> pd.DataFrame:
        return self.audits.table(plan, curves)

    def manifest(self) -> dict[str, Any]:
        audits = self.audits.manifest()
        facts = [outcome.facts for outcome in self.outcomes.values()]
        machines = {machine for run in facts for machine in run["hardware"].split("; ")}
        data = {name: {"fingerprint": value} for run in facts for name, value in run["data"].items()}
        return audits | {
            "commit": self.commit,
            "seeds": sorted(audits["seeds"] | {outcome.study.seed for outcome in self.outcomes.values()}),
            "libraries": provenance.libraries(),
            "hardware": "; ".join(sorted(audits["hardware"] | machines)),
            "batch_size": choose_batch_size(self.audits.device, self.audits.batch_size),
            "data": audits["data"] | data,
            "run_seconds": round(time.perf_counter() - self.started),
            "training_seconds": sum(run["seconds"] for run in facts),
        }

    def contents(self) -> Contents:
        studies = {
            key: StoredStudy(outcome.tables, outcome.facts, outcome.weights if key in self.kept else None)
            for key, outcome in self.outcomes.items()
        }
        tables, files = to_recording(studies)
        return self.audits.tables() | tables, files


class Replay:
    """Looks each plan and study up. It loads no model and no data set, and never invents or skips a row."""

    def __init__(self, recording: Recording, command: str) -> None:
        self.recording = recording
        self.command = command
        self.index = RowIndex(recording)
        self.studies = from_recording(recording)
        self.outcomes: dict[str, Outcome] = {}

    def study(self, study: Study, keep: bool) -> Outcome:
        key = study.key() if study.key() in self.studies else self._left_open(study)
        if key not in self.outcomes:
            self.outcomes[key] = study.outcome_class(*self.studies[key], study.from_key(key))
        return self.outcomes[key]

    def table(self, plan: Plan, curves: bool = False) -> pd.DataFrame:
        trained = {outcome.study.label(): outcome for outcome in self.outcomes.values()}
        return replay_table(plan, curves, self.index, trained, self._lacks)

    def manifest(self) -> dict[str, Any]:
        return self.recording.manifest

    def contents(self) -> Contents:
        return self.recording.tables, self.recording.files

    def _left_open(self, study: Study) -> str:
        """Find a recorded study that left a choice to its data set, and got what `study` asks for."""
        for key, stored in self.studies.items():
            if kind_of(key) == study.kind:
                recorded = study.from_key(key)
                if recorded.key() == key and recorded.pinned(stored.facts).key() == study.key():
                    return key
        raise self._lacks(f"the {study.kind} study {study.key()}")

    def _lacks(self, what: str) -> XaibookError:
        return XaibookError(f"The recorded results lack {what}. To compute it, run `{self.command}`.")
