"""vLLM's model, with an observer's projections on its modules.

Their values leave the model as extra columns of its final states. vLLM picks the states that it samples from, and with
them exactly one line of values for each token that it draws, however it batches, chunks, caches and preempts.
"""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from probekit.engines.plugin.messages import FOLDER, PROJECTIONS, SETUP, parse_setup
from probekit.engines.plugin.projections import Projections
from probekit.models.logits import summarise_logits

LOAD_FORMAT = "probekit"
_ALIGNMENT = 8  # columns, so that each state still starts where fast kernels want it to


class Latest:
    projected: Tensor  # [row, column], for the logits that were computed last. The first column is the position


@register_model_loader(LOAD_FORMAT)
class ProbeLoader(DefaultModelLoader):
    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="safetensors"))

    def load_model(self, vllm_config: Any, *arguments: Any, **keywords: Any) -> nn.Module:
        model, folder = super().load_model(vllm_config, *arguments, **keywords), Path(os.environ[FOLDER])
        setup, device = parse_setup((folder / SETUP).read_text()), next(model.parameters()).device
        tensors = load_file(folder / PROJECTIONS, str(device))
        captured = vllm_config.compilation_config.max_cudagraph_capture_size or 0
        most = max(vllm_config.scheduler_config.max_num_batched_tokens, captured)
        is_split = vllm_config.parallel_config.tensor_parallel_size > 1
        projections = Projections(most, device, partial(tensor_model_parallel_all_gather, dim=0) if is_split else None)
        for index, hook in enumerate(setup.hooks):
            block = _blocks(model, setup.layers)[hook.layer]
            projections.attach(block, hook, tensors[f"{index}.centre"], tensors[f"{index}.matrix"])
        model.__class__ = _with_projections(type(model), projections, setup.gives_topk)
        return model


def _blocks(model: nn.Module, layers: int) -> nn.ModuleList:
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == layers]
    return max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters()))


def _with_projections(own: Any, projections: Projections, gives_topk: bool) -> type:
    buffers = projections.buffers
    columns = 1 + sum(buffer.shape[1] for buffer in buffers)
    padded = columns + -columns % _ALIGNMENT

    class Probed(own):
        def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
            """The projected values' float32 bits go into the states as they are, whatever the states' type."""
            states = super().__call__(*arguments, **keywords)
            count, positions = len(states), torch.atleast_2d(keywords["positions"])[0, :, None].float()
            padding = positions.expand(-1, padded - columns)
            projected = torch.cat([positions, *(buffer[:count] for buffer in buffers), padding], dim=1)
            return torch.cat([states, projected.view(states.dtype)], dim=1)

        def compute_logits(self, states: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
            start = states.shape[1] - padded * 4 // states.element_size()
            logits = super().compute_logits(states[:, :start].contiguous(), *arguments, **keywords)
            lines = states[:, start:].contiguous().view(torch.float32)
            projected = [lines[:, :1], projections.total(lines[:, 1:columns])]
            if gives_topk and logits is not None and len(logits):  # no token is chosen yet
                summary, _ = summarise_logits(logits.float(), logits.new_zeros(len(logits), dtype=torch.long))
                projected.append(summary)
            Latest.projected = torch.cat(projected, dim=1)
            return logits

    Probed.__name__ = own.__name__
    return Probed
