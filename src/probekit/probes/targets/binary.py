"""A label of two classes, such as right and wrong. An AUC chooses the probe, and Platt scaling calibrates it.

Its one output has no axis of its own: labels and predictions are [trace].
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit

from probekit.core.errors import ProbekitError
from probekit.core.stats.auc import Outcomes
from probekit.core.stats.calibration import calibration
from probekit.core.stats.intervals import Interval
from probekit.probes.crossfit import C_GRID, FINAL, BinaryCV, CrossFit
from probekit.probes.dataset import NOT_FINITE, TASK, TraceSet
from probekit.probes.linear import LinearModel
from probekit.probes.predictions import Predictions, tie_within_problems
from probekit.probes.targets.base import Metric, Resampled, Target

if TYPE_CHECKING:
    from probekit.probes.learners import Learner

LARGE = 2**25  # values of one feature, from which weaker penalties are fitted only for as long as they help
_MIXED_TO_SELECT = 20
_FEWEST_PROBLEMS = 2  # of each class, to train on
_REMEDIES = {
    "cut_off": "raise --max-new-tokens, or pass --cut-off wrong",
    "unlabelled": "run `probekit grade`, then `probekit extract` on the graded file; or name a --label-column",
    "in_test_set": f"test on other problems than the training ones, and with another {TASK} if they have one",
    NOT_FINITE: "extract with --dtype float32",
}


class Binary(Target):
    name = "binary"
    metrics = (
        Metric("auc", lowest=0.0, chance=0.5, label="pooled AUC"),
        Metric("within_problem_auc", lowest=0.0, chance=0.5, prefix="within_problem_", label="within-problem AUC"),
    )
    penalties, compares_samples, label_column = C_GRID, True, "correct"
    cv: BinaryCV

    def __init__(self, labels: np.ndarray, problems: np.ndarray, learner: "Learner", select: str = "auto") -> None:
        super().__init__(labels, problems, learner)
        within, self.why_selected = _criterion(select, int(Outcomes(labels, problems).mixed.sum()))
        self.cv = BinaryCV(self.labels, problems, self.cv.folds, within)

    def encode(self, labels: np.ndarray) -> np.ndarray:
        return labels.astype(bool)

    @staticmethod
    def link(outputs: np.ndarray) -> np.ndarray:
        return expit(outputs)

    @staticmethod
    def meaning(label: Mapping[str, Any]) -> str:
        return f"the probability that {label['column']} is {' or '.join(label['positive'])}"

    @classmethod
    def why_untrainable(cls, train: TraceSet) -> str | None:
        return train.outcomes().why_undefined

    @classmethod
    def require_trainable(cls, train: TraceSet, select: str) -> None:
        _require_both_classes(train)
        if select == "within-problem" and not train.outcomes().mixed.any():
            raise ProbekitError(
                "No training problem has both a right and a wrong trace, so there is no within-problem AUC to select "
                "by. Generate more --samples, or use --select pooled."
            )

    def why_not_fitted(self, defined: np.ndarray) -> str | None:
        """A feature that some traces lack is measured on the rest, and may join the stacked probe."""
        if len(set(self.labels[defined])) == 2:
            return None
        return f"the span is empty in {(~defined).sum()} of {len(defined)} training traces, which leaves no two classes"

    def fit(self, values: np.ndarray, constant_within_problems: bool = False) -> CrossFit:
        cv, constant, large = self.cv, constant_within_problems, values.size >= LARGE
        enough = partial(cv.is_past_peak, constant) if large else None
        fits = self.learner.fit(values, self.labels, cv.training, self.penalties, enough)
        fit = cv.cross_fit(fits.margins, constant, scale=self.learner.classifier is None, first_peak=large)
        return replace(
            fit,
            held_out=tie_within_problems(fit.held_out, cv.problems) if constant else fit.held_out,
            models={each: fits.model(each, penalty, fit.spreads[each]) for each, penalty in enumerate(fit.penalties)},
            alternatives=[fits.model(outer, penalty) for outer, penalty in np.argwhere(fit.plausible)],
        )

    def predictions(self, outputs: Predictions, fits: Sequence[CrossFit], outer_folds: np.ndarray) -> Predictions:
        return outputs

    def calibrated(self, by_set: list[Predictions], fits: Sequence[CrossFit]) -> list[Predictions]:
        platts = [self.cv.calibrate(fit.inner[outer], outer) for outer, fit in enumerate(fits)]
        held_out, *tests = (each.values for each in by_set)
        scores = [np.choose(self.cv.scored, [platt(held_out) for platt in platts]), *map(platts[FINAL], tests)]
        return [replace(each, calibrated=own) for each, own in zip(by_set, scores, strict=True)]

    def final_model(self, fit: CrossFit, outer: int = FINAL) -> LinearModel:
        model, platt = fit.models[outer], self.cv.calibrate(fit.inner[outer], outer)
        assert isinstance(model, LinearModel)
        return model.scaled(platt.slope, platt.intercept)

    def measure(self, sample: Resampled, predictions: Predictions) -> Sequence[Interval]:
        pooled, within = sample.bootstrap.aucs(predictions.values)
        return pooled, within if predictions.within is None else sample.bootstrap.aucs(predictions.within)[1]

    def details(self, sample: Resampled, predictions: Predictions) -> dict[str, Any]:
        return {**calibration(sample.labels, predictions.scores)}

    def training_spread(self, sample: Resampled, predictions: Predictions) -> dict[str, Any]:
        """The root mean square distance from the probe's AUCs to those of the models that might have been chosen."""
        if predictions.alternatives is None:
            return {}
        margins = np.vstack([predictions.values, predictions.alternatives])
        defined = ~np.isnan(margins).any(0)
        aucs = sample.of(defined).bootstrap.outcomes.mean_aucs(margins[:, defined])
        spreads = np.sqrt(np.mean((aucs[:, 1:] - aucs[:, :1]) ** 2, axis=1))
        return {"training_sd": [None if np.isnan(each) else each for each in spreads.tolist()]}

    def counts(self, traces: TraceSet) -> dict[str, int]:
        outcomes = traces.outcomes()
        counts = {"right": outcomes.right, "wrong": outcomes.wrong, "mixed_problems": outcomes.mixed}
        return {name: int(by_problem.sum()) for name, by_problem in counts.items()}

    def columns(self, predictions: Predictions) -> dict[str, Any]:
        return {"margin": predictions.values, "score": predictions.scores}


