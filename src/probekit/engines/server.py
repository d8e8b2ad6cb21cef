"""Asking a server, such as vLLM, SGLang or llama.cpp, in the most exact form that it takes."""

import json
import math
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from probekit.core.console import say, warn
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import TOP_K
from probekit.engines.client import Filtered, HttpClient, Refused, RetryableError
from probekit.engines.interface import Completion, Request, Sampling
from probekit.engines.replies import StreamChunk, join_chunks, read_chunk, read_reply
from probekit.models.checkpoints import Checkpoint
from probekit.models.text import chat_messages, encode, render_prompt


class Dialect(NamedTuple):
    chat: bool  # messages that the server renders, and not our own token ids
    extended: bool  # with options that OpenAI's own protocol lacks
    with_confidence: bool = False  # streamed, with the top log-probabilities
    reasoning: bool = False  # as OpenAI's reasoning models take it


class _Listing(NamedTuple):
    """What a server says of one of its models."""

    owner: str | None = None
    context_length: int | None = None


# The most exact first.
_DIALECTS = (Dialect(False, True), Dialect(True, True), Dialect(True, False), Dialect(True, False, reasoning=True))
_WITH_CONFIDENCE = Dialect(False, True, True)
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_OLLAMA = "fp_ollama"  # in its replies. It drops the options that OpenAI's protocol lacks, and refuses none
_GREETING = "Hello."  # a prompt that no server should refuse
_AFTER_TEMPERATURE = (
    "the server's log-probabilities come after the temperature, so they give no confidence. Start SGLang with "
    "SGLANG_RETURN_ORIGINAL_LOGPROB=1, or vLLM with --logprobs-mode raw_logprobs; or sample at --temperature 1."
)
_NEEDS_IDS = "--prefill or the thinking mode begins the model's turn. That needs /v1/completions to take token ids."
_DEFAULTS_REMAIN = "the server takes no top_k, min_p or repetition_penalty, so its own defaults applied"


def _names_another_model(served: str, name: str) -> bool:
    """Only ids on the Hub can be compared. A path or a nickname may stand for any model."""
    if not (_HUB_ID.fullmatch(served) and _HUB_ID.fullmatch(name)) or Path(name).is_dir() or served.endswith(".gguf"):
        return False
    return served.rpartition("/")[2].casefold() != name.rpartition("/")[2].casefold()


