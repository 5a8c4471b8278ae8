"""What the two wafer chapters share: each family's network, training recipe and explainer, and examples."""

from typing import TYPE_CHECKING, Any, NamedTuple

from xaibook.datasets.catalog import load_dataset
from xaibook.datasets.sample import Sample
from xaibook.datasets.wm811k_pickle import CLASSES
from xaibook.errors import unknown
from xaibook.experiments.training import Trained

if TYPE_CHECKING:
    from xaibook.publish.chapter import Chapter

_Settings = dict[str, Any]
_NAMES = {"ViT": "vit", "Swin": "swin", "ResNet+CBAM": "resnet_cbam", "DenseNet": "densenet"}
FAMILIES = list(_NAMES)
CNNS = FAMILIES[2:]
NATIVE: dict[str, tuple[str, _Settings]] = {
    "ViT": ("rollout", {}),
    "Swin": ("grad_cam", {"layer": "layers.3"}),
    "ResNet+CBAM": ("grad_cam", {}),
    "DenseNet": ("grad_cam", {"layer": "features.denseblock4"}),
}
# The networks' defaults are the paper's sizes. Narrow ones keep its grids, and have no dropout.
_SHAPES: dict[str, dict[str, _Settings]] = {
    "narrow": {
        "ViT": {"width": 48, "depth": 4, "heads": 1, "mlp_ratio": 2, "positions": "waves", "dropout": 0},
        "Swin": {"width": 16, "depths": [2, 2, 2, 2], "heads": 1, "mlp_ratio": 2, "drop_path": 0},
        "ResNet+CBAM": {"width": 24},
        "DenseNet": {"growth": 12, "depths": [2, 4, 6, 4]},
    },
    # The paper's CNNs, from the weights that timm trained. Its transformers at full depth, but narrower.
    "large": {
        "ViT": {"width": 64, "heads": 1, "positions": "waves", "dropout": 0},
        "Swin": {"width": 48},
        "ResNet+CBAM": {"start": "resnet18.a1_in1k"},
        "DenseNet": {"start": "densenet121.ra_in1k"},
    },
    "paper": {
        "ViT": {},
        "Swin": {},
        "ResNet+CBAM": {"start": "resnet18.tv_in1k"},
        "DenseNet": {"start": "densenet121.tv_in1k"},
    },
}
SIZES = {  # the CNNs and the transformers, in words
    "narrow": ("narrowed, from scratch", "narrowed, and shallower"),
    "large": ("full size, from timm's ImageNet weights", "full depth; a third (ViT) or half (Swin) as wide"),
    "paper": ("full size, from torchvision's ImageNet weights", "full size"),
}
_FROM_IMAGENET: dict[str, _Settings] = {
    "ViT": {"start": "deit_tiny_patch16_224.fb_in1k", "patch": 16, "dropout": 0},
    "Swin": {"start": "swin_tiny_patch4_window7_224.ms_in1k", "window": 7},
}
_EXAMPLES = 4  # of each class


def network(family: str, size: str) -> tuple[str, _Settings]:
    """Return a family's wafer network, "narrow", "large" or the "paper"'s, as `Chapter.train` takes it."""
    if size not in _SHAPES:
        raise unknown("size", size, _SHAPES)
    return _NAMES[family], _SHAPES[size][family] | ({"head_dropout": 0} if size == "narrow" else {})


def recipe(family: str, steps: int, size: str = "narrow") -> _Settings:
    """Return a short training of so many steps for a network of that `size` or, for 0, the paper's recipe."""
    if steps:
        per_epoch = max(1, steps // 5)
        rate = 3e-3 if family in CNNS else 2e-3
        short = {"epochs": 5, "steps": per_epoch, "rate": rate, "val_per_class": min(150, per_epoch)}
        if size != "large":
            return short
        decay = {"decay": 0} if family in CNNS else {}
        return short | decay | {"rate": 1e-3, "balance": "both", "mixed_precision": True}
    shared = {"balance": "loss", "augment": "rare_doubled", "mixed_precision": True}
    if family in CNNS:
        return shared | {"epochs": 50, "decay": 0, "schedule": "plateau", "patience": 10}
    slow = {"epochs": 100, "batch": 64, "rate": 3e-4, "schedule": "cosine", "patience": 20}
    return shared | slow | {"monitor": "f1_macro"}


def mvtec_network(family: str, *, pilot: bool, size: str = "paper") -> tuple[str, _Settings]:
    """Return a family's network for MVTec AD: the paper's, from ImageNet weights, or a narrow `pilot`.

    The CNNs start from torchvision's weights at the "paper"'s `size`, and otherwise from timm's.
    """
    if pilot:
        name, shape = network(family, "narrow")
        return name, shape | ({"patch": 8} if family == "ViT" else {})
    shapes = _SHAPES["paper" if size == "paper" else "large"] | _FROM_IMAGENET
    return _NAMES[family], shapes[family] | {"head_dropout": 0.5}


def mvtec_recipe(family: str, steps: int, *, pilot: bool = True) -> _Settings:
    """Return a short training of so many steps or, for 0, the paper's recipe for MVTec AD."""
    if steps and pilot:
        return recipe(family, steps) | {"batch": 16}
    if steps:
        rate = 1e-3 if family in CNNS else 1e-4
        return recipe(family, steps, "large") | {"batch": 16, "rate": rate, "decay": 0.05}
    schedule = {"epochs": 100, "rate": 3e-4 if family in CNNS else 1e-4, "schedule": "cosine"}
    return schedule | {"balance": "loss", "monitor": "f1_macro", "patience": 15, "mixed_precision": True}


class ExampleWafers(NamedTuple):
    """A few wafers of each class to draw, with the `noun` that labels one and the `credit` for a caption."""

    data: str
    ids: dict[str, list[str]]  # by class
    noun: str
    credit: str

    def read(self, name: str, number: int = 0, **options: Any) -> Sample:
        """Read a wafer of the class `name`. `options` go to the data set's loader."""
        return load_dataset(self.data, **options).read(self.ids[name][number])


def example_wafers(chapter: "Chapter", classifier: Trained) -> ExampleWafers:
    """Choose the first test wafers of each class if WM-811K is on hand, and simulated ones if it is not."""
    p = chapter.parameters
    first = classifier.predictions.groupby("label").head(_EXAMPLES)
    if p.gallery and p.data == "wm811k" and chapter.has_data(p.data, first["sample"]):
        ids = {CLASSES[label]: list(names) for label, names in first.groupby("label")["sample"]}
        return ExampleWafers(p.data, ids, "Wafer", "Wafers: WM-811K, © 2015 Jyh-Shing Roger Jang.")
    ids = {name: [f"{name}-{number + 1}" for number in range(_EXAMPLES)] for name in CLASSES}
    credit = "These wafers are simulated." + " For real ones, run “xaibook data get wm811k”." * p.gallery
    return ExampleWafers("simulated_wafers", ids, "Simulated wafer", credit)
