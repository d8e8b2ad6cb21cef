"""`probe`: stores to results and a trained probe."""

import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from probekit.analysis.confidence import Thresholds, analyse_confidence
from probekit.analysis.geometry import analyse_geometry
from probekit.analysis.results import ConfidenceResults, ProbeResults, StudySource, TargetResults
from probekit.core import VERSION
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.job import ResultsJob
from probekit.core.resources import ResourceEstimate
from probekit.core.results import PROBE, STACKED_PROBE, TARGET, VIEWER, require_free
from probekit.models.loaded import open_model
from probekit.models.options import ModelOptions
from probekit.monitoring.checks import require_same_model
from probekit.pipeline.options import ProbeOptions
from probekit.pipeline.viewer import OpenWorkers, is_current, write_viewer
from probekit.probing.cross import cross_aucs
from probekit.probing.dataset import require_both_classes
from probekit.probing.estimate import estimate_study, sweep_threads
from probekit.probing.journal import SweepJournal
from probekit.probing.options import LOGISTIC
from probekit.probing.outputs import PROBES, is_whole, write_probe_files
from probekit.probing.parallel import Sweep, single_threaded
from probekit.probing.setup import StudySetup, choose_features
from probekit.probing.study import Study, run_study
from probekit.probing.targets.cross import cross_targets
from probekit.probing.targets.selection import require_trainable
from probekit.probing.targets.study import run_target_study
from probekit.runtime.workers import InProcess
from probekit.store.layout import Feature

_RECORDED = (  # their order is part of the digest of the inputs
    *("seed", "confidence_window", "confidence_high", "confidence_low", "confidence_change"),
    *("select", "cut_off", "signals", "layers", "pool", "transfer"),
)


