"""`score`: traces to traces with a probe's scores."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from probekit.core.cache import Cache, cache_key, code_digest
from probekit.core.console import progress, say, warn
from probekit.core.digests import digest
from probekit.core.files import exclusive, replacing
from probekit.core.job import Job
from probekit.core.resources import ResourceEstimate
from probekit.data.records import follow
from probekit.data.trace_files import require_replaceable
from probekit.data.traces import Trace
from probekit.inference.monitoring.checks import loading_like
from probekit.inference.monitoring.options import ScoreOptions
from probekit.inference.monitoring.scoring import Scored, Scoring, load_scoring_probe, traces_for
from probekit.models.extraction.estimate import Workload, estimate_extraction
from probekit.models.extraction.job import show_first_trace
from probekit.models.runtime.workers import Workers, open_workers
from probekit.probes.heads.parts import PART_HEADS
from probekit.probes.saved import Probe

SCORING_CODE = ("data", "models", "probes", "inference/monitoring")


class ScoreJob(Job[Path]):
    """Scores go into a hidden file beside the output, from which a second call resumes."""

    name = "score"

    def __init__(self, options: ScoreOptions, probe: Probe, workers: Workers) -> None:
        self.out, self._options, self._probe, self._workers = options.out, options, probe, workers
        self._scoring = Scoring(probe, workers, options.prompting, options.replay)
        self._content, self._bytes = "", 0
        self._scan = self._scoring.scan(map(self._counted, self._read()))
        self._scan.require_traces()

    @classmethod
    @contextmanager
    def open(cls, options: ScoreOptions) -> Iterator[Self]:
        probe = load_scoring_probe(options.probe, options.transfer)
        require_replaceable(options.source, options.out, cls.name, "scored_by")
        next(traces_for(probe, options.source, announce=True))
        with open_workers(loading_like(probe, options.loading), options.ray) as workers:
            yield cls(options, probe, workers)

    def estimate(self) -> ResourceEstimate:
        workload = Workload.of(self._scoring.grids, self._probe.recipe, self._scan.items)
        needs = estimate_extraction(self._workers, [workload], self._scoring.batch_tokens, is_stored=False)
        return replace(needs, disk=self._bytes)

    def lock(self) -> AbstractContextManager[object]:
        return exclusive(self.out)

    def prepare(self) -> None:
        scoring, model = self._scoring, self._workers.model
        first = next(trace for trace in self._read() if trace.id in self._scan.labels)
        show_first_trace(scoring.encoder(self._scan.as_replayed(scoring.prompted(first))).spans)
        made_by = [scoring.check_weights(), model.dtype_name, model.checkpoint.config_settings, scoring.batch_tokens]
        probe = [self._probe.fingerprint, self._probe.recipe]
        traces = [self._content, [item.entry for item in self._scan.items]]
        self._inputs = cache_key(code=code_digest(*SCORING_CODE), made_by=made_by, probe=probe, traces=traces)
        self._journal = Cache(self.out.with_name(f".{self.out.name}.scores"))

    def run(self) -> None:
        """Batches are cut from all the traces, so that a resumed job forms the same ones."""
        scan, scoring = self._scan, self._scoring
        left = [batch for batch in scoring.batches(scan) if not all(self._scored(item.entry.id) for item in batch)]
        with progress("score", len(scan.items), "trace", len(scan.items) - sum(map(len, left))) as bar:
            for name, scored in scoring.scores(scan, left, self._read):
                self._journal.put(cache_key(inputs=self._inputs, trace=name), scored)
                bar.update()

    def finish(self) -> Path:
        probe, differences = self._probe, list(self._scoring.differences)
        scored_by = probe.scored_by | ({"transfer": differences} if differences else {})
        missing = far = cut_off = 0
        with replacing(self.out) as file:
            for trace in self._read():
                added, is_far = self._scored(trace.id) or self._scoring.unscored
                extra = _beside(trace.extra, [*added, "cut_off"]) | added | {"scored_by": scored_by}
                if self._scan.is_cut_off(trace) or "cut_off" in extra:
                    extra["cut_off"] = self._scan.is_cut_off(trace)
                file.write(replace(trace, extra=extra).to_line())
                missing += all(value is None for value in added.values())
                far, cut_off = far + is_far, cut_off + self._scan.is_cut_off(trace)
        self._journal.clear()
        for difference in differences:
            say(difference)
        if missing:
            say(
                f"{missing} trace(s) have no score: their thinking never closed, they were too long, or a value that "
                "the probe reads is missing or not finite."
            )
        if far:
            count = len(self._scan.items)
            warn(f"in {far} of {count} traces, the model's values lie far from the probe's training data.")
        if cut_off:
            failures = "" if probe.label else " Each is a failure, whatever its score."
            say(f"{cut_off} trace(s) are marked cut_off.{failures}")
        return self.out

    def _read(self) -> Iterator[Trace]:
        return traces_for(self._probe, self._options.source)

    def _counted(self, trace: Trace) -> Trace:
        line = trace.to_line()
        self._content, self._bytes = digest(self._content, line), self._bytes + len(line)
        return trace

    def _scored(self, name: str) -> Scored | None:
        found = self._journal.get(cache_key(inputs=self._inputs, trace=name))
        return found and Scored(*found)


def _beside(columns: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """What a trace keeps beside new scores of these names: another tool's scores, and none of an earlier call's."""
    unit = follow(columns, "scored_by.unit")
    ours = PART_HEADS[unit].fields if unit in list(PART_HEADS) else ("score",)
    ours = (*ours, "cut_off", *["scores"] * isinstance(columns.get("scores"), dict)) if "scored_by" in columns else ()
    kept = {name: value for name, value in columns.items() if name not in ours or name == "cut_off"}
    return {f"source_{name}": columns[name] for name in names if name in columns and name not in ours} | kept
