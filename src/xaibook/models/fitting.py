"""The one training loop. It knows nothing of the task: the caller gives a step's loss and a validation."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler
from tqdm import tqdm

from xaibook.errors import XaibookError
from xaibook.models.muon import Muon
from xaibook.seeding import derive_seed, global_seed

Schedule = Literal["one_cycle", "cosine", "plateau"]
Optimiser = Literal["adamw", "muon"]
SNAPSHOT_SECONDS = 20.0


class Checkpoints(Protocol):
    """Where a training run keeps its state, so that it can resume. `store.snapshots` provides one."""

    def save(self, step: int, state: dict[str, Any]) -> None: ...

    def latest(self) -> tuple[int, dict[str, Any]] | None: ...


@dataclass(frozen=True)
class TrainConfig:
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
    config: TrainConfig,
    loss: Callable[[int], Tensor],
    validate: Callable[[], dict[str, float]],
    snapshots: Checkpoints,
    *,
    seed: int,
    label: str,
    progress: bool = True,
) -> list[dict[str, float]]:
    """Train `network`, leave it at its best epoch, and return each epoch's validation scores.

    `loss(step)` runs under a seed of its own, so a resumed run repeats an unbroken one exactly. `validate`
    returns `config.monitor`, and also "loss" for the plateau schedule. Gradients are clipped to a norm of 1.
    """
    optimiser = _optimiser(network, config)
    schedule = _schedule(optimiser, config)
    parts: dict[str, Any] = {"network": network, "optimiser": optimiser, "schedule": schedule}
    step, state = snapshots.latest() or (0, {"history": [], "best": None})
    for name in parts.keys() & state.keys():
        parts[name].load_state_dict(state[name])
    history, best, due = state["history"], state["best"], next_snapshot_time()

    total = config.epochs * config.steps
    with tqdm(desc=f"Training {label}", total=total, initial=step, unit="step", disable=not progress) as bar:
        while step < total and not _done(history, config):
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
            if config.schedule == "one_cycle" and step < total:
                schedule.step()
            if step % config.steps == 0:
                network.eval()
                with torch.no_grad():
                    history.append({"epoch": step // config.steps, **validate()})
                bar.set_postfix({config.monitor: f"{history[-1][config.monitor]:.3f}"})
                if _best_epoch(history, config) == len(history):
                    best = copy.deepcopy(network.state_dict())
                if config.schedule != "one_cycle":
                    schedule.step(*([history[-1]["loss"]] if config.schedule == "plateau" else []))
            if step % config.steps == 0 or time.monotonic() > due:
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


def _optimiser(network: nn.Module, config: TrainConfig) -> torch.optim.Optimizer:
    if config.optimiser == "muon":
        return Muon(network, config.rate, config.decay)
    return torch.optim.AdamW(network.parameters(), config.rate, weight_decay=config.decay, fused=True)


def _schedule(optimiser: torch.optim.Optimizer, config: TrainConfig) -> Any:
    if config.schedule == "plateau":
        return lr_scheduler.ReduceLROnPlateau(optimiser, factor=0.5, patience=5)
    if config.schedule == "cosine" and config.warm_up:
        return lr_scheduler.LambdaLR(optimiser, lambda epoch: _warmed_cosine(epoch, config))
    if config.schedule == "cosine":
        return lr_scheduler.CosineAnnealingLR(optimiser, config.epochs)
    total = config.epochs * config.steps
    # torch divides by zero if the warm-up is exactly one step long.
    return lr_scheduler.OneCycleLR(optimiser, config.rate, total, pct_start=0.1 if total != 10 else 0.2)


def _warmed_cosine(epoch: int, config: TrainConfig) -> float:
    if epoch < config.warm_up:
        return epoch / config.warm_up
    return (1 + math.cos(math.pi * (epoch - config.warm_up) / max(1, config.epochs - config.warm_up))) / 2


def _best_epoch(history: list[dict[str, float]], config: TrainConfig) -> int:
    return int(max(history, key=lambda scores: scores[config.monitor])["epoch"])


def _done(history: list[dict[str, float]], config: TrainConfig) -> bool:
    if history and config.enough is not None and history[-1][config.monitor] >= config.enough:
        return True
    if not history or config.patience is None:
        return False
    return len(history) - _best_epoch(history, config) >= config.patience
