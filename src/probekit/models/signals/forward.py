"""One forward pass over a batch of traces, which the signals ask for the values that they need."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate, chain, pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import STEP_MEANS, VECTOR_POOLS
from probekit.models.backends import Hook
from probekit.models.devices import PerDeviceTensor
from probekit.models.model import Model
from probekit.models.runners.attention import AttentionRows, Observe
from probekit.models.runners.base import Cache, Layout
from probekit.models.signals.spans import Spans

Pooled = dict[str | None, np.ndarray]  # one trace's values of one signal, by pool: [layer, row, column]
_CHUNK = 128  # rows. A GPU adds up the rows of a bag one after another, so a long bag is first summed in chunks


class ForwardPass:
    """It runs as far as the deepest layer that is read, and not at all if nothing is."""

    def __init__(self, model: Model, traces: Sequence[Spans], prefix: Callable[[], Cache | None] | None) -> None:
        """`prefix` gives a cache of the tokens that all the traces begin with."""
        self.model, self.traces, self._read_prefix = model, traces, prefix
        self.hooks: list[Hook] = []
        self.on_attention: list[tuple[int, Observe]] = []  # each with its layer
        self.on_states: list[Callable[[Tensor], None]] = []  # they get the last [token, hidden] states
        self.afterwards: list[Callable[[], None]] = []  # further passes, which no hook sees
        self._gpus: set[torch.device] = set()
        self._copied: list[torch.cuda.Event] = []

    @cached_property
    def prefix(self) -> Cache | None:
        return self._read_prefix() if self._read_prefix else None

    @cached_property
    def layout(self) -> Layout:
        return self.model.runner.lay_out([(trace.prompt, trace.response) for trace in self.traces], self.prefix)

    @torch.inference_mode()
    def launch(self) -> None:
        """Queue the pass and the copies of its results. The host waits for a GPU only in `afterwards`."""
        try:
            if self.hooks or self.on_attention or self.on_states:
                self.model.backend.run(self._replay, self.hooks)
            for run in self.afterwards:
                run()
        finally:  # they refer back to this pass, and that cycle would keep its tensors alive
            self.hooks, self.on_attention, self.on_states, self.afterwards = [], [], [], []
        self._copied = [torch.cuda.current_stream(device).record_event() for device in self._gpus]

    def wait(self) -> None:
        """Until all that `to_host` returned can be read."""
        for event in self._copied:
            event.synchronize()

    def to_host(self, values: Tensor) -> Tensor:
        """From a GPU, torch copies into pinned memory without making the host wait."""
        if values.is_cuda:
            self._gpus.add(values.device)
        return values.to("cpu", non_blocking=values.is_cuda)

    def require(self, as_expected: bool, signal: str) -> None:
        if not as_expected:
            raise ProbekitError(
                f"{self.model.name} does not give one row of {signal} values for each token and layer, so that "
                "signal cannot be read. Leave it out of --signals."
            )

    def _replay(self) -> None:
        layers = [hook.layer for hook in self.hooks] + [layer for layer, _ in self.on_attention]
        observe = partial(_dispatch, self.on_attention) if self.on_attention else None
        with self.model.stopping_after(None if self.on_states else max(layers)):
            states = self.model.runner.replay(self.layout, observe)
            for read in self.on_states:
                read(states)


class Pooler:
    """It pools each layer on the device, before the next one runs.

    Each output row is the mean of a bag of input rows. A sequence pool has one bag for each token, or for each step.
    """

    def __init__(
        self,
        forward: ForwardPass,
        signal: str,
        rows: Sequence[Mapping[str | None, np.ndarray]],
        positions: Callable[[Spans, str], np.ndarray] = lambda trace, pool: trace.positions(pool),
    ) -> None:
        """`rows` gives, for each trace and pool, the input rows that the pool covers. They are of these `positions`."""
        self._forward, self._signal = forward, signal
        self._layers: list[Tensor] = []  # [bag, column] each
        self._bags: list[dict[str | None, slice]] = []
        sizes: list[int] = []
        for spans, trace in zip(forward.traces, rows, strict=True):
            self._bags.append({})
            for pool, covered in trace.items():
                bags = [len(covered)] if pool in (None, *VECTOR_POOLS) else [1] * len(covered)
                if pool == STEP_MEANS:
                    bags = np.bincount(np.searchsorted(spans.positions("steps"), positions(spans, pool))).tolist()
                self._bags[-1][pool] = slice(len(sizes), len(sizes) + len(bags))
                sizes += bags
        self._empty = np.array(sizes) == 0
        in_order = [covered for trace in rows for covered in trace.values()]
        self._rows = PerDeviceTensor(np.concatenate([np.empty(0, np.int64), *in_order]))
        bounds = pairwise(accumulate(sizes, initial=0))
        chunks = [range(start, end, _CHUNK) or [start] for start, end in bounds]  # an empty bag has an empty one
        self._chunk_starts = PerDeviceTensor(np.fromiter(chain.from_iterable(chunks), np.int64))
        self._first_chunks = PerDeviceTensor(np.cumsum([0, *map(len, chunks)])[:-1])
        self._sizes = PerDeviceTensor(np.array(sizes, np.float32).clip(1)[:, None])

    def add(self, values: Tensor) -> None:
        """Pool the next layer's [row, column] values."""
        device = values.device
        if self._empty.all():
            means = values.new_zeros(len(self._empty), values.shape[1]).float()
        else:
            means = F.embedding_bag(self._rows.on(device), values.float(), self._chunk_starts.on(device), mode="sum")
            if len(means) > len(self._empty):  # some bag has several chunks
                chunks = torch.arange(len(means), device=device)
                means = F.embedding_bag(chunks, means, self._first_chunks.on(device), mode="sum")
            means /= self._sizes.on(device)
        self._layers.append(self._forward.to_host(means))

    def collect(self, layers: int = 1) -> list[Pooled]:
        """Each trace's pools. An empty span is NaN."""
        shapes = [layer.shape for layer in self._layers]
        self._forward.require(len(shapes) == layers and len(set(shapes)) == 1, self._signal)
        pooled = np.stack([layer.numpy() for layer in self._layers])
        self._layers.clear()
        pooled[:, self._empty] = np.nan
        return [{pool: pooled[:, bags] for pool, bags in trace.items()} for trace in self._bags]


def _dispatch(observers: Sequence[tuple[int, Observe]], call: AttentionRows) -> None:
    for layer, observe in observers:
        if layer == call.layer:
            observe(call)
