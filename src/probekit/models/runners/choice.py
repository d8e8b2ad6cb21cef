"""Choosing a runner as a model loads, by comparing a few tokens with the model's own plain forward pass.

A comparison this short cannot show what happens past a window. That is left to the masks, which are read at far
positions, and to the tests, which run every type with small windows.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probekit.core.errors import ProbekitError
from probekit.models.architectures import NO_SWITCH, UNPADDED, rope_switch
from probekit.models.checkpoints import Checkpoint
from probekit.models.devices import raise_if_from_device
from probekit.models.parts import Parts
from probekit.models.runners.base import Runner, TokenIds
from probekit.models.runners.packed import PackedRunner
from probekit.models.runners.stock import Decoding, StockRunner
from probekit.models.structure import uses_attention_interface

_TEXTS = (
    "Ann has 3 apples and buys 4 more, so she now has 7 apples.",
    "The capital of France is Paris, on the river Seine.",
)
_TOKENS, _STEPS = 10, 3
MODEL_ERRORS = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)  # from a model's own code
_FASTEST_FIRST = [Decoding(rows, True, told) for rows in ("padded", "equal", "single") for told in (True, False)]
_SLOWER = {
    "equal": "Only prompts of equal length are sampled together, since padding would change its values.",
    "single": "It samples one response at a time, since its cache is not right with more.",
}


@dataclass(frozen=True)
class _Reference:
    parts: Parts
    rows: list[TokenIds]
    logits: list[Tensor]  # the model's own, for each row by itself
    exact: bool

    def replays(self, runner: Runner, lengths: Sequence[int]) -> bool:
        def run() -> list[Tensor]:
            traces = [np.array(row[:length]) for row, length in zip(self.rows, lengths, strict=False)]
            layout = runner.lay_out([(ids[:2], ids[2:]) for ids in traces])
            logits = self.parts.logits(runner.replay(layout))
            return [logits[torch.from_numpy(slots)] for slots in layout.slots]

        return self._agrees(run, [logits[:length] for logits, length in zip(self.logits, lengths, strict=False)])

    def samples(self, runner: StockRunner) -> bool:
        """With a prompt that repeats and a row that leaves, as in real sampling."""
        rows = [0] if runner.decoding.rows == "single" else [1, 0, 1]
        start = {0: _TOKENS - _STEPS, 1: 2 if runner.decoding.rows == "padded" else _TOKENS - _STEPS}

        def run() -> list[Tensor]:
            going = rows
            past, _ = runner.prefill([self.rows[row][: start[row]] for row in going], _STEPS)
            states = []
            for step in range(_STEPS):
                ids = torch.tensor([[self.rows[row][start[row] + step]] for row in going])
                states.append(runner.extend(past, ids)[-2:, 0])
                if len(going) > 2:
                    going = [going[place] for place in past.drop([0])]
            return list(self.parts.logits(torch.stack(states, dim=1)))

        return self._agrees(run, [self.logits[row][start[row] :][:_STEPS] for row in rows[-2:]])

    def takes_runs(self, runner: StockRunner) -> bool:
        """Several tokens at once, after a copy of a cache and then after the cache itself."""
        ids, start = torch.tensor(self.rows[:1]), _TOKENS - 2 * _STEPS

        def run() -> list[Tensor]:
            past = runner.empty_cache(_TOKENS)
            runner.extend(past, ids[:, :start])
            return [self.parts.logits(runner.extend(each, ids[:, start:])[0]) for each in (copy.deepcopy(past), past)]

        with suppress(AssertionError):
            return runner.decoding.cached and self._agrees(run, [self.logits[0][start:]] * 2)
        return False

    def _agrees(self, run: Callable[[], Sequence[Tensor]], expected: Sequence[Tensor]) -> bool:
        """Whether each of the [token, vocab] logits that `run` gives is as expected. A model may also raise."""
        try:
            return all(logits_agree(found, wanted, self.exact) for found, wanted in zip(run(), expected, strict=True))
        except MODEL_ERRORS as error:
            raise_if_from_device(error)
            return False


def logits_agree(found: Tensor, expected: Tensor, exact: bool) -> bool:
    """Unless the model is `exact`, rounding may send a token to another expert, so the median token counts."""
    found, expected = (each.float().log_softmax(-1).clamp(min=-1e3).cpu() for each in (found, expected))
    errors = (found - expected).std(-1) / expected.std(-1)
    return bool(errors.max() <= 1e-3 if exact else errors.median() <= 5e-2)


@torch.no_grad()
def choose_runner(parts: Parts, checkpoint: Checkpoint, may_pack: bool, exact: bool, batch_tokens: int) -> Runner:
    """A model is `exact` if it computes in float32 throughout."""
    name, reference = checkpoint.name, _plain_pass(parts, checkpoint, exact)
    modules = map(parts.network.get_submodule, parts.structure.attention)
    if all(map(uses_attention_interface, modules)):
        stock = StockRunner(parts, batch_tokens, in_blocks=True)
        stock.query_block, stock.masks = 4, {}
        if reference.replays(stock, [_TOKENS]):
            packed = _packed(reference, stock, checkpoint.context_length) if may_pack else None
            return packed or _fastest(reference, StockRunner(parts, batch_tokens, in_blocks=True), name)
    stock = StockRunner(parts, batch_tokens, in_blocks=False)
    if not reference.replays(stock, [_TOKENS]):
        raise _refusal(name, "its logits do not follow from its decoder's last states, token by token")
    return _fastest(reference, stock, name)


def _plain_pass(parts: Parts, checkpoint: Checkpoint, exact: bool) -> _Reference:
    name, tokenizer, vocab = checkpoint.name, checkpoint.tokenizer, parts.tables[0].weight.shape[0]
    rows = [tuple(np.resize(tokenizer.encode(text), _TOKENS) % vocab) for text in _TEXTS]
    parts.use_attention("eager")
    outputs: list[Any] = []
    try:
        with parts.decoder.register_forward_hook(lambda _, __, output: outputs.append(output)):
            ids = [torch.tensor([row], device=parts.device) for row in rows]
            logits = [parts.network(input_ids=each, use_cache=False, return_dict=True).logits[0] for each in ids]
        parts.find_head(outputs[0])
    except MODEL_ERRORS as error:
        raise_if_from_device(error)
        raise _refusal(name, f"its own forward pass fails on plain token ids, with {error!r:.200}") from error
    dtype = parts.tables[0].weight.dtype
    if not all(each.softmax(-1).isfinite().all() for each in logits):
        raise ProbekitError(
            f"{name} gave logits that are not finite in {str(dtype).removeprefix('torch.')}. "
            "Use --dtype bfloat16 or float32, or check the checkpoint."
        )
    return _Reference(parts, rows, logits, exact)


def _packed(reference: _Reference, stock: StockRunner, context_length: int) -> PackedRunner | None:
    masks = stock.masks or {}
    if sorted(masks) != list(range(len(reference.parts.structure.blocks))):
        return None
    try:
        windows = {mask: mask.window(context_length) for mask in set(masks.values())}
    except MODEL_ERRORS as error:
        raise_if_from_device(error)
        return None
    packed = PackedRunner(reference.parts, stock.batch_tokens, {layer: windows[mask] for layer, mask in masks.items()})
    return packed if reference.replays(packed, [_TOKENS, _TOKENS - _STEPS]) else None


def _fastest(reference: _Reference, runner: StockRunner, name: str) -> StockRunner:
    """The runner, with the fastest ways to replay and to sample that are right on this model."""
    if not reference.replays(runner, [_TOKENS // 2]):
        raise _refusal(name, "its values at a token depend on later tokens, so it is not causal")
    runner.shares_passes = runner.in_blocks and reference.replays(runner, [_TOKENS, _TOKENS - _STEPS])
    config, notes = runner.parts.decoder.config, []
    unpadded = rope_switch(config) < NO_SWITCH or config.model_type in UNPADDED
    ways = [way for way in _FASTEST_FIRST if not (unpadded and way.rows == "padded")]
    ways += [Decoding("equal" if runner.shares_passes else "single", False, False)]
    runner.decoding = next(filter(partial(_samples, reference, runner), ways), ways[-1])
    if not runner.decoding.cached:
        notes.append("It has no cache that agrees with its forward pass, so each new token costs a whole pass.")
    elif runner.decoding.rows in _SLOWER:
        notes.append(_SLOWER[runner.decoding.rows])
    if not runner.in_blocks and runner.parts.structure.attention:
        notes.append(
            "Its own code builds whole attention matrices, so memory grows with the square of a trace's length."
        )
    runner.notes, runner.takes_runs = notes, cache(partial(reference.takes_runs, runner))
    return runner


def _samples(reference: _Reference, runner: StockRunner, decoding: Decoding) -> bool:
    runner.decoding = decoding
    return reference.samples(runner)


def _refusal(name: str, cause: str) -> ProbekitError:
    return ProbekitError(
        f"{name} cannot be read: {cause}. Choose a causal language model, or another checkpoint of it."
    )
