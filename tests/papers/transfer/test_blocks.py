import pytest
import torch
from helpers import small_vit
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

import xaibook as xb
from xaibook.experiments.context import Context
from xaibook.papers.transfer.blocks import BlockStudy, read_blocks

IMAGE = torch.rand(3, 16, 16, generator=torch.Generator().manual_seed(1))


def test_each_blocks_map_is_the_grad_cam_librarys():
    network = small_vit()
    target, blocks = read_blocks(xb.load_model(network), IMAGE, [2])
    assert target == 2 and blocks.grad_cam().count_nonzero()
    for block, ours in zip(network.blocks, blocks.grad_cam(), strict=True):
        with GradCAM(network, [block.norm1], lambda x: x[:, 1:].mT.unflatten(2, (4, 4))) as library:
            library(IMAGE[None], [ClassifierOutputTarget(2)])
            seen = library.activations_and_grads
            arrays = seen.activations[0].numpy(), seen.gradients[0].numpy()
            theirs = library.get_cam_image(IMAGE[None], block.norm1, None, *arrays)[0].clip(0)
        assert ours.numpy() / 16 == pytest.approx(theirs, abs=1e-5)


def test_a_token_of_high_norm_is_counted_and_can_be_left_out(monkeypatch):
    network = small_vit(img_size=224, patch_size=56)
    network.pos_embed.data[0, 1] = 1000 * torch.arange(16)  # the top left patch
    monkeypatch.setattr("xaibook.papers.transfer.blocks.load_model", lambda _: xb.load_model(network))
    study = BlockStudy(backbone="net", data="scenes", targets="predicted", n=1)
    rows = study.run(Context(torch.device("cpu"))).tables["blocks"]
    assert list(rows["block"]) == [1, 2, 3]
    assert list(rows["outliers"]) == [1 / 16] * 3 and rows["largest_norm"].min() > 3

    _, blocks = read_blocks(xb.load_model(network), xb.load_dataset("scenes")[0].image, None)
    kept = torch.ones(4, 4, dtype=torch.bool)
    kept[0, 0] = False
    assert not blocks.grad_cam(kept)[:, 0, 0].any() and blocks.grad_cam(kept).any()
