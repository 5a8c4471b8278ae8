"""A recording's rows by their key, for a run that replays them or extends them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from xaibook.store.recording import Recording
from xaibook.store.table import KEY, Row, curve_points, decode_settings, options_text, row_key

_UNREPEATABLE = ["failed", "unavailable"]


class RowIndex:
    """Looks rows up in the recording of the chapter `name`, whose checksums its reader has checked."""

    def __init__(self, recording: Recording, name: str = "") -> None:
        self.recording = recording
        self.name = name
        scores = recording.tables["scores"]
        self._rows = {(*row_key(row), row["version"]): row for row in scores.to_dict("records")}
        samples = recording.tables["samples"].set_index(["dataset", "options", "sample"])
        self._contents = samples["fingerprint"].to_dict()
        self._computed = int((~scores["status"].isin(_UNREPEATABLE)).sum())

    def get(self, blank: Row) -> Row | None:
        return self._rows.get((*row_key(blank), blank["version"]))

    def carried(self, blank: Row) -> Row | None:
        """Return the recorded row only if the very same `weights` and `content` made it."""
        row = self.get(blank)
        if row is None or row["status"] in _UNREPEATABLE:
            return None
        manifest = self.recording.manifest
        options = options_text(decode_settings(row["settings"], "data"))
        content = self._contents[row["dataset"], options, row["sample"]]
        if content != blank["content"] or manifest["weights"].get(row["model"]) != blank["weights"]:
            return None
        return row | {"seconds": manifest["compute_seconds"] / self._computed, "source": self.name}

    @cached_property
    def curves(self) -> dict[Any, Row]:
        """The recorded curves, by `row_key`."""
        points = self.recording.tables.get("curves", curve_points([]))
        x, y = points[["fraction", "probability"]].to_numpy().T
        return {
            key: {"fractions": x[indices].tolist(), "curve": y[indices].tolist()}
            for key, indices in points.groupby(KEY).indices.items()
        }

    def origin(self, rows: int, studies: int) -> dict[str, Any]:
        """Describe this run, for the manifest of one that carried so many `rows` and `studies` over."""
        manifest = self.recording.manifest
        origin = {
            "chapter": self.name,
            "rows": rows,
            "studies": studies,
            "extends": manifest.get("extends", []),
        }
        return origin | {key: manifest[key] for key in ("commit", "hardware", "libraries")}


def lineage(manifest: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """List every run that a run's rows may have come from."""
    return [run for source in manifest.get("extends", []) for run in (source, *lineage(source))]
