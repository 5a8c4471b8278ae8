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
    function: str  # "module.name" in this folder
    title: str
    family: str
    costly: bool = False  # needs many model passes for one map
    version: int = 1  # raise it whenever the map or a default changes: it is part of every stored key
    unsteady: bool = False  # rounding moves its maps, so `verify` compares its means and not its rows
    fp32_in_version: bool = False  # it ignores bf16, and says so to keep clear of rows cached in bf16

    @property
    def defaults(self) -> Mapping[str, Any]:
        return read_defaults("explainers", self.function)


_ENTRIES = (
    MethodEntry("gradients.saliency", "Saliency", "gradient"),
    MethodEntry("gradients.input_x_gradient", "Input × Gradient", "gradient"),
    MethodEntry("paths.integrated_gradients", "Integrated Gradients", "gradient", costly=True),
    MethodEntry("gradients.smoothgrad", "SmoothGrad", "gradient", costly=True),
    MethodEntry("gradients.vargrad", "VarGrad", "gradient", costly=True),
    MethodEntry("paths.gradient_shap", "GradientSHAP", "gradient", costly=True),
    MethodEntry("cams.grad_cam", "Grad-CAM", "CAM"),
    MethodEntry("cams.grad_cam_pp", "Grad-CAM++", "CAM", fp32_in_version=True),
    MethodEntry("perturbation.occlusion", "Occlusion", "perturbation", costly=True),
    MethodEntry("perturbation.rise", "RISE", "perturbation", costly=True),
    MethodEntry("perturbation.lime", "LIME", "perturbation", costly=True),
    MethodEntry("attention.rollout", "Rollout", "attention"),
    MethodEntry("relevance.attn_lrp", "AttnLRP", "attention"),
    MethodEntry("attention.bicam", "BiCAM", "attention"),
    MethodEntry("attention.ag_cam", "AG-CAM", "attention"),
    # Its rules divide by sums near zero, which amplifies rounding.
    MethodEntry("chefer.chefer_lrp", "Chefer's LRP", "attention", unsteady=True),
    MethodEntry("shapley.vit_shapley", "ViT-Shapley", "perturbation"),
    MethodEntry("controls.random", "Random", "control"),
    MethodEntry("controls.centre", "Centre", "control"),
    MethodEntry("controls.edges", "Edges", "control"),
    MethodEntry("controls.input", "Input", "control"),
)
METHODS = {entry.function.partition(".")[2]: entry for entry in _ENTRIES}
CONTROLS = [name for name, entry in METHODS.items() if entry.family == "control"]
