"""A reader's own images: flat, or one folder a class, numbered in alphabetical order."""

from pathlib import Path

from xaibook.datasets.images import IMAGE_SUFFIXES, find_files, image_tensor, open_image
from xaibook.datasets.sample import Dataset, Sample, shuffled
from xaibook.errors import InputError


def load(root: Path, *, size: int = 224) -> Dataset:
    photos = {path.relative_to(root).as_posix(): path for path in find_files(root)}
    if not photos:
        raise InputError(
            f"No images in {root} or in the folders directly under it. "
            f"Expected files that end in {', '.join(IMAGE_SUFFIXES)}."
        )
    folders = sorted({path.parent for path in photos.values()} - {root})
    labels = {folder: index for index, folder in enumerate(folders)}

    def read(name: str) -> Sample:
        image = image_tensor(open_image(photos[name], upright=True), size)
        return Sample(name, image, labels.get(photos[name].parent))

    return Dataset(root.resolve().name, shuffled(photos), read)
