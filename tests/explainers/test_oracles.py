"""Each method against a closed form or another library."""

import numpy as np
import pytest
import timm
import torch
from captum import attr
from helpers import linear_model, random_images, small_cnn, small_vit
from pytorch_grad_cam import EigenCAM, GradCAM, GradCAMPlusPlus, HiResCAM, LayerCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from scipy import ndimage
from timm.models.deit import VisionTransformerDistilled
from torch import nn
from torch.testing import assert_close

import xaibook as xb
from xaibook.explainers.fills import filled
from xaibook.models.model import Model
from xaibook.seeding import derive_seed, global_seed

MEAN, STD = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), torch.tensor([0.2, 0.25, 0.3]).view(3, 1, 1)


def normalising(network):
    return Model(network, "named", MEAN.flatten().tolist(), STD.flatten().tolist())


@pytest.mark.parametrize(
    ("method", "theirs"), [("saliency", attr.Saliency), ("input_x_gradient", attr.InputXGradient)]
)
def test_plain_gradients_equal_captum(method, theirs):
    model, images = normalising(small_cnn()), random_images()
    expected = theirs(model).attribute(images.clone().requires_grad_(), target=[0, 1, 2]).sum(1)
    assert_close(xb.explain(model, images, method, [0, 1, 2]), expected)


def test_a_mean_baseline_is_zero_after_normalising():
    network, images = small_cnn(), random_images()
    inner = ((images - MEAN) / STD).requires_grad_()
    ours = xb.explain(normalising(network), images, "input_x_gradient", 1, baseline="mean")
    assert_close(ours, attr.InputXGradient(network).attribute(inner, target=1).sum(1))
    ours = xb.explain(normalising(network), images, "integrated_gradients", 1)
    assert_close(
        ours, attr.IntegratedGradients(network).attribute(inner, target=1).sum(1).float(), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("method", "settings"), [("smoothgrad", {}), ("smoothgrad", {"absolute": True}), ("vargrad", {})]
)
def test_noisy_gradients_equal_captum_on_the_same_draws(method, settings):
    network, image = small_cnn(), random_images(1)
    with global_seed(derive_seed(7, "a", "noise")):
        expected = attr.NoiseTunnel(attr.Saliency(network)).attribute(
            ((image - MEAN) / STD).requires_grad_(), method, nt_samples=20, target=2, abs=bool(settings)
        )
    expected = expected / STD ** (2 if method == "vargrad" else 1)  # the chain rule, back to pixels
    assert_close(
        xb.explain(normalising(network), image, method, 2, seed=7, ids=["a"], **settings), expected.sum(1)
    )


def test_gradient_shap_in_parts_equals_captum_in_one_call():
    model, image = small_cnn(), random_images(1)
    with global_seed(derive_seed(0, "a", "gradient_shap")):
        expected = attr.GradientShap(model).attribute(image, image * 0, n_samples=20, target=2)
    assert_close(xb.explain(model, image, "gradient_shap", 2, ids=["a"], batch_size=3), expected.sum(1))


@pytest.mark.parametrize("method", ["input_x_gradient", "integrated_gradients", "gradient_shap"])
def test_a_linear_model_gives_input_times_weight(method):
    model, images = linear_model(), random_images()
    expected = (images * model[1].weight[3].view(3, 16, 16)).sum(1)
    assert_close(xb.explain(model, images, method, 3), expected)


def test_integrated_gradients_sum_to_the_change_in_the_logit():
    model, images = small_vit(), random_images()
    change = (model(images) - model(images * 0))[:, 1]
    assert_close(xb.explain(model, images, "integrated_gradients", 1).sum((1, 2)), change, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("method", "settings"), [("occlusion", {"window": 8, "stride": 8}), ("lime", {"cell": 8, "samples": 200})]
)
def test_perturbation_recovers_each_cell_of_a_linear_model(method, settings):
    model, image = linear_model(), random_images(1)
    model[1].weight.data *= 100
    cells = (image * model[1].weight[0].view(3, 16, 16)).view(3, 2, 8, 2, 8).sum((0, 2, 4))
    found = xb.explain(model, image, method, 0, **settings)[0, ::8, ::8]
    assert_close(found, 3 * cells, atol=0.2 if method == "lime" else 1e-3, rtol=0)


