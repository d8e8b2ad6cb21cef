"""The `ig` signal: attributions by Integrated Gradients, and their sums by position."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from typing import Self

import numpy as np

from probekit.core.console import say, warn
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import IG_BINS, IG_LARGE_ERROR
from probekit.models.model import Model
from probekit.models.signals.attributions import Attribution, baseline_ids, input_bytes, integrated_gradients, offloads
from probekit.models.signals.base import Collect, Cost, Lengths, Signal
from probekit.models.signals.forward import ForwardPass, Pooled
from probekit.models.signals.options import SignalOptions
from probekit.models.signals.plain import PlainPass, plain_attributions
from probekit.models.signals.spans import Spans
from probekit.store.layout import Grid
from probekit.store.settings import Settings

_BACKWARD_BLOCKS = 2.5  # of `block_bytes`: one block's activations, their gradients, and the path


@dataclass(frozen=True)
class IntegratedGradients(Signal):
    """It takes nothing from the batch's pass, and runs passes of its own, forwards and backwards."""

    target: str = "first"  # the pool whose tokens are explained
    steps: int = 32

    name = "ig"
    tolerance = 3  # a gradient is rounded on the way back too

    def width(self, model: Model) -> int:
        return 2 * IG_BINS

    def pools(self, options: SignalOptions) -> list[None]:
        return [None]

    def positions(self, trace: Spans, pool: str | None) -> np.ndarray:
        return trace.positions(self.target)

    def check(self, model: Model) -> None:
        if model.quantisation and not model.has_gradients:
            raise ProbekitError(
                f"{model.name} runs on {model.quantisation.method} kernels, through which no gradient is known to be "
                "right. Leave ig out of --signals."
            )

    def settings(self) -> Settings:
        return {self.name: asdict(self)}

    def using(self, settings: Settings) -> Self:
        return replace(self, **settings.get(self.name, {}))

    def capture(self, forward: ForwardPass, grid: Grid) -> Collect:
        def collect() -> list[Pooled]:
            by_prompt = groupby(forward.traces, lambda trace: (trace.prompt.tobytes(), trace.whole_question))
            return [values for _, samples in by_prompt for values in self._of_samples(forward.model, list(samples))]

        return collect

    def cost(self, model: Model, grid: Grid, lengths: Lengths, batch_tokens: int) -> Cost:
        explained = lengths.total if self.target == "answer" else lengths.prompt + lengths.response.clip(max=16)
        length = int(explained.max() if self.target == "answer" else explained.mean())
        # The backward pass keeps all of every block for a few tokens, or only each block's input for many.
        for_few = min(batch_tokens, model.backward_tokens) * model.layers * model.sizes.block_bytes
        on_host = input_bytes(model, length) if offloads(model, length) else 0
        for_many = input_bytes(model, length) - on_host + int(length * _BACKWARD_BLOCKS * model.sizes.block_bytes)
        values = int(explained.sum()) + (self.width(model) + 3) * len(explained)
        return Cost(values, arrays=3, working=max(for_few, for_many), pinned=on_host)

    def error(self, sequences: Mapping[str, np.ndarray]) -> float | None:
        return sequences["ig.completeness"][0] if len(sequences["ig.tokens"]) else None

    def report_errors(self, errors: Sequence[float]) -> None:
        median, high = np.quantile(errors, [0.5, 0.9])
        summary = f"IG's completeness error: median {median:.1%}, 90th percentile {high:.1%}."
        if median > IG_LARGE_ERROR:
            warn(f"{summary} Extract into a new store with more --ig-steps, or --dtype float32.")
        else:
            say(summary)

    def beside_plain(self, values: Pooled, plain: PlainPass) -> tuple[np.ndarray, np.ndarray] | None:
        """On a few tokens, and with two steps."""
        model, ids, steps = plain.model, plain.ids[:20], 2
        if not model.has_gradients:
            return None
        start, targets = len(ids) // 2, np.arange(len(ids) - 3, len(ids))
        (found,) = integrated_gradients(model, ids[:-3], start, [(ids[-3:], targets)], steps)
        expected = plain_attributions(model.runner.parts, ids, baseline_ids(model, ids, start), targets, steps)
        return found.tokens[None, None], expected[None, None]

    def _of_samples(self, model: Model, traces: list[Spans]) -> list[Pooled]:
        """They have one prompt."""
        targets = [self.positions(trace, None) for trace in traces]
        samples = [(trace.response, span) for trace, span in zip(traces, targets, strict=True) if len(span)]
        prompt, start = traces[0].prompt, traces[0].question_start(traces[0].whole_question)
        found = iter(integrated_gradients(model, prompt, start, samples, self.steps) if samples else ())
        return [_as_stored(next(found) if len(span) else None) for span in targets]


def _as_stored(found: Attribution | None) -> Pooled:
    """None is for a trace with no target."""
    features, tokens, completeness = np.full(2 * IG_BINS, np.nan), np.empty(0), np.full(3, np.nan)
    if found:
        features, tokens = found.features(), found.tokens
        completeness = np.array([found.error, found.at_input, found.at_baseline])
    stored: Pooled = {None: features[None], "tokens": tokens, "completeness": completeness}
    return {pool: values.astype(np.float32)[None] for pool, values in stored.items()}
