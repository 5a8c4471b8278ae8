"""How a set of mask images marks its objects: decided once, told to the user, and applied to each file."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ImageColor

from xaibook.datasets.annotations import Annotation
from xaibook.datasets.images import IMAGE_SUFFIXES, find_files
from xaibook.datasets.mask_files import (
    COLOUR,
    NOISE,
    VOC_VOID,
    MaskSummary,
    Pixels,
    colour_value,
    distance,
    is_copy,
    read_pixels,
    summarise,
)
from xaibook.datasets.matching import ImageNames, Readers
from xaibook.datasets.sample import shuffled
from xaibook.errors import InputError

# Past either limit, the other masks are not surveyed. One that contradicts the rest is refused when read.
SURVEYED = 500
SURVEYED_PIXELS = 10**9
_SMALL_ID = 20  # so dark that no one would draw a class with it
_RANKS = {".png": 1, ".jpg": -1, ".jpeg": -1}
_WHITES = (255, 65535)
Value = int | str  # a grey level or class id, or a colour such as "white" or "#ff0000"


@dataclass(frozen=True)
class Convention:
    background: int = 0
    void: int | None = None
    threshold: float = 255 / 2  # how far from the background a pixel of a smoothed mask's object is
    is_smoothed: bool = False
    is_alpha: bool = False  # most of the masks mark their object by transparency
    transparent_as: int | None = None  # the background, if the user names a colour for it
    surveyed: frozenset[int] | None = None  # the objects' values, if these raised no question of a void
    note: str = ""

    def read(self, path: Path) -> Annotation:
        pixels = read_pixels(path, self.transparent_as)
        summary = summarise(pixels)
        self._check(path, pixels, summary)
        values = pixels.values
        void = values < 0
        if self.is_smoothed or pixels.is_lossy:
            marked = distance(values, self.background) >= self.threshold
        else:
            marked = values != self.background
        if self.void is not None:
            void |= values == self.void
        return Annotation(path.name, values.shape[::-1], marked & ~void, void if void.any() else None)

    def _check(self, path: Path, pixels: Pixels, summary: MaskSummary) -> None:
        if summary.is_photo:
            raise InputError(f"{path.name} looks like a photo, not a mask. Replace or remove it.")
        objects = summary.values - {self.background, self.void}
        if pixels.is_alpha and self.background and not self.is_alpha:
            unlike = "has a transparent background"
        elif summary.is_smoothed:
            unlike = "" if self.is_smoothed or pixels.is_lossy else "has smoothed edges"
        elif self.is_smoothed:
            is_faint = objects and distance(np.array([*objects]), self.background).min() < NOISE
            unlike = "holds class ids" if is_faint else ""
        elif self.surveyed is not None and _may_have_void(objects | self.surveyed):
            raise InputError(f"{path.name} holds {_listed(objects)}, unlike most masks. Give --mask-void.")
        else:
            unlike = ""
        if unlike:
            raise InputError(f"{path.name} {unlike}, unlike most masks. Save it as they are saved.")


@dataclass
class _Survey:
    """What the masks hold between them. Its size does not grow with theirs."""

    tried: int = 0
    read: int = 0
    pixels: int = 0
    photos: list[Path] = field(default_factory=list)
    alpha: int = 0
    smoothed: int = 0
    several: int = 0  # with hard edges and more than two values
    values: set[int] = field(default_factory=set)  # of those with hard edges
    shades: set[int] = field(default_factory=set)  # the backgrounds of the others
    beside_others: set[int] = field(default_factory=set)  # the values in a mask with more than two
    borders: list[dict[int, float]] = field(default_factory=list)  # of those that are not flat
    plateaus: set[float] = field(default_factory=set)
    contrast: float = 0
    last_entry: int | None = None

    def add(self, pixels: Pixels, summary: MaskSummary) -> None:
        self.read += 1
        self.alpha += pixels.is_alpha
        self.smoothed += summary.is_smoothed
        (self.shades if summary.is_smoothed else self.values).update(summary.values)
        if len(summary.values) > 2:
            self.several += 1
            self.beside_others |= summary.values
        if not summary.is_flat:
            self.borders.append(summary.border)
        self.plateaus.update(level for level in summary.plateaus if level >= NOISE)
        self.contrast = max(self.contrast, summary.contrast)
        if pixels.last_entry is not None:
            self.last_entry = pixels.last_entry


def find_masks(
    folder: Path, names: ImageNames, notes: list[str], background: Value | None, void: Value | None
) -> Readers:
    """Match a folder's mask images to the images, and add how they are read to `notes`."""
    if not folder.is_dir():
        raise InputError(f"There is no folder at {folder}. Check the path.")
    files = find_files(folder, (*IMAGE_SUFFIXES, ".gif"))
    by_stem = {}
    # Of several with one name, the mask is the one that says so, or else the PNG, or else not the JPEG.
    for path in sorted(
        files, key=lambda file: (file.stem.endswith("_mask"), _RANKS.get(file.suffix.lower(), 0))
    ):
        stem = path.relative_to(folder).with_suffix("").as_posix()
        by_stem[stem if names.find(stem, folder.name) else stem.removesuffix("_mask")] = path
    paths = names.match(by_stem, "masks", folder, notes)
    if unread := sorted(set(files).difference(by_stem.values())):
        notes.append(f"Skipped files that share a mask's name: {len(unread):,}, such as {unread[0].name!r}.")
    convention = _decide({path: names.files[name] for name, path in paths.items()}, background, void)
    notes += filter(None, [convention.note])
    return {name: partial(convention.read, path) for name, path in paths.items()}


