"""`recalibrate`: a saved probe and a few new traces to a probe that is calibrated for traces like those."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from probekit.api.pipeline.exit import require_forced_answers, steps_of
from probekit.api.pipeline.options import RecalibrateOptions
from probekit.core import VERSION
from probekit.core.errors import ProbekitError
from probekit.core.stats.intervals import FEWEST_PROBLEMS, stored
from probekit.core.stats.risk import fewest_trials
from probekit.probes.dataset import NOT_FINITE, TraceSet
from probekit.probes.exits import calibration
from probekit.probes.exits.rules import probe_rule
from probekit.probes.heads.base import Head
from probekit.probes.heads.exit import ExitHead
from probekit.probes.options import StudyOptions
from probekit.probes.recalibration import AFTER, BEFORE, assess, fit_rescaling
from probekit.probes.responses import StoredResponses
from probekit.probes.saved import load_probe, save_probe
from probekit.probes.setup import StudySetup
from probekit.probes.targets.binary import Binary
from probekit.probes.transfer import Conditions, differences_from_training, require_same_columns, require_transfer
from probekit.store.layout import STEP_RULE
from probekit.store.results import EXIT_PROBE, PROBE, RECALIBRATION, ResultsJob, require_free

_RECORDED = ("seed", "cut_off", "transfer")


class RecalibrateJob(ResultsJob):
    name, kind = "recalibrate", RECALIBRATION
    outputs = (PROBE, EXIT_PROBE)

    def __init__(self, options: RecalibrateOptions) -> None:
        self._options, self._probe = options, load_probe(options.probe)
        probe, label = self._probe, self._probe.label
        if probe.folder.resolve().parent == options.out.resolve():
            raise ProbekitError(f"{probe.folder} is in {options.out}, where it would be replaced. Give a new --out.")
        super().__init__(options.out)
        require_free(options.out, self.outputs)
        self._check_kind()
        own: dict[str, Any] = {}
        if label and not probe.guarantee:
            named = label["positive"] if label["positive"] != ["true"] else None  # no trace need have the default
            own = {"label_column": options.label_column or label["column"], "positive": options.positive or named}
        study = StudyOptions.of(options.keywords() | own | {"device": "cpu"})
        self._setup = setup = StudySetup(study, options.stores, (), options.transfer, labelled=not probe.guarantee)
        if setup.kind is not Binary or (setup.labels and not (label or options.labels or options.label_column)):
            raise ProbekitError(
                f"{probe.folder} gives {probe.meaning}, and these stores have no such labels. Grade their traces and "
                "extract again, or give --labels or --label-column, with --positive unless they are true and false."
            )
        if probe.guarantee:
            require_forced_answers(setup.stores.values())
        read = dict.fromkeys(each._replace(pool="steps") if probe.guarantee else each for each in probe.features)
        for store in setup.stores.values():
            if lacking := [str(each) for each in read if each not in store.stored]:
                raise ProbekitError(
                    f"{store.path} lacks what the probe reads: {'; '.join(lacking)}. Run `probekit extract` on its "
                    "traces again, with those --signals, --layers and --pool."
                )
            require_same_columns(probe.recipe, "the probe", store.settings, store.path)
            found = differences_from_training(probe.conditions, Conditions(store.settings, store.sampling))
            require_transfer([each for each in found if each.kind == "model"], store.path, options.transfer)
            for each in found:
                self.note(f"{store.path} has {each.text}. The new probe is for that, and not for the old one's.")
            if found and self._probe.running:
                self.note("The running score was not calibrated for that, so the new probe has none.")
                self._probe = replace(probe, running=None)

    def _check_kind(self) -> None:
        probe, options = self._probe, self._options
        if probe.target is not Binary or probe.locator:
            raise ProbekitError(
                f"{probe.folder} gives {probe.meaning}. Only a probe of whole traces in two classes, or an exit probe, "
                "can be recalibrated. Train this one again, with the new stores among its own."
            )
        labelling = options.labels or options.label_column or options.positive or options.cut_off != "exclude"
        if probe.guarantee and labelling:
            raise ProbekitError("An exit probe is calibrated on forced answers. Leave out the options for labels.")
        if not probe.guarantee and (options.risk, options.delta) != (None, None):
            raise ProbekitError(f"--risk and --delta are for an exit probe, which {probe.folder} is not. Drop them.")

    def run(self) -> None:
        probe, traces, folder = self._probe, self._unseen(), EXIT_PROBE if self._probe.guarantee else PROBE
        head, found = self._threshold(probe.head, traces) if isinstance(probe.head, ExitHead) else self._scale(traces)
        recorded = self._setup.probes({folder: head}, self._setup.target_of(self._setup.train))[folder]
        old, added = probe.problem_keys, recorded.problem_keys
        keys = None if old is None or added is None else np.union1d(old, added)
        kept = ["label", "method"] + ([] if probe.guarantee else [STEP_RULE])  # a running score keeps its own steps
        recipe = {name: value for name, value in recorded.recipe.items() if name not in kept}
        recipe |= {name: probe.recipe[name] for name in kept if name in probe.recipe}
        new = replace(probe, head=head, recipe=recipe, sampling=recorded.sampling, problem_keys=keys)
        results = {
            "probekit": VERSION,
            "model": recipe["model"],
            "options": self._options.recorded(_RECORDED),
            "notes": self.notes,
            "probe": folder,
            **found,
        }
        self.save_with(lambda root: save_probe(new, root / folder), results, set(self.outputs) - {folder})

    def _unseen(self) -> TraceSet:
        """The probe's scores of its own problems are too good."""
        traces, keys = self._setup.train, self._probe.problem_keys
        if keys is None:
            self.note("The probe does not record which problems trained it, so none could be left out.")
            return traces
        known = traces.table["keys"].explode().isin([f"{key:016x}" for key in keys.tolist()])
        seen = np.isin(traces.problems, traces.problems[known.index[known]])
        if seen.any():
            self.note(f"The probe has seen {len(set(traces.problems[seen]))} of these problems, so they are left out.")
        return traces.without(seen, "seen")

    def _outputs(self, rows: TraceSet) -> np.ndarray:
        """The probe's log-odds."""
        by_store = {name: self._probe.head.outputs(StoredResponses(store))[0] for name, store in rows.stores.items()}
        return np.array([by_store[name][row] for name, row in zip(rows.table["store"], rows.table["row"], strict=True)])

    def _scale(self, traces: TraceSet) -> tuple[Head, Any]:
        log_odds = self._outputs(traces)
        if (unscored := np.isnan(log_odds)).any():
            self.note(f"The probe has no score for {unscored.sum()} trace(s), so they are left out.")
            traces, log_odds = traces.without(unscored, NOT_FINITE), log_odds[~unscored]
        labels, problems = traces.labels.astype(bool), traces.problems
        if len(set(problems)) < FEWEST_PROBLEMS:
            raise ProbekitError(
                f"These stores have labels for {len(set(problems))} problem(s) that the probe has not seen. Telling "
                f"whether a recalibration helps takes at least {FEWEST_PROBLEMS}. Label more new problems."
            )
        if self._probe.running:
            self.notes.append("Only the score of a finished response is recalibrated, and not the running score.")
        slope, intercept = fit_rescaling(log_odds, labels, problems)
        rows, ranking = assess(log_odds, labels, problems, self._options.seed)
        counts = {"problems": len(set(problems)), "traces": len(labels), "positives": int(labels.sum())}
        found = {"slope": slope, "intercept": intercept, "ranking": ranking, "rows": rows}
        return self._probe.head.rescaled(slope, intercept), counts | found

    def _threshold(self, head: ExitHead, traces: TraceSet) -> tuple[Head, Any]:
        options, old, seed = self._options, head.guarantee, self._options.seed
        traces, risk, delta = (
            calibration.one_of_each(traces, seed),
            options.risk or old.risk,
            options.delta or old.delta,
        )
        if len(traces) <= (fewest := fewest_trials(risk, delta)):
            raise ProbekitError(
                f"{len(traces)} problem(s) that the probe has not seen cannot support --risk {risk:g} at --delta "
                f"{delta:g}. That takes {fewest}, and one more to test on. Give more problems, or tolerate more risk."
            )
        steps, loss = steps_of(traces), old.loss if calibration.is_graded(traces) else "changed"
        rule = probe_rule(steps, Binary.link(self._outputs(steps)), head.combination)
        outcomes = calibration.replayed(rule, traces, loss)
        own = calibration.Calibration(outcomes.losses, risk, delta)
        new, stops = own.guarantee(rule, traces, loss), int(old.threshold is not None)
        former = calibration.replayed(rule._replace(thresholds=np.array([old.threshold], float)), traces, loss)
        before = calibration.effects(former, stops, stops, seed)
        after = calibration.effects(outcomes, own.without_each(), own.resampled(seed + 1), seed)
        rows = [
            {"name": BEFORE, "threshold": old.threshold}
            | stored(**before, more_tokens=before["tokens"] - after["tokens"]),
            {"name": AFTER, "threshold": new.threshold} | stored(**after),
        ]
        found = {"problems": len(traces), "guarantee": asdict(new), "rows": rows}
        found["recalibrations"] = calibration.recalibrations(rule, traces, new, seed)
        return replace(head, guarantee=new), found
