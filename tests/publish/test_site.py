"""The book, built once from an unpacked wheel with no data sets and an empty cache, and read in Chromium."""

import functools
import json
import os
import re
import shutil
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
import yaml
from bs4 import BeautifulSoup
from helpers import ROOT, run
from playwright.sync_api import expect, sync_playwright

from xaibook.publish.copies import readers_copy
from xaibook.publish.notebooks import chapters
from xaibook.publish.site import INVENTORY
from xaibook.report.outcomes import in_words

pytestmark = pytest.mark.slow
CONTENTS = yaml.safe_load((ROOT / "book/_toc.yml").read_text())
PAGES = ["index", *(chapter["file"] for part in CONTENTS["parts"] for chapter in part["chapters"])]
MATHEMATICAL = ["transfer", "wafer", "bicam", "ascent", "fact", "manual/methods"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    built = run("--outdir", folder, ROOT, module="build")  # the wheel is made from the source archive
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "installed")
    environment = {
        "PYTHONPATH": folder / "installed",
        "XAIBOOK_DATA": folder / "none",
        "XAIBOOK_CACHE": folder / "cache",
    }
    refused = run("run", "transfer", "--record", cwd=folder, **environment)
    assert "in a checkout" in refused.stderr  # so it is the wheel's copy that runs

    out = folder / "site"
    out.mkdir()
    for name, content in {INVENTORY: "stale.html", "stale.html": "old", "CNAME": "mine"}.items():
        (out / name).write_text(content)
    done = run("build", "--out", "site", cwd=folder, **environment)
    assert done.returncode == 0, done.stderr
    return out


