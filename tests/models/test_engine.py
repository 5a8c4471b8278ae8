import pytest
import timm
import torch
from helpers import FEW_PASSES, NEED_A_VIT, random_images, recording, samples, small_cnn, small_vit
from pytorch_grad_cam import GradCAM, GradCAMPlusPlus
from torch import nn
from torch.testing import assert_close

import xaibook as xb
from xaibook.explainers.catalog import METHODS
from xaibook.explainers.method import as_method
from xaibook.models.attention import read_heads
from xaibook.models.model import frozen_eval, fused


def with_statistics(network):
    """A new batch norm does nothing, and would hide a wrong fold."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            for values in (module.running_var, module.weight.data):
                values.uniform_(0.7, 1.3)
            for values in (module.running_mean, module.bias.data):
                values.normal_(0, 0.2)
    return network.eval()


def tune(network, side=16):
    model = xb.load_model(network)
    with frozen_eval(model):
        return model, fused(model, random_images(1, side))


def norms(model):
    return sum(isinstance(module, nn.BatchNorm2d) for module in model.modules())


@pytest.mark.parametrize(("name", "left"), [("resnet10t", 0), ("tf_efficientnet_b0", 0), ("densenet121", 62)])
def test_norms_are_folded_on_a_copy_and_the_logits_agree(name, left):
    model, twin = tune(with_statistics(timm.create_model(name)), 64)
    assert norms(model) > norms(twin) == left
    assert twin.channels_last
    assert not model.channels_last
    assert_close(twin(random_images(2, 64)), model(random_images(2, 64)), atol=1e-4, rtol=1e-4)


class Awkward(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.conv, self.norm = how, nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)

    def forward(self, images):
        raw = self.conv(images)
        features = self.norm(raw.relu_() if self.how == "in place" else raw)
        if self.how == "view":
            return features.view(len(images), -1)
        return (features + {"skip": raw, "twice": self.conv(images)}.get(self.how, 0)).mean((2, 3))

    def __deepcopy__(self, memo):
        if self.how == "uncopyable":
            raise TypeError("holds a lock")
        twin = Awkward(self.how)
        twin.load_state_dict(self.state_dict())
        return twin.eval()


@pytest.mark.parametrize("how", ["skip", "twice", "in place", "view", "uncopyable"])
def test_a_network_that_tuning_would_change_keeps_its_logits(how):
    model, twin = tune(with_statistics(Awkward(how)))
    assert norms(twin) == 1
    assert_close(twin(random_images()), model(random_images()))


@pytest.mark.parametrize("method", [name for name in METHODS if name not in NEED_A_VIT])
def test_tuning_does_not_change_a_map(method, monkeypatch):
    network, images, settings = with_statistics(small_cnn()), random_images(16), FEW_PASSES.get(method, {})
    maps = xb.explain(network, images, method, **settings)
    monkeypatch.setattr("xaibook.models.model.fused", lambda model, image: model)
    assert_close(maps, xb.explain(network, images, method, **settings), atol=1e-4 * maps.abs().max(), rtol=0)


def test_a_cam_at_a_folded_layer_reads_the_original():
    network, images = with_statistics(small_cnn()), random_images(16)
    expected = xb.explain(network, images[:4], "grad_cam_pp", layer="0")
    assert expected.any()
    assert_close(xb.explain(network, images, "grad_cam_pp", layer="0")[:4], expected)


def test_a_cams_backward_pass_stops_at_its_layer():
    vit, in_graph = small_vit(), {}
    for name in ("blocks.1", "blocks.2.attn"):
        vit.get_submodule(name).register_forward_hook(
            lambda m, i, out, name=name: in_graph.update({name: out.requires_grad})
        )
    xb.explain(vit, random_images(), "grad_cam")
    assert in_graph == {"blocks.1": False, "blocks.2.attn": True}


def test_mixed_precision_is_explicit_recorded_and_spares_small_changes():
    def audit(precision):
        methods = ["saliency", "grad_cam", "rollout", "random", ("occlusion", FEW_PASSES["occlusion"])]
        metrics = ["sparseness", "deletion", "faithfulness_correlation", "faithfulness_estimate"]
        table = xb.audit(small_vit(), methods, metrics, samples(2), precision=precision, progress=False)
        return table.set_index(["method", "metric"]).sort_index()

    full, mixed = audit("fp32"), audit("bf16")
    assert mixed["settings"].str.contains('"precision": "bf16"').all()
    assert not full["settings"].str.contains("precision").any()
    assert mixed["target"].equals(full["target"])
    gap = (mixed["value"] - full["value"]).abs().groupby(["method", "metric"]).max()
    for cell in [("saliency", "sparseness"), ("rollout", "sparseness"), ("random", "deletion")]:
        assert 0 < gap[cell] < 0.05
    assert gap["random", "faithfulness_correlation"] == gap["random", "faithfulness_estimate"] == 0
    assert gap["occlusion", "sparseness"] == 0


def with_room_for(most, error):
    def check(_, inputs):
        if len(inputs[0]) > most:
            error()

    model = small_vit()
    model.register_forward_pre_hook(check)
    return model


def on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory")


def on_the_cpu():
    torch.empty(2**60, dtype=torch.uint8)  # the allocator's real refusal


@pytest.mark.parametrize("error", [on_a_gpu, on_the_cpu])
@pytest.mark.parametrize("methods", [["saliency", "grad_cam"], ["smoothgrad"], ["random"]])
def test_out_of_memory_halves_the_batch_and_goes_on(error, methods):
    def audit(model, **options):
        metrics = ["ebpg", "deletion", "stability"]
        return xb.audit(model, methods, metrics, samples(5), progress=False, **options)["value"].tolist()

    model = with_room_for(2, error)
    with pytest.warns(UserWarning, match="Out of memory") as warned, recording(model) as seen:
        assert audit(model, batch_size=8) == pytest.approx(audit(small_vit()), abs=1e-4, nan_ok=True)
    assert (len(warned), max(map(len, seen))) == (2, 2)


@pytest.mark.filterwarnings("ignore:Out of memory")
def test_explain_and_score_halve_too_and_a_batch_of_one_is_the_end():
    images = random_images(5)
    maps = xb.explain(with_room_for(1, on_a_gpu), images, "saliency")
    assert_close(maps, xb.explain(small_vit(), images, "saliency"))
    areas = [
        xb.score("deletion", maps, model=each, images=images)
        for each in (with_room_for(1, on_a_gpu), small_vit())
    ]
    assert_close(*areas, atol=1e-5, rtol=0)
    table = xb.audit(with_room_for(0, on_a_gpu), "saliency", "ebpg", samples(2), progress=False)
    assert table["detail"].tolist() == ["OutOfMemoryError: CUDA out of memory"] * 2


@pytest.mark.parametrize("method", ["grad_cam_pp", GradCAMPlusPlus])
def test_grad_cam_pp_stays_in_fp32_beside_a_grad_cam_in_bf16(method):
    def values(precision):
        methods = ["grad_cam", ("second", method) if callable(method) else method]
        table = xb.audit(small_vit(), methods, "sparseness", samples(2), precision=precision, progress=False)
        return [rows["value"].tolist() for _, rows in table.groupby("method")]

    (full, full_pp), (mixed, mixed_pp) = values("fp32"), values("bf16")
    assert full != mixed
    assert full_pp == mixed_pp


@pytest.mark.parametrize("method", ["grad_cam_pp", GradCAMPlusPlus, "grad_cam", GradCAM])
def test_only_grad_cam_pp_has_another_version_and_only_in_bf16(method):
    chosen = as_method(method, {}, "named")
    assert chosen.versioned_for("fp32") is chosen
    moved = chosen.versioned_for("bf16").version != chosen.version
    assert moved == (method in ("grad_cam_pp", GradCAMPlusPlus))


def test_heads_stay_on_the_models_device_and_in_single_precision():
    model = xb.load_model(small_vit()).to("meta")  # which cannot be copied to the CPU
    with frozen_eval(model):
        every = read_heads(model, random_images().to("meta"), torch.sum, detach=True)
    found = {
        (values.device.type, values.dtype) for heads in every for values in (heads.scores, heads.gradients)
    }
    assert found == {("meta", torch.float32)}
