"""What each released format version stored must open, whole, for good. Never edit these samples."""

import json
import shutil
from dataclasses import astuple
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.special import logit
from support.drawing import page_text
from support.planted import LAYERS, WIDTH, plant

import probekit
from probekit.api.command import COMMANDS
from probekit.api.config import read_config
from probekit.data.trace_files import read_traces
from probekit.probes.outputs import read_arrays, read_predictions
from probekit.reports.summary import Results
from probekit.store.labels import LabelTable
from probekit.store.results import read_results

FROZEN = Path(__file__).parent / "frozen"
STORE = FROZEN / "store-v1.zarr"
SUMS = {
    "mlp": 18.79663,
    "residual": 31.69703,
    "attention": 100.7456,
    "topk": 1336.375,
    "ig": 185.1531,
    "mlp.steps": 2.098516,
    "attention.rows": 6.0,
    "topk.tokens": 2011.186,
    "topk.ids": 73544.0,
    "confidence": 90.04248,
    "ig.tokens": 8.933589,
}
ANSWER_SUMS = [18.5937, 37.9561, 25.4792]
PROBABILITIES = [0.869219, 0.035677]


def test_a_version_1_store_opens_whole():
    store = probekit.open_store(STORE)
    assert list(store.traces["id"]) == [f"{problem}-{sample}" for problem in range(6) for sample in range(2)]
    assert list(store.traces["correct"]) == [True, False] * 6  # after a later table corrected the last
    assert sorted(store.texts())[0] == ("0-0", "Is 0 even?", "Yes.\n\nSo \\boxed{0}.")
    described = store.describe()
    assert sorted(described["signals"]) == ["attention", "ig", "mlp", "residual", "topk"]
    assert described["ig"] == {"target": "first", "steps": 2}
    sums = {
        "mlp": store.features("mlp", 1, "mean"),
        "residual": store.features("residual", 1, "mean"),
        "attention": store.features("attention", 1, "mean"),
        "topk": store.features("topk"),
        "ig": store.features("ig"),
        **{name: dict(store.sequences(name, 1))["5-1"] for name in ("mlp.steps", "attention.rows")},
        **{name: dict(store.sequences(name))["5-1"] for name in ("topk.tokens", "topk.ids", "confidence", "ig.tokens")},
    }
    assert {name: float(np.abs(values).sum()) for name, values in sums.items()} == pytest.approx(SUMS, rel=1e-5)


def test_a_version_1_store_becomes_version_3_once_it_changes(tmp_path):
    path = shutil.copytree(STORE, tmp_path / "s.zarr")
    before, table = probekit.open_store(path), LabelTable(path)
    table.update(dict(list(table.by_id.items())[1:]), [], {})
    after = probekit.open_store(path)
    assert [each.describe()["format_version"] for each in (before, after)] == [1, 3]
    np.testing.assert_array_equal(after.features("mlp", 1), before.features("mlp", 1)[1:])


def test_a_version_2_store_opens_with_only_what_its_sources_list():
    """Its file a.jsonl was extracted again with `gone` deleted, `edited` edited, a label erased and another order."""
    store = probekit.open_store(FROZEN / "store-v2.zarr")
    assert list(store.texts()) == [
        ("edited", "1 + 1?", "It is 3."),
        ("kept", "1 + 1?", "It is 2."),
        ("other", "2 + 2?", "4"),
    ]
    assert store.traces["correct"].astype("Int8").fillna(-1).tolist() == [0, -1, 1]
    assert np.abs(store.features("mlp", 1, "answer")).sum(1) == pytest.approx(ANSWER_SUMS, rel=1e-5)
    assert store.describe()["format_version"] == 2 and probekit.verify(store)["ok"]


def test_a_version_3_store_opens_with_its_steps_and_forced_answers():
    store = probekit.open_store(FROZEN / "store-v3.zarr")
    assert list(store.steps["end"]) == [4, 7, 10, 13, 16, 20, 25, 41, 6, 15]
    sums = [np.abs(store.step_features("mlp", 1, pool)).sum() for pool in ("mean", "last")]
    assert [*sums, store.steps["forced_probability"].sum()] == pytest.approx([662.3774, 773.6991, 4.984831], rel=1e-5)
    forced = store.steps.dropna()
    assert "".join(forced["forced_answer"]) == "BABAA" and list(forced["forced_tokens"]) == [24] * 5
    assert (list(forced["settled"]), list(forced["forced_correct"])) == ([0, 0, 0, 1, 1], [0, 1, 0, 1, 1])
    assert list(store.thinking.iloc[0, :5]) == ["choice", 1, 17, "A", "C"] and probekit.verify(store)["ok"]