class SeesOnePatch(nn.Module):
    def forward(self, images):
        probability = images[:, :, 2:4, 10:12].mean((1, 2, 3)).clamp(1e-6, 1 - 1e-6)
        return torch.stack([probability, 1 - probability], 1).log()


def test_rise_finds_the_patch_and_has_its_expected_level():
    found = xb.explain(SeesOnePatch(), torch.ones(1, 3, 16, 16), "rise", 0, masks=4000, batch_size=500)[0]
    assert divmod(found.argmax().item(), 16) in [(2, 10), (2, 11), (3, 10), (3, 11)]
    # Far from the patch a mask is independent of the output: E[P] E[M] / p = 0.5.
    assert found[10:, :6].mean().item() == pytest.approx(0.5, abs=0.02)


def scaled(maps):
    maps = maps - maps.amin((1, 2), keepdim=True)
    return maps / maps.amax((1, 2), keepdim=True)


def tokens_to_grid(tokens):
    return tokens[:, 1:].reshape(-1, 4, 4, 16).permute(0, 3, 1, 2)


@pytest.mark.parametrize("family", ["cnn", "vit", "swin"])
@pytest.mark.parametrize(
    ("method", "theirs"),
    [
        ("grad_cam", GradCAM),
        ("grad_cam_pp", GradCAMPlusPlus),
        *((c, c) for c in (HiResCAM, LayerCAM, EigenCAM)),
    ],
)
def test_cams_equal_grad_cam_up_to_its_rescaling(family, method, theirs):
    images = random_images(side=32 if family == "swin" else 16)
    if family == "cnn":
        layer, reshape = (model := small_cnn())[4], None
    elif family == "vit":
        layer, reshape = (model := small_vit()).blocks[-1].norm1, tokens_to_grid
    else:  # 4 x 4 positions of 4 channels, so that sizes say nothing of the layout
        options = {"embed_dim": 2, "depths": (1, 1), "num_heads": (1, 1), "window_size": 4, "num_classes": 5}
        model = timm.models.SwinTransformer(img_size=32, **options).eval()
        model.head.fc.weight.data *= 100
        layer, reshape = model.norm, lambda features: features.permute(0, 3, 1, 2)
    ours = xb.explain(model, images, method, [0, 1, 2])
    with theirs(model, [layer], reshape_transform=reshape) as cam:
        expected = torch.from_numpy(cam(images, [ClassifierOutputTarget(i) for i in range(3)]))
    drawn = ours.amax((1, 2)) > 0
    assert drawn.tolist() == (expected.amax((1, 2)) > 0).tolist()
    assert drawn.any()
    assert_close(scaled(ours[drawn]), expected[drawn], atol=2e-3, rtol=0)


@pytest.mark.slow
def test_the_pretrained_vits_maps_equal_those_of_other_libraries_alone():
    from transformers import ViTForImageClassification

    class Logits(ViTForImageClassification):
        def forward(self, images):
            return super().forward(images * 2 - 1).logits

    name, photo = "google/vit-base-patch16-224", xb.load_dataset("photos")[0]
    theirs, ours, image = Logits.from_pretrained(name), xb.load_model(name), photo.image[None]
    *_, layer = (each for key, each in theirs.named_modules() if key.endswith("layernorm_before"))
    with GradCAM(theirs, [layer], lambda tokens: tokens[:, 1:].mT.unflatten(2, (14, 14))) as cam:
        assert_close(
            scaled(xb.explain(ours, image, "grad_cam")), torch.from_numpy(cam(image, None)), atol=2e-3, rtol=0
        )
    expected = attr.Saliency(theirs).attribute(image.clone().requires_grad_(), photo.label).sum(1)
    assert_close(xb.explain(ours, image, "saliency", photo.label), expected, atol=1e-3, rtol=0)


