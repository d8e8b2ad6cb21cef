"""`--cross`, and probes that are a difference of means."""

import numpy as np
import pytest
from support.planted import plant

import probekit

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("quick_text")]


def test_each_cell_is_what_a_study_of_that_pair_gives(tmp_path):
    stores = {
        name: plant(tmp_path / f"{name}.zarr", problems=30, signal=signal, seed=seed, start=100 * seed, topk=False)
        for seed, (name, signal) in enumerate({"plain": 2, "negated": -2}.items())
    }
    stores["wrong"] = plant(tmp_path / "wrong.zarr", problems=5, start=900, correct=np.zeros(30, bool), topk=False)
    results = probekit.probe(
        stores["plain"], test=[stores["negated"], stores["wrong"]], out=tmp_path / "out", cross=True
    )
    cells = {(each["train"], each["test"]): each for each in results["cross"]}
    for test, alone in zip(("plain", "negated"), results["evaluations"], strict=False):
        for key in ("auc", "auc_ci", "within_problem_auc"):
            assert cells["plain", test][key] == pytest.approx(alone[key], abs=2e-3)
    assert cells["negated", "negated"]["auc"] > 0.85 and cells["negated", "plain"]["auc"] < 0.15
    assert "one class only" in cells["wrong", "plain"]["reason"] and cells["plain", "wrong"]["auc"] is None
    assert "The single probe is inverted on negated" in results.summary() and len(results.to_pandas("cross")) == 18


def test_a_store_with_the_same_problems_is_not_scored_by_a_probe_that_saw_them(tmp_path, monkeypatch):
    monkeypatch.setattr("support.planted.WIDTH", 200)  # wide enough to learn 60 random labels by heart
    first, copy = (plant(tmp_path / f"{name}.zarr", samples=1, topk=False) for name in ("first", "copy"))
    own, other, *_ = probekit.probe([first, copy], out=tmp_path / "out", layers=0, cross=True)["cross"]
    assert (other["shared_problems"], other["auc"]) == (60, own["auc"]) and own["auc"] < 0.7


def test_one_value_that_is_not_finite_does_not_bar_its_feature(tmp_path):
    def edit(features):
        features[5, 0, 2, 0] = np.nan

    options = {"problems": 20, "samples": 4, "signal": 3, "topk": False}
    train, test = plant(tmp_path / "a.zarr", edit=edit, **options), plant(tmp_path / "b.zarr", start=50, **options)
    results = probekit.probe(train, test=test, out=tmp_path / "out", layers=[0, 2], cross=True)
    expected = [each["auc"] for each in results["evaluations"]]
    assert [each["auc"] for each in results["cross"][:2]] == pytest.approx(expected) and min(expected) > 0.9


def test_a_mass_mean_probe_is_the_difference_of_the_means(tmp_path):
    store = probekit.open_store(plant(tmp_path / "s.zarr", problems=30, signal=2))
    results = probekit.probe(store, out=tmp_path / "out", method="mass-mean")
    probe, x, y = probekit.load_probe(tmp_path / "out/probe"), store.features("mlp", 2), store.traces["correct"]
    expected = x[y.astype(bool)].mean(0) - x[~y.astype(bool)].mean(0)
    weight = probe.direction().weight
    assert weight / np.linalg.norm(weight) == pytest.approx(expected / np.linalg.norm(expected), abs=1e-5)
    (own,), logistic = results["evaluations"], probekit.probe(store, out=tmp_path / "out")["evaluations"][0]
    assert own["auc"] > 0.85 and own["ece"] < 0.1 and own["auc"] != logistic["auc"] and not results["selection"]["C"]
    assert own["baselines"]["combined"]["auc"] == logistic["baselines"]["combined"]["auc"]


def test_a_mass_mean_probe_scores_live_as_it_does_offline(thinker, trained, tmp_path):
    probekit.probe(trained.parent / "s.zarr", out=tmp_path, method="mass-mean")
    for probe in (tmp_path / "probe", tmp_path / "stacked-probe"):
        *_, live = probekit.monitor(model=thinker, probe=probe, prompt="Pick 500")
        rows = [{name: live[name] for name in ("question", "response", "prompt_token_ids", "response_token_ids")}]
        scored = probekit.score(rows, model=thinker, probe=probe, out=tmp_path / f"{probe.name}.jsonl").read_text()
        assert float(scored.partition('"score": ')[2].partition(",")[0]) == pytest.approx(live["score"], abs=1e-4)


def test_a_test_set_may_lack_the_chosen_span_in_some_traces(tmp_path):
    def edit(features):
        features[:4] = np.nan

    options = {"problems": 20, "samples": 2, "pools": ("answer",), "signal": 3, "topk": False}
    test = plant(tmp_path / "test.zarr", start=50, edit=edit, **options)
    found = probekit.probe(plant(tmp_path / "s.zarr", **options), test=test, out=tmp_path / "out")["evaluations"][1]
    assert (found["unscored"], found["stacked"]["unscored"]) == (4, 4)  # training never met an empty span
    assert found["stacked"]["baselines"]["shuffled"]["auc"] == pytest.approx(0.5, abs=0.2)
