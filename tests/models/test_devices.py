"""Device placement: on a real accelerator where there is one, and on a pretend one everywhere."""

import pandas as pd
import pytest
import torch
from helpers import FEW_PASSES, samples, small_cnn, small_vit
from pretend_device import PRETEND, Constructors, Operators

import xaibook as xb
from xaibook.explainers.catalog import METHODS
from xaibook.metrics.catalog import MACHINE_METRICS, METRICS
from xaibook.models.devices import choose_batch_size, choose_device
from xaibook.seeding import global_seed

REPEATABLE = [name for name in METRICS if name not in MACHINE_METRICS]


def audit(model):
    metrics = [(name, {"steps": 4} if "deletion" in name else {}) for name in REPEATABLE]
    methods = [(name, FEW_PASSES.get(name, {})) for name in METHODS]
    tables = [
        xb.audit(model, methods, ["ebpg", "max_sensitivity"], samples(2), progress=False),
        xb.audit(model, "saliency", [*metrics, ("insertion", {"fill": "blur"})], samples(1), progress=False),
    ]
    return pd.concat(tables)


@pytest.mark.parametrize("network", [small_cnn, small_vit])
def test_no_tensor_is_left_on_the_wrong_device(network):
    expected = audit(network())
    with Operators(), Constructors():
        model = network().to(PRETEND)
        with pytest.raises(RuntimeError, match="two devices"):
            model(torch.rand(1, 3, 16, 16))
        found = audit(model)
    pd.testing.assert_frame_equal(found, expected, atol=1e-3)


@pytest.mark.parametrize("network", [small_cnn, small_vit])
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_an_accelerator_gives_the_same_table(device, network):
    if not getattr(torch, device).is_available():
        pytest.skip(f"this machine has no {device} device")
    pd.testing.assert_frame_equal(audit(network().to(device)), audit(network()), atol=1e-2)


@pytest.mark.parametrize(
    ("cuda", "mps", "wanted"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_auto_prefers_an_accelerator(monkeypatch, cuda, mps, wanted):
    monkeypatch.setattr("torch.cuda.is_available", lambda: cuda)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: mps)
    monkeypatch.setattr("torch.zeros", lambda _, device: type("Placed", (), {"device": device}))
    assert choose_device("auto") == wanted


@pytest.mark.parametrize(("device", "wanted"), [("cpu", 4), ("mps", 16), ("cuda:1", 64), ("auto", 64)])
def test_the_batch_size_follows_the_device_unless_it_is_given(monkeypatch, device, wanted):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert (choose_batch_size(device), choose_batch_size(device, 7)) == (wanted, 7)
    with pytest.raises(xb.XaibookError, match="batch_size must be"):
        choose_batch_size(device, 0)


def test_a_failure_of_cuda_comes_with_its_reason(monkeypatch):
    def old_driver(*given, **named):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12080).")

    monkeypatch.setattr("torch.zeros", old_driver)
    with pytest.raises(xb.XaibookError, match=r"too old \(found version 12080\).*pytorch.org"):
        choose_device("cuda")


def test_the_generator_of_mps_is_seeded_and_put_back(monkeypatch):
    generator = torch.Generator().manual_seed(1)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    monkeypatch.setattr("torch._C._has_mps", True)
    monkeypatch.setattr("torch.mps._get_default_mps_generator", lambda: generator)
    before = generator.get_state()
    with global_seed(5):
        drawn = torch.rand(3, generator=generator)
    assert drawn.equal(torch.rand(3, generator=torch.Generator().manual_seed(5)))
    assert generator.get_state().equal(before)
