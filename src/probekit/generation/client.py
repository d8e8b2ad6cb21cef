"""HTTP to a server that speaks the OpenAI protocol: the key, retries and back-off.

The `openai` client would still need all of this around it: it does not retry a malformed reply, it retries status 501,
and it waits at most 8 seconds between tries, which a server that is restarting outlasts.
"""

import ipaddress
import json
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx2
import tenacity

from probekit.core.console import warn
from probekit.core.errors import ProbekitError

Result = TypeVar("Result")

KEY_NAME = "PROBEKIT_API_KEY"
_KEY_NAMES = (KEY_NAME, "OPENAI_API_KEY")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
_BACK_OFF = tenacity.wait_exponential(multiplier=0.5, max=60) + tenacity.wait_random(0, 0.25)
_LIMITS = httpx2.Limits(max_connections=None, keepalive_expiry=2)  # uvicorn closes an idle connection after 5 seconds


class Refused(ProbekitError):
    """The server understood the request, and will not take it in this form."""


class Filtered(Refused):
    """The server took the request, and withheld the response."""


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
                f"--server takes a plain URL such as http://localhost:8000/v1. Put a key in {KEY_NAME}."
            )
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self.url = f"{parts.scheme}://{parts.netloc}{path if '/v1' in path else f'{path}/v1'}"
        self._key = next(filter(None, map(os.environ.get, _KEY_NAMES)), "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ProbekitError(f"The key in {' or '.join(_KEY_NAMES)} has characters that no key has. Set it again.")
        if self._key and not os.environ.get(KEY_NAME) and not _may_have_openai_key(parts.scheme, parts.hostname):
            _warn_of_key(f"{parts.scheme}://{parts.hostname}")
        self._retries, self._timeout = retries, timeout
        self._http = httpx2.Client(  # one for all requests, since making one reads every certificate
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(timeout, connect=min(timeout, 10)),
            limits=_LIMITS,
        )
        weakref.finalize(self, self._http.close)

    def call(self, path: str, body: Any, read: Callable[[Any], Result]) -> Result:
        """`read` the JSON reply to a POST, or to a GET if there is no body. It is one of the `attempts`."""
        with self._send(path, body) as content:
            return read(json.loads(b"".join(content)))

    def events(self, path: str, body: Any, read: Callable[[Any], Result]) -> Iterator[Result]:
        """`read` each server-sent event of the reply to a POST. It is one of the `attempts`."""
        with self._send(path, body) as content:
            for line in _lines(content):
                if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()) != b"[DONE]":
                    yield read(json.loads(data))

    def attempts(self, path: str, most: int | None = None) -> tenacity.Retrying:
        """Call it with a function, or iterate over it. It tries again after each `RetryableError`."""
        tries = 1 + min(self._retries, most or self._retries)

        def give_up(state: tenacity.RetryCallState) -> None:
            fault = state.outcome.exception() if state.outcome else None
            raise ProbekitError(
                f"{self.url}/{path} failed {tries} time(s), last with {self._hidden(str(fault))}. Check that the "
                "server is up, and run the command again: finished traces are kept."
            )

        retry, stop = tenacity.retry_if_exception_type(RetryableError), tenacity.stop_after_attempt(tries)
        return tenacity.Retrying(retry=retry, stop=stop, wait=_wait, retry_error_callback=give_up)

    @contextmanager
    def _send(self, path: str, body: Any) -> Iterator[Iterator[bytes]]:
        """The reply's content. A reply of the wrong shape, which raises one of Python's own errors, may be retried."""
        method, deadline = "GET" if body is None else "POST", time.monotonic() + self._timeout

        def in_time(reply: httpx2.Response) -> Iterator[bytes]:
            for piece in reply.iter_bytes():
                if time.monotonic() > deadline:  # the library's timeout is for each read alone
                    raise RetryableError(f"a reply that took over --timeout {self._timeout:g} seconds")
                yield piece

        try:
            with self._http.stream(method, f"{self.url}/{path}", json=body) as reply:
                if not reply.is_success:
                    raise self._error(path, reply, b"".join(in_time(reply)).decode(errors="replace"))
                yield in_time(reply)
        except httpx2.InvalidURL as error:
            raise ProbekitError(
                f"--server is not a valid URL ({error}). Give one such as http://localhost:8000."
            ) from None
        except httpx2.RequestError as error:
            raise RetryableError(f"{type(error).__name__} ({error})") from None
        except ProbekitError:
            raise
        except _MALFORMED as error:
            raise RetryableError(f"a malformed reply ({type(error).__name__}: {error})") from None

    def _error(self, path: str, reply: httpx2.Response, text: str) -> Exception:
        status = f"status {reply.status_code} ({' '.join(self._hidden(text).split())[:300]})"
        if reply.status_code in (401, 403):
            return ProbekitError(f"{self.url} refused the key, with {status}. Set {KEY_NAME} to a valid one.")
        if reply.status_code in (408, 409, 429) or (reply.is_server_error and reply.status_code != 501):
            return RetryableError(status, reply.headers.get("retry-after", ""))
        return Refused(f"{self.url}/{path} refused the request, with {status}.")

    def _hidden(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _may_have_openai_key(scheme: str, host: str) -> bool:
    return is_loopback(host) or (scheme == "https" and host.endswith(".openai.com"))


@cache
def _warn_of_key(origin: str) -> None:
    warn(
        f"{_KEY_NAMES[1]} will be sent to {origin}{'' if origin.startswith('https') else ', unencrypted'}. "
        f"If it is not meant for that host, unset it, or put that host's key in {KEY_NAME}."
    )


def _lines(content: Iterable[bytes]) -> Iterator[bytes]:
    """The library's own splitting would not notice the time while a line trickles in."""
    rest = b""
    for piece in content:
        *lines, rest = (rest + piece).split(b"\n")
        yield from lines
    yield rest


def _wait(state: tenacity.RetryCallState) -> float:
    fault = state.outcome.exception() if state.outcome else None
    return max(_BACK_OFF(state), getattr(fault, "wait", 0))
