"""Votes, stopping rules and their guarantee, on samples that are made up."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binom, binomtest

from probekit import ProbekitError
from probekit.core.stats.intervals import clopper_pearson
from probekit.data.grading.groups import group_answers
from probekit.data.grading.rules import read_answer
from probekit.data.traces import Trace
from probekit.inference.monitoring.tracker import EarlyStop
from probekit.inference.solving.accuracy_cost import AccuracyCost, risk_by_coverage
from probekit.inference.solving.stopping import (
    THRESHOLDS,
    StoppingSimulation,
    choose_threshold,
    count_losses,
    require_enough,
    thresholds_of,
)
from probekit.inference.solving.voting import Decision, Sample, Strategy, grouped, trace_confidence


def samples_of(*rows):
    return grouped([Sample(answer, None, answer == "1", 10, score, confidence) for answer, score, confidence in rows])


def test_each_strategy_chooses_by_its_own_weights():
    rows = [(None, 1.0, 99)] * 5 + [("1", 0.1, 1)] * 4 + [("2", 0.9, 1), ("3", 0.6, 1), ("3", 0.6, 1), ("5", 0.1, 9)]
    samples = samples_of(*rows, *[("4", 0.1, 4)] * 3)
    names = ["majority", "best-of-n", "probe-weighted", "confidence-weighted", "confidence-filtered"]
    assert [Strategy(name, 0.05)(samples).answer for name in names] == ["1", "2", "3", "4", "5"]
    assert Strategy("majority")(samples) == Decision("1", True, 160, 16, 0.25, pytest.approx(0.025), 1)
    assert Strategy("majority")(samples[:5]) == Decision(None, False, 50, 5)


def test_equivalent_answers_count_together():
    answers = ["0.5", "7", "\\frac{1}{2}", None, "1/2", "7.0 apples", "x+1", "1+x", "Paris", "paris"]
    assert group_answers(answers) == [0, 1, 0, None, 0, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("response", "choices", "references", "expected"),
    [
        ("So \\boxed{4}.", (), ("4", "5", "B"), "4"),
        ("Yes, because 12 is more than 7.", (), ("yes", "no"), "Yes"),
        ("I have no idea how one might go about this", (), ("4", "B"), None),
        ("<think>\\boxed{4}", (), ("4", "yes", "B"), None),
        ("The answer is (B).", ("3", "4"), ("4", "yes", "A", "B"), "B"),
        ("\\boxed{4}", ("3", "4"), ("4", "A", "B"), "B"),
    ],
)
def test_the_value_of_the_reference_has_no_say_in_the_answer(response, choices, references, expected):
    traces = [Trace("t", "p", "Is 12 more than 7?", response, each, choices=choices) for each in (None, *references)]
    assert set(map(read_answer, traces)) == {expected}


def test_the_question_and_the_grader_say_what_kind_of_answer_to_read():
    assert read_answer(Trace("t", "p", "How many are left?", "No problem! There are 12 left.")) == "12"
    assert read_answer(Trace("t", "p", "(A) 3 (B) 4", "So 2 + 2 = 4, which is option B."), "choice") == "B"


def test_confidence_measures():
    values = np.random.default_rng(0).uniform(2, 12, 50).tolist()
    windows = [np.mean(values[start : start + 8]) for start in range(43)]
    expected = {"mean": np.mean(values), "lowest": min(windows), "tail": windows[-1]}
    expected["bottom-tenth"] = np.mean(sorted(windows)[:4])
    assert {name: trace_confidence(values, name, 8) for name in expected} == pytest.approx(expected)
    assert trace_confidence(values, "lowest", 2048) == pytest.approx(np.mean(values))


def test_rules_act_at_the_first_token_that_allows_it():
    scores = [0.9, 0.5, 0.1, 0.95, 0.95, 0.95]
    assert [EarlyStop("abandon", at).crossing(scores) for at in (0.1, 0.2, 0.6)] == [None, 3, 2]
    simulation = StoppingSimulation(samples_of(*((answer, 0.5, 1) for answer in "12111222")), Strategy("majority"))
    assert [simulation.under("settle", lead).samples for lead in (1, 2, 3, 4)] == [1, 4, 5, 8]


def test_a_majority_settles_by_the_beta_rule():
    """With a votes to b, the posterior is the chance of at most a heads in a + b + 1 tosses."""
    random, majority = np.random.default_rng(0), Strategy("majority")
    for answers in random.choice(["1", "2", "3", ""], (20, 24), p=[0.5, 0.25, 0.1, 0.15]).tolist():
        samples = [Sample(each or None, int(each) if each else None, each == "1", 10) for each in answers]
        simulation = StoppingSimulation(samples, majority)
        votes = [sorted(map(answers[:n].count, "123"))[1:] for n in range(1, 25)]
        for at in (0.99, 0.95, 0.8):
            ends = [binom.cdf(a, a + b + 1, 0.5) >= at or a - b > 23 - n or n == 23 for n, (b, a) in enumerate(votes)]
            assert simulation.under("settle", at).samples == ends.index(True) + 1
        drawn = [simulation.under("settle", at).samples for at in thresholds_of("settle", majority, 24)]
        assert drawn == sorted(drawn, reverse=True)  # from the most cautious on
        # The smallest lead that earlier calibrations stored still means the first answer.
        assert simulation.under("settle", THRESHOLDS["settle"][-1]).samples == drawn[-1]


def test_curves_and_their_intervals():
    samples = [samples_of(*((answer, 0.5, 1) for answer in each)) for each in ["1123", "2213", "2345"] * 4]
    majority = Strategy("majority")
    single, voted, oracle = AccuracyCost(12, 0, samples).curves(samples, [majority])
    assert single["points"][0]["accuracy"] == pytest.approx(3 / 12)
    assert [(p["tokens"], p["accuracy"]) for p in voted["points"]] == [(10, 1 / 4), (20, 1 / 3), (40, 1 / 3)]
    assert [oracle["points"][-1][key] for key in ("accuracy", "difference")] == pytest.approx([2 / 3, 1 / 3])
    assert voted["points"][-1]["difference_ci"] == [0, 0]
    assert clopper_pearson(4, 12) == pytest.approx(binomtest(4, 12).proportion_ci())
    (curve,) = risk_by_coverage(list(map(majority, samples)), scored=False)
    assert [(p["coverage"], p["risk"]) for p in curve["points"]] == [(2 / 3, 1 / 2), (1, 2 / 3)]


def population(generator, count):
    """Problems of mixed difficulty, with a noisy probe."""
    for skill in generator.normal(0.5, 1.5, count):
        samples = []
        for right in generator.random(5) < expit(skill):
            group = 0 if right else int(generator.integers(1, 4))
            running, final = expit(2 * right - 1 + generator.normal(size=2))
            crossings = {("abandon", at): 5 for at in THRESHOLDS["abandon"] if running < at}
            samples.append(Sample(str(group), group, bool(right), 50, final, 1, crossings))
        yield StoppingSimulation(samples, Strategy("probe-weighted", scored=True))


@pytest.mark.parametrize("rule", ["abandon", "settle", "abstain"])
@pytest.mark.heavy
def test_the_guarantee_holds_where_taking_the_observed_risk_does_not(rule):
    generator, delta, runs = np.random.default_rng(0), 0.1, 400
    everyone = list(population(generator, 1500))
    table = {
        at: np.array([count_losses(rule, [each.under(rule, at)], [each.full]) for each in everyone])
        for at in THRESHOLDS[rule]
    }
    true = {at: rows[:, 0].sum() / max(1, rows[:, 1].sum()) for at, rows in table.items()}
    risk = 0.95 * min(value for value in true.values() if value > 0.05)  # the hard case: one threshold just fails
    found = broken = naive = 0
    for _ in range(runs):
        drawn = generator.integers(len(everyone), size=300)
        seen = {at: tuple(rows[drawn].sum(0).tolist()) for at, rows in table.items()}
        at = choose_threshold(rule, seen.__getitem__, risk, delta)["value"]
        found += at is not None
        broken += at is not None and true[at] > risk
        naive += true[[at for at, (losses, trials) in seen.items() if losses <= risk * trials][-1]] > risk
    assert broken <= delta * runs < naive
    assert found > runs / 2


def test_a_risk_that_the_data_cannot_support_is_named():
    require_enough("settle", 45, 0.05, 0.1)
    with pytest.raises(ProbekitError, match="needs at least 45"):
        require_enough("settle", 44, 0.05, 0.1)
    assert choose_threshold("settle", lambda _: (0, 45), 0.05, 0.1)["value"] is not None
    threshold = choose_threshold("settle", lambda _: (1, 45), 0.05, 0.1)
    assert (threshold["value"], "1 of 45" in threshold["reason"]) == (None, True)
