"""What a study would meet on a GPU or a Mac, imitated on the CPU."""

from importlib import import_module

import pytest
import torch
from pretend_device import PRETEND, Constructors, Elsewhere, Operators
from study_helpers import BACKBONE, STUDIES, assert_same, cached, outcomes, rechecking, uncached
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from xaibook.experiments.studies import make_study
from xaibook.papers.metric_trial import study as metric_study


class Tf32(TorchFunctionMode):
    """Convolves with 10 bits of mantissa wherever torch's switch would let a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.conv2d and torch.backends.cudnn.conv.fp32_precision == "tf32":
            cut = [(each.detach().view(torch.int32) & -(2**13)).view(torch.float32) for each in args[:2]]
            args = (*cut, *args[2:])
        return function(*args, **kwargs or {})


class NoDoubles(Operators):
    """Like MPS."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(function, types, args, kwargs)
        if any(isinstance(each, Elsewhere) and each.dtype == torch.double for each in tree_leaves(result)):
            raise TypeError(f"{function} made a float64 tensor on the device")
        return result


@pytest.mark.slow
def test_facts_sums_close_where_tf32_is_the_default():
    study = STUDIES["dictionary"]
    with Tf32():
        outcome = cached(study)
        context = rechecking(12, outcome, cached(study.bcos()))
        fresh = context.fresh_rows(study)
        unguarded = study.recheck(context)
    for tables in (outcome.tables, fresh):
        assert tables["photos"]["logit_error"].median() < 1e-5
    assert unguarded["photos"]["logit_error"].median() > 1e-4
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dictionary", "fact", "crp", "craft", "deletion", "naming"])
def test_a_device_without_doubles_gives_the_same_rows(name, monkeypatch):
    monkeypatch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda _: None)
    monkeypatch.setattr("xaibook.papers.fact.autoencoder.fast_in_bf16", lambda _: False)  # on both devices
    expected = outcomes(name)
    with NoDoubles(), Constructors():
        found = uncached(STUDIES[name], PRETEND)
    assert_same([found], expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*to a meta parameter")
def test_a_conversion_needs_no_doubles_on_the_device():
    study = make_study("bcos", BACKBONE | {"network": "converted", "effort": 0.0})
    expected = uncached(study)
    with NoDoubles(), Constructors():
        found = uncached(study, PRETEND)
    assert_same([found], [expected])


def test_the_metrics_trial_runs_on_the_device_that_it_records(monkeypatch):
    expected, machines, audit_samples = uncached(STUDIES["trial"]), set(), metric_study.audit_samples

    def noted(worker, *given):
        machines.add(worker.hardware)
        return audit_samples(worker, *given)

    monkeypatch.setattr(metric_study, "audit_samples", noted)
    with NoDoubles(), Constructors():
        found = cached(STUDIES["trial"], PRETEND)
    assert machines == {found.facts["hardware"]} == {PRETEND.type}
    assert_same([found], [expected])
