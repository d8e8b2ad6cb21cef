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
from support.planted import plant

import probekit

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
    assert targets == page.locator("h2").all_inner_texts() and len(targets) > 1
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert HOSTILE in page.inner_text("body")
    assert page.evaluate(OFF_SCREEN) == [] and page.evaluate("document.documentElement.scrollWidth") <= 390
    page.get_by_label("Enlarge").first.tap()
    assert page.evaluate("document.images[0].width / document.images[0].naturalWidth") > 0.5  # 9 points are 9 pixels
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
    expect(page.locator(".finding")).to_contain_text(re.compile(r"\(better\).*\(worse\).*inverted on negated", re.S))
    expect(page.locator(".verdict")).to_contain_text(["Pooled AUC: Yes.", "Pooled AUC: No."])
    assert {"Pool", "ECE"} < set(page.locator("dt").all_inner_texts())


@pytest.mark.usefixtures("no_pictures")
def test_errors_can_be_searched_and_sorted_and_their_scores_reached_by_key_and_touch(visit, tmp_path):
    folder = shutil.copytree(FROZEN / "explained-v1", tmp_path / "study")
    stored = json.loads((folder / "viewer.json").read_text())
    examples, first = stored["examples"], stored["examples"][0]["tokens"]
    first["texts"][:2] = ["🙂\r\n", "北京 needle"]
    (folder / "viewer.json").write_text(json.dumps(stored))
    page = visit(folder)
    shown, trace = page.locator(".viewer details:visible"), page.locator(".viewer details").first
    spans = trace.locator(".trace span")
    assert shown.count() == len(examples) and spans.all_text_contents()[1:] == first["texts"][1:]
    spans.nth(2).tap()
    expect(trace.locator("output")).to_contain_text(f"margin {first['margins'][2]:.3g}, score {first['scores'][2]:.3g}")
    trace.get_by_label("Token").focus()
    page.keyboard.press("ArrowLeft")
    expect(trace.locator("output")).to_contain_text(
        re.compile(f'Token 2 of .*"北京 needle": .*{first["scores"][1]:.3g}')
    )
    colours = [
        spans.nth(pick(first["margins"])).evaluate("span => span.style.background") for pick in (np.argmin, np.argmax)
    ]
    assert colours[0] != colours[1] and len(trace.locator("polyline").get_attribute("points").split()) == spans.count()
    page.get_by_label("Search").fill("NEEDLE")
    expect(shown).to_have_count(1)
    page.get_by_label("Search").fill("")
    page.get_by_label("Show").select_option("too low")
    page.get_by_label("Sort by").select_option(label="highest score")
    expected = sorted((each["score"] for each in examples if each["error"] == "too low"), reverse=True)
    assert [float(each.get_attribute("data-score")) for each in shown.all()] == expected
    assert page.locator("#which-tokens-the-direction-promotes ~ .table").first.locator("tbody tr").count() == 15


@pytest.mark.usefixtures("no_pictures")
def test_long_traces_keep_both_ends_and_the_page_stays_small(visit, tmp_path):
    folder = shutil.copytree(FROZEN / "explained-v1", tmp_path / "study")
    stored, values = json.loads((folder / "viewer.json").read_text()), np.random.default_rng(0).random(16_000).tolist()
    tokens = {"texts": ["start", *['"<&>"'] * 15_998, "end"], "margins": values, "scores": values}
    stored["examples"] = [stored["examples"][0] | {"tokens": tokens, "question": "<" * 50_000}] * 40
    (folder / "viewer.json").write_text(json.dumps(stored))
    trace = visit(folder).locator(".viewer details").first
    assert (folder / "report.html").stat().st_size < 6e6
    expect(trace.locator(".trace")).to_contain_text(re.compile(r"^start.*\[13,50\d tokens left out\].*end$", re.S))
    expect(trace.locator("output")).to_contain_text(f'Token 16000 of 16000, "end": margin {values[-1]:.3g}')
