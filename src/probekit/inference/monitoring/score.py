"""`score`: traces to traces with a probe's scores."""

import glob
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

from probekit.core.cache import cache_key
from probekit.core.console import say, warn
from probekit.core.digests import digest
from probekit.core.files import exclusive, replacing
from probekit.data.trace_files import read_traces, require_replaceable
from probekit.data.traces import Trace
from probekit.inference.monitoring.checks import (
    loading_like,
    prompt_differences,
    require_as_trained,
    require_same_weights,
    require_whole_traces,
)
from probekit.inference.monitoring.options import ScoreOptions
from probekit.inference.monitoring.trace_prompts import TracePrompts
from probekit.models.extraction.encoding import Encoder
from probekit.models.extraction.job import ExtractionJob
from probekit.models.extraction.options import ExtractOptions, SignalOptions
from probekit.models.extraction.prompts import PromptReader, Settings
from probekit.models.runtime.workers import Workers, open_workers
from probekit.probes.heads.statistics import TOPK_TOKENS
from probekit.probes.saved import Probe, load_probe
from probekit.probes.transfer import require_transfer


def _traces(options: ScoreOptions, probe: Probe, announce: bool = False) -> Iterator[Trace]:
    unanswered = all(feature.pool == "prompt" for feature in probe.features)
    return read_traces(options.source, announce, unanswered)


class ScoreJob(ExtractionJob):
    """The probe's features go into a hidden store beside the output, from which a second call resumes."""

    name = "score"

    def __init__(self, options: ScoreOptions, probe: Probe, workers: Workers) -> None:
        self._options, self._probe, model = options, probe, workers.model
        self._differences = require_as_trained(probe, model)
        self._prompted = TracePrompts(probe, model.tokenizer, options.prompting)
        encoder = Encoder(model, probe.recipe["first_tokens"], options.prompting)
        content, self._unfinished = self._check_traces(encoder)
        signals, layers, _ = zip(*probe.features, strict=True)
        feature = {"signals": signals, "layers": [each for each in layers if each is not None] or None}
        # topk always has its tokens, and asking for that pool would store those of every signal.
        feature["pool"] = [each.pool or "mean" for each in probe.features if each != TOPK_TOKENS] or ["mean"]
        ig = {f"ig_{name}": value for name, value in probe.recipe.get("ig", {}).items()}
        capture = SignalOptions.of(feature | ig | {"first_tokens": probe.recipe["first_tokens"]})
        extraction = ExtractOptions(
            source=options.source,
            loading=options.loading,
            prompting=options.prompting,
            capture=capture,
            replay=options.replay,
        )
        if probe.transfer:  # any weights will then do, so their files must tell them apart
            files = [] if model.checkpoint.in_memory else model.checkpoint.weight_files
            content += [digest(each, each.stat().st_mtime_ns) for each in files] or [model.fingerprint]
        made_by = [probe.recipe, model.dtype_name, model.tokenizer_fingerprint, model.checkpoint.config_settings]
        inputs = cache_key(content=content, capture=capture, replay=options.replay, made_by=made_by)
        store = options.out.with_name(f".{options.out.name}.{inputs[:16]}.zarr")
        super().__init__(extraction, workers, store, read=lambda: map(self._prompted, _traces(options, probe)))

    def _check_traces(self, encoder: Encoder) -> tuple[list[str], set[str]]:
        """Refuse another prompt. It gives a digest of each trace, and the ids of those whose thinking never closed."""
        probe, options, tokenizer = self._probe, self._options, encoder.model.tokenizer
        reader, seen = PromptReader(tokenizer, probe.sampling), list[Settings]()
        content, unfinished = [], set()
        for trace in map(self._prompted, _traces(options, probe)):
            encoded = encoder(trace)
            content.append(digest(trace.to_line(), encoded.entry.digest))
            is_open = encoded.thinking and not encoded.thinking.closed
            if encoded.entry.response_tokens and (is_open or (trace.reply is None and not trace.is_plain_text)):
                unfinished.add(trace.id)
            settings = reader.settings(trace, encoded.prompt, options.prompting.prompt_template)
            if settings not in seen:
                seen.append(settings)
                found = prompt_differences(probe, tokenizer, [settings])
                self._differences += require_transfer(found, f"Trace {trace.id}", probe.transfer)
        return content, unfinished

    @classmethod
    @contextmanager
    def open(cls, options: ScoreOptions) -> Iterator[Self]:  # type: ignore[override]
        probe = replace(load_probe(options.probe), transfer=options.transfer)
        require_whole_traces(probe)
        require_replaceable(options.source, options.out, cls.name, "scored_by")
        next(_traces(options, probe, announce=True))
        with open_workers(loading_like(probe, options.loading), options.ray) as workers:
            yield cls(options, probe, workers)

    def lock(self) -> AbstractContextManager[object]:
        return exclusive(self._options.out)

    def prepare(self) -> None:
        weights = self._workers.ask(attrgetter("weight_settings"))
        self._differences += require_same_weights(self._probe, self._workers.model, weights)
        super().prepare()

    def finish(self) -> Path:
        store, probe, out = super().finish(), self._probe, self._options.out
        scores = dict(zip(store.traces["id"], probe.score_store(store), strict=True))
        unscored = set() if probe.scores_unfinished else self._unfinished
        values = {name: score.value for name, score in scores.items() if name not in unscored}
        cut_off = set(store.traces["id"][store.traces["cut_off"].astype(bool)]) | self._unfinished
        differences, missing = list(dict.fromkeys(self._differences)), 0
        scored_by = probe.scored_by | ({"transfer": differences} if differences else {})
        with replacing(out) as file:
            for trace in _traces(self._options, probe):
                value = values.get(trace.id)
                missing += value is None
                added: dict[str, Any] = {"score": None, "scores": value} if probe.classes else {"score": value}
                extra = _beside(trace.extra, [*added, "cut_off"]) | added | {"scored_by": scored_by}
                if trace.id in cut_off or "cut_off" in extra:
                    extra["cut_off"] = trace.id in cut_off
                file.write(replace(trace, extra=extra).to_line())
        for difference in differences:
            say(difference)
        if missing:
            say(
                f"{missing} trace(s) have no score: their thinking never closed, they were too long, or a value that "
                "the probe reads is missing or not finite."
            )
        far = sum(score.far for score in scores.values())
        if far:
            warn(f"in {far} of {len(scores)} traces, the model's values lie far from the probe's training data.")
        if cut_off:
            failures = "" if probe.label else " Each is a failure, whatever its score."
            say(f"{len(cut_off)} trace(s) are marked cut_off.{failures}")
        for each in out.parent.glob(f".{glob.escape(out.name)}.{'[0-9a-f]' * 16}.zarr"):  # and those of other inputs
            shutil.rmtree(each)
        return out


def _beside(columns: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """What a trace keeps beside new scores of these names: another tool's scores, and none of an earlier call's."""
    if "scored_by" not in columns:
        return {f"source_{name}": columns[name] for name in names if name in columns} | columns
    had_classes = isinstance(columns.get("scores"), dict)
    return {name: value for name, value in columns.items() if not (had_classes and name == "scores")}
