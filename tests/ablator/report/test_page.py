"""index.html in a browser: at a desktop's and a phone's width, and printed."""

import csv
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import StudyDriver, require_program
from PIL import Image
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.slow

DESKTOP_WIDTH, PHONE_WIDTH = 1920, 360
OMEGAS = [1, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.5, 0.25, 0.1, 0.01]
TALL_TABLE_RATES = [round(0.03 * index, 2) for index in range(1, 33)]
MARKUP = "</script><img src=x>"
COMMON_REVISION, OTHER_REVISION = "1.0+aaaa", "1.1+bbbb"
GRID = f"""
[[table]]
number = 7
rows = [{{ rate = 0.1, label = "{MARKUP}" }}, {{ rate = 0.4 }}]
columns = {{ omega = {OMEGAS} }}
[[table]]
number = 40
set = {{ seed = 0 }}
rows = {{ rate = {TALL_TABLE_RATES} }}
metric = ["psnr_db", "ssim", "mse"]
[[figure]]
number = 1
lines = "rate"
[[claim]]
name = "True"
tables = [7]
this = {{ omega = 1 }}
that = {{ omega = 0.1 }}
[[claim]]
name = "False"
tables = [7]
this = {{ omega = 0.25 }}
that = {{ omega = 1 }}
"""
# Return the text of each displayed table cell that is outside the window or clipped, or that overlaps another one.
FIND_HIDDEN_CELLS = """() => {
  const isHidden = (cell) => {
    const box = cell.getBoundingClientRect(), panel = cell.closest('.panel').getBoundingClientRect();
    const next = cell.nextElementSibling?.getBoundingClientRect();
    const overlaps = next?.width && next.left < box.right - 1 && next.top < box.bottom - 1;
    return box.left < 0 || box.right > Math.min(innerWidth, panel.right + 1) || overlaps
      || cell.scrollWidth > cell.clientWidth + 1;
  };
  const cells = [...document.querySelectorAll('.panel :is(td, th)')].filter((cell) => cell.checkVisibility());
  return cells.filter(isHidden).map((cell) => cell.textContent);
}"""


def get_psnr(settings):
    return 20 + 10 * settings["rate"] + settings["omega"] + 0.04 * settings["seed"] * settings["omega"]


@pytest.fixture(scope="module")
def reported_study(tmp_path_factory, image_directory):
    """Return a study with its full report. Validation and test PSNR rank the designs in opposite order."""
    study = StudyDriver(tmp_path_factory.mktemp("page"), image_directory)
    study("plan", study.write_grid(GRID, rate=[0.1, 0.4], seed=[0, 1, 2]))
    for run in study.query_rows():
        is_other = (run["rate"], run["omega"], run["seed"]) == (0.4, 0.5, 2)
        (directory := study.workspace.get_run(run["run_id"])).path.mkdir(exist_ok=True)
        attempt = {"started_at": "2026-01-01T10:00:00+00:00", "ended_at": "2026-01-01T10:05:00+00:00"}
        attempt |= {
            "host": "secret-node",
            "device": "a GPU",
            "revision": OTHER_REVISION if is_other else COMMON_REVISION,
        }
        directory.write_attempt(attempt)
    study.store_results(get_psnr)
    study("report", "--all", "--compare")
    return study


@pytest.fixture(scope="module")
def browser_tab():
    require_program(executable := shutil.which("chromium"), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable).new_page()


@pytest.fixture
def open_page(browser_tab, reported_study):
    """Return a function that loads the report. The test fails on a script error or a request for another resource."""
    url, problems = (reported_study.directory / "report/index.html").as_uri(), []

    def record_error(error):
        problems.append(error)

    def record_request(request):
        if not request.url.startswith((url, "data:")):
            problems.append(request.url)

    def load_page(width, fragment=""):
        browser_tab.goto("about:blank")
        browser_tab.set_viewport_size({"width": width, "height": 800})
        browser_tab.goto(url + fragment)
        return browser_tab

    browser_tab.on("pageerror", record_error)
    browser_tab.on("request", record_request)
    yield load_page
    browser_tab.remove_listener("pageerror", record_error)
    browser_tab.remove_listener("request", record_request)
    assert not problems


def find_run_id(study, rate, omega, seed):
    (run_id,) = (r["run_id"] for r in study.query_rows() if (r["rate"], r["omega"], r["seed"]) == (rate, omega, seed))
    return run_id


def read_rows(table):
    return table.evaluate("table => [...table.rows].map(row => [...row.cells].map(cell => cell.textContent.trim()))")