def test_grad_cam_is_unscaled_and_equals_captum():
    model, images = small_cnn(), random_images()
    grids = attr.LayerGradCam(model, model[2]).attribute(images, target=1, relu_attributions=True)
    assert grids.max() > 0
    assert_close(xb.explain(model, images, "grad_cam", 1, layer="2"), grids[:, 0])


@pytest.mark.parametrize("options", [{}, {"kind": VisionTransformerDistilled}, {"reg_tokens": 3}])
def test_rollout_is_the_product_of_the_attention_matrices(options):
    vit, images = small_vit(**options), random_images()
    tokens = vit._pos_embed(vit.patch_embed(images))
    count = tokens.shape[1]
    product = torch.eye(count)
    for block in vit.blocks:
        query, key, _ = block.attn.qkv(block.norm1(tokens)).view(3, count, 3, 2, 8).permute(2, 0, 3, 1, 4)
        product = ((query @ key.mT / 8**0.5).softmax(-1).mean(1) + torch.eye(count)) / 2 @ product
        tokens = block(tokens)
    expected = nn.functional.interpolate(product[:, 0, -16:].view(3, 1, 4, 4), 16, mode="bilinear")[:, 0]
    assert_close(xb.explain(vit, images, "rollout"), expected)


def test_controls():
    images = random_images()
    planes = images.flatten(0, 1).numpy()
    sobel = [np.hypot(*(ndimage.sobel(plane, axis, mode="nearest") for axis in (0, 1))) for plane in planes]
    assert_close(xb.explain(None, images, "edges"), torch.tensor(np.array(sobel)).view(3, 3, 16, 16).sum(1))
    assert not xb.explain(None, torch.full((1, 3, 16, 16), 0.37), "edges").any()
    assert_close(xb.explain(None, images, "input"), images.sum(1))
    centre = xb.explain(None, images, "centre")[0]
    assert (centre == centre.max()).nonzero().tolist() == [[7, 7], [7, 8], [8, 7], [8, 8]]
    noise = xb.explain(None, images, "random")
    assert noise.mean().item() == pytest.approx(0.5, abs=0.05)
    assert not torch.equal(noise[0], noise[1])


def test_fills():
    model, images = normalising(nn.Identity()), random_images(2, side=40)
    inner = {fill: (filled(model, images, fill) - MEAN) / STD for fill in ("mean", "min")}
    assert not filled(model, images, "black").any()
    assert not inner["mean"].any()
    assert_close(inner["min"], ((images - MEAN) / STD).amin((1, 2, 3), keepdim=True).expand_as(images))
    expected = ndimage.gaussian_filter(images.numpy(), 2, mode="mirror", truncate=3, axes=(2, 3))
    assert_close(filled(model, images, "blur"), torch.from_numpy(expected))


class NearThePole(nn.Module):
    """Two channels that are the image's first two, and a logit whose gradient is 1 at every position."""

    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(3, 2, 1)
        self.features.weight.data = torch.eye(2, 3)[..., None, None]
        self.features.bias.data = torch.tensor([-1.0, 0.0])

    def forward(self, images):
        return self.features(images).sum((1, 2, 3))[:, None] * torch.tensor([1.0, -1.0])


@pytest.mark.parametrize(("clamp", "divisor"), [(0, -0.1), (0.05, -0.1), (1, -1)])
def test_the_clamp_moves_only_a_divisor_of_grad_cam_pp_that_is_near_its_pole(clamp, divisor):
    image = torch.tensor([[0.1, 0.4, 0.6, 0.8], [0.2, 0.3, 0.6, 0.9], [0] * 4]).view(1, 3, 2, 2)
    first, second = image[0, 0] - 1, image[0, 1]  # they sum to -2.1 and 2
    expected = 4 * first / divisor + 4 * second / (2 + 2)
    maps = xb.explain(NearThePole(), image, "grad_cam_pp", 0, clamp=clamp)
    assert_close(maps[0], expected, rtol=1e-4, atol=0)
