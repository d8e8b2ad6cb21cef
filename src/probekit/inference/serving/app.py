"""The routes, and what guards them: the key, the limits, and noticing that a client has gone."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager, suppress
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from probekit.inference.serving.answers import Answer
from probekit.inference.serving.prompts import Prompt
from probekit.inference.serving.protocol import ApiError, ApiRequest, ChatRequest, CompletionRequest
from probekit.inference.serving.replies import ChatReply, Reply, TextReply, event
from probekit.inference.serving.sampler import Sampler
from probekit.inference.serving.service import ResponseSettings, Service

_BODY_SECONDS = 30  # for a request's body to arrive
_SEND_SECONDS = 120  # for a client to take any of a reply that is waiting for it
_DISCONNECTED = 499
_KINDS: dict[str, type[ApiRequest]] = {"/v1/chat/completions": ChatRequest, "/v1/completions": CompletionRequest}
_LARGE_BYTES = 2**16
_LARGE = ThreadPoolExecutor(1)  # tokenising takes hundreds of times a text's size, and small requests must not wait
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def make_app(service: Service, sampler: Sampler) -> FastAPI:
    app, name = FastAPI(openapi_url=None), service.checkpoint.name
    listing = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "probekit"}
    listing |= {"max_model_len": service.context_length}

    @app.exception_handler(ApiError)
    async def refused(_: Request, error: ApiError) -> Response:
        return _error_response(error)

    @app.exception_handler(HTTPException)
    async def unknown(request: Request, error: HTTPException) -> Response:
        message = (
            f"{error.detail}. This server has POST {' and '.join(_KINDS)}, and GET /v1/models, /health and /metrics."
        )
        return _error_response(ApiError(error.status_code, message))

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "failed"}, 503) if sampler.failure else JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(sampler.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        _require_key(request, service.key)
        return JSONResponse({"object": "list", "data": [listing]})

    @app.get("/v1/models/{model:path}")
    async def model(request: Request, model: str) -> Response:
        _require_key(request, service.key)
        _require_model(model, name)
        return JSONResponse(listing)

    completions = _Completions(service, sampler)
    app.router.routes += [Route(path, completions, methods=["POST"]) for path in _KINDS]
    return app


class _Completions:
    """A plain ASGI app, so that one block holds a request's places from its first byte to the reply's last."""

    def __init__(self, service: Service, sampler: Sampler) -> None:
        self._service, self._sampler, self._taken = service, sampler, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        metrics, start, status = self._sampler.metrics, time.monotonic(), _DISCONNECTED
        request, begun = Request(scope, receive), False

        async def tracked(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        async def refuse(error: ApiError) -> int:
            """A stream has already said 200, and ends with the error."""
            if begun:
                await send({"type": "http.response.body", "body": event(error.body)})
            else:
                await _error_response(error)(scope, receive, send)
            return error.status

        try:
            _require_key(request, self._service.key)
            body = await _body(request, self._service.max_request_bytes)
            status = await _while_connected(request, self._answer(body, request, tracked))
        except ApiError as error:
            status = await refuse(error)
        except asyncio.CancelledError:
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    status = await refuse(ApiError(503, "The server stopped before this request had ended."))
        except (ClientDisconnect, TimeoutError):
            pass
        except Exception:
            status = 500
            raise
        finally:
            metrics.requests.labels(status).inc()
        if status == 200:
            metrics.duration.observe(time.monotonic() - start)

    async def _answer(self, body: bytes, request: Request, send: Send) -> None:
        asked = _KINDS[request.scope["path"]].parse(body)
        _require_model(asked.model, self._service.checkpoint.name)
        settings, threads = self._service.settings_for(asked), _LARGE if len(body) > _LARGE_BYTES else None
        count = len(asked.prompt) if isinstance(asked, CompletionRequest) else 1

        async def write(data: bytes, more: bool = True) -> None:
            async with asyncio.timeout(_SEND_SECONDS):
                await send({"type": "http.response.body", "body": data, "more_body": more})

        with self._places(count * settings.generation.samples):
            prompts, reply = await asyncio.get_running_loop().run_in_executor(threads, self._begin, asked, settings)
            answer = Answer(self._sampler, settings, prompts, bool(asked.include_stop_str_in_output))
            async with aclosing(answer.pieces(bool(asked.stream))) as pieces:
                if not asked.stream:
                    choices = [each async for each in pieces]
                    whole = await asyncio.to_thread(lambda: JSONResponse(reply.whole(choices)))
                    await whole(request.scope, request.receive, send)
                    return
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                async for piece in pieces:
                    await write(reply.chunk(piece))
                await write(reply.ending(), more=False)

    def _begin(self, asked: ApiRequest, settings: ResponseSettings) -> tuple[list[Prompt], Reply]:
        """A prompt for each response, and the reply that they will fill."""
        service, generation = self._service, settings.generation
        if isinstance(asked, ChatRequest):
            prompts = [service.prompts.of_chat(asked, generation)]
            reply: Reply = ChatReply(asked, service, prompts, generation.samples)
        else:
            assert isinstance(asked, CompletionRequest)
            prompts = [service.prompts.as_sent(each, asked, generation.mode.tags) for each in asked.prompt]
            reply = TextReply(asked, service, prompts, generation.samples)
        return [each.sample(generation.seed, index) for each in prompts for index in range(generation.samples)], reply

    @contextmanager
    def _places(self, count: int) -> Iterator[None]:
        places = self._service.places
        if count > places:
            raise ApiError(400, f"That asks for {count} responses, and this server holds at most {places}.", "n")
        if self._taken + count > places:
            raise ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count


async def _while_connected(request: Request, work: Awaitable[None]) -> int:
    """The request's status. Its body has been read, so all that can still be received is that the client has gone."""
    working, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            return _DISCONNECTED
        working.result()
        return 200
    finally:
        working.cancel()
        gone.cancel()


async def _body(request: Request, most: int) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send JSON, with the header Content-Type: application/json.")  # which a web page cannot
    body, announced = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(_BODY_SECONDS), aclosing(request.stream()) as parts:
            while max(announced, len(body)) <= most:
                part = await anext(parts, None)
                if part is None:
                    return bytes(body)
                body += part
    except TimeoutError:
        raise ApiError(408, f"The request took over {_BODY_SECONDS} seconds to arrive.") from None
    raise ApiError(413, f"The request is over this server's limit of {most} bytes.", code="request_too_large")


def _require_key(request: Request, key: str | None) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if key and not (scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), key.encode())):
        raise ApiError(401, "The API key is missing or wrong. Send it as a Bearer token.", code="invalid_api_key")


def _require_model(asked: str | None, name: str) -> None:
    if asked not in (None, name):
        raise ApiError(404, f"This server runs only the model {name}.", "model", "model_not_found")


def _error_response(error: ApiError) -> Response:
    headers: dict[int, Any] = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    return JSONResponse(error.body, error.status, headers.get(error.status))
