"""The log-probabilities that a request asks of our own sampler. They are the model's, before any sampling option."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from probekit.core.vocabulary import CHOSEN_COLUMN
from probekit.engines.interface import TokenLogprobs
from probekit.engines.scheduling import SequenceState
from probekit.models.logits import summarise_logits
from probekit.models.model import Model
from probekit.models.signals.topk import topk_signal


def list_prompts(model: Model, rows: Sequence[SequenceState]) -> None:
    """A prefill keeps only a prompt's last state, so this takes a pass of its own."""
    for row in rows:
        if row.request.with_prompt_logprobs and not row.listed:
            ids = np.array(row.request.prompt_ids)
            layout = model.runner.lay_out([(ids[:1], ids[1:])])
            states = model.runner.replay(layout)[layout.slots[0][:-1].tolist()]
            chosen = torch.tensor(ids[1:], device=states.device)
            places = [(row, position) for position in range(1, len(ids))]
            _keep(places, chosen, *topk_signal(model, states, chosen))


def list_drawn(rows: Sequence[SequenceState], ahead: int, logits: Tensor, chosen: Tensor) -> None:
    """Each row has drawn `ahead` tokens before these that it has yet to accept."""
    if asking := [index for index, row in enumerate(rows) if row.top_logprobs is not None]:
        places = [(rows[index], rows[index].length + ahead) for index in asking]
        _keep(places, chosen[asking], *summarise_logits(logits[asking], chosen[asking]))


def _keep(places: Sequence[tuple[SequenceState, int]], chosen: Tensor, values: Tensor, top_ids: Tensor) -> None:
    for (row, position), token, own, ids in zip(
        places, chosen.tolist(), values.tolist(), top_ids.tolist(), strict=True
    ):
        top = list(zip(ids[: row.top_logprobs], own, strict=False))
        row.listed[position] = TokenLogprobs(token, own[CHOSEN_COLUMN], top)
