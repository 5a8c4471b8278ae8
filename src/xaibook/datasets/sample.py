"""One image with its annotations, a lazy sequence of them, and the ways to order, split and cache one."""

import copy
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Literal, overload

import torch
from torch import Tensor

from xaibook.datasets.images import no_pillow_limit
from xaibook.errors import InputError
from xaibook.seeding import fingerprint

Split = Literal["all", "train", "val", "test"]
MAX_THREADS = 8
MAX_KEPT_BYTES = 8 * 2**30  # for one data set: 57,000 colour images of 224 pixels
WORTH_A_THREAD = 0.001  # seconds: a quicker read is mostly Python, which threads only slow down


@dataclass(frozen=True, eq=False)
class Category:
    """All the objects of one category in an image, and the ImageNet classes that map to it."""

    name: str
    classes: tuple[int, ...]
    mask: Tensor | None = None
    boxes: Tensor | None = None


@dataclass(frozen=True)
class Vocabulary:
    """The concepts of `Sample.concepts`, in order."""

    names: tuple[str, ...]  # each as "group::value", or as one word
    parts: tuple[tuple[int, ...], ...]  # the rows of `Sample.parts` where each shows; none for a global one
    per_image: bool = True  # False if the labels are those of the class

    @classmethod
    def all_global(cls, names: Iterable[str], *, per_image: bool = True) -> "Vocabulary":
        listed = tuple(names)
        return cls(listed, ((),) * len(listed), per_image)

    @property
    def of_image(self) -> list[int]:
        """The indices of the global concepts."""
        return [index for index, parts in enumerate(self.parts) if not parts]

    @property
    def of_patches(self) -> list[int]:
        """The indices of the spatial concepts."""
        return [index for index, parts in enumerate(self.parts) if parts]


@dataclass(frozen=True, eq=False)
class Sample:
    """An image and its annotations. Only `id` and `image` are required.

    Args:
        id: The official id, or the file's path within its folder.
        image: (C, H, W) floats in [0, 1].
        label: The class index; ImageNet-1k's for the ImageNet family and the packaged photos.
        mask: (H, W) booleans, true on the annotated objects.
        ignore: (H, W) booleans, true on pixels that count neither for a map nor against it.
        boxes: (K, 4) as left, top, right, bottom, in pixel edges: the full image is (0, 0, W, H).
        concepts: Booleans, true for the concepts of the data set's `vocabulary` that are present.
        categories: The annotations by category, where an image can hold several.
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
        """Return the classes that map to an object in the image, in ascending order."""
        if self.categories:
            return sorted({index for category in self.categories for index in category.classes})
        return [] if self.label is None else [self.label]

    def about(self, target: int) -> "Sample":
        """Return this sample with the mask and boxes of only the category that class `target` maps to."""
        if not self.categories:
            return self
        return with_categories(self, [category for category in self.categories if target in category.classes])

    def fingerprint(self) -> str:
        hashed: list[object] = [self.image, self.label, self.mask, self.ignore, self.boxes]
        for category in self.categories:
            hashed += [category.classes, category.mask, category.boxes]
        return fingerprint(*hashed, *(tensor for tensor in (self.concepts, self.parts) if tensor is not None))


def with_categories(sample: Sample, categories: Iterable[Category]) -> Sample:
    """Annotate `sample` with the union of `categories`, except those too small to cover one pixel."""
    kept = tuple(category for category in categories if category.mask is None or category.mask.any())
    masks = [category.mask for category in kept if category.mask is not None]
    boxes = [category.boxes for category in kept if category.boxes is not None]
    mask = torch.stack(masks).any(0) if masks else None
    return replace(sample, categories=kept, mask=mask, boxes=torch.cat(boxes) if boxes else None)


@dataclass(eq=False, repr=False)
class Dataset(Sequence[Sample]):
    """A sequence of `Sample` that reads each one only when it is asked for. A slice is a `Dataset` too.

    Args:
        name: What the rows of an audit have in their column `dataset`.
        ids: A different string for each sample. An audit of n samples takes the first n.
        read: A function from an id to the `Sample` with that id. It may run on several threads at once,
            and must draw no global random number.
        labels: The class index by id, as a keyword. Without it, training reads each sample to find its label.
    """

    name: str
    ids: list[str]
    read: Callable[[str], Sample]
    options: Mapping[str, Any] = field(default_factory=dict)
    labels: Mapping[str, int] = field(default_factory=dict)
    ids_are_hashes: bool = False
    generated: bool = False  # one rule makes every sample from its id
    classes: tuple[str, ...] = ()  # the labels' names, in a data set with concepts
    vocabulary: Vocabulary | None = None
    # Of a user's folder: the labels' names, why each other file was skipped, and what to tell the user.
    class_titles: Mapping[int, str] = field(default_factory=dict)
    skipped: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # In place of `labels`, where listing them all would be slow. It decodes no image.
    read_label: Callable[[str], int | None] | None = None
    credits: Mapping[str, str] = field(default_factory=dict)  # by id, what must stand beside a shown image

    def __post_init__(self) -> None:
        is_text = isinstance(self.ids, str)
        self.ids = list(self.ids)
        if is_text or not all(isinstance(name, str) for name in self.ids):
            raise InputError(f"The ids of {self.name} must be a list of strings, such as ['0', '1'].")
        if len(set(self.ids)) < len(self):
            name, count = Counter(self.ids).most_common(1)[0]
            raise InputError(f"{self.name} lists the id {name!r} {count} times. Make the ids unique.")
        if not callable(self.read):
            raise InputError(f"The read of {self.name} must be a function from an id to a Sample.")
        if getattr(self.read, "func", None) is not _checked_read:  # `replace` passes a checked one
            self.read = partial(_checked_read, self.read)

    @classmethod
    def empty(cls, name: str) -> "Dataset":
        """Make what a loader returns when its files are missing."""
        return cls(name, [], dict[str, Sample]().__getitem__)

    def only(self, ids: list[str]) -> "Dataset":
        """Return the samples with these ids, in this order."""
        selection = copy.copy(self)  # unlike `replace`, it lets an id repeat
        selection.ids = ids
        return selection

    def label(self, name: str) -> int | None:
        """Look up one sample's label, without decoding its image if the data set allows."""
        if name in self.labels:
            return self.labels[name]
        return self.read_label(name) if self.read_label else self.read(name).label

    def all_labels(self) -> list[int]:
        labels = [label for label in map(self.label, self.ids) if label is not None]
        if len(labels) < len(self):
            raise InputError(f"Only {len(labels):,} of the {len(self):,} samples of {self.name} have labels.")
        return labels

    def take(self, indices: Iterable[int]) -> list[Sample]:
        """Read the samples at `indices`, on several threads."""
        ids = [self.ids[index] for index in indices]
        started = time.perf_counter()
        first = [self.read(name) for name in ids[:1]]  # alone, so that a loader parses its tables only once
        threads = min(torch.get_num_threads(), MAX_THREADS)
        if threads == 1 or time.perf_counter() - started < WORTH_A_THREAD:
            return first + [self.read(name) for name in ids[1:]]
        with no_pillow_limit():  # the limit is global, so the threads would restore each other's value
            wait(futures := [_thread_pool(threads).submit(self.read, name) for name in ids[1:]])
        return first + [future.result() for future in futures]

    def batches(self, size: int) -> Iterator[list[Sample]]:
        """Read all the samples in order, `size` at a time and on several threads."""
        for start in range(0, len(self), size):
            yield self.take(range(start, min(start + size, len(self))))

    def loaded(self) -> "Dataset":
        """Read every sample. The result needs no files, and so can be sent to another machine."""
        loaded = self.only(self.ids)
        loaded.read = dict(zip(self.ids, self.take(range(len(self))), strict=True)).__getitem__
        loaded.labels = {name: self.labels[name] for name in self.ids if name in self.labels}
        loaded.read_label = None
        return loaded

    def fingerprint(self) -> str:
        if self.ids_are_hashes:
            return fingerprint(self.ids, self.all_labels(), sorted(self.options.items()))
        if self.generated:  # too many to read, and a change of the rule shows in any few of them
            return fingerprint(self.ids, *(sample.fingerprint() for sample in self[:100]))
        return fingerprint(*(sample.fingerprint() for batch in self.batches(64) for sample in batch))

    def __repr__(self) -> str:
        return f"Dataset(name={self.name!r}, options={self.options!r})"

    def __len__(self) -> int:
        return len(self.ids)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> "Dataset": ...
    def __getitem__(self, index: int | slice) -> "Sample | Dataset":
        return self.only(self.ids[index]) if isinstance(index, slice) else self.read(self.ids[index])


