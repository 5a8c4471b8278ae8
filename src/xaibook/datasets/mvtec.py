"""MVTec AD (Bergmann et al., 2019), pooled as in the wafer audit: label 0 is good and 1 is defective."""

from pathlib import Path
from typing import Literal

import numpy as np

from xaibook.datasets.images import find_files, image_tensor, mask_tensor, open_image
from xaibook.datasets.sample import Dataset, Sample, shuffled
from xaibook.datasets.splits import stratified
from xaibook.settings import Seed


def load(
    root: Path,
    *,
    size: int = 256,
    split: Literal["all", "train", "val", "test", "defective"] = "all",
    split_seed: Seed | None = None,
    unmasked: bool = False,
) -> Dataset:
    photos = _photos(root)
    extra = _photos(root.with_name(f"{root.name}-unmasked")) if unmasked and photos else {}
    photos |= {f"unmasked/{name}": path for name, path in extra.items()}
    labels = {name: int(photos[name].parent.name != "good") for name in shuffled(photos)}
    ids = [name for name in labels if labels[name] or split != "defective"]
    if photos and split in ("train", "val", "test"):
        # Where only some defects have a mask, those few are all kept for testing.
        kept = {name for name in ids if extra and _mask_path(photos[name]).is_file()}
        rest = [name for name in ids if name not in kept]
        parts = dict(
            zip(rest, stratified(np.array([labels[name] for name in rest]), split_seed or 0), strict=True)
        )
        ids = [name for name in ids if parts.get(name, "test") == split]

    def read(name: str) -> Sample:
        outline = _mask_path(photos[name])
        mask = (
            mask_tensor(np.asarray(open_image(outline).convert("L")) > 0, size) if outline.is_file() else None
        )
        return Sample(name, image_tensor(open_image(photos[name]), size), labels[name], mask)

    return Dataset("mvtec", ids, read, labels=labels)


def _photos(root: Path) -> dict[str, Path]:
    """By "category/part/defect/number", whether or not the archive's own folder lies between."""
    folders = [
        each
        for part in ("train", "test")
        for above in ("", "[!._]*/")
        for each in root.glob(f"{above}[!.]*/{part}")
    ]
    return {
        "/".join(path.with_suffix("").parts[-4:]): path for folder in folders for path in find_files(folder)
    }


def _mask_path(photo: Path) -> Path:
    return photo.parents[2] / "ground_truth" / photo.parent.name / f"{photo.stem}_mask.png"
