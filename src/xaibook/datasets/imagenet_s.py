"""ImageNet-S: pixel masks for some of ImageNet's validation photos (Gao et al., TPAMI 2022)."""

from pathlib import Path
from typing import Literal

import numpy as np

from xaibook.datasets.boxes import tight_box
from xaibook.datasets.classes import class_index
from xaibook.datasets.imagenet import find_photos
from xaibook.datasets.images import files_by_stem, image_tensor, mask_tensor, open_image
from xaibook.datasets.sample import Dataset, Sample, shuffled
from xaibook.errors import DataMissing

OTHER, IGNORE = 0, 1000


def load(root: Path, *, size: int = 224, variant: Literal["919", "300", "50"] = "919") -> Dataset:
    """The mask covers every labelled object, and the one box is the tight box around it."""
    folder = f"ImageNetS{variant}"
    masks = files_by_stem(root, [f"{folder}/validation-segmentation"], [".png"])
    # The official archives hold masks alone.
    photos = files_by_stem(root, [f"{folder}/validation"]) or find_photos(root.parent / "imagenet")

    def read(name: str) -> Sample:
        if name not in photos:
            raise DataMissing(f"No photo for the mask {name}. Put it under {root / folder / 'validation'}.")
        colours = np.asarray(open_image(masks[name]).convert("RGB")).astype(np.int32)  # uint8 would overflow
        ids = colours[..., 0] + 256 * colours[..., 1]
        mask = mask_tensor((ids != OTHER) & (ids != IGNORE), size)
        return Sample(
            name,
            image_tensor(open_image(photos[name]), size),
            # ImageNet-S relabels some photos, and the mask's folder has the new label.
            class_index(masks[name].parent.name),
            mask=mask,
            ignore=mask_tensor(ids == IGNORE, size),
            boxes=tight_box(mask),
        )

    return Dataset("imagenet_s", shuffled(masks) if photos else [], read)
