import io
import pickle
import re
import subprocess
import sys
import zlib
from html import unescape
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image, PdfParser
from scipy import stats

from xaibook import XaibookError, report
from xaibook.report.display import Shown
from xaibook.report.names import CONTROL_GREY, method_colour
from xaibook.report.statistics import Estimate

NAME = '<b>"$\\x$"'  # markup to a browser, and broken maths to Matplotlib
IMAGE = np.random.default_rng(0).random((3, 8, 8))
SKEWED = Estimate(0.3, 0.25, 0.6, 9)  # no bootstrap of the mean could give these ends


def block(shift=0.0):
    values = np.random.default_rng(0).uniform(0, 0.2, (30, 3)) + np.array([0.1, 0.4, 0.0])
    return pd.DataFrame(values + shift, columns=["saliency", "grad_cam", "random"])


def scores_of(values, models=("net",)):
    rows = values.rename_axis(index="sample", columns="method").unstack().rename("value").reset_index()
    status = np.where(rows["value"].isna(), "not_applicable", "ok")
    rows = rows.assign(dataset="d", metric="ebpg", settings="{}", status=status)
    return report.Scores(pd.concat(rows.assign(model=model) for model in models), "ebpg")


def own_figure():
    figure = Figure((2, 1))
    figure.subplots().set_title(NAME, parse_math=False)
    return figure


def named_scores():
    return scores_of(block().rename(columns={"saliency": NAME}), [NAME, "other"])


PLOTS = {
    "dot_plot": (
        lambda: report.dot_plot({NAME: named_scores()}),
        ["other", "Grad-CAM (30)", "higher is better"],
    ),
    "interval_plot": (
        lambda: report.interval_plot([(NAME, "Row", NAME, SKEWED, 0.5)], NAME),
        ["Row", "Paper"],
    ),
    "line_plot": (
        lambda: report.line_plot([(NAME, "rise", x, SKEWED) for x in (500, 1000)], NAME, NAME, doubling=True),
        ["RISE", "1,000"],
    ),
    "grid_plot": (lambda: report.grid_plot(named_scores()), ["other", "Grad-CAM"]),
    "agreement_plot": (lambda: report.agreement_plot({(NAME, "EBPG"): SKEWED}, NAME), ["EBPG", "0.3"]),
    "rank_plot": (lambda: report.rank_plot({NAME: block()}), ["Saliency", "Critical difference, 0.6"]),
    "scatter_plot": (
        lambda: report.scatter_plot([("Cell", NAME, 0.4, SKEWED)], NAME, "Ours", diagonal=True, log=True),
        ["Ours"],
    ),
    "rank_flow": (lambda: report.rank_flow(named_scores()), ["other", "Grad-CAM", "(1 is best)"]),
    "gallery": (
        lambda: report.gallery([(NAME, IMAGE[:1], IMAGE[0] > 0.5, {"rise": IMAGE[0], "Colour": IMAGE})]),
        ["Photo", "RISE", "Colour"],
    ),
    "concept_picture": (
        lambda: report.concept_picture([(NAME, IMAGE, np.eye(4, 2), [(1, 2)])], ["eye_color::red", NAME]),
        ["eye color:", "red (1.00)"],
    ),
    "sampling_picture": (
        lambda: report.sampling_picture(
            IMAGE, 1, {NAME: (IMAGE.T[:4, :, :2], IMAGE[0, :4], IMAGE.T[4:, :, :2])}
        ),
        [],
    ),
    "drawing": (lambda: report.drawing(own_figure(), NAME, NAME), []),
    "deletion_explorer": (
        lambda: report.deletion_explorer(
            IMAGE, {NAME: IMAGE[0]}, {"blur": IMAGE}, {(NAME, "blur"): [0.9, 0.1]}
        ),
        ["Blur fill", "Probability (lower is better)"],
    ),
}


def pdf_text(path):
    """The text that a PDF's one page shows, decoded by its fonts' Unicode maps."""
    with PdfParser.PdfParser(str(path)) as pdf:
        (page,) = map(pdf.read_indirect, pdf.pages)

        def stream(reference):
            offset, _ = pdf.xref_table[reference.object_id]
            return zlib.decompressobj().decompress(path.read_bytes()[offset:].partition(b"stream\n")[2])

        letters = {}
        for name, font in pdf.read_indirect(pdf.read_indirect(page[b"Resources"])[b"Font"]).items():
            ranges = re.findall(rb"<(\w+)> <\w+> \[(.*?)\]", stream(pdf.read_indirect(font)[b"ToUnicode"]))
            for first, points in ranges:
                for code, point in enumerate(re.findall(rb"<(\w+)>", points), int(first, 16)):
                    letters[name.name, code] = bytes.fromhex(point.decode()).decode("utf-16-be")
        content = stream(page[b"Contents"])
    text = ""
    for match in re.finditer(rb"/(\w+)\s+[\d.]+\s+Tf|\((?:\\.|[^\\)])*\)", content, re.S):
        if match[1]:
            font = match[1]
        else:
            codes, _ = PdfParser.PdfParser.get_literal_string(match[0], 1)
            text += "".join(letters[font, int(code)] for code in np.frombuffer(codes, ">u2"))
    return text


