"""Animals with Attributes 2 (Xian et al., 2018): 50 classes, each with 85 predicates."""

from pathlib import Path

import numpy as np
import torch

from xaibook.datasets.concepts import Vocabulary, first_holding, flag, read_fields, unreadable
from xaibook.datasets.images import files_by_stem, image_tensor, open_image
from xaibook.datasets.sample import Dataset, Sample, shuffled
from xaibook.datasets.splits import Split, stratified


def load(root: Path, *, size: int = 224, split: Split = "all") -> Dataset:
    """Its own split holds whole classes out. To classify all 50, each is split 70 to 15 to 15."""
    folder = first_holding(root, (".", "Animals_with_Attributes2"), "classes.txt") or root
    if not (photos := files_by_stem(folder, ["JPEGImages"])):
        return Dataset.empty("awa2")
    classes, names = (
        [name for _, name in read_fields(folder / f"{file}.txt", [int, str])]
        for file in ("classes", "predicates")
    )
    matrix = folder / "predicate-matrix-binary.txt"
    present = torch.tensor(read_fields(matrix, [flag] * len(names)))
    if len(present) != len(classes):
        raise unreadable(matrix, f"it has {len(present)} rows for {len(classes)} classes")
    if strange := sorted({path.parent.name for path in photos.values()} - set(classes)):
        raise unreadable(folder / "classes.txt", f"it lacks the class of the folder {strange[0]}")
    labels = {name: classes.index(photos[name].parent.name) for name in shuffled(photos)}

    def read(name: str) -> Sample:
        image = image_tensor(open_image(photos[name]), size)
        return Sample(name, image, labels[name], concepts=present[labels[name]])

    ids = list(labels)
    if split != "all":
        parts = stratified(np.array(list(labels.values())), 0)
        ids = [name for name, part in zip(ids, parts, strict=True) if part == split]
    titles = tuple(name.replace("+", " ") for name in classes)
    vocabulary = Vocabulary.all_global(names, per_image=False)
    return Dataset("awa2", ids, read, labels=labels, classes=titles, vocabulary=vocabulary)
