"""Finished studies on disk: a folder for each in the cache, and shared tables in a recording."""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from xaibook.errors import XaibookError
from xaibook.files import replacing, warn_unwritable
from xaibook.seeding import fingerprint
from xaibook.store.recording import Recording, failed_rows, read_recording

FOLDER = "studies-v1"
_WEIGHTS = "weights.safetensors"


class StoredStudy(NamedTuple):
    tables: dict[str, pd.DataFrame]
    facts: dict[str, Any]
    weights: bytes | None


def short_id(key: str) -> str:
    return fingerprint(key)[:8]


def kind_of(key: str) -> str:
    return json.loads(key).get("kind", "training")


def read_cached(folder: Path) -> StoredStudy | None:
    """Read a study from the cache. Return None if it is absent or damaged."""
    with suppress(XaibookError, KeyError):
        stored = read_recording(folder)
        facts = stored.manifest["facts"]
        # The first release kept failed rows, and no checksum of the facts.
        intact = stored.manifest.get("facts_checksum", fingerprint(facts)) == fingerprint(facts)
        if intact and not stored.altered() and not failed_rows(stored.tables):
            return StoredStudy(stored.tables, facts, stored.files.get(_WEIGHTS))
    return None


def write_cached(folder: Path, key: str, study: StoredStudy) -> bool:
    """Keep a study in the cache, and say whether that worked. A full disk only warns."""
    files = {} if study.weights is None else {_WEIGHTS: study.weights}
    manifest = {"study": key, "facts": study.facts, "facts_checksum": fingerprint(study.facts)}
    try:
        with replacing(folder) as draft:  # `write` itself refuses to replace a damaged folder
            Recording(manifest, study.tables, [], files).write(draft)
    except OSError as error:
        warn_unwritable(folder.parents[1], error)
        return False
    return True


def to_recording(studies: Mapping[str, StoredStudy]) -> tuple[dict[str, pd.DataFrame], dict[str, bytes]]:
    """Lay studies out, by key, as a recording's tables and its files of weights.

    A classifier's training, whose key has no kind, is listed in `trainings` and any other in `studies`.
    """
    listed = defaultdict(list)
    rows = defaultdict(list)
    files = {}
    for key, study in studies.items():
        identity = json.loads(key)
        file = ""
        if study.weights is not None:
            file = f"{identity.get('kind') or identity['network']}-{short_id(key)}.safetensors"
            files[file] = study.weights
        facts = json.dumps(study.facts)
        if "kind" in identity:
            name = short_id(key)
            titles = json.dumps(list(study.tables))
            listed["studies"].append(
                {"study": name, "key": key, "facts": facts, "tables": titles, "weights": file}
            )
            for title, table in study.tables.items():
                rows[f"{identity['kind']}_{title}"].append(table.assign(study=name))
        else:
            name = f"{identity['title']} (seed {identity['seed']})"
            listed["trainings"].append({"model": name, "training": key, "facts": facts, "weights": file})
            rows["predictions"].append(study.tables["predictions"].assign(model=name))
    tables = {title: pd.DataFrame(entries) for title, entries in listed.items()}
    return tables | {title: pd.concat(parts, ignore_index=True) for title, parts in rows.items()}, files


def from_recording(recording: Recording) -> dict[str, StoredStudy]:
    """Read back what `to_recording` laid out."""

    def rows_of(title: str, column: str, name: str) -> pd.DataFrame:
        table = recording.tables[title]
        return table[table[column] == name].drop(columns=column).reset_index(drop=True)

    studies = {}
    for row in recording.tables.get("trainings", pd.DataFrame()).itertuples():
        tables = {"predictions": rows_of("predictions", "model", row.model)}
        studies[row.training] = StoredStudy(tables, json.loads(row.facts), recording.files.get(row.weights))
    for row in recording.tables.get("studies", pd.DataFrame()).itertuples():
        kind = kind_of(row.key)
        tables = {title: rows_of(f"{kind}_{title}", "study", row.study) for title in json.loads(row.tables)}
        studies[row.key] = StoredStudy(tables, json.loads(row.facts), recording.files.get(row.weights))
    return studies
