"""What readers see in place of identifiers, and each method's colour."""

import re
import zlib
from collections.abc import Iterable
from importlib.metadata import distribution
from pathlib import Path

from xaibook.explainers.catalog import CONTROLS, METHODS

_SIZE = "(tiny|small|base|large)"
_ARCHITECTURES = {  # a pattern for the names of a family, and its title
    r"resnet(\d+)": "ResNet-{}",
    r"densenet(\d+)": "DenseNet-{}",
    rf"vit_{_SIZE}_patch(\d+)_224": "ViT-{}/{}",
    rf"deit_{_SIZE}_patch16_224": "DeiT-{}",
    rf"swin_{_SIZE}_patch4_window7_224": "Swin-{}",
    rf"maxvit_{_SIZE}_tf_224": "MaxViT-{}",
    rf"facebook/dinov2-{_SIZE}": "DINOv2-{}",
    r"pvt_v2_b(\d)": "PVTv2-B{}",
    r"efficientvit_b(\d)": "EfficientViT-B{}",
    r"bcos_resnet(\d+)": "B-cos ResNet-{}",
    r"bcos_densenet(\d+)": "B-cos DenseNet-{}",
}
_TIMM_VIT = "vit_base_patch16_224"
_AUGREG = "ViT-B/16 (AugReg2)"
_BACKBONES = {  # the checkpoints whose title needs no tag, and the names that follow no pattern
    "resnet18.a1_in1k": "ResNet-18",
    "resnet50.a1_in1k": "ResNet-50",
    "densenet121.ra_in1k": "DenseNet-121",
    "deit_tiny_patch16_224.fb_in1k": "DeiT-Ti",
    "swin_tiny_patch4_window7_224.ms_in1k": "Swin-T",
    "google/vit-base-patch16-224": "ViT-B/16",
    f"{_TIMM_VIT}.orig_in21k_ft_in1k": "ViT-B/16",  # Google's weights too
    f"{_TIMM_VIT}.augreg2_in21k_ft_in1k": _AUGREG,
    "small_vit": "small ViT",
    "bcos_vitc_s": "B-cos ViT-C-S",
    "mobilevitv2_100": "MobileViTv2",
}
_DATASETS = {
    "imagenet": "ImageNet",
    "imagenet_s": "ImageNet-S",
    "duts": "DUTS",
    "imagenette": "Imagenette",
    "imagenet75": "ImageNet-75",
    "coco": "COCO",
    "coco_open": "COCO",
    "voc": "VOC",
    "photos": "packaged photos",
    "scenes": "packaged scenes",
    "wm811k": "WM-811K",
    "simulated_wafers": "simulated wafers",
    "mvtec": "MVTec AD",
    "planted": "planted digits",
    "digits": "Concept-MNIST",
    "mnist": "Concept-MNIST",
    "cub": "CUB",
    "awa2": "AwA2",
    "apy": "Pascal aPY",
}

# From Paul Tol's colour-blind-safe schemes. A mark always has its method's name beside it too.
_COLOURS = {
    "saliency": "#332288",
    "input_x_gradient": "#0077BB",
    "integrated_gradients": "#33BBEE",
    "smoothgrad": "#009988",
    "vargrad": "#117733",
    "gradient_shap": "#999933",
    "grad_cam": "#CC3311",
    "grad_cam_pp": "#EE7733",
    "occlusion": "#882255",
    "rise": "#CC6677",
    "lime": "#DDAA33",
    "rollout": "#AA4499",
    "attn_lrp": "#663333",
    "bicam": "#225555",
    "ag_cam": "#EE3377",
    "chefer_lrp": "#666633",
    "vit_shapley": "#6699CC",
}
_SPARE_COLOURS = ("#222255", "#4477AA", "#44AA99", "#225522", "#AA3377", "#BB5566", "#EE8866")
CONTROL_GREY = "#777777"
CONCEPT_COLOURS = {  # sets of concepts, and in grey what they are measured against
    "FaCT": "#004488",
    "Channels": "#997700",
    "CRAFT": "#228833",
    "CRP": "#994455",
    "Untrained": "#AAAAAA",
    "Class marker": "#555555",
    "Standard": "#AAAAAA",
    "B-cos": "#555555",
}
SERIES_COLOURS = ("#004488", "#997700", "#228833", "#000000")  # for what is not a method, such as a fill


def without_seed(name: str) -> str:
    """Strip the seed from a trained classifier's name."""
    return re.sub(r" \(seed \d+\)$", "", name)


def backbone_title(name: str) -> str:
    """Return the title of the model `name`, such as "ResNet-50".

    Any checkpoint but the usual one adds its tag: "ResNet-50 (tv2_in1k)". An unknown model keeps its name.
    """
    if name in _BACKBONES:
        return _BACKBONES[name]
    for pattern, title in _ARCHITECTURES.items():
        if match := re.fullmatch(rf"{pattern}(?:\.(\w+_\w+))?", name):
            *sizes, tag = match.groups()
            tiny = "Ti" if name.startswith(("vit", "deit")) else "T"
            letters = {"tiny": tiny, "small": "S", "base": "B", "large": "L"}
            return title.format(*(letters.get(size, size) for size in sizes)) + (f" ({tag})" if tag else "")
    return name


def checkpoint_title(name: str) -> str:
    """Return `backbone_title(name)`, except that each checkpoint of ViT-B/16 says whose it is."""
    vits = {_TIMM_VIT: _AUGREG, "google/vit-base-patch16-224": "ViT-B/16 (Google)"}
    return vits.get(name) or backbone_title(name)


def backbone_titles(names: Iterable[str]) -> dict[str, str]:
    """Title models that stand side by side, so that two checkpoints never share a title."""
    titles = {name: backbone_title(name) for name in names}
    others = [title for name, title in titles.items() if name != _TIMM_VIT]
    # Alone, timm's name stands for the architecture. The weights that it loads are not Google's.
    if _AUGREG in others or (_TIMM_VIT in titles and titles[_TIMM_VIT] in others):
        titles[_TIMM_VIT] = _AUGREG
    return titles


def class_name(index: int) -> str:
    """Return the name of the ImageNet-1k class with this `index`, from 0 to 999."""
    # timm's own lists, read as files: importing timm would import torch.
    folder = Path(str(distribution("timm").locate_file("timm/data/_info")))
    wnids, lemmas = (
        (folder / f"{name}.txt").read_text("utf-8").splitlines()
        for name in ("imagenet_synsets", "imagenet_synset_to_lemma")
    )
    return dict(line.split("\t") for line in lemmas)[wnids[index]].split(",")[0]


def dataset_title(name: str) -> str:
    """Return the title of the data set `name`. An unknown one keeps its name."""
    return _DATASETS.get(name, name)


def method_title(name: str) -> str:
    """Return the title of the method `name`. An unknown one keeps its name."""
    return METHODS[name].title if name in METHODS else name


def method_colour(name: str) -> str:
    """Return a method's colour. One with no entry gets a colour from its name, the same on every page."""
    spare = _SPARE_COLOURS[zlib.crc32(name.encode()) % len(_SPARE_COLOURS)]
    return CONTROL_GREY if name in CONTROLS else _COLOURS.get(name, spare)


def marked_title(method: str) -> str:
    return f"{method_title(method)} (control)" if method in CONTROLS else method_title(method)
