from dataclasses import replace

import pandas as pd
import pytest
import torch
from helpers import (
    FEW_PASSES,
    NEED_A_VIT,
    corner_mask,
    random_images,
    samples,
    shapley_vit,
    small_cnn,
    small_vit,
)
from PIL import Image

import xaibook as xb
from xaibook import settings
from xaibook.datasets.sample import Category, with_categories
from xaibook.explainers.catalog import METHODS
from xaibook.metrics.catalog import MACHINE_METRICS, METRICS

EVERY_METHOD = [(name, FEW_PASSES.get(name, {})) for name in METHODS]
CHEAPER = {"under_attack": {"steps": 1}, "shapley_agreement": {"permutations": 1}}
REPEATABLE = [(name, CHEAPER.get(name, {})) for name in METRICS if name not in MACHINE_METRICS]


def audit(*arguments, **options):
    return xb.audit(*arguments, progress=False, **options)


def test_the_table_equals_explain_then_score():
    model, data = shapley_vit(), samples(2)
    table = audit(model, EVERY_METHOD, REPEATABLE, data, seed=3)
    assert (
        " ".join(table.columns)
        == "dataset model seed method metric settings sample target value status detail"
    )
    assert len(table) == 2 * len(METHODS) * len(REPEATABLE)
    images = random_images(2)
    assert table.groupby("sample")["target"].first().tolist() == model(images).argmax(1).tolist()
    for method, options in EVERY_METHOD:
        maps = xb.explain(model, images, method, seed=3, ids=["s0", "s1"], **options)
        inputs = {"masks": [corner_mask()] * 2, "model": model, "images": images, "method": (method, options)}
        inputs |= {"seed": 3, "ids": ["s0", "s1"]}
        for metric, given in REPEATABLE:
            found = table[(table["method"] == method) & (table["metric"] == metric)]["value"].tolist()
            expected = xb.score(metric, maps, **inputs, **given)
            assert found == pytest.approx(expected.tolist(), abs=1e-4, nan_ok=True)


def test_scores_do_not_depend_on_batch_size_order_or_the_other_methods():
    def scores(methods, data, batch_size):
        metrics = ["pointing_game", "ebpg", "sparseness", "faithfulness_correlation", "max_sensitivity"]
        table = audit([small_cnn(), small_vit()], methods, metrics, data, batch_size=batch_size)
        return table.sort_values(["model", "method", "metric", "sample"], ignore_index=True)

    expected = scores(EVERY_METHOD, samples(), 5)
    assert (expected.loc[expected["status"] != "not_applicable", "status"] == "ok").mean() > 0.95
    assert set(expected.query("status == 'not_applicable'")["method"]) == set(NEED_A_VIT)
    for batch_size in (1, 2):
        pd.testing.assert_frame_equal(
            scores(EVERY_METHOD[::-1], samples()[::-1], batch_size), expected, atol=1e-4
        )


def test_every_status_is_reported_and_the_rest_of_the_grid_runs(offline):
    def empty(model, images, targets):
        return torch.zeros(1, 16, 16)

    def fragile(model, images, targets):
        if torch.equal(images[0], data[1].image):
            raise RuntimeError("only this one")
        return images

    data = samples(3)
    data[2] = replace(data[2], mask=torch.zeros(16, 16, dtype=torch.bool))
    with pytest.warns(UserWarning, match="Cannot download"):
        table = audit(["resnet18", small_cnn()], ["saliency", "rollout", empty, fragile], "ebpg", data)
    assert table[table["model"] == "resnet18"]["status"].tolist() == ["unavailable"] * 12
    assert table[table["model"] == "Sequential"].groupby("method")["status"].agg(list).to_dict() == {
        "saliency": ["ok", "ok", "no_annotation"],
        "rollout": ["not_applicable", "not_applicable", "no_annotation"],
        "empty": ["degenerate", "degenerate", "no_annotation"],
        "fragile": ["ok", "failed", "no_annotation"],
    }
    assert table[table["status"] == "failed"]["detail"].item() == "RuntimeError: only this one"
    assert (table["value"].notna() == (table["status"] == "ok")).all()
    assert ((table["detail"] == "") == (table["status"] == "ok")).all()


def test_a_corrupt_file_fails_alone(tmp_path):
    Image.effect_noise((16, 16), 50).save(tmp_path / "good.png")
    (tmp_path / "bad.png").write_text("no image")
    table = audit(small_cnn(), "saliency", "sparseness", (str(tmp_path), {"size": 16}))
    assert dict(zip(table["sample"], table["status"], strict=True)) == {"good.png": "ok", "bad.png": "failed"}


def test_samples_of_several_sizes_share_a_run():
    data = [xb.Sample(str(side), random_images(1, side)[0]) for side in (16, 24, 16 + 16)]
    assert audit(small_cnn(), "grad_cam", "sparseness", data)["status"].tolist() == ["ok"] * 3


def test_target_rules():
    model, image = small_cnn(), random_images(1)[0]
    first, second, third, *_ = model(image[None])[0].argsort(descending=True).tolist()
    categories = [Category("weak", (third,), ~corner_mask()), Category("strong", (second,), corner_mask())]
    data = [
        with_categories(xb.Sample("a", image, label=third), categories),
        xb.Sample("b", image, mask=corner_mask()),
    ]
    tables = {
        rule: audit(model, "centre", "ebpg", data, targets=rule) for rule in ("predicted", "label", "present")
    }
    assert [table["target"][0] for table in tables.values()] == [first, third, second]
    assert [table["value"][0] for table in tables.values()] == pytest.approx([1, 1, 0.25])
    assert [table["status"][1] for table in tables.values()] == ["ok", "no_annotation", "no_annotation"]
    assert len({table["settings"][0] for table in tables.values()}) == 3