def test_a_version_1_probe_gives_the_same_probabilities():
    probabilities = probekit.load_probe(FROZEN / "results-v1/probe").probabilities(probekit.open_store(STORE))
    assert probabilities[:2] == pytest.approx(PROBABILITIES, abs=1e-5)


@pytest.mark.heavy
def test_version_1_results_can_be_read_reported_and_compared(tmp_path, no_umap):
    run = shutil.copytree(FROZEN / "results-v1", tmp_path / "run")
    results = read_results(run)
    assert read_arrays(run)["margins"].shape == (len(results["features"]), len(read_predictions(run))) == (2, 12)
    assert f"It scores {results['evaluations'][0]['auc']:.2f}" in probekit.report(run).read_text()
    assert probekit.compare([run, FROZEN / "results-v1"], out=tmp_path / "both")["comparisons"][0]["problems"] == 6


def test_a_version_1_comparison_can_be_reported(tmp_path):
    page = probekit.report(shutil.copytree(FROZEN / "comparison-v1", tmp_path / "both")).read_text()
    assert "Runs compared with before" in page


def test_a_version_1_store_is_sound_and_exports_as_it_did(tmp_path):
    assert probekit.verify(STORE)["ok"]
    with h5py.File(FROZEN / "export-v1.h5") as old, h5py.File(probekit.export(STORE, out=tmp_path / "s.h5")) as new:
        names = []
        old.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
        assert "sequences/attention.rows/values" in names
        for name in names:
            np.testing.assert_array_equal(new[name], old[name])


def test_a_version_1_live_probe_opens_whole():
    probe = probekit.load_probe(FROZEN / "live-probe-v1")
    running = probe.running
    assert (running.signal, running.layer, running.pool, len(probe.problem_keys)) == ("mlp", 1, "steps", 40)
    assert running.log_odds((0.5 - running.centre) @ running.weight, np.array(12)) == pytest.approx(-29.1286, abs=1e-3)
    assert np.linalg.norm((0.5 - probe.head.centre) @ probe.head.random_projection) == pytest.approx(2.83647, abs=1e-4)


@pytest.mark.heavy
def test_a_version_1_solve_folder_can_be_read_and_reported(tmp_path):
    page = probekit.report(shutil.copytree(FROZEN / "solve-v1", tmp_path / "solved")).read_text()
    assert "Its accuracy on 31 is 0.77 [0.59, 0.90]" in page
    assert "Right: answer 1" in page
    trace = next(read_traces(FROZEN / "solve-v1/samples/problems.jsonl"))
    assert len(trace.extra["scores"]) == len(trace.extra["confidences"]) == len(trace.response_token_ids)


def test_a_version_2_stacked_probe_gives_the_same_probabilities():
    probabilities = probekit.load_probe(FROZEN / "stacked-probe-v2").probabilities(probekit.open_store(STORE))
    assert probabilities[:2] == pytest.approx([0.766084, 0.766972], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("stacked", [0.766084, 0.766972]),
        ("number", [-0.692851, -0.675294]),
        ("classes", [0.366133, 0.312035, 0.321833, 0.356872, 0.314176, 0.328951]),
    ],
)
def test_a_version_4_probe_gives_the_same_scores(name, expected):
    scores = probekit.load_probe(FROZEN / f"{name}-probe-v4").scores(probekit.open_store(STORE))
    assert scores[:2].ravel() == pytest.approx(expected, abs=1e-5)


def test_a_stores_columns_and_a_config_open_whole():
    assert list(probekit.open_store(FROZEN / "columns-v1.zarr").columns.values()) == [{"label": "yes", "meta.size": 2}]
    options, fields = COMMANDS["probe"]
    checked = options.of(read_config(FROZEN / "explained-v1/config.json", "probe", fields, {}))
    assert (checked.stores, checked.layers, checked.study.method) == (("a.zarr",), (1,), "mass-mean")