def _criterion(select: str, mixed: int) -> tuple[bool, str]:
    """Whether within-problem AUC chooses the probe, and why."""
    count = f"{mixed} training problems have both a right and a wrong trace"
    if select == "auto":
        within = mixed >= _MIXED_TO_SELECT
        return within, count if within else f"{count}, and choosing within problems needs {_MIXED_TO_SELECT}"
    return select == "within-problem" and mixed > 0, f"--select {select} asked for it; {count}"


def _require_both_classes(train: TraceSet) -> None:
    outcomes = train.outcomes()
    right, wrong = np.count_nonzero(outcomes.right), np.count_nonzero(outcomes.wrong)
    if min(right, wrong) >= _FEWEST_PROBLEMS:
        return
    if train.label:
        raise ProbekitError(
            f"Cannot train a probe on {train.label['column']}: {right} problem(s) have a positive trace and {wrong} a "
            f"negative one, where each needs {_FEWEST_PROBLEMS}. Label more traces, or check --positive."
        )
    excluded = {cause: count for cause, count in train.exclusions.items() if count}
    cause = outcomes.why_undefined or f"only {right} problem(s) have a right answer and {wrong} a wrong one"
    left_out = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in excluded.items())
    advice = [_REMEDIES[name] for name in excluded if name in _REMEDIES]
    advice.append("sample more, from problems that the model sometimes solves")
    raise ProbekitError(
        f"Cannot train a probe on {', '.join(train.stores)}: {cause}{f' (left out: {left_out})' if left_out else ''}. "
        f"It needs right and wrong answers, each to at least {_FEWEST_PROBLEMS} problems: {'; or '.join(advice)}."
    )
