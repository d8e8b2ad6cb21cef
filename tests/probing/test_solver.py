import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probekit.models.devices import choose_device
from probekit.probes.solver import fit_logistic

C_GRID = (1e-4, 1e-2, 1.0)
DEVICE = choose_device("auto")


def awkward_data(traces, width, rate, seed=0):
    """Correlated columns of very different scales and offsets, as activations are."""
    generator = np.random.default_rng(seed)
    hidden = generator.normal(size=(traces, 6))
    x = hidden @ generator.normal(size=(6, width)) + 0.5 * generator.normal(size=(traces, width))
    evidence = hidden[:, 0] + generator.normal(size=traces)
    x = x * 10.0 ** generator.integers(-3, 5, width) + 10.0 ** generator.integers(-3, 1, width)
    return x.astype(np.float32), evidence > np.quantile(evidence, 1 - rate)


@pytest.mark.parametrize(("traces", "width", "rate"), [(400, 30, 0.5), (60, 500, 0.5), (300, 120, 0.04), (90, 1, 0.3)])
def test_every_model_equals_scikit_learns(traces, width, rate):
    x, y = awkward_data(traces, width, rate)
    training = np.array([np.arange(traces) % 3 != fold for fold in range(3)])
    if width > 3:
        x[:, 1] = 7  # constant everywhere
        x[:, 2] = ~training[0]  # constant in one training set
        x[0, 3] *= 100  # an outlier that one model never sees
    fits = fit_logistic(x, y, training, C_GRID, DEVICE)
    for split, rows in enumerate(training):
        for index, c in enumerate(C_GRID):
            plain = make_pipeline(StandardScaler(), LogisticRegression(C=c, tol=1e-11, max_iter=10_000))
            expected = plain.fit(x[rows].astype(float), y[rows]).decision_function(x.astype(float))
            weights = fits.weights[split, index] * plain[0].scale_
            assert np.linalg.norm(weights - plain[1].coef_[0]) < 0.03 * np.linalg.norm(plain[1].coef_)
            margins, close = fits.margins[split, index], {"atol": 0.02 * expected[1:].std()}
            assert_allclose(margins[1:] + fits.intercepts[split, index], expected[1:], **close)  # bar the outlier
            assert_allclose((x - fits.centres[split]) @ fits.weights[split, index], margins, rtol=1e-3, **close)


def test_many_traces_of_duplicated_columns_converge():
    x, y = awkward_data(20_000, 3, 0.5)
    x, training = np.tile(x, 20), np.ones((1, 20_000), bool)
    fits = fit_logistic(x, y, training, [1.0], DEVICE)
    expected = LogisticRegression(tol=1e-10).fit(scaled := StandardScaler().fit_transform(x.astype(float)), y)
    assert_allclose(fits.margins[0, 0] + fits.intercepts[0, 0], expected.decision_function(scaled), atol=0.01)


@pytest.mark.parametrize("squared", [False, True])
def test_a_model_that_stalls_is_still_brought_to_its_optimum(monkeypatch, squared):
    x, y = awkward_data(120, 20, 0.3)
    weights = np.array([np.arange(120) % 3, np.arange(120) % 2])
    expected = fit_logistic(x, y, weights, C_GRID, DEVICE, squared=squared)
    monkeypatch.setattr("probekit.probes.solver._MOST_ITERATIONS", 1)
    fits = fit_logistic(x, y, weights, C_GRID, DEVICE, squared=squared)
    assert_allclose(fits.margins, expected.margins, atol=0.02)
    assert_allclose(fits.intercepts, expected.intercepts, atol=0.02)


def test_held_out_labels_change_nothing():
    x, y = awkward_data(100, 20, 0.5)
    training = (np.arange(100) < 70)[None]
    first, second = (fit_logistic(x, labels, training, C_GRID, DEVICE) for labels in (y, y ^ ~training[0]))
    assert np.array_equal(first.weights, second.weights)


def test_an_apple_gpu_leaves_it_to_the_cpu_which_has_float64():
    x, y = awkward_data(50, 5, 0.5)
    apple, cpu = (fit_logistic(x.copy(), y, np.ones((1, 50)), C_GRID, torch.device(each)) for each in ("mps", "cpu"))
    assert np.array_equal(apple.weights, cpu.weights)


def test_one_class_or_no_rows_gives_margins_of_zero():
    x, y = awkward_data(50, 5, 0.5)
    fits = fit_logistic(x, y, np.array([y, y & False, y | True]), C_GRID, torch.device("cpu"))
    assert not fits.margins[:2].any()
    assert fits.margins[2].all()


def test_a_weight_counts_as_so_many_copies_of_its_row():
    generator = np.random.default_rng(0)
    x, weights = generator.normal(size=(80, 6)), generator.integers(0, 6, 80)
    y, rows = x[:, 0] + generator.normal(size=80) > 0, np.repeat(np.arange(80), weights)
    weighted = fit_logistic(x, y, weights[None], [0.1], torch.device("cpu"))
    copied = fit_logistic(x[rows], y[rows], np.ones((1, len(rows))), [0.1], torch.device("cpu"))
    np.testing.assert_allclose(weighted.weights, copied.weights, atol=5e-3)
