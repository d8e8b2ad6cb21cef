import json
import shutil

import numpy as np
import pytest
import torch
from sklearn.manifold import trustworthiness
from sklearn.metrics import roc_auc_score
from support.planted import plant

import probekit
from probekit import ProbekitError
from probekit.core.stats.auc import Outcomes
from probekit.probes.analysis.comparison import compare_runs
from probekit.probes.analysis.confidence import Thresholds, classify, misaligned, segment
from probekit.probes.analysis.geometry import _sample, embed, separability


def test_segments_are_thirds_or_windows():
    assert segment(np.arange(9.0), None) == [4, 1, 4, 7]
    assert segment(np.arange(10.0), 2) == [4.5, 0.5, 4.5, 8.5]
    assert np.isnan(segment(np.arange(2.0), None)[3])


def test_the_four_patterns_and_their_misalignment():
    segments = np.array([[8, 9, 12], [1, 2, 1], [3, 5, 6], [9, 5, 6], [5, 9, 6], [5, 5, np.nan]])
    patterns = classify(segments, Thresholds(high=7, low=3, change=2))
    assert patterns.tolist() == ["high", "low", "increasing", "decreasing", "other", "other"]
    assert misaligned(patterns, np.ones(6, bool)).tolist() == [False, True, False, True, False, False]
    assert misaligned(patterns, np.zeros(6, bool)).tolist() == [True, False, True, False, False, False]


@pytest.mark.heavy
def test_confidence_figures_follow_from_the_stored_tokens_and_training_thresholds(tmp_path):
    train, test = plant(tmp_path / "a.zarr"), plant(tmp_path / "b.zarr", start=100, seed=1)
    found = probekit.probe(train, test=test, out=tmp_path / "out", layers=0, confidence_change=0.1)["confidence"]

    def thirds(path):
        store = probekit.open_store(path)
        values = dict(store.sequences("confidence"))
        rows = [[part.mean() for part in np.array_split(values[name], 3)] for name in store.traces["id"]]
        return np.array(rows), store.traces["correct"].to_numpy(bool)

    low, high = np.quantile(thirds(train)[0], [1 / 3, 2 / 3])
    assert found["thresholds"] == pytest.approx({"low": low, "high": high, "change": 0.1})
    values, right = thirds(test)
    assert found["sets"][1]["wrong"]["segments"]["end"]["value"] == pytest.approx(values[~right, 2].mean())
    assert found["sets"][1]["right"]["patterns"]["high"] == (values[right].min(1) > high).sum()
    assert sum(found["sets"][1]["right"]["patterns"].values()) == right.sum()


def clustered(signal, difficulty, mixed=True):
    generator = np.random.default_rng(0)
    problems, odds = np.repeat(range(60), 5), np.repeat(generator.normal(0, 2, 60), 5)
    labels = generator.random(300) < 1 / (1 + np.exp(-odds)) if mixed else odds > 0
    values = np.repeat(generator.normal(size=(60, 4)), 5, axis=0) + 0.3 * generator.normal(size=(300, 4))
    values[:, 0] += signal * labels + difficulty * odds
    return values, Outcomes(labels, problems)


def test_separability_equals_a_plain_neighbour_vote():
    values, outcomes = clustered(signal=2, difficulty=0)
    votes = []
    for point, problem in zip(values, outcomes.problems, strict=True):
        others = np.flatnonzero(outcomes.problems != problem)
        votes.append(outcomes.labels[others[np.argsort(np.linalg.norm(values[others] - point, axis=1))[:10]]].sum())
    found = separability(values, outcomes, 0)
    assert found["neighbour_auc"] == pytest.approx(roc_auc_score(outcomes.labels, votes))
    assert found["p_value"] < 0.01


def test_the_null_absorbs_problem_difficulty():
    found = separability(*clustered(signal=0, difficulty=3), 0)
    assert found["null"] == "within problems"
    assert min(found["neighbour_auc"], found["null_mean"]) > 0.65
    assert found["p_value"] > 0.05


