"""A notebook's link to its parameters, its rows and its ledger."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import pandas as pd

from xaibook import paths
from xaibook.datasets.catalog import load_dataset
from xaibook.errors import DataMissing, unknown
from xaibook.experiments.earlier import Earlier, lineage
from xaibook.experiments.plan import make_plan
from xaibook.experiments.recording import (
    Recording,
    check_replaceable,
    compute_minutes,
    paper_recordings,
    read_recording,
)
from xaibook.experiments.runs import LiveRun, Replay
from xaibook.experiments.studies import Outcome, make_study
from xaibook.experiments.training import Named, Trained, make_training
from xaibook.publish.parameters import HOW_TO_RUN, Profiles, injected_names, resolve
from xaibook.report import claims
from xaibook.report.statistics import Estimate

T = TypeVar("T")


class Chapter:
    """One run of a notebook.

    Args:
        name: The notebook's name.
        profiles: The experiment's parameters for each profile. Those of "book" are the others' defaults.
        namespace: The notebook's `globals()`, in which a parameter left at None follows the profile.

    Attributes:
        parameters: The experiment's parameters, checked and filled in, as attributes.
        mode: "replay", "compute" or "extend".
    """

    def __init__(self, name: str, profiles: Profiles, namespace: Mapping[str, Any]) -> None:
        # IPython keeps the sources of the cells run so far in `In`: the only trace of a misspelt parameter.
        names = [*HOW_TO_RUN, *profiles["book"], *injected_names(namespace.get("In", []))]
        self._name = name
        self._chosen = chosen = resolve(profiles, {each: namespace.get(each) for each in names})
        self.parameters = SimpleNamespace(**chosen.values)
        self.mode = chosen.mode
        if chosen.results_dir:
            check_replaceable(Path(chosen.results_dir))

    @cached_property
    def _run(self) -> LiveRun | Replay:
        """Made on first use, since a live notebook asks only for its parameters."""
        chosen = self._chosen
        if self.mode == "replay":
            return Replay(read_recording(paths.results_dir() / self._name), self.command())
        earlier = Earlier(paper_recordings(self._name)) if self.mode == "extend" else None
        return LiveRun(chosen.device, chosen.batch_size, chosen.scheduler, earlier)

    def choose(self, parameter: str, options: Mapping[str, T]) -> T:
        """The option that a parameter names. Any other value is refused, with the nearest one."""
        value = self._chosen.values[parameter]
        if value not in options:
            raise unknown(parameter, value, options)
        return options[value]

    def audit(
        self, models: Any, methods: Any, metrics: Any, data: Any, n: int | None = None, **options: Any
    ) -> pd.DataFrame:
        """As `xaibook.audit`, with its `ids`, `targets`, `seed` and `curves`. A replay looks the rows up."""
        curves = options.pop("curves", False)
        options = {"precision": self._chosen.precision} | options
        return self._run.table(make_plan(models, methods, metrics, data, n, **options), curves)

    def train(
        self,
        title: str,
        network: Named,
        data: Named,
        seed: int,
        *,
        keep: bool = False,
        shapley: Mapping[str, Any] | None = None,
        **recipe: Any,
    ) -> Trained:
        """Train a classifier, going on from the cache. A replay looks it up.

        Args:
            title: What figures call it. With the seed, it is the classifier's name in the long table.
            network: "resnet_cbam", "densenet", "vit", "swin" or "small", or a pair (network, settings).
            data: The name of a data set that has splits, or a pair (name, options).
            seed: It fixes the first weights and every batch.
            keep: Save the weights with the results, for figures that need the model.
            shapley: For a ViT, also train what `vit_shapley` needs, by this recipe of `train_shapley`.
            recipe: How to train, as the manual's page on training lists.
        """
        return self._run.train(make_training(title, network, data, seed, recipe, shapley), keep)

    def study(self, kind: str, *, keep: bool = False, **settings: Any) -> Outcome:
        """Run an experiment that is no audit, unless the cache has it. A replay looks it up.

        Args:
            kind: One that the manual's page on results lists.
            keep: Save its weights with the results, for figures that need the model and for `verify`.
            settings: Those of its kind.
        """
        return self._run.study(make_study(kind, settings), keep)

    def command(self, **changes: Any) -> str:
        """The command that computes this run, with any further parameters changed."""
        return self._chosen.command(self._name, **changes)

    def has_data(self, name: str, ids: Iterable[str] = ()) -> bool:
        """Whether this machine has a data set, with the samples `ids`."""
        try:
            return set(ids) <= set(load_dataset(name).ids)
        except DataMissing:
            return False

    def origin(self) -> str:
        """Where the rows so far came from, as a sentence of Markdown."""
        manifest = self._run.manifest()
        where = f"{manifest['hardware']}, torch {manifest['libraries']['torch']}"
        carried = ""
        if runs := {f"`{(run['commit'] or 'unknown')[:7]}` ({run['hardware']})" for run in lineage(manifest)}:
            count = sum(run["rows"] for run in manifest["extends"])
            carried = f" Of these rows, {count:,} were carried over from {' and '.join(sorted(runs))}."
        if self.mode != "replay":
            return f"The rows were computed by `{self.command()}` ({where}).{carried}"
        commit = manifest["commit"] or "unknown"
        minutes = round(compute_minutes(manifest))
        took = f"{minutes} minutes" if minutes > 1 else "about a minute"
        return (
            f"The rows are replayed from `{manifest['command']}` at commit `{commit[:7]}`, and took "
            f"{took} to compute ({where}).{carried} Every statistic here is worked out afresh."
        )

    def conclude(
        self,
        evidence: Mapping[str, Estimate | str] | None = None,
        departures: Sequence[str] = (),
        unaltered: Collection[str] = (),
    ) -> pd.DataFrame:
        """The ledger (see `report.judge`), empty at `quick` and in a chapter that has no claims.

        It also saves the run in `results_dir`.
        """
        chosen = self._chosen
        ledger = pd.DataFrame(columns=claims.COLUMNS)
        if evidence is not None:
            ledger = claims.judge(self._name, evidence, departures, unaltered)
        if chosen.profile == "quick":
            ledger = ledger.iloc[:0]
        if chosen.results_dir:
            about = {"chapter": self._name, "command": self.command(), "profile": chosen.profile}
            manifest = about | {"parameters": chosen.values} | self._run.manifest()
            tables, files = self._run.contents()
            Recording(manifest, tables, claims.as_records(ledger), files).write(Path(chosen.results_dir))
        return ledger
