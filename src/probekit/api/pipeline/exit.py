"""`probe --early-exit`: stores with forced answers to an exit probe, and how it compares with its rivals."""

import shutil
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import pandas as pd

from probekit.api.pipeline.options import ProbeOptions
from probekit.core import VERSION
from probekit.core.cache import cache_key, code_digest
from probekit.core.errors import ProbekitError
from probekit.core.resources import ResourceEstimate
from probekit.core.vocabulary import COMBINED_RULE
from probekit.probes.dataset import TraceSet
from probekit.probes.estimate import estimate_study, sweep_threads
from probekit.probes.exits import calibration, rules
from probekit.probes.exits.example import typical_trace
from probekit.probes.exits.results import ExitResults
from probekit.probes.heads.exit import ExitHead, Guarantee, Loss
from probekit.probes.heads.linear import LinearHead
from probekit.probes.journal import FOLDER, SweepJournal
from probekit.probes.outputs import remove_figures, write_predictions
from probekit.probes.parallel import Sweep, single_threaded
from probekit.probes.predictions import Predictions
from probekit.probes.responses import STEP_POOLS
from probekit.probes.results import FOLDS, ProbedLabel
from probekit.probes.saved import Probe, save_probe
from probekit.probes.setup import StudySetup
from probekit.probes.steps import StepSet, sequence_features, step_baselines
from probekit.probes.study import Study
from probekit.probes.targets.binary import Binary
from probekit.store.layout import FORCED, Feature
from probekit.store.reader import Store
from probekit.store.results import EXIT_PROBE, PREDICTIONS, PROBE, ResultsJob, require_free

_CODE = ("probes", "core/stats", "data/overlap.py", "data/grading", "store/forced.py", "api/pipeline/exit.py")
_SWEPT = ("seed", "method", "signals", "layers", "transfer")
_RECORDED = ("risk", "delta", "exit_rule", *_SWEPT)
_SETTLED = ProbedLabel(column="settled", positive=["true"])
_EXTRACT = "Run `probekit extract` with --pool steps --force-answers, or `probekit run --early-exit`."


