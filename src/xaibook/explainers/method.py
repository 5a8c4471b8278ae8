"""Running an attribution method: the batch that it is handed, the method itself, and `explain`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from xaibook.errors import InputError, unknown
from xaibook.explainers.catalog import CONTROLS, METHODS
from xaibook.hashing import source_version
from xaibook.models.devices import BatchLimit
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import Engine, Model, Precision, frozen_eval, make_engine
from xaibook.models.outputs import for_images
from xaibook.models.probes import check_eager, check_gradient, once
from xaibook.seeding import derive_seed, fingerprint, global_seed
from xaibook.settings import changed, checked, import_function

T = TypeVar("T")
TargetsLike = Tensor | Sequence[int] | int | None
MethodLike = str | type | Callable[..., Tensor | np.ndarray]
# Making a fused copy takes about as long as it saves on this many passes.
WORTH_FUSING = 16


@dataclass
class Batch:
    """What every method is handed: a few images, their targets, and the passes that methods share."""

    engine: Engine
    images: Tensor
    candidates: Sequence[Sequence[int] | None]  # each target is the strongest of these; None is any class
    ids: Sequence[str]
    seed: int
    limit: BatchLimit
    # Filled on first use. `dataclasses.replace` leaves them empty, so other images inherit no result.
    known_logits: Tensor | None = field(default=None, init=False)
    known_targets: list[int] | None = field(default=None, init=False)
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @property
    def model(self) -> Model:
        return self.engine.fast

    @property
    def batch_size(self) -> int:
        return self.limit.size

    @property
    def logits(self) -> Tensor:
        if self.known_logits is None:
            with torch.no_grad():
                self.known_logits = self.engine.precise(self.images)
        return self.known_logits

    @property
    def targets(self) -> list[int]:
        if self.known_targets is None:
            targets = [classes[0] for classes in self.candidates if classes is not None and len(classes) == 1]
            # Given targets need no pass, once an earlier one has shown that such classes exist.
            if len(targets) < len(self.ids) or not all(0 <= k < self.engine.classes for k in targets):
                self.engine.classes = self.logits.shape[1]
                targets = list(map(_strongest, self.logits.cpu(), self.candidates))
            self.known_targets = targets
        return self.known_targets

    def shared(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Cache `compute()` under `key` for as long as this batch lives, and return it.

        Every method and metric that asks for `key` gets the same object. So the key must hold every setting
        that the result depends on, and a change made to the result in place reaches them all.
        """
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def target_logit_sum(self, logits: Tensor, model: Model) -> Tensor:
        """Sum the target logits of `model`'s pass. In fp32 it also sets `known_logits`, to save a pass."""
        if model.autocast is None and self.known_logits is None:
            self.known_logits = logits.detach()
        return logits.gather(1, torch.tensor(self.targets, device=logits.device)[:, None]).sum()

    def per_image(self, purpose: str, compute: Callable[[Tensor, int], Tensor]) -> Tensor:
        """Join `compute(image, target)` over the images, each as (1, C, H, W) and under its own seed."""
        results = []
        for image, target, sample_id in zip(self.images.split(1), self.targets, self.ids, strict=True):
            with global_seed(derive_seed(self.seed, sample_id, purpose)):
                results.append(compute(image, target))
        return torch.cat(results)

    each = per_image  # the name in release 0.1.0

    def single(self, index: int) -> "Batch":
        """Return one image as a batch: always the same object, so that its methods and metrics share it."""

        def split_off() -> Batch:
            one = slice(index, index + 1)
            batch = replace(self, images=self.images[one], candidates=self.candidates[one], ids=self.ids[one])
            batch.known_logits = None if self.known_logits is None else self.known_logits[one]
            batch.known_targets = None if self.known_targets is None else self.known_targets[one]
            return batch

        return self if len(self.ids) == 1 else self.shared(("single", index), split_off)

    def copies(self, images: Tensor, ids: Sequence[str], engine: Engine | None = None) -> "Batch":
        """Make a batch of altered copies of this batch's one image, with its target and an empty cache."""
        (target,) = self.targets
        batch = Batch(engine or self.engine, images, [[target]] * len(ids), ids, self.seed, self.limit)
        batch.known_targets = [target] * len(ids)
        return batch

    def upsampled(self, grids: Tensor, pool: int | None = None) -> Tensor:
        """Resize (N, h, w) maps to the images' size, after averaging them down to `pool` cells a side."""
        if pool is not None and pool > min(grids.shape[1:]):
            raise InputError(f"A grid of {min(grids.shape[1:])} cannot be pooled to {pool}. Lower `pool`.")
        grids = grids[:, None].cpu().double()
        grids = grids if pool is None else adaptive_avg_pool2d(grids, pool)
        # In single precision, rounding would split the flat borders' ties, and so decide a ranking.
        return interpolate(grids, self.images.shape[-2:], mode="bilinear")[:, 0].float()


