"""What the server was started with, and from a chat request to what is sampled for it."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.data.prompts import PLACEHOLDER
from probekit.engines.interface import Request
from probekit.engines.requests import GenerationConfig
from probekit.inference.monitoring.checks import prompt_differences, prompt_settings
from probekit.inference.monitoring.tracker import EarlyStop
from probekit.inference.serving.protocol import ApiError, ChatRequest, SelectionOptions
from probekit.inference.serving.rules import CalibratedRule
from probekit.models.checkpoints import Checkpoint
from probekit.models.extraction.prompts import escaped, question_in
from probekit.models.modes import ThinkingMode
from probekit.models.text import decode
from probekit.probes.saved import Probe

_COLDEST = 1e-5  # below this, a temperature is greedy. Dividing by it could overflow


@dataclass(frozen=True)
class ResponseSettings:
    """With a `strategy`, the responses are samples of which one is given."""

    generation: GenerationConfig
    strategy: str | None
    rule: CalibratedRule | None

    @property
    def cut(self) -> EarlyStop | None:
        return EarlyStop("abandon", self.rule.threshold) if self.rule and self.rule.name == "abandon" else None


@dataclass(frozen=True)
class Prompt:
    question: str
    text: str
    request: Request

    def sample(self, seed: int, index: int) -> Request:
        return replace(self.request, seed=int(digest("serve", seed, index), 16))


@dataclass(frozen=True)
class Service:
    checkpoint: Checkpoint
    context_length: int  # the engine's, which may be below the model's
    defaults: GenerationConfig
    rules: Mapping[str, CalibratedRule]
    probe: Probe
    key: str | None
    places: int  # for responses that run or wait
    max_request_bytes: int

    def settings_for(self, chat: ChatRequest) -> ResponseSettings:
        selection, seed = chat.probekit or SelectionOptions(), secrets.randbits(63) if chat.seed is None else chat.seed
        rule = self._rule_for(chat, selection)
        generation = rule.generation if rule else _as_asked(chat, self.defaults)
        strategy = rule.strategy if rule else selection.strategy
        if self.probe.label and strategy not in (None, "majority"):
            raise ApiError(400, "This probe does not predict correctness, so it cannot choose.", "probekit.strategy")
        return ResponseSettings(replace(generation, seed=seed), strategy, rule)

    def prompt_for(self, chat: ChatRequest, generation: GenerationConfig) -> Prompt:
        *history, last = (message.turn() for message in chat.messages)
        if history and history[0]["role"] == "system":
            generation = replace(generation, system=None)
        self._require_trained_prompt(generation, [escaped(t["content"]) for t in history if t["role"] == "system"])
        question = last["content"]
        if generation.template != PLACEHOLDER:  # a client may have applied it already
            question = question_in(question, generation.template) or question
        try:
            text, request = generation.request(self.checkpoint.tokenizer, question, history)
        except ProbekitError as error:
            message = f"The model's chat template refused the messages: {error.__context__ or error}"
            raise ApiError(400, message, "messages") from None
        self._require_usable(request)
        return Prompt(question, text, request)

    def _rule_for(self, chat: ChatRequest, selection: SelectionOptions) -> CalibratedRule | None:
        if not selection.stop:
            return None
        if selection.stop not in self.rules:
            advice = f"Start it with --thresholds, and the folder of `probekit solve --stop {selection.stop}`."
            raise ApiError(400, f"This server has no threshold for {selection.stop}. {advice}", "probekit.stop")
        rule = self.rules[selection.stop]
        held = rule.generation
        if len(chat.messages) > 1 or _as_asked(chat, held) != held or selection.strategy not in (None, rule.strategy):
            raise ApiError(
                400,
                f"The threshold for {rule.name} holds only as it was calibrated: for one user message, with strategy "
                f"{rule.strategy}, n {held.samples}, temperature {held.sampling.temperature:g} and max_tokens "
                f"{held.sampling.max_new_tokens}. Leave the strategy and the sampling options out.",
                "probekit.stop",
            )
        return rule

    def _require_trained_prompt(self, generation: GenerationConfig, systems: list[str]) -> None:
        """A request may bring system messages and a thinking mode of its own."""
        tokenizer = self.checkpoint.tokenizer
        every = systems if generation.system is None else [generation.system, *systems]
        settings = prompt_settings(generation, tokenizer) | {"system": "\n\n".join(every) if every else None}
        if not self.probe.transfer and prompt_differences(self.probe, tokenizer, [settings]):
            raise ApiError(  # the probe's own system message is not the client's to see
                400,
                "The probe was not trained with this system message or thinking mode, so its score would not be a "
                "probability. Leave them out, or start the server with --transfer.",
                "messages" if systems else "chat_template_kwargs",
                "prompt_not_as_trained",
            )

    def _require_usable(self, request: Request) -> None:
        if why := request.too_long(self.context_length):
            raise ApiError(400, f"{why} Shorten the messages.", "messages", "context_length_exceeded")
        highest = max(request.prompt_ids, default=0)
        if highest >= self.checkpoint.config.get_text_config().vocab_size:  # it would fail the whole batch
            token = decode(self.checkpoint.tokenizer, [highest])  # such as Gemma's for images
            raise ApiError(400, f"The model has no embedding for the token {token}. Leave it out.", "messages")
        if len(request.prompt_ids) < 3:
            raise ApiError(400, "The prompt is under three tokens, which is too short to score.", "messages")


def _as_asked(chat: ChatRequest, defaults: GenerationConfig) -> GenerationConfig:
    given: dict[str, Any] = {
        "max_new_tokens": chat.max_completion_tokens or chat.max_tokens,
        "temperature": chat.temperature and (chat.temperature if chat.temperature >= _COLDEST else 0.0),
        "top_p": chat.top_p,
        "stop_at": tuple(dict.fromkeys([*defaults.sampling.stop_at, *(chat.stop or ())])),
    }
    sampling = replace(defaults.sampling, **{name: value for name, value in given.items() if value is not None})
    if chat.top_k is not None:
        sampling = replace(sampling, top_k=chat.top_k if chat.top_k > 0 else None)
    mode, switches = defaults.mode, chat.chat_template_kwargs
    if switches and switches.enable_thinking is not None:
        mode = ThinkingMode("full" if switches.enable_thinking else "none", None, mode.tags)
    return replace(defaults, sampling=sampling, samples=chat.n or defaults.samples, mode=mode)
