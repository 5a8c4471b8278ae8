"""The attacks, against their published update rules and a linear model's closed form."""

import pytest
import torch
from helpers import linear_model, random_images, recording, small_cnn, small_vit
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import xaibook as xb
from xaibook import report

IMAGE, BUDGET = random_images(1), 8 / 255


def reading(model, images=IMAGE, method="input_x_gradient", **settings):
    return xb.score("under_attack", images[:, 0], model=model, images=images, method=method, **settings)


def altered(model, **settings):
    """The image that the model is finally asked about."""
    with recording(model) as seen:
        reading(model, read="confidence", **settings)
    return seen[-1]


def test_mi_fgsm_follows_dongs_rule():
    model, image, momentum = small_vit(), IMAGE, 0
    label = model(IMAGE).argmax(1)
    for _ in range(10):
        image = image.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(cross_entropy(model(image), label), image)
        momentum = momentum + gradient / gradient.abs().mean()
        image = (image + 2 / 255 * momentum.sign()).clamp(IMAGE - BUDGET, IMAGE + BUDGET).clamp(0, 1)
    assert ((altered(model, attack="mi_fgsm") - image).abs() < 1e-5).float().mean() > 0.99


@pytest.mark.parametrize("attack", ["pgd", "mi_fgsm"])
def test_on_two_linear_classes_an_attack_reaches_the_worst_corner(attack):
    model = linear_model()
    model[1] = torch.nn.Linear(768, 2)
    winner = model(IMAGE).argmax()
    direction = (model[1].weight[1 - winner] - model[1].weight[winner]).sign().view_as(IMAGE)
    expected = (IMAGE + BUDGET * direction).clamp(0, 1)
    assert_close(altered(model, attack=attack), expected)
    size = 255 * (expected - IMAGE).square().mean().sqrt().item()
    assert reading(model, attack=attack, read="size").item() == pytest.approx(size)


def test_cw_finds_nearly_the_nearest_boundary_of_a_linear_model():
    model, image = linear_model(), 0.25 + IMAGE / 2
    model[1].weight.data.mul_(4)
    logits, weights = model(image)[0].detach(), model[1].weight.detach()
    winner = logits.argmax()
    distances = (logits[winner] - logits) / (weights[winner] - weights).norm(dim=1)
    nearest = 255 * distances.nan_to_num(torch.inf).min().item() / 768**0.5
    assert reading(model, image, attack="cw", read="fooled").item() == 1
    assert nearest <= reading(model, image, attack="cw", read="size").item() < 1.5 * nearest


def test_a_failed_cw_leaves_the_image_as_it_was():
    model = linear_model()
    model[1].bias.data[0] = 100
    assert [reading(model, attack="cw", steps=3, read=read).item() for read in ("fooled", "size")] == [0, 0]


def test_scrambling_keeps_each_size_and_loses_the_aim():
    model, image = linear_model(), 0.25 + IMAGE / 2
    aimed, noise = (altered(model, images=image, scrambled=each) - image for each in (False, True))
    assert_close(noise.abs(), aimed.abs())
    assert (noise.sign() == aimed.sign()).float().mean() == pytest.approx(0.5, abs=0.06)


def test_the_attacked_image_is_explained_for_its_new_class():
    model = small_vit()
    model.head.bias.data -= 0.99 * model(IMAGE)[0].detach()  # so that it is easily fooled
    after = altered(model)
    assert model(after).argmax() != model(IMAGE).argmax()
    for attack, image in {"pgd": after, "none": IMAGE}.items():
        assert_close(
            reading(model, attack=attack), xb.score("pnr", xb.explain(model, image, "input_x_gradient"))
        )
        top = model(image).softmax(1).max().item()
        assert reading(model, attack=attack, read="confidence").item() == pytest.approx(top)


def test_the_original_pnr_explains_the_class_from_before_the_attack():
    model = small_vit()
    model.head.bias.data -= 0.99 * model(IMAGE)[0].detach()
    heatmap = xb.explain(model, altered(model), "input_x_gradient", model(IMAGE).argmax(1))
    assert_close(reading(model, attack="pgd", read="original_pnr"), xb.score("pnr", heatmap))
    assert reading(model, attack="pgd", read="original_pnr") != reading(model, attack="pgd")


def test_pgds_start_depends_on_the_seed_and_the_sample_alone():
    model, images = small_cnn(), random_images(3)
    together = reading(model, images, steps=1, read="size")
    assert_close(reading(model, images[2:], steps=1, read="size"), together[2:])
    assert (reading(model, images, steps=1, read="size", seed=1) != together).all()


def test_normalised_images_are_refused():
    with pytest.raises(xb.XaibookError, match=r"\[0, 1\]"):
        reading(small_cnn(), IMAGE - 0.5)


def test_an_audits_readings_are_laid_out_by_sample():
    metrics = [("under_attack", {"read": "size", "steps": 1, "scrambled": each}) for each in (False, True)]
    metrics.append(("under_attack", {"attack": "none"}))
    table = xb.audit(small_vit(), "input_x_gradient", metrics, [xb.Sample("a", IMAGE[0])], progress=False)
    found = report.attack_readings(table).loc["a"]
    columns = [("size", "attack", "pgd"), ("size", "noise", "pgd"), ("pnr", "attack", "none")]
    assert found.to_dict() == dict(zip(columns, table["value"], strict=True))
    with pytest.raises(xb.XaibookError, match="one model, one method"):
        report.attack_readings(table.loc[[0, 0]])
