"""Small networks, samples and commands for the tests."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import nbformat
import torch
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from timm.models import VisionTransformer
from torch import nn

import xaibook as xb
from xaibook.models.vit_shapley import ShapleyViT
from xaibook.publish.notebooks import Notebook, chapters

ROOT = Path(__file__).parents[1]
PROFILES = {"book": {"flag": True, "count": 3, "names": ["a"], "share": 1.0}, "quick": {"count": 1}}

# Settings that make each costly method cheap on a 16-pixel image.
FEW_PASSES = {
    "integrated_gradients": {"steps": 5},
    "smoothgrad": {"samples": 5},
    "vargrad": {"samples": 5},
    "gradient_shap": {"samples": 5},
    "occlusion": {"window": 8, "stride": 4},
    "rise": {"masks": 12, "grid": 4},
    "lime": {"samples": 24, "cell": 8},
}
NEED_A_VIT = ("rollout", "bicam", "ag_cam", "chefer_lrp", "vit_shapley")


def small_cnn(seed=0):
    """Has batch norm, dropout and in-place activations: all that a careless explainer trips over."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True),
            nn.Conv2d(8, 8, 3, stride=2, padding=1), nn.ReLU(inplace=True),
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.5), nn.Linear(8, 5),
        )  # fmt: skip
    network[-1].weight.data.abs_().mul_(200)  # so that no CAM is empty, and LIME's penalty spares some cells
    return network.eval()


def small_vit(kind=VisionTransformer, **options):
    options = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 3, "num_heads": 2} | options
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = kind(num_classes=5, **options)
        for weight in network.parameters():
            weight.data.add_(0.3 * torch.randn_like(weight))
    return network.eval()


def shapley_vit(**options):
    """A ViT that every method can explain. Its explainer is untrained, but not constant."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = ShapleyViT(small_vit(**options))
        network.explainer.head[-2].weight.data.normal_(std=0.1)
    return network.eval()


def linear_model(channels=3, side=16):
    return nn.Sequential(nn.Flatten(), nn.Linear(channels * side * side, 5))


def random_images(count=3, side=16, seed=1):
    return torch.rand(count, 3, side, side, generator=torch.Generator().manual_seed(seed))


def corner_mask(side=16):
    mask = torch.zeros(side, side, dtype=torch.bool)
    mask[: side // 2, : side // 2] = True
    return mask


def samples(count=5):
    return [xb.Sample(f"s{i}", image, i % 5, corner_mask()) for i, image in enumerate(random_images(count))]


@contextmanager
def recording(model):
    """Every batch of inputs that reaches `model`."""
    seen = []
    with model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().clone())):
        yield seen


def small_notebook(path, *sources, tags=("parameters",), profiles=PROFILES):
    cells = [
        new_markdown_cell("# Small"),
        new_code_cell("profile = 'book'", metadata={"tags": list(tags)}),
        new_code_cell(f"PROFILES = {profiles}", metadata={"tags": ["profiles"]}),
        *((new_markdown_cell if each.startswith("## ") else new_code_cell)(each) for each in sources),
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(new_notebook(cells=cells, metadata=chapters()["transfer"].read().metadata), path)
    return Notebook(path)


def run(*words, cwd=None, module="xaibook", **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, "-m", module, *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