def _checked_read(read: Callable[[str], Sample], name: str) -> Sample:
    sample = read(name)
    if not isinstance(sample, Sample):
        raise InputError(f"read({name!r}) returned a {type(sample).__name__}. Return a Sample(id, image).")
    return sample


@cache
def _thread_pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "xaibook-read")


def shuffled(ids: Iterable[str]) -> list[str]:
    """Put ids in a fixed order unrelated to class or file name, so that the first n are a fair sample."""
    return sorted(ids, key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest())


def stratified_split(labels: Mapping[str, int], seed: int, test_share: float = 0.15) -> dict[str, str]:
    """Assign each id a split: `test_share` of each class to "test", 15% to "val" and the rest to "train"."""
    from sklearn.model_selection import train_test_split  # slow to import, and few data sets need it

    if not 0 < test_share < 0.85:
        raise InputError(f"A test_share of {test_share} leaves a split empty. Choose one between 0 and 0.85.")

    def parted(names: list[str], share: float) -> list[list[str]]:
        classes = [labels[name] for name in names]
        return train_test_split(names, test_size=share, stratify=classes, random_state=seed)

    try:
        _, rest = parted([*labels], test_share + 0.15)
        val, test = parted(rest, test_share / (test_share + 0.15))
    except ValueError as error:
        raise InputError(f"{len(labels)} images are too few to split. Get the complete data set.") from error
    return dict.fromkeys(labels, "train") | dict.fromkeys(val, "val") | dict.fromkeys(test, "test")


def keeping_resized(data: Dataset) -> Dataset:
    """Return `data` with its resized images kept losslessly in 8 bits, so that each file is decoded once."""
    if data.generated or data.ids_are_hashes:  # these decode no file
        return data
    kept: dict[str, Sample] = {}

    def read(name: str) -> Sample:
        if name in kept:
            return replace(kept[name], image=kept[name].image.float() / 255)
        sample = data.read(name)
        if (len(kept) + 1) * sample.image.numel() <= MAX_KEPT_BYTES and sample.image.dtype == torch.float32:
            levels = (sample.image * 255).round().byte()
            if torch.equal(levels.float() / 255, sample.image):
                kept[name] = replace(sample, image=levels)
        return sample

    return replace(data, read=read)
