"""`xaibook explain`: one method's map of each image in a folder, as an overlay and as an array."""

import io
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from xaibook.datasets.sample import Sample
from xaibook.errors import InputError, NotApplicable, describe, unknown
from xaibook.experiments.plan import make_plan
from xaibook.experiments.preparing import prepare
from xaibook.experiments.worker import Worker
from xaibook.explainers.catalog import METHODS
from xaibook.files import replacing
from xaibook.metrics.metric import Score
from xaibook.models.devices import choose_batch_size
from xaibook.models.model import frozen_eval
from xaibook.own.outputs import FINDING, check_replaceable, checksum, read_index, write_index
from xaibook.report.gallery import overlay
from xaibook.seeding import fingerprint

INDEX = "maps.json"
SUFFIXES = (".npy", ".overlay.png")
FORMAT_VERSION = 1


def explain_folder(
    model: str,
    folder: Path,
    out: Path,
    method: str | None,
    *,
    audited: Path | None,
    target: int | None,
    cam: Mapping[str, str],
    seed: int | None,
    batch_size: int | None,
    **loading: Any,
) -> list[dict[str, Any]]:
    """Write each image's map to `out`, and return a record of each image. `loading` is `prepare`'s."""
    if out.expanduser().resolve().is_relative_to(folder.expanduser().resolve()):
        raise InputError(
            f"{out} lies among the images, where overlays would pass for more. Choose another --out."
        )
    out = out.expanduser()
    finding = _read_finding(audited) if audited else None
    method, settings = _method(method, finding)
    if cam and METHODS[method].family != "CAM":
        raise InputError(f"--layer and --layout are for a CAM, and {method} is none. Leave them out.")
    given = {name: value for name, value in loading.items() if value is not None}
    ready = prepare(model, folder, **(finding["loading"] if finding else {}) | given)
    if finding and ready.model.fingerprint() != finding["model"]["fingerprint"]:
        raise InputError(
            f"This is not the model that was audited, {finding['model']['name']}: its weights, its layers or "
            "its normalisation differ. Give the same MODEL and --weights, or leave out --audited."
        )
    if target is not None and target >= ready.classes:
        raise InputError(f"The model has {ready.classes} classes, so --class is at most {ready.classes - 1}.")
    seed = (finding["seed"] if finding else 0) if seed is None else seed
    plan = make_plan(ready.model, (method, {**settings, **cam}), "sparseness", ready.dataset, seed=seed)
    ids = sorted(ready.dataset.ids)
    check_replaceable(out / INDEX, [name + suffix for name in ids for suffix in SUFFIXES])
    print(*ready.notes, sep="\n", flush=True)

    records: list[dict[str, Any]] = []
    files = dict((read_index(out / INDEX) or {"files": {}})["files"])
    try:
        with frozen_eval(ready.model):
            worker = Worker(plan, ready.model, choose_batch_size(loading["device"], batch_size))
            for name in tqdm(ids, "Explaining", unit="image", disable=None):
                try:
                    record, contents = _explain(worker, ready.dataset.read(name), target)
                except NotApplicable:
                    raise
                except Exception as error:
                    record = {"status": "failed", "detail": describe(error)}
                    contents = {}
                for suffix in SUFFIXES:
                    _replace(out, name + suffix, contents.get(suffix), files)
                records.append({"image": name, **record})
    finally:  # so that a rerun knows the files of an interrupted one
        if records:
            about = {"format_version": FORMAT_VERSION, "model": model, "method": method, "seed": seed}
            about |= {"settings": {**METHODS[method].defaults, **plan.methods[0].settings}}
            write_index(
                out / INDEX, about | {"images": records, "skipped": dict(ready.dataset.skipped)}, files
            )
    return records


def _read_finding(path: Path) -> dict[str, Any]:
    path = path.expanduser()
    finding = read_index(path / FINDING if path.is_dir() else path)
    if finding is None or not finding.keys() >= {
        "methods",
        "qualified",
        "recommended",
        "reason",
        "model",
        "loading",
        "seed",
    }:
        raise InputError(
            f"{path} holds no {FINDING} of an audit. Give the folder that `xaibook audit` wrote."
        )
    if finding["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by {finding['generator']}, which is newer. Upgrade xaibook.")
    return finding


def _method(name: str | None, finding: Mapping[str, Any] | None) -> tuple[str, dict[str, Any]]:
    """Return the method to use, and any settings that it was audited at."""
    name = name or (finding or {}).get("recommended")
    if name is None:
        why = f"The audit recommended no method. {finding['reason']} " if finding else ""
        raise InputError(f"{why}Name a --method from `xaibook list`.")
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    if finding is None:
        return name, {}
    if name not in finding["methods"]:
        raise InputError(f"{name} was not audited. Choose from {', '.join(finding['methods'])}.")
    if name not in finding["qualified"]:
        warnings.warn(f"{name} did not qualify in that audit.", stacklevel=1)
    return name, finding["methods"][name]["settings"]


def _explain(worker: Worker, sample: Sample, target: int | None) -> tuple[dict[str, Any], dict[str, bytes]]:
    # As in the audit, the pixels seed the random draws.
    batch = worker.batch(
        [replace(sample, id=fingerprint(sample.image))], [None if target is None else [target]]
    )
    (heatmap,) = worker.maps(worker.plan.methods[0], batch)
    if isinstance(heatmap, Score):
        raise (NotApplicable if heatmap.status == "not_applicable" else InputError)(heatmap.detail)
    (target,) = batch.targets
    probability = float(worker.model.probabilities(batch.logits)[0, target])
    record = {"class": target, "probability": probability if math.isfinite(probability) else None}
    if not torch.isfinite(heatmap).all() or heatmap.min() == heatmap.max():
        return record | {"status": "degenerate", "detail": "the map is constant or not finite"}, {}
    values = heatmap.cpu().float().numpy()
    np.save(array := io.BytesIO(), values)
    overlay(sample.image, values).save(picture := io.BytesIO(), "png")
    return record | {"status": "ok"}, dict(zip(SUFFIXES, (array.getvalue(), picture.getvalue()), strict=True))


def _replace(out: Path, name: str, content: bytes | None, files: dict[str, str]) -> None:
    """Write a file, or with no `content` remove an earlier run's, which would pass for this one's."""
    if content is None:
        (out / name).unlink(missing_ok=True)
        files.pop(name, None)
    else:
        with replacing(out / name) as draft:
            draft.write_bytes(content)
            files[name] = checksum(draft)
