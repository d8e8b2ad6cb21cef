"""`run --early-exit` and `probe --early-exit`, on a tiny model that has its answer well before it stops thinking."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support.planted import plant
from support.probes import with_head
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.store.reader import Store


def again(studied, out, **options):
    stores = studied.folder / "activations"
    given = {"test": stores / "picks.zarr", "early_exit": True, "risk": 0.1} | options
    return probekit.probe(stores / "prompts.txt.zarr", out=out, **given)


def test_prompts_alone_give_a_probe_that_beats_its_rivals(studied):
    guarantee = probekit.load_probe(studied.folder / "exit-probe").guarantee
    assert (guarantee.loss, guarantee.risk, guarantee.trials) == ("changed", 0.1, 50) and guarantee.threshold
    own, test = studied["early_exit"]["sets"]
    assert own["full"]["accuracy"] is None and 0.4 < test["full"]["accuracy"] < 0.9
    for rule in test["rules"]:  # its references do not change what the guarantee calls a loss
        assert rule["risk"] == pytest.approx(1 - rule["agreement"])
    table = studied.to_pandas().query("set == 'calibration problems'").set_index(["rule", "metric"])
    assert table.loc[("probe", "agreement"), "value"] > 0.85 and table.loc[("probe", "saved"), "low"] > 0
    for rival in ("budget", "no_thinking", "forced_confidence", "forced_agreement"):
        assert table.loc[(rival, "more_tokens"), "low"] > 0
    assert {"probe_with_confidence", "token_probabilities", "full"} < set(table.index.levels[0])
    assert pd.isna(table.loc[("no_thinking", "risk"), "threshold"])  # it would change every answer
    assert studied["evaluations"][1]["auc"] > 0.95
    page = (studied.folder / "report.html").read_text()
    assert "The exit probe saves" in page and "changes the answer" in page and "data:image/png" in page


def test_the_saved_probe_gives_the_scores_that_were_calibrated(studied):
    store = probekit.open_store(studied.folder / "activations/prompts.txt.zarr")
    saved = store.steps.assign(saved=probekit.load_probe(studied.folder / "exit-probe").scores(store))
    rows = pd.DataFrame(read_jsonl(studied.folder / "predictions.jsonl")).query("store == 'prompts.txt'")
    assert rows.groupby("problem_id")["fold"].nunique().max() == 1 and rows["fold"].nunique() == 6
    held = rows[rows["fold"] < 0].merge(saved, on=["id", "step"])
    assert held["id"].nunique() == 50 and held["score"].tolist() == pytest.approx(held["saved"].tolist(), abs=1e-5)


def test_the_trace_that_is_shown_is_the_median_one_of_those_that_are_stopped(studied):
    store = probekit.open_store(studied.folder / "activations/prompts.txt.zarr")
    shown, probe = studied["early_exit"]["example"], probekit.load_probe(studied.folder / "exit-probe")
    confidences = store.steps.set_index(["id", "step"])["forced_confidence"]
    spans, shares = store.thinking.set_index("id"), {}
    for step in read_jsonl(studied.folder / "predictions.jsonl"):
        if step["set"] != "calibration problems":
            continue
        if probe.combination(step["score"], confidences[step["id"], step["step"]]) >= probe.guarantee.threshold:
            start, end = spans.loc[step["id"], ["start", "end"]]
            shares.setdefault(step["id"], (step["end"] - start) / (end - start))
    assert shown["stop"] / shown["tokens"] == shares[shown["id"]] == sorted(shares.values())[len(shares) // 2]
    own = store.steps[store.steps["id"] == shown["id"]].dropna(subset="forced_tokens")
    assert [step["answer"] for step in shown["steps"]] == own["forced_answer"].tolist()
    assert all(("combined" in step) == (step["score"] >= 0.5) for step in shown["steps"])
    assert shown["id"] in (studied.folder / "report.html").read_text()


def test_calibration_problems_choose_only_the_threshold_and_test_sets_nothing(studied, tmp_path, monkeypatch):
    rows = pd.DataFrame(read_jsonl(studied.folder / "predictions.jsonl"))
    before, read = probekit.load_probe(studied.folder / "exit-probe"), Store.steps.func

    def spoilt(store):
        steps = read(store)
        steps.loc[steps["id"].isin(ids) & steps["settled"].notna(), ["settled", "agrees", "forced_correct"]] = False
        return steps

    monkeypatch.setattr(Store, "steps", property(spoilt))
    for name, ids in (("test", rows["id"][rows["set"] == "picks"]), ("both", rows["id"][rows["fold"] < 0])):  # noqa: B007
        results = again(studied, tmp_path / name)
        after = probekit.load_probe(tmp_path / name / "exit-probe")
        assert after.features == before.features and np.array_equal(after.head.weight, before.head.weight)
        assert (after.guarantee == before.guarantee) == (name == "test")
        assert name == "both" or "The risk did not hold there" in results.summary()


def test_with_references_only_a_right_answer_can_be_lost(studied, tmp_path):
    results = probekit.probe(studied.folder / "activations/picks.zarr", out=tmp_path, early_exit=True, risk=0.3)
    assert results["early_exit"]["guarantee"]["loss"] == "lost" and "loses a right answer" in results.summary()
    assert all(rule["risk"] <= 1 - rule["agreement"] + 1e-9 for rule in results["early_exit"]["sets"][0]["rules"])
    assert not any("lower bound" in note for note in results["notes"])


def test_forced_answers_that_cannot_be_graded_are_noted(studied, ponderer, tmp_path):
    graded = read_jsonl(studied.folder / "graded/picks.jsonl")
    traces = write_jsonl(tmp_path / "t.jsonl", [each | {"answer": None} for each in graded])
    probekit.extract(traces, model=ponderer, out=tmp_path / "s.zarr", signals="topk", pool="steps", force_answers=True)
    results = probekit.probe(tmp_path / "s.zarr", out=tmp_path / "out", early_exit=True, risk=0.3)
    assert any("lower bound" in note for note in results["notes"])


def test_a_second_call_is_free_unless_the_risk_or_the_rule_is_new(studied, tmp_path, capsys):
    first = again(studied, tmp_path, test=())
    assert again(studied, tmp_path, test=()) == first and "already holds" in capsys.readouterr().err
    assert again(studied, tmp_path, test=(), risk=0.5)["early_exit"]["guarantee"]["risk"] == 0.5
    assert again(studied, tmp_path, test=(), risk=0.5, exit_rule="probe")["early_exit"]["guarantee"]["losses"] > 5
    with pytest.raises(ProbekitError, match="a study of early exits"):
        probekit.compare([tmp_path, studied.folder], out=tmp_path / "compared")


def test_a_second_call_sees_that_the_stores_changed_places(studied, tmp_path):
    stores = [studied.folder / "activations" / name for name in ("prompts.txt.zarr", "picks.zarr")]
    for (train, test), loss in ((stores, "changed"), (stores[::-1], "lost")):
        results = probekit.probe(train, test=test, out=tmp_path, early_exit=True, risk=0.3, signals="topk")
        assert results["early_exit"]["guarantee"]["loss"] == loss


def test_too_little_is_refused_before_any_sampling(studied, asking, picks, tmp_path, no_weights, monkeypatch):
    no_weights()
    options = asking | {"train": picks(range(91)), "out": tmp_path / "out", "early_exit": True}
    for given, words in (
        ({"samples": 8}, "91 different training problem.* at least 92"),
        ({"risk": 1.5}, "between 0 and 1"),
        ({"risk": 0.1, "early_exit": False}, "Add --early-exit"),
        ({"risk": 0.1, "label_column": "level"}, "no use for --label-column"),
        ({"risk": 0.1, "thinking": "none"}, "thinking turned on"),
    ):
        with pytest.raises(ProbekitError, match=words):
            probekit.run(**options | given)
    with pytest.raises(ProbekitError, match=r"100 different training problem.* at least 462"):
        again(studied, tmp_path / "out", risk=0.01)
    with pytest.raises(ProbekitError, match="has no forced answers"):
        probekit.probe(plant(tmp_path / "s.zarr", problems=5), out=tmp_path / "out", early_exit=True)
    monkeypatch.setattr("probekit.models.text.formats", lambda: ())
    with pytest.raises(ProbekitError, match="needs a model that thinks"):
        probekit.run(**options, risk=0.1)
    assert not (tmp_path / "out").exists()


def test_a_test_set_says_how_many_of_its_prompts_recalibrate_the_threshold(studied):
    rows = studied["early_exit"]["sets"][1]["recalibrations"]
    assert [row["prompts"] for row in rows] == [22, 29]  # 0.9 ** 22 is the first power under delta
    assert all(row["risk"] <= 0.1 and row["saved"] > 0 for row in rows)
    assert "takes at least 22 such prompts" in studied.summary()


@pytest.mark.parametrize("rule", ["probe", "probe_with_confidence"])
def test_the_saved_rule_is_the_one_that_was_calibrated_and_recalibrating_keeps_it(studied, tmp_path, rule):
    results, store = again(studied, tmp_path, exit_rule=rule), studied.folder / "activations/picks.zarr"
    probe, (own, tested) = probekit.load_probe(tmp_path / "exit-probe"), results["early_exit"]["sets"]
    (row,) = (each for each in own["rules"] if each["name"] == rule)
    assert (probe.guarantee.threshold, row["more_tokens"]) == (row["threshold"], 0)
    assert bool(probe.combination) == ("checks a forced answer" in results.summary()) == (rule != "probe")
    _, after = probekit.recalibrate(store, probe=probe, out=tmp_path / "anew")["rows"]
    assert after["saved"] == pytest.approx(tested["recalibrations"][-1]["saved"])
    assert probekit.load_probe(tmp_path / "anew/exit-probe").combination == probe.combination


def test_recalibrating_mends_a_threshold_that_is_too_bold(studied, tmp_path):
    alone, stores = again(studied, tmp_path / "alone", exit_rule="probe"), studied.folder / "activations"
    probe = probekit.load_probe(alone.folder / "exit-probe")
    bold = with_head(probe, guarantee=replace(probe.guarantee, threshold=0.0))
    results = probekit.recalibrate(stores / "picks.zarr", probe=bold, out=tmp_path)
    (before, after), new = results["rows"], probekit.load_probe(tmp_path / "exit-probe")
    assert before["risk"] > 0.5 and "The risk did not hold" in results.summary()
    assert after["risk"] == pytest.approx(alone["early_exit"]["sets"][1]["recalibrations"][-1]["risk"])
    assert (new.guarantee.trials, new.guarantee.risk, new.guarantee.loss) == (30, 0.1, "changed")
    steps = probekit.open_store(stores / "picks.zarr").steps
    steps = steps.assign(score=new.scores(probekit.open_store(stores / "picks.zarr"))).dropna(subset="forced_tokens")
    stops = steps[steps["score"] >= new.guarantee.threshold].drop_duplicates("id")
    assert len(stops) > 15 and (~stops["agrees"].astype(bool)).sum() == new.guarantee.losses == 0
    assert np.array_equal(new.head.weight, probe.head.weight) and new.recipe == probe.recipe
    for store, given, words in (
        (stores / "picks.zarr", {"risk": 0.05}, "30 problem.* takes 45"),
        (stores / "prompts.txt.zarr", {}, "0 problem.* has not seen"),
        (stores / "picks.zarr", {"label_column": "correct"}, "Leave out the options for labels"),
    ):
        with pytest.raises(ProbekitError, match=words):
            probekit.recalibrate(store, probe=probe, out=tmp_path / "refused", **given)


def test_the_exit_probe_of_a_run_has_a_card_with_its_figures(studied):
    card = probekit.load_probe(studied.folder / "exit-probe").card
    assert "This probe's figures, with 95% intervals" in card and studied.summary().splitlines()[0] in card
    assert "Next: " not in card