def _decide(images: Mapping[Path, Path], background: Value | None, void: Value | None) -> Convention:
    """Survey the masks, each given with its image, and refuse a set that can be read in two ways."""
    is_alpha = str(background).lower() == "transparent"
    given = None if background is None else 0 if is_alpha else _parsed(background, "--mask-background")
    given_void = None if void is None or str(void).lower() == "none" else _parsed(void, "--mask-void")
    seen = _survey(images, given, is_alpha)
    if not seen.read:
        return Convention()
    is_smoothed = seen.smoothed > 0 and seen.smoothed >= seen.several
    chosen = _background(seen) if given is None else _present(given, seen, "--mask-background")
    objects = {value for value in seen.values if value >= 0} - {chosen}
    if given_void is not None:
        voided = _present(given_void, seen, "") if given_void != chosen else None
        if voided is None:
            raise InputError(f"{_named(chosen)} is the masks' background, so it cannot be their --mask-void.")
    else:
        voided = None if void is not None or is_smoothed else _void(objects, seen)
    if is_smoothed and 0 < seen.contrast < NOISE:
        raise InputError(
            f"The masks are lossy or smoothed, and no value is further than {seen.contrast:g} from their "
            "background, so no object can be told from noise. Save them as PNG, with hard edges."
        )
    threshold = (min(seen.plateaus, default=0) or max(seen.contrast, 2 * NOISE)) / 2
    is_open = void is None and voided is None and not seen.alpha and not _may_have_void(objects)
    note = _note(seen, chosen, objects - {voided}, voided, threshold if is_smoothed else None)
    if note and seen.tried < len(images):
        note += f" That was judged from {seen.tried} of them."
    surveyed = frozenset(objects) if is_open else None
    painted = None if is_alpha or given is None else chosen
    return Convention(
        chosen, voided, threshold, is_smoothed, 2 * seen.alpha > seen.read, painted, surveyed, note
    )


def _survey(images: Mapping[Path, Path], background: int | None, is_alpha: bool) -> _Survey:
    seen = _Survey()
    compared: list[bool] = []
    paths = sorted(images)
    for path in (paths[int(index)] for index in shuffled(map(str, range(len(paths))))):
        if seen.tried >= SURVEYED or seen.pixels > SURVEYED_PIXELS:
            break
        seen.tried += 1
        try:
            pixels = read_pixels(path, None if is_alpha else background)
        except InputError:  # it is reported when its image is read
            continue
        if pixels.has_two_backgrounds and background is None:
            raise InputError(
                f"{path.name} has transparent pixels and black ones, and either may be its background. Give "
                "--mask-background transparent, or black for both."
            )
        seen.pixels += pixels.values.size
        summary = summarise(pixels)
        if len(compared) < 5 and (summary.is_smoothed or len(summary.values) > 2):
            with suppress(InputError, ValueError):
                compared.append(is_copy(path, images[path]))
        if summary.is_photo:
            seen.photos.append(path)
        else:
            seen.add(pixels, summary)
    if len(seen.photos) > seen.read / 4 or 2 * sum(compared) > len(compared):
        example = min(seen.photos or images)
        raise InputError(
            f"The files in {example.parent} are photos or the images again, not masks: see {example.name}. "
            "Give --masks the folder of masks, in which the background and each object have one flat colour."
        )
    return seen


