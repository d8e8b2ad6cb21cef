"""What the two runners share: one interface, the way into a network, and the way out through its head."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from probekit.models.architectures import setting
from probekit.models.attention import Observe
from probekit.models.structure import Structure

TokenIds = tuple[int, ...]


class Layout(Protocol):
    """The tokens of a batch of traces, as one pass takes them."""

    slots: list[np.ndarray]  # for each trace, where each of its positions is among the tokens of the pass
    size: int


class Cache(Protocol):
    """Rows are padded on the left, so that every row writes its next token to one column."""

    @property
    def length(self) -> int: ...

    @property
    def tokens(self) -> int:
        """That it has memory for, over all rows and with their padding."""

    @property
    def positions(self) -> Tensor:
        """[row, column], and negative in each row's padding."""

    def drop(self, finished: list[int]) -> list[int]:
        """Remove these rows, and return each remaining row's old index."""


class StopForward(Exception):
    """The rest of the forward pass is not needed."""


class Parts:
    """The parts of a loaded network."""

    def __init__(self, network: Any, structure: Structure) -> None:
        self.network, self.structure = network, structure
        self.decoder = network.get_submodule(structure.decoder)
        # That check makes the host wait for the GPU, and no padding that goes without a mask is ever attended to.
        self.decoder.warn_if_padding_and_no_attention_mask = lambda *_: None
        self.head = network.get_output_embeddings()
        in_float32 = self.head.weight.dtype == torch.float32  # some half-precision models keep their head so
        self._dtype = torch.float32 if in_float32 else self.tables[0].weight.dtype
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
            return self._own_logits(hidden)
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

    def _own_logits(self, hidden: Tensor) -> Tensor:
        """The network's own forward pass, with a decoder that gives these states at once."""
        output = copy.copy(self._template)
        output[next(iter(output))] = hidden.reshape(1, -1, *hidden.shape[-1:])
        ids = torch.zeros(output[0].shape[:2], dtype=torch.long, device=self.device)
        own, self.decoder.forward = self.decoder.forward, lambda *_, **__: output
        try:
            with self.head.register_forward_hook(lambda _, __, logits: logits.float()):  # before any scale or cap
                logits = self.network(input_ids=ids, use_cache=False, return_dict=True).logits
        finally:
            self.decoder.forward = own
        return logits.float().view(*hidden.shape[:-1], -1)


class Runner(ABC):
    """A way to run tokens through a network. States are those that the decoder gives to the head."""

    name: str
    can_join = False  # whether new rows may join those in a cache
    notes: Sequence[str] = ()  # what the user should know of its limits on this model

    def __init__(self, parts: Parts, batch_tokens: int) -> None:
        self.parts, self.batch_tokens = parts, batch_tokens

    def passes(self, lengths: Sequence[int]) -> list[list[int]]:
        """The traces of these lengths, by index, in groups that may share a pass."""
        return [list(range(len(lengths)))]

    def read_prefix(self, ids: np.ndarray) -> Cache | None:
        """A cache of the tokens that many traces begin with, if this runner can lay them out after one."""
        return None

    @abstractmethod
    def lay_out(self, traces: Sequence[tuple[np.ndarray, np.ndarray]], prefix: Any = None) -> Layout:
        """`traces` holds the whole prompt ids and response ids of each. `prefix` is from `read_prefix`."""

    @abstractmethod
    def replay(self, layout: Any, observe: Observe | None = None) -> Tensor:
        """[token, hidden] states."""

    def sampled_together(self, prompts: Sequence[TokenIds]) -> list[int]:
        """The indices of the prompts that can be in a batch with the first."""
        return list(range(len(prompts)))

    @abstractmethod
    def prefill(self, prompts: list[TokenIds], max_new_tokens: int) -> tuple[Cache, Tensor]:
        """A cache of the prompts, and the [row, hidden] state at each one's last token."""

    def join(self, cache: Any, new: Any) -> Cache:
        raise NotImplementedError

    @abstractmethod
    def empty_cache(self, max_new_tokens: int) -> Cache:
        """For one row."""

    @abstractmethod
    def most_tokens(self, cache: Any) -> int:
        """How many tokens `extend` may add to this cache at once, if it has one row."""

    @abstractmethod
    def extend(self, cache: Any, ids: Tensor, observe: Observe | None = None) -> Tensor:
        """[row, token, hidden] states of ids that follow those in the cache, and join it.

        The pass may hold earlier tokens too, so hooks and `observe` must take the last ones.
        """


TRIAL_ERRORS = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)


def passes_trial(run: Callable[[], Sequence[Tensor]], expected: Sequence[Tensor], exact: bool) -> bool:
    """Whether each of the [token, vocab] logits that `run` gives is as expected. A model may also raise."""
    try:
        return all(logits_agree(found, wanted, exact) for found, wanted in zip(run(), expected, strict=True))
    except torch.OutOfMemoryError:
        raise
    except TRIAL_ERRORS:
        return False


def logits_agree(found: Tensor, expected: Tensor, exact: bool) -> bool:
    """Unless the model is `exact`, rounding may send a token to another expert, so the median token counts."""
    found, expected = (each.float().log_softmax(-1).clamp(min=-1e3).cpu() for each in (found, expected))
    errors = (found - expected).std(-1) / expected.std(-1)
    return bool(errors.max() <= 1e-3 if exact else errors.median() <= 5e-2)


class _Decoded(Exception):
    pass


def _replaced(values: Tensor, _: object, __: object, output: Tensor) -> Tensor:
    return values.to(output).view_as(output).clone()  # some models scale it in place
