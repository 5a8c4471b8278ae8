import math

import pytest
import timm
import torch
from torch import nn
from torch.nn.functional import cross_entropy, layer_norm

import xaibook as xb
from xaibook.models.hub import DINO, load_dino
from xaibook.models.model import parameter_count
from xaibook.papers.ascent.fusion import Encoder, make_fusion
from xaibook.papers.ascent.heads import (
    AttentionHead,
    BottleneckHead,
    ConceptOutput,
    ConceptStream,
    ConceptTargets,
)
from xaibook.papers.ascent.model import QuickDropout
from xaibook.papers.transfer.families import small

SMALL = {"depth": 1, "embed_dim": 32, "num_heads": 2}
FORMS = ["none", "paper", "code", "mlp", "self_attention", "scaled"]


def build(concepts=(3, 5), **design):
    torch.manual_seed(0)
    backbone = timm.create_model("vit_tiny_patch16_224", img_size=64, **SMALL)
    return xb.ConceptModel(backbone, 4, concepts, (3, 64), **{"stem": 4} | design).eval()


def truth_for(reading):
    image, patches = ((torch.rand_like(each) < 0.3).float() for each in (reading.image, reading.patches))
    return ConceptTargets(image, patches, torch.cat([image, patches.amax(1)], 1))


@pytest.mark.parametrize(("width", "count"), [(768, 3_159_680), (1024, 4_391_808)])
def test_added_parameters_equal_a_count_made_by_hand(width, count):
    convolutions = 9 * (3 * 64 + 2 * 64 * 64 + 64 * 128 + 128 * 256 + 256 * 256) + 2 * (3 * 64 + 128 + 512)
    attention = 2 * (width + 1) * width + (width + 1) * 16 * 12 * 3
    assert convolutions + (640 + 3 + 3) * width + attention + (2 * 2 + 1) * width == count
    encoder = Encoder(3, 224, width, 64, "learned")
    assert parameter_count(make_fusion("code", encoder, width, 1, 196, 16, 1)) == count
    assert parameter_count(make_fusion("paper", encoder, width, 1, 196, None, 1)) == count + 2 * width
    control = make_fusion("self_attention", encoder, width, 1, 196, None, 1)
    assert parameter_count(control) == pytest.approx(count, rel=0.001 if width == 768 else 0.01)


@pytest.mark.parametrize(
    ("side", "source", "sides"),
    [(224, "learned", [28, 14, 7]), (196, "frozen", [25, 13, 7]), (224, "one_scale", [14])],
)
def test_the_pyramids_maps(side, source, sides):
    encoder = Encoder(3, side, 8, 4, source)
    assert [each.shape for each in encoder(torch.rand(2, 3, 64, 64))] == [(2, s, s, 8) for s in sides]
    assert encoder.sides == sides
    assert {each.requires_grad for each in encoder.parameters()} == {source != "frozen"}


@pytest.mark.parametrize(
    ("name", "options", "grid"),
    [
        ("vit_tiny_patch16_224", SMALL, 14),
        ("deit_tiny_distilled_patch16_224", SMALL, 14),
        ("vit_small_patch16_224.dino", SMALL, 14),
        ("vit_small_patch14_reg4_dinov2", SMALL | {"img_size": 224}, 16),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 8, "depths": (1,) * 4, "num_heads": (1,) * 4}, 14),
    ],
)
def test_it_drops_onto_each_backbone_and_trains_every_added_weight(name, options, grid):
    model = xb.ConceptModel(timm.create_model(name, **options), 4, (3, 5), stem=4)
    reading = model(torch.rand(2, 3, 224, 224))
    assert [each.shape for each in reading[:3]] == [(2, 4), (2, 3), (2, grid**2, 5)]
    model.loss(reading, torch.tensor([0, 1]), truth_for(reading)).backward()
    assert all(each.grad is not None for part in (model.fusion, model.head) for each in part.parameters())


def test_the_papers_form_is_its_equation_and_spares_the_class_token():
    model, images = build(psi=2), torch.rand(2, 3, 64, 64)
    tokens = model.tokens(images)
    fused = model.fusion.joined(tokens, model.added(images, tokens))
    expected = layer_norm(
        tokens[:, 1:] + 2 * 0.01 * model.fusion.reader(tokens[:, 1:], images), [32], eps=1e-6
    )
    torch.testing.assert_close(fused, torch.cat([tokens[:, :1], expected], 1))


