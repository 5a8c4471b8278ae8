"""ImageNet-1k's validation photos with their boxes: flat or in class folders, with XML files or the CSV."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from xaibook.datasets.boxes import BoxFile, read_solution_csv, read_xml, scaled
from xaibook.datasets.classes import class_index
from xaibook.datasets.images import files_by_stem, image_tensor, open_image
from xaibook.datasets.sample import Dataset, Sample, shuffled


def find_photos(root: Path) -> dict[str, Path]:
    return files_by_stem(root, ["ILSVRC/Data/CLS-LOC/val", "val", "ILSVRC2012_img_val", "."])


def photo_label(path: Path, annotation: BoxFile | None) -> int | None:
    """Take a photo's label from its boxes, or else from its class folder."""
    if annotation and annotation.names:
        return class_index(annotation.names[0])
    folder = path.parent.name
    return class_index(folder) if folder.startswith("n") and folder[1:].isdigit() else None


def read_photo(path: Path, annotation: BoxFile | None, size: int) -> Sample:
    """Read a photo of the ImageNet family."""
    image, boxes = open_image(path), None
    if annotation and annotation.names:
        boxes = scaled(annotation.boxes, annotation.size or image.size, size)
    return Sample(path.stem, image_tensor(image, size), photo_label(path, annotation), boxes=boxes)


def photo_dataset(
    title: str, photos: dict[str, Path], annotation: Callable[[str], BoxFile | None], size: int
) -> Dataset:
    return Dataset(
        title,
        shuffled(photos),
        lambda name: read_photo(photos[name], annotation(name), size),
        read_label=lambda name: photo_label(photos[name], annotation(name)),
    )


def load(root: Path, *, size: int = 224, split: Literal["val", "train"] = "val") -> Dataset:
    if split == "train":  # labelled by their class folders
        training = files_by_stem(root, ["ILSVRC/Data/CLS-LOC/train", "train"])
        return photo_dataset("imagenet", training, lambda _: None, size)
    photos = find_photos(root)
    xml = files_by_stem(root, ["ILSVRC/Annotations/CLS-LOC/val", "val", "."], [".xml"])
    solution = root / "LOC_val_solution.csv"
    table = read_solution_csv(solution) if solution.is_file() and photos.keys() - xml.keys() else {}

    def annotation(name: str) -> BoxFile | None:
        return read_xml(xml[name], first_pixel=0) if name in xml else table.get(name)

    return photo_dataset("imagenet", photos, annotation, size)
