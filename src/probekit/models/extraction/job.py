"""`extract`: check every trace, work out what the store lacks, and add it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import numpy as np

from probekit.core.console import progress, say, warn
from probekit.core.job import Job
from probekit.core.resources import ResourceEstimate
from probekit.core.vocabulary import ATTENTION_STRIDE, PLAIN_TEXT, TOP_K
from probekit.data import steps
from probekit.data.paths import files_of
from probekit.data.sets import set_names
from probekit.data.shards import Shard
from probekit.data.trace_files import read_traces
from probekit.data.traces import Trace
from probekit.models.extraction.backlog import ReplayPass, find_damage, passes_for
from probekit.models.extraction.batching import BatchItem, batches, gather
from probekit.models.extraction.capture import Capture
from probekit.models.extraction.checks import ENOUGH_TOKENS, SanityChecks
from probekit.models.extraction.encoding import Encoder
from probekit.models.extraction.estimate import Workload, estimate_extraction
from probekit.models.extraction.features import check_gaps, check_thinking, wanted_features
from probekit.models.extraction.options import ExtractOptions
from probekit.models.extraction.replay import replay_batches
from probekit.models.extraction.scan import TraceScan
from probekit.models.model import Model
from probekit.models.runtime.workers import Workers, open_workers
from probekit.models.signals.registry import signal_named
from probekit.models.signals.spans import Spans
from probekit.models.text import decode
from probekit.store.groups import is_unused, start_store
from probekit.store.health import clear_damage
from probekit.store.index import Index
from probekit.store.labels import LabelTable, Role
from probekit.store.layout import ANSWER_RULE, ANSWER_SPAN, FORCED, STEP_RULE, Grid, refuse_differences, span_rule
from probekit.store.listing import Listing, source_of
from probekit.store.location import Location, locate
from probekit.store.reader import Store
from probekit.store.settings import changed_settings
from probekit.store.writer import Writer


class ExtractionJob(Job[Any]):
    """It takes no lock: any number of jobs may add to one store."""

    name = "extract"

    def __init__(
        self,
        options: ExtractOptions,
        workers: Workers,
        root: Location,
        role: Role = "source",
        read: Callable[[], Iterator[Trace]] | None = None,
    ) -> None:
        """`read` gives the traces, in place of the options' source."""
        capture, model = options.capture, workers.model
        wanted = wanted_features(model, capture)
        self.out, self._workers, self._role = root, workers, role
        self._as_given = read or partial(read_traces, options.source, unanswered=options.unanswered)
        self._encoder_for = partial(Encoder, first_tokens=capture.first_tokens, prompting=options.prompting)
        self._encoder = self._encoder_for(model)
        self._batch_tokens = options.replay.batch_tokens or workers.ask(attrgetter("batch_tokens"))
        self._index = index = None if is_unused(root) else Index(root)
        self._stored = index.settings if index else {}
        self._standard = index.standard if index else set()
        wanted |= self._standard  # new traces get all that the others have

        self._recipe: dict[str, Any] = {
            **model.checkpoint.config_settings,
            "tokenizer": model.tokenizer_fingerprint,
            "dtype": model.dtype_name,
            "first_tokens": capture.first_tokens,
            "top_k": TOP_K,
            "attention_stride": ATTENTION_STRIDE,
        }
        # A signal that only the store asks for keeps the options that it was begun with.
        self._signal_options = self._stored | {k: v for k, v in capture.settings.items() if k in capture.signals}
        names = sorted({feature.signal for feature in wanted})
        for name in names:
            signal_named(name).check(model)
        self._signal_settings = self._settings_of(names)
        refuse_differences(root, self._stored, self._recipe | self._signal_settings)
        needed = {span_rule(feature, self._signal_settings) for feature in wanted}
        self._span_rules: dict[str, Any] = {STEP_RULE: steps.RULE} if STEP_RULE in needed else {}
        if ANSWER_SPAN in needed:
            self._span_rules[ANSWER_SPAN] = ANSWER_RULE

        forces = FORCED in wanted or FORCED.signal in self._stored
        skip_long = options.replay.skip_long
        self._scan = scan = TraceScan(self._encoder, self._as_given(), skip_long, STEP_RULE in needed, forces)
        scan.require_traces()
        check_thinking(capture, scan.thinking, len(scan.items))
        check_gaps(model, capture, [item.tokens for item in scan.items])
        given = [each for each in options.source.traces if isinstance(each, Path)]
        self._source = source_of((path for each in given for path in (each, *files_of(each))), root)
        problems = Shard.parse(options.array.shard).share(label.problem_id for label in scan.labels.values())
        items = [item for item in scan.items if scan.labels[item.entry.id].problem_id in problems]

        self._damaged = set[str]()
        if index:
            for part in index.parts:
                part.keep_spans_of(self._stored | self._span_rules)
            self._damaged = find_damage(index, {item.entry.id: item.entry.digest for item in items}, wanted)
            self._role = "repair" if role == "source" and (self._damaged or index.damage) else role
            index.labels.revised(Listing(scan.labels, source=self._source), self._role)  # it refuses what is ambiguous
        # Batches are cut from all the traces, stored or not, so that a resumed job forms the same ones.
        all_batches = list(batches(items, self._batch_tokens, model.may_pack))
        self._passes = passes_for(all_batches, wanted, index, self._damaged)

    @classmethod
    @contextmanager
    def open(cls, options: ExtractOptions) -> Iterator[Self]:
        # A missing or unreadable file shows before the model is looked up.
        next(read_traces(options.source, announce=True, unanswered=options.unanswered))
        root = locate(options.out or Path("activations", f"{set_names(options.source.traces)[0]}.zarr"))
        with open_workers(options.loading, options.ray, options.capture.backend) as workers:
            yield cls(options, workers, root)

    def estimate(self) -> ResourceEstimate:
        workloads = [Workload.of(each.grids, self._signal_options, each.items) for each in self._passes]
        return estimate_extraction(self._workers, workloads, self._batch_tokens)

    def prepare(self) -> None:
        """Labels are brought up to date even if no trace is left to replay."""
        model, scan = self._workers.model, self._scan
        if self._outdated and self._passes:
            say(f"{self._outdated} rest on an earlier version's choice of tokens, so they are computed again.")
        if self._first_traces:
            show_first_trace(self._encoder(self._first_traces[0]).spans)
        self._recipe |= self._workers.ask(attrgetter("weight_settings"))
        refuse_differences(self.out, self._stored, self._recipe)
        described = {"model": model.name, "revision": model.revision, "layers": model.layers} | self._recipe
        lost_root = bool(self._index and not self._index.recipe)
        refuse_differences(self.out, start_store(self.out, described, lost_root), self._recipe)
        settings = self._signal_settings | self._span_rules
        table = LabelTable(self.out)
        table.update(scan.labels, scan.sampling, settings, self._standard, self._source, self._role, scan.too_long)

    def finished(self) -> str | None:
        return None if self._passes else "these traces"

    def run(self) -> None:
        sampled = not any(PLAIN_TEXT in each for each in self._scan.sampling)
        checks = SanityChecks(self._workers.model.name, sampled)
        if sampled and not any("topk" in each.grids for each in self._passes):
            checks.add_tokens(self._workers.ask(partial(_first_topk, self._encoder_for, self._first_traces)))
        with progress("extract", sum(1 for each in self._passes for _ in each.items), "trace") as bar:
            for replay in self._passes:
                self._run_pass(replay, checks, bar.update)
        checks.finish()

    def finish(self) -> Any:
        if self._damaged:
            clear_damage(self.out, self._damaged)
        store = Store(self.out)
        listed = store.answers.keys()
        gone = self._index.digests.keys() - listed if self._index else set()
        if gone:
            say(f"{len(gone)} trace(s) that the source no longer has, such as {min(gone)}, are left out of {self.out}.")
        if others := listed - self._scan.labels.keys():
            say(f"{self.out} also has {len(others)} trace(s) from other sources.")
            if self._outdated:
                warn(
                    f"their {self._outdated} rest on an earlier version's choice of tokens, and are now left out. "
                    "Run `probekit extract` on each of those sources to compute them again."
                )
        return store

    def _run_pass(self, replay: ReplayPass, checks: SanityChecks, advance: Callable[[int], object]) -> None:
        task = partial(replay_batches, self._encoder_for, replay.grids, self._signal_options)
        settings = self._recipe | self._settings_of(sorted(replay.grids)) | self._span_rules
        written = set[str]()  # the first id of each batch
        with Writer(self.out, replay.grids, settings, len(self._scan.items)) as writer:
            for records in self._workers.map(task, gather(replay.batches, self._read())):
                if records[0].entry.id in written:  # its worker died just after it had answered
                    continue
                written.add(records[0].entry.id)
                writer.add(records)
                checks.add(replay.grids, records)
                advance(len(records))

    def _settings_of(self, signals: Iterable[str]) -> dict[str, Any]:
        found = (signal_named(name, self._signal_options).settings() for name in signals)
        return {name: value for settings in found for name, value in settings.items()}

    def _read(self) -> Iterator[Trace]:
        return map(self._scan.as_replayed, self._as_given())

    @cached_property
    def _outdated(self) -> str | None:
        """In words, the stored features whose tokens another rule chose."""
        changed = changed_settings(self._stored, self._span_rules, self._span_rules)
        outdated = [each for each in self._standard if span_rule(each, self._signal_settings) in changed]
        return f"{min(map(str, outdated))} and its like" if outdated else None

    @cached_property
    def _first_traces(self) -> list[Trace]:
        """The first few traces that are to be replayed."""
        missing = {item.entry.id for each in self._passes for item in each.items}
        chosen: list[BatchItem] = []
        tokens = 0
        for item in self._scan.items:
            if item.entry.id in missing and tokens < ENOUGH_TOKENS and len(chosen) < 32:
                chosen.append(item)
                tokens += item.entry.response_tokens
        return [trace for batch in gather([chosen], self._read()) for trace, _ in batch]


def _first_topk(encoder_for: Callable[[Model], Encoder], traces: list[Trace], model: Model) -> np.ndarray:
    spans = [each.spans for each in map(encoder_for(model), traces)]
    spans = [each.opening(ENOUGH_TOKENS) for each in spans]
    found = []
    for indices in model.runner.passes(list(map(len, spans))):
        capture = Capture(model, {"topk": Grid(("tokens",), (None,))}, [spans[i] for i in indices])
        found += [values["topk"]["tokens"][0] for values in capture.launch().collect()]
    return np.concatenate(found)


def show_first_trace(spans: Spans) -> None:
    texts = (decode(spans.tokenizer, ids.tolist()) for ids in (spans.prompt, spans.response))
    prompt, response = (text if len(text) < 700 else f"{text[:400]} [...] {text[-250:]}" for text in texts)
    say(f"The first trace, as the model reads it:\n{'-' * 40}\n{prompt}{response}\n{'-' * 40}")
