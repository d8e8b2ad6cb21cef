"""The `ig` signal: Integrated Gradients from input embeddings to the log-probability of chosen tokens."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from probekit.core.console import say, warn
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import IG_BINS
from probekit.models.cache import Continuation, KVCache
from probekit.models.devices import halve_on_out_of_memory
from probekit.models.model import Model
from probekit.models.packed import PackedRunner
from probekit.models.signals.base import Collect, Cost, Lengths, Signal
from probekit.models.signals.forward import ForwardPass
from probekit.models.signals.options import SignalOptions
from probekit.models.signals.plain import PlainPass, plain_attributions
from probekit.models.signals.pooling import Pooled
from probekit.models.signals.spans import Spans
from probekit.models.stock import StockRunner
from probekit.models.text import encode
from probekit.store.layout import Grid
from probekit.store.settings import Settings

_Sample = tuple[np.ndarray, np.ndarray]  # a response, and the positions of its targets
_BACKWARD_BLOCKS = 2.5  # of `block_bytes`: one block's activations, their gradients, and the path
_LARGE_ERROR = 0.1


@dataclass(frozen=True)
class IntegratedGradients(Signal):
    """It takes nothing from the batch's pass, and runs passes of its own, forwards and backwards."""

    target: str = "first"  # the pool whose tokens are explained
    steps: int = 32

    name = "ig"
    is_live = False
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
        if median > _LARGE_ERROR:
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


def _as_stored(found: "Attribution | None") -> Pooled:
    """None is for a trace with no target."""
    features, tokens, completeness = np.full(2 * IG_BINS, np.nan), np.empty(0), np.full(3, np.nan)
    if found:
        features, tokens = found.features(), found.tokens
        completeness = np.array([found.error, found.at_input, found.at_baseline])
    stored: Pooled = {None: features[None], "tokens": tokens, "completeness": completeness}
    return {pool: values.astype(np.float32)[None] for pool, values in stored.items()}


@dataclass(frozen=True)
class Attribution:
    tokens: np.ndarray  # [token], for every position before the last target; 0 where the baseline is the input
    at_input: float  # the summed log-probability of the targets
    at_baseline: float

    @property
    def error(self) -> float:
        """How far the attributions are from completeness, as a share of the change that they explain."""
        change = self.at_input - self.at_baseline
        return abs(self.tokens.sum() - change) / abs(change) if change else 0.0

    def features(self) -> np.ndarray:
        """[32]: signed sums in equal bins of position, then absolute sums."""
        bins = np.arange(len(self.tokens)) * IG_BINS // len(self.tokens)
        return np.concatenate([np.bincount(bins, values, IG_BINS) for values in (self.tokens, abs(self.tokens))])


def baseline_ids(model: Model, ids: np.ndarray, start: int) -> np.ndarray:
    """The ids with each ordinary token from `start` on blanked to a newline.

    The template before the question, the first token and all special tokens stay as they are. They are
    attention sinks, and a path that moves them is too rough to integrate.
    """
    blank = (encode(model.tokenizer, "\n") or [min(model.stop_ids, default=0)])[-1]
    baseline = np.where(np.isin(ids, list(model.tokenizer.added_tokens_decoder)), ids, blank)
    baseline[: max(start, 1)] = ids[: max(start, 1)]
    return baseline


