"""A key goes only to the server that it was given for. Every server and proxy here is on loopback."""

import httpx2
import pytest
from support.scripted import scripted

import probekit
from probekit.engines.client import HttpClient

PROBLEMS = [{"question": "What is 2 + 2?", "answer": "4"}]


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("PROBEKIT", "PROBEKIT_JUDGE", "PROBEKIT_TEACHER", "OPENAI"):
        monkeypatch.delenv(f"{name}_API_KEY", raising=False)
    for name in ("OPENAI_BASE_URL", "NO_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)


@pytest.fixture
def sent(monkeypatch):
    """The key of a request to a URL, and whether it would pass a proxy. Nothing leaves the process."""

    def answer(transport, request):
        found = [request.headers.get("authorization"), "Proxy" in type(transport._pool).__name__]
        return httpx2.Response(200, json=found)

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", answer)
    return lambda url: HttpClient(url, 0, 1).call("models", None, tuple)


@pytest.mark.parametrize(
    ("base", "url", "gets_it"),
    [
        (None, "https://api.openai.com/v1", True),
        (None, "https://API.openai.com:443", True),
        (None, "http://api.openai.com/v1", False),
        (None, "https://api.openai.com.invalid", False),
        (None, "http://gpu.invalid:8000", False),
        (None, "localhost:8000", False),
        ("http://localhost:8000/v1", "localhost:8000", True),
        ("http://localhost:8000/v1", "localhost:8001", False),
        ("http://localhost:8000/v1", "https://api.openai.com/v1", False),
    ],
)
def test_openais_key_goes_where_its_own_client_would_send_it(monkeypatch, sent, base, url, gets_it):
    monkeypatch.setenv("OPENAI_API_KEY", "sk")
    monkeypatch.setenv("OPENAI_BASE_URL", base or "")
    assert sent(url)[0] == ("Bearer sk" if gets_it else None)


@pytest.mark.parametrize(
    ("url", "key", "is_proxied"),
    [
        ("http://gpu.invalid", "sk", False),
        ("http://gpu.invalid", "", True),
        ("https://gpu.invalid", "sk", True),  # within a tunnel
        ("https://localhost", "sk", False),
        ("http://[::1]:8000", "", False),
        ("http://0.0.0.0:8000", "", False),
    ],
)
def test_no_proxy_can_read_a_key(monkeypatch, sent, url, key, is_proxied):
    monkeypatch.setenv("ALL_PROXY", "http://127.0.0.1:9")
    monkeypatch.setenv("PROBEKIT_API_KEY", key)
    assert sent(url)[1] is is_proxied


def test_a_request_to_loopback_skips_the_proxy(monkeypatch, model, tmp_path):
    with scripted(lambda _: "4") as server, scripted(lambda _: "5") as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("PROBEKIT_API_KEY", "sk")
        probekit.generate(PROBLEMS, model=model, server=server.url, samples=1, out=tmp_path / "t.jsonl")
    assert (server.keys, proxy.keys) == ({"Bearer sk"}, set())


@pytest.mark.parametrize(("own", "shared"), [(None, False), ("judge", False), (None, True)])
def test_the_judge_has_a_key_of_its_own(monkeypatch, model, tmp_path, own, shared):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("PROBEKIT_API_KEY", "subject")
    monkeypatch.setenv("PROBEKIT_JUDGE_API_KEY", own or "")
    with scripted(lambda _: "Verdict: yes") as subject, scripted(lambda _: "Verdict: yes") as judge:
        judging = {"grader": "judge", "judge": model, "judge_server": (subject if shared else judge).url}
        probekit.eval("accuracy", PROBLEMS, model=model, out=tmp_path, samples=1, server=subject.url, **judging)
    assert subject.keys == {"Bearer subject"}
    assert judge.keys == (set() if shared else {own and f"Bearer {own}"})
