"""A whole study: sweep the features, choose a probe, and measure it against the baselines."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from probekit.core.console import progress
from probekit.core.digests import EARLIER
from probekit.core.errors import ProbekitError
from probekit.core.stats.intervals import RESAMPLES, SWEEP_RESAMPLES
from probekit.core.stats.results import as_aucs, aucs_of
from probekit.core.vocabulary import VECTOR_POOLS
from probekit.probes.baselines import fit_baselines, oriented
from probekit.probes.consistency import agreement, with_agreement
from probekit.probes.crossfit import FINAL, NestedCV, assign_folds
from probekit.probes.curve import learning_curve
from probekit.probes.dataset import TraceSet, require_both_classes, why_no_tokens
from probekit.probes.evaluation import Evaluator
from probekit.probes.heads.linear import LinearHead
from probekit.probes.learners import Learner
from probekit.probes.ood import fit_sketch
from probekit.probes.parallel import Sweep
from probekit.probes.results import (
    COMBINED,
    OWN,
    SELF_CONSISTENCY,
    Evaluation,
    SetAucs,
    StudyResults,
    SweptFeature,
    as_feature,
)
from probekit.probes.saved import Probe
from probekit.probes.stack import Stack
from probekit.probes.stacking import Stacker, Stacking
from probekit.probes.sweep import C_GRID, Margins, Selection, fit_candidate
from probekit.store.layout import Feature

MIXED_TO_SELECT = 20


@dataclass(frozen=True)
class Study:
    results: StudyResults
    predictions: pd.DataFrame  # one row for each trace of the training set, then of each test set
    margins: np.ndarray  # [feature, trace], in the order of results["features"] and of `predictions`
    probe: Probe | None = None  # only ours can be saved without a pickle
    live_probe: Probe | None = None  # the best that needs no backward pass
    stack: Stack | None = None


def run_study(
    sets: Sequence[TraceSet],
    sweep: Sweep,
    select: str,
    learner: Learner,
    own_scores: Mapping[str, list[Margins]],
) -> Study:
    """`sets` is the training set, then the test sets. `own_scores` are the user's baselines, with values for each."""
    (train, *tests), features, seed = sets, sweep.features, learner.seed
    require_both_classes(train)
    cv, why = nested_cv(train, select, seed)
    overall, live, stacker = Selection(cv), Selection(cv), Stacker(sets, cv)
    by_signal = {feature.signal: Selection(cv) for feature in features}

    table, margins = list[SweptFeature](), []
    quick = _evaluators(sets, seed, SWEEP_RESAMPLES)
    with progress("probe", len(features), "feature") as bar, closing(sweep.candidates(sets, cv, learner)) as fitted:
        for feature, candidate in zip(features, fitted, strict=True):
            overall.offer(candidate)
            if feature.signal != "topk" or learner.is_logistic:
                stacker.offer(candidate)
            if feature.signal != "ig":
                live.offer(candidate)
            by_signal[feature.signal].offer(candidate)
            table.append(
                {
                    **as_feature(*feature),
                    "competes": candidate.fit is not None and not candidate.undefined_traces,
                    "undefined_traces": candidate.undefined_traces,
                    "constant_within_problems": candidate.constant_within_problems,
                    "sets": _by_set(quick, candidate.margins),
                }
            )
            margins.append(np.concatenate([each.values for each in candidate.margins], dtype=np.float32))
            bar.update()
    for feature in (Feature("topk", None, pool) for pool in VECTOR_POOLS):  # `combined` is the same in every sweep
        if (feature not in features or not learner.is_logistic) and not train.why_missing(feature):
            stacker.offer(fit_candidate(feature, train, tests, cv, Learner(learner.device)))

    chosen, fit = overall.final
    stacking = stacker.fit()
    evaluators = _evaluators(sets, seed, RESAMPLES)
    evaluations = _evaluate(sets, evaluators, cv, overall, stacking, learner, own_scores)
    results: StudyResults = {
        "label": train.label,
        "selected": as_feature(*chosen.feature),
        "selection": {
            "criterion": "within-problem" if cv.within else "pooled",
            "reason": why,
            "C": C_GRID[fit.penalties[FINAL]] if learner.is_logistic else None,
            "constant_within_problems": chosen.constant_within_problems,
            "by_fold": [as_feature(*feature) for feature, _ in overall.chosen()[:FINAL]],
        },
        "evaluations": evaluations[: len(sets)],
        "training_sets": evaluations[len(sets) :],
        "signals": [
            {**as_feature(*selection.final[0].feature), "sets": _by_set(evaluators, selection.margins())}
            for selection in by_signal.values()
            if selection
        ],
        "features": table,
        "stack": stacking.results(),
    }
    study = Study(results, _predictions(sets, cv, overall, stacking), np.stack(margins))
    if learner.classifier is not None:
        return study
    probe = _final_probe(train, cv, overall, learner)
    live_probe = probe if probe.signal != "ig" else _final_probe(train, cv, live, learner) if live else None
    return replace(study, probe=probe, live_probe=live_probe, stack=stacking.stack)


