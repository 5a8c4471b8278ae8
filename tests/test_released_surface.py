"""A program written against a release keeps working, and finds what that release stored."""

import json
import pkgutil
from pathlib import Path

import pytest
import released_surface as surface
from helpers import run

from xaibook import paths
from xaibook.datasets.catalog import DATASETS
from xaibook.experiments.studies import recorded_outcomes
from xaibook.experiments.training import Trained
from xaibook.explainers.catalog import METHODS
from xaibook.metrics.catalog import METRICS
from xaibook.publish.notebooks import chapters
from xaibook.store.recording import read_recording

RELEASED = json.loads((Path(__file__).parent / "released/surface.json").read_text())


@pytest.mark.parametrize(("name", "arguments"), RELEASED["signatures"].items())
def test_a_function_takes_its_released_arguments_and_needs_no_more(name, arguments):
    now = surface.signature(pkgutil.resolve_name(name))
    for argument, then in arguments.items():
        assert then["place"] in (None, now[argument]["place"])
        if argument != "batch_size":  # its default suits the device, and changes no result
            assert then["default"] in ("required", now[argument]["default"])
    assert all(now[argument]["default"] != "required" for argument in now.keys() - arguments.keys())


def test_settings_keep_their_defaults_which_stored_keys_leave_out():
    for name, then in RELEASED["settings"].items():
        assert then.items() <= surface.defaults(pkgutil.resolve_name(name)).items(), name
    for name, then in RELEASED["data sets"].items():
        assert then.items() <= surface.defaults(DATASETS[name].function()).items(), name


def test_methods_metrics_flags_and_notebook_parameters_remain():
    assert all((METHODS | METRICS)[name].version >= then for name, then in RELEASED["versions"].items())
    assert set(RELEASED["flags"]) <= set(surface.flags())
    for name, parameters in RELEASED["parameters"].items():
        assert set(parameters) <= set(chapters()[name].profiles()["book"])


@pytest.mark.slow
def test_a_moved_module_is_imported_by_its_released_path(tmp_path):
    (tmp_path / "program.py").write_text(
        "from xaibook.models.families import small\n"
        "from xaibook.experiments import bcos_study\n"
        "print(small.__module__, bcos_study.BcosStudy.kind)\n"
    )
    assert run(module="program", cwd=tmp_path).stdout.split() == ["xaibook.papers.transfer.families", "bcos"]


@pytest.mark.slow
@pytest.mark.parametrize("chapter", ["wafer", "transfer_controls", "bicam"])
def test_a_recorded_classifier_has_its_recorded_fingerprint(chapter):
    recording = read_recording(paths.results_dir() / chapter)
    kept = [x for x in recorded_outcomes(recording).values() if isinstance(x, Trained) and x.has_weights]
    audited = [x for x in kept if x.name in recording.manifest["weights"]]  # others serve only the galleries
    assert audited
    for trained in audited:
        assert trained.model().fingerprint() == recording.manifest["weights"][trained.name]