def legend(axes):
    return [text.get_text() for key in axes.figure.legends for text in key.get_texts()]


def dots_and_intervals(axes):
    intervals, dots, *_ = axes.collections
    ends = [segment[:, 0] for segment in intervals.get_segments() if len(segment)]
    return dots, np.column_stack([dots.get_offsets()[:, 0], ends])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", PLOTS)
def test_every_figure_saves_a_pdf_with_its_labels_and_keeps_names_as_text(kind, tmp_path):
    draw, labels = PLOTS[kind]
    shown = draw()
    assert "<b>" not in shown.html
    assert NAME in unescape(shown.html)
    assert isinstance(shown.figure, Figure)
    shown.save(tmp_path / "figure.pdf")
    text = pdf_text(tmp_path / "figure.pdf")
    assert [label for label in (NAME, *labels) if label not in text] == []


def test_a_restyled_figure_is_what_is_saved_in_the_format_of_the_suffix(tmp_path):
    shown = report.interval_plot([(title, "Row", "rise", SKEWED, None) for title in "abc"], "AUC")
    assert "figure" not in vars(shown)
    assert [axes.get_title() for axes in shown.figure.axes] == ["a", "b", "c"]
    shown.figure.axes[2].set_xlabel("Mine")
    shown.save(str(tmp_path / "figure.SVG"))
    svg = ElementTree.parse(tmp_path / "figure.SVG")
    assert {"Mine", "AUC", "RISE"} <= {text.text for text in svg.iterfind(".//{*}text")}
    assert svg.find(".//{*}image") is None
    shown.save(tmp_path / "figure.png")
    with Image.open(tmp_path / "figure.png") as image:
        assert image.format == "PNG"
        assert image.width == pytest.approx(300 * shown.figure.get_figwidth(), abs=1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.docx", r"\.pdf, \.svg or \.png"),
        ("a", "End the name"),
        ("no/a.pdf", "no folder"),
        ("b.pdf", "a folder"),
    ],
)
def test_a_bad_suffix_or_folder_is_named_and_nothing_is_written(name, message, tmp_path):
    (tmp_path / "b.pdf").mkdir()
    with pytest.raises(XaibookError, match=message):
        report.drawing(own_figure(), "", "").save(tmp_path / name)
    assert [path.name for path in tmp_path.rglob("*")] == ["b.pdf"]


def test_a_plot_of_nothing_says_so():
    with pytest.raises(XaibookError, match="nothing to plot"):
        report.line_plot([], "x", "y")
    for empty in (report.rank_plot({"few": block()[:5]}), report.gallery([])):
        with pytest.raises(XaibookError, match="has no figure"):
            empty.figure.clear()


@pytest.mark.parametrize("count", [1, 5, 13])
def test_a_dot_plot_draws_students_intervals_for_any_number_of_series(count):
    blocks = {f"Run {i}": block(i / 100) for i in range(count)}
    (axes,) = report.dot_plot({label: scores_of(values) for label, values in blocks.items()}).figure.axes
    dots, drawn = dots_and_intervals(axes)
    columns = [values[method] for values in blocks.values() for method in values]
    expected = [(column.mean(), *stats.ttest_1samp(column, 0).confidence_interval()) for column in columns]
    np.testing.assert_allclose(drawn, expected)
    heights = dots.get_offsets()[:, 1]
    assert heights.round().tolist() == [0, 1, 2] * count
    assert len(set(heights)) == 3 * count
    colours = [method_colour("saliency"), method_colour("grad_cam"), CONTROL_GREY]
    assert [to_hex(colour).upper() for colour in dots.get_facecolors()] == colours * count
    assert len({path.vertices.tobytes() for path in dots.get_paths()}) == min(count, 11)
    assert legend(axes)[:count] == list(blocks)


