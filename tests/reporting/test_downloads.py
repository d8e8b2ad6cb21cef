"""Tables as CSV and LaTeX, the fonts of figures, and a page that has no room for them all."""

import io
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import matplotlib as mpl
import pandas as pd
import pytest

import probekit
from probekit.core.display import as_html
from probekit.core.stats.intervals import Interval
from probekit.reports.downloads import as_csv, as_latex
from probekit.reports.style import panels, settings
from probekit.reports.wording import bracketed, number, signed

ROWS = [
    ["", "Lead", "Tokens", "Tokens"],
    ["=A1", signed(Interval(0.08123, [-0.011, 0.15])), number(1234.5, ",.0f"), 3],
    ["[a_b] 5% & <$>", bracketed(Interval(-0.5), problems=7), number(None), -4],
    ["\t-1+A1", "3 of 4", "-", 0],
]


def test_a_csv_has_exact_numbers_unique_headers_and_no_formula():
    table = pd.read_csv(io.StringIO(as_csv(ROWS))).astype(object)
    assert table.where(table.notna(), None).to_dict("list") == {
        "Measure": ["'=A1", "[a_b] 5% & <$>", "'\t-1+A1"],
        "Lead value": [0.08123, -0.5, None],
        "Lead low": [-0.011, None, None],
        "Lead high": [0.15, None, None],
        "Lead problems": [None, 7, None],
        "Lead note": [None, None, "3 of 4"],
        "Tokens": [1234.5, None, None],
        "Tokens (2)": [3, -4, 0],
    }


def test_latex_and_html_keep_text_as_text():
    lines = as_latex(ROWS).splitlines()
    assert lines[1] == r"\begin{tabular}{lrrr}"
    assert lines[5] == r"=A1 & $+0.08$ {[}$-0.01$, $+0.15${]} & $1{,}234$ & 3 \\"
    assert lines[6].startswith(r"{[}a\_b{]} 5\% \& \textless{}\$\textgreater{} & $-0.50$, n=$7$ & undefined")
    assert r"\input" not in as_latex([["a"], [r"\input{x}"]]) and "<img" not in as_html(
        ["<img>", [["<img>"], ["<img>"]]]
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_wide_and_long_tables_fit_a_latex_page(tmp_path):
    cells = ["a set with a long name", "HuggingFaceTB/SmolLM2-135M-Instruct", *[ROWS[1][1]] * 7, "a remark " * 9]
    tables = [as_latex([["Stacked probe's lead"] * 10, *[cells] * count]) for count in (2, 60)]
    start = r"\documentclass{article}\usepackage{array,booktabs,longtable}\begin{document}"
    (tmp_path / "t.tex").write_text("\n\n".join([start, as_latex(ROWS), *tables, r"\end{document}"]))
    log = subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, capture_output=True, check=True).stdout
    assert b"Overfull" not in log and tables[0].count("$+0.08$") == 2 * 7


@pytest.mark.parametrize("kind", ["png", "pdf"])
def test_a_figure_has_a_glyph_for_chinese_japanese_and_korean(kind, caplog):
    with mpl.rc_context(settings()), warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of each that it lacks
        axes = panels(1, 1, 2, 1)[0, 0]
        axes.set_title("数学题 ひらがな 한국어", fontweight="bold")
        axes.figure.savefig(content := io.BytesIO(), format=kind)
    assert "findfont" not in caplog.text
    assert kind == "png" or (b"NotoSansCJK" in content.getvalue() and len(content.getvalue()) < 100_000)


@pytest.mark.heavy
def test_figures_that_would_overfill_the_page_stay_in_their_folder(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parents[1] / "frozen/number-v1", tmp_path / "study")
    whole = probekit.report(folder).read_text()
    monkeypatch.setattr("probekit.reports.rendering.PAGE_BYTES", limit := len(whole) // 2)
    page = probekit.report(folder).read_text()
    assert len(page.encode()) <= limit and 0 < page.count("<img") < whole.count("<img")
    assert all((folder / name).exists() for name in re.findall(r"<code>(figures/.*?)</code>", page))
