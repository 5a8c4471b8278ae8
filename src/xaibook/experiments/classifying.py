"""Training a classifier on a data set: its batches, its augmentation and its validation."""

import math
from contextlib import nullcontext
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from xaibook.datasets.sample import Dataset, keeping_resized
from xaibook.models.devices import fast_in_bf16
from xaibook.models.fitting import Checkpoints, History, Optimiser, Schedule, TrainConfig, fit
from xaibook.seeding import derive_seed

Augment = Literal["none", "even", "rare_doubled"]
RARE = 1000  # a class with fewer training images than this


def train_classifier(
    network: nn.Module,
    train: Dataset,
    val: Dataset,
    snapshots: Checkpoints,
    seed: int,
    label: str,
    progress: bool,
    *,
    epochs: int = 1,
    steps: int | None = None,
    batch: int = 32,
    optimiser: Optimiser = "adamw",
    rate: float = 1e-3,
    decay: float = 0.05,
    schedule: Schedule = "one_cycle",
    balance: Literal["draws", "loss", "both"] = "draws",
    augment: Augment = "even",
    monitor: Literal["balanced_accuracy", "f1_macro"] = "balanced_accuracy",
    patience: int | None = None,
    enough: float | None = None,
    val_per_class: int | None = None,
    mixed_precision: bool = False,
) -> History:
    """Minimise the cross-entropy, keep the best epoch, and return each epoch's validation scores.

    Args:
        network: The classifier, which is trained in place on its own device.
        train, val: The training and validation images.
        snapshots: Where checkpoints are kept.
        seed: It fixes the batches, the augmentation and the dropout.
        label, progress: The progress bar's title, and whether to show it.
        epochs: The most epochs. Each ends with a validation of the loss, balanced accuracy and macro F1.
        steps: The steps of an epoch; by default, one pass through the images.
        batch: The images of a step.
        optimiser: "adamw", or "muon" (Jordan et al., 2024), which suits small transformers.
        rate, decay: The learning rate, or its peak, and the weight decay.
        schedule: "one_cycle" with 10% of warm-up; "cosine"; or "plateau", which halves the learning rate
            when the validation loss has stalled for five epochs.
        balance: "draws" draws each class in proportion to the fourth root of its count. "loss" takes each
            image once an epoch, and weighs its loss by the inverse of its class's count. "both" draws like
            the first, and weighs by the inverse of a class's share of the draws. That gives each class the
            same total weight, as "loss" does, but shows the rare ones often enough for a short run.
        augment: "even" turns an image with probability 0.7, flips it each way with 0.5 and adds noise of sd
            0.05 with 0.3. "rare_doubled" doubles these for classes of under 1,000 images.
        monitor: The validation score that picks the epoch.
        patience: Stop after this many epochs without a better score.
        enough: The target score. Training stops there, which brings several networks to one level.
        val_per_class: Validate on at most this many images of each class.
        mixed_precision: Train in bf16 on a CUDA device or a CPU that has it.
    """
    from sklearn.metrics import f1_score, recall_score  # slow to import, and every audit imports this module

    device = next(network.parameters()).device
    labels = torch.tensor(train.all_labels())
    train = keeping_resized(train)
    val = keeping_resized(_at_most(val, val_per_class))
    in_bf16 = mixed_precision and fast_in_bf16(device)
    counts = labels.bincount(minlength=predict(network.eval(), val[:1]).shape[1]).clamp(min=1)
    drawn = counts if balance == "loss" else counts**0.25
    weights = None if balance == "draws" else (drawn.sum() / (len(counts) * drawn)).to(device)
    steps = steps or math.ceil(len(train) / batch)

    @lru_cache(maxsize=1)
    def order(epoch: int) -> Tensor:
        generator = torch.Generator().manual_seed(derive_seed(seed, str(epoch), "order"))
        if balance != "loss":
            return torch.multinomial(counts[labels] ** -0.75, steps * batch, True, generator=generator)
        passes = math.ceil(steps * batch / len(labels))
        return torch.cat([torch.randperm(len(labels), generator=generator) for _ in range(passes)])

    def loss(step: int) -> Tensor:
        epoch, place = divmod(step, steps)
        chosen = order(epoch)[place * batch : (place + 1) * batch]
        rare = (counts[labels[chosen]] < RARE) & (augment == "rare_doubled")
        images = [sample.image for sample in train.take(chosen.tolist())]
        if augment != "none":
            images = list(map(augmented, images, torch.where(rare, 2, 1).tolist()))
        with torch.autocast(device.type, torch.bfloat16) if in_bf16 else nullcontext():
            return cross_entropy(network(_stacked(images, device)), labels[chosen].to(device), weights)

    def validate() -> dict[str, float]:
        logits = predict(network, val)
        truth = torch.tensor(val.all_labels())
        scoring = {"labels": truth.unique().tolist(), "average": "macro", "zero_division": 0}
        return {
            "loss": cross_entropy(logits, truth, None if weights is None else weights.cpu()).item(),
            "balanced_accuracy": float(recall_score(truth, logits.argmax(1), **scoring)),
            "f1_macro": float(f1_score(truth, logits.argmax(1), **scoring)),
        }

    network.to(memory_format=torch.channels_last)
    config = TrainConfig(epochs, steps, rate, decay, schedule, monitor, patience, enough, optimiser)
    return fit(network, config, loss, validate, snapshots, seed=seed, label=label, progress=progress)


def augmented(image: Tensor, boost: float = 1.0) -> Tensor:
    """Turn, flip and add noise at random. `boost` multiplies the probability of each."""
    turn, across, down, noise = (torch.rand(4) < boost * torch.tensor([0.7, 0.5, 0.5, 0.3])).tolist()
    image = image.rot90(int(torch.randint(1, 4, ())) if turn else 0, (1, 2))
    image = image.flip([axis for axis, flipped in ((2, across), (1, down)) if flipped])
    return (image + 0.05 * torch.randn_like(image)).clamp(0, 1) if noise else image


@torch.no_grad()
def predict(network: nn.Module, data: Dataset) -> Tensor:
    """Return the logits of every sample, on the CPU."""
    device = next(network.parameters()).device
    batches = ([sample.image for sample in batch] for batch in data.batches(32))
    return torch.cat([network(_stacked(images, device)).float().cpu() for images in batches])


def _stacked(images: list[Tensor], device: torch.device) -> Tensor:
    return torch.stack(images).to(device, memory_format=torch.channels_last)


def _at_most(data: Dataset, per_class: int | None) -> Dataset:
    by_class: dict[int, list[str]] = {}
    for name, label in zip(data.ids, data.all_labels(), strict=True):
        by_class.setdefault(label, []).append(name)
    return data.only([name for names in by_class.values() for name in names[:per_class]])
