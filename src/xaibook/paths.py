"""Where the book's sources, the data sets and the cache are."""

import os
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).resolve().parent


def in_checkout() -> bool:
    return not (_PACKAGE / "_project").is_dir()


def project_dir() -> Path:
    """The folder with book/, notebooks/ and data/: the checkout, or the copy that a wheel carries."""
    return _PACKAGE.parents[1] if in_checkout() else _PACKAGE / "_project"


def results_dir() -> Path:
    return project_dir() / "data" / "results"


def data_dir() -> Path:
    return _from_environment("XAIBOOK_DATA", platformdirs.user_data_dir("xaibook"))


def cache_dir() -> Path:
    return _from_environment("XAIBOOK_CACHE", platformdirs.user_cache_dir("xaibook"))


def _from_environment(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().resolve()
