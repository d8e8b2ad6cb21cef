"""A whole study: sweep the features, choose a probe, and measure it against the baselines."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from probekit.core.console import progress
from probekit.core.errors import ProbekitError
from probekit.core.resources import ResourceEstimate
from probekit.probing.baselines import fit_baselines
from probekit.probing.crossfit import FINAL, NestedCV, assign_folds
from probekit.probing.dataset import TraceSet, require_both_classes
from probekit.probing.evaluation import Evaluator
from probekit.probing.learners import Learner
from probekit.probing.ood import SKETCH_COLUMNS, fit_sketch
from probekit.probing.partial import partial_bytes
from probekit.probing.results import SetAucs, StudyResults, SweptFeature, as_feature
from probekit.probing.saved import Probe
from probekit.probing.sweep import C_GRID, Margins, Selection, fit_candidate
from probekit.runtime.workers import device_capacity
from probekit.stats.intervals import RESAMPLES
from probekit.store.layout import Feature

MIXED_TO_SELECT = 20
_SWEEP_RESAMPLES = 200


@dataclass(frozen=True)
class Study:
    results: StudyResults
    probe: Probe | None  # only ours can be saved without a pickle
    live_probe: Probe | None  # the best that needs no backward pass
    predictions: pd.DataFrame  # one row for each trace of the training set, then of each test set
    margins: np.ndarray  # [feature, trace], in the order of results["features"] and of `predictions`


def run_study(
    train: TraceSet, tests: Sequence[TraceSet], features: Sequence[Feature], select: str, seed: int, learner: Learner
) -> Study:
    require_both_classes(train)
    sets = [train, *tests]
    within, why = _criterion(select, int(train.outcomes().mixed.sum()))
    cv = NestedCV(train.labels, train.problems, assign_folds(train.problems, seed), within)
    overall, live = Selection(cv), Selection(cv)
    by_signal = {feature.signal: Selection(cv) for feature in features}

    table, margins = list[SweptFeature](), []
    quick = _evaluators(sets, seed, _SWEEP_RESAMPLES)
    with progress("probe", len(features), "feature") as bar:
        for feature in features:
            candidate = fit_candidate(feature, train, tests, cv, learner)
            overall.offer(candidate)
            if feature.signal != "ig":
                live.offer(candidate)
            by_signal[feature.signal].offer(candidate)
            table.append(
                {
                    **as_feature(*feature),
                    "competes": candidate.fit is not None,
                    "undefined_traces": candidate.undefined_traces,
                    "constant_within_problems": candidate.constant_within_problems,
                    "sets": _by_set(quick, candidate.margins),
                }
            )
            margins.append(np.concatenate([each.values for each in candidate.margins], dtype=np.float32))
            bar.update()

    chosen, fit = overall.final
    own, probabilities = overall.margins(), overall.probabilities()
    baselines = fit_baselines(sets, cv, overall, seed, learner)
    evaluators = _evaluators(sets, seed, RESAMPLES)
    evaluations = [
        evaluator.evaluate(own[index], probabilities[index], {name: each[index] for name, each in baselines.items()})
        for index, evaluator in evaluators
    ]
    results: StudyResults = {
        "label": train.label,
        "selected": as_feature(*chosen.feature),
        "selection": {
            "criterion": "within-problem" if within else "pooled",
            "reason": why,
            "C": C_GRID[fit.penalties[FINAL]] if learner.classifier is None else None,
            "constant_within_problems": chosen.constant_within_problems,
            "by_fold": [as_feature(*feature) for feature in overall.by_fold()],
        },
        "evaluations": evaluations[: len(sets)],
        "training_sets": evaluations[len(sets) :],
        "signals": [
            {**as_feature(*selection.final[0].feature), "sets": _by_set(evaluators, selection.margins())}
            for selection in by_signal.values()
            if selection
        ],
        "features": table,
    }
    predictions = pd.concat(
        [
            traces.table[["store", "id", "problem_id", "problem", "label"]].assign(
                set=traces.name, fold=cv.folds if traces is train else -1, margin=each.values, score=probability
            )
            for traces, each, probability in zip(sets, own, probabilities, strict=True)
        ]
    ).rename(columns={"label": "correct"})
    if learner.classifier is not None:
        return Study(results, None, None, predictions, np.stack(margins))
    probe = _final_probe(train, cv, overall, seed)
    live_probe = probe if probe.signal != "ig" else _final_probe(train, cv, live, seed) if live else None
    return Study(results, probe, live_probe, predictions, np.stack(margins))


def _criterion(select: str, mixed: int) -> tuple[bool, str]:
    """Whether within-problem AUC chooses the probe, and why."""
    count = f"{mixed} training problems have both a right and a wrong trace"
    if select == "auto":
        within = mixed >= MIXED_TO_SELECT
        return within, count if within else f"{count}, and choosing within problems needs {MIXED_TO_SELECT}"
    if select == "within-problem" and not mixed:
        raise ProbekitError(
            "No training problem has both a right and a wrong trace, so there is no within-problem AUC to select "
            "by. Generate more --samples, or use --select pooled."
        )
    return select == "within-problem", f"--select {select} asked for it; {count}"


def _evaluators(sets: Sequence[TraceSet], seed: int, resamples: int) -> list[tuple[int, Evaluator]]:
    """One for each set and then for each training store apart, with the index of the set whose margins it takes."""
    apart = [(0, sets[0].only(name)) for name in sets[0].stores]
    return [(index, Evaluator(traces, seed, resamples)) for index, traces in (*enumerate(sets), *apart)]


def _by_set(evaluators: Sequence[tuple[int, Evaluator]], margins: Sequence[Margins]) -> dict[str, SetAucs]:
    return {evaluator.traces.name: evaluator.aucs(margins[index]) for index, evaluator in evaluators}


def _final_probe(train: TraceSet, cv: NestedCV, selection: Selection, seed: int) -> Probe:
    chosen, fit = selection.final
    calibration = cv.calibrate(fit, FINAL)
    stores = list(train.stores.values())
    sampling = [settings for store in stores for settings in store.sampling]
    own = (chosen.feature.signal, f"signal {chosen.feature.signal}")
    recipe = {k: v for k, v in stores[0].settings.items() if k in own or not (k == "ig" or k.startswith("signal "))}
    return Probe(
        *chosen.feature,
        centre=chosen.centre,
        weight=chosen.weight * np.float32(calibration.slope),
        bias=calibration.intercept,
        recipe=recipe | ({"label": train.label} if train.label else {}),
        sampling=[settings for place, settings in enumerate(sampling) if settings not in sampling[:place]],
        sketch=fit_sketch(train.features(chosen.feature), chosen.centre, seed),
    )


def estimate_study(
    train: TraceSet, tests: Sequence[TraceSet], features: Sequence[Feature], device: torch.device
) -> ResourceEstimate:
    """One feature is in memory at a time, in a few copies, beside the solver's state for its 80 models."""
    store, traces = next(iter(train.stores.values())), len(train) + sum(map(len, tests))
    widths = [store.width(signal) for signal in {feature.signal for feature in features}]
    margins = 4 * len(features) * traces
    listed = len(features) * (200 + 290 * (1 + len(tests) + len(train.stores)))
    drawn = 4 * min(len(train), 2000) * sum(min(width, 50) for width in (*widths, max(widths)))
    solver = 4 * (3 * len(train) * max(widths) + 80 * 16 * (len(train) + max(widths)))
    if any(feature.pool == "steps" for feature in store.stored):
        solver = max(solver, partial_bytes(len(train), max(widths)))
    probes = 2 * 4 * (SKETCH_COLUMNS + 2) * max(widths)
    return ResourceEstimate(
        device_capacity(device),
        disk=probes + margins + 210 * traces + listed + drawn + 10_000 * (1 + len(tests) + len(train.stores)),
        working=solver,
        least_working=solver,
        host=2 * margins + 4 * 3 * RESAMPLES * traces,
    )
