import subprocess
import sys

import pytest
import torch
from torch import nn

import xaibook as xb
from xaibook import settings
from xaibook.explainers.catalog import METHODS
from xaibook.metrics.catalog import METRICS, MetricEntry


@pytest.mark.parametrize(("package", "catalogue"), [("explainers", METHODS), ("metrics", METRICS)])
def test_defaults_are_those_of_the_signature(package, catalogue):
    for entry in catalogue.values():
        parameters = settings.declared(settings.import_function(package, entry.function))
        assert entry.defaults == {name: parameter.default for name, parameter in parameters.items()}


def test_defaults_and_direction_need_no_torch():
    code = (
        "import sys; from xaibook.metrics.catalog import METRICS; entry = METRICS['deletion']; "
        "print(entry.defaults['steps'], entry.direction({}), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "20",
        "lower",
        "False",
    ]


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("deletion", {}),
        ("deletion", {"order": "most_first"}),
        ("deletion", {"order": "least_first"}),
        ("insertion", {}),
        ("lif_mif", {}),
        ("road", {}),
        ("confidence_drop", {}),
        ("logit_drop", {}),
        ("logit_drop", {"part": "negative"}),
        ("faithfulness_correlation", {}),
        ("faithfulness_estimate", {}),
        ("pixel_auroc", {}),
        ("pixel_auroc", {"part": "negative"}),
        ("box_iou", {"part": "positive"}),
        ("box_iou", {"part": "negative"}),
    ],
)
def test_the_exact_map_of_a_linear_model_ranks_above_its_opposite(metric, options):
    masks = torch.zeros(2, 16, 16, dtype=torch.bool)
    masks[:, :8] = True
    noise = torch.rand(2, 16, 16, generator=torch.Generator().manual_seed(0))
    weights = torch.where(masks[0], 1.0, -1.0) * (1 + noise[0]) / 50
    linear = nn.Linear(256, 2, bias=False)
    linear.weight.data = torch.stack([weights.flatten(), torch.zeros(256)])
    images = (0.5 + noise[1] / 2).expand(2, 1, 16, 16)
    maps = torch.stack([weights, -weights]) * images[:, 0]
    model = nn.Sequential(nn.Flatten(), linear)
    exact, opposite = xb.score(metric, maps, masks=masks, model=model, images=images, targets=0, **options)
    assert exact != opposite
    assert METRICS[metric].direction(options) == ("higher" if exact > opposite else "lower")


def test_the_other_objects_should_get_negative_evidence_only():
    assert METRICS["pixel_auroc"].direction({"region": "others", "part": "negative"}) == "higher"
    assert METRICS["pixel_auroc"].direction({"region": "others", "part": "positive"}) == "lower"
    assert METRICS["ebpg"].direction({"region": "others"}) == "lower"


def test_the_settings_of_a_callers_metric_do_not_reverse_it():
    assert MetricEntry("", "mine", "own", "higher", (0, 1)).direction({"part": "negative"}) == "higher"
