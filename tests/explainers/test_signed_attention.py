"""BiCAM, AG-CAM and Chefer's LRP, against their identities and against transformers' own ViT."""

import pytest
import torch
import transformers
from helpers import random_images, small_cnn, small_vit
from timm.models import SwinTransformer
from timm.models.deit import VisionTransformerDistilled
from torch import nn
from torch.nn.functional import interpolate
from torch.testing import assert_close

import xaibook as xb
from xaibook.explainers import chefer
from xaibook.models.attention import read_heads
from xaibook.models.model import Model, frozen_eval

IMAGES, TARGET = random_images(2).double(), 3


def stretched(grids, side=16):
    return interpolate(grids[:, None], side, mode="bilinear")[:, 0]


def assert_same_maps(found, expected):
    assert expected.std() > 0
    assert_close(found.double(), expected, rtol=0, atol=1e-5 * expected.abs().max().item())


def written_out(vit, detach):
    """A ViT's pass with nothing fused or hooked: each block's scores, attention and heads, and the logit."""
    x, kept = vit._pos_embed(vit.patch_embed(IMAGES)), []
    for block in vit.blocks:
        normed = block.norm1(x)
        qkv = block.attn.qkv(normed.detach() if detach else normed)
        q, k, v = qkv.view(*x.shape[:2], 3, block.attn.num_heads, -1).permute(2, 0, 3, 1, 4)
        scores = block.attn.q_norm(q) @ block.attn.k_norm(k).mT / q.shape[-1] ** 0.5
        attention = scores.softmax(-1)
        kept.append((scores, attention, heads := attention @ v))
        x = x + block.ls1(block.attn.proj(heads.transpose(1, 2).flatten(2)))
        x = x + block.ls2(block.mlp(block.norm2(x)))
    return *zip(*kept, strict=True), vit.forward_head(vit.norm(x))[:, TARGET].sum()


def heads_of(network, detach=True):
    with frozen_eval(model := Model(network)):
        return read_heads(model, IMAGES, lambda logits: logits[:, TARGET].sum(), detach)


KINDS = [{}, {"qk_norm": True, "init_values": 0.5}, {"kind": VisionTransformerDistilled}]


@pytest.mark.parametrize("kind", KINDS, ids=["ViT", "DeiT III", "distilled"])
@pytest.mark.parametrize("given", [{}, {"detach": False}, {"temperature": 0.5, "blocks": 3}])
def test_bicam_is_tempered_attention_times_its_gradient(kind, given):
    vit = small_vit(**kind).double()
    scores, attention, _, logit = written_out(vit, given.get("detach", True))
    terms = [
        ((z[:, :, 0] / given.get("temperature", 2)).softmax(-1) * gradient[:, :, 0]).sum(1)[:, -16:]
        for z, gradient in zip(scores, torch.autograd.grad(logit, attention), strict=True)
    ]
    expected = stretched(sum(terms[-given.get("blocks", 2) :]).view(-1, 4, 4))
    assert_same_maps(xb.explain(vit, IMAGES, "bicam", TARGET, **given), expected)


def test_ag_cam_is_the_sigmoid_of_the_scores_times_the_positive_gradient():
    vit = small_vit().double()
    scores, attention, _, logit = written_out(vit, detach=True)
    gradients = torch.stack(torch.autograd.grad(logit, attention))
    terms = (torch.stack(scores).sigmoid() * gradients.relu())[..., 0, 1:].sum((0, 2))
    assert_same_maps(xb.explain(vit, IMAGES, "ag_cam", TARGET), stretched(terms.view(-1, 4, 4)))


def test_at_temperature_one_a_block_sums_to_its_output_times_its_gradient():
    vit = small_vit().double()
    *_, outputs, logit = written_out(vit, detach=True)
    gradients = torch.autograd.grad(logit, outputs)
    for heads, output, gradient in zip(heads_of(vit), outputs, gradients, strict=True):
        assert not gradient[:, :, 1:].any()  # so the class token's row is the whole of it
        total = (heads.scores.softmax(-1) * heads.gradients).sum((1, 2, 3))
        assert_close(total, (output * gradient).sum((1, 2, 3)))


