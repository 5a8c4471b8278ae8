"""`xaibook audit`, on a network whose answer is known to come from one bright square."""

import csv
import gc
import html.parser
import os
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, run, small_vit
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import xaibook as xb
from xaibook.datasets.images import image_tensor
from xaibook.models.model import Model
from xaibook.own.findings import Findings
from xaibook.own.outputs import as_literal
from xaibook.report import Scores
from xaibook.store.table import COLUMNS

NET = '''
import torch
from torch import nn

def build():
    """Class 0 is the amount of red. The green square has stronger edges, and counts for nothing."""
    pooled = [nn.Conv2d(3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    network = nn.Sequential(*pooled, nn.Linear(2, 2))
    weights = [[[1, 0, 0], [0, 0, 0]], [-0.3, 0], [[300, 0], [0, 0]], [0, 0]]
    for weight, values in zip(network.parameters(), weights):
        weight.data = torch.tensor(values).float().view_as(weight)
    return network
'''
CHEAP = {"methods": "saliency", "metrics": "ebpg", "progress": False}


def red_detector():
    exec(NET, namespace := {})
    return namespace["build"]()


def scene(seed):
    draws = np.random.default_rng(seed)
    pixels, mask = draws.integers(0, 40, (16, 16, 3), np.uint8), np.zeros((16, 16), bool)
    (top, left), flip = draws.integers(0, 4, 2) * [4, 1], (-1) ** seed
    mask[top : top + 4, left : left + 4] = True
    pixels[mask, 0], pixels[mask[:, ::-1], 1] = 120, 255
    return pixels[:, ::flip], mask[:, ::flip]


def make_files(folder, names):
    for seed, name in enumerate(names):
        for kind, pixels in zip(("images", "masks"), scene(seed), strict=True):
            (folder / kind / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / kind / name)
    return {"data": folder / "images", "masks": folder / "masks"}


