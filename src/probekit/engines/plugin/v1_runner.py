"""The logits processor for the V1 model runner, which vLLM 0.35 removed."""

from typing import Any

from torch import Tensor
from vllm.v1.sample.logits_processor import LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from probekit.engines.plugin.worker import send_projected, sequence_of


class ProjectionProcessor(LogitsProcessor):
    def __init__(self, *_: Any, **__: Any) -> None:
        self._owners: dict[int, int] = {}  # by place in the batch

    def is_argmax_invariant(self) -> bool:
        return False  # or greedy batches would skip it

    def update_state(self, batch_update: Any) -> None:
        process_dict_updates(self._owners, batch_update, lambda sampling, *_: sequence_of(sampling))

    def apply(self, logits: Tensor) -> Tensor:
        send_projected(list(map(self._owners.get, range(len(logits)))))
        return logits
