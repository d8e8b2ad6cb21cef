"""Telling whose each reading is, and handing the readings over."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from probekit.engines.plugin.model import Latest

ROW = "probekit_row"  # in a request's `extra_args`


class _Copy(NamedTuple):
    rows: Sequence[int | None]
    readings: Tensor
    done: Any  # an event, on an accelerator


_copies: deque[_Copy] = deque()


def row_of(sampling: Any) -> int | None:
    """None for the requests with which vLLM warms up."""
    return (sampling.extra_args or {}).get(ROW)


def keep_readings(rows: Sequence[int | None]) -> None:
    """Start their copy to the host. Nothing waits for it."""
    if any(row is not None for row in rows):
        readings = Latest.readings.to("cpu", non_blocking=True)
        done = None if Latest.readings.is_cpu else torch.accelerator.current_stream().record_event()
        _copies.append(_Copy(rows, readings, done))


class ReadingProcessor(LogitsProcessor):
    """For vLLM's V2 model runner. It changes no logit."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._rows: dict[int, int | None] = {}  # by slot

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._rows[req_idx] = row_of(sampling_params)
        return True  # or it would not be called

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        keep_readings(list(map(self._rows.get, ctx.idx_mapping_np.tolist())))
        return logits


class ReadingExtension:
    def probekit_readings(self) -> list[tuple[Sequence[int | None], bytes]]:
        """Those that have arrived. A token's reading is copied before the token is, so it is never the later."""
        arrived = []
        while _copies and (_copies[0].done is None or _copies[0].done.query()):
            rows, readings, _ = _copies.popleft()
            arrived.append((rows, readings.numpy().tobytes()))
        return arrived