def _parsed(value: Value, option: str) -> int:
    if str(value).isdecimal() and int(value) < COLOUR:
        return int(value)
    try:
        return colour_value(*ImageColor.getrgb(str(value))[:3])
    except ValueError as error:
        raise InputError(
            f"{option} must be a grey level or class id such as 255, or a colour such as white or "
            f"'#ff0000', not {value!r}."
        ) from error


def _present(value: int, seen: _Survey, required_by: str) -> int:
    """Find the value that the user means: 255 is also white in 16 bits, and a palette's last entry."""
    held = seen.values | seen.shades
    if value == 255 and 65535 in held and (value not in held or required_by):
        return 65535
    if value == 255 and value not in held and seen.last_entry is not None:
        return seen.last_entry
    if required_by and value not in held and not seen.smoothed:
        raise InputError(f"{required_by} is {_named(value)}, and the masks hold only {_listed(held)}.")
    return value


def _background(seen: _Survey) -> int:
    """Take black, as is customary, unless another value fills the masks' borders."""
    held = seen.values | seen.shades
    if 0 in held and (not seen.borders or any(0 < value <= _SMALL_ID for value in seen.values)):
        return 0
    shares = Counter[int]()
    for border in seen.borders:
        shares.update({value: share / len(seen.borders) for value, share in border.items()})
    if shares[0] >= 0.4:
        return 0
    commonest = max(shares or held, key=shares.__getitem__)
    share = shares[commonest]
    if seen.shades:  # JPEG moves a colour by a level or two, from one file to the next
        share = sum(x for value, x in shares.items() if distance(np.array([value]), commonest)[0] < NOISE)
    if share >= (0.9 if 0 in held else 0.6):
        return commonest
    raise InputError(
        f"The masks' background is not known: they hold {_listed(held)}, and none of these clearly "
        "surrounds the rest. Give --mask-background."
    )


def _may_have_void(objects: set[int] | frozenset[int]) -> bool:
    return VOC_VOID in objects or (len(objects) > 1 and max(objects) in _WHITES)


def _void(objects: set[int], seen: _Survey) -> int | None:
    """Tell a void value, which is neither object nor background, from one more class."""
    if VOC_VOID in objects:
        return VOC_VOID
    if len(objects) < 2 or seen.alpha:
        return None
    *ids, top = sorted(objects)
    if top >= COLOUR:
        if seen.last_entry is None or len(objects) > 250:
            return None
        top = seen.last_entry
        is_id_map = True
    elif top not in _WHITES or np.ptp(np.diff([0, *ids, top])) <= 1:  # classes spread evenly up to white
        return None
    else:
        is_id_map = ids[0] <= _SMALL_ID and ids[-1] < 0.8 * top
    if is_id_map and top in seen.beside_others:
        return top
    raise InputError(
        f"The masks hold {_listed(objects)}, so {_named(top)} may be an object, or a void that counts "
        f"neither way. Give --mask-void none, or --mask-void {top if top < COLOUR else 255}."
    )


def _named(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def _listed(values: Collection[int]) -> str:
    names = [_named(value) for value in sorted(values)]
    if len(names) > 5:
        if max(values) >= COLOUR:
            return f"{len(names):,} colours"
        return f"{len(names):,} values from {names[0]} to {names[-1]}"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _note(
    seen: _Survey, background: int, objects: set[int], void: int | None, threshold: float | None
) -> str:
    colour = {0: "0 (black)", 255: "255 (white)"}.get(background, _named(background))
    if 2 * seen.alpha > seen.read:
        colour = "opaque" if background else "transparent"
    if threshold is not None:
        marked = f"the edges are smoothed or lossy: an object differs from it by {threshold:g} or more"
    elif objects:
        marked = f"{_listed(objects)} {'mark' if len(objects) > 1 else 'marks'} the object"
    else:
        marked = "nothing marks an object"
    note = f"In the masks, the background is {colour}, and {marked}."
    if void is not None:
        note += f" The value {_named(void)} is void, and counts neither way."
    is_inverted = [
        border.get(background, 0) < 0.05 and max(border.values()) > 0.95 for border in seen.borders
    ]
    if any(is_inverted):
        note += f" The object fills the border of {sum(is_inverted):,}: see that none is inverted."
    return note
