"""The `topk` signal: the head of each next-token distribution, and the confidence that follows from it."""

import numpy as np
import torch
from torch import Tensor

from probekit.core.vocabulary import CHOSEN_COLUMN, TOP_K
from probekit.models.devices import PerDeviceTensor
from probekit.models.logits import summarise_logits
from probekit.models.model import Model
from probekit.models.signals.base import Collect, Cost, Lengths, Signal
from probekit.models.signals.forward import ForwardPass, Pooled, Pooler
from probekit.models.signals.options import SignalOptions
from probekit.models.signals.plain import PlainPass
from probekit.models.signals.spans import Spans
from probekit.store.layout import Grid


class TopK(Signal):
    """A token's values are those of the distribution that it was drawn from."""

    name = "topk"
    is_live = True
    checked_pools = ("tokens",)

    def width(self, model: Model) -> int:
        return TOP_K + 2

    def pools(self, options: SignalOptions) -> tuple[str, ...]:
        return (*options.pool, "tokens")

    def positions(self, trace: Spans, pool: str | None) -> np.ndarray:
        positions = super().positions(trace, pool)
        return positions[positions >= 1]  # the very first token was drawn from nothing

    def capture(self, forward: ForwardPass, grid: Grid) -> Collect:
        drawn_at, chosen, rows, responses = [], [], [], []
        count = 0
        for trace, slots in zip(forward.traces, forward.layout.slots, strict=True):
            read_at = np.union1d(self.positions(trace, "prompt"), self.positions(trace, "tokens"))
            drawn_at.append(slots[read_at - 1])
            chosen.append(np.concatenate([trace.prompt, trace.response])[read_at])
            rows.append({pool: np.searchsorted(read_at, self.positions(trace, pool)) + count for pool in grid.pools})
            count += len(read_at)
            responses.append(slice(count - len(trace.positions("tokens")), count))
        pooler, top_ids = Pooler(forward, self.name, rows), list[Tensor]()

        def read(states: Tensor) -> None:
            places, targets = (PerDeviceTensor(np.concatenate(each)).on(states.device) for each in (drawn_at, chosen))
            values, ids = topk_signal(forward.model, states[places], targets)
            pooler.add(values)
            top_ids.append(forward.to_host(ids.int()))

        def collect() -> list[Pooled]:
            pooled = pooler.collect()
            if "tokens" in grid.pools:
                for values, response in zip(pooled, responses, strict=True):
                    values["ids"] = top_ids[0][response].numpy()[None]
            return pooled

        forward.on_states.append(read)
        return collect

    def sequences(self, values: Pooled, grid: Grid) -> dict[str, np.ndarray]:
        sequences = super().sequences(values, grid)
        if "tokens" in grid.pools:
            sequences["confidence"] = -sequences["topk.tokens"][:, :TOP_K].mean(1)
        return sequences

    def cost(self, model: Model, grid: Grid, lengths: Lengths, batch_tokens: int) -> Cost:
        cost = super().cost(model, grid, lengths, batch_tokens)
        if "tokens" not in grid.pools:
            return cost
        return Cost(cost.values + (TOP_K + 1) * int(lengths.response.sum()), cost.arrays + 2)  # ids and confidence

    def beside_plain(self, values: Pooled, plain: PlainPass) -> tuple[np.ndarray, np.ndarray]:
        """The chosen tokens' log-probabilities count as one vector, since one of them may be close to 0."""
        expected = plain.logprobs[np.arange(len(plain.logprobs)), plain.trace.response]
        return values["tokens"][:, None, :, CHOSEN_COLUMN], expected[None, None]


def topk_signal(model: Model, hidden: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """[token, 22] values and [token, 20] ids, from the [token, hidden] states that `chosen` were drawn from.

    The output head runs on a slice of tokens at a time, so no [token, vocab] tensor exists.
    """
    slices = zip(hidden.split(model.head_tokens), chosen.split(model.head_tokens), strict=True)
    values, top_ids = zip(*(summarise_logits(model.logits(states), ids) for states, ids in slices), strict=True)
    return torch.cat(values), torch.cat(top_ids)