def _strongest(logits: Tensor, candidates: Sequence[int] | None) -> int:
    if candidates is None:
        return int(logits.argmax())
    for target in candidates:
        if not 0 <= target < len(logits):
            raise InputError(
                f"Target {target} is not among the model's {len(logits)} classes, 0 to {len(logits) - 1}."
            )
    return candidates[int(logits[list(candidates)].argmax())]


@dataclass(frozen=True)
class Method:
    """A method with its settings: one of ours by name, a Captum or grad-cam class, or a plain function."""

    name: str
    function: Callable[..., Tensor]  # of a Batch and the settings
    settings: Mapping[str, Any]
    version: str | None  # None for a function with no given name, which is never cached
    costly: bool = True  # needs many passes for one map, so nothing is gained by batching its images
    fp32_in_version: bool = False  # as in MethodEntry

    def __call__(self, batch: Batch) -> Tensor:
        """Compute the batch's maps, as (N, H, W) on the CPU."""
        maps = torch.as_tensor(self.function(batch, **self.settings)).detach()
        count, _, height, width = batch.images.shape
        maps = maps.sum(1) if maps.ndim == 4 else maps
        if maps.shape != (count, height, width):
            raise InputError(
                f"{self.name} gave maps of shape {tuple(maps.shape)}. Return (N, H, W) or (N, C, H, W), at "
                f"the images' size of {height} x {width}."
            )
        return maps.to("cpu", torch.promote_types(batch.images.dtype, torch.float32), copy=True)

    def versioned_for(self, precision: str) -> "Method":
        """Return the method with the version that its rows carry in `precision`."""
        if precision == "fp32" or not self.fp32_in_version or self.version is None:
            return self
        return replace(self, version=f"{self.version}-fp32")


def as_method(method: MethodLike, given: Mapping[str, Any], name: str | None = None) -> Method:
    """Look up a name, or wrap a plug-in, with the `given` settings. A `name` lets its rows be cached."""
    if isinstance(method, str):
        if method not in METHODS:
            raise unknown("method", method, METHODS)
        entry = METHODS[method]
        function = import_function("explainers", entry.function)
        settings = changed(method, function, given)
        return Method(method, function, settings, str(entry.version), entry.costly, entry.fp32_in_version)
    if not callable(method):
        raise InputError(f"A method is a name, a function, or a class of Captum or grad-cam, not {method!r}.")
    version = source_version(method) if name else None
    name = name or str(getattr(method, "__name__", type(method).__name__))
    if isinstance(method, type) and hasattr(method, "get_cam_image"):
        from xaibook.explainers import cams  # grad-cam takes seconds to import

        function = partial(cams.weighted_cam, method)
        return Method(name, function, dict(given), version, fp32_in_version=method is cams.GradCAMPlusPlus)
    return Method(name, partial(_call_plugin, method), dict(given), version)


def _call_plugin(plugin: Callable[..., Any], batch: Batch, /, **options: Any) -> Tensor:
    """Run a Captum class or a function on one image at a time, so that no map depends on its batch mates."""
    model = batch.engine.original
    bases = {kind.__name__ for kind in getattr(plugin, "__mro__", ())}
    if "GradientAttribution" in bases:
        once(batch.engine, check_gradient, model, batch.images)
    if bases & {"DeepLift", "ModifiedReluGradientAttribution", "LRP"}:  # Captum's classes that hook layers
        check_eager(model)

    def attribute(image: Tensor, target: int) -> Tensor:
        image = image.clone().requires_grad_(isinstance(plugin, type))
        if isinstance(plugin, type):
            return plugin(model).attribute(image, target=target, **options)
        return torch.as_tensor(plugin(model, image, torch.tensor([target], device=image.device), **options))

    return batch.per_image("plug-in", attribute)