def test_the_detach_changes_every_block_but_the_last():
    vit = small_vit().double()
    pairs = zip(heads_of(vit), heads_of(vit, detach=False), strict=True)
    assert [one.gradients.allclose(other.gradients) for one, other in pairs] == [False, False, True]


def test_the_map_of_a_difference_of_logits_is_the_difference_of_their_maps():
    vit = small_vit().double()
    vit.head.weight.data[2] = vit.head.weight[0] - vit.head.weight[1]
    first, second, difference = (xb.explain(vit, IMAGES, "bicam", target) for target in range(3))
    assert_same_maps(difference, first - second)


def test_bicam_and_ag_cam_share_one_pass_which_also_predicts():
    vit, passes = small_vit(), []
    vit.register_forward_hook(lambda *_: passes.append(1))
    data = [xb.Sample("one", IMAGES[0].float())]
    methods = ["bicam", ("bicam", {"temperature": 1}), "ag_cam"]
    assert set(xb.audit(vit, methods, "sparseness", data, progress=False)["status"]) == {"ok"}
    assert len(passes) == 1


def small_swin(side, depths):
    torch.manual_seed(0)
    heads = (2,) * len(depths)
    swin = SwinTransformer(side, 2, num_classes=5, embed_dim=8, depths=depths, num_heads=heads, window_size=4)
    for weight in swin.parameters():
        weight.data.add_(0.3 * torch.randn_like(weight))
    return swin.double().eval()


@pytest.mark.parametrize(("side", "depths"), [(16, (2,)), (20, (2,)), (16, (2, 2))], ids=str)
def test_on_a_swin_each_token_gets_its_value_times_the_values_gradient(side, depths):
    """True at temperature 1, and found here with no merging of windows: by a gate on each token's place."""
    swin, images, gates = small_swin(side, depths), random_images(2, side).double(), []
    found = xb.explain(swin, images, "bicam", TARGET, temperature=1, blocks=sum(depths), detach=False)
    for block in (block for stage in swin.layers for block in stage.blocks):
        gates.append(
            gate := torch.zeros(2, *block.input_resolution, 1, dtype=torch.double, requires_grad=True)
        )
        # The block's own shifting and cutting carry the gate, as one more channel.
        block.norm1.register_forward_hook(lambda _, __, out, gate=gate: torch.cat([out, gate], 3))
        block.attn.forward = gated(block.attn)
        block.drop_path1.register_forward_hook(lambda _, __, out: out[..., :-1])
    grids = [each[..., 0] for each in torch.autograd.grad(swin(images)[:, TARGET].sum(), gates)]
    finest = side // 2
    expected = sum(stretched(grid, finest) * (grid.shape[1] / finest) ** 2 for grid in grids)
    assert_same_maps(found, stretched(expected, side))


def gated(attention):
    plain = attention.forward

    def forward(windows, mask=None):
        x, gate = windows[..., :-1], windows[..., -1:]

        def scale_values(module, inputs, qkv):
            queries, keys, values = qkv.chunk(3, 2)
            return torch.cat([queries, keys, values * (1 + gate)], 2)

        with attention.qkv.register_forward_hook(scale_values):
            return torch.cat([plain(x, mask), gate], 2)

    return forward


@pytest.mark.slow
def test_bicam_on_the_pretrained_vit_equals_the_same_sum_in_transformers():
    name, image = "google/vit-base-patch16-224", xb.load_dataset("photos")[0].image[None]
    theirs = transformers.ViTForImageClassification.from_pretrained(name, attn_implementation="eager").eval()
    for part, module in theirs.named_modules():
        if part.endswith("layernorm_before"):
            module.register_forward_hook(lambda _, __, out: out.detach())
    output = theirs(2 * image - 1, output_attentions=True)
    last = output.attentions[4:]
    gradients = torch.stack(torch.autograd.grad(output.logits.max(), last))[..., 0, :]
    roots = torch.stack(last).detach()[..., 0, :].sqrt()  # softmax(Z / 2), but for its sum
    expected = (roots / roots.sum(-1, keepdim=True) * gradients).sum((0, 2))[:, 1:].view(1, 14, 14)
    expected = stretched(expected, 224)
    assert_close(xb.explain(name, image, "bicam"), expected, rtol=0, atol=1e-3 * expected.abs().max().item())


