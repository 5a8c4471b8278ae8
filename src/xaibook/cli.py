"""The `xaibook` command. Each command imports what it needs, so that `--help` answers at once."""

import io
import json
import random
import sys
import warnings
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from xaibook import papers, paths
from xaibook.errors import DataMissing, InputError, XaibookError, unknown
from xaibook.models.allocator import keep_freed_memory
from xaibook.own import commands as own_commands
from xaibook.own.commands import Device

app = typer.Typer(
    help="Heatmaps on Trial: audit your own model, build the book, rerun its chapters and check its results.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(own_commands.audit)
app.command()(own_commands.explain)
app.command()(own_commands.compare)
data_app = typer.Typer(help="See and obtain the data sets.", no_args_is_help=True)
app.add_typer(data_app, name="data")

Profile = Annotated[str, typer.Option(help="quick, book or paper.")]
Repeated = list[str] | None


@app.callback(invoke_without_command=True)
def options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"xaibook {metadata.version('xaibook')}")
        raise typer.Exit


@app.command()
def build(
    chapters: Annotated[
        Repeated, typer.Argument(help="Build only these. By default, the whole book.")
    ] = None,
    profile: Profile = "book",
    out: Annotated[Path, typer.Option(help="The site's folder.")] = Path("site"),
    public: Annotated[bool, typer.Option("--public", help="Show only images that may be published.")] = False,
    results: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Show your own runs from here. May be repeated.")
    ] = None,
    get_data: Annotated[
        bool, typer.Option("--get-data", help="First download the free data sets that the galleries show.")
    ] = False,
) -> None:
    """Run the notebooks and build the site. The book profile replays the recorded rows."""
    from xaibook.publish.reruns import find_runs
    from xaibook.publish.site import build_site

    only = chapters or []
    runs = find_runs(results or (), only)
    front = build_site(profile, out, public=public, only=only, runs=runs, get_data=get_data)
    print(f"The book is at {front}")


@app.command()
def run(
    chapter: str,
    profile: Profile = "book",
    parameter: Annotated[
        Repeated, typer.Option("-p", metavar="NAME VALUE", help="Change a parameter. May be repeated.")
    ] = None,
    device: Device = "auto",
    precision: Annotated[str, typer.Option(help="fp32, or bf16 for mixed precision.")] = "fp32",
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on a Dask cluster.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the notebook and its results.")] = Path("runs"),
    record: Annotated[bool, typer.Option("--record", help="Also update data/results/.")] = False,
    dry: Annotated[bool, typer.Option("--dry-run", help="Only list its needs, time and memory.")] = False,
    page: Annotated[bool, typer.Option(help="Also write the chapter as HTML.")] = True,
) -> None:
    """Compute one chapter, resuming from the cache, and write its notebook, its results and its page."""
    from xaibook.publish.reruns import run_chapter
    from xaibook.publish.site import build_site

    given = {"profile": profile, "device": device, "precision": precision, "scheduler": scheduler}
    given |= dict(pair.partition("=")[::2] for pair in parameter or [])
    if dry:
        from xaibook.publish.costs import dry_run  # imports torch

        text, ready = dry_run(chapter, given)
        print(text)
        raise typer.Exit(int(not ready))
    done = run_chapter(chapter, given, out, record=record)
    print(f"Notebook: {done.notebook}")
    if done.results:
        print(f"Results:  {done.results}")
    if record:
        print(f"Recorded: data/results/{chapter}")
    if page:
        folder = done.notebook.with_name(f"{done.notebook.stem}-page")
        try:
            print(f"Page:     {build_site(profile, folder, only=[chapter], runs=[done])}")
        except (XaibookError, OSError) as error:  # the run itself has succeeded
            warnings.warn(f"No page was written. {error}", stacklevel=1)
    if table := done.claims():
        print(f"\n{table}")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The folder for your copies of the notebooks.")] = Path("lab"),
    site: Annotated[Path, typer.Option(help="The built book, for the links to its pages.")] = Path("site"),
    start: Annotated[bool, typer.Option(help="Start JupyterLab on them.")] = True,
) -> None:
    """Write a reader's copy of each chapter, and open them in JupyterLab. Your changes are kept.

    Any other option, such as --no-browser or --allow-root, goes to JupyterLab.
    """
    from xaibook.publish.teaching import is_built, start_lab, write_lab

    if context.args and not start:
        raise InputError(f"{context.args[0]} would go to JupyterLab, which --no-start does not start.")
    if stray := [word for word in context.args if not word.startswith("--")]:
        raise InputError(f"Cannot place {stray[0]!r}. Give JupyterLab's options as --name=value.")
    if start and find_spec("jupyterlab") is None:
        raise XaibookError("JupyterLab is not installed. Run `pip install jupyterlab`, or add --no-start.")
    kept = write_lab(out, site_is_served=start and is_built(site))
    print(f"The notebooks are in {out}.")
    if kept:
        print(f"Kept with your changes: {', '.join(kept)}. Delete one to get a fresh copy.")
    if start:
        if not is_built(site):
            print(f"No book is built in {site}. For links to its other pages, run `xaibook build` first.")
        start_lab(out, site, context.args)