def integrated_gradients(
    model: Model, prompt: np.ndarray, start: int, samples: Sequence[_Sample], steps: int
) -> list[Attribution]:
    """For each response to one prompt: attributions up to its last target, by the Gauss-Legendre rule.

    Tokens from `start` on are blanked in the baseline.
    """
    path = (_SharedPath if isinstance(model.runner, PackedRunner) else _Path)(model, prompt, start, samples)
    nodes, weights = (torch.tensor(each).float() for each in np.polynomial.legendre.leggauss(steps))
    ends = torch.tensor([1.0, 0.0])

    def attribute(budget: int) -> tuple[Tensor, Tensor]:
        points = max(1, budget // path.tokens_read)
        with _recomputing(model, path.tokens_read if path.tokens_read > budget else 0):
            slopes = torch.cat([path.score((part + 1) / 2, True)[1] for part in nodes.split(points)])
        values = torch.cat([path.score(part, False)[0] for part in ends.split(points)])
        model.backward_tokens = budget  # or every prompt would run out of memory again
        return slopes, values

    slopes, values = halve_on_out_of_memory(attribute, model.backward_tokens)
    attributions = torch.tensordot(weights / 2, slopes.cpu(), dims=1).numpy()
    return [
        Attribution(np.pad(tokens, (path.fixed, 0))[: targets.max()], *both)
        for tokens, (_, targets), both in zip(attributions, samples, values.T.tolist(), strict=True)
    ]


def input_bytes(model: Model, tokens: int) -> int:
    """What a pass keeps if its blocks are recomputed: the input of each."""
    return tokens * model.layers * model.sizes.hidden * model.dtype.itemsize


def offloads(model: Model, tokens: int) -> bool:
    """Whether those inputs wait on the host, since they would take much of what the weights leave of a GPU."""
    return model.asynchronous and input_bytes(model, tokens) > model.spare_bytes / 4


class _Path:
    """The straight line from the baseline to the input, for the samples of one prompt and from the first blank on."""

    def __init__(self, model: Model, prompt: np.ndarray, start: int, samples: Sequence[_Sample]) -> None:
        self._model, self._own = model, len(prompt) - 1  # a sample's own part starts where its first token is drawn
        self._samples = [(targets, torch.from_numpy(response[targets - len(prompt)])) for response, targets in samples]
        rows = [np.concatenate([prompt, response])[: targets.max()] for response, targets in samples]
        self.tokens_read = longest = max(map(len, rows))  # at each point
        ids = np.stack([np.pad(row, (0, longest - len(row))) for row in rows])
        blanked = np.stack([baseline_ids(model, row, start) for row in ids])
        self.fixed = min([*np.flatnonzero(ids[0] != blanked[0])[:1].tolist(), self._own])
        self._ids, self._blanked = (torch.from_numpy(each).to(model.input_device) for each in (ids, blanked))

    def score(self, points: Tensor, differentiate: bool) -> tuple[Tensor, Tensor]:
        """The targets' [point, sample] log-probability, and each token's [point, sample, token] share of its slope."""
        points, device = points.to(self._ids.device), self._ids.device
        values = torch.empty(len(points), len(self._samples), device=device)
        slopes = torch.zeros(*values.shape, self._ids.shape[1] - self.fixed, device=device)
        with torch.set_grad_enabled(differentiate), ExitStack() as held:
            shared = self._begin(points, held)
            for sample, (targets, _) in enumerate(self._samples):
                values[:, sample], gradients = self._differentiate(sample, points, shared)
                if differentiate:
                    start, end = self._ends(sample, slice(self.fixed, int(targets.max())))
                    slopes[:, sample, : len(end)] = (torch.cat([*gradients], dim=1) * (end - start)).sum(-1)
        return values, slopes

    def _begin(self, points: Tensor, held: ExitStack) -> Any:
        """The work that the samples share."""
        return self._model.runner.parts.embed(self._ids[:1, : self.fixed]).expand(len(points), -1, -1)

    def _differentiate(self, sample: int, points: Tensor, shared: Any) -> tuple[Tensor, Sequence[Tensor]]:
        end, runner = int(self._samples[sample][0].max()), cast(StockRunner, self._model.runner)
        own = self._embedded(sample, points, slice(self.fixed, end))
        hidden = runner.run_embedded(self._ids[sample, :end].expand(len(own), -1), torch.cat([shared, own], dim=1))
        return self._value(sample, hidden, 0, [own])

    def _ends(self, sample: int, span: slice) -> Iterator[Tensor]:
        """[token, width] embeddings of the baseline and the input."""
        return (self._model.runner.parts.embed(ids[sample, span]).float() for ids in (self._blanked, self._ids))

    def _embedded(self, sample: int, points: Tensor, span: slice) -> Tensor:
        """[point, token, width]. The path is built in float32 whatever the model's dtype, and rounded as it goes in."""
        start, end = self._ends(sample, span)
        along = start + points[:, None, None] * (end - start)
        return along.to(self._model.dtype).requires_grad_(torch.is_grad_enabled())

    def _value(self, sample: int, hidden: Tensor, first: int, inputs: list[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        """With its gradients, from [point, token, hidden] states that begin at the position `first`."""
        targets, chosen = self._samples[sample]
        logprobs = self._model.logits(hidden[:, torch.from_numpy(targets - 1 - first)]).log_softmax(-1)
        value = logprobs[:, torch.arange(len(chosen)), chosen].sum(1)
        if not torch.is_grad_enabled():
            return value, ()
        again = len(inputs) > 1 and sample + 1 < len(self._samples)  # the shared part of the graph
        return value.detach(), torch.autograd.grad(value.sum(), inputs, retain_graph=again)


class _SharedPath(_Path):
    """On the packed runner, the samples share work.

    Tokens before the first blank never move, so they are read once. The rest of the prompt is the same for
    every sample at each point of the path, so it is read once for each point. Only the backward pass through
    it has to be repeated for each sample.
    """

    def __init__(self, model: Model, prompt: np.ndarray, start: int, samples: Sequence[_Sample]) -> None:
        super().__init__(model, prompt, start, samples)
        self.tokens_read -= self.fixed
        self._prefix = KVCache(max_new_tokens=self.fixed)
        for ids in self._ids[:1, : self.fixed].split(model.batch_tokens, dim=1) if self.fixed else ():
            model.runner.extend(self._prefix, ids)
        if len(samples) == 1 or 8 * (self._own - self.fixed) < self.tokens_read:  # too little to be worth sharing
            self._own = self.fixed

    def _begin(self, points: Tensor, held: ExitStack) -> tuple[KVCache, list[Tensor]]:
        if self._own == self.fixed:
            return self._prefix, []
        cache, span = Continuation(self._prefix), slice(self.fixed, self._own)
        held.enter_context(cache.kept())
        self._read(0, span, prompt := self._embedded(0, points, span), cache)
        return cache, [prompt]

    def _differentiate(self, sample: int, points: Tensor, shared: Any) -> tuple[Tensor, Sequence[Tensor]]:
        (before, inputs), span = shared, slice(self._own, int(self._samples[sample][0].max()))
        own = self._embedded(sample, points, span)
        return self._value(sample, self._read(sample, span, own, Continuation(before)), self._own, [*inputs, own])

    def _read(self, sample: int, span: slice, embeddings: Tensor, cache: KVCache) -> Tensor:
        with self._model.runner.parts.embedded_as(embeddings):
            return self._model.runner.extend(cache, self._ids[sample, span].expand(len(embeddings), -1))


@contextmanager
def _recomputing(model: Model, tokens: int) -> Iterator[None]:
    """Keep only each block's input for the backward pass, so that this many tokens fit in memory. 0 keeps all."""
    with ExitStack() as undo:
        for block in model.runner.parts.blocks if tokens else ():
            undo.callback(setattr, block, "forward", block.forward)
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if offloads(model, tokens):
            undo.enter_context(torch.autograd.graph.save_on_cpu(pin_memory=True))
        yield
