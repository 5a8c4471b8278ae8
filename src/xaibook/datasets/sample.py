"""One image with its annotations, and a lazy sequence of them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

import torch
from torch import Tensor

from xaibook.datasets.concepts import Vocabulary
from xaibook.datasets.reading import read_many
from xaibook.seeding import fingerprint


@dataclass(frozen=True, eq=False)
class Category:
    """All the objects of one category in a picture, and the ImageNet classes that map to it."""

    name: str
    classes: tuple[int, ...]
    mask: Tensor | None = None
    boxes: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Sample:
    """An image and what is known about it.

    Attributes:
        id: The official id, or the file's path within its folder.
        image: (C, H, W) floats in [0, 1].
        label: The class index; ImageNet-1k's for the ImageNet family and the packaged photos.
        mask: (H, W) booleans, true on the annotated objects.
        ignore: (H, W) booleans, true on pixels that count neither for a map nor against it.
        boxes: (K, 4) as left, top, right, bottom, in pixel edges: the whole image is (0, 0, W, H).
        concepts: Booleans, true for the concepts of the data set's `vocabulary` that are present.
        categories: The annotations by category, where a picture can hold several.
        parts: (P, 2) as x, y in pixel edges: where each of an object's parts is, or NaN if it is hidden.
    """

    id: str
    image: Tensor = field(repr=False)
    label: int | None = None
    mask: Tensor | None = field(default=None, repr=False)
    ignore: Tensor | None = field(default=None, repr=False)
    boxes: Tensor | None = field(default=None, repr=False)
    concepts: Tensor | None = field(default=None, repr=False)
    categories: tuple[Category, ...] = field(default=(), repr=False)
    parts: Tensor | None = field(default=None, repr=False)

    def present_classes(self) -> list[int]:
        """The classes that map to an object in the picture."""
        if self.categories:
            return sorted({index for category in self.categories for index in category.classes})
        return [] if self.label is None else [self.label]

    def about(self, target: int) -> "Sample":
        """This sample with the mask and boxes of only the category that class `target` maps to."""
        if not self.categories:
            return self
        return with_categories(self, [each for each in self.categories if target in each.classes])

    def fingerprint(self) -> str:
        parts: list[object] = [self.image, self.label, self.mask, self.ignore, self.boxes]
        for category in self.categories:
            parts += [category.classes, category.mask, category.boxes]
        return fingerprint(*parts, *(each for each in (self.concepts, self.parts) if each is not None))


def with_categories(sample: Sample, categories: Iterable[Category]) -> Sample:
    """Annotate `sample` with the union of `categories`, less those too small to cover one pixel."""
    kept = tuple(each for each in categories if each.mask is None or each.mask.any())
    masks = [each.mask for each in kept if each.mask is not None]
    boxes = [each.boxes for each in kept if each.boxes is not None]
    return replace(
        sample,
        categories=kept,
        mask=torch.stack(masks).any(0) if masks else None,
        boxes=torch.cat(boxes) if boxes else None,
    )


def shuffled(ids: Iterable[str]) -> list[str]:
    """A fixed order that is unrelated to class or file name, so that the first n are a fair sample."""
    return sorted(ids, key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest())


@dataclass(frozen=True, eq=False)
class Dataset(Sequence[Sample]):
    """A sequence of `Sample` that reads each file only when it is asked for."""

    name: str
    ids: list[str] = field(repr=False)
    read: Callable[[str], Sample] = field(repr=False)
    options: Mapping[str, Any] = field(default_factory=dict)
    labels: Mapping[str, int] = field(default_factory=dict, repr=False)  # by id, in a data set to train on
    ids_are_hashes: bool = field(default=False, repr=False)
    generated: bool = field(default=False, repr=False)  # one rule makes every sample from its id
    classes: tuple[str, ...] = field(default=(), repr=False)  # the labels' names, in a data set with concepts
    vocabulary: Vocabulary | None = field(default=None, repr=False)
    credits: Mapping[str, str] = field(default_factory=dict, repr=False)  # Markdown, for those free to show
    # Of a reader's folder: the labels' names, why each other file was passed over, and what to tell them.
    class_titles: Mapping[int, str] = field(default_factory=dict, repr=False)
    skipped: Mapping[str, str] = field(default_factory=dict, repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)
    # In place of `labels`, where listing them all would be slow. It decodes no image.
    read_label: Callable[[str], int | None] | None = field(default=None, repr=False)

    @classmethod
    def empty(cls, name: str) -> "Dataset":
        """What a loader returns when its files are not there."""
        return cls(name, [], dict[str, Sample]().__getitem__)

    def only(self, ids: list[str]) -> "Dataset":
        return replace(self, ids=ids)

    def label(self, name: str) -> int | None:
        """Look up one sample's label, without decoding its image if the data set allows."""
        if name in self.labels:
            return self.labels[name]
        return self.read_label(name) if self.read_label else self.read(name).label

    def take(self, indices: Iterable[int]) -> list[Sample]:
        """Read the samples at `indices`, on several threads."""
        return read_many(self.read, [self.ids[index] for index in indices])

    def batches(self, size: int) -> Iterator[list[Sample]]:
        """Read all the samples in order, `size` at a time and on several threads."""
        for start in range(0, len(self), size):
            yield read_many(self.read, self.ids[start : start + size])

    def loaded(self) -> "Dataset":
        """Read every sample now. The result needs no files, and so can be sent to another machine."""
        samples = dict(zip(self.ids, read_many(self.read, self.ids), strict=True))
        labels = {name: self.labels[name] for name in self.ids if name in self.labels}
        return replace(self, read=samples.__getitem__, labels=labels, read_label=None)

    def all_labels(self) -> list[int]:
        return [self.labels[name] for name in self.ids]

    def fingerprint(self) -> str:
        if self.ids_are_hashes:
            return fingerprint(self.ids, self.all_labels(), sorted(self.options.items()))
        if self.generated:  # too many to read, and a change of the rule shows in any few of them
            return fingerprint(self.ids, *(sample.fingerprint() for sample in self[:100]))
        return fingerprint(*(sample.fingerprint() for batch in self.batches(64) for sample in batch))

    def __len__(self) -> int:
        return len(self.ids)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> "Dataset": ...
    def __getitem__(self, index: int | slice) -> "Sample | Dataset":
        if isinstance(index, slice):
            return self.only(self.ids[index])
        return self.read(self.ids[index])
