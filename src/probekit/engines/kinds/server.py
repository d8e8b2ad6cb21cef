"""Sampling on a server that speaks the OpenAI protocol. Unless a probe reads the responses, no weights load here."""

import threading
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.engines.client import HttpClient
from probekit.engines.engine import Engine, EngineSetup, NamedRequests
from probekit.engines.interface import CONFIDENCE, Observer, Request, Sampling, Step
from probekit.engines.projector import Projector
from probekit.engines.replay import Replay
from probekit.engines.replies import join_chunks
from probekit.engines.server import Server

CHUNK = 16  # streamed tokens that are worth a pass
_CONCURRENCY = 32


class ServerEngine(Engine):
    is_remote = True

    def __init__(self, setup: EngineSetup) -> None:
        remote = setup.remote
        client = HttpClient(remote.server or "", remote.retries, remote.timeout, setup.key_names)
        try:
            super().__init__(setup)
        except ProbekitError as error:
            if setup.loading.is_loaded:
                raise
            raise ProbekitError(
                f"{error} With --server, only its config and tokenizer are read; --server-model names it on the server."
            ) from None
        self._server = Server(self.checkpoint, client, remote.server_model)

    def settings(self) -> dict[str, Any]:
        if self.observer and not self.observer.projections:
            return self._settings() | {"confidences": True}
        return super().settings()

    def context_limit(self) -> int:
        return self._server.context_length

    def _settings(self) -> dict[str, Any]:
        """With no weights to fingerprint, names are all that tell two models apart."""
        return {"model": self.checkpoint.name, "dtype": None, "server_model": self._server.served}

    def _sample_observed(self, requests: NamedRequests, sampling: Sampling, observer: Observer) -> Iterator[Step]:
        if not observer.projections:  # the confidences are all that it reads, and the server has those
            yield from self._sample(requests, sampling, observer.confidences)
        elif observer.is_live:
            for name, request in requests.items():
                yield from self._follow(name, request, sampling, observer)
        else:
            yield from super()._sample_observed(requests, sampling, observer)

    def _sample(self, requests: NamedRequests, sampling: Sampling, confidences: str = "unused") -> Iterator[Step]:
        """A refused prompt fails alone. After any other failure no new request starts, but those under way are kept."""
        if not requests:
            return
        dialects = self._server.dialects(sampling, confidences)
        failures, stopped = list[ProbekitError](), threading.Event()

        def ask(name: str) -> Step | None:
            if stopped.is_set():
                return None
            try:
                completion = self._server.ask(dialects, sampling, requests[name])
            except ProbekitError as error:
                failures.append(error)
                stopped.set()
                return None
            return Step(len(completion.token_ids), {name: completion})

        # Its threads are daemons, so Ctrl-C need not wait for them.
        with ThreadPool(self.setup.batch_size or _CONCURRENCY) as threads:
            try:
                yield from filter(None, threads.imap_unordered(ask, requests))
            finally:
                stopped.set()
        if failures:
            raise failures[0]

    def _follow(self, name: str, request: Request, sampling: Sampling, observer: Observer) -> Iterator[Step]:
        """Replay one response while it is streamed."""
        model, projector = self.model, Projector(observer.projections)
        replay, tracker = Replay(model, projector, projector.reads_topk), observer.watch(name, request, sampling)
        tokens, confidences, chunks, replayed = list[int](), list[float](), [], 0

        def read(start: int, end: int) -> np.ndarray:
            projected = replay.feed(tokens[start:end])
            if not projector.reads_topk:
                projected[:, CONFIDENCE] = confidences[start:end]
            return projected

        first = replay.start(request.prompt_ids)
        tracker.take(tokens, first, False)
        for chunk in self._server.stream(request, sampling, with_confidence=not projector.reads_topk):
            tokens += chunk.token_ids
            confidences += chunk.confidences
            chunks.append(chunk)
            if len(request.prompt_ids) + len(tokens) > model.context_length:
                raise ProbekitError(
                    f"The server's response outgrew the context of {model.name}. Lower --max-new-tokens."
                )
            if len(tokens) > replayed + CHUNK:
                start, replayed = replayed, len(tokens) - 1  # the latest token may prove to be the last
                tracker.take(tokens, read(start, replayed), False)
                yield Step(replayed - start, {})
        completion = join_chunks(self.checkpoint, chunks)
        tracker.take(tokens, read(replayed, len(tokens)) if tokens else first[:0], True)
        yield Step(len(tokens) - replayed, {name: tracker.annotate(completion)})
