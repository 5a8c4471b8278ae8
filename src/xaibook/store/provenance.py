"""The code and the libraries that a run used."""

import platform
import subprocess
from importlib.metadata import version

from xaibook import paths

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
