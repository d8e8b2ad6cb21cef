"""`probe`: stores to results and a trained probe."""

import json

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
from probekit.probing.estimate import estimate_study
from probekit.probing.outputs import is_whole, write_probe_files
from probekit.probing.setup import StudySetup, choose_features
from probekit.probing.study import run_study
from probekit.store.layout import Feature

_RECORDED = (  # their order is part of the digest of the inputs
    *("seed", "confidence_window", "confidence_high", "confidence_low", "confidence_change"),
    *("select", "cut_off", "signals", "layers", "pool", "transfer"),
)


class ProbeJob(ResultsJob):
    name, kind, reported = "probe", PROBE, False

    def __init__(self, options: ProbeOptions) -> None:
        super().__init__(options.out)
        require_free(options.out, [STACKED_PROBE])  # results from before it never claimed that name
        self._options = options
        self._setup = setup = StudySetup(options.study, options.stores, options.test, options.transfer)
        self._features = choose_features(setup.train.stores.values(), options.signals, options.layers, options.pool)
        require_both_classes(setup.train)
        self._settings = options.recorded(_RECORDED) | ({"labels": digest(setup.labels)} if setup.labels else {})
        self._settings |= {"classifier": setup.classifier_name} if setup.classifier_name else {}
        self._settings |= {"scores": digest(setup.scores)} if setup.scores else {}
        contents = [(name, store.traces.to_json(), store.describe()) for name, store in setup.stores.items()]
        answers = [store.answers for store in setup.stores.values() if any(store.answers.values())]
        self._inputs = digest(VERSION, len(options.stores), json.dumps([self._settings, contents]), *answers)

    def estimate(self) -> ResourceEstimate:
        return estimate_study(self._setup.train, self._setup.tests, self._features, self._setup.learner.device)

    def finished(self) -> str | None:
        current = self.results and self.results["inputs"] == self._inputs and "stack" in self.results
        return "these results" if current and is_whole(self.out, self.results) else None

    def run(self) -> None:
        setup, patterns, seed = self._setup, self._options.patterns, self._options.study.seed
        sets = [setup.train, *setup.tests]
        for note in setup.notes():
            self.note(note)
        confidence: ConfidenceResults = {"reason": "its patterns are judged against correctness", "sets": []}
        if not setup.labels:
            thresholds = Thresholds(*patterns.thresholds)
            confidence = analyse_confidence(sets, patterns.confidence_window, thresholds, seed)
        study = run_study(sets, self._features, self._options.study.select, setup.learner, setup.baselines())
        probes, live = setup.probes(study)
        geometry, points = analyse_geometry(setup.train, self._features, Feature(**study.results["selected"]), seed)
        for note in setup.later_notes():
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
        write_probe_files(self.out, probes, study.predictions, {"margins": study.margins} | points)
        self.save(results)
