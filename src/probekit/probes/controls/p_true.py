"""P(True), after Kadavath et al. (2022): the model is asked whether its response is right."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from probekit.core.cache import Cache
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import PLAIN_TEXT
from probekit.data.prompts import Chat
from probekit.models.extraction.batching import BatchItem, batches
from probekit.models.model import Model
from probekit.models.modes import ThinkingMode
from probekit.models.runtime.workers import InProcess, Workers
from probekit.models.text import encode
from probekit.probes.controls.base import Control, Reading, computed
from probekit.probes.results import P_TRUE
from probekit.store.layout import Entry, Feature
from probekit.store.reader import Store
from probekit.store.settings import differences

OpenWorkers = Callable[[], AbstractContextManager[Workers]]
_OF_A_RESPONSE = "Is your response above correct? Reply with one word: True or False."
_OF_A_TEXT = "\n\nIs the text above correct? Reply with one word: True or False.\nAnswer:"
_REPLY = "probekitreply"


class PTrue(Control):
    """The question follows the very tokens that the probe read, with thinking turned off."""

    name = P_TRUE

    def __init__(self, own_model: OpenWorkers | None, device: str) -> None:
        self._open, self._device, self._stack = own_model, device, ExitStack()
        self._workers: Workers | None = None

    def check(self, stores: Mapping[str, Store], probed: Sequence[Feature]) -> None:
        first, *others = stores.values()
        if not first.has_responses:
            raise ProbekitError(
                f"--p-true asks about a response, and {first.path} holds questions alone. Leave it out."
            )
        if other := next((each for each in others if differences(first.settings, each.settings, ["weights"])), None):
            raise ProbekitError(f"--p-true asks the stores' own model, and {other.path} has another. Leave it out.")
        recipe = self._recipe = first.settings
        self.identity = [recipe["weights"], recipe["dtype"], _OF_A_RESPONSE, _OF_A_TEXT]
        if self._open is None:
            try:
                model = Model(recipe["model"], recipe["revision"], self._device, recipe["dtype"])
            except ProbekitError as error:
                raise ProbekitError(f"--p-true needs the stores' model. Give it with --model. {error}") from None
            self._open, self.weight_bytes = lambda: nullcontext(InProcess(model)), model.weight_bytes
            self._stack.callback(model.unload)

    def read(self, store: Store, ids: Collection[str], probed: Sequence[Feature], folder: Path) -> Reading:
        is_text = any(PLAIN_TEXT in each for each in store.sampling)

        def compute(traces: list[np.ndarray]) -> np.ndarray:
            assert self._open
            self._workers = self._workers or self._stack.enter_context(self._open())
            return self._workers.ask(partial(_log_odds, self._recipe, traces, is_text))[:, None]

        inputs = store.sequences("token_ids", ids=ids, ordered=False) if store.has_responses else ()
        return computed(self, inputs, len(ids), compute, {self.name: slice(1)}, Cache(folder / self.name))

    def close(self) -> None:
        self._stack.close()
        self._workers = None


@torch.inference_mode()
def _log_odds(recipe: Mapping[str, Any], traces: list[np.ndarray], is_text: bool, model: Model) -> np.ndarray:
    """Of True against False, in either case and with or without a space. NaN if the question does not fit."""
    if differences(recipe, model.weight_settings, ["weights"]):
        raise ProbekitError(f"--p-true needs the stores' model, and {model.name} has other weights. Give --model.")
    tokenizer, found = model.tokenizer, np.full(len(traces), np.nan)
    question = np.array(encode(tokenizer, _OF_A_TEXT if is_text else _next_turn(tokenizer)))
    true, false = (
        {encode(tokenizer, space + each)[0] for each in (word, word.lower()) for space in ("", " ")}
        for word in ("True", "False")
    )
    items = [BatchItem(Entry(str(i), "", len(ids), len(question)), i, 0, 0, 0) for i, ids in enumerate(traces)]
    for batch in batches([each for each in items if each.tokens <= model.context_length], model.batch_tokens, False):
        for indices in model.runner.passes([each.tokens for each in batch]):
            rows = [batch[each].prompt for each in indices]
            layout = model.runner.lay_out([(traces[row].astype(np.int64), question) for row in rows])
            logits = model.logits(model.runner.replay(layout)[[slots[-1] for slots in layout.slots]])
            odds = logits[:, sorted(true - false)].logsumexp(1) - logits[:, sorted(false - true)].logsumexp(1)
            found[rows] = odds.cpu().numpy()
    return found


def _next_turn(tokenizer: Any) -> str:
    """All that follows a response, up to where the model would answer."""
    earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
    return ThinkingMode("none").render(tokenizer, Chat(_OF_A_RESPONSE, history=earlier))[0].partition(_REPLY)[2]
