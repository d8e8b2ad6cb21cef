"""The memory that tensors take, also on the meta device, where a model of any size costs nothing."""

import weakref

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from probekit.models.model import Model
from probekit.models.parts import Parts
from probekit.models.random_weights import RandomCheckpoint
from probekit.models.runners.packed import PackedRunner

QWEN3_32B = {
    "hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64,
    "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960,
}  # fmt: skip


class TensorMemory(TorchDispatchMode):
    """The bytes in the tensors that were made within the block and are still alive, and their peak."""

    def __init__(self):
        super().__init__()
        self.alive = self.peak = 0
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self._seen.update(each.untyped_storage() for each in tree_leaves(arguments) if torch.is_tensor(each))
        result = function(*arguments, **(keywords or {}))
        for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.alive += size
        self.peak = max(self.peak, self.alive)


def _fused(query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    """On the meta device, torch would take its plain kernel, which holds every score."""
    mask = None if attn_mask is None else torch.zeros_like(attn_mask, dtype=query.dtype)
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(query, key, value, is_causal=is_causal, attn_mask=mask, scale=scale)[0]


def meta_model(folder, monkeypatch, **shape):
    """A bfloat16 Qwen3 with no values, and the budgets that it has on a GPU."""
    monkeypatch.setattr(F, "scaled_dot_product_attention", _fused)
    AutoConfig.for_model("qwen3", **shape).save_pretrained(folder)
    model = Model(RandomCheckpoint(str(folder), None), device="cpu", dtype="bfloat16")
    model.batch_tokens, model.backward_tokens, model.head_tokens = 16384, 4096, 1024
    network = model.checkpoint.skeleton().to(torch.bfloat16).eval().requires_grad_(False)
    model.runner = PackedRunner(Parts(network, model.structure), 16384, dict.fromkeys(range(model.layers)))
    return model
