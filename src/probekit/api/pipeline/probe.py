"""`probe`: stores to results and a trained probe."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from probekit.api.pipeline.exit import ExitJob
from probekit.api.pipeline.options import ProbeOptions
from probekit.api.pipeline.parts import PartsJob
from probekit.api.pipeline.viewer import OpenWorkers, is_current, write_viewer
from probekit.core import VERSION
from probekit.core.cache import cache_key, code_digest
from probekit.core.errors import ProbekitError
from probekit.core.resources import ResourceEstimate
from probekit.inference.monitoring.checks import require_same_model
from probekit.models.loaded import open_model
from probekit.models.options import ModelOptions
from probekit.models.runtime.workers import InProcess
from probekit.probes.analysis.confidence import Thresholds, analyse_confidence
from probekit.probes.analysis.geometry import analyse_geometry
from probekit.probes.analysis.results import ConfidenceResults, ProbeResults
from probekit.probes.controls import open_controls
from probekit.probes.cross import cross_cells
from probekit.probes.estimate import estimate_study, sweep_threads
from probekit.probes.journal import FOLDER, SweepJournal
from probekit.probes.options import ATTENTION, LOGISTIC
from probekit.probes.outputs import PROBES, is_whole, remove_figures, write_probe_files
from probekit.probes.parallel import Sweep, single_threaded
from probekit.probes.partial import study_partial
from probekit.probes.results import LiveResults, as_feature, runs_live
from probekit.probes.saved import Probe
from probekit.probes.setup import StudySetup, attended_features, choose_features, measured_only
from probekit.probes.study import Study, StudyOutcome
from probekit.probes.targets.binary import Binary
from probekit.store.layout import Feature
from probekit.store.results import FOLD_PROBES, PROBE, PROBE_OUTPUTS, STACKED_PROBE, VIEWER, ResultsJob, require_free

_CODE = ("probes", "core/stats", "data/overlap.py", "api/pipeline/probe.py")
_CONTROLS = ".controls"  # their values, which stay for the next study of these traces
_RECORDED = (
    *("seed", "confidence_window", "confidence_high", "confidence_low", "confidence_change"),
    *("select", "cut_off", "signals", "layers", "pool", "transfer"),
)


def open_probe(options: ProbeOptions) -> AbstractContextManager[ResultsJob]:
    if options.study.unit != "trace":
        return PartsJob.open(options)
    return (ExitJob if options.exit.early_exit else ProbeJob).open(options)


class ProbeJob(ResultsJob):
    name, kind, reported = "probe", PROBE, False
    outputs = PROBE_OUTPUTS

    def __init__(
        self,
        options: ProbeOptions,
        add_steps: Callable[[Feature], bool] | None = None,
        open_workers: OpenWorkers | None = None,
    ) -> None:
        """`add_steps` may store more for the feature that will run live, and says whether it did."""
        super().__init__(options.out)
        require_free(options.out, [STACKED_PROBE, FOLD_PROBES, VIEWER])  # earlier results never claimed these names
        self._options, self._add_steps, self._open_workers, self._weight_bytes = options, add_steps, open_workers, 0
        self._setup = setup = self._open_stores()
        chosen = setup.train.stores.values(), options.signals, options.layers
        attends = options.study.method == ATTENTION
        self._features = attended_features(*chosen) if attends else choose_features(*chosen, options.pool)
        self._setup.require_trainable()
        if options.study.cross and len(setup.stores) < 2:
            raise ProbekitError("--cross trains on each store and tests on each, so it needs two or more. Add one.")
        self._threads = sweep_threads(setup.train, self._features, setup.learner)
        if options.model is not None:
            self._open_model()
        self._controls = open_controls(options.study, self._open_workers)
        for control in self._controls:
            control.check(setup.stores, self._features)
        self._settings = self._recorded()
        self._inputs = self._results_key()

    def _open_model(self) -> None:
        options, recipe = self._options, next(iter(self._setup.stores.values())).recipe
        if (self._setup.kind is not Binary or options.study.classifier is not None) and not options.study.p_true:
            raise ProbekitError("--model explains our own probe of two classes, and no other. Leave it out here.")
        revision = recipe["revision"] if options.model == recipe["model"] else None
        given = {"model": options.model, "tokenizer": options.tokenizer, "device": options.study.device}
        model = open_model(ModelOptions.of(given | {"revision": revision}))
        require_same_model(recipe, model)
        self._open_workers, self._weight_bytes = lambda: nullcontext(InProcess(model)), model.weight_bytes

    def _open_stores(self) -> StudySetup:
        options = self._options
        return StudySetup(options.study, options.stores, options.test, options.transfer)

    def _recorded(self) -> dict[str, Any]:
        setup, study = self._setup, self._options.study
        further = {
            "labels": setup.labels and cache_key(labels=setup.labels),
            "classifier": setup.classifier_name,
            "scores": setup.scores and cache_key(scores=list(setup.scores.items())),
            "method": study.method != LOGISTIC and study.method,
            "cross": study.cross,
            "controls": {each.name: each.identity for each in self._controls},
        }
        recorded = self._options.recorded([*_RECORDED, *["attention_window"] * (study.method == ATTENTION)])
        return recorded | {name: value for name, value in further.items() if value}

    def _sweep_key(self) -> str:
        """Of all that the sweep depends on. That stays the same when step ends are added to a store."""
        held = [
            (name, store.digest([each for each in store.stored if each.pool != "steps"]))
            for name, store in self._setup.stores.items()
        ]
        code, training = [VERSION, code_digest(*_CODE)], len(self._setup.train.stores)
        return cache_key(code=code, settings=self._settings, held=held, training=training)

    def _results_key(self) -> str:
        stores = self._setup.stores.values()
        steps = [store.digest([each for each in store.stored if each.pool == "steps"]) for store in stores]
        return cache_key(sweep=self._sweep_key(), steps=steps, described=[store.describe() for store in stores])

    def estimate(self) -> ResourceEstimate:
        setup = self._setup
        needs = estimate_study(setup.train, setup.tests, self._features, setup.learner.device, self._threads)
        return replace(
            needs, weights=self._weight_bytes + max((each.weight_bytes for each in self._controls), default=0)
        )

    def _has_study(self) -> bool:
        """No key can hold all that a user's classifier depends on, so its work is never reused."""
        results = self.results
        current = results and results["inputs"] == self._inputs and not self._setup.classifier_name
        return bool(current) and is_whole(self.out, results)

    def finished(self) -> str | None:
        done = self._has_study() and is_current(self.out, self.results, bool(self._open_workers))
        return "these results" if done else None

    def run(self) -> None:
        if not self._has_study():
            self._features = self._setup.screen(self._features)
            self._setup.require_trainable()
            for note in self._setup.notes(self._features):
                self.note(note)
            self._run_study()
        shutil.rmtree(self.out / FOLDER, ignore_errors=True)
        write_viewer(self.out, self.results, self._setup.stores, self._open_workers)

    def _run_study(self) -> None:
        setup, options = self._setup, self._options.study
        journal = None if setup.classifier_name else SweepJournal(self.out, self._sweep_key())
        sweep = Sweep(self._features, self._threads, journal, measured_only(self._features, self._options.signals))
        target = setup.target_of(setup.train)
        analyses: Any = {}
        if isinstance(target, Binary):  # first, since it can refuse its thresholds
            with single_threaded():
                analyses["confidence"] = self._confidence()
        controls = {
            each.name: each.predictions(setup.sets, target, sweep, self.out / _CONTROLS) for each in self._controls
        }
        with single_threaded():
            study = Study(setup.sets, target).run(sweep, setup.baselines(), controls)
            if options.cross:
                study.results["cross"] = cross_cells(setup.apart(), sweep, setup.target_of)
        if study.best.signal in sweep.measured_only:
            self.note(
                f"{study.best} validated best, but is not chosen by default, since vLLM cannot serve it. "
                f"For that probe, give --signals {study.best.signal}."
            )
        probes = setup.probes(study.heads, target)
        if isinstance(target, Binary):
            analyses["live"] = self._add_running_score(probes, target)
            with single_threaded():
                selected = Feature(**study.results["selected"])
                analyses["geometry"], points = analyse_geometry(setup.train, self._features, selected, options.seed)
            study.arrays.update(points)
        self._save(study, probes, analyses)

    def _confidence(self) -> ConfidenceResults:
        if self._setup.labels:
            return {"reason": "its patterns are judged against correctness", "sets": []}
        patterns, seed = self._options.patterns, self._options.study.seed
        return analyse_confidence(self._setup.sets, patterns.confidence_window, Thresholds(*patterns.thresholds), seed)

    def _add_running_score(self, probes: dict[str, Probe], target: Binary) -> LiveResults | None:
        """To each of the probes that can run live."""
        live = [name for name, probe in probes.items() if name in PROBES and runs_live(probe.pool)]
        if not live:
            return None
        feature = probes[live[0]].features[0]
        if self._add_steps and self._add_steps(feature):
            self._setup = self._open_stores()
            self._inputs = self._results_key()
        with single_threaded():
            running, results = study_partial(feature, *self._setup.with_cut_off, target)
        probes.update({name: replace(probes[name], running=running) for name in live if not probes[name].attends})
        return {"selected": as_feature(*feature), "partial": results}

    def _save(self, study: StudyOutcome, probes: Mapping[str, Probe], analyses: Any) -> None:
        stores, differences = self._setup.stores, self._setup.differences
        for evaluation in (*study.results["evaluations"], *study.results["training_sets"]):
            names = [evaluation["name"]] if evaluation["name"] in differences else self._setup.train.stores
            evaluation["differences"] = [sentence for name in names for sentence in differences[name]]
        results: ProbeResults = {
            "probekit": VERSION,
            "inputs": self._inputs,
            "model": next(iter(stores.values())).recipe["model"],
            "options": self._settings,
            "stores": {name: store.describe() for name, store in stores.items()},
            "notes": self.notes,
            **study.results,
        }
        files = partial(write_probe_files, probes, study.predictions, study.arrays)
        self.save_with(files, results | analyses, set(PROBES) - probes.keys())
        remove_figures(self.out)
