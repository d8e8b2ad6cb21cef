"""`extract`: check every trace, work out what the store lacks, and add it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache, cached_property, partial
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import numpy as np

from probekit.core.cache import code_digest
from probekit.core.console import progress, say
from probekit.core.errors import ProbekitError
from probekit.core.job import Job
from probekit.core.resources import ResourceEstimate
from probekit.core.vocabulary import ATTENTION_STRIDE, PLAIN_TEXT, TOP_K
from probekit.data.paths import files_of
from probekit.data.sets import set_names
from probekit.data.shards import Shard
from probekit.data.trace_files import read_traces
from probekit.data.traces import Trace
from probekit.models.extensions import definitions
from probekit.models.extraction.batching import BatchItem, batches, gather
from probekit.models.extraction.capture import Capture
from probekit.models.extraction.checks import ENOUGH_TOKENS, SanityChecks
from probekit.models.extraction.encoding import Encoder
from probekit.models.extraction.estimate import Workload, estimate_extraction
from probekit.models.extraction.features import check_gaps, wanted_features
from probekit.models.extraction.options import ExtractOptions
from probekit.models.extraction.replay import IgSettings, replay_batches
from probekit.models.extraction.scan import TraceScan
from probekit.models.model import Model
from probekit.models.runtime.workers import Workers, open_workers
from probekit.models.signals.spans import Spans
from probekit.models.text import decode
from probekit.store.groups import is_unused, start_store
from probekit.store.health import clear_damage, damaged_parts
from probekit.store.index import Index, holdings_by_id
from probekit.store.labels import LabelTable, Role
from probekit.store.layout import ANSWER_SPAN, Feature, Grid, plans_for, reads_answer, refuse_differences
from probekit.store.listing import Listing, source_of
from probekit.store.location import Location, locate
from probekit.store.reader import Store
from probekit.store.writer import Writer

_QUICK_TO_READ = 10**10  # bytes; a job that has stored more, and has work left, checks only the sizes of its files


class ExtractionJob(Job[Any]):
    """It takes no lock: any number of jobs may add to one store."""

    name = "extract"

    def __init__(
        self,
        options: ExtractOptions,
        workers: Workers,
        root: Location,
        read: Callable[[], Iterator[Trace]] | None = None,
        role: Role = "source",
    ) -> None:
        """`read` gives the traces, in place of the options' source."""
        capture, wanted = options.capture, wanted_features(workers.model, options.capture)
        self._as_given = read or partial(read_traces, options.source, unanswered=options.unanswered)
        self.out, self._workers, self._role = root, workers, role
        self._ig = IgSettings(capture.ig_target, capture.ig_steps)
        self._encoder_for = partial(Encoder, first_tokens=capture.first_tokens, prompting=options.prompting)
        self._encoder = self._encoder_for(workers.model)
        self._batch_tokens = options.replay.batch_tokens or workers.ask(attrgetter("batch_tokens"))
        self._index = index = None if is_unused(root) else Index(root)
        self._stored = stored = index.settings if index else {}
        self._standard = index.standard if index else set()
        if "ig" in stored and "ig" not in capture.signals:
            self._ig = IgSettings(**stored["ig"])
        refuse_differences(root, stored, self._settings() | {"ig": asdict(self._ig)})
        wanted |= self._standard  # new traces get all that the others have
        signals = {feature.signal for feature in wanted}
        self._ig_settings = {"ig": asdict(self._ig)} if "ig" in signals or "ig" in stored else {}
        self._definitions = definitions(signals)
        refuse_differences(root, stored, self._definitions)
        if self._definitions and workers.model.backend_name != "hooks":
            raise ProbekitError("Your own signals are read by torch's hooks. Leave --backend out.")
        count_steps = any(feature.pool == "steps" for feature in wanted)
        self._scan = scan = TraceScan(self._encoder, self._as_given(), options.replay.skip_long, count_steps)
        paths = [
            each for given in options.source.traces if isinstance(given, Path) for each in (given, *files_of(given))
        ]
        self._source = source_of(paths, root)
        has_answers = any(reads_answer(feature, self._ig_settings) for feature in wanted)
        self._answer_span = {ANSWER_SPAN: code_digest("data/grading", "models/signals/spans.py")} if has_answers else {}
        problems = Shard.parse(options.array.shard).share(label.problem_id for label in scan.labels.values())
        check_gaps(workers.model, capture, [item.tokens for item in scan.items])
        self._damaged = set(index.unreadable_parts) if index else set()
        self._plan([item for item in scan.items if scan.labels[item.entry.id].problem_id in problems], wanted)
        if index:
            self._role = "repair" if role == "source" and (self._damaged or index.damage) else role
            index.labels.revised(Listing(scan.labels, source=self._source), self._role)  # it refuses what is ambiguous

    @classmethod
    @contextmanager
    def open(cls, options: ExtractOptions) -> Iterator[Self]:
        # A missing or unreadable file shows before the model is looked up.
        next(read_traces(options.source, announce=True, unanswered=options.unanswered))
        root = locate(options.out or Path("activations", f"{set_names(options.source.traces)[0]}.zarr"))
        with open_workers(options.loading, options.ray, options.capture.backend) as workers:
            yield cls(options, workers, root)

    def estimate(self) -> ResourceEstimate:
        workloads = [Workload(plan, self._ig.target) for plan, _ in self._passes]
        for workload, (_, planned) in zip(workloads, self._passes, strict=True):
            for entry, _, text_bytes, steps, prefix in chain(*planned):
                workload.add(entry.prompt_tokens, entry.response_tokens, text_bytes, steps)
                workload.prefix = max(workload.prefix, prefix.length)
        return estimate_extraction(self._workers, workloads, self._batch_tokens)

    def prepare(self) -> None:
        """Labels are brought up to date even if no trace is left to replay."""
        model, index = self._workers.model, self._index
        if self._first_traces:
            _show(self._encoder(self._first_traces[0]).spans)
        self._checked = settings = self._settings() | self._workers.ask(attrgetter("identity")).settings("weights")
        refuse_differences(self.out, self._stored, settings)
        recipe = {"model": model.name, "revision": model.revision, "layers": model.layers} | settings
        lost_root = bool(index and not index.recipe)
        refuse_differences(self.out, start_store(self.out, recipe, lost_root), settings)
        signal_settings = self._ig_settings | self._definitions | self._answer_span
        scan = self._scan
        LabelTable(self.out).update(
            scan.labels, scan.sampling, signal_settings, self._standard, self._source, self._role
        )

    def finished(self) -> str | None:
        return None if self._passes else "these traces"

    def run(self) -> None:
        sampled = not any(PLAIN_TEXT in each for each in self._scan.sampling)
        checks = SanityChecks(self._workers.model.name, sampled)
        if sampled and not any("topk" in plan for plan, _ in self._passes):
            checks.add_tokens(self._workers.ask(partial(_first_topk, self._encoder_for, self._first_traces)))
        with progress("extract", sum(len(batch) for _, planned in self._passes for batch in planned), "trace") as bar:
            for plan, planned in self._passes:
                task = partial(replay_batches, self._encoder_for, plan, self._ig)
                own_settings = self._checked | (self._ig_settings if "ig" in plan else {}) | definitions(plan)
                own_settings |= self._answer_span
                with Writer(self.out, plan, own_settings, len(self._scan.items)) as writer:
                    seen = set[str]()
                    for records in self._workers.map(task, gather(planned, self._read())):
                        if (first := records[0].entry.id) in seen:  # its worker died just after it had answered
                            continue
                        seen.add(first)
                        writer.add(records)
                        for record in records:
                            checks.add(plan, record)
                        bar.update(len(records))
        checks.finish()

    def finish(self) -> Any:
        if self._damaged:
            clear_damage(self.out, self._damaged)
        store = Store(self.out)
        listed = store.answers.keys()
        if self._index and (gone := self._index.digests.keys() - listed):
            say(f"{len(gone)} trace(s) that the source no longer has, such as {min(gone)}, are left out of {self.out}.")
        if others := listed - self._scan.labels.keys():
            say(f"{self.out} also has {len(others)} trace(s) from other sources.")
        return store

    def _read(self) -> Iterator[Trace]:
        return map(self._scan.as_replayed, self._as_given())

    def _plan(self, items: list[BatchItem], wanted: set[Feature]) -> None:
        """Batches are cut from all the traces, stored or not, so that a resumed job forms the same ones."""
        digests = {item.entry.id: item.entry.digest for item in items}
        index = self._index
        parts = [part for part in (index.parts if index else ()) if part.rows_of(digests)]
        for part in parts if self._answer_span else ():
            part.keep_answers_of(self._answer_span[ANSWER_SPAN])
        held = holdings_by_id(parts, digests)
        finished = all(wanted <= frozenset().union(*each) for each in {frozenset(held[name]) for name in digests})
        self._damaged |= damaged_parts(parts, finished or sum(part.nbytes for part in parts) < _QUICK_TO_READ).keys()
        held = holdings_by_id((part for part in parts if part.name not in self._damaged), digests)
        known = [*parts, *(index.lost_parts if index else ())]
        lost = holdings_by_id((part for part in known if part.name in self._damaged), digests)
        lacking = cache(lambda sound, broken: frozenset(wanted.union(*broken).difference(*sound)))
        planned: dict[frozenset[Feature], list[list[BatchItem]]] = defaultdict(list)
        for batch in batches(items, self._batch_tokens, self._workers.model.may_pack):
            split = defaultdict(list)
            for item in batch:
                split[lacking(*(frozenset(each.get(item.entry.id, ())) for each in (held, lost)))].append(item)
            for features, members in split.items():
                planned[features].append(members)
        # Each pass is one replay of the traces that lack the same features.
        self._passes = [(plan, own) for features, own in planned.items() for plan in plans_for(features)]

    @cached_property
    def _first_traces(self) -> list[Trace]:
        """The first few traces that are to be replayed."""
        missing = {item.entry.id for _, planned in self._passes for item in chain(*planned)}
        chosen: list[BatchItem] = []
        tokens = 0
        for item in self._scan.items:
            if item.entry.id in missing and tokens < ENOUGH_TOKENS and len(chosen) < 32:
                chosen.append(item)
                tokens += item.entry.response_tokens
        return [trace for batch in gather([chosen], self._read()) for trace, _ in batch]

    def _settings(self) -> dict[str, Any]:
        model = self._workers.model
        return {
            **model.checkpoint.behaviour.settings("config"),
            "tokenizer": model.tokenizer_fingerprint,
            "dtype": model.dtype_name,
            "first_tokens": self._encoder.first_tokens,
            "top_k": TOP_K,
            "attention_stride": ATTENTION_STRIDE,
        }


def _first_topk(encoder_for: Callable[[Model], Encoder], traces: list[Trace], model: Model) -> np.ndarray:
    spans = [each.spans for each in map(encoder_for(model), traces)]
    spans = [replace(each, response=each.response[:ENOUGH_TOKENS]) for each in spans]
    passes, plan = model.runner.passes(list(map(len, spans))), {"topk": Grid(("tokens",), (None,))}
    captured = [each for own in passes for each in Capture(model, plan, [spans[i] for i in own]).launch().collect()]
    return np.concatenate([values["topk"]["tokens"][0] for values in captured])


def _show(spans: Spans) -> None:
    texts = (decode(spans.tokenizer, ids.tolist()) for ids in (spans.prompt, spans.response))
    prompt, response = (text if len(text) < 700 else f"{text[:400]} [...] {text[-250:]}" for text in texts)
    say(f"The first trace, as the model reads it:\n{'-' * 40}\n{prompt}{response}\n{'-' * 40}")
