import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from probekit.core.stats.auc import Bootstrap, Outcomes
from probekit.core.stats.calibration import calibration
from probekit.core.stats.intervals import resample


def data(seed, traces=200):
    generator = np.random.default_rng(seed)
    labels = generator.random(traces) < 0.4
    return labels, generator.integers(40, size=traces), (labels + generator.normal(size=traces)).round(1)  # ties


def plain_within(labels, problems, scores):
    groups = [problems == problem for problem in np.unique(problems)]
    return np.mean([roc_auc_score(labels[rows], scores[rows]) for rows in groups if len(set(labels[rows])) == 2])


@pytest.mark.parametrize("seed", range(3))
def test_aucs_and_their_resamples_equal_a_plain_computation(seed, monkeypatch):
    monkeypatch.setattr("probekit.core.stats.auc.ROWS_AT_ONCE", (1000, 150, 30)[seed])
    labels, problems, scores = data(seed)
    outcomes = Outcomes(labels, problems)
    counts = resample(outcomes.count, seed, 4)
    pooled, within = Bootstrap(outcomes, counts).aucs(scores)
    assert pooled.value == pytest.approx(roc_auc_score(labels, scores))
    assert within.value == pytest.approx(plain_within(labels, problems, scores))
    for draw, times in enumerate(counts.T.astype(int)):
        assert times.sum() == outcomes.count
        drawn = [np.flatnonzero(problems == problem) for problem in np.repeat(np.unique(problems), times)]
        rows, copies = np.concatenate(drawn), np.repeat(range(len(drawn)), [len(each) for each in drawn])
        assert pooled.draws[draw] == pytest.approx(roc_auc_score(labels[rows], scores[rows]))
        assert within.draws[draw] == pytest.approx(plain_within(labels[rows], copies, scores[rows]))


def test_intervals_cover_the_truth_when_samples_of_a_problem_are_alike():
    generator, covered = np.random.default_rng(0), 0
    for trial in range(200):
        labels = np.repeat(generator.random(60) < 0.5, 8)
        scores = labels + np.repeat(generator.normal(size=60), 8)
        outcomes = Outcomes(labels, np.repeat(range(60), 8))
        low, high = Bootstrap(outcomes, resample(60, trial, 200)).aucs(scores)[0].ci
        covered += low < 0.7602 < high  # the normal distribution function at 1 / sqrt(2)
    assert 0.89 <= covered / 200 <= 0.99


@pytest.mark.parametrize(("right", "has_interval"), [(9, False), (10, True)])
def test_an_interval_needs_ten_problems_in_each_class(right, has_interval):
    problems = np.repeat(range(40), 5)
    pooled, _ = Bootstrap(Outcomes(problems < right, problems), resample(40, 0)).aucs(-problems)
    assert pooled.value == 1
    assert (pooled.ci is not None, pooled.reason is None) == (has_interval, has_interval)


def test_calibration_error_on_a_worked_example():
    found = calibration(np.array([1, 0, 0, 0, 1, 1]), np.array([0.11, 0.13, 0.12, 0.12, 0.9, 1.0]))
    assert found["ece"] == pytest.approx(4 / 6 * (0.25 - 0.12) + 2 / 6 * 0.05)
    assert [row["traces"] for row in found["calibration"]] == [4, 2]
