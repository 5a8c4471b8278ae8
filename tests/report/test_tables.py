import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from scipy import stats

from xaibook import paths, report
from xaibook.report import Estimate
from xaibook.report.claims import as_ledger
from xaibook.report.tables import TableCell, escape_latex
from xaibook.store.recording import read_ledger

AWKWARD = r'[a] 5% & $x_1^2$ #{b} ~ \input{c} <d> "e" --f'
SIGNS = "χ² τ η λ Δ × − ± ≥ ✓ – “Demšar” ÷ ↑ …"
VALUES = {"saliency": [0.41, 0.52, 0.66], "random": [0.1, 0.2, 0.33], "rollout": [np.nan] * 3}


@pytest.fixture
def scores():
    rows = pd.DataFrame(VALUES).rename_axis(index="sample").reset_index().melt("sample", var_name="method")
    status = np.where(rows["value"].isna(), "not_applicable", "ok")
    rows = rows.assign(
        dataset="coco", metric="sparseness", settings="{}", status=status, detail="No attention."
    )
    return report.Scores(pd.concat([rows.assign(model=name) for name in ("resnet50", "net")]), "sparseness")


def test_a_score_tables_frame_has_the_unrounded_numbers(scores):
    frame = report.score_table(scores, {("net", "saliency"): 0.495}).to_frame().set_index("Method")
    expected = stats.ttest_1samp(VALUES["saliency"], 0).confidence_interval()
    assert frame.loc["Saliency"].filter(like="net ").to_dict() == pytest.approx(
        {"net mean": 0.53, "net low": expected.low, "net high": expected.high}
        | {"net n": 3, "net not_ok": 0, "net paper": 0.495}
    )
    assert frame.columns.is_unique
    assert all(map(pd.api.types.is_numeric_dtype, frame.dtypes))
    assert frame["net not_ok"].tolist() == [0, 3, 0]


def test_rankings_published_values_and_tests_give_numbers_too(scores):
    ranking = report.ranking_table(scores).to_frame()
    assert ranking.loc[0, ["Rank", "net method", "net mean"]].tolist() == [1, "Saliency", pytest.approx(0.53)]
    assert report.published_table({("B", "rise"): 0.495}, ["B"]).to_frame()["B"].tolist() == [0.495]
    assert report.status_table(scores.rows).to_frame()["Images"].tolist() == [3]
    block = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)))
    tests = report.friedman_table({"many": block, "few": block[:5]}).to_frame()
    assert tests["p"].tolist() == pytest.approx(
        [stats.friedmanchisquare(*block.T.values)[1], np.nan], nan_ok=True
    )


def test_a_column_may_mix_estimates_numbers_text_and_gaps():
    table = report.table([["a", Estimate(1, 0, 2, 5)], ["b", 3.0], ["c", "n/a"], ["d"]], ["", "Score"], "")
    frame = table.to_frame()
    assert frame["Score mean"].tolist() == pytest.approx([1, 3, np.nan, np.nan], nan_ok=True)
    assert frame["Score"].dropna().tolist() == ["n/a"]
    assert list(report.table([], ["a", "b"], "").to_frame()) == ["a", "b"]


def test_the_text_is_aligned_and_gives_a_shared_n_once():
    rows = [["Grad-CAM", Estimate(0.5, 0.4, 0.6, 30)], ["007", Estimate(-0.25, -0.3, -0.2, 30)]]
    table = report.table(rows, ["Method", "Score"], "Two scores.")
    assert str(table).splitlines() == [
        "Method    Score",
        "--------  --------------------",
        "Grad-CAM  0.50 [0.40, 0.60]",
        "007       −0.25 [−0.30, −0.20]",
        "Two scores. For every estimate: n = 30.",
    ]
    assert repr(table) == str(table)
    uneven = str(report.table([*rows, ["RISE", Estimate(0.1, 0, 0.2, 4, 1)]], ["Method", "Score"], ""))
    assert (uneven.count("(n = 30)"), uneven.count("(n = 4, 1 not scored)")) == (2, 1)


def test_the_text_wraps_long_cells_and_never_reads_one_as_a_number():
    lines = str(report.table([["1,000", True, "0.10", "", "word " * 15]], list("abcde"), "")).splitlines()
    assert [line.split() for line in lines[2:]] == [["1,000", "True", "0.10", *["word"] * 10], ["word"] * 5]


def test_latex_has_booktabs_rules_and_leaves_the_numbering_to_latex():
    table = report.table([["a_b", -0.5]], ["Name", "χ²"], "50% more.").numbered("Table 3")
    assert table.to_latex("tab:a").splitlines()[1:-1] == [
        r"\caption{50\% more.}\label{tab:a}",
        r"\begin{tabular}{ll}",
        r"\toprule",
        r"Name & $\chi$$^2$ \\",
        r"\midrule",
        r"a\_b & $-$0.50 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_a_readers_text_stays_text_in_every_form():
    table = report.table([[AWKWARD]], [AWKWARD], AWKWARD)
    page = BeautifulSoup(table.html, "html.parser")
    assert [tag.text for tag in page.select("th, td, p")] == [AWKWARD] * 3
    assert table.to_frame().to_dict("list") == {AWKWARD: [AWKWARD]}
    assert str(table).count(AWKWARD) == table.to_latex().count(escape_latex(AWKWARD)) == 3
    assert escape_latex(AWKWARD) == (
        r"{}[a] 5\% \& \$x\_1\textasciicircum{}2\$ \#\{b\} \textasciitilde{} \textbackslash{}input\{c\} "
        r"$<$d$>$ \texttt{\char34}e\texttt{\char34} -{}-f"
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
def test_pdflatex_compiles_the_tables_within_the_line(scores, tmp_path):
    tables = [
        report.table([[AWKWARD], ["*"], [SIGNS]], ["[x]"], f"{AWKWARD}\n\n{SIGNS}"),
        report.table([], ["Empty"], ""),
        report.score_table(scores, {("all", "saliency"): 0.5}),
        report.ranking_table(scores),
        report.ledger_table(as_ledger(read_ledger(paths.results_dir() / "bicam"))[:4]),
    ]
    body = "".join(table.to_latex() for table in tables)
    document = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(document, encoding="utf-8")
    run = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True)
    log = (tmp_path / "paper.log").read_text("latin-1")
    assert run.returncode == 0, log
    assert "Missing character" not in log
    assert "Overfull" not in log


def test_a_page_gives_a_shared_n_once_and_rounds_every_kind_of_float():
    some, fewer = report.Estimate(0.2, 0.1, 0.3, 50), report.Estimate(0.2, 0.1, 0.3, 7)
    table = report.table([[some, some, np.float32(0.2531502)]], ["A", "B", "C"], "")
    assert table.html.count("n = 50") == 1 and "0.25" in table.html and "0.253" not in table.html
    html = report.table([[some, some, fewer]], ["A", "B", "C"], "").html
    assert html.count("n = 50") == html.count("n = 7") == html.count("every other estimate") == 1


def test_no_footnote_speaks_for_an_estimate_that_gives_no_n():
    some, fewer = report.Estimate(0.2, 0.1, 0.3, 50), report.Estimate(0.2, 0.1, 0.3, 7)
    html = report.table([[some, some, TableCell(fewer, fewer.brief())]], ["A", "B", "C"], "").html
    assert html.count("n = 50") == 2 and "For every" not in html
