"""Every kind of page in Chromium, with markup and formulas in each place that a user's text reaches."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from scipy.special import logit
from support.outcomes import CASES
from support.planted import plant

import probekit
from probekit.reports.viewer import sample_viewer

pytestmark = pytest.mark.heavy
FROZEN = Path(__file__).parents[1] / "frozen"
HOSTILE = '=1+1,"<img src=x onerror=alert(1)> $\\bad{$'
KINDS = ("results", "comparison", "solve", "loop", "eval", "train", "steer", "number", "classes", "explained")
# Of each element that holds a result: those that reach past the screen, or that scroll sideways.
OFF_SCREEN = """[...document.querySelectorAll("img, td, p, h1, .table, .wide, .trace, select, input")].filter(
    each => each.getBoundingClientRect().right > innerWidth || each.scrollWidth > each.clientWidth + 3
).map(each => each.outerHTML.slice(0, 80))"""
COLOURS = """[...document.querySelectorAll("h1, .finding p, a, td, figcaption, dd, summary")].map(each =>
    [getComputedStyle(each).color, getComputedStyle(each.closest(".finding") ?? document.body).backgroundColor])"""


def poisoned(value, key=None):
    if isinstance(value, dict):
        return {HOSTILE if key == "models" else name: poisoned(each, name) for name, each in value.items()}
    if isinstance(value, list):
        is_text = key == "notes" or (key == "examples" and not any(isinstance(each, dict) for each in value))
        return [HOSTILE] if is_text else [poisoned(each, key) for each in value]
    names = ("model", "started_from", "text", "texts", "label", "question", "response")
    return HOSTILE if key in names and isinstance(value, str) else value


def contrast(*colours):
    """As WCAG defines it."""
    channels = np.array([re.findall(r"\d+", each)[:3] for each in colours], float) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    light = linear @ [0.2126, 0.7152, 0.0722] + 0.05
    return light.max() / light.min()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        program = shutil.which("chromium") or playwright.chromium.executable_path
        if not Path(program).exists():
            pytest.skip("Chromium is not installed; `playwright install chromium` gets it")
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a folder's page on a phone. The page must log nothing, and ask for nothing else."""
    noise = []

    def opened(folder):
        page = browser.new_page(viewport={"width": 390, "height": 800}, has_touch=True)
        url = probekit.report(folder, skip_embeddings=True).as_uri()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda each: noise.append(str(each)))
        page.on("request", lambda request: request.url == url or noise.append(request.url))
        page.goto(url)
        return page

    yield opened
    assert noise == []


def downloaded(page, link):
    with page.expect_download() as download:
        link.click()
    return download.value.path().read_bytes()


@pytest.mark.parametrize("kind", KINDS)
def test_a_page_is_readable_and_keeps_text_as_text(visit, kind, tmp_path):
    folder = shutil.copytree(FROZEN / f"{kind}-v1", tmp_path / kind)
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(poisoned(json.loads(path.read_text()))))
    page = visit(folder)
    assert re.match(r"[^\n]+\n(.|\n)*?Next: ", page.inner_text("body")) and page.locator("h1 + .finding + nav").count()
    targets = page.evaluate(
        "[...document.querySelectorAll('nav a')].map(a => document.querySelector(a.hash).innerText)"
    )
    assert targets == page.locator("body > h2").all_inner_texts() and targets
    assert page.evaluate("document.documentElement.scrollHeight") < 6000
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert HOSTILE in page.inner_text("body")
    assert page.evaluate(OFF_SCREEN) == [] and page.evaluate("document.documentElement.scrollWidth") <= 390
    page.get_by_label("Enlarge").first.tap()
    assert page.evaluate("document.images[0].width / document.images[0].naturalWidth") > 0.5  # 9 points are 9 pixels
    page.set_viewport_size({"width": 1280, "height": 800})
    enlarged = page.evaluate("document.images[0].width")
    page.get_by_label("Enlarge").first.tap()
    assert enlarged > 1.4 * page.evaluate("document.images[0].width")
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert min(contrast(*pair) for pair in page.evaluate(COLOURS)) > 4.5
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert contrast(*backgrounds) > 10

    names = page.evaluate("[...document.querySelectorAll('a[download]')].map(each => each.download)")
    assert len(set(names)) == len(names) == 2 * page.locator("table").count() + page.locator("figure").count()
    assert downloaded(page, page.locator("a[download$='.pdf']").first).startswith(b"%PDF")
    assert b"\\toprule" in downloaded(page, page.locator("a[download$='.tex']").first)
    for table, link in zip(page.locator("table").all()[:6], page.locator("a[download$='.csv']").all(), strict=False):
        header, *rows = csv.reader(io.StringIO(downloaded(page, link).decode("utf-8-sig"), newline=""))
        assert len(set(header)) == len(header) and all(header) and len(rows) == table.locator("tbody tr").count()
        for row, line in zip(rows, table.locator("tbody tr").all_inner_texts(), strict=True):
            assert not any(re.match(r"[=+@]|'[-+]?\d|.*\d \[", cell) for cell in row)
            lows = [float(cell) for name, cell in zip(header, row, strict=True) if name.endswith(" low") and cell]
            shown = [float(each.replace(",", "")) for each in re.findall(r"\[([-+\d.,]+), ", line)]
            assert lows == pytest.approx(shown, abs=0.5 if kind == "steer" else 0.0051)


