"""The rules on made-up traces: against a plain walk through each, and the guarantee by simulation."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from probekit.inference.solving.stopping import choose_threshold
from probekit.probes.dataset import TraceSet
from probekit.probes.exits.calibration import CALIBRATION, Calibration, halves, measure, replayed
from probekit.probes.exits.rules import PROBABILITIES, Rule, _streaks, as_live
from probekit.probes.steps import StepSet


def made_up(count, seed=0, graded=False, steps=12):
    """Answers come and go before they settle, so a lower threshold need not lose more. Some traces do not think."""
    generator = np.random.default_rng(seed)
    ids, lengths = np.arange(count).astype(str), generator.integers(0, steps, count)
    owners = np.repeat(np.arange(count), lengths)
    step = np.concatenate(list(map(np.arange, lengths)))
    settled = step >= generator.integers(0, steps // 2, count)[owners]
    agrees = settled | (generator.random(len(step)) < 0.3)
    correct = pd.array(generator.choice([True, True, False, None], count) if graded else [None] * count, "boolean")
    forced_correct = pd.array(generator.random(len(step)) < 0.3, "boolean")
    forced_correct[agrees | correct.isna()[owners]] = correct[owners][agrees | correct.isna()[owners]]
    moments = pd.DataFrame({"trace": owners, "end": 11 + 10 * step, "agrees": agrees, "forced_correct": forced_correct})
    moments["forced_tokens"] = generator.integers(8, 12, len(step))
    scores = expit(2 * settled + generator.normal(size=len(step)) + generator.normal(size=count)[owners])
    spans = pd.DataFrame({"id": ids, "start": 1, "end": 10 * lengths + 6})[np.arange(count) % 2 + lengths > 0]
    table = pd.DataFrame({"store": "s", "id": ids, "problem": ids, "correct": correct})
    table["cut_off"] = correct.isna() & (np.arange(count) % 3 == 0)
    traces = TraceSet(CALIBRATION, {"s": SimpleNamespace(thinking=spans)}, table, table[:0])
    return traces, Rule(moments, np.where(step == 7, np.nan, scores), PROBABILITIES)


def walked(rule, traces, trace, threshold):
    """Its tokens, whether it keeps its answer, and whether it is a loss."""
    spans, row, paid = traces.stores["s"].thinking, traces.table.iloc[trace], 0
    is_wrong = row["correct"] is np.False_ or (row["cut_off"] and traces.table["correct"].notna().any())
    for place, step in rule.moments[rule.moments["trace"] == trace].iterrows():
        if rule.scores[place] >= threshold:
            is_loss = not (step["agrees"] or is_wrong or step["forced_correct"] is True)
            return step["end"] - 1 + paid, step["agrees"], is_loss
        paid += step["forced_tokens"] * rule.forces[place]
    return (spans["end"] - spans["start"])[spans["id"] == row["id"]].sum() + paid, True, False


@pytest.mark.parametrize("graded", [False, True])
def test_a_replay_equals_a_walk_through_each_trace(graded):
    traces, rule = made_up(60, graded=graded)
    rule = rule._replace(forces=rule.scores > 0.6)
    outcomes = replayed(rule, traces, "lost")
    for row in (1, 270, 300, 320, 481):
        expected = [walked(rule, traces, trace, PROBABILITIES[row - 1]) for trace in range(60)]
        assert list(zip(outcomes.tokens[row], outcomes.agrees[row], outcomes.losses[row], strict=True)) == expected
    assert outcomes.losses.any() and (outcomes.losses != ~outcomes.agrees).any() == graded
    assert np.array_equal(replayed(rule, traces, "changed").losses, ~outcomes.agrees)
    assert outcomes.tokens[0].sum() == sum(np.diff(traces.stores["s"].thinking[["start", "end"]])[:, 0])


@pytest.mark.parametrize("graded", [False, True])
def test_the_risk_of_a_whole_trace_is_kept_nine_times_in_ten(graded):
    traces, rule = made_up(6000, graded=graded)
    losses, generator = replayed(rule, traces, "lost").losses, np.random.default_rng(1)
    true = losses.mean(1)
    drawn = [losses[:, generator.integers(6000, size=200)] for _ in range(1000)]
    chosen = true[[Calibration(each, 0.05, 0.1).chosen for each in drawn]]
    trusting = true[[(each.mean(1) <= 0.05).cumprod().sum() - 1 for each in drawn]]
    assert (chosen > 0.05).mean() <= 0.1 < (trusting > 0.05).mean()
    assert chosen.mean() > 0.02  # never stopping would keep it too


def test_a_problem_is_measured_under_the_threshold_of_the_others():
    traces, rule = made_up(80, seed=4)
    outcomes = replayed(rule, traces, "lost")
    calibration = Calibration(outcomes.losses, 0.1, 0.1)
    rows = [Calibration(np.delete(outcomes.losses, each, 1), 0.1, 0.1).chosen for each in range(80)]
    assert calibration.without_each().tolist() == rows and len(set(rows)) > 1
    counts = dict(zip(PROBABILITIES, outcomes.losses[1:].sum(1), strict=True))
    assert (
        choose_threshold("settle", lambda at: (counts[at], 80), 0.1, 0.1, list(PROBABILITIES))["value"]
        == (PROBABILITIES[calibration.chosen - 1])
    )
    rules = {"probe": rule, "forced_confidence": rule._replace(forces=True)}
    probe, rival = measure(traces, rules, dict.fromkeys(rules, calibration), "probe", "lost", 0)["rules"]
    assert probe["risk"] == outcomes.losses[rows, range(80)].mean() > outcomes.losses[calibration.chosen].mean()
    assert probe["tokens"] == pytest.approx(outcomes.tokens[rows, range(80)].mean())
    assert probe["saved"] == pytest.approx(1 - probe["tokens"] / outcomes.tokens[0].mean())
    assert rival["more_tokens_ci"][0] > 0 and rival["risk"] == probe["risk"]  # the same stops, but it pays on the way


def test_a_replay_does_only_what_generation_could():
    """The first trace reached its budget, and the second a limit below the others'. An answer takes 10 tokens."""
    spans = pd.DataFrame({"id": ["a", "b", "c"], "start": 1})
    store = SimpleNamespace(thinking=spans, sampling=[{"thinking_budget": 30, "max_new_tokens": 39}])
    table = spans[["id"]].assign(store="s", response_tokens=[38, 25, 35], cut_off=[False, True, False])
    steps = pd.DataFrame({"store": "s", "trace": [0, 0, 0, 1, 1, 1, 2, 2], "end": [20, 31, 32, 15, 16, 25, 29, 30]})
    steps = steps.assign(forced_tokens=10, agrees=True, forced_correct=True).convert_dtypes()
    traces = TraceSet("", {"s": store}, table, table[:0])
    kept = as_live(StepSet("", traces.stores, steps, table[:0]), traces).table
    assert kept["end"].tolist() == [20, 15, 16, 29, 30]
    assert kept["agrees"].tolist() == kept["forced_correct"].tolist() == [True, True, False, True, False]


def test_no_problem_both_trains_and_calibrates_or_calibrates_twice():
    traces, _ = made_up(90)
    traces.table["problem"] = (np.arange(90) // 3).astype(str)
    train, calibration = halves(traces, 0)
    assert (len(train), len(calibration), len(set(calibration.problems))) == (45, 15, 15)
    assert not set(train.problems) & set(calibration.problems)


def test_forced_answers_agree_by_value_and_within_a_trace():
    answers = ["1/2", "0.5", None, None, "0.5", "3", "3", "3"]
    steps = pd.DataFrame({"trace": [0] * 7 + [1], "forced_answer": answers})
    assert _streaks(steps).tolist() == [1, 2, 0, 0, 1, 1, 2, 1]
