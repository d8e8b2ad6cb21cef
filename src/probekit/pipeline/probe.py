"""`probe`: stores to results and a trained probe."""

import json
from collections.abc import Callable
from functools import partial

from probekit.analysis.confidence import Thresholds, analyse_confidence
from probekit.analysis.geometry import analyse_geometry
from probekit.analysis.results import ConfidenceResults, ProbeResults
from probekit.core import VERSION
from probekit.core.digests import digest
from probekit.core.job import ResultsJob
from probekit.core.resources import ResourceEstimate
from probekit.core.results import PROBE, STACKED_PROBE, require_free
from probekit.pipeline.options import ProbeOptions
from probekit.probing.dataset import require_both_classes
from probekit.probing.estimate import estimate_study, sweep_threads
from probekit.probing.journal import SweepJournal
from probekit.probing.outputs import PROBES, is_whole, write_probe_files
from probekit.probing.parallel import Sweep, single_threaded
from probekit.probing.setup import StudySetup, choose_features
from probekit.probing.study import Study, run_study
from probekit.store.layout import Feature

_RECORDED = (  # their order is part of the digest of the inputs
    *("seed", "confidence_window", "confidence_high", "confidence_low", "confidence_change"),
    *("select", "cut_off", "signals", "layers", "pool", "transfer"),
)


class ProbeJob(ResultsJob):
    name, kind, reported = "probe", PROBE, False

    def __init__(self, options: ProbeOptions, add_steps: Callable[[Feature], bool] | None = None) -> None:
        """`add_steps` may store more for the feature that will run live, and says whether it did."""
        super().__init__(options.out)
        require_free(options.out, [STACKED_PROBE])  # results from before it never claimed that name
        self._options, self._add_steps = options, add_steps
        self._open_stores()
        setup = self._setup
        self._features = choose_features(setup.train.stores.values(), options.signals, options.layers, options.pool)
        require_both_classes(setup.train)
        self._threads = sweep_threads(setup.train, self._features, setup.learner)

    def _open_stores(self) -> None:
        options = self._options
        self._setup = setup = StudySetup(options.study, options.stores, options.test, options.transfer)
        self._settings = options.recorded(_RECORDED) | ({"labels": digest(setup.labels)} if setup.labels else {})
        self._settings |= {"classifier": setup.classifier_name} if setup.classifier_name else {}
        self._settings |= {"scores": digest(setup.scores)} if setup.scores else {}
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
        return estimate_study(setup.train, setup.tests, self._features, setup.learner.device, self._threads)

    def finished(self) -> str | None:
        current = self.results and self.results["inputs"] == self._inputs and "stack" in self.results
        return "these results" if current and is_whole(self.out, self.results) else None

    def run(self) -> None:
        journal = SweepJournal(self.out, self._sweep_inputs)
        with single_threaded():
            study, confidence = self._study(Sweep(self._features, self._threads, journal))
        swept, live = self._setup, study.live_probe
        if live and self._add_steps and self._add_steps(Feature(live.signal, live.layer, live.pool)):
            self._open_stores()
        with single_threaded():
            self._save(study, confidence, swept)
        journal.discard()

    def _study(self, sweep: Sweep) -> tuple[Study, ConfidenceResults]:
        setup, patterns, seed = self._setup, self._options.patterns, self._options.study.seed
        sets = [setup.train, *setup.tests]
        for note in setup.notes():
            self.note(note)
        confidence: ConfidenceResults = {"reason": "its patterns are judged against correctness", "sets": []}
        if not setup.labels:
            thresholds = Thresholds(*patterns.thresholds)
            confidence = analyse_confidence(sets, patterns.confidence_window, thresholds, seed)
        return run_study(sets, sweep, self._options.study.select, setup.learner, setup.baselines()), confidence

    def _save(self, study: Study, confidence: ConfidenceResults, swept: StudySetup) -> None:
        setup, selected = self._setup, Feature(**study.results["selected"])
        probes, live = setup.probes(study)
        geometry, points = analyse_geometry(swept.train, self._features, selected, self._options.study.seed)
        for note in swept.later_notes():
            self.note(note)
        results: ProbeResults = {
            "probekit": VERSION,
            "inputs": self._inputs,
            "model": next(iter(setup.stores.values())).recipe["model"],
            "options": self._settings,
            "stores": {name: store.describe() for name, store in setup.stores.items()},
            "notes": self.notes,
            **study.results,
            "live": live,
            "confidence": confidence,
            "geometry": geometry,
        }
        files = partial(write_probe_files, probes, study.predictions, {"margins": study.margins} | points)
        self.save_with(files, results, set(PROBES) - probes.keys())
