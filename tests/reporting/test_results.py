"""What commands return."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.planted import plant

import probekit
from probekit import ProbekitError
from probekit.core.job import execute
from probekit.core.stats import intervals
from probekit.probes.analysis.comparison import compare_runs
from probekit.reports import registry
from probekit.reports.page import Finding, Page, measurement
from probekit.reports.style import panels
from probekit.reports.summary import Results
from probekit.store.results import ResultsJob, read_results

FROZEN = Path(__file__).parents[1] / "frozen"


def frozen(name):
    return Results(read_results(FROZEN / f"{name}-v1"), FROZEN / f"{name}-v1")


def test_results_stand_for_their_folder():
    assert Path(frozen("solve")) == FROZEN / "solve-v1"
    with pytest.raises(ProbekitError, match="no folder"):
        Path(Results(frozen("solve")))


def test_the_repr_is_one_short_line():
    results = Results(frozen("results"), Path("out"))
    assert repr(results) == "<Results of probe in out: see .summary() and .to_pandas()>"


def numbers(frame, **columns):
    """The value and the bounds in the one row that has these columns, with None for NaN."""
    assert list(frame.dtypes[-3:].items()) == [("value", float), ("low", float), ("high", float)]
    (row,) = frame[(frame[list(columns)] == pd.Series(columns)).all(axis=1)].itertuples()
    return [None if np.isnan(each) else each for each in (row.value, row.low, row.high)]


def stored(row, value="value", ci="ci"):
    return [row[value], *(row[ci] or [None, None])]


@pytest.mark.heavy
def test_the_tables_of_probe_and_compare_hold_the_stored_numbers(tmp_path):
    test = plant(tmp_path / "hard.zarr", problems=30, start=100, correct=np.zeros(180, bool))
    results = probekit.probe(plant(tmp_path / "s.zarr", problems=30, signal=1), test=test, out=tmp_path / "out")
    own, frame = results["evaluations"][0], results.to_pandas()
    assert all([own["auc_ci"], own["within_problem_auc_ci"]])
    assert numbers(frame, set="hard", metric="auc") == [None] * 3
    assert numbers(frame, set=own["name"], metric="ece") == [own["ece"], None, None]
    baselines, features = results.to_pandas("baselines"), results.to_pandas("features")
    assert features["set"].value_counts().to_dict() == dict.fromkeys([own["name"], "hard", "s"], 2 * 5)
    row = next(row for row in results["features"] if row["layer"] == 2)["sets"][own["name"]]
    for metric in ("auc", "within_problem_auc"):
        assert numbers(frame, set=own["name"], metric=metric) == stored(own, metric, f"{metric}_ci")
        assert numbers(features, set=own["name"], layer=2, metric=metric) == stored(row, metric, f"{metric}_ci")
    for metric in ("auc", "within_problem_auc", "difference", "within_problem_difference"):
        expected = stored(own["baselines"]["text"], metric, f"{metric}_ci")
        assert numbers(baselines, set=own["name"], baseline="text", metric=metric) == expected

    probekit.probe(plant(tmp_path / "t.zarr", problems=30, signal=3, seed=1), out=tmp_path / "other")
    compared = Results({"kind": "comparison", **compare_runs({"a": tmp_path / "out", "b": tmp_path / "other"}, 0)})
    (pair,) = compared["comparisons"]
    row = next(row for row in pair["features"] if row["layer"] == 2)
    for metric in ("difference", "within_problem_difference"):
        assert numbers(compared.to_pandas(), run="b", metric=metric) == stored(pair["selected"], metric, f"{metric}_ci")
        assert numbers(compared.to_pandas("features"), layer=2, metric=metric) == stored(row, metric, f"{metric}_ci")


@pytest.mark.parametrize("metric", ["accuracy", "tokens", "difference"])
def test_the_tables_of_solve_and_the_loop_hold_the_stored_numbers(metric):
    results, loop = frozen("solve"), frozen("loop")
    for each in results["comparison"]["strategies"]:
        for point in each["points"]:
            found = numbers(results.to_pandas(), strategy=each["name"], samples=point["samples"], metric=metric)
            assert found == stored(point, metric, f"{metric}_ci")
    rule = results["rules"][0]
    found = numbers(results.to_pandas("rules"), rule=rule["name"], threshold=rule["threshold"], metric=metric)
    assert found == stored(rule["measured"], metric, f"{metric}_ci")
    row = loop["loop"]["rows"][1]
    assert numbers(loop.to_pandas(), strategy=row["name"], metric=metric) == stored(row[metric])


def test_the_tables_of_eval_and_train_hold_the_stored_numbers():
    results, training = frozen("eval"), frozen("train")
    metrics = [(test, *each) for test, run in results["models"]["tiny"].items() for each in run["metrics"].items()]
    frame = results.to_pandas()
    assert len(frame) == len(metrics) > 0
    for test, name, metric in metrics:
        assert numbers(frame, model="tiny", test=test, metric=name) == stored(metric)
    log = training.to_pandas().pivot(index="step", columns="metric", values="value")
    assert log.reset_index().to_dict("records") == training["stages"][0]["log"]


def test_an_empty_table_has_its_columns_and_an_unknown_one_is_refused():
    results = Results(frozen("solve") | {"comparison": None})
    assert results.to_pandas().to_dict("list") == {"metric": [], "value": [], "low": [], "high": []}
    with pytest.raises(ProbekitError, match=r"no table 'log'\. They have: strategies, rules"):
        results.to_pandas("log")


class CoinPage(Page):
    def finding(self):
        return Finding("The coin is fair", ["<b> tossed it."], "toss it again.")

    def tables(self):
        return {"tosses": [measurement(self.results, coin="<b>")]}

    def figures(self):
        return {"heads": lambda: panels(1, 1, 1, 1)}


def test_a_new_kind_is_one_class_and_one_registration(tmp_path, monkeypatch):
    class CoinJob(ResultsJob):
        name = kind = "coin"

        def run(self):
            self.save(intervals.stored(heads=intervals.Interval(0.5, [0.4, 0.6])))

    results = Results(execute(CoinJob(tmp_path)), tmp_path)
    with pytest.raises(ProbekitError, match="results of the kind 'coin'"):
        probekit.report(results)
    monkeypatch.setattr(registry, "_PAGES", {})
    registry.register_page("coin", f"{__name__}:CoinPage")
    assert numbers(results.to_pandas(), coin="<b>", metric="heads") == [0.5, 0.4, 0.6]
    assert results.summary().startswith("The coin is fair.") and "0.50 [0.40, 0.60]" in results._repr_html_()
    page = probekit.report(results).read_text()
    assert "<h1>The coin is fair" in page and "[0.40, 0.60]" in page and "<img" in page and "<b>" not in page
    assert len(probekit.plot(results, "heads")) == 1