def test_the_codes_form_starts_as_a_scaling_and_never_adds_to_the_last_patch():
    images, code = torch.rand(2, 3, 64, 64), build(fusion="code")
    torch.testing.assert_close(code(images), build(fusion="scaled")(images))
    torch.testing.assert_close(build(fusion="code", psi=0)(images), build(fusion="none")(images))
    assert not torch.allclose(code(images).patches, build(fusion="none")(images).patches)
    code.fusion.gate.data.fill_(1)
    assert code.added(images, code.tokens(images)).any(2)[0].tolist() == [True] * 16 + [False]


@pytest.mark.parametrize(
    ("design", "sees"),
    [
        ({}, True),
        ({"fusion": "mlp"}, True),
        ({"pyramid": "frozen"}, True),
        ({"pyramid": "one_scale"}, True),
        ({"pyramid": "noise"}, False),
        ({"fusion": "self_attention"}, False),
        ({"psi": 0}, False),
    ],
)
def test_only_a_real_pyramid_sees_the_image(design, sees):
    model, (one, other) = build(**design), torch.rand(2, 2, 3, 64, 64)
    tokens = model.tokens(one)
    assert torch.equal(model.added(one, tokens), model.added(other, tokens)) != sees


@pytest.mark.parametrize(
    "design", [*({"fusion": f} for f in FORMS), {"pyramid": "noise"}, {"head": "bottleneck"}]
)
def test_a_reading_does_not_depend_on_batch_mates(design):
    model, images = build(**design), torch.rand(3, 3, 64, 64)
    for together, alone in zip(model(images)[:3], model(images[2:])[:3], strict=True):
        torch.testing.assert_close(together[2:], alone)


@pytest.mark.parametrize(("pyramid", "accuracy"), [("learned", 1), ("noise", 0.5)])
def test_it_learns_from_the_pixels_what_the_tokens_lack(pyramid, accuracy):
    model, labels = build(pyramid=pyramid), torch.arange(2)
    images, tokens = (
        torch.eye(2, 3)[..., None, None].expand(-1, -1, 64, 64),
        torch.randn(17, 32).expand(2, -1, -1),
    )
    optimiser = torch.optim.Adam([*model.head.parameters(), *model.fusion.parameters()], 0.01)
    for _ in range(100):
        optimiser.zero_grad()
        cross_entropy(model(images, tokens).logits, labels).backward()
        optimiser.step()
    assert (model(images, tokens).logits.argmax(1) == labels).float().mean() == accuracy


def test_with_only_global_concepts_the_fusion_still_reaches_the_logits():
    model = build(concepts=(3, 0))
    model(torch.rand(2, 3, 64, 64)).logits[0, 0].backward()
    assert model.fusion.gate.grad.abs().sum() > 0


def test_a_stream_is_torchs_multi_head_attention_over_the_concepts():
    stream, theirs = ConceptStream(8, 5, 3).eval(), nn.MultiheadAttention(8, 2, bias=False, batch_first=True)
    theirs.in_proj_weight.data = torch.cat([each.weight for each in (stream.query, stream.key, stream.value)])
    theirs.out_proj.weight.data = torch.eye(8)
    queries, concepts = 9 * torch.randn(2, 7, 8), stream.concepts.expand(2, -1, -1)
    mixed, attention = theirs(queries, concepts, concepts)
    torch.testing.assert_close(stream(queries, None), (stream.output(mixed).mean(1), attention))


def test_the_attention_loss_in_closed_form():
    reading = ConceptOutput(
        torch.zeros(1, 2), torch.tensor([[0.5, 0.5]]), torch.tensor([[[1.0, 0], [1, 0], [0, 1]]])
    )
    truth = ConceptTargets(
        torch.tensor([[1.0, 0]]), torch.tensor([[[1.0, 1], [0, 0], [0, 1]]]), torch.ones(1, 4)
    )
    found = AttentionHead(4, 2, 2, 2).loss(reading, torch.tensor([0]), truth, 3, 5)
    assert found.item() == pytest.approx(math.log(2) + 3 * (0.5 + 0.5 / 2) + 5 * math.log(2) / 2)
    unlabelled = ConceptTargets(*(0 * each for each in truth))
    assert AttentionHead(4, 2, 2, 2).loss(reading, torch.tensor([0]), unlabelled, 3, 0) == math.log(2)


