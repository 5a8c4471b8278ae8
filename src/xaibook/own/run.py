"""`audit_report`: choose, score, decide, and write the table, the page and the finding."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from xaibook.datasets.images import box_mask
from xaibook.datasets.sample import Sample
from xaibook.errors import InputError
from xaibook.experiments.plan import Methods, Metrics, Plan, Targets, make_plan
from xaibook.experiments.preparing import Prepared, first_sample, prepare
from xaibook.models.anatomy import Layout
from xaibook.models.devices import choose_batch_size
from xaibook.models.loading import ModelLike
from xaibook.models.model import Model, OutputKind, frozen_eval
from xaibook.own import audit_page
from xaibook.own.choices import choose_methods, choose_metrics
from xaibook.own.findings import LEAST_EFFECT, Findings
from xaibook.own.outputs import FINDING, PAGE, SCORES, check_replaceable, write_report
from xaibook.own.scoring import Scorer, read_sample
from xaibook.report.display import Shown, render
from xaibook.report.names import class_name
from xaibook.settings import checked

File = str | os.PathLike[str]
IMAGE_OPTIONS = ("channels", "white")  # the folder's options that change its pixels


@dataclass(frozen=True)
class AuditReport:
    """The result of `audit_report`. A notebook shows it as its finding.

    Attributes:
        table: The long table, with a row for each image, method and metric.
        finding: The finding, as plain text.
        notes: What was assumed about the model and the files.
        sections: The parts of the page by title, which a notebook can show one by one.
        decision: What finding.json holds, such as the `recommended` method or None, and all the `qualified`.
    """

    table: pd.DataFrame = field(repr=False)
    finding: str
    notes: list[str] = field(repr=False)
    sections: dict[str, Shown] = field(repr=False)
    decision: dict[str, Any] = field(default_factory=dict, repr=False)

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
    size: int | Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    outputs: OutputKind | None = None,
    layer: str | None = None,
    layout: Layout | None = None,
    least_effect: float = LEAST_EFFECT,
    seed: int = 0,
    device: str = "auto",
    batch_size: int | None = None,
    progress: bool = True,
    **options: Any,
) -> AuditReport:
    """Return an `AuditReport` that says which method, if any, to deploy for your model and images.

    Args:
        model: What `load_model` takes.
        data: A folder of images, or a sequence of `Sample`.
        out: A folder for report.html, scores.csv and finding.json. With None, nothing is written.
        methods, metrics: As `audit` takes them. None, or the name "default", stands for those that suit the
            model. For a metric of your own, higher must be better.
        weights: A safetensors file or state dict for the model.
        masks, boxes: With a folder: a file or a folder, in a form that the manual lists.
        labels: Likewise, a CSV with the columns file and label.
        targets: "predicted" or "label"; by default, the label if `labels` is given.
        n: Use a fair sample of n images.
        size: The side of the model's input, or its (height, width), which is otherwise guessed.
        mean, std: What the model's input is normalised by: one value each, or one for each channel.
        outputs: What the model returns, as in `load_model`.
        layer, layout: The name of the layer that a CAM reads, and its layout, "NCHW" or "NHWC".
        least_effect: The lead over the controls that a win must exceed, in each metric's units.
        seed: It fixes every random draw.
        device: "auto", "cpu", "cuda" or "mps". A module stays where it is.
        batch_size: The most inputs in one pass. By default it suits the device.
        progress: Whether to print the notes, the expected time and a progress bar.
        options: Those that settle how a folder is read, such as `box_format` and `class_names`.
    """
    batch_size = choose_batch_size(device, batch_size)
    least_effect = checked("least_effect", least_effect, float)
    checked("layout", layout, Layout | None)
    out = None if out is None else Path(out).expanduser()
    if out:
        check_replaceable(out / FINDING, [SCORES, PAGE])
    folder = isinstance(data, str | os.PathLike)
    loading: dict[str, Any] = {"mean": mean, "std": std, "size": size, "outputs": outputs}
    annotations: dict[str, Any] = {"masks": masks, "boxes": boxes, "labels": labels}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        ready = prepare(model, data, weights=weights, device=device, **loading, **annotations, **options)
        dataset = ready.dataset
        if folder:
            height, width = ready.shape[1:]  # paths among the options would only clutter every row
            dataset = replace(dataset, options={"size": height if height == width else [height, width]})
            annotated = bool(masks or boxes)
        else:
            annotated = any(sample.mask is not None or sample.boxes is not None for sample in dataset[:20])
        cam = {key: value for key, value in {"layer": layer, "layout": layout}.items() if value}
        targets = targets or ("label" if labels else "predicted")
        if folder and targets != "predicted" and not dataset.labels:
            raise InputError(" ".join([*dataset.notes[-1:], "No image has a label. Give --labels."]))

        with frozen_eval(ready.model):
            methods, method_notes = choose_methods(methods, ready.model, first_sample(dataset).image, cam)
            metrics = choose_metrics(metrics, ready.model, min(ready.shape[1:]), annotated=annotated)
            plan = make_plan(ready.model, methods, metrics, dataset, n, targets=targets, seed=seed)
            plan = _named(plan, model)
            notes = [*ready.notes, *method_notes]
            if progress:
                print(*notes, "Timing the first images.", sep="\n", flush=True)
            scorer = Scorer(plan, ready.model, batch_size)
            table = scorer.score_all(progress=progress)
            findings = _judged(table, scorer, least_effect)
            examples = [_example(scorer, findings, *example) for example in findings.examples()]
    warned = [" ".join(str(w.message).split()) for w in caught if issubclass(w.category, UserWarning)]
    afterwards = [*dict.fromkeys(warned), *_remarks(scorer)]
    if progress and afterwards:
        print(*afterwards, sep="\n")

    facts = _facts(plan, ready, scorer.worker.hardware)
    skipped = scorer.unreadable | dict(dataset.skipped)
    sections = audit_page.sections(findings, examples, facts, notes + afterwards, skipped)
    decision = findings.decision() | {
        "model": {"name": scorer.name, "fingerprint": ready.model.fingerprint()},
        "loading": _loading(ready, outputs, options),
        "data": dataset.name,
        "targets": targets,
        "seed": plan.seed,
        "notes": notes + afterwards,
    }
    if out:
        about = {"model": scorer.name, "data": dataset.name, "version": version("xaibook")}
        write_report(out, table, render("audit_page.html", sections=sections, **about), decision)
    return AuditReport(table, "\n".join(findings.summary()), notes + afterwards, sections, decision)


def _loading(ready: Prepared, outputs: OutputKind | None, options: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `prepare` that feed this model other images just as it was fed these."""
    statistics = {name: getattr(ready.model, name).flatten().tolist() for name in ("mean", "std")}
    of_images = {name: options[name] for name in IMAGE_OPTIONS if options.get(name) is not None}
    return {"size": list(ready.shape[1:]), **statistics, "outputs": outputs, **of_images}