class Server:
    """Threads may share it."""

    def __init__(self, checkpoint: Checkpoint, client: HttpClient, served: str | None) -> None:
        self.checkpoint, self._client, self._named = checkpoint, client, served
        self._verdicts: dict[Dialect, str | None] = {}  # why the server does not take it; None if it does
        self._trying = threading.Lock()

    def dialects(self, sampling: Sampling, confidences: str) -> Sequence[Dialect]:
        """Those to try, in order. `confidences` is as an observer's."""
        _ = self.served, self.context_length  # once, and not in each thread
        exact = [_WITH_CONFIDENCE] if confidences != "unused" and self._gives_raw(sampling) else []
        if confidences != "required":
            return [*exact, *_DIALECTS]
        if not exact:
            raise Refused(f"At this temperature, {_AFTER_TEMPERATURE}")
        return exact

    def stream(self, request: Request, sampling: Sampling, with_confidence: bool) -> Iterator[StreamChunk]:
        """One response as it is drawn. Its last piece says why it ended. If it breaks off, it goes on from there."""
        if why := request.too_long(self.context_length):
            raise Refused(why)
        dialect = _WITH_CONFIDENCE if with_confidence and self._gives_raw(sampling) else _DIALECTS[0]
        room, tokens = request.room(sampling, self.context_length), list[int]()
        for number, attempt in enumerate(self._client.attempts("completions")):
            if len(tokens) >= room:
                yield StreamChunk([], [], "", True, "length")
                return
            prompt, seed = (*request.prompt_ids, *tokens), request.seed + len(tokens)
            with attempt:
                rest = replace(request, prompt_ids=prompt, seed=seed, limit=room - len(tokens))
                for chunk in self._chunks(dialect, rest, sampling):
                    tokens += chunk.token_ids
                    yield chunk._replace(attempt=number)

    def _chunks(self, dialect: Dialect, request: Request, sampling: Sampling) -> Iterator[StreamChunk]:
        body = self._body(dialect, request, sampling) | {"stream": True}
        for chunk in self._client.events("completions", body, partial(read_chunk, self.checkpoint)):
            yield chunk
            if chunk.finish_reason:
                return
        raise RetryableError("a server that ended its stream before the response")

    @cached_property
    def _listed(self) -> dict[str, _Listing]:
        def read(reply: Any) -> dict[str, _Listing]:
            models = reply["data"]
            return {each["id"]: _Listing(each.get("owned_by"), int(each.get("max_model_len") or 0)) for each in models}

        try:
            return self._client.attempts("models", 3)(self._client.call, "models", None, read)
        except Refused:
            return {}

    @cached_property
    def context_length(self) -> int:
        """An adapter is listed with no length of its own, and has that of its base model."""
        lengths = [
            self._listed.get(self.served, _Listing()).context_length,
            *(each.context_length for each in self._listed.values()),
        ]
        return min(next(filter(None, lengths), self.checkpoint.context_length), self.checkpoint.context_length)

    @cached_property
    def _owners(self) -> set[str]:
        return {each.owner for each in self._listed.values() if each.owner}

    def _gives_raw(self, sampling: Sampling) -> bool:
        return sampling.temperature in (0, 1) or self._ignores_temperature

    @cached_property
    def _ignores_temperature(self) -> bool:
        """Whether its log-probabilities do. For these two servers, that depends on how they were started."""
        if self._owners.isdisjoint(("sglang", "vllm")):
            return True

        def spread(temperature: float) -> float:
            chunks = self._chunks(_WITH_CONFIDENCE, self._greeting, Sampling(1, temperature))
            return next((chunk.spread for chunk in list(chunks) if chunk.spread), math.nan)

        try:
            plain, cooled = (self._client.attempts("completions")(spread, each) for each in (1.0, 0.5))
        except Refused:  # it gives none, as the next request will find
            return True
        changed = cooled > 1.5 * plain
        if changed:
            warn(_AFTER_TEMPERATURE)
        return not changed

    @cached_property
    def _greeting(self) -> Request:
        tokenizer = self.checkpoint.tokenizer
        ids = encode(tokenizer, render_prompt(tokenizer, _GREETING, None))
        return Request(tuple(ids), 0, chat_messages(_GREETING, None), limit=1)

    @cached_property
    def served(self) -> str:
        name, listed = self._named or self.checkpoint.name, list(self._listed)
        # Some servers load a model that the user named on demand, and the rest will refuse it.
        if self._named or name in listed or not listed:
            return name
        if len(listed) == 1:
            if _names_another_model(listed[0], name):
                raise ProbekitError(
                    f"{self._client.url} runs {listed[0]}, and not {name}. Give that as --model, or, if the two are "
                    f"the same, add --server-model {listed[0]}."
                )
            say(f"The server calls its model {listed[0]}. It is taken to be {name}.")
            return listed[0]
        raise ProbekitError(f"{self._client.url} does not list {name}. Give --server-model: {', '.join(listed[:20])}.")

    def ask(self, dialects: Sequence[Dialect], sampling: Sampling, request: Request) -> Completion:
        """In the first dialect that the server takes. A refusal may be of the dialect, or of this prompt alone."""
        if why := request.too_long(self.context_length):
            return Completion.refused(why)
        refusals = [] if request.messages else [_NEEDS_IDS]
        for dialect in dialects:
            if (not dialect.extended and sampling.top_k) or (dialect.chat and not request.messages):
                continue
            if request.schema and not dialect.chat:
                continue
            while not self._verdicts.get(dialect):
                is_taken = dialect in self._verdicts
                try:
                    completion = self._send(dialect, request, sampling)
                except Refused as refusal:
                    if is_taken and not isinstance(refusal, Filtered):
                        self._require_still_taken(dialect, sampling)
                    if is_taken or isinstance(refusal, Filtered):
                        return Completion.refused(str(refusal))
                    self._try(dialect, sampling)
                else:
                    self._verdicts[dialect] = None
                    return completion.within(self.context_length, request, self.checkpoint)
            refusals.append(str(self._verdicts[dialect]))
        raise Refused(f"{' '.join(dict.fromkeys(refusals))} Check --server and --server-model.")

    def _require_still_taken(self, dialect: Dialect, sampling: Sampling) -> None:
        try:
            self._send(dialect, self._greeting, sampling)
        except Refused as refusal:
            raise ProbekitError(
                f"{refusal} It now refuses every prompt. Check that it still runs the model, and run the command "
                "again: finished traces are kept."
            ) from None

    def _try(self, dialect: Dialect, sampling: Sampling) -> None:
        with self._trying:
            try:
                if dialect not in self._verdicts:
                    self._send(dialect, self._greeting, sampling)
                    self._verdicts[dialect] = None
            except Refused as refusal:
                self._verdicts.setdefault(dialect, str(refusal))

    def _send(self, dialect: Dialect, request: Request, sampling: Sampling) -> Completion:
        path = "chat/completions" if dialect.chat else "completions"
        if dialect.with_confidence:
            chunks = self._client.attempts(path)(lambda: list(self._chunks(dialect, request, sampling)))
            confidences = [None if math.isnan(value) else value for chunk in chunks for value in chunk.confidences]
            return replace(join_chunks(self.checkpoint, chunks), extra={"confidences": confidences})

        def read(reply: Any) -> Completion:
            is_extended = dialect.extended and reply.get("system_fingerprint") != _OLLAMA
            warnings = () if is_extended or sampling.temperature == 0 else (_DEFAULTS_REMAIN,)
            if warnings and sampling.top_k:
                raise ProbekitError(
                    f"{self._client.url} is Ollama, which ignores top_k in a request. "
                    "Leave --top-k out, and set it in the model's Modelfile; or sample on llama.cpp or vLLM."
                )
            return read_reply(self.checkpoint, request, dialect.chat, warnings, reply)

        return self._client.attempts(path)(self._client.call, path, self._body(dialect, request, sampling), read)

    def _body(self, dialect: Dialect, request: Request, sampling: Sampling) -> dict[str, Any]:
        """Every sampling option is sent, because each server has defaults of its own."""
        body = {
            "model": self.served,
            **({"messages": request.messages} if dialect.chat else {"prompt": request.prompt_ids}),
            "max_tokens": request.room(sampling, self.context_length),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "seed": request.seed % 2**31,
        }
        if dialect.reasoning:  # they refuse these options even at their defaults
            body["max_completion_tokens"] = body.pop("max_tokens")
            defaults = (("top_p", 1), ("frequency_penalty", 0), ("presence_penalty", 0))
            body = {name: value for name, value in body.items() if (name, value) not in defaults}
        if sampling.stop_at:  # vLLM and SGLang can keep the string, as our own sampler does
            kept = {"include_stop_str_in_output": True, "no_stop_trim": True}
            body |= {"stop": list(sampling.stop_at), **(kept if dialect.extended else {})}
        if dialect.extended:
            body |= {"top_k": sampling.top_k or -1, "min_p": 0, "repetition_penalty": 1, "skip_special_tokens": False}
            body |= {"return_token_ids": True}  # vLLM
            if "llamacpp" in self._owners:
                body |= {"logprobs": 1, "repeat_penalty": 1}  # it gives ids only with their probabilities
                body |= {"samplers": ["temperature", "top_k", "top_p"]}  # by default, temperature comes last
        if dialect.with_confidence:  # by their text, two tokens that are each part of a character would count as one
            body |= {"logprobs": TOP_K, "return_tokens_as_token_ids": True}
        if request.candidates:
            body |= {"logprobs": TOP_K, "return_tokens_as_token_ids": True}
            body |= {"logprob_token_ids": request.candidates} if "vllm" in self._owners else {}
        if request.schema:
            schema = {"name": "reply", "strict": True, "schema": json.loads(request.schema)}
            body |= {"response_format": {"type": "json_schema", "json_schema": schema}}
        return body
