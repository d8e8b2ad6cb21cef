"""`generate --server`, against a server of our own that can be told to misbehave."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tenacity
from support.tiny import make_tokenizer, read_jsonl

import probekit
from probekit import ProbekitError

TOKENIZER = make_tokenizer()
TEXT = "She has 7 apples."
IDS = [token for letter in TEXT for token in TOKENIZER.encode(letter)]  # not how the tokenizer would split it


def reply(**choice):
    return 200, {"choices": [{"finish_reason": "stop", **choice}]}


def exact(path, body):
    return reply(text=TEXT, token_ids=[*IDS, TOKENIZER.eos_token_id])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, body, self.headers["authorization"], time.monotonic()))
        if answer := self.server.answer(self.path, body):  # otherwise the connection just closes
            self.send(*answer)

    def send(self, status, content, headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"content-length": len(content)} | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("probekit.generation.client._BACK_OFF", tenacity.wait_exponential(0.002))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.seen, running.models, running.answer = [], ["served"], exact
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def generate(server, model, tmp_path, no_weights):
    no_weights()

    def call(**options):
        defaults = {"model": model, "limit": 2, "samples": 2, "server": f"http://127.0.0.1:{server.server_port}"}
        return read_jsonl(probekit.generate("builtin", out=tmp_path / "t.jsonl", **defaults | options))

    return call


def test_requests_run_at_once_carry_every_option_and_keep_exact_ids(server, generate):
    together = threading.Barrier(4, timeout=20)
    server.answer = lambda *request: (together.wait(), exact(*request))[1]
    traces = generate(temperature=0.6, top_p=0.9, max_new_tokens=50, retries=0)
    assert [(each["response_token_ids"], each["response"], each.get("warnings")) for each in traces] == [
        (IDS, TEXT, None)
    ] * 4
    assert [trace["sample"] for trace in traces] == [0, 1, 0, 1]
    bodies = [body for _, body, *_ in server.seen]
    assert sorted(body["prompt"] for body in bodies) == sorted(trace["prompt_token_ids"] for trace in traces)
    assert len({body["seed"] for body in bodies}) == 4
    sent = {"model": "served", "temperature": 0.6, "top_p": 0.9, "max_tokens": 50, "top_k": -1, "min_p": 0}
    assert all(sent.items() <= body.items() for body in bodies)


def test_the_prefill_goes_as_token_ids_and_the_stop_strings_are_to_be_kept(server, generate):
    trace = generate(prefill="So", stop_at=".")[0]
    path, body, *_ = server.seen[0]
    assert (path, body["stop"], body["include_stop_str_in_output"]) == ("/v1/completions", ["."], True)
    assert TOKENIZER.decode(body["prompt"]).endswith("assistant\nSo") and trace["prompt"].endswith("So")


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_a_plain_chat_server_gives_reasoning_apart_and_recorded_warnings(server, generate, capsys, field):
    def plain(path, body):
        if "chat" not in path or "top_k" in body:
            return 400, {"error": "unknown argument"}
        return reply(message={"content": TEXT, field: "Count them."})

    server.answer = plain
    trace = generate()[0]
    assert (trace["response"], trace["reasoning"]) == (TEXT, "Count them.")
    assert TOKENIZER.decode(trace["response_token_ids"]) == f"<think>\nCount them.\n</think>\n\n{TEXT}"
    assert ["own defaults" in trace["warnings"][0], "tokenised again" in trace["warnings"][1]] == [True, True]
    assert "in 4 of 4 new traces, the server gave no token ids" in capsys.readouterr().err


def test_passing_faults_are_retried_with_growing_waits(server, generate):
    faults = [
        None,
        (500, b"oops"),
        (200, b"<html>"),
        (200, {"choices": []}),
        (200, b'{"choi', {"content-length": 99}),
        reply(text="She", finish_reason="abort"),
        reply(text=None, token_ids=["7"]),
        (429, {}, {"retry-after": "1"}),
    ]
    queue = iter(faults)
    server.answer = lambda *request: next(queue, exact(*request))
    assert generate(limit=1, samples=1, retries=len(faults))[0]["response_token_ids"] == IDS
    times = [request[-1] for request in server.seen]
    assert times[-2] - times[-3] >= 0.002 * 2**6
    assert times[-1] - times[-2] >= 1


def test_a_request_that_hangs_is_tried_again(server, generate):
    server.answer = lambda *request: exact(*request) if len(server.seen) > 1 else time.sleep(2)
    assert generate(limit=1, samples=1, timeout=0.5)[0]["response"] == TEXT


def test_a_server_that_goes_down_loses_no_finished_trace(server, generate, tmp_path):
    server.answer = lambda *request: exact(*request) if len(server.seen) <= 3 else (503, {})
    with pytest.raises(ProbekitError, match=r"failed 2 time\(s\), last with status 503"):
        generate(batch_size=1, retries=1)
    assert len(read_jsonl(tmp_path / "t.jsonl")) == 3
    server.seen, server.answer = [], exact
    assert (len(generate()), len(server.seen)) == (4, 1)


def test_the_key_is_sent_and_never_stored_or_shown(server, generate, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PROBEKIT_API_KEY", "sk-secret")
    generate()
    assert {request[2] for request in server.seen} == {"Bearer sk-secret"}
    server.seen, server.answer = [], lambda *_: (401, {"error": "sk-secret is wrong"})
    with pytest.raises(ProbekitError, match=r"refused the key.*\[key\] is wrong"):
        generate(samples=3, batch_size=1)
    assert len(server.seen) == 1
    assert "secret" not in (tmp_path / "t.jsonl").read_text() + "".join(capsys.readouterr())


@pytest.mark.parametrize("ids", [[9999], IDS[::-1]])
def test_ids_of_another_tokenizer_are_refused(server, generate, ids):
    server.answer = lambda *_: reply(text=TEXT, token_ids=ids)
    with pytest.raises(ProbekitError, match="do not spell its text"):
        generate()


def test_one_of_several_served_models_must_be_named(server, generate):
    server.models = ["a", "b"]
    with pytest.raises(ProbekitError, match="--server-model: a, b"):
        generate()
    assert generate(server_model="b")[0]["sampling"]["server_model"] == "b"
    with pytest.raises(ProbekitError, match="server_model b there, a here"):
        generate(server_model="a", samples=3)


@pytest.mark.parametrize(
    "url", ["ftp://localhost", "http://[::1:80", "http://me:key@localhost/v1", "http://localhost/v1?key=k"]
)
def test_a_url_that_could_hold_a_key_is_refused(generate, url):
    with pytest.raises(ProbekitError, match="plain URL"):
        generate(server=url)