@pytest.mark.parametrize(("signal", "significant"), [(0, False), (3, True)])
def test_whole_problems_are_permuted_where_labels_never_vary_within_one(signal, significant):
    found = separability(*clustered(signal, difficulty=0, mixed=False), 0)
    assert (found["null"], found["p_value"] < 0.05) == ("whole problems", significant)


def test_at_most_2000_traces_are_drawn_as_whole_problems():
    problems = np.repeat(range(1000), 8)
    rows = _sample(problems, 0)
    assert (len(rows), len(set(problems[rows]))) == (2000, 250)


@pytest.mark.heavy
def test_compare_finds_the_layer_that_changed(tmp_path):
    for name, options in {
        "before": {},
        "after": {"signal": 2, "seed": 1, "start": 10},
        "apart": {"start": 500},
    }.items():
        probekit.probe(plant(tmp_path / f"{name}.zarr", topk=False, **options), out=tmp_path / name)
    (found,) = probekit.compare([tmp_path / "before", tmp_path / "after"], out=tmp_path / "both")["comparisons"]
    assert (found["run"], found["problems"]) == ("after", 50)
    assert [row["layer"] for row in found["features"] if row["difference_ci"][0] > 0.1] == [2]
    assert found["selected"]["difference"] == found["selected"]["other"]["auc"] - found["selected"]["reference"]["auc"]
    assert "data:image/png" in (tmp_path / "both/report.html").read_text()

    probekit.probe(tmp_path / "before.zarr", out=tmp_path / "again")
    (same,) = probekit.compare([tmp_path / "before", tmp_path / "again"], out=tmp_path / "same")["comparisons"]
    assert all(row["difference_ci"] == [0, 0] for row in same["features"])  # only pairing gives this
    with pytest.raises(ProbekitError, match="share no problems"):
        probekit.compare([tmp_path / "before", tmp_path / "apart"], out=tmp_path / "none")
    with pytest.raises(ProbekitError, match="from something else"):
        probekit.compare([tmp_path / "before", tmp_path / "after"], out=tmp_path / "after")


def test_a_run_without_its_luck_of_training_is_told_to_run_again_only_if_that_would_help(tmp_path):
    options = {"samples": 2, "topk": False, "signal": 1}
    tests = [plant(tmp_path / f"{n}.zarr", problems=n, start=100 * n, **options) for n in (5, 30)]
    results = probekit.probe(
        plant(tmp_path / "s.zarr", problems=12, **options), test=tests, out=tmp_path / "new", layers=2
    )
    old = shutil.copytree(tmp_path / "new", tmp_path / "old")
    (old / "results.json").write_text(json.dumps({key: each for key, each in results.items() if key != "stack"}))
    _, few, many = (each["selected"] for each in compare_runs({"old": old, "new": tmp_path / "new"}, 0)["comparisons"])
    assert "too few problems" in few["reference"]["reason"] and "luck of training" in many["reference"]["reason"]
    assert many["other"]["auc_ci"] and not many["difference_ci"]


@pytest.mark.heavy
def test_embeddings_keep_neighbours_and_repeat_and_leave_the_callers_seeds_alone():
    generator = np.random.default_rng(0)
    points = (generator.normal(size=(60, 10)) + 8 * generator.normal(size=(6, 10)).repeat(10, 0)).astype(np.float32)
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first = embed(points, 3)
    assert torch.equal(torch.get_rng_state(), before[0]) and np.array_equal(np.random.get_state()[1], before[1])
    torch.rand(1)
    for name, again in embed(points, 3).items():
        assert np.array_equal(again, first[name]) and trustworthiness(points, again) > 0.95
    assert all(np.isfinite(each).all() for each in embed(points[:5, :1], 0).values())  # the fewest that are embedded
