import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from xaibook import papers

papers.load()
settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")

_REAL_DATA = os.environ.get("XAIBOOK_DATA") and Path(os.environ["XAIBOOK_DATA"]).resolve()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the user's data or cache unless it asks to."""
    monkeypatch.setenv("XAIBOOK_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("XAIBOOK_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture
def real_data(monkeypatch):
    if not _REAL_DATA or not all((_REAL_DATA / name).is_dir() for name in ("imagenet", "coco", "voc")):
        pytest.skip("XAIBOOK_DATA does not hold imagenet, coco and voc")
    monkeypatch.setenv("XAIBOOK_DATA", str(_REAL_DATA))
    return _REAL_DATA


@pytest.fixture
def offline(monkeypatch):
    """The model hub, as it looks with no connection and nothing downloaded."""

    def refuse(*args, **kwargs):
        raise ConnectionError("no route to the hub")

    monkeypatch.setattr("timm.models._hub.hf_hub_download", refuse)
    monkeypatch.setattr("xaibook.models.hub.hf_hub_download", refuse)
