import numpy as np
import pytest

from probekit.core.stats.intervals import Interval, bootstrap_mean, resample


def test_the_bootstrap_of_a_mean_draws_whole_problems():
    generator = np.random.default_rng(0)
    problems, values, counts = generator.integers(15, size=60), generator.normal(size=60), resample(15, 0, 50)
    means = [np.repeat(values, times[problems].astype(int)).mean() for times in counts.T]
    found = bootstrap_mean(values, counts, problems)
    assert found.value == values.mean()
    assert found.ci == pytest.approx(np.quantile(means, [0.025, 0.975]))
    assert bootstrap_mean(values[:15], counts).ci == pytest.approx(
        bootstrap_mean(values[:15], counts, np.arange(15)).ci
    )


def test_a_mean_says_why_it_has_no_interval():
    few = bootstrap_mean(np.ones(90), resample(20, 0), np.arange(90) % 9)
    assert few == Interval(1, None, "too few problems for an interval")
    assert few - bootstrap_mean(np.empty(0), resample(0, 0)) == Interval(reason="no values")


def test_a_difference_is_paired():
    values, counts = np.arange(20.0), resample(20, 0)
    assert (bootstrap_mean(values + 1, counts) - bootstrap_mean(values, counts)).ci == pytest.approx([1, 1])
