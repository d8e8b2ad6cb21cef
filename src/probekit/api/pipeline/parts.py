"""`probe` and `run` with `--unit step` or `token`: labelled responses to a probe that says where one went wrong."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from probekit.api.pipeline.options import ProbeOptions
from probekit.core import VERSION
from probekit.core.cache import cache_key, code_digest
from probekit.core.errors import ProbekitError
from probekit.core.files import write_json
from probekit.core.resources import ResourceEstimate
from probekit.core.vocabulary import UNIT_POOLS
from probekit.probes.analysis.results import Viewer
from probekit.probes.doubts import doubts
from probekit.probes.estimate import estimate_study, sweep_threads
from probekit.probes.heads.linear import LinearHead
from probekit.probes.heads.parts import PART_HEADS, TOKEN, WHOLE_STEP
from probekit.probes.journal import FOLDER, SweepJournal
from probekit.probes.learners import Learner
from probekit.probes.outputs import PROBES, remove_figures, write_predictions
from probekit.probes.parallel import Sweep, single_threaded
from probekit.probes.parts.baselines import part_baselines
from probekit.probes.parts.examples import part_examples
from probekit.probes.parts.labels import LABELS, StepLabels, cells_of
from probekit.probes.parts.results import PartResults
from probekit.probes.parts.sets import LabelledSteps, LabelledTokens, PartSet
from probekit.probes.results import FOLDS
from probekit.probes.saved import save_probe
from probekit.probes.setup import StudySetup
from probekit.probes.steps import sequence_features
from probekit.probes.study import Study
from probekit.probes.targets.binary import Binary
from probekit.probes.targets.parts import FLAGGING
from probekit.store.layout import OFFSETS
from probekit.store.reader import Store
from probekit.store.results import FORMAT_VERSION, PREDICTIONS, PROBE, VIEWER, ResultsJob, require_free

_CODE = ("probes", "core/stats", "data/overlap.py", "data/quotes.py", "api/pipeline/parts.py")
_RECORDED = ("unit", "seed", "method", "signals", "layers", "transfer")
_POOLS = {"step": ("step_mean", *WHOLE_STEP), "token": (TOKEN,)}  # that compete
UNREAD = ("attention", "ig", "topk")  # the first two have no row for each token, and the last is the baselines'
_LEFT_OUT = {
    "unlabelled": "have no label",
    "mismatched": "have labels that do not fit their response",
    "unquoted": "quote a span that is not in their response",
    "empty": "are empty",
    "in_test_set": "are of a problem that a test set has too",
    "repeated": "are repeated",
}


class PartsJob(ResultsJob):
    name, kind, reported = "probe", PROBE, False
    outputs = (PREDICTIONS, PROBE, VIEWER)

    def __init__(self, options: ProbeOptions) -> None:
        super().__init__(options.out)
        require_free(options.out, [PROBE, VIEWER])
        self._options, unit = options, options.study.unit
        self._setup = setup = StudySetup(options.study, options.stores, options.test, options.transfer, labelled=False)
        pool, stores = UNIT_POOLS[unit], setup.stores
        found = sequence_features(list(setup.train.stores.values()), pool, options.signals, options.layers, UNREAD)
        remedy = f"Run `probekit extract` on each set alike, with --pool {pool} and --signals such as residual."
        if not found:
            raise ProbekitError(f"The training stores share no {pool} of activations. {remedy}")
        if reason := next(filter(None, (traces.why_missing(each) for traces in setup.tests for each in found)), None):
            raise ProbekitError(f"{reason}. {remedy}")
        if unit == "token" and not all(_has_offsets(store) for store in stores.values()):
            raise ProbekitError(
                f"An earlier version stored these tokens without their text. {remedy} Give a new --out."
            )
        self._features = [each._replace(pool=own) for each in found for own in _POOLS[unit]]
        cells = {
            (name, trace): cells_of(store.columns.get(trace, {}), store.part_facts.get(trace))
            for name, store in stores.items()
            for trace in store.traces["id"]
        }
        self._labels = labels = LABELS[unit](options.study, cells)
        self._sets: Sequence[PartSet] = [
            LabelledSteps.labelled(each, labels)
            if isinstance(labels, StepLabels)
            else LabelledTokens.labelled(each, labels, options.study.seed)
            for each in setup.sets
        ]
        _require_both_kinds(self._sets[0].sample)
        self._threads = sweep_threads(self._sets[0], self._features, setup.learner)
        held = [(name, store.digest(found), store.part_facts, store.describe()) for name, store in stores.items()]
        self._inputs = cache_key(
            code=[VERSION, code_digest(*_CODE)],
            settings=options.recorded(_RECORDED),
            labels=[labels.label, list(labels.cells.items())],
            held=held,
            training=len(options.stores),
        )

    def estimate(self) -> ResourceEstimate:
        train, *tests = self._sets
        return estimate_study(train, tests, self._features, self._setup.learner.device, self._threads)

    def finished(self) -> str | None:
        files = (PREDICTIONS, VIEWER, f"{PROBE}/probe.json", f"{PROBE}/probe.safetensors")
        is_current = self.results and self.results["inputs"] == self._inputs
        return "these results" if is_current and all((self.out / name).is_file() for name in files) else None

    def run(self) -> None:
        setup, sets, unit = self._setup, self._sets, self._options.study.unit
        for note in self._notes():
            self.note(note)
        target = FLAGGING[unit](sets[0], setup.learner)
        logistic = FLAGGING[unit](sets[0], Learner(setup.learner.device, seed=setup.learner.seed))
        sweep = Sweep(self._features, self._threads, SweepJournal(self.out, self._inputs))
        with single_threaded():
            study = Study(sets, target).run(sweep, part_baselines(sets, logistic))
        linear = study.heads[PROBE]
        assert isinstance(linear, LinearHead)
        head = PART_HEADS[unit](linear, threshold=target.final_threshold(study.fit))
        probe = setup.probes({PROBE: head}, target)[PROBE]
        probe = replace(probe, target=Binary, recipe=probe.recipe | {"label": self._labels.label})
        results: PartResults = {
            "probekit": VERSION,
            "inputs": self._inputs,
            "model": probe.recipe["model"],
            "options": self._options.recorded(_RECORDED),
            "stores": {name: store.describe() for name, store in setup.stores.items()},
            "notes": self.notes,
            "unit": unit,
            "threshold": head.threshold,
            **study.results,
        }
        examples = part_examples(sets, study.predictions)
        viewer = Viewer(format_version=FORMAT_VERSION, inputs=self._inputs, examples=examples, explanation=None)

        def write(folder: Path) -> None:
            save_probe(probe, folder / PROBE)
            write_predictions(study.predictions, folder)
            write_json(folder / VIEWER, viewer, indent=None)

        self.save_with(write, results, set(PROBES) - {PROBE} if self.results else ())
        remove_figures(self.out)
        shutil.rmtree(self.out / FOLDER, ignore_errors=True)

    def _notes(self) -> Iterator[str]:
        yield from (sentence for sentences in self._setup.differences.values() for sentence in sentences)
        yield from (doubt for name, store in self._setup.stores.items() for doubt in doubts(name, store, ()))
        yield from self._labels.notes()
        for parts in self._sets:
            causes = [f"{count} {_LEFT_OUT[cause]}" for cause, count in parts.exclusions.items() if count]
            if causes:
                total = len(parts.traces) + len(parts.excluded)
                yield f"{parts.name}: of {total} traces, these are left out: {'; '.join(causes)}."
        every, some = len(self._sets[0]), len(self._sets[0].sample)
        if some < every:
            yield f"To bound memory, the models train on a random {some:,} of {every:,} tokens. All are measured."


def _has_offsets(store: Store) -> bool:
    with suppress(ProbekitError):
        return bool(next(store.sequences(OFFSETS, ordered=False)))
    return False


def _require_both_kinds(train: PartSet) -> None:
    labels = train.table.groupby("trace")["label"].transform("any") if train.unit == "step" else train.table["label"]
    with_one, without = (len(set(train.problems[labels == kind])) for kind in (True, False))
    if min(with_one, without) < FOLDS:
        kinds = (
            ("a wrong step", "a trace with none (-1 or null)") if train.unit == "step" else ("a span", "other tokens")
        )
        raise ProbekitError(
            f"Cannot train a probe of {train.unit}s: {with_one} problem(s) have {kinds[0]} and {without} have "
            f"{kinds[1]}, where each needs {FOLDS}. Label more traces, or check --label-column."
        )