def _evaluate(
    sets: Sequence[TraceSet],
    evaluators: Sequence[tuple[int, Evaluator]],
    cv: NestedCV,
    selection: Selection,
    stacking: Stacking,
    learner: Learner,
    own_scores: Mapping[str, list[Margins]],
) -> list[Evaluation]:
    """The selected probe and the stacked one, each against the baselines."""
    shares, stacked = list(map(agreement, sets)), stacking.stacked
    unmeasured = [Margins.undefined(traces, why_no_tokens(sets[0])) for traces in sets]
    baselines = fit_baselines(sets, cv, selection, learner) | {
        COMBINED: stacking.combined.margins(cv) if stacking.stack.reads_tokens else unmeasured,
        SELF_CONSISTENCY: oriented(sets, cv, shares),
        **{OWN + name: oriented(sets, cv, values) for name, values in own_scores.items()},
    }
    both = baselines[SELF_CONSISTENCY] if shares[0].reason else with_agreement(stacked, shares, cv).margins(cv)
    single = list(zip(selection.margins(), selection.probabilities(), strict=True))
    several = list(zip(stacked.margins(cv), stacked.probabilities(cv), strict=True))
    curve = list(learning_curve(sets, cv, selection, learner))
    evaluations = list[Evaluation]()
    for index, evaluator in evaluators:
        rivals = {name: each[index] for name, each in baselines.items()}
        added = evaluator.lead(both[index], rivals[SELF_CONSISTENCY])
        points = [(count, aucs_of(evaluator.aucs(margins[index]))) for count, margins in curve]
        evaluations.append(
            {
                **evaluator.traces.counts(),
                **evaluator.assess(*single[index], rivals),
                "stacked": {**evaluator.assess(*several[index], rivals), "with_self_consistency": added},
                "learning_curve": [{"problems": count, **as_aucs(*aucs)} for count, aucs in points],
            }
        )
    return evaluations


def _predictions(sets: Sequence[TraceSet], cv: NestedCV, selection: Selection, stacking: Stacking) -> pd.DataFrame:
    columns: dict[str, Sequence[object]] = {
        "fold": [cv.folds, *[-1] * len(sets[1:])],
        "margin": [each.values for each in selection.margins()],
        "score": selection.probabilities(),
        "stacked_margin": [each.values for each in stacking.stacked.margins(cv)],
        "stacked_score": stacking.stacked.probabilities(cv),
        "combined_score": stacking.combined.probabilities(cv) if stacking.stack.reads_tokens else [np.nan] * len(sets),
    }
    tables = [
        traces.table[["store", "id", "problem_id", "problem", "label"]].assign(
            set=traces.name, **{name: values[index] for name, values in columns.items()}
        )
        for index, traces in enumerate(sets)
    ]
    return pd.concat(tables).rename(columns={"label": "correct"})


def nested_cv(train: TraceSet, select: str, seed: int) -> tuple[NestedCV, str]:
    """With the reason for its criterion."""
    within, why = _criterion(select, int(train.outcomes().mixed.sum()))
    return NestedCV(train.labels, train.problems, assign_folds(train.problems, seed), within), why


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


def _final_probe(train: TraceSet, cv: NestedCV, selection: Selection, learner: Learner) -> Probe:
    chosen, fit = selection.final
    calibration = cv.calibrate(fit.inner[FINAL], FINAL)
    stores = list(train.stores.values())
    sampling = [settings for store in stores for settings in store.sampling]
    own = (chosen.feature.signal, f"signal {chosen.feature.signal}")
    recipe = {
        k: v
        for k, v in stores[0].settings.items()
        if k.removeprefix(EARLIER) in own or not (k == "ig" or "signal " in k)
    }
    recipe |= {"label": train.label} if train.label else {}
    return Probe(
        LinearHead(
            chosen.feature,
            chosen.centre,
            chosen.weight * np.float32(calibration.slope),
            np.array([calibration.intercept]),
            fit_sketch(train.features(chosen.feature), chosen.centre, learner.seed),
        ),
        recipe=recipe | ({} if learner.is_logistic else {"method": learner.method}),
        sampling=[settings for place, settings in enumerate(sampling) if settings not in sampling[:place]],
    )
