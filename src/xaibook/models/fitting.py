"""Training for any task: the one loop, `fit` with its epochs and validation, and the optimiser Muon."""

import copy
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, Protocol

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer, lr_scheduler
from tqdm import tqdm

from xaibook.errors import XaibookError
from xaibook.seeding import derive_seed, global_seed

Schedule = Literal["one_cycle", "cosine", "plateau"]
Optimiser = Literal["adamw", "muon"]
History = list[dict[str, float]]  # each epoch's validation scores
State = dict[str, Any]  # what a checkpoint keeps: plain values, and objects that have a state dict
GLOBAL_RNG = SimpleNamespace(state_dict=torch.get_rng_state, load_state_dict=torch.set_rng_state)
SNAPSHOT_SECONDS = 20.0
_QUINTIC = [(3.4445, -4.7750, 2.0315)]  # the coefficients of Muon's iteration


class Checkpoints(Protocol):
    """Where a training run keeps its state, so that it can resume. `store.snapshots` provides one."""

    def save(self, step: int, state: State) -> None: ...
    def latest(self) -> tuple[int, State] | None: ...


def save_state(checkpoints: Checkpoints, step: int, state: State) -> None:
    dicts = {name: part.state_dict() for name, part in state.items() if hasattr(part, "state_dict")}
    checkpoints.save(step, state | dicts)


def restore_state(checkpoints: Checkpoints | None, state: State) -> int:
    """Load the latest checkpoint into `state`, and return its step, or 0 if there is none."""
    step, saved = (checkpoints and checkpoints.latest()) or (0, {})
    for name in state.keys() & saved.keys():
        if hasattr(state[name], "load_state_dict"):
            state[name].load_state_dict(saved[name])
        else:
            state[name] = saved[name]
    return step


def warm_up_cosine(ramp: float, elapsed: float, length: float) -> float:
    """Return a learning rate's factor: a warm-up's `ramp`, capped by a cosine that falls over `length`."""
    return min(ramp, (1 + math.cos(math.pi * max(elapsed, 0) / length)) / 2)


def training_loop(
    network: nn.Module,
    optimiser: Optimizer,
    loss: Callable[[int], Tensor],  # of a step, counted from 0
    steps: int,
    label: str,
    checkpoints: Checkpoints | None = None,
    state: State | None = None,
    after_step: Callable[[int], dict[str, float] | None] = lambda done: None,  # scores force a checkpoint
    stop: Callable[[], bool] = lambda: False,
    *,
    lr_factor: Callable[[int], float] | None = None,  # of a step, on the optimiser's first learning rates
    progress: bool = True,
    remedy: str = "Lower its learning rate, `rate`.",  # for a run that diverges
) -> None:
    """Minimise `loss` with gradients clipped to a norm of 1, from the latest checkpoint of `state`."""
    state = state or {}
    peak_lrs = [group["lr"] for group in optimiser.param_groups]
    step = restore_state(checkpoints, state)
    due = time.monotonic() + SNAPSHOT_SECONDS
    with tqdm(desc=f"Training {label}", total=steps, initial=step, unit="step", disable=not progress) as bar:
        while step < steps and not stop():
            if lr_factor:
                for group, peak in zip(optimiser.param_groups, peak_lrs, strict=True):
                    group["lr"] = peak * lr_factor(step)
            optimiser.zero_grad()
            with torch.enable_grad():
                loss(step).backward()
            if not math.isfinite(nn.utils.clip_grad_norm_(network.parameters(), 1.0)):
                raise XaibookError(f"Training {label} diverged at step {step}. {remedy}")
            optimiser.step()
            step += 1
            bar.update()
            with torch.no_grad():
                if scores := after_step(step):
                    bar.set_postfix(scores)
            now = time.monotonic()
            if checkpoints and (scores or now > due):
                save_state(checkpoints, step, state)
                # A large checkpoint takes seconds to write, which must not be most of the run.
                due = time.monotonic() + SNAPSHOT_SECONDS * max(1, (time.monotonic() - now) / 2)
    optimiser.zero_grad()


@dataclass(frozen=True)
class TrainConfig:
    """The hyperparameters of `fit`. AdamW with no weight decay is Adam."""

    epochs: int
    steps: int  # in each epoch
    lr: float
    weight_decay: float
    schedule: Schedule
    monitor: str  # the validation score, higher being better, that picks the epoch to keep
    patience: int | None  # stop after this many epochs without a better one
    target_score: float | None = None  # stop once the score is this high
    optimiser: Optimiser = "adamw"
    warm_up: int = 0  # the epochs before a cosine schedule's peak


