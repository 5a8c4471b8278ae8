"""`audit_report`: choose, score, and write the table and the page."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from xaibook.datasets.catalog import load_dataset
from xaibook.datasets.images import box_mask, common_side
from xaibook.datasets.sample import Dataset, Sample
from xaibook.errors import InputError, describe
from xaibook.experiments.plan import Methods, Metrics, Plan, Targets, make_plan
from xaibook.files import check_writable, replacing
from xaibook.models.anatomy import Layout
from xaibook.models.devices import choose_batch_size
from xaibook.models.loading import ModelLike
from xaibook.models.model import Model, frozen_eval
from xaibook.own import audit_page, network
from xaibook.own.choices import choose_methods, choose_metrics
from xaibook.own.findings import Findings
from xaibook.own.scoring import Scorer, read_sample
from xaibook.report.comparisons import rate
from xaibook.report.display import Shown, render
from xaibook.report.names import class_name
from xaibook.settings import checked

File = str | os.PathLike[str]
FILES = ("scores.csv", "report.html")
# Where a cell may start: a spreadsheet set to another separator also splits at a semicolon or a tab.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])|^(?=[\t\r])")  # noqa: RUF001


@dataclass(frozen=True)
class AuditReport:
    """The result of `audit_report`. A notebook shows it as its finding.

    Attributes:
        table: The long table, with a row for each image, method and metric.
        finding: The finding, as plain text.
        notes: What was assumed about the model and the files.
        sections: The parts of the page by title, which a notebook can show one by one.
    """

    table: pd.DataFrame = field(repr=False)
    finding: str
    notes: list[str] = field(repr=False)
    sections: dict[str, Shown] = field(repr=False)

    def _repr_html_(self) -> str:
        return next(iter(self.sections.values()))._repr_html_()


def audit_report(
    model: ModelLike,
    data: File | Sequence[Sample],
    out: File | None = None,
    *,
    methods: Methods | None = None,
    metrics: Metrics | None = None,
    weights: File | None = None,
    masks: File | None = None,
    boxes: File | None = None,
    labels: File | None = None,
    targets: Targets | None = None,
    n: int | None = None,
    size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    layer: str | None = None,
    layout: Layout | None = None,
    seed: int = 0,
    device: str = "auto",
    batch_size: int | None = None,
    progress: bool = True,
) -> AuditReport:
    """Return an `AuditReport` of which methods beat the controls on your model and images.

    Args:
        model: What `load_model` takes, or "module:function", as `xaibook audit` does.
        data: A folder of images, or a sequence of `Sample`.
        out: A folder for scores.csv and report.html. With None, nothing is written.
        methods, metrics: As `audit` takes them. None, or the name "default", stands for those that suit the
            model. For a metric of your own, higher must be better.
        weights: A safetensors file or state dict for the model.
        masks, boxes: With a folder: a COCO JSON, a folder of PNG masks or VOC XML, or a CSV of boxes.
        labels: Likewise, a CSV with the columns file and label.
        targets: "predicted" or "label"; by default, the label if `labels` is given.
        n: Use a fair sample of n images.
        size: The side of the model's input, which is otherwise guessed.
        mean, std: What the model's input is normalised by: one value each, or one for each channel.
        layer, layout: The name of the layer that a CAM reads, and its layout, "NCHW" or "NHWC".
        seed: It fixes every random draw.
        device: "auto", "cpu", "cuda" or "mps". A module stays where it is.
        batch_size: The most inputs in one pass. By default it suits the device.
        progress: Whether to print the notes, the expected time and a progress bar.
    """
    batch_size = choose_batch_size(device, batch_size)
    checked("size", size, int | None)
    checked("layout", layout, Layout | None)
    files = [Path(out).expanduser() / name for name in FILES] if out is not None else []
    for path in files:
        check_writable(path)
    annotations = {"masks": masks, "boxes": boxes, "labels": labels}
    folder = _folder(data, any(option is not None for option in [size, *annotations.values()]))
    loaded = network.load(model, weights, mean, std, device)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        if folder:
            stored = common_side(folder)
            ready = network.ready(loaded, network.likely_shapes(loaded, size, stored))
            channels, side, _ = ready.shape
            dataset = load_dataset(folder, size=side, channels=channels, classes=ready.classes, **annotations)
            dataset = replace(dataset, options={"size": side})  # paths would only clutter every row
            annotated = bool(masks or boxes)
            if stored and not size and 2 * stored <= side:
                ready.notes.append(
                    f"The images are enlarged from {stored} to {side} pixels. If the model was trained on "
                    f"them as they are, pass --size {stored}."
                )
        else:
            dataset = make_plan(loaded, "random", "ebpg", data).load_data()
            ready = network.ready(loaded, [tuple(_first(dataset).image.shape)])
            annotated = any(sample.mask is not None or sample.boxes is not None for sample in dataset[:20])
        cam = {key: value for key, value in {"layer": layer, "layout": layout}.items() if value}
        targets = targets or ("label" if labels else "predicted")
        if folder and targets != "predicted" and not dataset.labels:
            raise InputError(" ".join([*dataset.notes[-1:], "No image has a label. Give --labels."]))

        with frozen_eval(ready.model):
            methods, method_notes = choose_methods(methods, ready.model, _first(dataset).image, cam)
            metrics = choose_metrics(metrics, ready.model, min(ready.shape[1:]), annotated=annotated)
            plan = make_plan(ready.model, methods, metrics, dataset, n, targets=targets, seed=seed)
            plan = _named(plan, model)
            notes = [*ready.notes, *method_notes, *dataset.notes]
            if progress:
                print(*notes, "Timing the first images.", sep="\n", flush=True)
            scorer = Scorer(plan, ready.model, batch_size)
            table = scorer.score_all(progress=progress)
            findings = _judged(table, scorer.copies)
            examples = [_example(scorer, ready.classes, *example) for example in findings.examples()]
    warned = [" ".join(str(w.message).split()) for w in caught if issubclass(w.category, UserWarning)]
    afterwards = [*dict.fromkeys(warned), *_remarks(scorer, ready.classes)]
    if progress and afterwards:
        print(*afterwards, sep="\n")

    facts = _facts(plan, ready, scorer.worker.hardware)
    skipped = scorer.unreadable | dict(dataset.skipped)
    sections = audit_page.sections(findings, examples, facts, notes + afterwards, skipped)
    if files:
        about = {"model": scorer.name, "data": dataset.name, "version": version("xaibook")}
        page = render("audit_page.html", sections=sections, **about)
        # Existing files are overwritten only after both new ones are written.
        with replacing(files[0]) as scores_draft, replacing(files[1]) as page_draft:
            write_csv(table, scores_draft)
            page_draft.write_text(page, "utf-8", errors="backslashreplace")
    return AuditReport(table, "\n".join(findings.summary()), notes + afterwards, sections)


def _folder(data: File | Sequence[Sample], has_folder_options: bool) -> Path | None:
    if not isinstance(data, str | os.PathLike):
        if has_folder_options:
            raise InputError("size, masks, boxes and labels are for a folder. A Sample carries its own.")
        return None
    if not (folder := Path(data).expanduser()).is_dir():
        raise InputError(f"There is no folder at {folder}. Name the folder that holds the images.")
    return folder


def _first(dataset: Dataset) -> Sample:
    """Read the first image that can be read."""
    for name in dataset.ids:
        try:
            return read_sample(dataset, name)
        except Exception as error:
            reason = describe(error)
    raise InputError(f"No image in {dataset.name} can be read. The last says: {reason}")


def _named(plan: Plan, given: ModelLike) -> Plan:
    """Return `plan` with the model under the name that the user knows it by."""
    name, count = Counter(method.name for method in plan.methods).most_common(1)[0]
    if count > 1:
        raise InputError(f"{name} is listed at two settings. A report ranks one: compare them with `audit`.")
    if plan.named or not isinstance(given, str):
        return plan
    (model,) = plan.models.values()
    return replace(plan, models={Path(given).name: model})


def _judged(table: pd.DataFrame, copies: list[str]) -> Findings:
    if not (table["status"] == "ok").any():
        reasons = table.loc[table["metric"] != "", "detail"]
        reason = (table["detail"] if reasons.empty else reasons).mode().iloc[0]
        raise InputError(f"Nothing could be scored, so nothing was written. Most rows say: {reason}")
    return Findings(table[~table["sample"].isin(copies)] if copies else table)


def _example(scorer: Scorer, classes: int, rank: str, name: str, target: int) -> audit_page.Example:
    sample = read_sample(scorer.dataset, name)
    # Only a published model's thousand classes are known to be ImageNet's.
    is_imagenet = classes == 1000 and network.is_published(scorer.model)
    title = class_name(target) if is_imagenet else scorer.dataset.class_titles.get(target)
    heading = f"{rank}: {name}, explained as class {target}{f' ({title})' if title else ''}"
    outline = sample.mask
    if outline is None and sample.boxes is not None:
        outline = box_mask(sample.boxes, *sample.image.shape[1:])
    return heading, sample.image.cpu(), outline, scorer.maps(sample, target)


def _remarks(scorer: Scorer, classes: int) -> Iterator[str]:
    if scorer.unreadable:
        name, reason = next(iter(scorer.unreadable.items()))
        yield f"Files that could not be read: {len(scorer.unreadable):,}. The first is for {name}: {reason}"
    if scorer.copies:
        yield (
            f"Exact copies of another image: {len(scorer.copies):,}, such as {scorer.copies[0]}. They are in "
            "the table, and count once in the report."
        )
    if scorer.hits:
        accuracy = rate(scorer.hits)
        remark = f"The model's accuracy on the {accuracy.n:,} labelled images is {accuracy.brief()}."
        if accuracy.low <= 1 / classes:
            remark += " That may be chance: check the size, the normalisation and the classes' order."
        yield remark


def _facts(plan: Plan, ready: network.Ready, machine: str) -> dict[str, str]:
    channels, height, width = ready.shape
    colours = f"{channels} channels" if channels > 1 else "1 channel"
    return {
        "Model": f"{next(iter(plan.models))}, with {ready.classes:,} classes",
        "Input": f"{width} x {height} pixels in {colours}, {_scaling(ready.model)}",
        "Class explained": "the model's prediction" if plan.targets == "predicted" else "the label",
        "Seed": str(plan.seed),
        "Machine": machine,
    }


def _scaling(model: Model) -> str:
    if not model.mean.any() and (model.std == 1).all():
        return "as values from 0 to 1"
    mean, std = (", ".join(f"{x:.3g}" for x in stat.flatten().tolist()) for stat in (model.mean, model.std))
    return f"normalised by a mean of {mean} and a std of {std}"


def as_literal(cell: str) -> str:
    """Put an apostrophe wherever a spreadsheet would start a formula."""
    return _FORMULA.sub(r"\1'", cell)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    names = table.select_dtypes(exclude="number").columns
    text = {name: table[name].astype("category").map(as_literal) for name in names}  # each value once
    # Excel reads UTF-8 only after a byte-order mark, which trips other programs, so plain ASCII gets none.
    is_ascii = all(cell.isascii() for column in text.values() for cell in column.unique())
    encoding = "utf-8" if is_ascii else "utf-8-sig"
    with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        table.assign(**text).to_csv(file, index=False, lineterminator="\r\n")