def test_methods_and_metrics_share_their_passes():
    model, passes = small_vit(), []
    model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    methods = ["saliency", "input_x_gradient", "grad_cam", "grad_cam_pp", "smoothgrad", "vargrad"]
    audit(model, methods, ["pointing_game", "ebpg", "sparseness"], samples(1))
    assert sum(passes) == 1 + 1 + 20  # the gradient, which also gives the prediction; the CAMs; the noise


def test_n_ids_and_the_progress_bar(capsys):
    assert list(xb.audit(small_cnn(), "centre", "ebpg", samples(), n=2)["sample"]) == ["s0", "s1"]
    assert "2/2" in capsys.readouterr().err
    assert list(audit(small_cnn(), "centre", "ebpg", samples(), ids=["s3", "s1"])["sample"]) == ["s3", "s1"]


def test_things_with_one_default_name_stay_apart():
    methods = [lambda m, x, t: x[:, 0], lambda m, x, t: x[:, 1]]
    table = audit([small_cnn(0), small_cnn(1)], methods, "ebpg", samples(1))
    assert not table.duplicated(["model", "method"]).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": "resnet5O"}, "Unknown model"),
        ({"methods": []}, "at least one method"),
        ({"methods": [("saliency", lambda m, x, t: x)]}, "another name"),
        ({"methods": [("smoothgrad", {"smaples": 2})]}, "Did you mean 'samples'"),
        ({"methods": [("grad_cam", {"layer": torch.nn.ReLU()})]}, "by its name"),
        ({"data": samples(1) * 2}, "same id"),
        ({"data": random_images()}, "sequence of Sample"),
        ({"n": 0}, "at least 1"),
        ({"ids": ["x"]}, "no sample 'x'"),
        ({"targets": "true"}, "one of predicted"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, message):
    with pytest.raises(xb.XaibookError, match=message):
        audit(
            **{"models": small_cnn(), "methods": "centre", "metrics": "ebpg", "data": samples()} | arguments
        )


def test_a_changed_default_needs_a_new_version():
    """Keys hold only the settings that differ from the defaults, so defaults are part of a version."""
    found, removal = {}, {"fill": "mean", "unit": "pixel", "transform": "signed"}
    for package, catalog in (("explainers", METHODS), ("metrics", METRICS)):
        for name, entry in catalog.items():
            if declared := settings.declared(settings.import_function(package, entry.function)):
                found[name, entry.version] = {key: each.default for key, each in declared.items()}
    assert found == {
        ("input_x_gradient", 1): {"baseline": "black"},
        ("integrated_gradients", 1): {"steps": 50, "baseline": "mean"},
        ("smoothgrad", 1): {"samples": 20, "noise": 1.0, "absolute": False},
        ("vargrad", 1): {"samples": 20, "noise": 1.0},
        ("gradient_shap", 1): {"samples": 20, "baseline": "mean"},
        ("grad_cam", 1): {"layer": None, "layout": None, "pool": None},
        ("grad_cam_pp", 1): {"layer": None, "layout": None, "clamp": 0.0},
        ("occlusion", 1): {"window": 15, "stride": 8, "fill": "mean"},
        ("rise", 1): {
            "masks": 500,
            "grid": 8,
            "keep": 0.5,
            "fill": "mean",
            "shift": True,
            "divisor": "expected",
        },
        ("lime", 1): {"samples": 100, "cell": 16, "fill": "mean"},
        ("rollout", 1): {"blocks": None, "pool": None},
        ("attn_lrp", 1): {"gamma": 0.25, "variant": "attn"},
        ("bicam", 1): {"temperature": 2.0, "blocks": None, "detach": True, "signed": True},
        ("vit_shapley", 1): {"permutations": None},
        ("shapley_agreement", 1): {"permutations": 50},
        ("pixel_auroc", 1): {"part": "signed", "region": "auto", "against": "rest"},
        ("logit_drop", 1): {
            "part": "positive",
            "share": 1.0,
            "at_random": False,
            "fill": "mean",
            "unit": "pixel",
        },
        ("under_attack", 1): {"attack": "pgd", "read": "pnr", "steps": None, "scrambled": False},
        ("input", 1): {"pool": None},
        ("mask_iou", 1): {"threshold": 0.5, "region": "auto"},
        **{
            (f"box_{name}", 1): {"threshold": 0.5, "part": "signed", "region": "auto"}
            for name in ("iou", "f1", "precision", "recall", "accuracy")
        },
        ("confidence_drop", 1): {"share": 0.1, "fill": "mean"},
        ("pointing_game", 1): {"region": "auto"},
        ("deletion", 1): {"steps": 20, "order": "most_first", "remainder": "spread"} | removal,
        ("insertion", 1): {"steps": 20, "remainder": "spread"} | removal,
        ("lif_mif", 1): {"steps": 20} | removal,
        ("road", 1): {"steps": 4, "noise": 0.01, "transform": "signed"},
        ("faithfulness_correlation", 1): {"runs": 20, "subset": None} | removal,
        ("faithfulness_estimate", 1): {"steps": 28} | removal,
        ("max_sensitivity", 1): {"samples": 3, "radius": 0.2, "transform": "signed"},
        ("stability", 1): {"samples": 5, "rotation": 15, "shift": 3, "noise": 0.02, "pixels": "all"},
        ("ebpg", 1): {"region": "auto", "scale": "none"},
    }
