import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DeformableDetrConfig
from transformers.models.deformable_detr import modeling_deformable_detr as detr

import xaibook as xb
from xaibook.papers.ascent.fusion import DeformableAttention

THEIR_NAMES = {
    "offsets": "sampling_offsets",
    "weights": "attention_weights",
    "values": "value_proj",
    "output": "output_proj",
}


def their_layer(heads, levels, points):
    config = DeformableDetrConfig(d_model=16, num_feature_levels=levels)
    return detr.DeformableDetrMultiscaleDeformableAttention(config, heads, points), config


@given(
    heads=st.sampled_from([1, 2, 4]),
    points=st.integers(1, 4),
    grid=st.integers(1, 5),
    sides=st.lists(st.integers(1, 9), min_size=1, max_size=3),
)
def test_outputs_and_gradients_equal_transformers(heads, points, grid, sides):
    ours = DeformableAttention(16, heads, len(sides), points).double()
    theirs = their_layer(heads, len(sides), points)[0].double()
    for name, their_name in THEIR_NAMES.items():
        for weight in getattr(ours, name).parameters():
            weight.data.normal_(std=0.3)  # which sends some points outside the maps
        getattr(theirs, their_name).load_state_dict(getattr(ours, name).state_dict())
    queries = torch.randn(2, grid**2, 16, dtype=torch.double, requires_grad=True)
    maps = [torch.randn(2, side, side, 16, dtype=torch.double, requires_grad=True) for side in sides]
    middles = [[(at % grid + 0.5) / grid, (at // grid + 0.5) / grid] for at in range(grid**2)]
    shapes = [(side, side) for side in sides]
    expected, _ = theirs(
        queries,
        encoder_hidden_states=torch.cat([each.flatten(1, 2) for each in maps], 1),
        reference_points=torch.tensor(middles).double()[None, :, None].expand(2, -1, len(sides), -1),
        spatial_shapes=torch.tensor(shapes),
        spatial_shapes_list=shapes,
    )
    found = ours(queries, maps)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each.square().sum(), [queries, *maps]) for each in (found, expected))
    torch.testing.assert_close(*gradients)


def test_it_starts_as_transformers_does():
    theirs, config = their_layer(8, 3, 4)
    detr.DeformableDetrPreTrainedModel(config)._init_weights(theirs)
    ours = DeformableAttention(16, 8, 3, 4)
    for name in ("offsets", "weights"):
        torch.testing.assert_close(
            getattr(ours, name).state_dict(), getattr(theirs, THEIR_NAMES[name]).state_dict()
        )


def test_with_no_offset_a_query_reads_its_own_cell():
    layer = DeformableAttention(8, 2, 3, 4).requires_grad_(False)
    layer.offsets.bias.zero_()
    layer.weights.bias.view(2, 3, 4)[:, 1] = 50
    layer.values.weight.copy_(torch.eye(8))
    layer.output.weight.copy_(torch.eye(8))
    maps = [torch.randn(1, side, side, 8) for side in (28, 14, 7)]
    torch.testing.assert_close(layer(torch.randn(1, 196, 8), maps), maps[1].flatten(1, 2))


def test_heads_must_divide_the_width():
    with pytest.raises(xb.XaibookError, match="16 heads do not divide tokens of width 56"):
        DeformableAttention(56, 16, 3, 4)
