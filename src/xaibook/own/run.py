"""`audit_report`: choose, score, and write the table and the page."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from xaibook import paths
from xaibook.datasets.catalog import load_dataset
from xaibook.datasets.folder import BadAnnotation
from xaibook.datasets.images import box_mask, common_side
from xaibook.datasets.sample import Dataset, Sample
from xaibook.errors import InputError, describe
from xaibook.experiments.plan import Plan, Targets, make_plan
from xaibook.files import check_writable, replacing
from xaibook.models.anatomy import Layout
from xaibook.models.devices import choose_batch_size
from xaibook.models.loading import ModelLike
from xaibook.models.model import Model, frozen_eval
from xaibook.own import audit_page, network
from xaibook.own.choices import choose_methods, choose_metrics
from xaibook.own.findings import Findings
from xaibook.own.scoring import Scored, Scorer
from xaibook.own.spreadsheet import write_csv
from xaibook.report.comparisons import rate
from xaibook.report.display import Shown
from xaibook.report.names import class_name
from xaibook.settings import checked

File = str | os.PathLike[str]
FILES = ("scores.csv", "report.html")


@dataclass(frozen=True)
class AuditReport:
    """What `audit_report` found. A notebook shows it as its finding.

    Attributes:
        table: The long table.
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
    methods: Any = None,
    metrics: Any = None,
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
    """`xaibook audit` from Python. The arguments that are not listed here are that command's options.

    Args:
        model: What `load_model` takes, or "module:function".
        data: A folder of images, or a sequence of `Sample`.
        out: A folder for scores.csv and report.html. With None, nothing is written.
        methods: As `audit` takes them. The name "default" stands for those that it would pick.
        metrics: Likewise. For a metric of your own, higher must be better.
        targets: "predicted" or "label"; by default, the label if `labels` is given.
        n: Use a fair sample of n images.
    """
    batch_size = choose_batch_size(device, batch_size)
    checked("size", size, int | None)
    checked("layout", layout, Layout | None)
    files = [Path(out).expanduser() / name for name in FILES] if out is not None else []
    for path in files:
        check_writable(path)
    annotations = {"masks": masks, "boxes": boxes, "labels": labels}
    folder = _folder(data, any(each is not None for each in [size, *annotations.values()]))
    loaded = network.load(model, weights, mean, std, device)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        if folder:
            stored = common_side(folder)
            ready = network.ready(loaded, network.likely_shapes(loaded, size, stored))
            channels, side, _ = ready.shape
            dataset = load_dataset(folder, size=side, channels=channels, classes=ready.classes, **annotations)
            dataset = replace(dataset, options={"size": side})  # paths would only clutter every row
            if stored and not size and 2 * stored <= side:
                ready.notes.append(
                    f"The images are enlarged from {stored} to {side} pixels. If the model was trained on "
                    f"them as they are, pass --size {stored}."
                )
        else:
            dataset = make_plan(loaded, "random", "ebpg", data).load_data()
            ready = network.ready(loaded, [tuple(_first(dataset).image.shape)])
        first, cam = _first(dataset), {key: x for key, x in {"layer": layer, "layout": layout}.items() if x}
        annotated = bool(masks or boxes) or (not folder and any(map(_has_region, dataset[:20])))
        targets = targets or ("label" if labels else "predicted")
        if folder and targets != "predicted" and not dataset.labels:
            raise InputError(
                " ".join([*dataset.notes[-1:], "No image has a label to explain. Give --labels."])
            )

        with frozen_eval(ready.model):
            chosen, about_methods = choose_methods(methods, ready.model, first.image, cam)
            judges = choose_metrics(metrics, ready.model, min(ready.shape[1:]), annotated=annotated)
            plan = _named(
                make_plan(ready.model, chosen, judges, dataset, n, targets=targets, seed=seed), model
            )
            notes = [*ready.notes, *about_methods, *dataset.notes]
            if progress:
                print(*notes, "Timing the first images.", sep="\n", flush=True)
            scorer = Scorer(plan, ready.model, batch_size, paths.cache_dir())
            scored = scorer.score_all(progress=progress)
            findings = _judged(table := scored.table(), scored)
            examples = [_example(scorer, ready.classes, *each) for each in findings.examples()]
    raised = [each for each in caught if issubclass(each.category, UserWarning)]
    afterwards = [
        *dict.fromkeys(" ".join(str(each.message).split()) for each in raised),
        *_remarks(scored, ready.classes),
    ]
    if progress and afterwards:
        print(*afterwards, sep="\n")

    facts = _facts(plan, ready, scorer.worker.hardware)
    skipped = scored.unreadable | dict(dataset.skipped)
    sections = audit_page.sections(findings, examples, facts, notes + afterwards, skipped)
    if files:
        page = audit_page.document(scorer.name, dataset.name, sections)
        # Neither takes its place until both are whole.
        with replacing(files[0]) as scores_draft, replacing(files[1]) as page_draft:
            write_csv(table, scores_draft)
            page_draft.write_text(page, "utf-8", errors="backslashreplace")
    return AuditReport(table, "\n".join(findings.summary()), notes + afterwards, sections)


