"""Telling which sequence each line of projected values belongs to, and handing them over."""

from functools import cache
from typing import Any

from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from probekit.engines.plugin.model import Latest
from probekit.engines.plugin.pipe import Owners, Sender

SEQUENCE = "probekit_sequence"  # in a request's `extra_args`
_sender = cache(Sender)


def sequence_of(sampling: Any) -> int | None:
    """None for the requests with which vLLM warms up."""
    return (sampling.extra_args or {}).get(SEQUENCE)


def send_projected(owners: Owners) -> None:
    if get_tensor_model_parallel_rank() == 0 and any(owner is not None for owner in owners):
        _sender().send(owners, Latest.projected)


class ProjectionProcessor(LogitsProcessor):
    """For vLLM's V2 model runner. It changes no logit."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._owners: dict[int, int | None] = {}  # by slot

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._owners[req_idx] = sequence_of(sampling_params)
        return True  # or it would not be called

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        send_projected(list(map(self._owners.get, ctx.idx_mapping_np.tolist())))
        return logits
