"""Whatever a model returns, every entry point reads the same logits, and the model's own probabilities."""

import copy
import warnings
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from helpers import recording, small_cnn
from torch import nn
from torch.testing import assert_close

import xaibook as xb
from xaibook.models.outputs import read_outputs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
IMAGE = torch.ones(1, 1, 3, 3)
ROWS = torch.tensor([3.0, 2, 1]).view(1, 3, 1).expand(1, 3, 3)  # a map that removes the rows from the top
WEIGHT = torch.tensor([[1.0, 0.5, -0.25], [0.25, 0.75, 0.0]]).repeat_interleave(3, 1)
BIAS = torch.tensor([-1.0, -2.5])
# The logits after 0 to 3 rows have gone.
LOGITS = torch.tensor([[2.75, 0.5], [-0.25, -0.25], [-1.75, -2.5], [-1.0, -2.5]])
SOFTMAX = LOGITS.softmax(1)[:, 0]
SIGMOID = LOGITS[:, 0].sigmoid()
Pair = namedtuple("Pair", ["features", "logits"])


class Ending(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.linear = nn.Linear(9, 2)
        self.linear.load_state_dict({"weight": WEIGHT, "bias": BIAS})
        self.finish = finish

    def forward(self, images):
        return self.finish(self.linear(images.flatten(1)))


def scripted(finish):
    module = torch.jit.trace(Ending(finish).eval(), IMAGE)
    for _ in range(4):  # which lets TorchScript optimise it
        module(IMAGE.clone().requires_grad_())
    return module


# The module, what is stated, the explained class and its probabilities.
KINDS = {
    "logits": (lambda: Ending(lambda z: z), None, 0, SOFTMAX),
    "softmax": (lambda: Ending(nn.Softmax(1)), None, 0, SOFTMAX),
    "log softmax": (lambda: Ending(nn.LogSoftmax(1)), None, 0, SOFTMAX),
    "log of softmax": (lambda: Ending(lambda z: z.softmax(1).log()), None, 0, SOFTMAX),
    "scripted softmax": (lambda: scripted(nn.Softmax(1)), None, 0, SOFTMAX),
    "named tuple": (lambda: Ending(lambda z: Pair(-z, z)), None, 0, SOFTMAX),
    "object": (lambda: Ending(lambda z: SimpleNamespace(logits=z.softmax(1))), None, 0, SOFTMAX),
    "one image at a time": (lambda: Ending(lambda z: z.view(1, 2).softmax(1)), None, 0, SOFTMAX),
    "sigmoid": (lambda: Ending(nn.Sigmoid()), None, 0, SIGMOID),
    "scripted sigmoid": (lambda: scripted(nn.Sigmoid()), None, 0, SIGMOID),
    "sigmoid, then a softmax": (lambda: Ending(lambda z: (z.sigmoid(), (-z).softmax(1))), None, 0, SIGMOID),
    "logits and sigmoid": (lambda: Ending(lambda z: {"logits": z, "p": z.sigmoid()}), None, 0, SIGMOID),
    "multi-label logits": (lambda: Ending(lambda z: z), "multilabel", 0, SIGMOID),
    "sigmoid by hand": (lambda: Ending(lambda z: 1 / (1 + (-z).exp())), "probabilities", 0, SIGMOID),
    "one logit": (lambda: Ending(lambda z: z[:, 0]), None, 1, SIGMOID),
    "one logit, class 0": (lambda: Ending(lambda z: z[:, :1]), None, 0, 1 - SIGMOID),
    "one sigmoid": (lambda: Ending(lambda z: z[:, :1].sigmoid()), None, 1, SIGMOID),
    "one label": (lambda: Ending(lambda z: z[:, :1]), "multilabel", 0, SIGMOID),
}


def by_rows(model, images, targets):
    return ROWS


@pytest.mark.parametrize("kind", KINDS)
def test_every_entry_point_follows_the_models_own_probability(kind):
    build, outputs, target, curve = KINDS[kind]
    model = xb.load_model(build(), outputs=outputs)
    settings = {"steps": 3, "fill": "black"}
    given = {"model": model, "images": IMAGE, "targets": target, "batch_size": 1}
    assert_close(xb.score("deletion", ROWS, curves=True, **given, **settings)[0].float(), curve)
    assert xb.score("confidence_drop", ROWS, **given).item() == pytest.approx(
        float(curve[0] - curve[1]), abs=1e-6
    )
    samples = [xb.Sample("a", IMAGE[0], target)]
    options = {"targets": "label", "progress": False, "batch_size": 1}
    audited = xb.audit(model, by_rows, ("deletion", settings), samples, **options)
    report = xb.audit_report(
        build(), samples, methods=by_rows, metrics=("deletion", settings), outputs=outputs, **options
    )
    for table in (audited, report.table):
        assert table["value"].iloc[0] == pytest.approx(np.trapezoid(curve, dx=1 / 3), abs=1e-6)
    scale = 2 * target - 1 if kind.startswith(("one logit", "one sigmoid")) else 2
    maps = xb.explain(model, IMAGE, "input_x_gradient", target)
    assert_close(maps.flatten(), WEIGHT[0] * scale / 2, atol=1e-4, rtol=0)


def test_rise_road_and_the_attacks_read_a_labels_own_sigmoid():
    model = Ending(nn.Sigmoid())
    shown = xb.explain(model, IMAGE, "rise", 0, masks=2, keep=1.0)
    assert_close(shown, SIGMOID[0].expand(1, 3, 3))
    given = {"model": model, "images": IMAGE, "method": "saliency"}
    assert xb.score("road", ROWS, noise=0.0, **given).item() == pytest.approx(SIGMOID[0].item(), abs=1e-5)
    clean = xb.score("under_attack", ROWS, attack="none", read="confidence", **given)
    assert clean.item() == pytest.approx(SIGMOID[0].item())
    table = xb.audit(model, "saliency", "under_attack", [xb.Sample("a", IMAGE[0])], progress=False)
    assert table["status"].tolist() == ["not_applicable"]


@pytest.mark.parametrize(
    ("finish", "outputs", "message"),
    [
        (lambda z: z * 9, "probabilities", "outside 0 to 1"),
        (nn.Softmax(1), "multilabel", "ends in a softmax"),
        (lambda z: (z.sigmoid() + (2 * z).sigmoid()) / 2, None, "--outputs probabilities"),
        (lambda z: z, "sigmoid", "one of logits, multilabel, probabilities"),
    ],
)
def test_outputs_that_are_unclear_or_not_as_stated_are_refused(finish, outputs, message):
    with pytest.raises(xb.XaibookError, match=message):
        xb.explain(xb.load_model(Ending(finish), outputs=outputs), IMAGE, "saliency")


def test_another_reading_has_another_fingerprint_and_other_cached_rows():
    module = Ending(nn.Identity())
    plain = xb.load_model(module)
    assert read_outputs(plain, (1, 3, 3))[0].fingerprint() == plain.fingerprint()
    tables = [
        xb.audit(("mine", model), "centre", "deletion", [xb.Sample("a", IMAGE[0])], progress=False)
        for model in (plain, xb.load_model(plain, outputs="multilabel"))
    ]
    assert tables[0]["value"].item() != tables[1]["value"].item()
    assert plain.outputs is None


def test_plain_logits_cost_at_most_a_probe_of_outputs_and_of_gradients_and_no_warning():
    for module, images, passes in [(small_cnn(), torch.rand(1, 3, 16, 16), 1), (Ending(abs), IMAGE, 3)]:
        with recording(module) as seen, warnings.catch_warnings(action="error"):
            xb.explain(module, images, "saliency")
        assert len(seen) == passes


def test_a_bare_timm_module_is_warned_of_unless_its_normalisation_is_settled():
    module = timm.create_model("test_resnet")
    images = torch.rand(1, 3, 32, 32)
    with pytest.warns(UserWarning, match="its library normalises them by a mean of"):
        bare = xb.explain(module, images, "saliency", 0)
    with warnings.catch_warnings(action="error"):
        by_hand = xb.explain(module, images * 2 - 1, "saliency", 0)
        assert_close(xb.explain(xb.load_model(module, mean=[0], std=[1]), images, "saliency", 0), bare)
        model = xb.load_model(module, mean=[0.5], std=[0.5])
        assert_close(xb.explain(model, images, "saliency", 0), 2 * by_hand)
    with pytest.raises(xb.XaibookError, match="Do not normalise them"):
        xb.explain(model, images * 2 - 1, "saliency")
    before = copy.deepcopy(model.mean)
    assert xb.load_model(model, mean=[0.1], std=[1]).mean != before == model.mean
