"""MVTec AD (Bergmann et al., 2019), pooled as in the wafer audit: label 0 is good and 1 is defective."""

from pathlib import Path
from typing import Literal

import numpy as np

from xaibook.datasets.images import find_files, image_tensor, mask_tensor, open_image
from xaibook.datasets.sample import Dataset, Sample, shuffled, stratified_split
from xaibook.settings import Seed


def load(
    root: Path,
    *,
    size: int = 256,
    split: Literal["all", "train", "val", "test", "defective"] = "all",
    split_seed: Seed | None = None,
    test_share: float = 0.15,
    unmasked: bool = False,
) -> Dataset:
    files = _image_files(root)
    extra = _image_files(root.with_name(f"{root.name}-unmasked")) if unmasked and files else {}
    files |= {f"unmasked/{name}": path for name, path in extra.items()}
    labels = {name: int(files[name].parent.name != "good") for name in shuffled(files)}
    ids = [name for name in labels if labels[name] or split != "defective"]
    if files and split in ("train", "val", "test"):
        # Where only some defects have a mask, those few are all kept for testing.
        rest = {name: labels[name] for name in ids if not (extra and _mask_path(files[name]).is_file())}
        splits = stratified_split(rest, split_seed or 0, test_share)
        ids = [name for name in ids if splits.get(name, "test") == split]

    def read(name: str) -> Sample:
        path = _mask_path(files[name])
        mask = mask_tensor(np.asarray(open_image(path).convert("L")) > 0, size) if path.is_file() else None
        return Sample(name, image_tensor(open_image(files[name]), size), labels[name], mask)

    return Dataset("mvtec", ids, read, labels=labels)


def _image_files(root: Path) -> dict[str, Path]:
    """Index the images by "category/part/defect/number", with or without the archive's own folder above."""
    patterns = [f"{above}[!.]*/{part}" for part in ("train", "test") for above in ("", "[!._]*/")]
    files = [path for pattern in patterns for folder in root.glob(pattern) for path in find_files(folder)]
    return {"/".join(path.with_suffix("").parts[-4:]): path for path in files}


def _mask_path(image: Path) -> Path:
    return image.parents[2] / "ground_truth" / image.parent.name / f"{image.stem}_mask.png"