def fit(
    network: nn.Module,
    config: TrainConfig,
    loss: Callable[[int], Tensor],
    validate: Callable[[], dict[str, float]],  # gives `config.monitor`, and "loss" for the plateau schedule
    checkpoints: Checkpoints,
    *,
    seed: int,
    label: str,
    progress: bool = True,
    own_lrs: Iterable[
        tuple[nn.Module, float]
    ] = (),  # parts that follow AdamW at a learning rate of their own
) -> History:
    """Train `network`, leave it at its best epoch, and return each epoch's validation scores."""
    steps = config.epochs * config.steps
    if config.optimiser == "muon":
        optimiser: AdamW = Muon(network, config.lr, config.weight_decay)
    else:
        optimiser = AdamW(network.parameters(), config.lr, weight_decay=config.weight_decay, fused=True)
    for part, lr in own_lrs:
        for group in optimiser.param_groups:
            group["params"] = [weight for weight in group["params"] if weight not in {*part.parameters()}]
        optimiser.add_param_group({"params": [*part.parameters()], "lr": lr})
    schedule = _schedule(optimiser, config)
    state: State = {"network": network, "optimiser": optimiser, "schedule": schedule}
    state |= {"history": [], "best": None}

    def seeded_loss(step: int) -> Tensor:
        network.train()
        with global_seed(derive_seed(seed, str(step), "training")):  # so that a resumed run draws the same
            return loss(step)

    def after_step(done: int) -> dict[str, float] | None:
        if config.schedule == "one_cycle" and done < steps:
            schedule.step()
        if done % config.steps:
            return None
        network.eval()
        scores = {"epoch": done // config.steps, **validate()}
        state["history"].append(scores)
        if _epochs_since_best(state["history"], config) == 0:
            state["best"] = copy.deepcopy(network.state_dict())
        if config.schedule != "one_cycle":
            schedule.step(scores["loss"] if config.schedule == "plateau" else None)
        return {config.monitor: scores[config.monitor]}

    def stop() -> bool:
        if not (history := state["history"]):
            return False
        if config.target_score is not None and history[-1][config.monitor] >= config.target_score:
            return True
        return config.patience is not None and _epochs_since_best(history, config) >= config.patience

    training_loop(
        network, optimiser, seeded_loss, steps, label, checkpoints, state, after_step, stop, progress=progress
    )
    network.eval().load_state_dict(state["best"])
    return state["history"]


def _schedule(optimiser: Optimizer, config: TrainConfig) -> Any:  # the plateau's `step` takes a loss
    if config.schedule == "plateau":
        return lr_scheduler.ReduceLROnPlateau(optimiser, factor=0.5, patience=5)
    if config.schedule == "cosine" and (warm_up := config.warm_up):
        length = max(1, config.epochs - warm_up)
        return lr_scheduler.LambdaLR(
            optimiser, lambda epoch: warm_up_cosine((epoch + 1) / (warm_up + 1), epoch - warm_up, length)
        )
    if config.schedule == "cosine":
        return lr_scheduler.CosineAnnealingLR(optimiser, config.epochs)
    steps = config.epochs * config.steps
    peaks = [group["lr"] for group in optimiser.param_groups]
    # torch divides by zero if the warm-up is exactly one step long.
    return lr_scheduler.OneCycleLR(optimiser, peaks, steps, pct_start=0.1 if steps != 10 else 0.2)


def _epochs_since_best(history: History, config: TrainConfig) -> float:
    return len(history) - max(history, key=lambda scores: scores[config.monitor])["epoch"]


class Muon(AdamW):
    r"""Muon (Jordan et al., 2024), with which small transformers learn in far fewer steps than with AdamW.

    A dense layer's weight moves by :math:`0.2 \sqrt{\max(m, n)}\, U V^\top`, where :math:`U S V^\top` is
    its Nesterov momentum as an m by n matrix. Every other parameter follows AdamW.
    The optimisers of torch and timm iterate in bf16, which on many CPUs takes as long as the network's pass.
    """

    def __init__(self, network: nn.Module, lr: float, weight_decay: float) -> None:
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        # The last layer is the classifier, whose rows have no reason to move at right angles.
        matrices = [layer.weight for layer in layers[:-1] if getattr(layer, "groups", 1) == 1]
        rest = [weight for weight in network.parameters() if weight not in {*matrices}]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": rest}]
        super().__init__(groups, lr, weight_decay=weight_decay, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        momentum, _ = group["betas"]
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            # AdamW's loader looks for a step in every state.
            self.state[weight] = self.state[weight] or {"step": torch.zeros(()), "mean": weight * 0}
            mean = self.state[weight]["mean"].lerp_(weight.grad, 1 - momentum)
            matrix = weight.grad.lerp(mean, momentum).flatten(1)
            update = zeropower_via_newtonschulz(matrix, 5, _QUINTIC, dtype=torch.float32)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=0.2 * group["lr"] * max(matrix.shape) ** 0.5)
            weight.grad = None  # so that AdamW passes over it
        super().step()
