"""The generator that asks a server, such as vLLM, SGLang or llama.cpp. Only the tokenizer is loaded here."""

import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import torch

from probekit.core.console import say
from probekit.core.digests import Identity
from probekit.core.errors import ProbekitError
from probekit.core.resources import ResourceEstimate
from probekit.core.vocabulary import TOP_K
from probekit.generation.client import HttpClient, Refused
from probekit.generation.interface import Completion, OnStep, Request, Sampling
from probekit.generation.replies import StreamChunk, join_chunks, read_chunk, read_reply
from probekit.models.checkpoints import Checkpoint
from probekit.runtime.workers import device_capacity


class _Dialect(NamedTuple):
    chat: bool  # messages that the server renders, and not our own token ids
    extended: bool  # with options that OpenAI's own protocol lacks


_DIALECTS = (_Dialect(False, True), _Dialect(True, True), _Dialect(True, False))  # the most exact first
_NEEDS_IDS = "--prefill or the thinking mode begins the model's turn. That needs /v1/completions to take token ids."
_DEFAULTS_REMAIN = "the server takes no top_k, min_p or repetition_penalty, so its own defaults applied"


class ServerGenerator:
    is_here = False

    def __init__(self, checkpoint: Checkpoint, client: HttpClient, served: str | None, concurrency: int | None) -> None:
        self.checkpoint, self._client, self._named, self._concurrency = checkpoint, client, served, concurrency or 32
        self._dialect: _Dialect | None = None

    def settings(self) -> dict[str, Any]:
        """With no weights to fingerprint, names are all that tell two models apart."""
        return {"model": self.checkpoint.name, "dtype": None, "server_model": self._served}

    def fingerprint(self) -> Identity[Any]:
        return Identity(None, None)

    def batch_size(self, requests: int) -> int:
        return 1

    def memory(self, lengths: Sequence[int]) -> ResourceEstimate:
        return ResourceEstimate(device_capacity(torch.device("cpu")))

    def complete(
        self, batches: Iterable[Mapping[str, Request]], sampling: Sampling, on_step: OnStep
    ) -> Iterator[dict[str, Completion]]:
        """After a failure no new request starts, but those under way are still kept."""
        failures: list[ProbekitError] = []
        stopped = threading.Event()

        def work(batch: Mapping[str, Request]) -> dict[str, Completion]:
            try:
                return {name: self._ask(each, sampling) for name, each in batch.items() if not stopped.is_set()}
            except ProbekitError as error:
                failures.append(error)
                stopped.set()
                return {}

        with ThreadPool(self._concurrency) as threads:  # its threads are daemons, so Ctrl-C need not wait for them
            try:
                for completions in filter(None, threads.imap_unordered(work, batches)):
                    on_step(sum(len(each.token_ids) for each in completions.values()))
                    yield completions
            finally:
                stopped.set()
        if failures:
            raise failures[0]

    def stream(self, request: Request, sampling: Sampling, with_confidence: bool) -> Iterator[StreamChunk]:
        """One response as it is drawn. Its last piece says why it ended."""
        body = self._body(_DIALECTS[0], request, sampling) | {"stream": True}
        body |= {"logprobs": TOP_K} if with_confidence else {}
        finished = False
        for chunk in self._client.events("completions", body, partial(read_chunk, self.checkpoint)):
            finished = finished or chunk.finish_reason is not None
            yield chunk
        if not finished:
            raise ProbekitError(f"{self._client.url} ended its stream before the response. Check that it can stream.")

    @cached_property
    def _listed(self) -> dict[str, str | None]:
        """The server's models, each with its owner."""

        def read(reply: Any) -> dict[str, str | None]:
            return {each["id"]: each.get("owned_by") for each in reply["data"]}

        try:
            return self._client.call("models", None, read, retries=3)
        except Refused:
            return {}

    @cached_property
    def _served(self) -> str:
        name, listed = self._named or self.checkpoint.name, list(self._listed)
        # Some servers load a model that the user named on demand, and the rest will refuse it.
        if self._named or name in listed or not listed:
            return name
        if len(listed) == 1:
            say(f"The server calls its model {listed[0]}. It is taken to be {name}.")
            return listed[0]
        raise ProbekitError(f"{self._client.url} does not list {name}. Give --server-model: {', '.join(listed[:20])}.")

    def _ask(self, request: Request, sampling: Sampling) -> Completion:
        refusals = [] if request.messages else [_NEEDS_IDS]
        for dialect in [self._dialect] if self._dialect else _DIALECTS:
            if (not dialect.extended and sampling.top_k) or (dialect.chat and not request.messages):
                continue
            warnings = () if dialect.extended or sampling.temperature == 0 else (_DEFAULTS_REMAIN,)
            read = partial(read_reply, self.checkpoint, request, dialect.chat, warnings)
            path = "chat/completions" if dialect.chat else "completions"
            try:
                completion = self._client.call(path, self._body(dialect, request, sampling), read)
            except Refused as refusal:
                refusals.append(str(refusal))
            else:
                self._dialect = self._dialect or dialect
                return completion
        raise ProbekitError(
            " ".join(dict.fromkeys(refusals))
            + " Check --server-model, and that the server's context holds the prompt and --max-new-tokens."
        )

    def _body(self, dialect: _Dialect, request: Request, sampling: Sampling) -> dict[str, Any]:
        """Every sampling option is sent, because each server has defaults of its own."""
        body = {
            "model": self._served,
            **({"messages": request.messages} if dialect.chat else {"prompt": request.prompt_ids}),
            "max_tokens": request.room(sampling, self.checkpoint.context),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "seed": request.seed % 2**31,
        }
        if sampling.stop_at:  # vLLM and SGLang can keep the string, as our own sampler does
            kept = {"include_stop_str_in_output": True, "no_stop_trim": True}
            body |= {"stop": list(sampling.stop_at), **(kept if dialect.extended else {})}
        if dialect.extended:
            body |= {"top_k": sampling.top_k or -1, "min_p": 0, "repetition_penalty": 1, "skip_special_tokens": False}
            body |= {"return_token_ids": True}  # vLLM
            if "llamacpp" in self._listed.values():
                body |= {"logprobs": 1, "repeat_penalty": 1}  # it gives ids only with their probabilities
                body |= {"samplers": ["temperature", "top_k", "top_p"]}  # by default, temperature comes last
        return body


class ConfidenceServer(ServerGenerator):
    """Its completions carry their token confidences, which are None where the server gives too few probabilities."""

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"confidences": True}

    def _ask(self, request: Request, sampling: Sampling) -> Completion:
        chunks = list(self.stream(request, sampling, with_confidence=True))
        confidences = [None if math.isnan(value) else value for chunk in chunks for value in chunk.confidences]
        return replace(join_chunks(self.checkpoint, chunks), extra={"confidences": confidences})
