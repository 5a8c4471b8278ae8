"""The code, libraries and machine that a run used."""

import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import torch

from xaibook import paths
from xaibook.models.model import choose_device

_LIBRARIES = (
    "xaibook",
    "torch",
    "torchvision",
    "timm",
    "captum",
    "grad-cam",
    "numpy",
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


def hardware(device: str) -> str:
    chosen = choose_device(device)
    if chosen.type != "cpu":
        return torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else chosen.type
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()} CPU, {torch.get_num_threads()} threads"
