"""`score`: traces to traces with a probe's probability of being right."""

import math
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Self

from probekit.core.console import say, warn
from probekit.core.digests import digest
from probekit.core.files import exclusive, replacing
from probekit.data.options import PromptOptions
from probekit.data.trace_files import read_traces, require_replaceable
from probekit.data.traces import Trace
from probekit.extraction.job import ExtractionJob
from probekit.extraction.options import ExtractOptions, SignalOptions
from probekit.monitoring.checks import require_as_trained, require_same_weights
from probekit.monitoring.options import ScoreOptions
from probekit.probing.ood import is_far
from probekit.probing.saved import Probe, features_of, load_probe
from probekit.runtime.workers import Workers, open_workers


def _traces(options: ScoreOptions, probe: Probe, announce: bool = False) -> Iterator[Trace]:
    unanswered = all(feature.pool == "prompt" for feature in features_of(probe))
    return read_traces(options.source, announce, unanswered)


class ScoreJob(ExtractionJob):
    """The probe's features go into a hidden store beside the output, from which a second call resumes."""

    name = "score"

    def __init__(self, options: ScoreOptions, probe: Probe, workers: Workers) -> None:
        require_as_trained(probe, workers.model)
        self._options, self._probe = options, probe
        # Prompts are rendered as `extract` rendered those of the probe's traces, unless the user says otherwise.
        rendering = next((each for each in probe.sampling if each.keys() == {"system", "prompt_template"}), {})
        prompting = PromptOptions.of(rendering | {k: v for k, v in vars(options.prompting).items() if v is not None})
        signals, layers, pools = zip(*features_of(probe), strict=True)
        feature = {"signals": signals, "layers": [each for each in layers if each is not None] or None}
        feature["pool"] = [pool or "mean" for pool in pools if pool != "tokens"]  # topk always has its tokens
        ig = {f"ig_{name}": value for name, value in probe.recipe.get("ig", {}).items()}
        capture = SignalOptions.of(feature | ig | {"first_tokens": probe.recipe["first_tokens"]})
        extraction = ExtractOptions(
            source=options.source, loading=options.loading, prompting=prompting, capture=capture, replay=options.replay
        )
        content = [digest(trace.to_line()) for trace in _traces(options, probe)]
        inputs = digest(content, prompting, capture, options.replay, probe.recipe, workers.model.dtype_name)
        super().__init__(extraction, workers, options.out.with_name(f".{options.out.name}.{inputs}.zarr"))

    @classmethod
    @contextmanager
    def open(cls, options: ScoreOptions) -> Iterator[Self]:  # type: ignore[override]
        probe = load_probe(options.probe)
        require_replaceable(options.source, options.out, cls.name, "scored_by")
        next(_traces(options, probe, announce=True))
        with open_workers(options.loading, options.ray) as workers:
            yield cls(options, probe, workers)

    def lock(self) -> AbstractContextManager[object]:
        return exclusive(self._options.out)

    def prepare(self) -> None:
        require_same_weights(self._probe, self._workers.model, self._workers.ask(attrgetter("identity")))
        super().prepare()

    def finish(self) -> Path:
        store, probe, out = super().finish(), self._probe, self._options.out
        features = store.features(probe.signal, probe.layer, probe.pool)
        scores = dict(zip(store.traces["id"], probe.probabilities(store, transfer=True).tolist(), strict=True))
        scored_by: dict[str, object] = {"signal": probe.signal, "layer": probe.layer, "pool": probe.pool}
        if probe.stack:
            scored_by = {"stacked": [member.feature._asdict() for member in probe.stack.members]}
        scored_by |= {"label": probe.label} if probe.label else {}
        missing = 0
        with replacing(out) as file:
            for trace in _traces(self._options, probe):
                extra, value = trace.extra, scores.get(trace.id, math.nan)
                if "score" in extra and "scored_by" not in extra:
                    extra = {"source_score": extra["score"]} | extra
                missing += math.isnan(value)
                added = {"score": None if math.isnan(value) else value, "scored_by": scored_by}
                file.write(replace(trace, extra=extra | added).to_line())
        if missing:
            warn(f"{missing} trace(s) have no score, since the probe's span is empty in them or they were too long.")
        if probe.sketch is not None and (far := int(is_far((features - probe.centre) @ probe.sketch).sum())):
            warn(f"in {far} of {len(features)} traces, the model's values lie far from the probe's training data.")
        if cut_off := int(store.traces["cut_off"].sum()):
            say(f"{cut_off} trace(s) were cut off. Their scores are those of the text so far.")
        shutil.rmtree(self.out)
        return out
