"""What readers see in place of identifiers, and each method's colour."""

import re
from importlib.metadata import distribution
from pathlib import Path

from xaibook.explainers.catalog import CONTROLS, METHODS

_BACKBONES = {
    "resnet18": "ResNet-18",
    "resnet18.a1_in1k": "ResNet-18",
    "resnet50": "ResNet-50",
    "resnet50.a1_in1k": "ResNet-50",
    "vit_base_patch16_224": "ViT-B/16",
    "vit_base_patch16_224.orig_in21k_ft_in1k": "ViT-B/16",
    "google/vit-base-patch16-224": "ViT-B/16",
    "vit_large_patch16_224": "ViT-L/16",
    "vit_tiny_patch16_224": "ViT-Ti/16",
    "small_vit": "small ViT",
    "facebook/dinov2-small": "DINOv2-S",
    "bcos_resnet18": "B-cos ResNet-18",
    "bcos_resnet34": "B-cos ResNet-34",
    "bcos_resnet50": "B-cos ResNet-50",
    "bcos_densenet121": "B-cos DenseNet-121",
    "bcos_vitc_s": "B-cos ViT-C-S",
    "deit_tiny_patch16_224.fb_in1k": "DeiT-Ti",
    "deit_base_patch16_224": "DeiT-B",
    "swin_base_patch4_window7_224": "Swin-B",
    "pvt_v2_b2": "PVTv2-B2",
    "maxvit_small_tf_224": "MaxViT-S",
    "mobilevitv2_100": "MobileViTv2",
    "efficientvit_b1": "EfficientViT-B1",
    "efficientvit_b2": "EfficientViT-B2",
}
_DATASETS = {
    "imagenet": "ImageNet",
    "imagenet_s": "ImageNet-S",
    "duts": "DUTS",
    "imagenette": "Imagenette",
    "coco": "COCO",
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
    """A trained classifier's title."""
    return re.sub(r" \(seed \d+\)$", "", name)


def backbone_title(name: str) -> str:
    """A model's printed name. A model that the book does not know keeps its own."""
    return _BACKBONES.get(name, name)


def class_name(index: int) -> str:
    """The name of an ImageNet-1k class."""
    # timm's own lists, read as files: importing timm would import torch.
    folder = Path(str(distribution("timm").locate_file("timm/data/_info")))
    wnids, lemmas = (
        (folder / f"{name}.txt").read_text("utf-8").splitlines()
        for name in ("imagenet_synsets", "imagenet_synset_to_lemma")
    )
    return dict(line.split("\t") for line in lemmas)[wnids[index]].split(",")[0]


def dataset_title(name: str) -> str:
    """A data set's printed name. A reader's own folder keeps its own."""
    return _DATASETS.get(name, name)


def method_title(name: str) -> str:
    """A method's printed name. A reader's own method keeps its own."""
    return METHODS[name].title if name in METHODS else name


def method_colour(name: str) -> str:
    return CONTROL_GREY if name in CONTROLS else _COLOURS.get(name, "#222222")


def marked_title(method: str) -> str:
    return method_title(method) + " (control)" * (method in CONTROLS)
