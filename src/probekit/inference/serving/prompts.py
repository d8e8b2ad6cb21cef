"""From a request's messages or text to the prompt that the model reads."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Self

from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.data.grading.answers import answer_lead
from probekit.data.problems import Problem
from probekit.data.prompts import PLACEHOLDER
from probekit.data.turns import read_turns
from probekit.engines.interface import Request
from probekit.engines.requests import GenerationConfig
from probekit.inference.monitoring.checks import prompt_differences, prompt_settings
from probekit.inference.serving.protocol import ApiError, ChatRequest, CompletionRequest
from probekit.inference.serving.tools import with_calls_in_content
from probekit.models.checkpoints import Checkpoint
from probekit.models.extraction.prompts import PromptReader, escaped, question_in
from probekit.models.text import TemplateRefusal, decode, encode
from probekit.probes.saved import Probe

_PIECE = 2**14  # characters that are tokenised at once, to count a long text's tokens
_SEAM = 16  # tokens that cutting a text may add, at most


@dataclass(frozen=True)
class Prompt:
    text: str
    request: Request
    is_scored: bool = True

    def sample(self, seed: int, index: int) -> Self:
        return replace(self, request=replace(self.request, seed=int(digest("serve", seed, index), 16)))


class Prompts:
    """`context_length` is the engine's."""

    def __init__(self, checkpoint: Checkpoint, context_length: int, probe: Probe) -> None:
        self._tokenizer, self._context_length, self._probe = checkpoint.tokenizer, context_length, probe
        self._embeddings = checkpoint.config.get_text_config().vocab_size
        self._reader = PromptReader(checkpoint.tokenizer, probe.sampling)
        self._template = str(checkpoint.tokenizer.chat_template)

    def of_chat(self, chat: ChatRequest, generation: GenerationConfig) -> Prompt:
        """As the probe's traces were asked, but with today's date."""
        if chat.top_logprobs and not chat.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        try:
            text, request = self._request(chat, generation)
        except TemplateRefusal as error:
            remedy = "Put that text into the content of other messages, or serve a model whose template takes it."
            raise ApiError(400, f"{error.args[0]} {remedy}", "messages") from None
        except ProbekitError as error:
            raise ApiError(400, str(error)) from None
        self._require_usable(request, "messages")
        return Prompt(text, replace(request, top_logprobs=(chat.top_logprobs or 0) if chat.logprobs else None))

    def as_sent(self, prompt: str | list[int], asked: CompletionRequest, tags: tuple[str, ...]) -> Prompt:
        """It is scored only if it is built as the probe's prompts were."""
        tokenizer, ids = self._tokenizer, prompt
        if isinstance(prompt, str):
            self._require_room(prompt, "prompt")
            ids = tokenizer.encode(prompt, add_special_tokens=asked.add_special_tokens, verbose=False)
        request = Request(tuple(map(int, ids)), 0, thinking_tags=tags, top_logprobs=asked.logprobs)
        self._require_usable(request, "prompt")
        text = decode(tokenizer, request.prompt_ids)
        settings, question = self._reader.recognise(text)
        is_scored = self._probe.transfer or not prompt_differences(self._probe, tokenizer, [settings])
        request = replace(request, question=question, lead=answer_lead(settings.get("prefill") or ""))
        request = replace(request, with_prompt_logprobs=bool(asked.echo) and asked.logprobs is not None)
        return Prompt(text, request, is_scored and asked.max_tokens != 0)

    def _request(self, chat: ChatRequest, generation: GenerationConfig) -> tuple[str, Request]:
        turns = read_turns([message.turn() for message in chat.messages], "messages")
        turns = [with_calls_in_content(turn, self._template) for turn in turns]
        asking = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
        if asking is None or turns[-1]["role"] not in ("user", "tool"):
            raise ApiError(400, "The last message must be the user's, or a tool's result after one.", "messages")
        if turns[0]["role"] == "system":
            generation = replace(generation, system=None)
        question = turns[asking]["content"]
        if generation.template != PLACEHOLDER:  # a client may have applied it already
            question = question_in(question, generation.template) or question
        effort = {} if chat.reasoning_effort in (None, "none") else {"reasoning_effort": chat.reasoning_effort}
        parts: dict[str, Any] = {"history": turns[:asking], "tool_turns": turns[asking + 1 :]}
        parts["tools"] = [tool.model_dump() for tool in chat.tools or ()]
        parts["variables"] = {"today": datetime.now(), **effort}
        self._require_trained(generation, [escaped(t["content"]) for t in turns if t["role"] == "system"], effort)
        whole = generation.chat(Problem("", question, None))._replace(**parts)
        self._require_room(generation.mode.render(self._tokenizer, whole)[0], "messages")
        return generation.request(self._tokenizer, question, **parts)

    def _require_trained(self, generation: GenerationConfig, systems: list[str], effort: dict[str, Any]) -> None:
        """A request may bring system messages, a thinking mode and an effort of its own."""
        if self._probe.transfer:
            return
        every = systems if generation.system is None else [generation.system, *systems]
        settings = prompt_settings(generation, self._tokenizer) | {"system": "\n\n".join(every) if every else None}
        prompts = {generation.request(self._tokenizer, "?", variables=each)[0] for each in (effort, {}) if effort}
        if len(prompts) > 1 or prompt_differences(self._probe, self._tokenizer, [settings]):
            raise ApiError(  # the probe's own system message is not the client's to see
                400,
                "The probe was not trained with this system message, thinking mode or reasoning effort, so its score "
                "would not be a probability. Leave them out, or start the server with --transfer.",
                "messages" if systems else "reasoning_effort" if effort else "chat_template_kwargs",
                "prompt_not_as_trained",
            )

    def _require_room(self, text: str, param: str) -> None:
        """Refuse a text that is far too long, having tokenised little more of it than would fit."""
        count = 0
        for start in range(0, len(text) if len(text) > _PIECE else 0, _PIECE):
            count += len(encode(self._tokenizer, text[start : start + _PIECE])) - _SEAM
            if count >= self._context_length:
                why = f"The prompt's {count} or more tokens leave no room in a context of {self._context_length}."
                raise _too_long(why, param)

    def _require_usable(self, request: Request, param: str) -> None:
        if why := request.too_long(self._context_length):
            raise _too_long(why, param)
        highest = max(request.prompt_ids, default=0)
        if highest >= self._embeddings:  # as with Gemma's token for images. It would fail the whole batch
            token = decode(self._tokenizer, [highest]) if highest < len(self._tokenizer) else highest
            raise ApiError(400, f"The model has no embedding for the token {token}. Leave it out.", param)
        if len(request.prompt_ids) < 2:
            raise ApiError(400, "The prompt is under two tokens, which is too short to read. Lengthen it.", param)


def _too_long(why: str, param: str) -> ApiError:
    return ApiError(400, f"{why} Shorten the {param}.", param, "context_length_exceeded")
