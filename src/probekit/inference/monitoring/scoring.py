"""From finished traces to a probe's scores of them, a batch at a time. `score` and `Scorer` are both made of this."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from probekit.core.vocabulary import UNIT_POOLS
from probekit.data.options import PromptOptions, TraceOptions
from probekit.data.trace_files import read_traces
from probekit.data.traces import Trace
from probekit.inference.monitoring.checks import (
    prompt_differences,
    require_as_trained,
    require_same_weights,
    require_whole_traces,
)
from probekit.inference.monitoring.replayed import Replayed
from probekit.inference.monitoring.trace_prompts import TracePrompts
from probekit.models.extraction.batching import BatchItem, batches, gather
from probekit.models.extraction.encoding import Encoder
from probekit.models.extraction.options import ReplayOptions
from probekit.models.extraction.replay import replay_batches
from probekit.models.extraction.scan import TraceScan
from probekit.models.runtime.workers import Workers
from probekit.models.signals.registry import signal_named
from probekit.probes.parts.scores import located_in_store
from probekit.probes.saved import Probe, load_probe
from probekit.probes.storage import Place
from probekit.probes.transfer import require_transfer
from probekit.store.layout import Grid, Grids
from probekit.store.reader import Store


class Scored(NamedTuple):
    fields: dict[str, Any]  # that `score` adds to the trace
    far: bool = False  # whether the model's values lay far from the probe's training data


def load_scoring_probe(source: Place | Probe, transfer: bool) -> Probe:
    probe = replace(load_probe(source), transfer=transfer)
    if not probe.locator:
        require_whole_traces(probe)
    return probe


def traces_for(probe: Probe, source: TraceOptions, announce: bool = False) -> Iterator[Trace]:
    return read_traces(source, announce, unanswered=all(feature.pool == "prompt" for feature in probe.features))


class Scoring:
    """A probe with its model. Making one checks all that needs no weights."""

    def __init__(self, probe: Probe, workers: Workers, prompting: PromptOptions, replay: ReplayOptions) -> None:
        self.probe, self.grids, self._workers, model = probe, _grids(probe), workers, workers.model
        self.differences = dict.fromkeys(require_as_trained(probe, model))  # from its training, under `transfer`
        for name in self.grids:
            signal_named(name).check(model)
        self.batch_tokens = replay.batch_tokens or workers.ask(attrgetter("batch_tokens"))
        self._encoder_for = partial(Encoder, first_tokens=probe.recipe["first_tokens"], prompting=prompting)
        self.encoder, self._skip_long = self._encoder_for(model), replay.skip_long
        self.prompted = TracePrompts(probe, model.tokenizer, prompting)
        fields = probe.locator.fields if probe.locator else ("score", "scores") if probe.classes else ("score",)
        self.unscored = Scored(dict.fromkeys(fields))

    def check_weights(self) -> dict[str, str]:
        """It loads them, and gives what tells them from others."""
        weights = self._workers.ask(attrgetter("weight_settings"))
        self.differences |= dict.fromkeys(require_same_weights(self.probe, self._workers.model, weights))
        return weights

    def scan(self, traces: Iterable[Trace]) -> TraceScan:
        """Check each trace, and refuse one with another prompt than the probe's."""
        probe, has_steps = self.probe, any("steps" in grid.pools for grid in self.grids.values())
        scan = TraceScan(self.encoder, map(self.prompted, traces), self._skip_long, has_steps, known=probe.sampling)
        for name, settings in zip(scan.first_ids, scan.sampling, strict=True):
            found = prompt_differences(probe, self.encoder.model.tokenizer, [settings])
            self.differences |= dict.fromkeys(require_transfer(found, f"Trace {name}", probe.transfer))
        return scan

    def batches(self, scan: TraceScan) -> list[list[BatchItem]]:
        return list(batches(scan.items, self.batch_tokens, self._workers.model.may_pack))

    def scores(
        self, scan: TraceScan, planned: Sequence[Sequence[BatchItem]], read: Callable[[], Iterable[Trace]]
    ) -> Iterator[tuple[str, Scored]]:
        """With each trace's id, in any order. `read` gives the traces that were scanned."""
        task = partial(replay_batches, self._encoder_for, self.grids, self.probe.recipe)
        traces = (scan.as_replayed(self.prompted(trace)) for trace in read())
        for records in self._workers.map(task, gather(planned, traces)):
            labels = {each.entry.id: scan.labels[each.entry.id] for each in records}
            for name, scored in zip(labels, _scored(self.probe, Replayed(self.grids, records, labels)), strict=True):
                has_score = self.probe.scores_unfinished or name not in scan.unfinished
                yield name, scored if has_score else self.unscored


def _scored(probe: Probe, store: Store) -> list[Scored]:
    if probe.locator:
        return [Scored(dict(fields), far) for _, fields, far in located_in_store(probe, store)]
    return [
        Scored({"score": None, "scores": value} if probe.classes else {"score": value}, far)
        for value, far in probe.score_store(store)
    ]


def _grids(probe: Probe) -> Grids:
    """One pass gives them all."""
    pools, layers = defaultdict[str, set[Any]](set), defaultdict[str, set[Any]](set)
    for signal, layer, pool in probe.features:
        pools[signal].add(UNIT_POOLS.get(probe.unit, pool))
        layers[signal].add(layer)
    return {signal: Grid(tuple(sorted(pools[signal])), tuple(sorted(layers[signal]))) for signal in pools}
