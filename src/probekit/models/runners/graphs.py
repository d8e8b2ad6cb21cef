"""Sampling steps as CUDA graphs.

A step is thousands of small kernels, and Python takes longer to launch them than a GPU takes to run them. So they are
recorded once and replayed. The recording breaks at each call of attention and at each hooked module. Those run in
Python between the graphs, so the cache may have any shape, and hooks work as they always do.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from probekit.models.devices import without_cudnn_attention
from probekit.models.runners.attention import Attend

Decode = Callable[[Tensor, Tensor, Attend], Tensor]  # from [row, token] ids and positions to the last states
_KEPT = 8  # recordings, each of which holds one step's queries and keys
_LEAST_ROWS = 8


class StepGraphs:
    def __init__(self, decoder: nn.Module, decode: Decode, device: torch.device) -> None:
        self._modules = list(decoder.modules())
        self._recording = lru_cache(_KEPT)(partial(_record, decode, Recorder(device)))

    def step(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor | None:
        """The states of one token in each row, or None if such a step cannot be recorded."""
        if any(module._forward_pre_hooks or module._forward_hooks_with_kwargs for module in self._modules):
            return None
        hooked = tuple(module for module in self._modules if module._forward_hooks)
        recording = self._recording(padded_rows(len(ids)), hooked)
        return recording.replay(ids, positions, attend) if recording else None


def padded_rows(rows: int) -> int:
    """Four sizes in each doubling, so that a batch seldom needs a new recording as its rows come and go."""
    unit = max(_LEAST_ROWS, 2 ** (rows.bit_length() - 3))
    return -(-rows // unit) * unit


class Recorder:
    """All that is particular to CUDA."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, torch.cuda.Stream(device)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """The graphs that are made in the block share their memory, so they must be replayed in order."""
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # it cannot be done during a capture, even if memory runs out
        self._pool = torch.cuda.graph_pool_handle()
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize(self.device)

    def makes_host_wait(self, work: Callable[[], object]) -> bool:
        """As choosing experts or rescaling rotary frequencies may. A graph cannot hold that."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        except RuntimeError as error:
            if "synchronizing CUDA operation" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        return False

    def begin(self) -> None:
        self._graph: torch.cuda.CUDAGraph | None = torch.cuda.CUDAGraph()
        with torch.inference_mode(False):  # it makes tensors that the user's own captures would have to change
            self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def end(self) -> Callable[[], None]:
        graph, self._graph = self._graph, None
        assert graph
        graph.capture_end()
        return graph.replay


class _Recording:
    def __init__(self, decode: Decode, recorder: Recorder, rows: int) -> None:
        self._decode, self._recorder = decode, recorder
        self._ids, self._positions = torch.zeros(2, rows, 1, dtype=torch.long, device=recorder.device)
        self._attended: dict[tuple[int, ...], Tensor] = {}  # the layers of one shape take turns with a buffer
        self._graphs: list[Callable[[], None]] = []
        self._breaks: list[Callable[[int, Attend], None]] = []  # what runs after each graph but the last

    def warm_up(self, hooked: Sequence[nn.Module]) -> bool:
        """Run a step that changes nothing, and say whether it can be recorded."""
        shapes: list[tuple[int, ...]] = []
        with _hooks_replaced(hooked, lambda _, __, output: shapes.append(tree_leaves(output)[0].shape[:1])):
            waits = self._recorder.makes_host_wait(partial(self._decode, self._ids, self._positions, self._buffer))
        return not waits and set(shapes) <= {self._ids.shape[:1]}  # or the padding could not be hidden from a hook

    def record(self, hooked: Sequence[nn.Module]) -> None:
        with _hooks_replaced(hooked, self._break_for_hooks):
            self._recorder.begin()
            try:
                self._states = self._decode(self._ids, self._positions, self._break_for_attention)
            finally:
                self._graphs.append(self._recorder.end())

    @without_cudnn_attention()
    def replay(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        rows = len(ids)
        self._ids[:rows], self._positions[:rows] = ids, positions
        for graph, run in zip(self._graphs, self._breaks, strict=False):
            graph()
            run(rows, attend)
        self._graphs[-1]()
        return self._states[:rows].clone()

    def _buffer(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        shape = (*query.shape[:3], value.shape[3])
        if shape not in self._attended:
            self._attended[shape] = value.new_zeros(shape)
        return self._attended[shape]

    def _break_for_attention(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: Any) -> Tensor:
        output = self._buffer(module, query, key, value, options)
        options = {name: option for name, option in options.items() if name != "attend"}  # it would make a cycle

        def run(rows: int, attend: Attend) -> None:
            output[:rows] = attend(module, query[:rows], key[:rows], value[:rows], options)

        self._break(run)
        return output

    def _break_for_hooks(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        output, padded = tree_map_only(Tensor, torch.clone, output), self._ids.shape[:1]  # a hook may replace it

        def run(rows: int, _: Attend) -> None:
            given, own = tree_map_only(Tensor, lambda t: t[:rows] if t.shape[:1] == padded else t, (inputs, output))
            for hook in list(module._forward_hooks.values()):
                replaced = hook(module, given, own)
                for old, new in zip(tree_leaves(own), tree_leaves(replaced), strict=False):
                    if new is not None and new is not old:
                        old.copy_(new)

        self._break(run)
        return output

    def _break(self, run: Callable[[int, Attend], None]) -> None:
        self._graphs.append(self._recorder.end())
        self._breaks.append(run)
        self._recorder.begin()


def _record(decode: Decode, recorder: Recorder, rows: int, hooked: Sequence[nn.Module]) -> _Recording | None:
    recording = _Recording(decode, recorder, rows)
    with recorder.recording():
        if not recording.warm_up(hooked):
            return None
        recording.record(hooked)
    return recording


@contextmanager
def _hooks_replaced(modules: Sequence[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as restore:
        for module in modules:
            restore.callback(setattr, module, "_forward_hooks", module._forward_hooks)
            module._forward_hooks = {0: hook}
        yield
