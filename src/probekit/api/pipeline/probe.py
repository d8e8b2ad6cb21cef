"""`probe`: stores to results and a trained probe."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from probekit.api.pipeline.options import ProbeOptions
from probekit.api.pipeline.viewer import OpenWorkers, is_current, write_viewer
from probekit.core import VERSION
from probekit.core.cache import cache_key, code_digest
from probekit.core.errors import ProbekitError
from probekit.core.job import ResultsJob
from probekit.core.resources import ResourceEstimate
from probekit.core.results import PROBE, PROBE_OUTPUTS, STACKED_PROBE, VIEWER, require_free
from probekit.inference.monitoring.checks import require_same_model
from probekit.models.loaded import open_model
from probekit.models.options import ModelOptions
from probekit.models.runtime.workers import InProcess
from probekit.probes.analysis.confidence import Thresholds, analyse_confidence
from probekit.probes.analysis.geometry import analyse_geometry
from probekit.probes.analysis.results import ConfidenceResults, ProbeResults, StudySource, TargetResults
from probekit.probes.cross import cross_aucs
from probekit.probes.dataset import require_both_classes
from probekit.probes.estimate import estimate_study, sweep_threads
from probekit.probes.journal import FOLDER, SweepJournal
from probekit.probes.options import LOGISTIC
from probekit.probes.outputs import PROBES, is_whole, remove_figures, write_probe_files
from probekit.probes.parallel import Sweep, single_threaded
from probekit.probes.setup import StudySetup, choose_features
from probekit.probes.study import Study, run_study
from probekit.probes.targets.cross import cross_targets
from probekit.probes.targets.selection import require_trainable
from probekit.probes.targets.study import run_target_study
from probekit.store.layout import Feature

_CODE = ("probes", "core/stats", "data/overlap.py", "api/pipeline/probe.py")
_RECORDED = (
    *("seed", "confidence_window", "confidence_high", "confidence_low", "confidence_change"),
    *("select", "cut_off", "signals", "layers", "pool", "transfer"),
)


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
        require_free(options.out, [STACKED_PROBE, VIEWER])  # earlier results never claimed these names
        self._options, self._add_steps, self._open_workers, self._weight_bytes = options, add_steps, open_workers, 0
        self._setup = setup = self._open_stores()
        self._features = choose_features(setup.train.stores.values(), options.signals, options.layers, options.pool)
        self._require_trainable()
        if options.study.cross and len(setup.stores) < 2:
            raise ProbekitError("--cross trains on each store and tests on each, so it needs two or more. Add one.")
        self._threads = sweep_threads(setup.train, self._features, setup.learner) if setup.kind == "binary" else 1
        self._settings = self._recorded()
        self._inputs = self._results_key()
        if options.model is not None:
            self._open_model()

    def _require_trainable(self) -> None:
        (require_both_classes if self._setup.kind == "binary" else require_trainable)(self._setup.train)

    def _open_model(self) -> None:
        options, recipe = self._options, next(iter(self._setup.stores.values())).recipe
        if self._setup.kind != "binary" or options.study.classifier is not None:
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
        }
        return self._options.recorded(_RECORDED) | {name: value for name, value in further.items() if value}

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
        return replace(needs, weights=self._weight_bytes)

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
            self._require_trainable()
            for note in self._setup.notes():
                self.note(note)
            (self._run_binary if self._setup.kind == "binary" else self._run_target)()
        shutil.rmtree(self.out / FOLDER, ignore_errors=True)
        write_viewer(self.out, self.results, self._setup.stores, self._open_workers)

    def _run_binary(self) -> None:
        journal = None if self._setup.classifier_name else SweepJournal(self.out, self._sweep_key())
        with single_threaded():
            study, confidence = self._study(Sweep(self._features, self._threads, journal))
        swept, live = self._setup, study.live_probe
        if live and self._add_steps and self._add_steps(Feature(live.signal, live.layer, live.pool)):
            self._setup = self._open_stores()
            self._inputs = self._results_key()
        with single_threaded():
            self._save(study, confidence, swept)

    def _run_target(self) -> None:
        setup, sets = self._setup, [self._setup.train, *self._setup.tests]
        study = run_target_study(sets, self._features, setup.learner, setup.baselines())
        if self._options.study.cross:
            study.results["cross"] = cross_targets(setup.apart(), self._features, setup.learner)
        results: TargetResults = {**self._source(), **study.results}
        self._replace_results(partial(write_probe_files, {}, study.predictions, study.arrays), results, PROBES)

    def _replace_results(
        self, files: Callable[[Path], object], results: Mapping[str, Any], outdated: Iterable[str]
    ) -> None:
        differences = self._setup.differences
        for evaluation in (*results["evaluations"], *results.get("training_sets", ())):
            stores = [evaluation["name"]] if evaluation["name"] in differences else self._setup.train.stores
            evaluation["differences"] = [sentence for name in stores for sentence in differences[name]]
        self.save_with(files, results, outdated)
        remove_figures(self.out)

    def _source(self) -> StudySource:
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
            **self._source(),
            **study.results,
            "live": live,
            "confidence": confidence,
            "geometry": geometry,
        }
        files = partial(write_probe_files, probes, study.predictions, {"margins": study.margins} | points)
        self._replace_results(files, results, set(PROBES) - probes.keys())