@app.command()
def homework(
    lesson: Annotated[str, typer.Argument(help="Its number, from 1 to 6.")],
    out: Annotated[Path, typer.Option(help="The folder for the sheet.")] = Path("homework"),
    solutions: Annotated[bool, typer.Option("--solutions", help="Write the solved sheet.")] = False,
) -> None:
    """Write a lesson's homework as a notebook: each exercise with a starter cell, a hint and a check."""
    from xaibook.publish.teaching import write_homework

    print(f"The sheet is at {write_homework(lesson, out, solutions=solutions)}")


@app.command()
def claims(
    source: Annotated[str | None, typer.Argument(help="A chapter, or a run's folder of results.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print the ledger of claims: the whole book's, a chapter's, or that of your own run."""
    from xaibook.report.claims import as_ledger, as_records
    from xaibook.report.ledger import ledger_text
    from xaibook.store.recording import MANIFEST, read_ledger, recorded_chapters

    folders = {name: paths.results_dir() / name for name in recorded_chapters()}
    if source is not None:
        if (own := Path(source).expanduser()).is_dir() and (
            source not in folders or (own / MANIFEST).exists()
        ):
            if not (own / MANIFEST).exists():
                inside = ", ".join(sorted(str(path.parent) for path in own.glob(f"[!.]*/{MANIFEST}")))
                raise InputError(
                    f"{own} is no run's folder of results. Give {inside or 'one that run wrote'}."
                )
            folders = {source: own}
        elif source not in folders:
            raise unknown("chapter or folder of results", source, folders)
        folders = {source: folders[source]}
    ledger = as_ledger(row for folder in folders.values() for row in read_ledger(folder))
    if as_json:
        print(json.dumps(as_records(ledger), indent=2))
    else:
        print(ledger_text(ledger) or f"{source} has no claims. A run at the quick profile judges none.")


@app.command()
def verify(
    chapter: Annotated[str | None, typer.Argument(help="By default, every recorded chapter.")] = None,
    photos: Annotated[int, typer.Option(min=1, help="Images for each model and data set.")] = 5,
    seed: Annotated[int | None, typer.Option(help="Repeat an earlier draw.")] = None,
    device: Device = "auto",
    retrain: Annotated[bool, typer.Option("--retrain", help="Also train each kind of model again.")] = False,
) -> None:
    """Recompute a random sample of the recorded rows, and compare."""
    from xaibook.publish.notebooks import chapters
    from xaibook.store import recording

    if chapter in chapters() and chapters()[chapter].is_live():
        print(
            f"{chapter}: nothing to compare. It records no rows, and computes all that it shows when it runs."
        )
        return
    names = recording.recorded_chapters()
    if chapter is not None and chapter not in names:
        raise unknown("recorded chapter", chapter, names)
    from xaibook.experiments import retraining
    from xaibook.experiments.checks import Checks
    from xaibook.experiments.studies import recorded_outcomes
    from xaibook.experiments.verify import verify as verify_recording

    papers.load()
    seed = random.randrange(10**6) if seed is None else seed
    failed = False
    missing = []
    for name in (chosen := [chapter] if chapter else names):
        stored = recording.read_recording(paths.results_dir() / name)
        try:
            checks = verify_recording(stored, photos=photos, seed=seed, device=device)
        except DataMissing as error:
            checks = Checks(notes=[str(error)])
        if retrain:
            retraining.retrain(recorded_outcomes(stored).values(), checks, seed=seed, device=device)
        if not checks.rows and not checks.problems:
            missing.append(f"{name}: {' '.join(checks.notes)}")
            continue
        print(*checks.notes, *(f"DIFFERS: {problem}" for problem in checks.problems), sep="\n")
        print(f"{name}: {checks.result()} (--seed {seed}). {checks.summary()}.")
        failed = failed or bool(checks.problems)
    if len(missing) == len(chosen):
        raise DataMissing("\n".join(missing))
    for message in missing:
        print(message)
    raise typer.Exit(int(failed))


@app.command()
def bench(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    images: Annotated[int, typer.Option(min=1, max=20, help="How many of the packaged photos.")] = 2,
    model: Annotated[str | None, typer.Option(help="One model, in place of ResNet-50 and ViT-B/16.")] = None,
    device: Device = "auto",
) -> None:
    """Time the package beside Captum, grad-cam and Quantus, and check that the results agree."""
    if find_spec("quantus") is None:
        raise XaibookError("The benchmark needs Quantus. Run: pip install quantus==0.6.0")
    from xaibook.bench.measure import CNN, VIT, measure
    from xaibook.report.speed import speed_text

    timings = measure(model or CNN, images, device, also=None if model else VIT)
    print(json.dumps(timings, indent=2) if as_json else speed_text(timings))
    if any(work["agree"] is False for work in [*timings["workloads"], *timings["more_workloads"]]):
        raise XaibookError(
            "The results disagree with a peer's, so the times compare different work. Report it."
        )


@app.command("list")
def list_all() -> None:
    """List the chapters with their parameters, the methods and the metrics."""
    from xaibook.explainers.catalog import METHODS
    from xaibook.metrics.catalog import METRICS
    from xaibook.publish.notebooks import chapters
    from xaibook.publish.parameters import HOW_TO_RUN, as_text

    print(f"Chapters (each also takes {', '.join(HOW_TO_RUN)})")
    for name, notebook in chapters().items():
        print(f"  {name}: {notebook.title()}")
        profiles = notebook.profiles()
        for parameter, value in profiles["book"].items():
            print(f"    {parameter:16}{as_text(value)}")
            for profile, values in profiles.items():
                if values.get(parameter, value) != value:
                    print(f"    {'':16}  {profile}: {as_text(values[parameter])}")
    print("\nMethods")
    for name, method in METHODS.items():
        print(f"  {name:26}{method.family}{', many passes' if method.costly else ''}")
    print("\nMetrics")
    for name, metric in METRICS.items():
        print(f"  {name:26}{metric.family}, {metric.better} is better")


@data_app.command("list")
def list_data() -> None:
    """Show which data sets are on hand."""
    from xaibook.datasets.catalog import DATASETS, count_on_hand

    papers.load()
    print(f"Data folder: {paths.data_dir()} (set XAIBOOK_DATA to change it)")
    for name, source in DATASETS.items():
        try:
            count = count_on_hand(name)
            print(f"  {name:18}{f'{count:,} images' if count else 'missing':16}{source.content}")
        except InputError as error:
            print(f"  {name:18}{'unreadable':16}{error}")


@data_app.command("get")
def get_data(name: str) -> None:
    """Download a data set, or say how to obtain it."""
    from xaibook.datasets.download import obtain

    papers.load()
    print(f"{name} is on hand: {obtain(name):,} images.")


def _join_parameters(words: list[str]) -> list[str]:
    """Turn each `-p NAME VALUE` into `-p NAME=VALUE`: Typer has no repeated option of two words."""
    if "-p" not in words:
        return words
    at = words.index("-p")
    pair = words[at + 1 : at + 3]
    if len(pair) < 2 or "=" in pair[0] or pair[1] == "-p" or pair[1].startswith("--"):
        raise InputError("-p takes a name and a value, as in `-p seed 1`.")
    return [*words[:at], "-p", "=".join(pair), *_join_parameters(words[at + 3 :])]


def main() -> None:
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may not fit the terminal's encoding
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(_join_parameters(sys.argv[1:]), prog_name="xaibook")
    except XaibookError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the free space.")
