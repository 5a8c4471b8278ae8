"""What a notebook takes from `Chapter` and `report` to state its protocol, its results and its claims."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, samples, small_cnn
from matplotlib.figure import Figure
from scipy import stats

import xaibook as xb
from xaibook import paths, report
from xaibook.publish.notebooks import chapters, has_tag

CLAIMS = """id,claim,quantity,published,test,reference,margin,touched_by
1,A beats B,the lead,,above,0,,training
2,A beats C,the lead,,above,0,,model
3,A beats D,the lead,,above,0,,split
"""
PUBLISHED = """model,method,metric,mean,source
resnet50,grad_cam,iou,0.25,summary
resnet50,grad_cam,iou,0.5,records
resnet50,grad_cam,f1,0.75,records
all,random,iou,0.125,records
"""
PAPER = {"Model": "a ViT", "Epochs": "50", "Seeds": "3", "Split": "by lot", "Fill": "black"}
OURS = PAPER | {"Model": "a <small> CNN", "Epochs": "5", "Fill": "grey"}
LEAD = report.Estimate(0.2, 0.1, 0.3, 50)


@pytest.fixture
def chapter(tmp_path, monkeypatch):
    (tmp_path / "data/published").mkdir(parents=True)
    (tmp_path / "data/published/mine_claims.csv").write_text(CLAIMS)
    (tmp_path / "data/published/mine.csv").write_text(PUBLISHED)
    monkeypatch.setattr(paths, "project_dir", lambda: tmp_path)
    return xb.Chapter("mine", {"book": {}}, {"mode": "compute"})


def test_only_the_settings_that_differ_become_departures(chapter):
    smaller = {"training": ["Epochs", "Seeds", "Fill"], "split": "Split"}
    table = chapter.protocol(PAPER, OURS, smaller=smaller, analogue={"model": "Model"})
    assert list(table.to_frame()["Departure"].fillna("")) == ["analogue", "smaller", "", "", "smaller"]
    assert "a &lt;small&gt; CNN" in table.html

    chapter.verdicts(dict.fromkeys("123", LEAD))
    ledger = chapter.conclude()
    assert list(ledger["fidelity"]) == ["smaller", "analogue", "same"]
    quoted = [reason.partition("Departures: ")[2] for reason in ledger["reason"]]
    assert quoted == ["Epochs: 5; Fill: grey.", "a <small> CNN.", ""]


def test_a_protocol_with_a_misspelt_setting_is_refused(chapter):
    with pytest.raises(xb.XaibookError, match="Did you mean 'Epochs'"):
        chapter.protocol(PAPER, OURS, smaller={"training": ["Epoch"]})
    with pytest.raises(xb.XaibookError, match=r"see \['Size'\]"):
        chapter.protocol(PAPER, OURS | {"Size": "small"})


def test_verdicts_shows_each_claim_once_and_counts_the_seeds(chapter):
    chapter.departs(smaller={"training": "", "split": "", "model": ""}, analogue={})
    chapter.claim("2", LEAD)
    first = chapter.verdicts({"1": {"Over B": LEAD}}, seeds=3)
    second = chapter.verdicts({"3": "It needs D."})
    assert sorted(re.findall(r'id="claim-(\d)"', first.html)) == ["1", "2"]
    assert re.findall(r'id="claim-(\d)"', second.html) == ["3"]
    assert list(chapter.conclude()["basis"]) == ["50 samples, 3 seeds", "50 samples", ""]


def test_tables_and_figures_are_counted_apart_and_keep_their_numbers_in_a_rerun(chapter):
    def number(value, paper=""):
        return chapter.numbered(report.table([[value]], ["x"], "Words."), paper).caption

    assert number(1) == "Table 1. Words."
    assert chapter.numbered(report.drawing(Figure((1, 1)), "Blank.", "Nothing")).caption == "Figure 1. Blank."
    assert number(2, "Table 4") == "Table 2 (the paper's Table 4). Words."
    assert number(1) == "Table 1. Words."
    assert number(3) == "Table 3. Words."


def test_published_values_follow_their_columns_whichever_way_the_table_runs(chapter):
    names = {
        "paper": "mine",
        "metrics": {"IoU": "iou", "F1": "f1"},
        "methods": {"CAM": ("resnet50", "grad_cam"), "Noise": ("ResNet-50", "random")},
    }
    rows = [["CAM", 0.1, 0.2, 7], ["Noise", 0.3, 0.4, 8], ["Ours", 0.5, 0.6, 9]]
    table = report.beside_published(rows, ["", "IoU", "F1", "n"], "", **names)
    assert table.header == ["", "IoU", "Paper", "F1", "Paper", "n"]
    assert table.to_frame().fillna(0).to_numpy().tolist() == [
        ["CAM", 0.1, 0.5, 0.2, 0.75, 7],
        ["Noise", 0.3, 0.125, 0.4, 0, 8],
        ["Ours", 0.5, 0, 0.6, 0, 9],
    ]
    header, *turned = zip(["", "IoU", "F1", "n"], *rows, strict=True)
    frame = report.beside_published(turned, header, "", **names).to_frame().fillna(0)
    assert list(frame) == ["", "CAM", "CAM paper", "Noise", "Noise paper", "Ours"]
    assert list(frame["CAM paper"]) == [0.5, 0.75, 0]
    assert list(frame["Noise paper"]) == [0.125, 0, 0]


def test_a_column_gives_a_shared_n_once(chapter):
    rows = [["A", LEAD, LEAD], ["B", LEAD, report.Estimate(0.2, 0.1, 0.3, 7)]]
    table = report.beside_published(rows, ["", "IoU", "F1"], "", paper="mine", metrics={}, methods={})
    assert table.header == ["", "IoU, n\xa0=\xa050", "F1"]
    assert re.findall(r"n = (\d+)", table.html) == ["50", "7"]
    assert list(table.to_frame()["IoU n"]) == [50, 50]


@pytest.mark.parametrize(
    ("header", "message"), [(["", "IoUs", "F1"], "column 'IoU'"), (["", "IoU", "IoU"], "its own name")]
)
def test_a_published_column_must_name_one_of_the_table(chapter, header, message):
    with pytest.raises(xb.XaibookError, match=message):
        report.beside_published([["CAM", 1, 2]], header, "", paper="mine", metrics={"IoU": "iou"}, methods={})


def test_by_method_keeps_variants_apart_and_gives_a_degenerate_map_the_random_score():
    variants = {"Few": ("smoothgrad", {"samples": 2}), "More": ("smoothgrad", {"samples": 3})}
    rows = xb.audit(small_cnn(), [*variants.values(), "random"], "ebpg", samples(), progress=False)
    few = rows["settings"].str.contains("2")
    expected = rows[few].set_index("sample")["value"].copy()
    expected["s1"] = rows.query("method == 'random' and sample == 's1'")["value"].item()
    rows.loc[few & (rows["sample"] == "s1"), ["value", "status"]] = np.nan, "degenerate"

    values = report.by_method(rows, "ebpg", variants)
    assert values["Few"].to_dict() == expected.to_dict()
    assert list(values["More"]) == list(rows.loc[rows["settings"].str.contains("3"), "value"])
    assert list(report.by_method(rows, "ebpg", ["random"])) == ["random"]
    with pytest.raises(xb.XaibookError, match="several models"):
        report.by_method(pd.concat([rows, rows.assign(model="another")]), "ebpg", variants)


def test_a_lead_is_scipys_paired_t_interval_on_the_shared_samples():
    values = pd.DataFrame(np.random.default_rng(0).random((12, 2)), columns=["bicam", "ag_cam"])
    shuffled = {"bicam": values["bicam"], "ag_cam": values["ag_cam"][:9][::-1]}
    ((name, lead),) = report.leads(shuffled, "bicam", ["ag_cam"], "on VOC").items()
    test = stats.ttest_rel(values["bicam"][:9], values["ag_cam"][:9])
    assert (name, lead.n) == ("Over AG-CAM on VOC", 9)
    assert (lead.low, lead.high) == pytest.approx(tuple(test.confidence_interval()))


def test_a_lead_over_images_and_seeds_counts_the_seeds():
    by_seed = np.array([0.0, 1.0, 5.0])
    values = {"A": pd.DataFrame([by_seed] * 20), "B": pd.DataFrame(np.zeros((20, 3)))}
    lead = report.leads(values, "A", ["B"])["Over B"]
    assert (lead.low, lead.high) == pytest.approx(tuple(stats.ttest_1samp(by_seed, 0).confidence_interval()))


def test_the_chapters_have_short_cells_and_remove_no_code():
    cells = [cell for book in chapters().values() for cell in book.read().cells if cell.cell_type == "code"]
    assert not [cell.id for cell in cells if has_tag(cell, "remove-input", "remove-cell")]
    lengths = [len(cell.source.splitlines()) for cell in cells if not has_tag(cell, "parameters", "profiles")]
    assert max(lengths) <= 25
    assert sum(lengths) <= 4500


def test_a_finding_is_worded_only_in_a_replay(chapter):
    assert chapter.finding("A beats B.") == ""
    chapter.mode = "replay"
    assert chapter.finding("A beats B.") == "A beats B. "


def test_show_numbers_a_figure_and_renders_a_text(chapter, monkeypatch):
    shown = []
    monkeypatch.setattr("xaibook.publish.chapter.display", shown.append)
    chapter.show(report.diagram(["Image", ["Left", "Right\narm"]], "A flow."), "Figure 4")
    chapter.show("**Bold**")
    assert shown[0].label == "Figure 1 (the paper's Figure 4)."
    assert 'alt="Diagram: Image; then Left and Right, arm."' in shown[0].html
    assert len(shown[0].figure.axes[0].texts) == 3 + 2  # boxes and arrows
    assert shown[1]._repr_markdown_() == "**Bold**"


@pytest.mark.slow
def test_the_manuals_example_runs(capsys):
    (example,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "book/manual/publishing.md").read_text(), re.DOTALL
    )
    exec(example, {})
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("Table 1.", "Over Centre", "0.54", "Table 2 (the paper's"))
