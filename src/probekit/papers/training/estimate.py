"""The memory that one process needs while it trains."""

from dataclasses import dataclass

from probekit.models.devices import total_memory
from probekit.models.model import Model
from probekit.models.sizes import Sizes

VLLM_SHARE = 0.3  # of each GPU, for vLLM's weights and cache


@dataclass(frozen=True)
class TrainingMemory:
    model: Model
    lora: bool
    shards: int  # 1 without FSDP

    @property
    def float32_bytes(self) -> int:
        return self.model.weight_bytes * 4 // self.model.dtype.itemsize

    def state_bytes(self, has_reference: bool) -> int:
        """Full tuning holds float32 weights, gradients and two moments. A sharded reference is whole while it runs."""
        if self.lora:
            return self.model.weight_bytes // self.shards
        gathered = self.model.weight_bytes * (has_reference and self.shards > 1)
        return (4 + has_reference) * self.float32_bytes // self.shards + gathered

    def sampler_bytes(self, on_vllm: bool, reads_model: bool) -> int:
        model = self.model
        if not on_vllm:
            return model.weight_bytes
        own = model.weight_bytes if model.device.type == "cpu" else int(VLLM_SHARE * total_memory(model.device))
        return own + model.weight_bytes * reads_model

    def activation_bytes(self, tokens: int) -> int:
        """Of one backward pass. A GPU keeps only each block's input, and works the rest out again."""
        model, sizes = self.model, self.model.sizes
        block = _kept_by_block(sizes, model.dtype.itemsize)
        blocks = model.layers * block if model.device.type == "cpu" else model.layers * sizes.hidden * 4 + 2 * block
        return tokens * (blocks + 3 * 4 * model.config.vocab_size)  # the logits, their softmax and its gradient


def _kept_by_block(sizes: Sizes, itemsize: int) -> int:
    """For a token: the two norms' values, in float32; attention's inputs and output; and the MLP's neurons."""
    return 4 * 4 * sizes.hidden + itemsize * (6 * sizes.hidden + 4 * sizes.neurons)
