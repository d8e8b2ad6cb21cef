"""Simulations of how often an interval misleads. They print the rates that docs/results.md quotes."""

import numpy as np
import pytest
import torch
from support.planted import plant

import probekit
from probekit.core.stats.auc import CROSS_VALIDATED, Bootstrap, Outcomes
from probekit.core.stats.intervals import resample
from probekit.probes.crossfit import C_GRID, BinaryCV, assign_folds
from probekit.probes.learners import Learner

pytestmark = pytest.mark.slow


def excluding_chance(runs, features, signal, problems=60, samples=6):
    """[plain or widened, pooled or within]: the share of 95% intervals of the selected probe that exclude 0.5."""
    groups, found = np.repeat(np.arange(problems), samples).astype(str), []
    for seed in range(runs):
        generator = np.random.default_rng(seed)
        labels = generator.logistic(size=len(groups)) < np.repeat(generator.normal(0, 1.5, problems), samples)
        cv, fits = BinaryCV(labels, groups, assign_folds(groups, seed), within=True), []
        for index in range(features):
            values = generator.normal(size=(len(groups), 12)).astype(np.float32)
            values[:, 0] += signal * labels * (index == 0)
            fits.append(cv.cross_fit(Learner(torch.device("cpu")).fit(values, labels, cv.training, C_GRID).margins))
        best = np.argmax([fit.validation for fit in fits], axis=0)
        scores = np.choose(best[cv.folds], [fit.held_out for fit in fits])
        bootstrap = Bootstrap(Outcomes(labels, groups), resample(problems, seed))
        found.append(
            [
                [not auc.ci[0] <= 0.5 <= auc.ci[1] for auc in bootstrap.aucs(scores, each)]
                for each in (1, CROSS_VALIDATED)
            ]
        )
    print(f"{features} feature(s), signal {signal}, {runs} runs:", (rates := np.mean(found, axis=0)).round(3).tolist())
    return rates


@pytest.mark.parametrize("features", [1, 4])
def test_on_random_labels_about_one_interval_in_twenty_excludes_chance(features):
    plain, widened = excluding_chance(400, features, signal=0)
    assert plain.min() > 0.09 and widened.max() < 0.07


def test_a_real_effect_is_still_found():
    assert excluding_chance(100, 4, signal=1)[1].min() >= 0.9


def test_the_seed_alone_is_not_a_difference_between_runs(tmp_path, monkeypatch):
    """Several penalties tie in training, and part on a test set where three like columns have lost their signal."""
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)
    stores = []
    for shifted, name in enumerate(("home", "away")):
        generator = np.random.default_rng([shifted, 1])
        correct, values = generator.random(600) < 0.5, generator.normal(size=(600, 12))
        shared = generator.normal(size=600) * (3 if shifted else 1) + (0 if shifted else 0.3 * correct)
        values[:, 1:4] = shared[:, None] + 0.2 * values[:, 1:4]
        values[:, 0] += 1.2 * correct

        def edit(features, values=values):
            features[:, 0, 2] = values

        options = {"problems": 100, "correct": correct, "edit": edit, "topk": False}
        stores.append(plant(tmp_path / f"{name}.zarr", seed=shifted, start=1000 * shifted, **options))
    runs = [
        probekit.probe(stores[0], test=stores[1], out=tmp_path / str(seed), layers=2, seed=seed) for seed in range(12)
    ]

    def misleading():
        return np.mean(
            [
                not each["selected"][key][0] <= 0 <= each["selected"][key][1]
                for first in range(11)
                for each in probekit.compare(runs[first:], out=tmp_path / "compared")["comparisons"]
                for key in ("difference_ci", "within_problem_difference_ci")
                if each["set"] == "away"
            ]
        )

    allowing = misleading()
    monkeypatch.setattr("probekit.probes.analysis.comparison._ProbeFolder.training_sd", lambda *_: [None, None])
    print("Share of test-set differences that exclude 0:", plain := misleading(), "plain,", allowing, "with luck")
    assert plain > 0.2 and allowing <= 0.05