@pytest.mark.parametrize(("name", "rows"), [("steer", 30), ("number", 4), ("classes", 4)])
def test_version_1_results_of_steering_numbers_and_classes_can_be_read(name, rows):
    results = Results(read_results(FROZEN / f"{name}-v1"))
    assert len(results.to_pandas()) == rows and results.summary()


def test_a_version_1_loop_keeps_every_row_of_both_its_tables():
    stored = json.loads((FROZEN / "loop-matched-v1/results.json").read_text())["loop"]
    results = Results(read_results(FROZEN / "loop-matched-v1"))
    assert results["loop"]["rows"] == stored["rows"] + stored["matched"]
    assert "majority of 3.1, at the exact cost" in page_text(results)


@pytest.mark.parametrize(
    ("name", "shown"), [("loop", "majority of 3.6, at the exact cost"), ("eval", "a condition is missing")]
)
def test_version_2_results_can_be_read(name, shown):
    results = Results(read_results(FROZEN / f"{name}-v2"))
    assert results["format_version"] == 2 and len(results.to_pandas()) and shown in page_text(results)


def test_a_version_2_study_of_early_exits_and_its_probe_open_whole():
    probe = probekit.load_probe(FROZEN / "exit-v2/exit-probe")
    assert astuple(probe.guarantee) == (0.0003353501304664781, 0.3, 0.1, "lost", 4, 25, 0)
    scores = probe.scores(probekit.open_store(FROZEN / "store-v3.zarr"), transfer=True)
    assert scores[[0, 1, 8]] == pytest.approx([0.975409, 0.993725, 0.985781], abs=1e-5)
    results = Results(read_results(FROZEN / "exit-v2"))
    assert len(results.to_pandas()) == 48 and "saves 74% [69%, 78%] of the thinking" in results.summary()
    assert probe.combination is None


def test_a_version_4_exit_probe_keeps_its_combination():
    combination = probekit.load_probe(FROZEN / "combined-exit-probe-v4").combination
    odds = (0.8 / 0.2) ** 0.5 * (0.75 / 0.25) ** 2 / np.e
    found = combination(np.array([0.8, 0.39]), np.array([0.75, 0.99]))
    assert found == pytest.approx([odds / (1 + odds), np.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("unit", "threshold", "expected"),
    [("step", 0.469506, [5.8005e-5, 0.961798]), ("token", 0.66713, [1.42e-5, 3.416e-7])],
)
def test_a_version_2_study_of_steps_or_tokens_opens_with_its_probe_and_its_store(unit, threshold, expected):
    store, probe = probekit.open_store(FROZEN / "parts-v3.zarr"), probekit.load_probe(FROZEN / f"{unit}s-v2/probe")
    cells = {"label": None, "marked": ["########"]}
    assert store.part_facts == {"a": {"steps": 2, "step_ends": [11, 30], "cells": cells}}
    assert dict(store.sequences("token_offsets"))["a"][-1].tolist() == [29, 30]
    assert [probe.head.threshold, *probe.scores(store)[:2]] == pytest.approx([threshold, *expected], rel=1e-3)
    assert "is 0.89 [" in Results(read_results(FROZEN / f"{unit}s-v2")).summary()


def test_version_4_attention_probes_and_a_stacks_fallback_give_the_same_scores(tmp_path):
    def waves(row, length):
        return 2 * row * np.sin(np.arange(length * WIDTH) ** 2).reshape(1, length, WIDTH).repeat(LAYERS, 0)

    store = probekit.open_store(plant(tmp_path / "s.zarr", problems=3, samples=1, mlp_tokens=waves))
    for name, log_odds in (("probe", [9.3886, 10.1626, 10.2188]), ("stacked-probe", [10.6818, 5.1225, 0.3130])):
        assert logit(probekit.load_probe(FROZEN / "attention-v4" / name).scores(store)) == pytest.approx(
            log_odds, abs=1e-3
        )


@pytest.mark.parametrize(
    ("name", "shown"), [("recalibration", "from 1.815 to 0.340"), ("threshold", "saves 62% [59%, 64%]")]
)
def test_version_2_results_of_recalibrating_can_be_read(name, shown):
    results = Results(read_results(FROZEN / f"{name}-v2"))
    assert len(results.to_pandas()) > 10 and shown in results.summary()
