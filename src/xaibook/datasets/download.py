"""Fetch a data set's archives, check them, and unpack them so that its folder is complete or absent."""

import shutil
import tarfile
import zipfile
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

import pooch

from xaibook import paths
from xaibook.datasets.catalog import count_on_hand, source
from xaibook.errors import InputError, XaibookError, describe


def obtain(name: str) -> int:
    """Download a named data set unless it is on hand, and return its count of images."""
    wanted = source(name)
    root = paths.data_dir() / name
    by_hand = wanted.by_hand.format(root=root)
    if count := count_on_hand(name):
        return count
    if wanted.parts:
        for part in wanted.parts:
            obtain(part)
        return count_on_hand(name)
    if not wanted.archives:
        raise XaibookError(by_hand)
    try:
        download(wanted.archives, root)
    except XaibookError as error:
        raise XaibookError(f"{error} {by_hand}".strip()) from error
    return count_on_hand(name)


def download(archives: Mapping[str, str], target: Path) -> None:
    """Unpack `archives`, a checksum by URL, into a new folder. A second try reuses finished downloads."""
    if target.exists() and any(target.iterdir()):
        raise InputError(f"{target} holds files, but not the data set. Move them away and try again.")
    staging = target.with_name(f".{target.name}.download")
    fetched = [_fetch(url, checksum, staging) for url, checksum in archives.items()]
    unpacked = staging / "unpacked"
    shutil.rmtree(unpacked, ignore_errors=True)  # left by a run that was killed
    try:
        unpacked.mkdir()
        for path in fetched:
            _unpack(path, unpacked)
        if target.exists():
            target.rmdir()
        unpacked.rename(target)
    finally:
        shutil.rmtree(unpacked, ignore_errors=True)
    shutil.rmtree(staging)


def _fetch(url: str, checksum: str, folder: Path) -> Path:
    try:
        return Path(pooch.retrieve(url, checksum, url.rsplit("/", 1)[-1], folder, progressbar=True))
    except ValueError as error:
        raise XaibookError(
            f"{url} does not have the checksum {checksum}, so it was discarded. "
            "Try again; if it still differs, the file has changed at its source."
        ) from error
    except OSError as error:
        raise XaibookError(
            f"Cannot download {url} ({describe(error)}). Check the connection and the free space, "
            f"or put the file in {folder} yourself, and run the command again."
        ) from error


def _unpack(path: Path, folder: Path) -> None:
    try:
        if tarfile.is_tarfile(path):
            with tarfile.open(path) as tar:
                for member in tar:
                    _check_member(path, member.name, plain=member.isfile() or member.isdir())
                tar.extractall(folder, filter="data")
        elif path.suffixes == [".gz"]:  # one compressed file, which its loader reads as it is
            shutil.copy(path, folder)
        else:
            with zipfile.ZipFile(path) as archive:
                for name in archive.namelist():
                    _check_member(path, name, plain=True)  # zipfile writes a link as an ordinary file
                archive.extractall(folder)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, OSError) as error:
        raise XaibookError(
            f"Cannot unpack {path} ({describe(error)}). Check the free space, and run the command again."
        ) from error


def _check_member(archive: Path, name: str, *, plain: bool) -> None:
    member = PureWindowsPath(name)  # understands both kinds of slash, and drive letters
    if not plain or member.anchor or ".." in member.parts:
        raise XaibookError(
            f"{archive.name} holds {name!r}, which is a link or points outside its folder. Nothing was "
            "unpacked; get the data set from its publisher."
        )