def test_chefers_linear_rule_shares_among_the_positive_contributions():
    layer = nn.Linear(3, 2).requires_grad_(False)
    layer.weight.copy_(torch.tensor([[1.0, -3.0, 2.0], [-1.0, 1.0, -1.0]]))
    x, relevance = torch.tensor([[1.0, -1.0, -1.0]]), torch.tensor([[8.0, 5.0]])
    # The contributions are (1, 3, -2) and (-1, -1, 1).
    assert_close(chefer.through_linear(layer, x, relevance), torch.tensor([[2.0, 6.0, 5.0]]))


def test_chefers_sum_rule_turns_opposed_totals_into_shares():
    first, second = chefer.through_sum(*torch.tensor([3.0, -1.0, 2.0]).view(3, 1, 1, 1))
    assert (first.item(), second.item()) == (1.5, 0.5)  # from 3 and -1


def by_definition(function, inputs, relevance):
    """The generic rule: each input times the gradient of the output, weighted by relevance over output."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    output = function(*inputs)
    gradients = torch.autograd.grad(output, inputs, (relevance / output).detach().nan_to_num(0, 0, 0))
    return [each.detach() * gradient for each, gradient in zip(inputs, gradients, strict=True)]


def test_chefers_product_rule_is_half_the_generic_one():
    left, right, relevance = torch.randn(3, 2, 4, 4, generator=torch.Generator().manual_seed(0)).double()
    expected = [each / 2 for each in by_definition(torch.matmul, [left, right], relevance)]
    assert_close(list(chefer.through_product(left, right, relevance)), expected)


def test_chefers_map_multiplies_its_blocks_matrices_and_no_block_loses_relevance(monkeypatch):
    vit, found, rule = small_vit().double(), [], chefer.through_block
    monkeypatch.setattr(chefer, "through_block", lambda *given: found.append(rule(*given)) or found[-1])
    maps = xb.explain(vit, IMAGES, "chefer_lrp", TARGET)
    _, attention, _, logit = written_out(vit, detach=False)
    product = eye = torch.eye(17).double()
    for (tokens, relevance), gradient in zip(found[::-1], torch.autograd.grad(logit, attention), strict=True):
        assert_close(tokens.sum((1, 2)), torch.ones(2).double(), rtol=0, atol=1e-3)
        product = (eye + (gradient * relevance).relu().mean(1)) @ product
    assert_same_maps(maps, stretched(product[:, 0, 1:].view(-1, 4, 4)))


@pytest.mark.parametrize(
    ("network", "method", "given", "message"),
    [
        (small_cnn, "bicam", {}, "needs a timm ViT"),
        (lambda: small_vit(global_pool="avg"), "bicam", {}, "classifies by its class token"),
        (lambda: small_swin(16, (2,)), "ag_cam", {}, "needs a timm ViT"),
        (lambda: small_vit(VisionTransformerDistilled), "chefer_lrp", {}, "one linear head"),
        (small_vit, "bicam", {"blocks": 4}, "has 3 blocks"),
        (small_vit, "bicam", {"temperature": 0}, "above 0"),
    ],
)
def test_what_they_cannot_explain_is_refused(network, method, given, message):
    with pytest.raises(xb.XaibookError, match=message):
        xb.explain(network(), IMAGES, method, **given)


def test_without_its_sign_bicam_keeps_each_heads_positive_gradient():
    vit = small_vit().double()
    scores, attention, _, logit = written_out(vit, detach=True)
    gradients = torch.stack(torch.autograd.grad(logit, attention))
    terms = ((torch.stack(scores) / 2).softmax(-1) * gradients.relu())[1:, ..., 0, 1:].sum((0, 2))
    assert_same_maps(xb.explain(vit, IMAGES, "bicam", TARGET, signed=False), stretched(terms.view(-1, 4, 4)))
