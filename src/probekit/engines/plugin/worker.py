"""Telling which sequence each line of projected values belongs to, and handing them over."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from probekit.engines.plugin.model import Latest

SEQUENCE = "probekit_sequence"  # in a request's `extra_args`


class _Copy(NamedTuple):
    owners: Sequence[int | None]
    projected: Tensor
    done: Any  # an event, on an accelerator


_copies: deque[_Copy] = deque()


def sequence_of(sampling: Any) -> int | None:
    """None for the requests with which vLLM warms up."""
    return (sampling.extra_args or {}).get(SEQUENCE)


def keep_projected(owners: Sequence[int | None]) -> None:
    """Start their copy to the host. Nothing waits for it."""
    if any(owner is not None for owner in owners):
        projected = Latest.projected.to("cpu", non_blocking=True)
        done = None if Latest.projected.is_cpu else torch.accelerator.current_stream().record_event()
        _copies.append(_Copy(owners, projected, done))


class ProjectionProcessor(LogitsProcessor):
    """For vLLM's V2 model runner. It changes no logit."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._owners: dict[int, int | None] = {}  # by slot

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._owners[req_idx] = sequence_of(sampling_params)
        return True  # or it would not be called

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        keep_projected(list(map(self._owners.get, ctx.idx_mapping_np.tolist())))
        return logits


class ProjectionExtension:
    def probekit_projected(self) -> list[tuple[Sequence[int | None], bytes]]:
        """Those that have arrived. A token's values are copied before the token is, so they are never the later."""
        arrived = []
        while _copies and (_copies[0].done is None or _copies[0].done.query()):
            owners, projected, _ = _copies.popleft()
            arrived.append((owners, projected.numpy().tobytes()))
        return arrived