def test_the_bottlenecks_loss_is_the_joint_one():
    head, labels = BottleneckHead(4, 1, 1, 2), torch.tensor([0, 1, 1, 0])
    present = torch.tensor([[1.0, 1], [0, 1], [0, 0], [0, 0]])
    head.balance(present)
    reading = head(torch.randn(4, 4), torch.zeros(4, 1, 4), None)
    each = [
        nn.BCEWithLogitsLoss(pos_weight=torch.tensor(ratio))(reading.bottleneck[:, at], present[:, at])
        for at, ratio in enumerate([3.0, 1.0])
    ]
    expected = (cross_entropy(reading.logits, labels) + 0.01 * sum(each)) / 1.02
    torch.testing.assert_close(
        head.loss(reading, labels, ConceptTargets(None, None, present), 1, 1), expected
    )


@pytest.mark.parametrize("head", ["attention", "bottleneck"])
def test_a_full_intervention_hides_the_image_and_an_empty_one_changes_nothing(head):
    model, (one, other) = build(head=head), torch.randn(2, 1, 17, 32)
    everything = ConceptTargets(torch.eye(3)[:1], torch.eye(5)[None, [1] * 16], torch.eye(8)[:1])
    torch.testing.assert_close(model.read(one, everything).logits, model.read(other, everything).logits)
    assert not torch.allclose(model.read(one).logits, model.read(other).logits)
    nothing = ConceptTargets(0 * everything.image, 0 * everything.patches, torch.nan * everything.present)
    torch.testing.assert_close(model.read(one, nothing), model.read(one))


def test_sampling_starts_around_each_patchs_middle():
    places, weights = build().sampling(torch.rand(1, 3, 64, 64))
    torch.testing.assert_close(places[0, 6].mean((0, 1, 2)), torch.tensor([2.5, 1.5]) / 4)
    torch.testing.assert_close(weights, torch.full((1, 16, 16, 3, 4), 1 / 12))


def test_in_the_codes_form_a_patch_samples_around_its_successor():
    places, weights = build(fusion="code").sampling(torch.rand(1, 3, 64, 64))
    torch.testing.assert_close(places[0, 6].mean((0, 1, 2)), torch.tensor([3.5, 1.5]) / 4)
    torch.testing.assert_close(weights.sum((3, 4))[0, :, 0], torch.tensor([1.0] * 15 + [0]))


def test_explain_takes_it_as_a_model():
    maps = xb.explain(build(), torch.rand(1, 3, 64, 64), "saliency")
    assert maps.shape == (1, 64, 64)
    assert maps.std() > 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: xb.ConceptModel(small(3, 2, 64), 2, (1, 1), (3, 64)), "Use a ViT, DeiT, DINO or Swin"),
        (lambda: xb.ConceptModel(small(3, 2, 64, family="vit"), 2, (1, 1)), "images of its own size"),
        (lambda: build(fusion="papre"), "must be one of none, paper"),
        (lambda: build(concepts=(0, 0)), "needs a class and a concept"),
        (lambda: build(fusion="scaled").sampling(torch.rand(1, 3, 64, 64)), 'fusion="paper"'),
        (lambda: load_dino(200), "multiple of 14"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(xb.XaibookError, match=message):
        make()


@pytest.mark.slow
def test_dinov2s_tokens_equal_transformers():
    from transformers import AutoModel

    model, images = load_dino(196), xb.load_dataset("photos", size=196)[0].image[None]
    expected = AutoModel.from_pretrained(DINO)(model.normalised(images)).last_hidden_state
    torch.testing.assert_close(
        model.network.forward_features(model.normalised(images)), expected, atol=1e-3, rtol=0
    )


def test_the_quick_dropout_drops_a_tenth_and_keeps_the_mean():
    layer, ones = QuickDropout(), torch.ones(333, 301)
    dropped = layer(ones)
    assert [(dropped == 0).float().mean().item(), dropped.mean().item()] == pytest.approx([0.1, 1], abs=0.004)
    assert not torch.equal(dropped, layer(ones))
    assert torch.equal(layer.eval()(ones), ones)
