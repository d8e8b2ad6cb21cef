"""The study of steps and of tokens, against plain counts."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, roc_auc_score
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.core.stats.intervals import resample
from probekit.probes.outputs import read_predictions
from probekit.probes.parts import sets
from probekit.probes.targets.base import Resampled
from probekit.probes.targets.parts import FirstError, SpanOverlap
from probekit.reports.registry import page_of


def processbench_f1(labels, predictions):
    hits = [
        [found == label for label, found in zip(labels, predictions, strict=True) if (label < 0) == clean]
        for clean in (0, 1)
    ]
    first, second = map(np.mean, hits)
    return 2 * first * second / (first + second)


def test_the_figures_of_steps_are_those_of_the_saved_probe_on_whole_traces(studies, stores, labelled):
    results, rows = studies["step"], read_jsonl(labelled[1])
    probe, tested = probekit.load_probe(results.folder / "probe"), results["evaluations"][1]
    steps = stores[1].steps.assign(score=probe.scores(stores[1]))
    steps["first"] = steps["id"].map({row["id"]: row["label"] for row in rows})
    flagged = steps[steps["score"] >= results["threshold"]].groupby("id")["step"].min()
    expected = processbench_f1([row["label"] for row in rows], [flagged.get(row["id"], -1) for row in rows])
    assert tested["f1"] == pytest.approx(expected) and 0.7 < expected < 1
    known = steps[(steps["first"] < 0) | (steps["step"] <= steps["first"])]
    assert tested["steps"] == len(known) < len(steps)
    assert tested["auc"] == pytest.approx(roc_auc_score(known["step"] == known["first"], known["score"]))
    assert tested["f1_ci"][0] < tested["f1"] < tested["f1_ci"][1]
    position = tested["baselines"]["position"]
    assert (
        position["f1_difference"] == pytest.approx(tested["f1"] - position["f1"])
        and position["f1_difference_ci"][0] > 0
    )
    assert tested["baselines"].keys() >= {"length", "min_logprob"}
    assert tested["f1_verdict"]["outcome"] != "better"  # the text gives the label away too


def test_the_figures_of_tokens_are_those_of_the_saved_probe(studies, stores):
    results, store = studies["token"], stores[1]
    scores, texts = probekit.load_probe(results.folder / "probe").scores(store), {i: r for i, _, r in store.texts()}
    inside = [("#" in texts[name][a:b]) for name, offsets in store.sequences("token_offsets") for a, b in offsets]
    tested = results["evaluations"][1]
    assert (tested["tokens"], tested["positive"]) == (len(inside), sum(inside))
    assert (
        tested["overlap"] == pytest.approx(f1_score(inside, scores >= results["threshold"])) and tested["overlap"] > 0.8
    )
    assert tested["baselines"]["position"]["overlap"] < 0.6


def test_the_curves_that_choose_a_threshold_are_plain_counts():
    generator = np.random.default_rng(0)
    traces, margins = np.repeat(np.arange(30), 3), generator.normal(size=90).round(1)
    labels, thresholds = (np.arange(90) % 3 == 2) & (traces < 18), np.arange(-2.05, 1.5, 0.3)
    of_steps, of_tokens = (kind.curves(margins, labels, traces, thresholds).T for kind in (FirstError, SpanOverlap))
    for threshold, steps, tokens in zip(thresholds, of_steps, of_tokens, strict=True):
        flagged = margins >= threshold
        right = (flagged == labels).reshape(30, 3).all(1)
        assert steps == pytest.approx([right[:18].mean(), right[18:].mean()])
        assert tokens == pytest.approx([flagged[labels].mean(), labels[flagged].mean()])


def test_a_rule_that_never_hits_is_not_said_to_be_surely_useless():
    problems, labels = np.arange(60), np.arange(60) < 30
    sample = Resampled(labels, problems, resample(60, 0), 1, problems)
    found, passed = FirstError.measured_shares(None, sample, np.zeros(60, bool))
    assert [*found.numbers(), *passed.numbers()] == pytest.approx([0, 0, 0.095, 1, 0.905, 1], abs=0.003)


def test_no_label_has_a_say_in_what_judges_it(studies, stores, labelled, tmp_path):
    before = read_predictions(studies["step"].folder)
    changed = set(before["id"][before["fold"] <= 0])  # one fold, and the test set
    rows = [row for each in labelled for row in read_jsonl(each)]
    labels = [
        {"id": row["id"], "label": (0 if row["label"] < 0 else None) if row["id"] in changed else row["label"]}
        for row in rows
    ]
    probekit.probe(
        stores[0], test=stores[1], unit="step", labels=write_jsonl(tmp_path / "l.jsonl", labels), out=tmp_path / "a"
    )
    both = before.merge(read_predictions(tmp_path / "a"), on=["id", "step", "fold"]).query("fold == 0")
    assert len(both) > 10 and (both["wrong_x"] != both["wrong_y"]).any()
    assert list(both["flagged_x"]) == list(both["flagged_y"])
    assert list(both["score_x"]) == pytest.approx(list(both["score_y"]), abs=0.02)


def test_a_sample_of_the_tokens_trains_and_every_token_is_measured(studies, stores, tmp_path, monkeypatch):
    monkeypatch.setattr(sets, "MOST_TOKENS", 800)
    results = probekit.probe(stores[0], test=stores[1], unit="token", label_column="marked", out=tmp_path)
    found, whole, same = (
        read_predictions(tmp_path),
        read_predictions(studies["token"].folder),
        ["id", "in_span", "fold"],
    )
    pd.testing.assert_frame_equal(found[same], whole[same])
    assert "a random 800 of" in results["notes"][-1] and not np.allclose(found["score"], whole["score"], atol=1e-3)
    for figures, (_, own) in zip(results["evaluations"], found.groupby("set", sort=False), strict=True):
        assert figures["overlap"] == pytest.approx(f1_score(own["in_span"], own["flagged"]))
        assert {row["traces"] for row in figures["baselines"].values()} == {len(own)} and len(own) > 800
        assert min(figures["auc"], figures["baselines"]["text"]["auc"]) > 0.95


def test_a_token_outside_the_sample_is_scored_by_models_that_never_saw_its_problem(stores, tmp_path, monkeypatch):
    monkeypatch.setattr(sets, "MOST_TOKENS", 800)
    options, ids = {"unit": "token", "out": tmp_path}, list(stores[0].traces["id"])
    probekit.probe(stores[0], labels=[{"id": name, "label": [[0, 9]]} for name in ids], **options)
    before = read_predictions(tmp_path)
    held = set(before["id"][before["fold"] == 2])
    labels = [{"id": name, "label": [[9, 20] if name in held else [0, 9]]} for name in ids]
    probekit.probe(stores[0], labels=labels, **options)
    moved = (read_predictions(tmp_path)["score"] - before["score"]).abs().groupby(before["fold"]).max()
    assert moved[2] < 0.01 and moved.drop(2).min() > 0.05


def test_a_value_that_is_not_finite_is_refused(stores, tmp_path, monkeypatch):
    stored = sets.LabelledSteps.stored_values
    monkeypatch.setattr(
        sets.LabelledSteps, "stored_values", lambda *a: np.vstack([stored(*a)[:1] * np.inf, stored(*a)[1:]])
    )
    with pytest.raises(ProbekitError, match="NaN or infinite"):
        probekit.probe(stores[0], unit="step", out=tmp_path)


@pytest.mark.parametrize("unit", ["step", "token"])
def test_the_page_shows_held_out_scores_and_labels_on_the_text(studies, unit):
    results = studies[unit]
    tested, metric = results["evaluations"][1], "f1" if unit == "step" else "overlap"
    assert results.summary().startswith("On new, the probe's") and f"is {tested[metric]:.2f} [" in results.summary()
    assert "traces in known: 70 of" in probekit.load_probe(results.folder / "probe").card
    assert {metric, "auc"} <= set(results.to_pandas()["metric"]) and len(results.to_pandas("baselines"))
    if unit == "step":
        examples = json.loads((results.folder / "viewer.json").read_text())["examples"]
        predictions = read_predictions(results.folder).groupby("id")
        for each in examples:
            own, shown = predictions.get_group(each["id"]), each["tokens"]
            assert "".join(shown["texts"]) == each["response"] and shown["labels"][: len(own)] == list(own["wrong"])
            assert shown["scores"][: len(own)] == pytest.approx(list(own["score"]), abs=1e-4)
        assert examples[0]["question"] in probekit.report(results.folder).read_text()


def test_a_colour_says_flagged_from_the_threshold_on_and_not_from_a_half(studies):
    page = page_of(studies["token"] | {"threshold": 0.12}, studies["token"].folder)
    assert [score for _, score in page.viewer.scales["score"].ticks()][1:4] == ["0.50", "0.12", "0.02"]


def test_run_reads_the_given_responses_and_a_second_call_finds_it_done(studies, labelled, model, tmp_path, no_weights):
    options = {
        "train": labelled[0],
        "test": labelled[1],
        "model": model,
        "unit": "step",
        "layers": [0],
        "out": tmp_path,
    }
    results = probekit.run(**options, signals=["residual"])
    pd.testing.assert_frame_equal(results.to_pandas(), studies["step"].to_pandas(), atol=1e-3)
    written = (tmp_path / "results.json").stat().st_mtime_ns
    probekit.probe(
        tmp_path / "activations/known.zarr",
        test=tmp_path / "activations/new.zarr",
        unit="step",
        layers=[0],
        signals=["residual", "topk"],
        out=tmp_path,
    )
    assert (tmp_path / "results.json").stat().st_mtime_ns == written
    no_weights()
    for mistake, message in (({"label_column": "marks"}, "No trace has a list"), ({"samples": 2}, "no use for")):
        with pytest.raises(ProbekitError, match=message):
            probekit.run(**options | mistake | {"out": tmp_path / "other"})


def test_labels_that_count_from_one_are_refused_and_one_odd_trace_is_counted(stores, labelled, tmp_path):
    rows = [{"id": row["id"], "label": row["label"]} for row in read_jsonl(labelled[0])]
    from_one = [row | {"label": row["label"] + 1 or None} for row in rows]
    with pytest.raises(ProbekitError, match="others may be shifted"):
        probekit.probe(stores[0], unit="step", labels=from_one, out=tmp_path)
    results = probekit.probe(stores[0], unit="step", labels=[rows[0] | {"label": 9}, *rows[1:-2]], out=tmp_path)
    excluded = results["evaluations"][0]["excluded"]
    assert (excluded["mismatched"], excluded["unlabelled"], results["evaluations"][0]["traces"]) == (1, 2, 67)
    assert "1 have labels that do not fit" in results["notes"][-1]


def test_an_agents_turns_are_its_steps(labelled, model, tmp_path):
    def chat(row):
        turns = [("user", row["question"])]
        for step in row["steps"]:
            turns += [("assistant", step.replace(" ", "\n\n", 1)), ("user", "Go on.")]
        messages = [{"role": role, "content": text} for role, text in turns[:-1]]
        return {"id": row["id"], "messages": messages, "label": row["label"]}

    rows = read_jsonl(labelled[1])
    results = probekit.run(
        train=list(map(chat, rows)), model=model, unit="step", signals=["residual"], layers=[0], out=tmp_path
    )
    wrong = read_predictions(tmp_path).query("wrong").set_index("id")["step"].to_dict()
    assert wrong == {row["id"]: row["label"] for row in rows if row["label"] >= 0}
    assert results["evaluations"][0]["auc"] > 0.75
    example = json.loads((tmp_path / "viewer.json").read_text())["examples"][0]
    (row,) = (row for row in rows if row["id"] == example["id"])
    assert [each.split() for each in example["tokens"]["texts"]] == [step.split() for step in row["steps"]]
    with pytest.raises(ProbekitError, match=r"one reply at a time.*--transfer"):
        probekit.monitor(prompt="Why?", model=model, probe=tmp_path / "probe")
    store = probekit.extract(
        [chat(row) | {"label": [[0, 3]]} for row in rows[:3]],
        model=model,
        out=tmp_path / "s",
        signals="mlp",
        pool="tokens",
    )
    with pytest.raises(ProbekitError, match="quote the spans"):
        probekit.probe(store, unit="token", out=tmp_path / "spans")