def numbered(count):
    return [f"{index}.png" for index in range(count)]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_the_command_finds_what_is_known_and_lists_what_it_skipped(tmp_path):
    make_files(tmp_path, numbered(12))
    (tmp_path / "net.py").write_text(NET)
    for name, content in {"cut.png": (tmp_path / "images/0.png").read_bytes()[:90], "Thumbs.db": b""}.items():
        (tmp_path / "images" / name).write_bytes(content)
    # On 16 pixels a blur removes little, so even a perfect map leads by little.
    options = ["--masks", "masks", "--out", "out", "--least-effect", "0.001"]
    done = run("audit", "net:build", "images", *options, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    for words in ("Expected time: about", "\nUse ", "Files skipped: 1", "could not be read: 1"):
        assert words in done.stdout
    table = pd.read_csv(tmp_path / "out/scores.csv")
    assert list(table) == list(COLUMNS)
    assert table.query("status == 'failed'")["sample"].tolist() == ["cut.png"]
    assert table.query("method == 'saliency' and metric == 'ebpg'")["value"].tolist() == [1] * 12
    page = Page(tmp_path / "out/report.html")
    for words in ("Cannot read cut.png", "Thumbs.db", "Best (lead", "Worst (lead", "Randomised weights"):
        assert words in page.text
    links = [value for name, value in page.attributes if name in ("src", "href")]
    assert len(links) > 30
    assert all(link.startswith("data:") for link in links)


def test_too_few_images_and_copies_of_them_give_no_verdict(tmp_path):
    files = make_files(tmp_path, numbered(5))
    for folder in files.values():
        for path in list(folder.iterdir()):
            for copy in "ab":
                path.with_stem(path.stem + copy).write_bytes(path.read_bytes())
    found = xb.audit_report(red_detector(), **files, **CHEAP)
    assert found.finding.startswith("There are too few images to tell: 5 could be scored")
    assert found.table["sample"].nunique() == 15


def test_a_method_that_ignores_the_model_is_not_recommended(tmp_path):
    def noise(model, images, targets):
        return torch.rand_like(images)

    def redness(model, images, targets):
        return images[:, 0] ** 4

    files = make_files(tmp_path, numbered(12)) | {"least_effect": 0, "progress": False}
    finding = xb.audit_report(red_detector(), methods=[noise, redness], **files).finding
    assert finding.startswith("No method can be recommended: those that beat the controls")
    assert "noise does not qualify: it is not shown to beat the controls" in finding
    assert "redness does not qualify: it gives much the same map at random weights" in finding


def test_the_direction_of_a_metric_is_that_of_its_scores(tmp_path):
    given = make_files(tmp_path, numbered(12)) | CHEAP | {"metrics": [("deletion", {"order": "least_first"})]}
    found = xb.audit_report(red_detector(), **given, least_effect=0)
    better = Scores(found.table, "deletion", order="least_first").entry.better
    caption = found.sections["Against the controls"].caption
    assert caption.endswith(f"comparisons. {better.capitalize()} is better.")
    # Saliency ranks the red square first, so removing it last keeps the probability high.
    assert found.finding.startswith("Use Saliency") == (better == "higher")


def test_names_and_formats_change_no_score(tmp_path):
    def scores(folder, names):
        files = make_files(tmp_path / folder, names)
        found = xb.audit_report(red_detector(), **files, methods="smoothgrad", metrics="ebpg", progress=False)
        return found.table.set_index("sample").loc[names, "value"].tolist()

    assert scores("real", ["z 猫.TIF", "sub/a.bmp"]) == scores("clean", numbered(2))


def test_names_stay_text(tmp_path):
    names = [
        "=cmd|' calc'!A0.png",
        "<img src=x onerror=alert(1)>/@a $x^$.png",
        "-1;=2+2.png",
        "<script>/é.png",
    ]
    files = make_files(tmp_path, names)
    (files["data"] / "<script>alert(1).txt").touch()
    (files["data"] / os.fsdecode(b"caf\xe9.jpg")).touch()
    xb.audit_report(red_detector(), out=tmp_path / "out", **files, **CHEAP)
    page = Page(tmp_path / "out/report.html")
    assert "script" not in page.tags
    assert not any(name.startswith("on") for name, _ in page.attributes)
    assert all(name in page.text for name in [*names, "<script>alert(1).txt"])
    for separator in ",;":
        with (tmp_path / "out/scores.csv").open(encoding="utf-8-sig", newline="") as file:
            cells = {cell for row in csv.reader(file, delimiter=separator) for cell in row}
        assert not any(cell.startswith(("=", "@", "+", "-1;")) for cell in cells)
        assert any("'=cmd" in cell for cell in cells)


@given(st.text("=+-@; \t\r'a\"", max_size=6))
def test_escaping_only_adds_apostrophes_and_leaves_no_formula(cell):
    assert as_literal(cell).replace("'", "") == cell.replace("'", "")
    assert not any(part.strip().startswith(tuple("=+-@")) for part in as_literal(cell).split(";"))


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_an_existing_folder_is_whole_after_a_failure_and_keeps_other_files(tmp_path, monkeypatch, failure):
    def half_written(table, path):
        path.write_text("half")
        raise failure

    def contents():
        return {path.name: path.read_bytes() for path in out.iterdir()}

    files, out = make_files(tmp_path, numbered(2)), tmp_path / "out"
    xb.audit_report(red_detector(), out=out, **files, **CHEAP)
    (out / "mine.txt").write_text("old")
    before = contents()
    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr("xaibook.own.outputs.write_csv", half_written)
        xb.audit_report(red_detector(), out=out, **files, **CHEAP, seed=1)
    assert contents() == before
    xb.audit_report(red_detector(), out=out, **files, **CHEAP, seed=1)
    assert [name for name, content in contents().items() if content == before[name]] == ["mine.txt"]


def test_no_image_is_held_after_its_turn(tmp_path, monkeypatch):
    def watched(*arguments):
        read.append(weakref.ref(image := image_tensor(*arguments)))
        gc.collect(1)
        held.append(sum(each() is not None for each in read))
        return image

    read, held = [], []
    monkeypatch.setattr("xaibook.datasets.depth.image_tensor", watched)
    xb.audit_report(red_detector(), **make_files(tmp_path, numbered(30)), **CHEAP)
    assert len(held) > 30
    assert max(held) <= 10  # the first, the one at hand, and the six examples


def test_a_damaged_mask_costs_only_the_scores_that_need_it(tmp_path):
    files = make_files(tmp_path, numbered(2))
    (files["masks"] / "0.png").write_text("no image")
    table = xb.audit_report(red_detector(), **files, **CHEAP | {"metrics": ["ebpg", "deletion"]}).table
    rows = table.query("sample == '0.png'")
    assert (rows["status"] == "failed").sum() == 1
    assert set(zip(rows["metric"], rows["status"], strict=True)) == {
        ("", "failed"),
        ("ebpg", "no_annotation"),
        ("deletion", "ok"),
    }


def test_labels_are_what_is_explained(tmp_path):
    files = make_files(tmp_path, numbered(2))
    (tmp_path / "labels.csv").write_text("file,label\n0.png,1\n1.png,0\n")
    found = xb.audit_report(red_detector(), labels=tmp_path / "labels.csv", **files, **CHEAP)
    assert dict(zip(found.table["sample"], found.table["target"], strict=True)) == {"0.png": 1, "1.png": 0}
    assert "accuracy on the 2 labelled images is 0.50" in found.notes[-1]


@pytest.mark.parametrize(
    ("model", "has", "lacks"),
    [
        (small_vit(), {"rollout", "attn_lrp", "grad_cam"}, set()),
        (nn.Sequential(nn.Flatten(), nn.Linear(768, 2)), {"saliency"}, {"grad_cam", "rollout"}),
    ],
)
def test_the_methods_and_metrics_that_apply_are_picked(tmp_path, model, has, lacks):
    table = xb.audit_report(model, make_files(tmp_path, numbered(1))["data"], progress=False).table
    assert has <= set(table["method"])
    assert not lacks & set(table["method"])
    assert set(table["metric"]) == {"insertion", "deletion", "randomisation"}
    assert set(table["status"]) <= {"ok", "degenerate"}


@pytest.mark.parametrize("class_names", ["imagenet", None])
def test_only_a_model_that_has_imagenets_classes_gets_their_names(tmp_path, class_names):
    model = Model(nn.Sequential(red_detector(), nn.Linear(2, 1000)), "test_resnet.r160_in1k")
    model.network[1].bias.data[1] = 1e4
    model.class_names = class_names
    found = xb.audit_report(model, **make_files(tmp_path, numbered(2)), **CHEAP, size=16)
    assert "explained as class 1" in (examples := found.sections["Best and worst examples"].html)
    assert ("(goldfish)" in examples) == bool(class_names)


def test_a_second_run_of_a_named_model_resumes_from_the_cache(tmp_path, monkeypatch):
    files = make_files(tmp_path, numbered(2)) | CHEAP | {"size": 32, "weights": tmp_path / "w.pt"}
    torch.save(xb.load_model("test_resnet", pretrained=False).network.state_dict(), files["weights"])
    first = xb.audit_report("test_resnet", **files).table
    monkeypatch.setattr("xaibook.experiments.worker.Worker.work", None)
    pd.testing.assert_frame_equal(xb.audit_report("test_resnet", **files).table, first)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": "nowhere"}, "There is no folder at"),
        ({"data": ROOT / ".ci"}, "No images in"),
        ({"out": ROOT / "README.md/out"}, "not a folder that you can write to"),
        ({"masks": None}, "Nothing could be scored"),
        ({"methods": "salience"}, "Did you mean 'saliency'"),
        ({"methods": "grad_cam", "layer": "9"}, "Unknown layer"),
        ({"methods": [("grad_cam", {"pool": 2})], "layer": "9"}, "Unknown layer"),
        ({"targets": "label"}, "Give --labels"),
        ({"least_effect": -1}, "least_effect must be a number of at least 0"),
        ({"mean": [0.5]}, "mean and the std together"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(tmp_path, change, message):
    given = make_files(tmp_path, numbered(1)) | CHEAP | {"out": tmp_path / "out"}
    with pytest.raises(xb.XaibookError, match=message):
        xb.audit_report(red_detector(), **given | change)
    assert not (tmp_path / "out").exists()


def test_the_examples_show_the_same_maps_whether_kept_or_made_again(tmp_path, monkeypatch):
    files = make_files(tmp_path, numbered(4)) | CHEAP | {"methods": ["saliency", "smoothgrad"]}
    xb.audit_report(red_detector(), **files, out=tmp_path / "kept")
    monkeypatch.setattr("xaibook.own.scoring._KEPT_IMAGES", 0)
    xb.audit_report(red_detector(), **files, out=tmp_path / "again")
    kept, again = (Page(tmp_path / name / "report.html").attributes for name in ("kept", "again"))
    assert sum(name == "alt" and value.startswith("SmoothGrad map") for name, value in kept) == 4
    assert kept == again


def test_large_images_get_both_fills_too(tmp_path):
    files = make_files(tmp_path, numbered(1)) | CHEAP | {"metrics": None, "size": 130}
    counts = (
        xb.audit_report(red_detector(), **files).table.query("method == 'random'")["metric"].value_counts()
    )
    assert (counts["insertion"], counts["deletion"]) == (2, 2)


def test_a_network_whose_output_hardly_moves_gets_no_winner(tmp_path):
    network = red_detector()
    network[-1].weight.data /= 300  # the same maps, and a logit that red raises by about 0.01
    files = make_files(tmp_path, numbered(10)) | CHEAP | {"metrics": "deletion", "least_effect": 0}
    assert "recommended: the model's output hardly moves" in xb.audit_report(network, **files).finding


def test_the_settings_in_the_decision_make_the_audited_maps(tmp_path):
    data = make_files(tmp_path, numbered(1))
    table = xb.audit_report(red_detector(), **data, metrics="ebpg", progress=False).table
    methods = Findings(table).decision()["methods"]
    assert methods["integrated_gradients"]["settings"]["steps"] == 6
    pixels, mask = (torch.from_numpy(array.copy()) for array in scene(0))
    for name in ("saliency", "integrated_gradients", "occlusion", "grad_cam"):
        image = pixels.permute(2, 0, 1)[None] / 255
        weights = xb.explain(red_detector(), image, name, **methods[name]["settings"])[0].abs()
        share = float(weights[mask].sum() / weights.sum())
        assert methods[name]["metrics"][0]["score"]["mean"] == pytest.approx(share, abs=1e-5)
