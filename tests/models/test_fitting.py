from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import get_cosine_schedule_with_warmup

import xaibook as xb
from xaibook.datasets.sample import Dataset
from xaibook.experiments.classifying import augmented, train_classifier
from xaibook.models import fitting
from xaibook.models.fitting import TrainConfig, fit
from xaibook.store.snapshots import Snapshots


def regression(key, schedule="one_cycle", *, stop_at=None, scores=None, patience=None, epochs=4, target=None):
    """Fits y = 3x, with dropout and random batches. Returns the network, its history and the steps run."""
    torch.manual_seed(0)
    network, steps = nn.Sequential(nn.Dropout(0.1), nn.Linear(1, 1)), []

    def loss(step):
        if step == stop_at:
            raise KeyboardInterrupt
        steps.append(step)
        x = torch.randn(32, 1)
        return (network(x) - 3 * x).square().mean()

    def validate():
        weight = network[1].weight.item()
        score = scores.pop(0) if scores else -abs(weight - 3)
        return {"score": score, "loss": -score, "weight": weight}

    config = TrainConfig(epochs, 25, 0.1, 0.0, schedule, "score", patience, target)
    history = fit(network, config, loss, validate, Snapshots(key), seed=1, label="", progress=False)
    return network, history, steps


@pytest.mark.parametrize("schedule", ["one_cycle", "cosine", "plateau"])
def test_a_resumed_run_repeats_an_unbroken_one_exactly(monkeypatch, schedule):
    unbroken, history, _ = regression("unbroken", schedule)
    assert unbroken[1].weight.item() == pytest.approx(2.7, abs=0.3)  # dropout shrinks it by a tenth
    monkeypatch.setattr(fitting, "SNAPSHOT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        regression("broken", schedule, stop_at=37)
    resumed, its_history, steps = regression("broken", schedule)
    assert steps == list(range(37, 100))
    assert its_history == history
    assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_it_stops_early_and_keeps_the_best_epoch():
    network, history, steps = regression("a", scores=[0.1, 0.5, 0.4, 0.5, 0.9], patience=2, epochs=9)
    assert (len(history), len(steps)) == (4, 100)
    assert network[1].weight.item() == history[1]["weight"] != history[3]["weight"]
    assert not network.training


def test_it_stops_at_the_first_score_that_meets_the_target():
    _, history, steps = regression("a", scores=[0.1, 0.5, 0.9], target=0.5)
    assert (len(history), len(steps)) == (2, 50)


def weights_under_a_constant_gradient(epochs, warm_up):
    """Adam then moves the weight by exactly the learning rate, at each epoch's one step."""
    network = nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(network.weight)
    config = TrainConfig(epochs, 1, 1.0, 0.0, "cosine", "weight", None, warm_up=warm_up)

    def validate():
        return {"weight": network.weight.item()}

    history = fit(network, config, lambda _: -network.weight.sum(), validate, Snapshots(), seed=0, label="")
    return torch.tensor([0, *(scores["weight"] for scores in history)], dtype=torch.double)


def test_one_epoch_of_warm_up_changes_the_weights():
    assert weights_under_a_constant_gradient(1, 10)[1].item() == pytest.approx(1 / 11)


def test_the_warm_up_and_cosine_are_those_of_transformers_without_their_first_zero():
    theirs = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)], 1.0), 11, 51).lr_lambdas[0]
    rates = weights_under_a_constant_gradient(50, 10).diff().tolist()
    assert rates == pytest.approx([theirs(epoch) for epoch in range(1, 51)])


def test_a_diverged_run_says_so_and_progress_shows(capsys):
    network, config = nn.Linear(1, 1), TrainConfig(1, 10, 0.1, 0.0, "one_cycle", "score", None)
    with pytest.raises(xb.XaibookError, match="diverged at step 3"):
        fit(
            network,
            config,
            lambda step: network.bias.sum() / (3 - step),
            dict,
            Snapshots(),
            seed=0,
            label="a line",
        )
    assert "Training a line" in capsys.readouterr().err