def _named(plan: Plan, given: ModelLike) -> Plan:
    """Return `plan` with the model under the name that the user knows it by."""
    name, count = Counter(method.name for method in plan.methods).most_common(1)[0]
    if count > 1:
        raise InputError(f"{name} is listed at two settings. A report ranks one: compare them with `audit`.")
    if plan.named or not isinstance(given, str):
        return plan
    (model,) = plan.models.values()
    return replace(plan, models={Path(given).name: model})


def _judged(table: pd.DataFrame, scorer: Scorer, least_effect: float) -> Findings:
    if not (table["status"] == "ok").any():
        reasons = table.loc[table["metric"] != "", "detail"]
        reason = (table["detail"] if reasons.empty else reasons).mode().iloc[0]
        raise InputError(f"Nothing could be scored, so nothing was written. Most rows say: {reason}")
    names = scorer.model.class_names
    titles = dict(enumerate(names)) if isinstance(names, tuple) else scorer.dataset.class_titles
    return Findings(
        table,
        least_effect=least_effect,
        checks=scorer.checks,
        skipped=scorer.dataset.skipped,
        copies=scorer.copies,
        class_title=class_name if names == "imagenet" else titles.get,
    )


def _example(scorer: Scorer, findings: Findings, rank: str, name: str, target: int) -> audit_page.Example:
    sample = read_sample(scorer.dataset, name)
    heading = f"{rank}: {name}, explained as {findings.class_name(target)}"
    outline = sample.mask
    if outline is None and sample.boxes is not None:
        outline = box_mask(sample.boxes, *sample.image.shape[1:])
    return heading, sample.image.cpu(), outline, scorer.maps(sample, target)


def _remarks(scorer: Scorer) -> Iterator[str]:
    if scorer.unreadable:
        name, reason = next(iter(scorer.unreadable.items()))
        yield f"Files that could not be read: {len(scorer.unreadable):,}. The first is for {name}: {reason}"
    if scorer.copies:
        yield (
            f"Exact copies of another image: {len(scorer.copies):,}, such as {scorer.copies[0]}. They are in "
            "the table, and count once in the report."
        )
    if (accuracy := scorer.checks.accuracy()).n:
        remark = f"The model's accuracy on the {accuracy.n:,} labelled images is {accuracy.brief()}."
        if accuracy.low <= scorer.checks.chance():
            remark += " That may be chance: check the size, the normalisation and the classes' order."
        yield remark


def _facts(plan: Plan, ready: Prepared, machine: str) -> dict[str, str]:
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
