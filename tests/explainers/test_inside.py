"""A method that cannot see inside a model gives the plain model's map, or names the cause."""

import warnings

import pytest
import timm
import torch
from captum.attr import DeepLift, Saliency
from helpers import FEW_PASSES, random_images, small_cnn, small_vit
from pytorch_grad_cam import HiResCAM
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.transforms import CenterCrop, Resize

import xaibook as xb
from xaibook.errors import NotApplicable
from xaibook.experiments import audit
from xaibook.models import kernels, probes

GRADIENTS = ["saliency", "input_x_gradient", "smoothgrad", "vargrad", "integrated_gradients", "gradient_shap"]
CAMS = ["grad_cam", "grad_cam_pp", HiResCAM]
ATTENTION = ["rollout", "bicam", "ag_cam", "chefer_lrp"]
ON_A_GRID = [(small_cnn, method) for method in CAMS] + [(small_vit, m) for m in ["grad_cam", *ATTENTION]]
ON_PIXELS = [(small_cnn, method) for method in [*GRADIENTS, Saliency, "attn_lrp"]]
IMAGES = random_images(2)


class Around(nn.Module):
    """A reader's module, whose forward is `function(images, *parts)`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(parts)

    def forward(self, images):
        return self.function(images, *self.parts)


def explain(model, method, images=IMAGES, **settings):
    return xb.explain(model, images, method, 1, ids="ab", **FEW_PASSES.get(method, {}), **settings)


def assert_same(maps, expected):
    assert expected.any()
    assert_close(maps, expected, rtol=0, atol=1e-4 * expected.abs().max())


def assert_refused(model, method, cause, **settings):
    with pytest.raises(NotApplicable, match=cause):
        explain(model, method, **settings)


def scripted(module, how):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(module) if how == "script" else torch.jit.trace(module, IMAGES)


@pytest.mark.parametrize(("build", "method"), ON_A_GRID + ON_PIXELS)
def test_a_plain_wrapper_changes_nothing(build, method):
    def with_an_idle_branch(images, network, idle):
        with torch.no_grad():
            idle(images)
        return network(images)

    assert_same(explain(Around(with_an_idle_branch, build(), small_cnn(1)), method), explain(build(), method))


@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize("place", ["all", "wrapped", "after a stem"])
def test_torchscript_gives_gradients_and_hides_layers(how, place):
    network = small_cnn()
    model = {"all": scripted(network, how), "wrapped": nn.Sequential(scripted(network, how))}.get(place)
    if model is None:
        network = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), network)
        model = nn.Sequential(network[0], scripted(network[1], how))
    for method in GRADIENTS:
        assert_same(explain(model, method), explain(network, method))
    for method in [*CAMS, *ATTENTION, "attn_lrp", DeepLift]:
        assert_refused(model, method, "TorchScript")
    rows = xb.audit(model, "saliency", "randomisation", [xb.Sample("a", IMAGES[0])], progress=False)
    assert list(rows.status) == ["not_applicable"]
    assert "TorchScript" in rows.detail[0]


def test_attn_lrp_refuses_a_custom_backward():
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * x)
        backward = staticmethod(lambda context, gradient: gradient)

    assert_refused(Around(lambda x, net: net(Square.apply(x)), small_cnn()), "attn_lrp", "autograd.Function")


@pytest.mark.parametrize(("build", "method"), [*ON_A_GRID, (small_cnn, "attn_lrp")])
def test_a_compiled_model_gives_the_plain_maps(build, method):
    assert_same(explain(torch.compile(build(), backend="eager"), method), explain(build(), method))


CUTS = {
    "no_grad": lambda images, network, head: head(torch.no_grad()(network)(images)),
    "detach": lambda images, network, head: head(network(images).detach()),
    "inference": lambda images, network, head: head(torch.inference_mode()(network)(images).clone()),
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize(("build", "method"), ON_A_GRID + ON_PIXELS)
def test_a_linear_probe_names_no_grad(cut, build, method):
    probe = Around(CUTS[cut], build(), nn.Linear(5, 5))
    if method == "rollout":  # which needs no gradient
        assert_same(explain(probe, method), explain(build(), method))
    else:
        assert_refused(probe, method, "no_grad")


@pytest.mark.parametrize("method", [*GRADIENTS, "attn_lrp"])
def test_a_part_of_the_gradient_is_not_given_as_the_whole(method):
    for second in (small_cnn(1), scripted(small_cnn(1), "script")):
        assert_refused(Around(lambda x, a, b: a(x) + b(x).detach(), small_cnn(), second), method, "detached")


def test_a_branch_that_reads_a_detached_tensor_is_missed_by_no_method():
    network = small_cnn()
    assert_refused(
        Around(lambda x, a, b: a(x) + b(x.detach()), network, small_cnn(1)), "saliency", "detached"
    )

    def two_heads(images, body, first, second):
        features = body(images)
        return first(features) + second(features.detach())

    assert_refused(Around(two_heads, network[:5], network[5:], small_cnn(1)[5:]), "grad_cam", "detached")


@pytest.mark.slow
def test_an_exported_model_gives_gradients_and_hides_layers():
    model = torch.export.export(small_cnn(), (IMAGES[:1],)).module()
    assert_same(explain(model, "saliency", batch_size=1), explain(small_cnn(), "saliency"))
    assert_refused(model, "grad_cam", "torch.export", batch_size=1)


def test_a_cam_after_the_cut_is_right():
    network = small_cnn()
    probe = Around(CUTS["no_grad"], network[:3], network[3:])
    assert_same(explain(probe, "grad_cam"), explain(network, "grad_cam"))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("build", "method"), ON_A_GRID + ON_PIXELS)
def test_checkpointing(reentrant, build, method):
    model = Around(lambda images, network: checkpoint(network, images, use_reentrant=reentrant), build())
    if method == "attn_lrp" or (reentrant and method != "rollout"):
        assert_refused(model, method, "checkpointing")
    else:
        assert_same(explain(model, method), explain(build(), method))


@pytest.mark.parametrize("method", ["grad_cam", "integrated_gradients", *ATTENTION])
def test_timms_own_checkpointing_on_the_fast_kernels(method, monkeypatch):
    monkeypatch.setattr(kernels, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(kernels, "MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(kernels, "OPERATION_COST", 0)
    monkeypatch.setattr(kernels, "_gain", lambda *_: 2.0)
    vit = small_vit()
    vit.set_grad_checkpointing()
    assert_same(explain(vit, method), explain(small_vit(), method))


@pytest.mark.parametrize(("build", "method"), ON_A_GRID)
def test_one_members_map_is_not_given_for_an_ensemble(build, method):
    ensemble = Around(lambda x, a, b: a(x) + b(x), build(), build())
    assert_refused(ensemble, method, "ensemble")


def test_a_named_layer_of_an_ensemble_is_read_on_its_own_grid():
    second = small_vit(patch_size=8)
    ensemble = Around(lambda x, a, b: a(x.flip(3)) + b(x), small_vit(), second)
    maps = explain(ensemble, "grad_cam", layer="parts.1.blocks.2.norm1")
    assert_same(maps, explain(second, "grad_cam"))
    assert_refused(ensemble, "grad_cam", "flips", layer="parts.0.blocks.2.norm1")


@pytest.mark.parametrize(("build", "method"), ON_A_GRID)
def test_test_time_flips_have_no_one_grid(build, method):
    in_turn = Around(lambda x, net: net(x) + net(x.flip(3)), build())
    together = Around(lambda x, net: sum(net(torch.cat([x, x.flip(3)])).chunk(2)), build())
    for model in (in_turn, together):
        assert_refused(model, method, "several views")


def test_gradients_go_through_flips_and_ensembles():
    network = small_cnn()
    model = Around(lambda x, net: net(x) + net(x.flip(3)), network)
    expected = explain(network, "input_x_gradient")
    expected += explain(network, "input_x_gradient", IMAGES.flip(3)).flip(2)
    assert_same(explain(model, "input_x_gradient"), expected)


MOVES = {
    "crop": nn.Sequential(Resize(24), CenterCrop(16)),
    "crop of one side": lambda x: Resize((16, 16))(x[..., 4:]),
    "letterbox": lambda x: Resize((16, 16))(functional.pad(x, (0, 0, 4, 4))),
    "flip": lambda x: x.flip(2),
    "half turn": lambda x: x.flip(2, 3),
    "rotation": lambda x: x.rot90(1, (2, 3)),
    "transpose": lambda x: x.mT,
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize(("build", "method"), ON_A_GRID)
def test_a_grid_that_does_not_lie_on_the_image_is_refused(move, build, method):
    assert_refused(Around(lambda x, net: net(MOVES[move](x)), build()), method, "crops, pads, flips")


def test_a_crop_is_seen_behind_a_colour_adapter_and_in_stock_layers():
    adapted = nn.Sequential(nn.Conv2d(3, 3, 1), CenterCrop(10), small_cnn())
    for model in (adapted, nn.Sequential(nn.ZeroPad2d(6), small_cnn())):
        assert_refused(model, "grad_cam", "crops, pads")


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize(("build", "method"), ON_A_GRID)
def test_a_resize_and_a_standardisation_are_fine(mode, build, method):
    def prepared(images):
        return functional.instance_norm(functional.interpolate(images, (16, 16), mode=mode))

    images = torch.rand(2, 3, 48, 80, generator=torch.Generator().manual_seed(0))
    maps = explain(Around(lambda x, net: net(prepared(x)), build()), method, images)
    # At these sizes, each pixel's centre of the small map is that of a pixel of the large one.
    assert_same(maps[:, 1::3, 2::5], explain(build(), method, prepared(images)))


def test_a_shared_pooling_layer_and_written_out_padding_are_fine():
    torch.manual_seed(0)
    pool = nn.MaxPool2d(2)
    layers = [nn.Conv2d(3, 4, 5), pool, nn.Conv2d(4, 6, 3, padding=1), pool]
    head = [nn.Flatten(), nn.ReLU(inplace=True), nn.Linear(96, 2)]
    head[-1].weight.data.abs_()
    model = Around(lambda x, net: net(functional.pad(x, (2, 2, 2, 2))), nn.Sequential(*layers, *head))
    features = nn.Sequential(nn.ZeroPad2d(2), *layers)(IMAGES).detach().requires_grad_()
    (gradient,) = torch.autograd.grad(nn.Sequential(*head)(features.clone())[:, 1].sum(), features)
    cam = (gradient.mean((2, 3), keepdim=True) * features).sum(1, keepdim=True).relu().detach()
    assert_same(explain(model, "grad_cam"), functional.interpolate(cam, 16, mode="bilinear")[:, 0])
    assert explain(model, "saliency").any()


def test_chefers_rules_need_the_vits_own_head():
    torch.manual_seed(0)
    assert_refused(nn.Sequential(small_vit(), nn.Linear(5, 5)), "chefer_lrp", "own head")


def test_bicam_on_a_wrapped_swin():
    options = {"img_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 2, "num_classes": 3}
    swin = timm.models.SwinTransformer(depths=(2, 2), num_heads=(1, 2), **options)
    expected = explain(swin, "bicam")
    assert_refused(Around(lambda x, net: net(x.flip(3)), swin), "bicam", "flips")
    swin.set_grad_checkpointing()
    assert_same(explain(Around(lambda x, net: net(x), swin), "bicam"), expected)


@pytest.mark.parametrize("method", ["saliency", "grad_cam"])
def test_a_model_is_probed_once_and_timms_not_at_all(method):
    def extra_passes(model, count):
        passes = []
        with model.register_forward_pre_hook(lambda *_: passes.append(1)):
            xb.explain(model, random_images(count), method, batch_size=1)
        return len(passes) - count

    wrapped = Around(lambda x, net: net(x), small_vit())
    assert extra_passes(wrapped, 1) == extra_passes(wrapped, 3) > 0
    assert extra_passes(small_vit(), 3) == 0


def test_rows_of_a_model_that_needs_probing_have_their_own_cache(tmp_path, monkeypatch):
    model = ("cropping", nn.Sequential(CenterCrop(8), small_cnn()))
    request = model, "grad_cam", "sparseness", [xb.Sample("a", IMAGES[0])]
    with monkeypatch.context() as unchecked:
        for module in (probes, audit):
            unchecked.setattr(module, "is_stock", lambda _: True)
        assert list(xb.audit(*request, cache=tmp_path, progress=False).status) == ["ok"]
    assert list(xb.audit(*request, cache=tmp_path, progress=False).status) == ["not_applicable"]