def _folder(data: Any, has_folder_options: bool) -> Path | None:
    if not isinstance(data, str | os.PathLike):
        if has_folder_options:
            raise InputError("size, masks, boxes and labels are for a folder. A Sample carries its own.")
        return None
    if not (folder := Path(data).expanduser()).is_dir():
        raise InputError(f"There is no folder at {folder}. Name the folder that holds the images.")
    return folder


def _first(dataset: Dataset) -> Sample:
    """The first image that can be read."""
    for name in dataset.ids:
        try:
            return dataset.read(name)
        except BadAnnotation as error:
            return error.sample
        except Exception as error:
            reason = describe(error)
    raise InputError(f"No image in {dataset.name} can be read. The last says: {reason}")


def _has_region(sample: Sample) -> bool:
    return sample.mask is not None or sample.boxes is not None


def _named(plan: Plan, given: ModelLike) -> Plan:
    """`plan`, with the model under the name that the reader knows it by."""
    name, count = Counter(method.name for method in plan.methods).most_common(1)[0]
    if count > 1:
        raise InputError(f"{name} is listed at two settings. A report ranks one: compare them with `audit`.")
    (model,) = plan.models.values()
    return (
        replace(plan, models={Path(given).name: model}) if isinstance(given, str) and not plan.named else plan
    )


def _judged(table: pd.DataFrame, scored: Scored) -> Findings:
    if not (table["status"] == "ok").any():
        reasons = table.loc[table["metric"] != "", "detail"]
        reason = (table["detail"] if reasons.empty else reasons).mode().iloc[0]
        raise InputError(f"Nothing could be scored, so nothing was written. Most rows say: {reason}")
    return Findings(table[~table["sample"].isin(scored.copies)] if scored.copies else table)


def _example(
    scorer: Scorer, classes: int, kind: str, name: str, target: int, lead: float
) -> audit_page.Example:
    sample = scorer.read(name)
    title = scorer.dataset.class_titles.get(target)
    if title is None or classes == 1000:
        # Only a published model's thousand classes are known to be ImageNet's.
        published = classes == 1000 and "(" not in (scorer.model.name or "(")
        title = class_name(target) if published else title
    heading = f"{name}, explained as class {target}{f' ({title})' if title else ''}"
    return audit_page.Example(
        kind, heading, lead, sample.image.cpu(), _outline(sample), scorer.maps(sample, target)
    )


def _outline(sample: Sample) -> Any:
    if sample.mask is None and sample.boxes is not None:
        return box_mask(sample.boxes, *sample.image.shape[1:])
    return sample.mask


def _remarks(scored: Scored, classes: int) -> list[str]:
    remarks = []
    if scored.unreadable:
        name, reason = next(iter(scored.unreadable.items()))
        remarks.append(
            f"Files that could not be read: {len(scored.unreadable):,}. The first is for {name}: {reason}"
        )
    if scored.copies:
        remarks.append(
            f"Exact copies of another image: {len(scored.copies):,}, such as {scored.copies[0]}. They are in "
            "the table, and count once in the report."
        )
    if scored.hits:
        found = rate(scored.hits)
        doubt = " That may be chance: check the size, the normalisation and the classes' order."
        remarks.append(
            f"The model's accuracy on the {found.n:,} labelled images is {found.brief()}."
            + doubt * (found.low <= 1 / classes)
        )
    return remarks


def _facts(plan: Plan, ready: network.Ready, machine: str) -> dict[str, str]:
    channels, height, width = ready.shape
    colours = f"{channels} channel{'s' * (channels > 1)}"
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
    mean, std = (", ".join(f"{x:.3g}" for x in each.flatten().tolist()) for each in (model.mean, model.std))
    return f"normalised by a mean of {mean} and a std of {std}"