@pytest.mark.usefixtures("no_pictures")
def test_a_better_a_worse_and_an_inverted_verdict(visit, tmp_path):
    options = {"problems": 30, "samples": 4, "topk": False}
    test = plant(tmp_path / "negated.zarr", start=100, signal=-3, **options)
    probekit.probe(plant(tmp_path / "s.zarr", signal=3, **options), test=test, out=tmp_path / "out")
    page = visit(tmp_path / "out")
    expect(page.locator("h1")).to_have_text(
        re.compile("The stacked probe beats every measured baseline on held-out problems; it loses to .+ on negated")
    )
    expect(page.locator(".finding")).to_contain_text(
        re.compile("held-out.*test set negated.*inverted on negated", re.S)
    )
    expect(page.locator(".verdict")).to_contain_text(["Pooled AUC: Yes.", "Pooled AUC: No."])
    assert {"Pool", "ECE"} < set(page.locator("dt").all_text_contents())


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("case", [case for case in CASES if case.endswith("cut off")])
def test_a_page_of_responses_that_were_all_cut_off_opens_with_that(visit, case, tmp_path):
    make, headline, advice = CASES[case]
    (tmp_path / "results.json").write_text(json.dumps(make()))
    shutil.copy(FROZEN / "solve-v1/viewer.json", tmp_path)
    expect(visit(tmp_path).locator("h1, .finding")).to_contain_text([headline, advice])


def with_viewer(tmp_path, change):
    """A study's folder, whose tokens' values are marked as held out."""
    folder = shutil.copytree(FROZEN / "explained-v1", tmp_path / "study")
    stored = json.loads((folder / "viewer.json").read_text())
    stored["explanation"]["held_out"] = True
    change(stored)
    (folder / "viewer.json").write_text(json.dumps(stored))
    return folder, stored


def tints(spans):
    """From -1 for the fullest orange to 1 for the fullest blue."""
    found = spans.evaluate_all("spans => spans.map(each => getComputedStyle(each).backgroundColor.match(/[\\d.]+/g))")
    return [float(alpha) / 0.55 * (1 if red == "40" else -1) for red, _, _, alpha in found]