def test_a_dot_plot_has_hollow_published_values_and_says_why_a_row_is_empty():
    (axes,) = report.dot_plot(
        scores_of(block().assign(saliency=np.nan)), {("net", "grad_cam"): 0.9}
    ).figure.axes
    (paper,) = axes.lines
    assert (paper.get_xydata().tolist(), paper.get_markerfacecolor()) == ([[0.9, 1]], "none")
    assert [label.get_text() for label in axes.get_yticklabels()] == [
        "Saliency",
        "Grad-CAM (30)",
        "Random (30)",
    ]
    assert [text.get_text() for text in axes.texts] == ["not applicable"]
    assert legend(axes) == ["This run", "Paper", "Control"]


def test_an_interval_plot_draws_the_given_ends_on_one_range():
    marks = [
        ("a", "Row", "rise", Estimate(), None),
        ("a", "Row", "centre", SKEWED, None),
        ("b", "Row", "rise", -SKEWED, 2),
        ("c", "Row", "rise", Estimate(), None),
    ]
    first, second, _ = report.interval_plot(marks, "Gap").figure.axes
    for axes, estimate, colour in ((first, SKEWED, CONTROL_GREY), (second, -SKEWED, method_colour("rise"))):
        dots, drawn = dots_and_intervals(axes)
        assert drawn.tolist() == [list(estimate[:3])]
        assert to_hex(dots.get_facecolors()[0]).upper() == colour
    assert first.get_xlim() == second.get_xlim()
    assert first.get_xlim()[0] < -0.6 and first.get_xlim()[1] > 2


def test_a_line_has_the_given_band_and_a_gap_where_an_estimate_is_missing():
    curve = {3: -SKEWED, 4: SKEWED, 2: Estimate(), 1: SKEWED, 0: -SKEWED}
    (axes,) = report.line_plot([("a", "rise", *point) for point in curve.items()], "x", "y").figure.axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [
        [[0, -0.3], [1, 0.3]],
        [[3, -0.3], [4, 0.3]],
    ]
    (band,) = axes.collections
    corners = {tuple(corner) for path in band.get_paths() for corner in path.vertices}
    assert corners == {(x, end) for x, estimate in curve.items() if estimate.n for end in estimate[1:3]}


def test_a_grid_writes_each_mean_on_its_cell_and_shades_the_best_darkest():
    (axes,) = report.grid_plot(scores_of(block())).figure.axes
    assert [text.get_text() for text in axes.texts[::2]] == [f"{mean:.2f}" for mean in block().mean()]
    assert [int(text.get_position()[1]) for text in axes.texts[::2]] == [0, 1, 2]
    (mesh,) = axes.collections
    assert mesh.to_rgba(mesh.get_array().ravel()).sum(1).argsort().tolist() == [1, 0, 2]


def test_the_theme_neither_changes_nor_follows_a_readers_settings():
    draw, _ = PLOTS["interval_plot"]
    plain = draw().html
    with matplotlib.rc_context({"font.size": 30, "axes.facecolor": "red", "savefig.bbox": "tight"}):
        before = matplotlib.rcParams.copy()
        shown = draw()
        shown.figure.savefig(io.BytesIO())
        assert matplotlib.rcParams.copy() == before
    assert shown.html == plain


def test_a_number_starts_a_copys_caption_in_bold_and_the_copy_survives_pickling():
    shown = report.interval_plot([("a", "Row", "rise", SKEWED, None)], "AUC", "1 < 2")
    numbered = pickle.loads(pickle.dumps(shown.numbered("Figure 2").numbered("Figure 3")))
    assert numbered.html.endswith("<figcaption><b>Figure 3.</b> 1 &lt; 2</figcaption></figure>")
    assert (numbered.caption, shown.caption) == ("Figure 3. 1 < 2", "1 < 2")
    assert numbered.figure.axes[0].get_xlabel() == "AUC"
    assert Shown("<p>Words</p>", "Words").html == "<p>Words</p>"


@pytest.mark.slow
def test_seaborn_is_not_imported_until_something_is_drawn():
    code = "import sys, xaibook.report; sys.exit('seaborn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_rank_flow_gives_each_methods_rank_on_each_backbone():
    values = pd.DataFrame({"saliency": [0.9, 0.7], "grad_cam": [0.5, 0.5], "random": [0.1, 0.1]})
    first = scores_of(values, ["A"]).rows
    second = scores_of(values.assign(saliency=0.1), ["B"]).rows
    scores = report.Scores(pd.concat([first, second]), "ebpg")
    (axes,) = report.rank_flow(scores).figure.axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["Saliency", "Grad-CAM", "Random"]
    assert [list(line.get_ydata()) for line in axes.lines] == [[1, 2.5], [2, 1], [3, 2.5]]
