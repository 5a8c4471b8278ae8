"""The methods by name. No torch here, so that reports and the command line can read it at once."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MethodEntry:
    function: str
    title: str
    family: str
    costly: bool = False  # needs many model passes for one map
    version: int = 1  # raise it whenever the map or a default changes: it is part of every stored key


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
    "chefer_lrp": MethodEntry("chefer.chefer_lrp", "Chefer's LRP", "attention"),
    "vit_shapley": MethodEntry("shapley.vit_shapley", "ViT-Shapley", "perturbation"),
    "random": MethodEntry("controls.random", "Random", "control"),
    "centre": MethodEntry("controls.centre", "Centre", "control"),
    "edges": MethodEntry("controls.edges", "Edges", "control"),
    "input": MethodEntry("controls.input", "Input", "control"),
}
CONTROLS = [name for name, entry in METHODS.items() if entry.family == "control"]