def test_best_design_is_selected_on_validation_and_ends_the_report(reported_study):
    answer = " ".join((reported_study.directory / "report/answer.txt").read_text().split())
    assert answer.startswith("The answer Build omega=0.01. It is best on validation")
    assert " ".join(reported_study("report").split()).endswith(answer)


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
def test_number_in_the_answer_leads_to_its_cells_and_run(reported_study, open_page, width):
    page = open_page(width)
    dialog = page.locator("dialog")
    expect(page.locator(".recommendation")).to_be_in_viewport()
    page.locator("#answer tr", has_text=re.compile(r"^ω=1(?!\d)")).get_by_role("link", name="-1.03", exact=True).click()

    rows = read_rows(dialog.locator("table"))[1:]
    cell_settings = [{"rate": rate, "omega": omega} for rate in (0.1, 0.4) for omega in (0.01, 1)]
    expected = [" ".join(f"{get_psnr(s | {'seed': seed}):.2f}" for seed in range(3)) for s in cell_settings]
    assert sorted(row[2] for row in rows) == expected
    assert sum(f"Table 7: {MARKUP}, ω=" in row[0] for row in rows) == 2
    assert dialog.locator("img").count() == 0

    dialog.get_by_role("link", name="25.08", exact=True).click()
    expect(dialog.locator("h2")).to_have_text(f"Run {find_run_id(reported_study, 0.4, 1, 2)}, seed 2: done")
    details = dict(zip(*(dialog.locator(tag).all_text_contents() for tag in ("dt", "dd")), strict=True))
    expected = {"PSNR (dB)": "25.08", "rate": "0.4", "omega": "1", "device": "a GPU", "code version": COMMON_REVISION}
    assert {name: details[name] for name in expected} == expected
    assert dialog.locator(".chart title").all_text_contents() == [
        "1: 24.08", "2: 25.08", "10: 24.08", "20: 24.58", "30: 24.75",
    ]  # fmt: skip
    assert dialog.evaluate("dialog => dialog.scrollWidth <= dialog.clientWidth")

    dialog.get_by_role("link", name="Table 7").click()
    expect(page.locator(".highlighted")).to_have_text("25.04 ± 0.10")
    expect(page.locator(".highlighted")).to_be_in_viewport()
    page.go_back()
    expect(dialog.locator("h2")).to_contain_text("seed 2")


def test_score_in_the_answers_sentence_leads_to_its_cells(open_page):
    page = open_page(PHONE_WIDTH)
    page.locator(".recommendation").get_by_role("link", name="22.51 dB").click()
    assert [row[1] for row in read_rows(page.locator("dialog table"))[1:]] == ["21.01 ± 0.00", "24.01 ± 0.00"]


def test_every_link_shows_the_number_that_it_came_from(open_page):
    page = open_page(DESKTOP_WIDTH)
    views = page.evaluate(
        """() => [...document.querySelectorAll('td a')].map((link) => {
          const [, view, key] = link.hash.match(/#(\\w+)-(\\w+)/);
          const element = createElement('div', {}, VIEWS[view](key));
          const values = [...element.querySelectorAll('td:nth-child(2)')].map((cell) => cell.textContent);
          return [link.closest('section').id, link.textContent, element.querySelector('h2').textContent, values];
        })"""
    )
    table_views = [(text, heading) for section, text, heading, _ in views if section.startswith("table-")]
    assert len(table_views) == 2 * len(OMEGAS) + 3 * len(TALL_TABLE_RATES)
    assert all(heading.startswith(f"{text}: ") for text, heading in table_views)
    assert {section for section, *_ in views} >= {"answer", "claims", "effects"}
    for _, text, _, values in (view for view in views if view[0] == "claims" and " to " not in view[1]):
        means = sorted(float(value.split()[0]) for value in values)  # two designs at each of two rates
        assert abs(float(text)) == pytest.approx((sum(means[1::2]) - sum(means[::2])) / 2, abs=0.011)
    anchors = page.eval_on_selector_all("nav a, h4 a", "links => links.map(link => link.hash)")
    assert all(page.locator(anchor).count() == 1 for anchor in set(anchors))


def test_mixed_code_versions_are_flagged(reported_study, open_page):
    page = open_page(DESKTOP_WIDTH)
    expect(page.locator("#table-7 .warning")).to_contain_text(f"{COMMON_REVISION} (65 runs), {OTHER_REVISION} (1 run)")
    assert page.locator("#table-40 .warning").count() == 0
    for _ in range(2):  # a dismissed view opens again
        page.locator(".mixed a").click()
        expect(page.locator("dialog .warning")).to_contain_text("Mixed code versions")
        assert [row[1::2] for row in read_rows(page.locator("dialog table"))[1:]] == [
            ["24.50", COMMON_REVISION], ["24.52", COMMON_REVISION], ["24.54", OTHER_REVISION],
        ]  # fmt: skip
        page.keyboard.press("Escape")
        page.wait_for_function("() => !location.hash")
    run_id = find_run_id(reported_study, 0.4, 0.5, 2)
    expect(open_page(PHONE_WIDTH, f"#run-{run_id}").locator("dialog")).to_contain_text(OTHER_REVISION)


def test_no_cell_is_hidden_at_any_width(open_page):
    page, displayed_values = open_page(DESKTOP_WIDTH), []
    assert page.locator("#table-7 table").count() == 1
    for width in (DESKTOP_WIDTH, 1000, PHONE_WIDTH, 280):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function(f"() => fittedWindowWidth === {width}")
        assert page.evaluate(FIND_HIDDEN_CELLS) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        displayed_values.append(sorted(page.locator("td a:visible").all_text_contents()))
    assert displayed_values == displayed_values[:1] * 4


