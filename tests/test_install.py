"""`make` refuses a system that the pins do not install on, before it installs anything."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
@pytest.mark.parametrize(
    ("python", "mac", "machine", "said"),
    [
        ((3, 11, 2), "", "x86_64", "needs Python 3.11.5"),
        ((3, 12, 0), "14.7", "arm64", "need macOS 15"),
        ((3, 12, 0), "15.1", "x86_64", "Apple silicon"),
        ((3, 11, 5), "", "x86_64", "went on"),
        ((3, 11, 5), "26.0", "arm64", "went on"),
    ],
)
def test_make_checks_the_system_first(tmp_path, python, mac, machine, said):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "venv.py").write_text("raise SystemExit('went on')")  # found before the real one
    (tmp_path / "sitecustomize.py").write_text(
        f"import platform, sys; sys.version_info = {python}\n"
        f"platform.mac_ver = lambda: [{mac!r}]; platform.machine = lambda: {machine!r}"
    )
    command = ["make", ".venv/installed", f"PYTHON={sys.executable}"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert said in done.stderr
    assert not (tmp_path / ".venv").exists()
