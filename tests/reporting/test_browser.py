"""Every kind of page in Chromium, with markup and formulas in each place that a user's text reaches."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import probekit
from probekit.core.display import as_csv, as_html

pytestmark = pytest.mark.heavy
FROZEN = Path(__file__).parents[1] / "frozen"
HOSTILE = '=1+1,"<img src=x onerror=alert(1)> $\\bad{$'
KINDS = ("results", "comparison", "solve", "loop", "eval", "train")


def poisoned(value, key=None):
    if isinstance(value, dict):
        return {HOSTILE if key == "models" else name: poisoned(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [HOSTILE] if key in ("examples", "notes") else [poisoned(each, key) for each in value]
    return HOSTILE if key in ("model", "started_from", "text", "label") and isinstance(value, str) else value


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        program = shutil.which("chromium") or playwright.chromium.executable_path
        if not Path(program).exists():
            pytest.skip("Chromium is not installed; `playwright install chromium` gets it")
        yield playwright.chromium.launch(executable_path=program)


@pytest.mark.parametrize("kind", KINDS)
def test_a_page_is_quiet_readable_and_keeps_text_as_text(browser, kind, tmp_path, no_umap):
    folder = shutil.copytree(FROZEN / f"{kind}-v1", tmp_path / kind)
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(poisoned(json.loads(path.read_text()))))
    page, noise, url = browser.new_page(), [], probekit.report(folder).as_uri()
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda each: noise.append(str(each)))
    page.on("request", lambda request: request.url == url or noise.append(request.url))
    page.goto(url)
    for summary in page.locator("summary").all():
        summary.click()
    assert HOSTILE in page.inner_text("body")
    for width in (1366, 375):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        scales = page.evaluate("[...document.images].map(image => image.width / image.naturalWidth)")
        assert scales and min(scales) > 0.5  # so that a figure's 9-point text has 9 pixels or more
    for table, link in zip(page.locator("table").all(), page.locator("a[download]").all(), strict=True):
        with page.expect_download() as download:
            link.click()
        with download.value.path().open(encoding="utf-8-sig", newline="") as file:
            cells = [cell for row in csv.reader(file) for cell in row]
        assert [cell.removeprefix("'") for cell in cells] == table.locator("th, td").all_text_contents()
        assert not any(cell.startswith(("=", "+", "@")) for cell in cells)
    assert noise == []


def test_no_cell_becomes_a_formula_or_markup():
    (row,) = csv.reader([as_csv([["=A1", " +1", "-0.5", "-1+A1", "@x", "\t=1", "a=b", 3]])])
    assert row == ["'=A1", "' +1", "-0.5", "'-1+A1", "'@x", "'\t=1", "a=b", "3"]
    assert "<img" not in as_html([HOSTILE, [[HOSTILE], [HOSTILE]]])