def test_verdicts_differ_in_mark_and_color_in_both_color_schemes(open_page):
    page, backgrounds = open_page(DESKTOP_WIDTH), set()
    get_styles = """cells => cells.map(cell =>
      [cell.textContent, getComputedStyle(cell, '::before').content, getComputedStyle(cell).color])"""
    for color_scheme in ("dark", "light"):
        page.emulate_media(color_scheme=color_scheme)
        supported, contradicted = page.eval_on_selector_all("#claims .verdict > *", get_styles)
        assert (supported[:2], contradicted[:2]) == (["supported", '"✓"'], ["contradicted", '"✗"'])
        assert supported[2] != contradicted[2]
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_downloads_hold_what_the_page_shows(reported_study, open_page):
    page = open_page(DESKTOP_WIDTH)

    def download_file(section, label):
        with page.expect_download() as event:
            page.locator(section).get_by_role("link", name=label, exact=True).click()
        path = Path(event.value.path())
        assert path.read_bytes() == (reported_study.directory / "report" / event.value.suggested_filename).read_bytes()
        return path

    def download_rows(section, label):
        return list(csv.reader(download_file(section, label).read_text(encoding="utf-8-sig").splitlines()))

    shown = [row[2:] for row in read_rows(page.locator("#table-7 table")) if row[1] == "measured"]
    assert [row[2:] for row in download_rows("#table-7", "CSV as shown") if row[1] == "measured"] == shown
    header, *rows = download_rows("#table-7", "tidy CSV")
    first_cell = dict(zip(header, rows[0], strict=True))
    assert shown[0][0].startswith(f"{float(first_cell['value']):.2f} ± ")
    assert first_cell["run_ids"].split() == [find_run_id(reported_study, 0.1, 1, seed) for seed in range(3)]
    for section in ("#answer", "#claims", "#effects"):
        header, *rows = download_rows(section, "tidy CSV")
        verdicts = page.locator(f"{section} .verdict").all_text_contents()
        assert [row[header.index("verdict")] for row in rows] == verdicts != []
    with Image.open(download_file("#figure-1", "PNG")) as image:
        assert image.format == "PNG"


def test_printed_page_has_every_value_and_unbroken_row_groups(open_page, tmp_path):
    require_program(shutil.which("pdftotext"), "Poppler")
    page = open_page(PHONE_WIDTH)
    values = page.locator("#table-7 td a:visible").all_text_contents()
    page.pdf(path=tmp_path / "page.pdf", format="A4")
    text = subprocess.check_output(["pdftotext", "-layout", tmp_path / "page.pdf", "-"], text=True)
    table = text[text.index("Table 7\n") : text.index("Table 40\n")]
    assert sorted(re.findall(r"\d\d\.\d\d ± \d\.\d\d", table)) == sorted(values)
    assert re.search(r"ω=0\.01 +linear", table)
    assert re.search(r"against +verdict +difference", text)  # on paper the answer is a table, not a list
    sheets = [re.findall(r"^ *(0\.\d+) +(?:PSNR|SSIM|MSE)", sheet, re.M) for sheet in text.split("\f")]
    assert sum(map(bool, sheets)) > 1
    assert sum(map(len, sheets)) == 3 * len(TALL_TABLE_RATES)
    assert all(rates.count(rate) == 3 for rates in sheets for rate in rates)


def test_page_explains_symbols_and_names_no_host_or_directory(reported_study):
    page = (reported_study.directory / "report/index.html").read_text()
    assert "no readable <code>scores.npz</code> here" in page
    assert "ω: the loss weighs" in page
    assert "(n=3)" not in page
    assert "secret-node" not in page
    assert str(reported_study.image_directory) not in page


def test_page_of_an_unfinished_study_warns_of_an_edited_plugin(study):
    source = "from core.projectors import DnCNN\nclass Mine(DnCNN):\n    gain = {}\n"
    (plugin_file := study.directory / "mine.py").write_text(source.format(1))
    study("plan", study.write_grid("[[figure]]\nnumber = 1", projector="mine:Mine"))
    plugin_file.write_text(source.format(2))
    study("report", "--all")
    assert "mine:Mine was edited after study grid was planned" in study.stderr
    page = (study.directory / "report/index.html").read_text()
    assert '<p class="note warning">mine:Mine was edited' in page
    assert '<a href="#cell-0">missing</a>' in page


def test_published_page_claims_no_runs(study):
    study("report", "--all", "--published")
    page = re.sub('"data:[^"]*"', "", (study.directory / "report/index.html").read_text())
    assert (page.count("We hold no published curve"), page.count("<figure>")) == (6, 7)
    assert not re.search(r"-0\.00\b|one run's evidence|one run&#39;s evidence|Sample reconstructions|#cell-", page)