@pytest.fixture(scope="module")
def browser():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("install chromium, or set CHROMIUM to its path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def page(site, browser):
    """A page that may reach only our server, and must end with no error and no request elsewhere."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    def route(call):
        if call.request.url.startswith(address):
            return call.continue_()
        problems.append(f"outside request: {call.request.url}")
        return call.abort()

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=site)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address, problems = f"http://127.0.0.1:{server.server_port}/", []
        page = browser.new_page(base_url=address)
        page.route("**/*", route)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("response", lambda response: response.status < 400 or problems.append(response.url))
        yield page
        page.close()
        server.shutdown()
    assert problems == []


def test_a_rebuild_removes_only_its_own_files_and_computes_no_rows(site):
    assert (site / "CNAME").read_text() == "mine"
    assert not (site / "stale.html").exists()
    assert not (site.parent / "cache").exists()


def test_no_page_names_a_path_of_the_machine(site):
    for name in PAGES:
        assert not re.search(f"{site.parent}|{ROOT}|xaibook-\\w{{8}}/", (site / f"{name}.html").read_text())


@pytest.mark.parametrize("name", PAGES)
def test_each_page_is_typeset_and_clean_and_fits_a_phone_and_a_desktop(page, name):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"{name}.html", wait_until="networkidle")
    expect(page.locator("article h1")).to_be_visible()
    check_maths(page, least=6 if name in MATHEMATICAL else 0)
    check_phone(page)
    if name in chapters():
        check_outputs(page)


def check_maths(page, least):
    count = page.locator("article .math").count()
    assert count >= least
    expect(page.locator("article .math mjx-container")).to_have_count(count)
    assert page.locator("mjx-merror").count() == 0


def check_phone(page):
    # An element may be wider than the screen only inside something that scrolls.
    overflowing = page.evaluate("""() => [...document.querySelectorAll('article *')].filter(element => {
        if (element.getBoundingClientRect().right <= innerWidth + 1) return false;
        if (element.closest('mjx-assistive-mml')) return false;
        for (let up = element.parentElement; up.tagName != 'ARTICLE'; up = up.parentElement)
            if (['auto', 'scroll'].includes(getComputedStyle(up).overflowX)) return false;
        return true;
    }).map(element => element.outerHTML.slice(0, 80))""")
    assert overflowing == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    cut_off = (
        "all => all.filter(m => m.getBoundingClientRect().right > 350).map(m => m.parentNode.textContent)"
    )
    assert page.locator("article mjx-math").evaluate_all(cut_off) == []


def check_outputs(page):
    page.set_viewport_size({"width": 1440, "height": 900})
    images = page.locator("article img").evaluate_all("all => all.map(i => [i.naturalWidth, i.alt])")
    assert images
    assert all(width > 50 and alt for width, alt in images)
    text = " ".join([*page.locator(".cell_output").all_text_contents(), *(alt for _, alt in images)])
    assert not re.search(r"\bnan\b|Warning|(agrees|tokens): False", text)
    scrolling = "all => all.filter(t => t.scrollWidth > t.clientWidth).map(t => t.innerText.slice(0, 80))"
    assert page.locator(".xb-table").evaluate_all(scrolling) == []


def pictures(page, *starts):
    """How many images' alt texts start with one of `starts`."""
    return sum(alt.startswith(starts) for alt in alts(page))


def alts(page):
    return page.locator("article img").evaluate_all("all => all.map(image => image.alt)")


def test_the_chapter_shows_figures_maths_and_links(site, page):
    page.goto("transfer.html", wait_until="networkidle")
    assert pictures(page, "Dot plot") >= 6
    assert pictures(page, "Grad-CAM map") == 1 + 7  # the worked example, and each checkpoint with no download
    opening = page.locator("article table").first
    expect(opening.locator("tr", has_text="ResNet-50")).to_contain_text("paper 0.58")
    expect(opening.locator("tr", has_text="Swin-B")).to_contain_text("not run")
    expect(page.get_by_role("link", name="Open in Colab")).to_have_count(0)  # a wheel has no address
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the notebook").click()
    assert download.value.path().read_bytes() == (site / "notebooks/transfer.ipynb").read_bytes()
    assert nbformat.read(download.value.path(), 4) == readers_copy(chapters()["transfer"].read(), None)


@pytest.mark.parametrize(("name", "plots"), [("wafer", 20), ("wafer_controls", 7)])
def test_the_wafer_chapters_draw_from_the_recording_and_name_what_is_simulated(page, name, plots):
    page.goto(f"{name}.html", wait_until="networkidle")
    assert pictures(page, "Plot of") >= plots
    expect(page.locator("article")).to_contain_text("For real ones, run “xaibook data get wm811k”.")


def test_with_wm811k_on_hand_the_galleries_show_real_wafers(real_data, tmp_path):
    if not (real_data / "wm811k").is_dir():
        pytest.skip("XAIBOOK_DATA does not hold wm811k")
    names = ["wafer", "wafer_controls"]
    done = run("build", *names, "--public", "--out", tmp_path / "site")
    assert done.returncode == 0, done.stderr
    for name in names:
        article = BeautifulSoup((tmp_path / f"site/{name}.html").read_text(), "html.parser").article
        galleries = [figure.text for figure in article.select("figure:has(.xb-tile)")]
        assert len(galleries) >= 2
        assert all("WM-811K, ©" in text and "imulated" not in text for text in galleries)


def test_the_benchmarks_controls_open_with_both_vits_and_draw_each_familys_maps(page):
    page.goto("transfer_controls.html", wait_until="networkidle")
    families = ["ResNet", "ViT", "Swin", "PVT", "MaxViT", "MobileViT", "EfficientViT"]
    assert all(name in alts(page)[0] for name in ["AugReg2", "Google"])
    assert pictures(page, f"Grid of EBPG on {', '.join(families)}") >= 1
    assert pictures(page, "AttnLRP map") == len(families)


@pytest.mark.parametrize(("name", "maps"), [("bicam", 4), ("bicam_controls", 3)])
def test_the_bicam_chapters_draw_signed_maps_and_name_their_departures(page, name, maps):
    page.goto(f"{name}.html", wait_until="networkidle")
    assert pictures(page, "BiCAM map") >= maps
    assert pictures(page, "Plot of", "Dot plot") >= 7
    expect(page.locator("article")).to_contain_text("reduced-resolution copies")


@pytest.mark.parametrize(("name", "maps", "plots"), [("ascent", 5, 8), ("ascent_controls", 0, 4)])
def test_the_ascent_chapters_draw_with_no_birds_and_name_their_concept_labels(page, name, maps, plots):
    page.goto(f"{name}.html", wait_until="networkidle")
    assert pictures(page, "Concepts on", "Sampling points") == maps
    assert pictures(page, "Plot of") >= plots
    expect(page.locator("article")).to_contain_text("CUB, 20 classes, per-image concepts")


@pytest.mark.parametrize(("name", "maps", "plots"), [("fact", 20, 10), ("fact_controls", 0, 6)])
def test_the_fact_chapters_draw_with_no_data_and_name_the_converted_network(page, name, maps, plots):
    page.goto(f"{name}.html", wait_until="networkidle")
    assert pictures(page, "No. ") >= maps
    assert pictures(page, "Photo 5") == 0  # a concept is drawn only on the photos that named it
    assert pictures(page, "Plot of") >= plots
    expect(page.locator("article")).to_contain_text("ResNet-18, converted to B-cos")


def test_the_audit_of_a_readers_model_is_computed_for_the_page(page):
    page.goto("own_model.html", wait_until="networkidle")
    for words in ("these 40 images", "The CAM layer is “body”", "Smoothed wafer does not qualify"):
        expect(page.locator("article")).to_contain_text(words)
    assert page.locator("article img[alt^='Blame map']").count() == 6


def test_the_leaderboard_filters_and_sorts(page):
    def values():
        cells = page.locator(".xb-board tbody tr:visible td[data-value]:visible")
        return cells.evaluate_all("all => all.map(cell => +cell.dataset.value)")

    page.goto("leaderboard.html?checkpoint=Swin-T", wait_until="networkidle")
    rows = page.locator(".xb-board tbody tr:visible")
    expect(rows.first).to_contain_text("Swin-T")
    page.goto("leaderboard.html", wait_until="networkidle")
    assert all("DeiT-Ti" in text for text in rows.all_inner_texts())
    expect(rows.filter(has_text="(control)")).to_have_count(4)
    page.get_by_label("Metric").select_option("Deletion AUC, blur fill")
    expect(page.locator(".xb-board th:visible")).to_have_count(2)
    assert len(ascending := values()) == 10 and ascending == sorted(ascending)
    page.get_by_role("button", name="Deletion AUC, blur fill").click()
    assert values() == ascending[::-1]
    expect(rows.last).to_contain_text("not run")


def test_the_worked_comparison_says_what_it_shows_with_no_data(page):
    page.goto("compare.html", wait_until="networkidle")
    for words in ("shows only that the method works", r"\begin{tabular}", "too few photos"):
        expect(page.locator("article")).to_contain_text(words)


def test_dark_mode_keeps_tables_legible_and_heatmaps_true(page):
    page.emulate_media(color_scheme="dark")
    page.goto("transfer.html", wait_until="networkidle")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    panel = page.locator(".text_html:has(.xb-table)").first
    expect(panel).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    expect(panel.locator("td").first).to_have_css(
        "color", page.evaluate("getComputedStyle(document.body).color")
    )
    expect(page.locator(".xb-tile img").first).to_have_css("filter", "none")


@pytest.mark.parametrize("term", ["C2", "Grad-CAM", "EBPG", "ASCENT-ViT"])
def test_search_finds_a_term_at_its_definition_first(page, term):
    page.goto(f"search.html?q={term}")
    page.locator("#search-results li a").first.click()
    expect(page.locator("dl.glossary dt:target")).to_have_text(f"{term}#")


def test_a_page_links_each_term_once_and_where_it_first_stands(page):
    page.goto("primer.html")
    links = page.locator("article a.xb-term").evaluate_all("all => all.map(link => link.hash)")
    assert len(links) == len(set(links)) > 12
    first = page.locator("article p", has_text="confidence interval").first
    expect(first.locator("a[href='glossary.html#term-Confidence-interval']")).to_have_count(1)


def test_a_solution_opens_by_its_bar_and_leaves_the_others_as_they_are(page):
    page.goto("primer.html", wait_until="networkidle")
    solutions = page.locator("div.solution")
    for index in (0, 1):
        expect(solutions.nth(index)).to_contain_class("toggle-hidden")
        solutions.nth(index).locator(".admonition-title").click(position={"x": 80, "y": 15})
    expect(page.locator("div.solution.toggle-hidden")).to_have_count(0)


def test_a_quiz_shows_an_answer_when_asked(page):
    page.goto("primer.html")
    answer = page.locator("#check-yourself details").first
    expect(answer.locator("p")).to_be_hidden()
    answer.locator("summary").click()
    expect(answer.locator("p")).to_be_visible()


def test_on_a_phone_the_contents_drawer_closes_and_grids_and_opened_rows_stay_legible(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto("transfer.html", wait_until="networkidle")
    page.locator("button.secondary-toggle:visible").click()
    page.locator("dialog[open]").get_by_role("link", name="The protocol").click()
    expect(page.locator("dialog[open]")).to_have_count(0)
    expect(page.locator("#the-protocol h2")).to_be_in_viewport()
    scales = page.locator("img[alt^='Grid of']").evaluate_all("all => all.map(i => i.width / i.naturalWidth)")
    assert min(scales) * 180 > 90  # pixels an inch, at which the smallest print is over 9 pixels high
    page.goto("ledger.html")
    expect(page.locator(".xb-detail").first).to_have_css("font-size", "14px")


@pytest.fixture(scope="module")
def stored():
    return {(row["paper"], row["id"]): row for row in json.loads(run("claims", "--json").stdout)}


@pytest.fixture(scope="module")
def parsed(site):
    pages = (path for path in site.rglob("*.html") if "_static" not in path.parts)
    return {path.resolve(): BeautifulSoup(path.read_text(), "html.parser") for path in pages}


def words(row):
    return in_words(row["outcome"], row["source"], row["fidelity"], row["verdict"])


def test_each_claims_link_lands_on_a_row_with_its_recorded_number(site, parsed, stored):
    landed = set()
    for link in parsed[(site / "ledger.html").resolve()].select("a.xb-evidence"):
        name, _, anchor = link["href"].partition("#")
        (target,) = parsed[(site / name).resolve()].find_all(id=anchor)
        key = link.find_parent(attrs={"data-paper": True})["data-paper"], anchor.removeprefix("claim-")
        landed.add(key)
        row = stored[key]
        for shown in (target, link.find_parent("tr")):
            assert row["claim"] in shown.text
            assert shown.select_one(".xb-verdict").text == words(row)
            assert [each.text for each in shown.select(".xb-deciding")] == [row["reading"]] * bool(row["n"])
        if row["n"] and " of " not in row["reading"]:
            printed = float(row["reading"].split()[0].replace("−", "-"))
            assert printed == pytest.approx(row["measured"], abs=0.00501)
        assert target.find_parent("section")["id"] != "the-verdicts"
    assert landed == stored.keys()


def test_the_ledger_filters_and_keeps_the_choice_in_its_address(page, stored):
    page.goto("ledger.html?paper=bicam&verdict=nonsense")
    shown = page.locator(".xb-verdict:visible")
    bicam = [row for row in stored.values() if row["paper"] == "bicam"]
    expect(shown).to_have_count(len(bicam))
    page.select_option("select[name=outcome]", "not run")
    page.reload()
    expect(shown).to_have_text(["not run"] * sum(row["outcome"] == "not run" for row in bicam))
    page.goto("ledger.html?source=ours")
    count = sum(row["source"] == "ours" for row in stored.values())
    expect(page.locator(".xb-filter output")).to_have_text(f"{count} of {len(stored)} claims")


def test_every_link_and_anchor_of_the_site_leads_somewhere(parsed):
    anchors = {path: {each["id"] for each in page.find_all(id=True)} for path, page in parsed.items()}
    broken, count = [], 0
    for path, page in parsed.items():
        for element in page.select("[href], [src]"):
            address = urlsplit(element.get("href") or element.get("src") or "")
            if address.scheme or address.netloc:
                continue
            count += 1
            target = (path.parent / unquote(address.path)).resolve() if address.path else path
            if not target.is_file() or unquote(address.fragment) not in {"", *anchors.get(target, ())}:
                broken.append((path.name, address.geturl()))
    assert count > 1000
    assert broken == []


def test_the_front_pages_first_screen_has_a_control_and_each_papers_verdicts(page, stored):
    page.set_viewport_size({"width": 1440, "height": 800})
    page.goto("index.html", wait_until="networkidle")
    quoted = re.findall(r'verdict\.(\w+)\["(\w+)"\]', (ROOT / "book/index.md").read_text())
    assert page.locator(".xb-verdict").all_inner_texts() == [words(stored[each]) for each in quoted]
    assert {paper for paper, _ in quoted} == {paper for paper, _ in stored}
    for shown in (page.locator(".xb-tile", has_text="Control").first, page.locator("table.xb-findings")):
        expect(shown).to_be_in_viewport(ratio=1)
    page.locator(".xb-evidence").first.click()
    expect(page.locator(":target .xb-deciding")).to_have_text(stored[quoted[0]]["reading"])
    expect(page.locator(":target .xb-deciding")).to_be_in_viewport()


@pytest.mark.parametrize("width", [360, 1440])
def test_a_tally_leads_to_the_rows_that_it_filters(page, width):
    page.set_viewport_size({"width": width, "height": 740})
    page.goto("index.html")
    page.locator("a[href^='ledger.html?paper=fact']").click()
    expect(page.locator("#xb-ledger-filter")).to_be_in_viewport()
    expect(page.locator("[data-paper=fact] tr[data-outcome]").first).to_be_in_viewport()


def test_the_primers_figure_follows_the_reader(page):
    page.goto("primer.html", wait_until="networkidle")
    figure = page.locator(".xb-explorer")

    def black_share():
        return figure.locator("canvas").evaluate("""canvas => {
            const { data } = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
            return data.filter((red, at) => at % 4 == 0 && !(red | data[at + 1] | data[at + 2])).length
                / (data.length / 4);
        }""")

    figure.locator("select[name=method]").select_option("Grad-CAM")
    figure.locator("select[name=fill]").select_option("Black")
    for step in (0, 7, 20):
        figure.locator("input").fill(str(step))
        expect(figure.locator("output")).to_contain_text(f"With {5 * step}% removed")
        assert black_share() == pytest.approx(step / 20, abs=0.02)
    figure.locator("select[name=fill]").select_option("Blur")
    assert black_share() < 0.01
    text = page.locator("article").text_content()
    pairs = re.findall(r"AUC is ([\d.]+) written out, and ([\d.]+) from the package", text)
    assert [float(ours) - float(theirs) for ours, theirs in pairs] == pytest.approx([0, 0], abs=2e-4)
    drawn = re.search(r"shaded area is (\d\.\d+)", figure.locator("output").inner_text())[1]
    assert float(drawn) == pytest.approx(float(pairs[0][1]), abs=1e-3)
    assert "It equals the package's: True" in text


def test_the_metrics_trial_draws_every_metric_and_ends_with_its_guide(page):
    page.goto("metrics.html", wait_until="networkidle")
    assert page.locator("#which-metrics-notice-the-damage img").count() == 12
    assert page.locator("#which-metric-when table").first.locator("tbody tr").count() == 12
