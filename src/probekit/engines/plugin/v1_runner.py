"""The logits processor for the V1 model runner, which vLLM 0.35 removed."""

from typing import Any

from torch import Tensor
from vllm.v1.sample.logits_processor import LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from probekit.engines.plugin.worker import keep_readings, row_of


class ReadingProcessor(LogitsProcessor):
    def __init__(self, *_: Any, **__: Any) -> None:
        self._rows: dict[int, int] = {}  # by place in the batch

    def is_argmax_invariant(self) -> bool:
        return False  # or greedy batches would skip it

    def update_state(self, batch_update: Any) -> None:
        process_dict_updates(self._rows, batch_update, lambda sampling, *_: row_of(sampling))

    def apply(self, logits: Tensor) -> Tensor:
        keep_readings(list(map(self._rows.get, range(len(logits)))))
        return logits
