"""Our layers and networks against the bcos package, and the conversion against its source."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import bcos
import pytest
import torch
from bcos.modules import BcosConv2d
from helpers import random_images
from hypothesis import given
from hypothesis import strategies as st

import xaibook as xb
from xaibook.errors import WeightsUnavailable
from xaibook.papers.fact import bcos_zoo
from xaibook.papers.fact.bcos import BcosConv, BcosLinear, explanation_mode, six_channels
from xaibook.papers.fact.bcos_study import round_and_save
from xaibook.papers.fact.bcosify import absorb_biases, distil, distil_end_to_end


def output_and_gradient(network, inputs):
    inputs = inputs.clone().requires_grad_()
    output = network(inputs)
    return output.detach(), torch.autograd.grad(output.flatten()[3], inputs)[0]


@given(st.sampled_from([1, 3, 7]), st.integers(1, 2), st.booleans())
def test_a_convolution_equals_the_bcos_packages(side, stride, explaining):
    ours, inputs = BcosConv(6, 4, side, stride), torch.randn(2, 6, 9, 8)
    theirs = BcosConv2d(6, 4, side, stride, side // 2)
    theirs.linear.weight.data = 3 * ours.weight.data
    ours.explaining = explaining
    theirs.set_explanation_mode(explaining)
    torch.testing.assert_close(output_and_gradient(ours, inputs), output_and_gradient(theirs, inputs))


@pytest.mark.parametrize("unit", [BcosConv(6, 1), BcosLinear(6, 1)], ids=["conv", "linear"])
def test_i5_and_i7_one_unit(unit):
    weight = unit.double().weight.detach()
    along, patch = weight / weight.norm(), torch.randn_like(weight)
    across = patch - (patch * along).sum() * along
    assert unit(7 * along).item() == pytest.approx(7)
    assert unit(across).item() == pytest.approx(0, abs=1e-12)

    patch.requires_grad_()
    expected = (patch * weight).sum().abs() / patch.norm() * weight
    with explanation_mode(unit):
        explained = torch.autograd.grad(unit(patch), patch)[0]
    torch.testing.assert_close(explained, expected, atol=1e-6, rtol=0)
    # The control: the ordinary gradient also adds up to the output, and is another map.
    ordinary = torch.autograd.grad(unit(patch), patch)[0]
    assert (ordinary * patch).sum().item() == pytest.approx(unit(patch).item(), rel=1e-5)
    assert (ordinary - expected).norm() > 0.3 * expected.norm()


def test_explanation_mode_gives_the_network_back_as_it_was():
    unit = BcosConv(6, 2).train()
    with pytest.raises(ZeroDivisionError), explanation_mode(unit):
        assert (unit.explaining, unit.training, unit.weight.requires_grad) == (True, False, False)
        raise ZeroDivisionError
    assert (unit.explaining, unit.training, unit.weight.requires_grad) == (False, True, True)


THEIRS = {
    "bcos_resnet18": ("resnet18", "bcos_final", "resnet_18"),
    "bcos_resnet34": ("resnet34", "bcos_final", "resnet_34"),
    "bcos_resnet50": ("resnet50_long", "bcos_final_long", "resnet_50"),
    "bcos_densenet121": ("densenet121_long", "bcos_final_long", "densenet_121"),
    "bcos_vitc_s": ("vitc_s_patch1_14", "vit_final", "bcos_vitc_s_patch1_14"),
}


@pytest.mark.parametrize("name", bcos_zoo.PUBLISHED)
def test_a_published_checkpoint_gives_the_bcos_packages_logits_and_explanation(name):
    entry, family, experiment = THEIRS[name]
    build, file = bcos_zoo.PUBLISHED[name]
    assert bcos.pretrained.URLS[family][experiment] == f"{bcos_zoo.RELEASE}/{file}"
    theirs, pixels = getattr(bcos.pretrained, entry)().double(), six_channels(random_images(2, 64)).double()
    for layer in theirs.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
        if isinstance(layer, bcos.modules.LogitLayer):
            layer.logit_bias = None
        if getattr(layer, "weight", None) is not None and layer.weight.ndim == 1:
            layer.weight.data.uniform_(-1.5, 1.5)
    with torch.no_grad():
        theirs.train()(pixels)  # so that the variances are not all 1
    ours = build().double()
    bcos_zoo.take_published(ours, theirs.eval().state_dict())

    with explanation_mode(ours), bcos.explanation_mode(theirs):
        both = [output_and_gradient(each, pixels[:1]) for each in (ours.stages, theirs)]
    for found, expected in zip(*both, strict=True):
        assert (found - expected).norm() < 1e-4 * expected.norm()


def test_a_download_is_checked_against_the_hash_in_its_name(tmp_path, monkeypatch):
    torch.save({"conv.linear.weight": torch.full((1, 6, 1, 1), 2.0)}, tmp_path / "file")
    content = (tmp_path / "file").read_bytes()
    names = {"good": f"a-{hashlib.sha256(content).hexdigest()[:10]}.pth", "altered": "a-0123456789.pth"}
    for name, file in (names | {"absent": "b-00.pth"}).items():
        monkeypatch.setitem(bcos_zoo.PUBLISHED, name, (partial(BcosConv, 6, 1), file))
    for file in names.values():
        (tmp_path / file).write_bytes(content)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(bcos_zoo, "RELEASE", f"http://127.0.0.1:{server.server_port}")
        bcos_zoo.load_bcos("good")
        for name, cause in (("altered", "hash"), ("absent", "404")):
            with pytest.raises(WeightsUnavailable, match=f"{cause}.*put the file in"):
                bcos_zoo.load_bcos(name)
        server.shutdown()
    assert bcos_zoo.load_bcos("good").weight.flatten().tolist() == pytest.approx([6**-0.5] * 6)
    with pytest.raises(xb.XaibookError, match="does not fit"):
        bcos_zoo.take_published(BcosConv(6, 2), torch.load(tmp_path / "file"))


@pytest.mark.slow
def test_the_conversion_follows_its_source_and_has_no_bias():
    model = xb.load_model("resnet18.a1_in1k").requires_grad_(False)
    images = torch.stack([sample.image for sample in xb.load_dataset("photos", size=48)])
    source, pixels = model.network, six_channels(images)
    absorbed = absorb_biases(model, images)

    stem = source.maxpool(source.bn1(source.conv1(model.normalised(images))).relu())
    torch.testing.assert_close(absorbed.stages.stem(pixels), stem, atol=1e-3, rtol=1e-4)

    def error(network, target):
        return float((network.split("layer1")[0](pixels) - target).square().mean() / target.var())

    assert error(absorbed, source.layer1(stem)) < 0.1
    target = absorbed.split("layer1")[0](pixels)
    started, trained = distil(absorbed, images, 0), distil(absorbed, images, 0.15)
    assert error(trained, target) < 0.7 * error(started, target)
    kernels = [layer.weight for layer in trained.modules() if isinstance(layer, BcosConv)]
    assert len(kernels) == 20
    assert all(torch.allclose(each.flatten(1).norm(dim=1), torch.tensor(1.0)) for each in kernels)
    with explanation_mode(trained):
        output, weights = output_and_gradient(lambda x: trained.stages(x).sum().expand(4), pixels[:1])
    assert 0 < (weights * pixels[:1]).sum().item() == pytest.approx(output[0].item(), rel=1e-4)


@pytest.mark.slow
def test_end_to_end_training_brings_the_last_features_nearer_and_survives_8_bits():
    teacher = xb.load_model("resnet18.a1_in1k").requires_grad_(False)
    images = torch.stack([photo.image for photo in xb.load_dataset("photos", size=48)])
    student = distil(absorb_biases(teacher, images), images, 0)
    wanted = teacher.network.forward_features(teacher.normalised(images))

    def error():
        return (student.split("layer4")[0](six_channels(images)) - wanted).square().mean().item()

    before = error()
    distil_end_to_end(student, teacher, images, 20)
    assert (after := error()) < 0.95 * before
    assert len(round_and_save(student, in_bytes=True)) < 11.5e6
    assert error() == pytest.approx(after, rel=0.02)
    lengths = student.stages.layer4[1].conv2.weight.flatten(1).norm(dim=1)
    torch.testing.assert_close(lengths, torch.ones(512))


def test_only_a_resnet18_is_converted():
    with pytest.raises(xb.XaibookError, match="Only a ResNet-18"):
        absorb_biases(xb.load_model("test_resnet", pretrained=False), random_images())
