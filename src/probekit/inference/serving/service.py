"""What the server was started with, and from a request to how it is sampled."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from probekit.engines.requests import GenerationConfig
from probekit.inference.monitoring.checks import sampling_changes
from probekit.inference.monitoring.tracker import EarlyStop
from probekit.inference.serving.prompts import Prompts
from probekit.inference.serving.protocol import ApiError, ApiRequest, ChatRequest, SelectionOptions
from probekit.inference.serving.rules import CalibratedRule
from probekit.models.checkpoints import Checkpoint
from probekit.models.modes import ThinkingMode
from probekit.probes.saved import Probe

_COLDEST = 1e-5  # below this, a temperature is greedy. Dividing by it could overflow


@dataclass(frozen=True)
class ResponseSettings:
    """With a `strategy`, the responses are samples of which one is given."""

    generation: GenerationConfig
    strategy: str | None
    rule: CalibratedRule | None
    exit: EarlyStop | None = None

    @property
    def cut(self) -> EarlyStop | None:
        return EarlyStop("abandon", self.rule.threshold) if self.rule and self.rule.name == "abandon" else self.exit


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
    exit: EarlyStop | None = None  # under --stop think

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts(self.checkpoint, self.context_length, self.probe)

    def settings_for(self, asked: ApiRequest) -> ResponseSettings:
        seed = secrets.randbits(63) if asked.seed is None else asked.seed
        if not isinstance(asked, ChatRequest):  # nothing of the server's is added to such a prompt
            sampling = replace(self.defaults.sampling, stop_at=(), thinking_budget=None)
            plain = replace(self.defaults, sampling=sampling, seed=seed)
            return ResponseSettings(_sampled_as_asked(asked, plain, 1 if asked.max_tokens == 0 else None), None, None)
        selection = asked.probekit or SelectionOptions()
        rule = self._rule_for(asked, selection)
        generation = rule.generation if rule else _as_asked(asked, self.defaults)
        strategy = rule.strategy if rule else selection.strategy
        if self.probe.label and strategy not in (None, "majority"):
            raise ApiError(400, "This probe does not predict correctness, so it cannot choose.", "probekit.strategy")
        return ResponseSettings(replace(generation, seed=seed), strategy, rule, self._exit_for(asked, generation))

    def _exit_for(self, chat: ChatRequest, generation: GenerationConfig) -> EarlyStop | None:
        """A request of another kind than the calibration's thinks to the end."""
        is_plain = all(each.role in ("system", "developer") for each in chat.messages[:-1]) and not chat.tools
        is_covered = self.exit and (self.probe.transfer or not sampling_changes(self.probe, generation.sampling))
        return self.exit if is_plain and is_covered else None

    def _rule_for(self, chat: ChatRequest, selection: SelectionOptions) -> CalibratedRule | None:
        if not selection.stop:
            return None
        if selection.stop not in self.rules:
            advice = f"Start it with --thresholds, and the folder of `probekit solve --stop {selection.stop}`."
            raise ApiError(400, f"This server has no threshold for {selection.stop}. {advice}", "probekit.stop")
        rule = self.rules[selection.stop]
        held = rule.generation
        is_plain = len(chat.messages) == 1 and not (chat.tools or chat.reasoning_effort)
        if not is_plain or _as_asked(chat, held) != held or selection.strategy not in (None, rule.strategy):
            raise ApiError(
                400,
                f"The threshold for {rule.name} holds only as it was calibrated: for one user message, with strategy "
                f"{rule.strategy}, n {held.samples}, temperature {held.sampling.temperature:g} and max_tokens "
                f"{held.sampling.max_new_tokens}. Leave the strategy, tools and the sampling options out.",
                "probekit.stop",
            )
        return rule


def _as_asked(chat: ChatRequest, defaults: GenerationConfig) -> GenerationConfig:
    """As in vLLM, an effort turns thinking on or off, unless `enable_thinking` is given too."""
    mode, thinks = defaults.mode, chat.chat_template_kwargs and chat.chat_template_kwargs.enable_thinking
    if thinks is None and chat.reasoning_effort == "none":
        thinks = False
    elif thinks is None and chat.reasoning_effort and mode.name in (None, "none"):  # any other mode thinks already
        thinks = True
    if thinks is not None:
        mode = ThinkingMode("full" if thinks else "none", None, mode.tags)
    budget = chat.thinking_token_budget or defaults.sampling.thinking_budget
    sampling = replace(defaults.sampling, thinking_budget=budget)
    return _sampled_as_asked(chat, replace(defaults, mode=mode, sampling=sampling), chat.max_completion_tokens)


def _sampled_as_asked(asked: ApiRequest, defaults: GenerationConfig, limit: int | None) -> GenerationConfig:
    is_greedy = asked.top_p == 0 or (asked.temperature is not None and asked.temperature < _COLDEST)
    given: dict[str, Any] = {
        "max_new_tokens": limit or asked.max_tokens,
        "temperature": 0.0 if is_greedy else asked.temperature,
        "top_p": asked.top_p or None,
        "stop_at": tuple(dict.fromkeys([*defaults.sampling.stop_at, *(asked.stop or ())])),
    }
    sampling = replace(defaults.sampling, **{name: value for name, value in given.items() if value is not None})
    if asked.top_k is not None:
        sampling = replace(sampling, top_k=asked.top_k if asked.top_k > 0 else None)
    return replace(defaults, sampling=sampling, samples=asked.n or defaults.samples)
