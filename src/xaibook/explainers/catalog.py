"""The methods by name. No torch here, so that reports and the command line can read it at once."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from types import MappingProxyType
from typing import Any


@cache
def read_defaults(package: str, path: str) -> Mapping[str, Any]:
    """Read the default settings of "module.function" from its source, since importing it would load torch."""
    module, name = path.split(".")
    tree = ast.parse((files("xaibook") / package / f"{module}.py").read_bytes())
    arguments = next(
        node.args for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == name
    )
    pairs = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return MappingProxyType({setting.arg: ast.literal_eval(default) for setting, default in pairs if default})


@dataclass(frozen=True)
class MethodEntry:
    function: str  # "module.function" in this folder
    title: str
    family: str
    costly: bool = False  # needs many model passes for one map
    version: int = 1  # raise it whenever the map or a default changes: it is part of every stored key
    unsteady: bool = False  # rounding moves its maps, so `verify` compares its means and not its rows

    @property
    def defaults(self) -> Mapping[str, Any]:
        return read_defaults("explainers", self.function)


METHODS = {
    "saliency": MethodEntry("gradients.saliency", "Saliency", "gradient"),
    "input_x_gradient": MethodEntry("gradients.input_x_gradient", "Input × Gradient", "gradient"),
    "integrated_gradients": MethodEntry(
        "paths.integrated_gradients", "Integrated Gradients", "gradient", costly=True
    ),
    "smoothgrad": MethodEntry("gradients.smoothgrad", "SmoothGrad", "gradient", costly=True),
    "vargrad": MethodEntry("gradients.vargrad", "VarGrad", "gradient", costly=True),
    "gradient_shap": MethodEntry("paths.gradient_shap", "GradientSHAP", "gradient", costly=True),
    "grad_cam": MethodEntry("cams.grad_cam", "Grad-CAM", "CAM"),
    "grad_cam_pp": MethodEntry("cams.grad_cam_pp", "Grad-CAM++", "CAM"),
    "occlusion": MethodEntry("perturbation.occlusion", "Occlusion", "perturbation", costly=True),
    "rise": MethodEntry("perturbation.rise", "RISE", "perturbation", costly=True),
    "lime": MethodEntry("perturbation.lime", "LIME", "perturbation", costly=True),
    "rollout": MethodEntry("attention.rollout", "Rollout", "attention"),
    "attn_lrp": MethodEntry("relevance.attn_lrp", "AttnLRP", "attention"),
    "bicam": MethodEntry("attention.bicam", "BiCAM", "attention"),
    "ag_cam": MethodEntry("attention.ag_cam", "AG-CAM", "attention"),
    # Its rules divide by sums near zero, which amplifies rounding.
    "chefer_lrp": MethodEntry("chefer.chefer_lrp", "Chefer's LRP", "attention", unsteady=True),
    "vit_shapley": MethodEntry("shapley.vit_shapley", "ViT-Shapley", "perturbation"),
    "random": MethodEntry("controls.random", "Random", "control"),
    "centre": MethodEntry("controls.centre", "Centre", "control"),
    "edges": MethodEntry("controls.edges", "Edges", "control"),
    "input": MethodEntry("controls.input", "Input", "control"),
}
CONTROLS = [name for name, entry in METHODS.items() if entry.family == "control"]
