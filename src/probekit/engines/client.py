"""HTTP to a server that speaks the OpenAI protocol: the key, retries and back-off.

The `openai` client would still need all of this around it: it does not retry a malformed reply, it retries status 501,
and it waits at most 8 seconds between tries, which a server that is restarting outlasts.
"""

import ipaddress
import json
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import SplitResult, urlsplit

import httpx2
import tenacity

from probekit.core.errors import ProbekitError

Result = TypeVar("Result")

KEY_NAME = "PROBEKIT_API_KEY"
_OPENAI_KEY_NAME = "OPENAI_API_KEY"
_PORTS = {"http": 80, "https": 443}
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
    def __init__(self, url: str, retries: int, timeout: float, key_names: Sequence[str] = (KEY_NAME,)) -> None:
        """`key_names` are the variables that may hold this server's own key."""
        parts, self._key_name = _split(url), key_names[0]
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or "@" in parts.netloc:
            raise ProbekitError(
                f"--server takes a plain URL such as http://localhost:8000/v1. Put a key in {self._key_name}."
            )
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self.url = f"{parts.scheme}://{parts.netloc}{path if '/v1' in path else f'{path}/v1'}"
        self._key = _read_key([*key_names, _OPENAI_KEY_NAME] if _owns_openai_key(url) else key_names)
        # A proxy reads all of a request that is not encrypted, and cannot reach this machine's own servers.
        is_direct = _is_this_machine(parts.hostname) or bool(self._key and parts.scheme == "http")
        self._retries, self._timeout = retries, timeout
        self._http = httpx2.Client(  # one for all requests, since making one reads every certificate
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(timeout, connect=min(timeout, 10)),
            limits=_LIMITS,
            transport=httpx2.HTTPTransport(limits=_LIMITS) if is_direct else None,  # with one, it uses no proxy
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
                data = line.removeprefix(b"data:").strip()
                if line.startswith(b"data:") and data != b"[DONE]":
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
            return ProbekitError(f"{self.url} refused the key, with {status}. Set {self._key_name} to a valid one.")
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


def same_server(one: str, other: str) -> bool:
    """Whether two URLs have the same scheme, host and port."""
    try:
        origins = {
            (parts.scheme, parts.hostname, parts.port or _PORTS[parts.scheme]) for parts in map(_split, (one, other))
        }
    except (ValueError, KeyError):
        return False
    return len(origins) == 1


def _split(url: str) -> SplitResult:
    try:
        return urlsplit(url if "://" in url else f"http://{url}")
    except ValueError:
        return urlsplit("")


def _is_this_machine(host: str) -> bool:
    """Servers print the address 0.0.0.0 as theirs, and a client that is given it reaches this machine."""
    return is_loopback(host) or host in ("0.0.0.0", "::") or f".{host}".rstrip(".").endswith(".localhost")


def _owns_openai_key(url: str) -> bool:
    """That key is for the server that OpenAI's own client would send it to."""
    return same_server(url, os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com")


def _read_key(names: Sequence[str]) -> str:
    for name in names:
        key = os.environ.get(name, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ProbekitError(f"The key in {name} has characters that no key has. Set it again.")
        if key:
            return key
    return ""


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
