"""`xaibook run`: compute one chapter, and on request make its results the book's."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from xaibook import paths
from xaibook.errors import InputError, XaibookError
from xaibook.experiments.recording import check_replaceable, read_recording
from xaibook.publish.notebooks import find_chapter


def run_chapter(name: str, given: Mapping[str, Any], out: Path, *, record: bool) -> tuple[Path, Path | None]:
    """Compute a chapter into the folder `out`. Returns the executed notebook and any results folder."""
    notebook = find_chapter(name)
    if record and notebook.is_live():
        raise InputError(f"{name} is computed whenever the book is built, so it has nothing to --record.")
    parameters = notebook.resolve({"mode": "compute", **given})
    if parameters.mode == "replay":
        raise InputError("`xaibook run` always computes. To replay the recorded rows, use `xaibook build`.")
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
    if notebook.is_live():
        notebook.execute(parameters, output)
        return output, None
    results = Path(parameters.results_dir or output.with_suffix(""))
    check_replaceable(results)
    notebook.execute(replace(parameters, results_dir=str(results)), output)

    recording = read_recording(results)
    scores = recording.tables["scores"]
    broken = scores[scores["status"].isin(["failed", "unavailable"])]
    if record and not broken.empty:
        raise XaibookError(
            f"Nothing was recorded, because {len(broken)} rows failed or lack weights. The first says: "
            f"{broken['detail'].iloc[0]} Mend that and run again; the other rows are in the cache."
        )
    if record:
        recording.manifest["command"] += " --record"
        recording.write(paths.results_dir() / name)
    return output, results
