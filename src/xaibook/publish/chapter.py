"""A notebook's link to its parameters, its rows and its ledger."""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import pandas as pd
from IPython.display import Markdown, display

from xaibook import papers, paths
from xaibook.datasets.catalog import load_dataset
from xaibook.errors import DataMissing, InputError, unknown
from xaibook.experiments.plan import Data, Methods, Metrics, Models, make_plan
from xaibook.experiments.runs import LiveRun, Replay
from xaibook.experiments.studies import Outcome, Study, make_study
from xaibook.experiments.training import Configured, Trained, make_training
from xaibook.models.devices import choose_device, hardware
from xaibook.publish.needs import NamedData, Needs
from xaibook.publish.parameters import HOW_TO_RUN, Profiles, injected_names, resolve
from xaibook.report import claims
from xaibook.report.display import Shown
from xaibook.report.ledger import ledger_table
from xaibook.report.statistics import Estimate
from xaibook.report.tables import Table, table
from xaibook.store import recording
from xaibook.store.index import lineage

T = TypeVar("T")
S = TypeVar("S", bound=Shown)
Measured = Estimate | Mapping[str, Estimate] | str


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
        papers.load()
        self._name = name
        self._chosen = chosen = resolve(profiles, {key: namespace.get(key) for key in names})
        self.parameters = SimpleNamespace(**chosen.values)
        self.mode = chosen.mode
        self._departures: dict[str, claims.Departure] = {}
        self._judged: dict[str, dict[str, Any]] = {}
        self._unshown: list[str] = []
        self._numbers: dict[str, dict[int, int]] = {"Figure": {}, "Table": {}}
        if chosen.results_dir:
            recording.check_replaceable(Path(chosen.results_dir))
        if self.mode != "replay":
            place = chosen.scheduler or hardware(choose_device(chosen.device))
            print(f"Computing {name} at {chosen.profile} on {place}", file=sys.stderr)

    @cached_property
    def _run(self) -> LiveRun | Replay:
        """Made on first use, since a live notebook asks only for its parameters."""
        chosen = self._chosen
        if self.mode == "replay":
            return Replay(recording.read_intact(paths.results_dir() / self._name), self.command())
        earlier = recording.paper_recordings(self._name) if self.mode == "extend" else None
        return LiveRun(chosen.device, chosen.batch_size, chosen.scheduler, earlier)

    @cached_property
    def _claims(self) -> dict[str, Any]:
        return claims.read_claims(self._name)

    def needs(
        self,
        *,
        data: Sequence[NamedData] = (),
        weights: Sequence[str] = (),
        optional_weights: Sequence[str] = (),
        example_weights: Sequence[str] = (),
        extras: Sequence[str] = (),
        work: float = 1,
        held_gigabytes: float = 0,
    ) -> None:
        """Declare what the run needs, in a cell tagged `needs`, and stop if any of it is missing.

        Args:
            data: Each a data set's name, or a pair (name, options) that names a split.
            weights: Pretrained networks, by name. An empty name is passed over.
            optional_weights: Those without which the run goes on, and reports them as not run.
            example_weights: Those of the live examples, which a replay needs too.
            extras: The package's extras, such as "clip".
            work: Any number that grows with the run's time, for `--dry-run` to scale its estimate by.
            held_gigabytes: The data that the run holds in memory, beyond what it holds at `quick`.
        """
        Needs(data, weights, optional_weights, example_weights, extras).for_run(self._chosen).check()

    def choose(self, parameter: str, options: Mapping[str, T]) -> T:
        """Return the value that `options` holds for the value of `parameter`, and refuse any other."""
        value = self._chosen.values[parameter]
        if value not in options:
            raise unknown(parameter, value, options)
        return options[value]

    def audit(
        self,
        models: Models,
        methods: Methods,
        metrics: Metrics,
        data: Data,
        n: int | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Return the long table of an audit. A replay looks the rows up.

        Args:
            models, methods, metrics, data, n: As `xaibook.audit` takes them. A model may also be `Trained`.
            options: Its `ids`, `targets`, `seed` and `curves`.
        """
        curves = options.pop("curves", False)
        options = {"precision": self._chosen.precision} | options
        return self._run.table(make_plan(models, methods, metrics, data, n, **options), curves)

    def train(
        self,
        title: str,
        network: Configured,
        data: Configured,
        seed: int,
        *,
        keep: bool = False,
        shapley: Mapping[str, Any] | None = None,
        **recipe: Any,
    ) -> Trained:
        """Return a classifier that `audit` takes: trained, resuming from the cache, or in a replay looked up.

        Args:
            title: What figures call it. With the seed, it is the classifier's name in the long table.
            network: "resnet_cbam", "densenet", "vit", "swin" or "small"; a function as `register_network`
                takes it; or a pair of either and its settings.
            data: The name of a data set that has splits; a function as `register_dataset` takes it, with the
                option `split`; or a pair of either and its options.
            seed: It fixes the first weights and every batch.
            keep: Save the weights with the results, for figures that need the model.
            shapley: For a ViT, also train what `vit_shapley` needs, by this recipe of `train_shapley`.
            recipe: How to train, as the manual's page on training lists.
        """
        training = make_training(title, network, data, seed, recipe, shapley)
        return cast(Trained, self._run.study(training, keep))

    def study(self, kind: str | type[Study], *, keep: bool = False, **settings: Any) -> Outcome:
        """Return the tables, facts and weights of an experiment that is no audit: run, cached or replayed.

        Args:
            kind: A subclass of `Study`, or a kind that the manual's page on results lists.
            keep: Save its weights with the results, for figures that need the model and for `verify`.
            settings: Its fields.
        """
        return self._run.study(make_study(kind, settings), keep)

    def command(self, **changes: Any) -> str:
        """Return the shell command that computes this run, with the parameters in `changes` changed."""
        return self._chosen.command(self._name, **changes)

    def has_data(self, name: str, ids: Iterable[str] = ()) -> bool:
        """Return whether this machine has the data set `name`, with all of the samples `ids`."""
        try:
            return set(ids) <= set(load_dataset(name).ids)
        except DataMissing:
            return False

    def origin(self) -> str:
        """Return a sentence of Markdown that says where the rows so far came from."""
        manifest = self._run.manifest()
        where = f"{manifest['hardware']}, torch {manifest['libraries']['torch']}"
        carried = ""
        if runs := {f"`{_short(run['commit'])}` ({run['hardware']})" for run in lineage(manifest)}:
            count = sum(run["rows"] for run in manifest["extends"])
            studies = sum(run.get("studies", 0) for run in manifest["extends"])
            more = f", with {studies} of the studies and trainings," if studies else ""
            carried = f" Of these rows, {count:,} were carried over{more} from {' and '.join(sorted(runs))}."
        if self.mode != "replay":
            return f"The rows were computed by `{self.command()}` ({where}).{carried}"
        minutes = round(recording.compute_minutes(manifest))
        took = f"{minutes} minutes" if minutes > 1 else "about a minute"
        return (
            f"The rows are replayed from `{manifest['command']}` at commit `{_short(manifest['commit'])}`, "
            f"and took {took} to compute ({where}).{carried} Every statistic here is worked out afresh."
        )

    def protocol(
        self,
        paper: Mapping[str, str],
        ours: Mapping[str, str],
        caption: str = "",
        *,
        smaller: Mapping[str, str | Sequence[str]] | None = None,
        analogue: Mapping[str, str | Sequence[str]] | None = None,
    ) -> Table:
        """Tabulate the paper's settings and this run's. Those that differ are marked, and go to `departs`.

        Args:
            paper, ours: The paper's value of each setting and this run's, in words.
            caption: The table's caption.
            smaller: For each departure to fewer samples or steps, its setting or a list of them. A claim's
                row quotes this run's words for one setting, and "setting: words" for those of a list.
            analogue: Likewise for another model or task, or a guessed protocol.
        """
        if unmatched := set(paper) ^ set(ours):
            raise InputError(f"Give the paper's value and ours of each setting: see {sorted(unmatched)}.")
        marks: dict[str, str] = {}
        for kind, departures in {"smaller": smaller, "analogue": analogue}.items():
            for name, settings in (departures or {}).items():
                listed = [settings] if isinstance(settings, str) else settings
                if absent := set(listed) - set(ours):
                    raise unknown("setting", min(absent), ours)
                changed = [key for key in listed if ours[key] != paper[key]]
                words = [ours[key] if key == settings else f"{key}: {ours[key]}" for key in changed]
                self._departures[name] = claims.Departure("; ".join(words), analogue=kind == "analogue")
                marks |= dict.fromkeys(changed, kind)
        rows = [[key, paper[key], ours[key], marks.get(key)] for key in ours]
        return table(rows, ["Setting", "The paper", "This run", "Departure"], caption)

    def numbered(self, shown: S, paper: str = "") -> S:
        """Return a copy of a figure or table whose caption starts like "Table 2 (the paper's Table 4)."

        Args:
            shown: One from `xaibook.report`. Numbers follow the calls, and it keeps its own in a rerun.
            paper: Its counterpart in the paper, such as "Table 4", if it has one.
        """
        numbers = self._numbers[shown.kind]
        label = f"{shown.kind} {numbers.setdefault(hash(shown.html), len(numbers) + 1)}"
        return shown.numbered(f"{label} (the paper's {paper})" if paper else label)

    def show(self, shown: Shown | str, paper: str = "") -> None:
        """Display a figure or table with its number, or a text as Markdown.

        Args:
            shown: One from `xaibook.report`, or the text.
            paper: As in `numbered`.
        """
        display(Markdown(shown) if isinstance(shown, str) else self.numbered(shown, paper))

    def finding(self, sentence: str) -> str:
        """Return `sentence` and a space in a replay. Other parameters could make it false, and get ""."""
        return f"{sentence} " if self.mode == "replay" else ""

    def departs(self, *, smaller: Mapping[str, str], analogue: Mapping[str, str]) -> None:
        """Say how this run departs from the paper, under the names that the claims' `touched_by` uses.

        Args:
            smaller: Fewer samples or steps, each in words. An empty text means that this run does not depart.
            analogue: Another model or task, or a guessed protocol, likewise.
        """
        self._departures |= {name: claims.Departure(text) for name, text in smaller.items()}
        self._departures |= {name: claims.Departure(text, analogue=True) for name, text in analogue.items()}

    def claim(
        self,
        name: str,
        found: Measured,
        *,
        beside: Mapping[str, Estimate] | None = None,
        baseline: claims.Baseline | None = None,
        seeds: int = 0,
    ) -> None:
        """Judge one claim of data/published/<chapter>_claims.csv. `verdicts` shows its row.

        Args:
            name: The claim's id.
            found: Its estimate; or one for each layer or rival, which must all hold; or why it was not run.
            beside: Further estimates that a reader needs, and that do not decide it.
            baseline: A published figure for a rival or control, with ours under the same protocol.
            seeds: How many training seeds the intervals count.
        """
        if name not in self._claims:
            raise unknown("claim", name, self._claims)
        stated = self._claims[name]
        evidence = claims.Evidence(found, beside or {}, baseline, seeds)
        departures = claims.touching(stated, self._departures)
        self._judged[name] = claims.ledger_row(self._name, stated, evidence, departures)
        self._unshown.append(name)

    def verdicts(self, evidence: Mapping[str, Measured] | None = None, *, seeds: int = 0) -> Shown:
        """Return a table of the claims judged since the last call (none at `quick`), for links to land on.

        Args:
            evidence: Further claims to judge first: for each id, what `claim` takes as `found`.
            seeds: How many training seeds the intervals of those count.
        """
        for name, measured in (evidence or {}).items():
            self.claim(name, measured, seeds=seeds)
        names = dict.fromkeys(self._unshown)
        self._unshown = []
        rows = [] if self._chosen.profile == "quick" else [self._judged[name] for name in names]
        return ledger_table(claims.as_ledger(rows))

    def conclude(
        self,
        evidence: Mapping[str, Estimate | str] | None = None,
        departures: Sequence[str] = (),
        unaltered: Collection[str] = (),
    ) -> pd.DataFrame:
        """Save the run in `results_dir`, and return its ledger, which is empty at `quick` or without claims.

        Args:
            evidence: For a chapter that judges all its claims here: each id's estimate, or why it has none.
            departures: With `evidence`, each way in which the run is smaller than the paper's.
            unaltered: With `evidence`, the claims that no departure touches.
        """
        chosen = self._chosen
        if evidence is not None:
            ledger = claims.judge(self._name, evidence, departures, unaltered)
        else:
            listed = self._claims if self._judged else {}
            claims.require_all(self._name, listed, self._judged)
            ledger = claims.as_ledger(self._judged[name] for name in listed)
        if chosen.profile == "quick":
            ledger = ledger.iloc[:0]
        if chosen.results_dir:
            about = {"chapter": self._name, "command": self.command(), "profile": chosen.profile}
            manifest = about | {"parameters": chosen.values} | self._run.manifest()
            tables, files = self._run.contents()
            results = recording.Recording(manifest, tables, claims.as_records(ledger), files)
            results.write(Path(chosen.results_dir))
        return ledger


def _short(commit: str | None) -> str:
    commit = commit or "unknown"
    return f"{commit[:7]}-dirty" if commit.endswith("-dirty") else commit[:7]