@pytest.mark.parametrize(("balance", "rare_share"), [("draws", 1 / 4), ("both", 1 / 4), ("loss", 1 / 82)])
def test_how_often_a_rare_class_is_drawn(balance, rare_share):
    labels, drawn = {str(number): int(number < 2) for number in range(164)}, Counter()

    def sample(name):
        return xb.Sample(name, torch.full((1, 2, 2), float(labels[name])), labels[name])

    def count(network, inputs):
        drawn.update(inputs[0].mean((1, 2, 3)).round().tolist() if network.training else [])

    network, data = (
        nn.Sequential(nn.Flatten(), nn.Linear(4, 2)),
        Dataset("", list(labels), sample, labels=labels),
    )
    network.register_forward_pre_hook(count)
    options = {"steps": 82, "rate": 0.1, "balance": balance}
    history = train_classifier(network, data, data, Snapshots(), 0, "", False, **options)
    assert drawn[1] / drawn.total() == pytest.approx(rare_share, rel=0.1)  # 81 ** 0.25 = 3
    assert history[0]["balanced_accuracy"] == 1


@pytest.mark.parametrize(("balance", "share"), [("draws", 1 / 4), ("both", 1 / 2), ("loss", 1 / 2)])
def test_class_weights_give_a_rare_class_half_of_the_loss(balance, share):
    """The images are all alike, so the best answer is each class's share of the weight."""
    labels = {str(number): int(number < 2) for number in range(164)}
    data = Dataset(
        "", list(labels), lambda name: xb.Sample(name, torch.zeros(1, 1, 1), labels[name]), labels=labels
    )
    network = nn.Sequential(nn.Flatten(), nn.Linear(1, 2))
    options = {"steps": 60, "batch": 164, "rate": 0.2, "decay": 0, "balance": balance, "augment": "none"}
    train_classifier(network, data, data, Snapshots(), 0, "", False, **options)
    assert network(torch.zeros(1, 1)).softmax(1)[0, 1].item() == pytest.approx(share, abs=0.04)


@pytest.mark.parametrize("schedule", ["one_cycle", "cosine"])
@pytest.mark.parametrize("optimiser", ["adamw", "muon"])
def test_a_part_can_have_a_learning_rate_of_its_own(schedule, optimiser):
    """Under a constant gradient, Adam moves a weight by the sum of its learning rates."""
    network = nn.ModuleList(nn.Linear(1, 1) for _ in range(3))
    before = [layer.weight.item() for layer in network]
    config = TrainConfig(1, 20, 0.1, 0, schedule, "score", None, optimiser=optimiser)

    def loss(step):
        return sum(layer.weight.sum() for layer in network)

    fit(
        network,
        config,
        loss,
        lambda: {"score": 0},
        Snapshots(),
        seed=0,
        label="",
        own_lrs=[(network[0], 0.01)],
    )
    own, _, usual = (start - layer.weight.item() for start, layer in zip(before, network, strict=True))
    assert own / usual == pytest.approx(0.1, rel=1e-3)


@pytest.mark.parametrize("native", [True, False])
def test_a_gpu_that_only_emulates_bf16_trains_in_fp32(monkeypatch, native):
    class OnCuda(nn.Linear):
        def parameters(self):
            return iter([SimpleNamespace(device=torch.device("cuda"))])

    def autocast(device, dtype):
        raise StopIteration(True)

    def stacked(images, device):
        raise StopIteration(False)

    monkeypatch.setattr(
        "torch.cuda.is_bf16_supported", lambda including_emulation=True: native or including_emulation
    )
    monkeypatch.setattr("xaibook.experiments.classifying.predict", lambda *_: torch.zeros(1, 1))
    monkeypatch.setattr("xaibook.experiments.classifying.fit", lambda _, __, loss, *given, **named: loss(0))
    monkeypatch.setattr("torch.autocast", autocast)
    monkeypatch.setattr("xaibook.experiments.classifying._stacked", stacked)
    data = Dataset("", ["a"], lambda name: xb.Sample(name, torch.zeros(1, 2, 2), 0), labels={"a": 0})
    with pytest.raises(StopIteration) as asked:
        train_classifier(OnCuda(4, 1), data, data, Snapshots(), 0, "", False, mixed_precision=True)
    assert asked.value.value == native


def test_augmentation_reaches_all_eight_symmetries_and_adds_noise_at_its_rate():
    image = torch.tensor([[[0.0, 0.4], [0.6, 1.0]]]).repeat_interleave(2, 1).repeat_interleave(2, 2)
    for boost, noisy in ((1, 0.3), (2, 0.6)):
        copies = [augmented(image, boost) for _ in range(1000)]
        clean = [tuple(each.flatten().tolist()) for each in copies if len(each.unique()) == 4]
        assert 1 - len(clean) / 1000 == pytest.approx(noisy, abs=0.05)
        assert len(set(clean)) == (8 if boost == 1 else 3)  # doubled, it always turns and always flips twice
        assert all(0 <= each.min() <= each.max() <= 1 for each in copies)