class ProbeJob(ResultsJob):
    name, kind, reported = "probe", PROBE, False

    def __init__(
        self,
        options: ProbeOptions,
        add_steps: Callable[[Feature], bool] | None = None,
        open_workers: OpenWorkers | None = None,
    ) -> None:
        """`add_steps` may store more for the feature that will run live, and says whether it did."""
        super().__init__(options.out)
        require_free(options.out, [STACKED_PROBE, VIEWER])  # earlier results never claimed these names
        self._options, self._add_steps, self._open_workers, self._weight_bytes = options, add_steps, open_workers, 0
        self._open_stores()
        setup = self._setup
        self._features = choose_features(setup.train.stores.values(), options.signals, options.layers, options.pool)
        (require_both_classes if setup.kind == "binary" else require_trainable)(setup.train)
        if options.study.cross and len(setup.stores) < 2:
            raise ProbekitError("--cross trains on each store and tests on each, so it needs two or more. Add one.")
        self._threads = sweep_threads(setup.train, self._features, setup.learner) if setup.kind == "binary" else 1
        if options.model is not None:
            self._open_model()

    def _open_model(self) -> None:
        options, recipe = self._options, next(iter(self._setup.stores.values())).recipe
        if self._setup.kind != "binary" or options.study.classifier is not None:
            raise ProbekitError("--model explains our own probe of two classes, and no other. Leave it out here.")
        revision = recipe["revision"] if options.model == recipe["model"] else None
        given = {"model": options.model, "tokenizer": options.tokenizer, "device": options.study.device}
        model = open_model(ModelOptions.of(given | {"revision": revision}))
        require_same_model(recipe, model)
        self._open_workers, self._weight_bytes = lambda: nullcontext(InProcess(model)), model.weight_bytes

    def _open_stores(self) -> None:
        options = self._options
        self._setup = setup = StudySetup(options.study, options.stores, options.test, options.transfer)
        self._settings = options.recorded(_RECORDED) | ({"labels": digest(setup.labels)} if setup.labels else {})
        self._settings |= {"classifier": setup.classifier_name} if setup.classifier_name else {}
        self._settings |= {"scores": digest(setup.scores)} if setup.scores else {}
        self._settings |= {} if options.study.method == LOGISTIC else {"method": options.study.method}
        self._settings |= {"cross": True} if options.study.cross else {}
        contents = [(name, store.traces.to_json(), store.describe()) for name, store in setup.stores.items()]
        answers = [store.answers for store in setup.stores.values() if any(store.answers.values())]
        self._inputs = digest(VERSION, len(options.stores), json.dumps([self._settings, contents]), *answers)

    @property
    def _sweep_inputs(self) -> str:
        """Unlike the results' inputs, these stay the same when step ends are added to a store."""
        stores = [
            (name, store.traces.to_json(), store.settings, [each in store.stored for each in self._features])
            for name, store in self._setup.stores.items()
        ]
        return digest(VERSION, len(self._options.stores), json.dumps([self._settings, stores]))

    def estimate(self) -> ResourceEstimate:
        setup = self._setup
        needs = estimate_study(setup.train, setup.tests, self._features, setup.learner.device, self._threads)
        return replace(needs, weights=self._weight_bytes)

    def _has_study(self) -> bool:
        results = self.results
        current = results and results["inputs"] == self._inputs and ("stack" in results or TARGET in results)
        return bool(current) and is_whole(self.out, results)

    def finished(self) -> str | None:
        done = self._has_study() and is_current(self.out, self.results, bool(self._open_workers))
        return "these results" if done else None

    def run(self) -> None:
        if not self._has_study():
            for note in self._setup.notes():
                self.note(note)
            (self._run_binary if self._setup.kind == "binary" else self._run_target)()
        write_viewer(self.out, self.results, self._setup.stores, self._open_workers)

    def _run_binary(self) -> None:
        journal = SweepJournal(self.out, self._sweep_inputs)
        with single_threaded():
            study, confidence = self._study(Sweep(self._features, self._threads, journal))
        swept, live = self._setup, study.live_probe
        if live and self._add_steps and self._add_steps(Feature(live.signal, live.layer, live.pool)):
            self._open_stores()
        with single_threaded():
            self._save(study, confidence, swept)
        journal.discard()

    def _run_target(self) -> None:
        setup, sets = self._setup, [self._setup.train, *self._setup.tests]
        study = run_target_study(sets, self._features, setup.learner, setup.baselines())
        if self._options.study.cross:
            study.results["cross"] = cross_targets(setup.apart(), self._features, setup.learner)
        results: TargetResults = {**self._source(setup), **study.results}
        self.save_with(partial(write_probe_files, {}, study.predictions, study.arrays), results, PROBES)

    def _source(self, swept: StudySetup) -> StudySource:
        for note in swept.later_notes():
            self.note(note)
        stores = self._setup.stores
        return {
            "probekit": VERSION,
            "inputs": self._inputs,
            "model": next(iter(stores.values())).recipe["model"],
            "options": self._settings,
            "stores": {name: store.describe() for name, store in stores.items()},
            "notes": self.notes,
        }

    def _study(self, sweep: Sweep) -> tuple[Study, ConfidenceResults]:
        setup, patterns, seed = self._setup, self._options.patterns, self._options.study.seed
        sets = [setup.train, *setup.tests]
        confidence: ConfidenceResults = {"reason": "its patterns are judged against correctness", "sets": []}
        if not setup.labels:
            thresholds = Thresholds(*patterns.thresholds)
            confidence = analyse_confidence(sets, patterns.confidence_window, thresholds, seed)
        study = run_study(sets, sweep, self._options.study.select, setup.learner, setup.baselines())
        if self._options.study.cross:
            study.results["cross"] = cross_aucs(setup.apart(), sweep, self._options.study.select, setup.learner)
        return study, confidence

    def _save(self, study: Study, confidence: ConfidenceResults, swept: StudySetup) -> None:
        setup, selected = self._setup, Feature(**study.results["selected"])
        probes, live = setup.probes(study)
        geometry, points = analyse_geometry(swept.train, self._features, selected, self._options.study.seed)
        results: ProbeResults = {
            **self._source(swept),
            **study.results,
            "live": live,
            "confidence": confidence,
            "geometry": geometry,
        }
        files = partial(write_probe_files, probes, study.predictions, {"margins": study.margins} | points)
        self.save_with(files, results, set(PROBES) - probes.keys())
