"""The one training loop. It knows nothing of the task: the caller gives a step's loss and a validation."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler
from tqdm import tqdm

from xaibook.errors import XaibookError
from xaibook.models.muon import Muon
from xaibook.models.snapshots import Snapshots
from xaibook.seeding import derive_seed, global_seed

Schedule = Literal["one_cycle", "cosine", "plateau"]
Optimiser = Literal["adamw", "muon"]
SNAPSHOT_SECONDS = 20.0


@dataclass(frozen=True)
class Course:
    """How long and how fast to train. AdamW with no `decay` is Adam."""

    epochs: int
    steps: int  # in each epoch
    rate: float
    decay: float
    schedule: Schedule
    monitor: str  # the validation score, higher being better, that picks the epoch to keep
    patience: int | None  # stop after this many epochs without a better one
    enough: float | None = None  # stop once the score is this high
    optimiser: Optimiser = "adamw"
    warm_up: int = 0  # the epochs in which a cosine schedule first rises from 0


def fit(
    network: nn.Module,
    course: Course,
    loss: Callable[[int], Tensor],
    validate: Callable[[], dict[str, float]],
    snapshots: Snapshots,
    *,
    seed: int,
    label: str,
    progress: bool = True,
) -> list[dict[str, float]]:
    """Train `network`, leave it at its best epoch, and return each epoch's validation scores.

    `loss(step)` runs under a seed of its own, so a resumed run repeats an unbroken one exactly. `validate`
    returns `course.monitor`, and also "loss" for the plateau schedule. Gradients are clipped to a norm of 1.
    """
    optimiser = _optimiser(network, course)
    schedule = _schedule(optimiser, course)
    parts: dict[str, Any] = {"network": network, "optimiser": optimiser, "schedule": schedule}
    step, state = snapshots.latest() or (0, {"history": [], "best": None})
    for name in parts.keys() & state.keys():
        parts[name].load_state_dict(state[name])
    history, best, due = state["history"], state["best"], next_snapshot_time()

    total = course.epochs * course.steps
    with tqdm(desc=f"Training {label}", total=total, initial=step, unit="step", disable=not progress) as bar:
        while step < total and not _done(history, course):
            network.train()
            with global_seed(derive_seed(seed, str(step), "training")), torch.enable_grad():
                value = loss(step)
                optimiser.zero_grad()
                value.backward()
            if not math.isfinite(nn.utils.clip_grad_norm_(network.parameters(), 1.0)):
                raise XaibookError(f"Training {label} diverged at step {step}. Lower its rate.")
            optimiser.step()
            step += 1
            bar.update()
            if course.schedule == "one_cycle" and step < total:
                schedule.step()
            if step % course.steps == 0:
                network.eval()
                with torch.no_grad():
                    history.append({"epoch": step // course.steps, **validate()})
                bar.set_postfix({course.monitor: f"{history[-1][course.monitor]:.3f}"})
                if _best_epoch(history, course) == len(history):
                    best = copy.deepcopy(network.state_dict())
                if course.schedule != "one_cycle":
                    schedule.step(*([history[-1]["loss"]] if course.schedule == "plateau" else []))
            if step % course.steps == 0 or time.monotonic() > due:
                began = time.monotonic()
                states = {name: part.state_dict() for name, part in parts.items()}
                snapshots.save(step, states | {"history": history, "best": best})
                due = next_snapshot_time(time.monotonic() - began)
    network.load_state_dict(best)
    network.eval()
    return history


def next_snapshot_time(writing_took: float = 0) -> float:
    """Say when the next checkpoint is due. A large one takes seconds, which must not be most of the run."""
    return time.monotonic() + SNAPSHOT_SECONDS * max(1, writing_took / 2)


def _optimiser(network: nn.Module, course: Course) -> torch.optim.Optimizer:
    if course.optimiser == "muon":
        return Muon(network, course.rate, course.decay)
    return torch.optim.AdamW(network.parameters(), course.rate, weight_decay=course.decay, fused=True)


def _schedule(optimiser: torch.optim.Optimizer, course: Course) -> Any:
    if course.schedule == "plateau":
        return lr_scheduler.ReduceLROnPlateau(optimiser, factor=0.5, patience=5)
    if course.schedule == "cosine" and course.warm_up:
        return lr_scheduler.LambdaLR(optimiser, lambda epoch: _warmed_cosine(epoch, course))
    if course.schedule == "cosine":
        return lr_scheduler.CosineAnnealingLR(optimiser, course.epochs)
    total = course.epochs * course.steps
    # torch divides by zero if the warm-up is exactly one step long.
    return lr_scheduler.OneCycleLR(optimiser, course.rate, total, pct_start=0.1 if total != 10 else 0.2)


def _warmed_cosine(epoch: int, course: Course) -> float:
    if epoch < course.warm_up:
        return epoch / course.warm_up
    return (1 + math.cos(math.pi * (epoch - course.warm_up) / max(1, course.epochs - course.warm_up))) / 2


def _best_epoch(history: list[dict[str, float]], course: Course) -> int:
    return int(max(history, key=lambda scores: scores[course.monitor])["epoch"])


def _done(history: list[dict[str, float]], course: Course) -> bool:
    if history and course.enough is not None and history[-1][course.monitor] >= course.enough:
        return True
    if not history or course.patience is None:
        return False
    return len(history) - _best_epoch(history, course) >= course.patience
