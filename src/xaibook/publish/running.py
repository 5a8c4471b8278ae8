"""`xaibook run`: compute one chapter, and on request make its results the book's."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from xaibook import paths
from xaibook.errors import InputError, XaibookError
from xaibook.files import check_writable
from xaibook.publish.notebooks import Notebook, find_chapter
from xaibook.publish.parameters import Parameters
from xaibook.store.recording import check_replaceable, failed_rows, read_intact


def run_chapter(name: str, given: Mapping[str, Any], out: Path, *, record: bool) -> tuple[Path, Path | None]:
    """Compute a chapter into the folder `out`. Returns the executed notebook and any results folder."""
    notebook = find_chapter(name)
    if record and notebook.is_live():
        raise InputError(f"{name} is computed whenever the book is built, so it has nothing to --record.")
    parameters = _computing(notebook, given)
    if record and (parameters.profile != "book" or parameters.changes or parameters.precision != "fp32"):
        raise InputError(
            "--record stores what the book prints, so it takes the book profile unchanged. Edit the profile "
            "in the notebook, or leave --record out: the results are saved beside the notebook anyway."
        )
    if record and not paths.in_checkout():
        raise InputError(
            "--record updates data/results/ in a checkout. Clone the repository and run it there."
        )
    output = out / f"{name}-{parameters.profile}.ipynb"
    check_writable(output)
    if notebook.is_live():
        notebook.execute(parameters, output, show_steps=True)
        return output, None
    results = Path(parameters.results_dir or output.with_suffix(""))
    check_replaceable(results)
    check_writable(results.parent / output.name)
    notebook.execute(replace(parameters, results_dir=str(results)), output, show_steps=True)

    if record:
        _record(results, name)
    return output, results


def _record(results: Path, name: str) -> None:
    recording = read_intact(results)
    scores = recording.tables["scores"]
    broken = [*failed_rows(recording.tables), *scores.loc[scores["status"] == "unavailable", "detail"]]
    if broken:
        raise XaibookError(
            f"Nothing was recorded, because {len(broken)} rows failed or lack weights. The first says: "
            f"{broken[0]} Fix it and rerun; the other rows are in the cache."
        )
    recording.manifest["command"] += " --record"
    recording.write(paths.results_dir() / name)


def dry_run(name: str, given: Mapping[str, Any]) -> tuple[str, bool]:
    """Describe what a run needs and would cost on this machine, and say whether it could start."""
    from xaibook.models.devices import choose_device, hardware
    from xaibook.publish.costs import estimate, pass_seconds

    notebook = find_chapter(name)
    parameters = _computing(notebook, given)
    device = choose_device(parameters.device)
    items = list(notebook.needs(parameters).items())
    lines = [parameters.command(name), f"Device: {hardware(device)}", "Needs:" if items else "Needs nothing."]
    for item in items:
        lines += [f"  {item.kind:9}{item.name:44} {item.state}"]
        if item.fix:
            lines += [f"           {item.fix}"]
    if cost := estimate(notebook, parameters, pass_seconds(parameters.device)):
        lines += [f"Time: about {_duration(cost.seconds)}, from an empty cache and without downloads"]
        lines += [f"Memory: about {cost.gigabytes:.1f} GB"]
        if parameters.profile == "paper" or parameters.changes or device.type != "cpu":
            lines += ["Both are scaled from other runs on a CPU, so take them as an order of magnitude."]
    missing = sum(bool(item.fix) for item in items)
    lines += [f"It cannot start: {missing} of its needs are not met." if missing else "It can start."]
    return "\n".join(lines), not missing


def _computing(notebook: Notebook, given: Mapping[str, Any]) -> Parameters:
    parameters = notebook.resolve({"mode": "compute", **given})
    if parameters.mode == "replay":
        raise InputError("`xaibook run` always computes. To replay the recorded rows, use `xaibook build`.")
    return parameters


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{float(f'{seconds / length:.2g}'):,g} {unit}"
    return f"{seconds:.0f} seconds"
