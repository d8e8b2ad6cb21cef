"""A loaded network: the way in through its embeddings, and the way out through its head."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from probekit.models.architectures import setting
from probekit.models.structure import Structure


class Parts:
    """The parts of a loaded network."""

    def __init__(self, network: Any, structure: Structure) -> None:
        self.network, self.structure = network, structure
        self.decoder = network.get_submodule(structure.decoder)
        # That check makes the host wait for the GPU, and no padding that goes without a mask is ever attended to.
        self.decoder.warn_if_padding_and_no_attention_mask = lambda *_: None
        self.head = network.get_output_embeddings()
        in_float32 = self.head.weight.dtype == torch.float32  # some half-precision models keep their head so
        embedded = self.tables[0](torch.zeros(1, 1, dtype=torch.long, device=self.device))  # maybe wider than its table
        self._dtype = torch.float32 if in_float32 else embedded.dtype
        self._template: Any = None  # an output of the decoder, if the head does more than project and cap
        self._cap = setting(self.decoder.config, "final_logit_softcapping")

    @property
    def blocks(self) -> list[Any]:
        return [self.network.get_submodule(path) for path in self.structure.blocks]

    @property
    def tables(self) -> list[Any]:
        return [self.network.get_submodule(path) for path in self.structure.embeddings]

    @property
    def device(self) -> torch.device:
        return self.tables[0].weight.device

    @property
    def returns_weights_on_request(self) -> bool:
        """Older attention layers do. Newer ones return their weights without being asked."""
        return "output_attentions" in inspect.signature(self.network.forward).parameters

    def use_attention(self, implementation: str) -> None:
        configs = (module.config for module in self.decoder.modules() if hasattr(module, "config"))
        for config in {id(each): each for each in configs if hasattr(each, "_attn_implementation")}.values():
            config._attn_implementation = implementation

    def embed(self, ids: Tensor) -> Tensor:
        """[..., width]: what the tables give for these ids, side by side. Gemma 4 has a second, for every layer."""
        return torch.cat([table(ids.to(table.weight.device)).to(self.device) for table in self.tables], dim=-1)

    @contextmanager
    def embedded_as(self, embeddings: Tensor | None) -> Iterator[None]:
        """Within the block, the tables give these values in place of their own. Not every model takes embeddings."""
        with ExitStack() as handles:
            if embeddings is not None:
                tables = self.tables
                for table, values in zip(
                    tables, embeddings.split([t.weight.shape[1] for t in tables], -1), strict=True
                ):
                    handles.enter_context(table.register_forward_hook(partial(_replaced, values)))
            yield

    def decode(self, **inputs: Any) -> Any:
        """The decoder's output in the network's own forward pass, which ends there."""
        outputs = []

        def stop(_: object, __: object, output: Any) -> None:
            outputs.append(output)
            raise _Decoded

        with self.decoder.register_forward_hook(stop), suppress(_Decoded):
            self.network(**inputs, return_dict=True)
        return outputs[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., vocab] float32 logits, as the model's own forward pass gives them."""
        if self._template is not None:
            return self._through_network(hidden)
        logits = self.head(hidden.to(self._dtype)).float()  # Mamba's states are float32 in any model
        return logits if self._cap is None else torch.tanh(logits / self._cap) * self._cap

    def find_head(self, output: Any) -> None:
        """Use the projection alone only if that is exactly what follows this output of the decoder."""
        states = output[0].flatten(0, 1)[:2] * output[0].new_tensor([[1], [64]])  # large enough to meet any cap
        self._template = None
        direct = self.logits(states) if self.head.weight.shape[-1] == states.shape[-1] else None
        self._template = output
        if direct is not None and torch.equal(direct.cpu(), self.logits(states).cpu()):
            self._template = None

    def _through_network(self, hidden: Tensor) -> Tensor:
        """The network's own forward pass, with a decoder that gives these states at once."""
        output = copy.copy(self._template)
        output[next(iter(output))] = hidden.reshape(1, -1, *hidden.shape[-1:])
        ids = torch.zeros(output[0].shape[:2], dtype=torch.long, device=self.device)
        with (
            patch.object(self.decoder, "forward", lambda *_, **__: output),  # setting it back would leave a cycle
            self.head.register_forward_hook(lambda _, __, logits: logits.float()),  # before any scale or cap
        ):
            logits = self.network(input_ids=ids, use_cache=False, return_dict=True).logits
        return logits.float().view(*hidden.shape[:-1], -1)


class _Decoded(Exception):
    pass


def _replaced(values: Tensor, _: object, __: object, output: Tensor) -> Tensor:
    return values.to(output).view_as(output).clone()  # some models scale it in place
