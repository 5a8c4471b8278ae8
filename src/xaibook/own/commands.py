"""The commands `audit`, `explain` and `compare`. They import torch late, so `--help` answers at once."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from xaibook.errors import InputError, unknown
from xaibook.explainers.catalog import CONTROLS, METHODS

NOT_QUALIFIED = 3  # the exit status of --require; 1 is an error, and 2 a misspelt option
ANY = "any"

Device = Annotated[str, Option(help="auto, cpu, cuda or mps.")]
ModelName = Annotated[str, Argument(help="A name or folder of timm or Hugging Face, or module:function.")]
Folder = Annotated[Path, Argument(help="The images, flat or one folder a class.")]
Weights = Annotated[Path | None, Option(help="Safetensors, a state dict or a Lightning checkpoint.")]
InputSize = Annotated[str | None, Option(help="The model's input: a side, or HEIGHTxWIDTH.")]
Mean = Annotated[str | None, Option(help="Its normalisation, as 0.5 or 0.5,0.4,0.4.")]
Std = Annotated[str | None, Option(help="Likewise.")]
ModelOutputs = Annotated[
    Literal["logits", "multilabel", "probabilities"] | None,
    Option(help="What the model returns, if that cannot be seen. multilabel: logits, each with a sigmoid."),
]
White = Annotated[float | None, Option(help="The stored value that the model sees as 1, such as 4095.")]
Layer = Annotated[str | None, Option(help="The layer that a CAM reads.")]
LayerLayout = Annotated[Literal["NCHW", "NHWC"] | None, Option(help="That layer's layout.")]
BatchSize = Annotated[int | None, Option(min=1, help="By default it suits the device.")]


def audit(
    model: ModelName,
    folder: Folder,
    out: Annotated[Path, Option(help="The folder for report.html, scores.csv and finding.json.")],
    weights: Weights = None,
    masks: Annotated[Path | None, Option(help="A folder of mask images, or COCO, LabelMe or CVAT.")] = None,
    boxes: Annotated[Path | None, Option(help="A CSV, or COCO, VOC, YOLO, LabelMe or CVAT.")] = None,
    labels: Annotated[Path | None, Option(help="A CSV with the columns file and label.")] = None,
    method: Annotated[list[str] | None, Option(help="From `xaibook list`, or default. Repeatable.")] = None,
    metric: Annotated[list[str] | None, Option(help="Likewise.")] = None,
    target: Annotated[
        Literal["predicted", "label"] | None,
        Option(help="The class to explain. By default the prediction, or with --labels the label."),
    ] = None,
    images: Annotated[int | None, Option(min=1, help="Use a fair sample of this many.")] = None,
    least_effect: Annotated[float, Option(help="The lead over the controls that a win must exceed.")] = 0.01,
    require: Annotated[
        str | None, Option(metavar="METHOD", help="Exit with status 3 unless this method, or any, qualifies.")
    ] = None,
    size: InputSize = None,
    mean: Mean = None,
    std: Std = None,
    outputs: ModelOutputs = None,
    layer: Layer = None,
    layout: LayerLayout = None,
    class_names: Annotated[
        str | None, Option(help="The model's classes in order: a file, a,b,c, or imagenet.")
    ] = None,
    white: White = None,
    mask_background: Annotated[str | None, Option(help="A mask's background: a value or a colour.")] = None,
    mask_void: Annotated[str | None, Option(help="The value that counts neither way, or none.")] = None,
    box_format: Annotated[
        Literal["xyxy", "yxyx", "xywh", "cxcywh"] | None, Option(help="What a box's four numbers are.")
    ] = None,
    box_units: Annotated[
        Literal["pixels", "shares", "percent", "stretched"] | None, Option(help="What they are measured in.")
    ] = None,
    seed: Annotated[int, Option(help="It fixes every random draw.")] = 0,
    device: Device = "auto",
    batch_size: BatchSize = None,
) -> None:
    """Decide which explanation method, if any, to deploy for your model and your images."""
    loading = _loading(weights, size, mean, std, outputs, white, device)
    if require not in (None, ANY) and (require not in METHODS or require in CONTROLS):
        raise unknown("method to --require", str(require), [ANY, *METHODS.keys() - set(CONTROLS)])
    is_list = class_names is not None and "," in class_names and not Path(class_names).expanduser().exists()
    from xaibook.own.choices import including
    from xaibook.own.run import audit_report

    report = audit_report(
        model,
        folder,
        out,
        methods=including(require, method) if require in METHODS else method or None,
        metrics=metric or None,
        masks=masks,
        boxes=boxes,
        labels=labels,
        targets=target,
        n=images,
        least_effect=least_effect,
        layer=layer,
        layout=layout,
        class_names=[name.strip() for name in str(class_names).split(",")] if is_list else class_names,
        mask_background=mask_background,
        mask_void=mask_void,
        box_format=box_format,
        box_units=box_units,
        seed=seed,
        batch_size=batch_size,
        **loading,
    )
    print(f"\n{report.finding}\n")
    print(f"Report:  {out / 'report.html'}\nScores:  {out / 'scores.csv'}\nFinding: {out / 'finding.json'}")
    if require and not any(require in (ANY, name) for name in report.decision["qualified"]):
        methods = report.decision["methods"]
        reasons = methods[require]["reasons"] if require in methods else ["It does not apply to this model."]
        print(f"\n--require {require} is not met.", *([] if require == ANY else reasons))
        raise typer.Exit(NOT_QUALIFIED)


def explain(
    model: ModelName,
    folder: Folder,
    out: Annotated[Path, Option(help="The folder for each image's overlay and array.")],
    method: Annotated[str | None, Option(help="From `xaibook list`. By default, the audit's choice.")] = None,
    audited: Annotated[
        Path | None, Option(help="An audit's folder: use its very settings, loading and seed.")
    ] = None,
    target: Annotated[
        int | None, Option("--class", min=0, help="The class to explain. By default the prediction.")
    ] = None,
    weights: Weights = None,
    size: InputSize = None,
    mean: Mean = None,
    std: Std = None,
    outputs: ModelOutputs = None,
    white: White = None,
    layer: Layer = None,
    layout: LayerLayout = None,
    seed: Annotated[int | None, Option(help="It fixes every random draw. By default 0.")] = None,
    device: Device = "auto",
    batch_size: BatchSize = None,
) -> None:
    """Write one method's heatmap of each image, as an overlay and as an array."""
    loading = _loading(weights, size, mean, std, outputs, white, device)
    cam: dict[str, str] = {name: value for name, value in {"layer": layer, "layout": layout}.items() if value}
    from xaibook.own.explaining import INDEX, explain_folder

    run: dict[str, Any] = {
        "audited": audited,
        "target": target,
        "cam": cam,
        "seed": seed,
        "batch_size": batch_size,
    }
    records = explain_folder(model, folder, out, method, **run, **loading)
    unmapped = [record for record in records if record["status"] != "ok"]
    print(f"Wrote the maps of {len(records) - len(unmapped):,} of {len(records):,} images: see {out / INDEX}")
    if unmapped:
        problem = f"{len(unmapped):,} have no map. For {unmapped[0]['image']}: {unmapped[0]['detail']}"
        if len(unmapped) == len(records):
            raise InputError(f"All {problem}")
        print(problem)