@pytest.mark.usefixtures("no_pictures")
def test_errors_can_be_searched_and_sorted_and_their_scores_reached_by_key_and_touch(visit, tmp_path):
    def change(stored):
        stored["examples"][0]["tokens"]["texts"][:2] = ["🙂\r\n", "北京 needle"]
        stored["examples"][0] |= {"reference": "11", "extracted_answer": "3", "grade_reason": "differs"}

    folder, stored = with_viewer(tmp_path, change)
    examples, first = stored["examples"], stored["examples"][0]["tokens"]
    page = visit(folder)
    page.get_by_label("List them all").check()
    shown, trace = page.locator(".viewer details:visible"), page.locator(".viewer details").first
    spans = trace.locator(".trace span")
    assert shown.count() == len(examples) and spans.all_text_contents()[1:] == first["texts"][1:]
    spans.nth(2).tap()
    expect(trace.locator("output")).to_contain_text(f"score {first['scores'][2]:.3g}, log-odds alone ")
    expect(trace.locator("output")).to_contain_text(f"alone {first['margins'][2]:.3g}")
    expect(trace).to_contain_text(re.compile(f"Reference: 11.*answer: 3.*reason: differs.*Id: {examples[0]['id']}"))
    trace.get_by_label("Token").focus()
    page.keyboard.press("ArrowLeft")
    expect(trace.locator("output")).to_contain_text(
        re.compile(f'Token 2 of .*"北京 needle": .*{first["scores"][1]:.3g}')
    )
    curve = [1 - float(each.split(",")[1]) for each in trace.locator("polyline").get_attribute("points").split()[::2]]
    assert curve == pytest.approx(first["scores"], abs=1e-3)
    assert tints(spans) == pytest.approx((logit(curve) / 4).clip(-1, 1), abs=0.02)
    page.get_by_label("Colour by").select_option("margin")
    assert tints(spans) == pytest.approx((np.array(first["margins"]) / 4).clip(-1, 1), abs=0.02)
    expect(page.locator(".legend:visible")).to_contain_text(re.compile(r"wrong.*-4.*00\.50.*\+4", re.S))
    page.get_by_label("Search").fill("NEEDLE")
    expect(shown).to_have_count(1)
    page.get_by_label("Search").fill("")
    page.get_by_label("Show").select_option("too low")
    page.get_by_label("Sort by").select_option(label="highest score")
    expected = sorted((each["score"] for each in examples if each["error"] == "too low"), reverse=True)
    assert [float(each.get_attribute("data-score")) for each in shown.all()] == expected
    assert page.locator("details:has(#which-tokens-the-direction-promotes) tbody tr").count() == 15

    page.goto("about:blank")
    page.go_back()
    assert page.get_by_label("Show").input_value() == "" and page.get_by_label("Colour by").input_value() == "score"
    assert [int(each.get_attribute("data-place")) for each in shown.all()] == list(range(6))


@pytest.mark.usefixtures("no_pictures")
def test_colours_from_a_probe_that_trained_on_the_trace_are_not_shown(visit, tmp_path):
    page = visit(shutil.copytree(FROZEN / "explained-v1", tmp_path / "study"))
    assert page.locator(".trace").count() and not page.locator(".trace span, .legend").count()


@pytest.mark.usefixtures("no_pictures")
def test_long_traces_keep_both_ends_and_the_page_stays_small(visit, tmp_path):
    values = np.random.default_rng(0).random(16_000).tolist()

    def change(stored):
        tokens = {"texts": ["start", *['"<&>"'] * 15_998, "end"], "margins": values, "scores": values}
        stored["examples"] = [stored["examples"][0] | {"tokens": tokens, "question": "<" * 50_000}] * 40
        stored["stacked_examples"] = stored["examples"]

    folder, _ = with_viewer(tmp_path, change)
    page = visit(folder)
    trace = page.locator(".viewer details:visible").first
    assert (folder / "report.html").stat().st_size < 6e6
    assert trace.get_attribute("data-probe") == "stacked probe" and trace.locator(".trace span").count() == 16_000
    page.get_by_label("Probe").first.select_option("single probe")
    trace.locator("summary").tap()
    expect(trace.locator(".trace")).to_contain_text(re.compile(r"^start.*\[15,3\d\d tokens left out\].*end$", re.S))
    expect(trace.locator("output")).to_contain_text(f'Token 16000 of 16000, "end": score {values[-1]:.3g}')


def test_the_viewer_of_solve_says_how_many_traces_it_leaves_out():
    view = json.loads((FROZEN / "solve-v1/viewer.json").read_text())["traces"][0]
    viewer = sample_viewer([view] * 203)
    assert (len(viewer.traces), viewer.left_out) == (200, 3)