def explain(
    model: ModelLike | None,
    images: Tensor,
    method: MethodLike,
    targets: TargetsLike = None,
    *,
    seed: int = 0,
    ids: Sequence[str] | None = None,
    batch_size: int = 4,
    precision: Precision = "fp32",
    **settings: Any,
) -> Tensor:
    """Return each image's attribution map, as (N, H, W) on the CPU: unscaled, and summed over colours.

    Args:
        model: Anything that `load_model` takes. It is left unchanged. A control needs none.
        images: (N, C, H, W) floats in [0, 1].
        method: A name from `xaibook list`; a class of Captum or grad-cam; or a function of
            (model, images, targets) that returns maps.
        targets: The class to explain in each image; by default, the prediction.
        seed: With the sample's id, it fixes a method's random draws.
        ids: The samples' ids, to get the draws that `audit` uses. By default, a hash of each image.
        batch_size: The most inputs that go through the model at once. It does not change the maps, and it
            halves if memory runs out.
        precision: "bf16" runs the model in mixed precision, which does change them. Grad-CAM++, Occlusion,
            LIME and the relevance methods stay in fp32.
        settings: The method's own, such as `steps=20` or `layer="layer3"`.
    """
    explainer = as_method(method, settings)
    limit = BatchLimit(checked("batch_size", batch_size, int))
    checked("precision", precision, Precision)
    is_control = method in CONTROLS
    if model is None and not is_control:
        raise InputError(
            f"{explainer.name} needs a model. Only the controls do without: {', '.join(CONTROLS)}."
        )
    classifier = Model(nn.Identity()) if model is None or is_control else load_model(model)
    images = checked_images(images, classifier)
    candidates = checked_targets(targets, len(images))
    ids = checked_ids(ids, images)
    classifier = classifier if is_control else for_images(classifier, images)
    maps: list[Tensor] = []

    def next_batch() -> Tensor:
        part = slice(len(maps), len(maps) + limit.size)
        batch = Batch(engine, classifier.place(images[part]), candidates[part], ids[part], seed, limit)
        batch_maps = explainer(batch)
        if targets is not None and not is_control:
            _ = batch.targets  # checks that they exist, even for a method that ignores them
        return batch_maps

    with frozen_eval(classifier):
        many_passes = len(images) >= WORTH_FUSING or (isinstance(method, str) and explainer.costly)
        engine = make_engine(classifier, images, precision, fuse=many_passes)
        while len(maps) < len(images):
            maps.extend(limit.attempt(next_batch))
    return torch.stack(maps)


def as_tensor(values: object, name: str) -> Tensor:
    """Convert a tensor, an array, or a list of either."""
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor | np.ndarray):
            return torch.stack([as_tensor(value, name) for value in values])
        return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be numbers of one shape: a tensor, an array or a list.") from error


def checked_images(images: Tensor, model: Model) -> Tensor:
    images = as_tensor(images, "images")
    if images.ndim != 4 or not len(images):
        raise InputError(
            f"images must have shape (N, C, H, W), not {tuple(images.shape)}. For one, pass image[None]."
        )
    if not images.is_floating_point():
        raise InputError(f"images must be floats in [0, 1], not {images.dtype}. Divide them by 255.")
    name = model.name or "The model"
    if len(model.mean) not in (1, images.shape[1]):
        raise InputError(
            f"{name} takes {len(model.mean)} channels, first: (N, C, H, W), not {tuple(images.shape)}."
        )
    if (model.name is not None or model.mean.any()) and ((images < -0.01) | (images > 1.01)).any():
        raise InputError(f"images must lie in [0, 1]. Do not normalise them: {name} does that itself.")
    return images


def checked_targets(targets: TargetsLike, count: int) -> list[list[int] | None]:
    """Return the candidate classes of each image. A single number, not in a list, serves them all."""
    if targets is None:
        return [None] * count
    targets = as_tensor(targets, "targets")
    if targets.is_floating_point() or targets.dtype == torch.bool:
        raise InputError(f"targets must be class indices, which are whole numbers, not {targets.dtype}.")
    if targets.ndim == 0:
        targets = targets.expand(count)
    if targets.shape != (count,):
        raise InputError(f"There are {count} images but {targets.numel()} targets. Give one for each image.")
    return [[target] for target in targets.tolist()]


def checked_ids(ids: Sequence[str] | None, images: Tensor) -> list[str]:
    """Return the samples' ids: by default, a hash of each image."""
    if ids is not None and len(ids) != len(images):
        raise InputError(f"There are {len(images)} images but {len(ids)} ids. Give one for each image.")
    return [fingerprint(image) for image in images] if ids is None else [str(name) for name in ids]
