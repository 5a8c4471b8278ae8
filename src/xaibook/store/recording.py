"""A run's results on disk: Parquet tables, the ledger, weights, and a manifest with their provenance."""

import hashlib
import json
import platform
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from xaibook import paths
from xaibook.errors import InputError, XaibookError, describe
from xaibook.files import replacing
from xaibook.store.checksum import table_checksum

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
LEDGER = "claims.json"


@dataclass(frozen=True)
class Recording:
    manifest: dict[str, Any]
    tables: dict[str, pd.DataFrame]
    claims: list[dict[str, Any]]
    files: dict[str, bytes] = field(default_factory=dict)

    def checksums(self) -> dict[str, str]:
        """Hash the values rather than the files, which another Parquet writer would change."""
        contents = {"claims": json.dumps(self.claims, sort_keys=True).encode()} | self.files
        return {name: table_checksum(table) for name, table in self.tables.items()} | {
            name: hashlib.sha256(content).hexdigest() for name, content in contents.items()
        }

    def altered(self) -> list[str]:
        """List the tables and files that are no longer as the run wrote them."""
        return [name for name, now in self.checksums().items() if now != self.manifest["checksums"][name]]

    def write(self, folder: Path) -> None:
        check_replaceable(folder)
        manifest = {"format_version": FORMAT_VERSION, **self.manifest}
        manifest |= {"tables": list(self.tables), "files": list(self.files), "checksums": self.checksums()}
        with replacing(folder) as draft:
            draft.mkdir()
            for name, table in self.tables.items():
                # As bytes, because Arrow cannot open a path that is not UTF-8.
                (draft / f"{name}.parquet").write_bytes(table.to_parquet(index=False, compression="zstd"))
            for name, content in self.files.items():
                (draft / name).write_bytes(content)
            _write_json(draft / LEDGER, self.claims)
            _write_json(draft / MANIFEST, manifest)


def check_replaceable(folder: Path) -> None:
    """Results replace a whole folder, so it must hold nothing but an earlier run's."""
    if not folder.exists():
        return
    ours = set()
    if (folder / MANIFEST).is_file():
        manifest = read_manifest(folder)
        ours = {MANIFEST, LEDGER, *manifest["files"], *(f"{name}.parquet" for name in manifest["tables"])}
    if not folder.is_dir() or {path.name for path in folder.iterdir()} - ours - {".DS_Store"}:
        raise InputError(f"{folder} holds other files than a run's results. Choose a new or empty folder.")


def read_recording(folder: Path) -> Recording:
    manifest = read_manifest(folder)
    try:
        tables = {
            name: pd.read_parquet(BytesIO((folder / f"{name}.parquet").read_bytes()))
            for name in manifest["tables"]
        }
        files = {name: (folder / name).read_bytes() for name in manifest["files"]}
        return Recording(manifest, tables, json.loads((folder / LEDGER).read_bytes()), files)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise _damaged(folder, error) from error


def read_intact(folder: Path) -> Recording:
    """As `read_recording`, but it refuses values that fail their checksum."""
    recording = read_recording(folder)
    if altered := recording.altered():
        raise _damaged(folder, XaibookError(f"{', '.join(altered)} fail their checksum"))
    return recording


def read_ledger(folder: Path) -> list[dict[str, Any]]:
    """Read a run's claims, checked, without its rows."""
    manifest = read_manifest(folder)
    try:
        claims = json.loads((folder / LEDGER).read_bytes())
    except (OSError, ValueError) as error:
        raise _damaged(folder, error) from error
    if Recording(manifest, {}, claims).altered():
        raise _damaged(folder, XaibookError("its claims fail their checksum"))
    return list(claims)


def failed_rows(tables: Mapping[str, Any]) -> list[str]:
    """List the `detail` of each row whose status is "failed"."""
    scored = [table for table in tables.values() if isinstance(table, pd.DataFrame) and "status" in table]
    return [
        detail
        for rows in scored
        for detail in rows.reindex(columns=["detail"], fill_value="")["detail"][rows["status"] == "failed"]
    ]


def compute_minutes(manifest: Mapping[str, Any]) -> float:
    """Return what a run's rows and studies took, whether or not it found them in the cache."""
    return (manifest["compute_seconds"] + manifest.get("training_seconds", 0)) / 60


def paper_of(chapter: str) -> str:
    return chapter.removesuffix("_controls")


def paper_recordings(chapter: str, apart_from: str = "") -> dict[str, Recording]:
    """Read the recordings of a paper's two chapters, which share some audits and studies."""
    names = [
        name for name in recorded_chapters() if paper_of(name) == paper_of(chapter) and name != apart_from
    ]
    names.sort(key=lambda name: name == chapter)  # the last is asked first, and knows what its own rows took
    return {name: read_intact(paths.results_dir() / name) for name in names}


def recorded_chapters() -> list[str]:
    return sorted(path.parent.name for path in paths.results_dir().glob(f"[!.]*/{MANIFEST}"))


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise XaibookError(
                f"{folder} is in format {manifest['format_version']}, and this xaibook reads up to "
                f"{FORMAT_VERSION}. Upgrade xaibook."
            )
        for name in [*manifest["tables"], *manifest.setdefault("files", []), "claims"]:
            manifest["checksums"][name]
            if Path(name).name != name:
                raise ValueError(f"{name!r} lies outside the folder")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, error) from error
    return dict(manifest)


def _damaged(folder: Path, error: Exception) -> XaibookError:
    return XaibookError(
        f"Cannot read the results in {folder} ({describe(error)}). Restore them from git or reinstall, "
        f"or make them with `xaibook run {folder.name} --record`."
    )


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n", "utf-8")


_LIBRARIES = (
    "xaibook",
    "torch",
    "torchvision",
    "timm",
    "captum",
    "grad-cam",
    "numpy",
    "scipy",
    "scikit-learn",
    "pillow",
    "pycocotools",
)


def commit() -> str | None:
    """The checkout's commit, with "-dirty" if its code or notebooks differ from it. None outside git."""
    if not (paths.project_dir() / ".git").exists():
        return None

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=paths.project_dir(), text=True).strip()

    try:
        changed = git("status", "--porcelain", "src", "notebooks", "data/published")
        return git("rev-parse", "HEAD") + ("-dirty" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def libraries() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
