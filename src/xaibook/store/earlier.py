"""Recorded rows, offered to a run that extends them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from xaibook.errors import XaibookError
from xaibook.store.recording import Recording
from xaibook.store.table import KEY, Row, decode_settings, options_text


class Earlier:
    """Gives a row only for the very weights, pixels, settings and version that made it."""

    def __init__(self, recordings: Mapping[str, Recording]) -> None:
        self._manifests = {name: each.manifest for name, each in recordings.items()}
        self._rows = dict(row for name, each in recordings.items() for row in _keyed_rows(name, each))

    def row(self, weights: str, content: str, wanted: Row) -> Row:
        return self._rows.get(_key(weights, content, wanted), {})

    def sources(self, rows: Iterable[Row]) -> list[dict[str, Any]]:
        """The runs that some of `rows` were carried from, each with the runs that it extended in turn."""
        counts = Counter(row["carried_from"] for row in rows if "carried_from" in row)
        return [
            {"chapter": name, "rows": count, "extends": self._manifests[name].get("extends", [])}
            | {key: self._manifests[name][key] for key in ("commit", "hardware", "libraries")}
            for name, count in counts.items()
        ]


def lineage(manifest: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Every run that a run's rows may have come from."""
    return [run for source in manifest.get("extends", []) for run in (source, *lineage(source))]


def _keyed_rows(name: str, recording: Recording) -> Iterator[tuple[tuple[Any, ...], Row]]:
    if altered := recording.altered():
        raise XaibookError(f"The recorded {altered[0]} of {name} fail their checksum. Restore them from git.")
    manifest, samples = recording.manifest, recording.tables["samples"]
    contents = {(each.dataset, each.options, each.sample): each.fingerprint for each in samples.itertuples()}
    rows = recording.tables["scores"].query("status not in ['failed', 'unavailable']")
    options = {text: options_text(decode_settings(text, "data")) for text in set(rows["settings"])}
    origin = {"seconds": manifest["compute_seconds"] / max(len(rows), 1), "carried_from": name}
    for row in rows.to_dict("records"):
        content = contents[row["dataset"], options[row["settings"]], row["sample"]]
        outcome = {column: row[column] for column in ("target", "value", "status", "detail")}
        yield _key(manifest["weights"].get(row["model"]), content, row), outcome | origin


def _key(weights: str | None, content: str, row: Row) -> tuple[Any, ...]:
    return weights, content, row["version"], *(row[each] for each in KEY)