class ExitJob(ResultsJob):
    name, kind, reported = "probe", PROBE, False
    outputs = (PREDICTIONS, EXIT_PROBE)

    def __init__(self, options: ProbeOptions) -> None:
        super().__init__(options.out)
        require_free(options.out, [EXIT_PROBE])
        self._options, seed = options, options.study.seed
        self._setup = setup = StudySetup(options.study, options.stores, options.test, options.transfer, labelled=False)
        require_forced_answers(setup.stores.values())
        calibration.require_enough(len(set(setup.train.problems)), options.exit.risk, options.exit.delta)
        tests = [calibration.one_of_each(each, seed) for each in setup.tests]
        self._traces = [*calibration.halves(setup.train, seed), *tests]
        self._steps = [steps_of(each) for each in self._traces]
        self._features = self._choose_features()
        _require_both_kinds(self._steps[0])
        self._threads = sweep_threads(self._steps[0], self._features, setup.learner)
        held = [(name, store.digest(store.stored)) for name, store in setup.stores.items()]  # in their order
        code = [VERSION, code_digest(*_CODE)]
        self._sweep_key = cache_key(
            code=code, settings=options.recorded(_SWEPT), held=held, training=len(options.stores)
        )
        self._inputs = cache_key(sweep=self._sweep_key, settings=options.recorded(_RECORDED))

    def _choose_features(self) -> list[Feature]:
        """Never attention, which vLLM does not show."""
        options, stores = self._options, list(self._setup.train.stores.values())
        found = sequence_features(stores, "steps", options.signals, options.layers, ["attention"])
        features = [each._replace(pool=pool) for each in found for pool in STEP_POOLS]
        if not features:
            raise ProbekitError(
                f"The training stores share no steps of a signal and layer that an exit probe may read. {_EXTRACT} "
                "It reads any signal but attention and ig."
            )
        if reason := next(filter(None, (steps.why_missing(each) for steps in self._steps for each in features)), None):
            raise ProbekitError(f"{reason}. Extract all stores alike, or narrow --signals and --layers.")
        return features

    def estimate(self) -> ResourceEstimate:
        train, *others = self._steps
        return estimate_study(train, others, self._features, self._setup.learner.device, self._threads)

    def finished(self) -> str | None:
        files = (PREDICTIONS, f"{EXIT_PROBE}/probe.json", f"{EXIT_PROBE}/probe.safetensors")
        is_current = self.results and self.results["inputs"] == self._inputs
        return "these results" if is_current and all((self.out / name).is_file() for name in files) else None

    def run(self) -> None:
        options, setup, traces, steps = self._options, self._setup, self._traces, self._steps
        risk, delta, rule, seed = options.exit.risk, options.exit.delta, options.exit.exit_rule, options.study.seed
        target = Binary(steps[0].labels, steps[0].problems, setup.learner, "pooled")
        sweep = Sweep(self._features, self._threads, SweepJournal(self.out, self._sweep_key))
        with single_threaded():
            baselines = step_baselines(steps, target)
            confidence = [Predictions(rules.forced_confidence(each), trained=False) for each in steps]
            study = Study(steps, target).run(sweep, baselines | {"forced_confidence": confidence})
            scores = [study.predictions["score"][study.predictions["set"] == each.name].to_numpy() for each in steps]
            combination = rules.fit_combination(steps[0], scores[0], target)
            by_set = rules.rules_by_set(traces, steps, combination, scores, baselines)
        loss: Loss = "lost" if calibration.is_graded(traces[1]) else "changed"
        calibrations = {
            name: calibration.Calibration(calibration.replayed(each, traces[1], loss).losses, risk, delta)
            for name, each in by_set[0].items()
        }
        guarantee = calibrations[rule].guarantee(by_set[0][rule], traces[1], loss)
        self._note_gaps(guarantee, baselines["token_probabilities"][0].reason)
        sets = [
            calibration.measure(*pair, calibrations, rule, loss, seed) for pair in zip(traces[1:], by_set, strict=True)
        ]
        for found, tested, own in zip(sets[1:], traces[2:], by_set[1:], strict=True):
            found["recalibrations"] = calibration.recalibrations(own[rule], tested, guarantee, seed)
        results: ExitResults = {
            "probekit": VERSION,
            "inputs": self._inputs,
            "model": next(iter(setup.stores.values())).recipe["model"],
            "options": options.recorded(_RECORDED),
            "notes": self.notes,
            "selected": study.results["selected"],
            "evaluations": study.results["evaluations"],
            "features": study.results["features"],
            "early_exit": {
                "guarantee": asdict(guarantee),
                "rule": rule,
                "training_problems": len(set(traces[0].problems)),
                "sets": sets,
            },
        }
        threshold = guarantee.threshold
        example = None if threshold is None else typical_trace(by_set[0][rule], scores[1], traces[1], threshold)
        if example:
            results["early_exit"]["example"] = example
        head = study.heads[PROBE]
        assert isinstance(head, LinearHead)
        head = ExitHead.of(head, guarantee, combination if rule == COMBINED_RULE else None)
        probe = setup.probes({EXIT_PROBE: head}, target)[EXIT_PROBE]
        probe = replace(probe, recipe=probe.recipe | {"label": _SETTLED})
        self.save_with(partial(_write, probe, study.predictions.rename(columns={"correct": "settled"})), results, ())
        remove_figures(self.out)
        shutil.rmtree(self.out / FOLDER, ignore_errors=True)

    def _note_gaps(self, guarantee: Guarantee, why_no_tokens: str | None) -> None:
        for sentences in self._setup.differences.values():
            for sentence in sentences:
                self.note(sentence)
        table, excluded = self._setup.train.table, self._setup.train.excluded
        if shared := excluded["problem"][excluded["exclusion"] == "in_test_set"].nunique():
            self.note(f"{shared} problem(s) are in a test set too, and were left out of training.")
        if cut_off := int(table["cut_off"].sum()):
            effect = "count as wrong" if guarantee.loss == "lost" else "count as changed by any stop"
            self.note(
                f"{cut_off} of {len(table)} training traces were cut off. They have no answer to settle on, and "
                f"{effect}. A --thinking-budget gives each an answer."
            )
        labelled = (each.table["correct"].notna().to_numpy() for each in self._traces[1:])
        ungraded = (each.table["trace"][each.table["forced_correct"].isna()] for each in self._steps[1:])
        if any(known[traces].any() for known, traces in zip(labelled, ungraded, strict=True)):
            self.note(
                "Some traces have a label by which their other forced answers cannot be graded. Those count as wrong, "
                "so the accuracy of a rule is a lower bound, and its risk an upper one."
            )
        if why_no_tokens:
            self.note(f"The rival token_probabilities is left out: {why_no_tokens}.")
        if guarantee.threshold is None:
            self.note(f"No threshold keeps to {guarantee}, so this probe can stop nothing. Give more problems.")


def require_forced_answers(stores: Iterable[Store]) -> None:
    for store in stores:
        if FORCED not in store.stored:
            raise ProbekitError(f"{store.path} has no forced answers. {_EXTRACT}")
        if any("stop" in settings for settings in store.sampling):
            raise ProbekitError(
                f"{store.path} holds traces that were sampled with --stop think, so what their whole thinking "
                "would answer is not known. Sample them without it."
            )
        if not store.steps["forced_tokens"].notna().any():
            raise ProbekitError(
                f"No step of {store.path} ends inside a thinking span, so there is nowhere to stop. Use a model "
                "that thinks, with its thinking on, or name its tags with --thinking-tags."
            )


def steps_of(traces: TraceSet) -> StepSet:
    """Those at which generation could stop."""
    return rules.as_live(StepSet.of(traces, _SETTLED, "forced_tokens"), traces)


def _require_both_kinds(steps: StepSet) -> None:
    settled, unsettled = (len(set(steps.problems[steps.labels == label])) for label in (True, False))
    if min(settled, unsettled) < FOLDS:
        remedy = (
            "Give a --thinking-budget if traces were cut off, and ask for a boxed answer."
            if settled < unsettled
            else "The model nearly always has its answer by its first step: give harder problems."
        )
        raise ProbekitError(
            f"Cannot train an exit probe: of the problems that train it, {settled} have a step at which the answer has "
            f"settled and {unsettled} one at which it has not, where each needs {FOLDS}. {remedy}"
        )


def _write(probe: Probe, predictions: pd.DataFrame, folder: Path) -> None:
    save_probe(probe, folder / EXIT_PROBE)
    write_predictions(predictions, folder)
