"""Replaying a sampling step as a CUDA graph. Launching its kernels one by one takes longer than running them."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from probekit.models.model import Model

Step = Callable[..., tuple[Tensor, ...]]


def can_record(model: Model) -> bool:
    """Whether a step stays on one GPU and never waits for it, as experts and dynamic rotary embeddings may."""
    dense = model.architecture.down_projection is not None
    dynamic = "dynamic" in str(getattr(model.config, "rope_parameters", None))
    together = len({weight.device for weight in model.network.parameters()}) == 1
    return model.asynchronous and together and dense and not dynamic


class Recorded:
    """Runs a step plainly the first time that it sees a layout, and from a recording after that.

    While the layout stays the same, so must the shape and address of every tensor that the step reads, other than
    its arguments. Each call overwrites the results of the last.
    """

    def __init__(self, step: Step, layout: Callable[[], Hashable]) -> None:
        self._step, self._layout = step, layout
        self._warmed: Hashable = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._outputs: tuple[Tensor, ...] = ()

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with torch.cuda.device(inputs[0].device):
            if (layout := self._layout()) != self._warmed:
                # The old recording goes first: with it, torch frees the stream's cuBLAS workspace.
                self._warmed, self._graph, self._outputs = layout, None, ()
                with _aside():  # libraries set up for a shape and stream here, which they cannot do while recording
                    return self._step(*inputs)
            self._graph = self._graph or self._record(inputs)
            for kept, given in zip(self._inputs, inputs, strict=True):
                kept.copy_(given)
            self._graph.replay()
        return self._outputs

    def _record(self, inputs: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        torch.cuda.empty_cache()  # torch cannot free memory while it records
        graph, self._inputs = torch.cuda.CUDAGraph(), [torch.empty_like(each) for each in inputs]
        with _aside():
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._outputs = self._step(*self._inputs)
            finally:
                graph.capture_end()
        return graph


@contextmanager
def _aside() -> Iterator[None]:
    """On another stream than the default one, which cannot be recorded, but in order with it."""
    main, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