def compare(
    method: Annotated[
        str, Argument(help="file.py:function, module:function, or a name from `xaibook list`.")
    ],
    out: Annotated[Path, Option(help="The folder for the page, the CSV files, the LaTeX and the figures.")],
    model: Annotated[list[str] | None, Option(help="An ImageNet checkpoint's name. Repeatable.")] = None,
    images: Annotated[int | None, Option(min=1, help="Use the first this many photos of DUTS.")] = None,
    name: Annotated[str | None, Option(help="What the tables call the method.")] = None,
    device: Device = "auto",
    batch_size: BatchSize = None,
) -> None:
    """Score a new method under the benchmark's protocol, and rank it among the recorded baselines."""
    if ":" not in method and method.endswith(".py"):
        raise InputError(f"Name the function in the file too, as in {method}:my_method.")
    if ":" not in method and method not in METHODS:
        raise unknown("method", method, METHODS)
    from xaibook.own.comparing import compare as run
    from xaibook.own.comparison import LATEX, PAGE
    from xaibook.user_code import import_method

    function = import_method(method) if ":" in method else method
    name = name or method.rpartition(":")[2]
    result = run(function, out, name=name, models=model, n=images, device=device, batch_size=batch_size)
    print(f"\n{result.ranking}\n\n{result.sanity}\n\nPage:  {out / PAGE}\nLaTeX: {out / LATEX}")


def _loading(
    weights: Path | None,
    size: str | None,
    mean: str | None,
    std: str | None,
    outputs: str | None,
    white: float | None,
    device: str,
) -> dict[str, Any]:
    """Parse the options that both commands feed the model by."""
    sides = re.fullmatch(r"(\d{1,4})(?:[x×](\d{1,4}))?", size or "", re.IGNORECASE)
    if size is not None and not (sides and all(8 <= int(side) <= 4096 for side in sides.groups("8"))):
        raise InputError(
            f"--size takes a side from 8 to 4096, or a height and a width as 32x128, not {size!r}."
        )
    parsed = {"mean": _numbers("--mean", mean), "std": _numbers("--std", std)}
    shape = [int(side) for side in sides.groups(sides[1])] if sides else None
    return {"weights": weights, "size": shape, **parsed, "outputs": outputs, "white": white, "device": device}


def _numbers(option: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.split(",")]
    except ValueError as error:
        raise InputError(f"{option} takes numbers separated by commas, not {text!r}.") from error
