import re
import shutil
from contextlib import nullcontext
from html import unescape
from unittest import mock

import numpy as np
import pytest
from support.drawing import NO_UMAP
from support.planted import plant

import probekit
from probekit.core.stats.intervals import Interval, stored
from probekit.reports.study.figures import plot_by_layer, plot_by_tokens, plot_signal_table

pytestmark = pytest.mark.heavy
FIGURES = {
    "auc_by_layer", "baselines", "calibration", "confidence_patterns", "confidence_trajectories",
    "geometry_by_signal", "geometry_selected", "signal_by_set", "by_tokens_seen", "learning_curve",
}  # fmt: skip
MODEL = "<script>$\\x$</script>"


@pytest.fixture(scope="module", params=["without UMAP", pytest.param("with UMAP", marks=pytest.mark.slow)])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    options = {"problems": 30, "samples": 4, "signal": 3, "weights": MODEL}
    stores = [
        plant(folder / "stores/easy.zarr", **options),
        plant(folder / "stores/hard.zarr", start=100, correct=np.zeros(120, bool), **options),
        plant(folder / "stores/long.zarr", start=200, cut_off=np.ones(120, bool), **options),
    ]
    results = probekit.probe(stores[0], test=stores[1:], out=folder)
    shutil.rmtree(folder / "stores")  # the report needs the result files alone
    with nullcontext() if request.param == "with UMAP" else mock.patch(*NO_UMAP):
        return folder, results, probekit.report(folder).read_text()


def words(page):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", page.partition("<body>")[2])).split())


def test_the_page_opens_with_the_verdict_and_says_what_is_undefined(run):
    _, results, page = run
    assert words(page).startswith(
        "The stacked probe beats every baseline on held-out problems; it could not be measured on hard and long"
    )
    assert f"its pooled AUC is {results['evaluations'][0]['stacked']['auc']:.2f} [" in words(page)
    assert "On the test set long, it could not be measured: no finished, labelled traces." in words(page)
    assert f"The single probe Pooled AUC: Yes. It scores {results['evaluations'][0]['auc']:.2f} [" in words(page)
    assert "three in-distribution AUCs" in words(page)
    assert "The AUC is undefined here: one class only: all 120 traces are wrong." in words(page)
    assert "The AUC is undefined here: no finished, labelled traces." in words(page)


def test_the_page_is_self_contained_and_keeps_names_as_text(run):
    page = run[2]
    links = re.findall(r'(?:src|href)="([^"]{0,22})', page)
    assert links.count("data:image/png;base64,") == len(FIGURES)
    assert all(link.startswith(("data:", "#")) for link in links)
    assert page.count("<script") == 1
    assert MODEL in words(page)


def test_each_figure_is_saved_as_png_and_pdf(run):
    for kind, magic in (("png", b"\x89PNG"), ("pdf", b"%PDF")):
        paths = list(run[0].glob(f"figures/*.{kind}"))
        assert {path.stem for path in paths} == FIGURES
        assert all(path.read_bytes().startswith(magic) for path in paths)


def test_figures_show_the_numbers_in_the_results(run):
    results = run[1]
    by_layer = [row["sets"]["in-distribution"]["auc"] for row in results["features"] if row["signal"] == "mlp"]
    lines = plot_by_layer(results)[0, 1].lines
    assert list(lines[0].get_ydata()) == by_layer
    (ring,) = (line for line in lines if line.get_label() == "the chosen feature")
    assert ring.get_xydata().tolist() == [[2, by_layer[2]]]
    cells = [text.get_text()[:4] for text in plot_signal_table(results)[0, 0].texts]
    assert cells[3:] == [f"{results['signals'][1]['sets']['in-distribution']['auc']:.2f}", "unde", "unde"]


def test_the_axis_of_auc_by_tokens_has_numbers_even_if_no_point_is_hollow():
    point = {"tokens": 4, "ece": 0.1} | stored(auc=Interval(0.7, [0.6, 0.8]), within_problem_auc=Interval(0.6))
    live = {"partial": {"sets": [{"name": "a", "by_tokens": [point, point | {"tokens": 8}]}]}}
    axes = plot_by_tokens({"evaluations": [], "live": live})
    assert all("1.0" in [tick.get_text() for tick in panel.get_yticklabels()] for panel in axes[0, :2])


def test_a_tiny_run_without_topk_still_gets_a_report(tmp_path):
    store = plant(tmp_path / "s.zarr", problems=3, samples=2, correct=np.arange(6) % 2 == 0, topk=False)
    probekit.probe(store, out=tmp_path)
    text = words(probekit.report(tmp_path).read_text())
    assert "Pooled AUC: Can't tell." in text
    assert "since the topk signal is not stored" in text and "confidence patterns" not in text


@pytest.mark.usefixtures("no_pictures")
def test_the_verdict_and_the_page_come_before_the_embeddings_which_can_be_skipped(tmp_path, monkeypatch, capsys):
    store = plant(tmp_path / "s.zarr", problems=12, samples=4, signal=3, topk=False)
    probekit.probe(store, out=tmp_path)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(NO_UMAP[0], interrupt)
    with pytest.raises(KeyboardInterrupt):
        probekit.report(tmp_path)
    assert "is ready" in capsys.readouterr().err
    page = (tmp_path / "report.html").read_text()
    assert "pictures have not been drawn" in words(page)
    assert probekit.report(tmp_path, skip_embeddings=True).read_text() == page


@pytest.mark.usefixtures("no_pictures")
def test_skipping_the_embeddings_keeps_the_files_of_earlier_ones(run, tmp_path):
    folder = shutil.copytree(run[0], tmp_path / "copy")
    probekit.report(folder, skip_embeddings=True)
    assert {path.stem for path in folder.glob("figures/*.pdf")} == FIGURES
