"""HTTP to a server that speaks the OpenAI protocol: the key, retries and back-off.

The `openai` client would still need all of this around it: it does not retry a malformed reply, it retries status 501,
and it waits at most 8 seconds between tries, which a server that is restarting outlasts.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx2
import tenacity

from probekit.core.errors import ProbekitError

Result = TypeVar("Result")

_KEY_NAMES = ("PROBEKIT_API_KEY", "OPENAI_API_KEY")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
_BACK_OFF = tenacity.wait_exponential(multiplier=0.5, max=60) + tenacity.wait_random(0, 0.25)


class Refused(ProbekitError):
    """The server understood the request, and will not take it in this form."""


class RetryableError(Exception):
    """A fault that may be gone on the next try."""

    def __init__(self, what: str, retry_after: str = "") -> None:
        super().__init__(what)
        self.wait = min(int(retry_after), 300) if retry_after.isdigit() else 0


class HttpClient:
    def __init__(self, url: str, retries: int, timeout: float) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or "@" in parts.netloc:
            raise ProbekitError(
                f"--server takes a plain URL such as http://localhost:8000/v1. Put a key in {_KEY_NAMES[0]}."
            )
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self.url = f"{parts.scheme}://{parts.netloc}{path if '/v1' in path else f'{path}/v1'}"
        self._key = next(filter(None, map(os.environ.get, _KEY_NAMES)), "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ProbekitError(f"The key in {' or '.join(_KEY_NAMES)} has characters that no key has. Set it again.")
        self._retries, self._timeout = retries, httpx2.Timeout(timeout, connect=min(timeout, 10))

    def call(self, path: str, body: Any, read: Callable[[Any], Result], retries: int | None = None) -> Result:
        """`read` the JSON reply to a POST, or to a GET if there is no body. A reply of the wrong shape is retried."""

        def attempt() -> Result:
            with self._send(path, body) as reply:
                reply.read()
            try:
                return read(reply.json())
            except ProbekitError:
                raise
            except _MALFORMED as error:
                raise RetryableError(f"a malformed reply ({type(error).__name__}: {error})") from None

        return self._retried(path, retries, attempt)

    def events(self, path: str, body: Any, read: Callable[[Any], Result]) -> Iterator[Result]:
        """`read` each server-sent event of the reply to a POST. Once they have begun, a fault is not retried."""
        with ExitStack() as open_replies:
            reply = self._retried(path, None, lambda: open_replies.enter_context(self._send(path, body)))
            try:
                for line in reply.iter_lines():
                    if line.startswith("data:") and (data := line.removeprefix("data:").strip()) != "[DONE]":
                        yield read(json.loads(data))
            except ProbekitError:
                raise
            except (httpx2.RequestError, *_MALFORMED) as error:
                raise ProbekitError(
                    f"The stream from {self.url}/{path} broke off ({type(error).__name__}: "
                    f"{self._hidden(str(error))}). Check the server, and run the command again."
                ) from None

    def _retried(self, path: str, retries: int | None, attempt: Callable[[], Result]) -> Result:
        tries = 1 + min(self._retries, retries or self._retries)
        retry, stop = tenacity.retry_if_exception_type(RetryableError), tenacity.stop_after_attempt(tries)
        try:
            return tenacity.Retrying(retry=retry, stop=stop, wait=_wait, reraise=True)(attempt)
        except RetryableError as fault:
            raise ProbekitError(
                f"{self.url}/{path} failed {tries} time(s), last with {self._hidden(str(fault))}. Check that the "
                "server is up, and run the command again: finished traces are kept."
            ) from None

    @contextmanager
    def _send(self, path: str, body: Any) -> Iterator[httpx2.Response]:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        method, url = "GET" if body is None else "POST", f"{self.url}/{path}"
        try:
            with httpx2.stream(method, url, json=body, headers=headers, timeout=self._timeout) as reply:
                if not reply.is_success:
                    raise self._error(path, reply)
                yield reply
        except httpx2.InvalidURL as error:
            raise ProbekitError(
                f"--server is not a valid URL ({error}). Give one such as http://localhost:8000."
            ) from None
        except httpx2.RequestError as error:
            raise RetryableError(f"{type(error).__name__} ({error})") from None

    def _error(self, path: str, reply: httpx2.Response) -> Exception:
        reply.read()
        status = f"status {reply.status_code} ({' '.join(self._hidden(reply.text).split())[:300]})"
        if reply.status_code in (401, 403):
            return ProbekitError(f"{self.url} refused the key, with {status}. Set {_KEY_NAMES[0]} to a valid one.")
        if reply.status_code in (408, 409, 429) or (reply.is_server_error and reply.status_code != 501):
            return RetryableError(status, reply.headers.get("retry-after", ""))
        return Refused(f"{self.url}/{path} refused the request, with {status}.")

    def _hidden(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _wait(state: tenacity.RetryCallState) -> float:
    fault = state.outcome.exception() if state.outcome else None
    return max(_BACK_OFF(state), getattr(fault, "wait", 0))
