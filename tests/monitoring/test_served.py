"""`monitor --server`, against a server of our own that streams."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.probes import MEMBERS
from support.scripted import scripted
from support.tiny import make_tokenizer, read_jsonl, write_jsonl
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

import probekit
from probekit import ProbekitError

TOKENIZER = make_tokenizer()
TEXT = "She has 7 apples.\n\nThen she buys 5 more.\n\nSo she has 12 of them in all, which is a dozen."
IDS = [token for letter in TEXT for token in TOKENIZER.encode(letter)]  # not how the tokenizer would split it
TOP = {"top_logprobs": [{str(rank): -float(rank) for rank in range(1, 22)}]}
END = {"text": "", "token_ids": [2], "finish_reason": "stop"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        self.server.body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.end_headers()
        choices = self.server.choices
        for choice in choices(self.server.body) if callable(choices) else choices:
            if callable(choice):
                choice()
            else:
                self.wfile.write(f": alive\n\ndata: {json.dumps({'choices': [choice]})}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.choices = [*({"text": TOKENIZER.decode([i]), "token_ids": [i], "logprobs": TOP} for i in IDS), END]
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def follow(server, model):
    url = f"http://127.0.0.1:{server.server_port}"
    options = {"model": model, "prompt": "How many?", "server": url, "dtype": "float32", "retries": 1}
    return lambda probe: probekit.monitor(probe=probe, **options)


@pytest.mark.parametrize(
    "kind",
    [
        ("mlp", "mean", "steps"),
        ("attention", "mean", "steps"),
        ("mlp", "prompt", "mean"),
        ("topk", "first", "mean"),
        ("mlp", "mean", "steps", MEMBERS),
    ],
)
def test_a_replayed_stream_gets_the_offline_score(follow, model, probe_for, tmp_path, kind):
    probe = probe_for(model, *kind[:2], 1, *kind[2:])
    *tokens, trace = follow(probe)
    assert [token["token_id"] for token in tokens] == trace["response_token_ids"] == IDS
    path = write_jsonl(tmp_path / "t.jsonl", [trace])
    (scored,) = read_jsonl(probekit.score(path, model=model, probe=probe, out=path, dtype="float32"))
    assert tokens[-1]["score"] == trace["score"] == pytest.approx(scored["score"], abs=1e-4)


def test_scores_come_while_the_server_writes_and_no_later_layer_runs(follow, server, model, probe_for, monkeypatch):
    seen, layers, forward = threading.Event(), set(), Qwen3DecoderLayer.forward
    waited = []
    server.choices.insert(30, lambda: waited.append(seen.wait(30)))
    monkeypatch.setattr(
        Qwen3DecoderLayer,
        "forward",
        lambda self, *a, **k: layers.add(self.self_attn.layer_idx) or forward(self, *a, **k),
    )
    events = iter(follow(probe_for(model, partial="steps")))
    first = next(events)
    layers.clear()  # of the trials on loading, which run every layer
    seen.set()
    *tokens, _ = first, *events
    assert (waited, layers, server.body["logprobs"]) == ([True], {0, 1}, 20)
    assert {token["confidence"] for token in tokens} == {10.5}


def test_a_stream_without_ids_says_so(follow, server, model, probe_for):
    server.choices = [{"text": TEXT[:9]}, {"text": TEXT[9:], "finish_reason": "length"}]
    *tokens, trace = follow(probe_for(model, partial="steps"))
    assert (trace["response"], trace["cut_off"], tokens[0]["confidence"]) == (TEXT, True, None)
    assert "tokenised again" in trace["warnings"][0]


def test_a_stream_that_stops_short_is_an_error(follow, server, model, probe_for):
    server.choices.pop()
    with pytest.raises(ProbekitError, match="ended its stream before the response"):
        list(follow(probe_for(model)))


def test_a_dropped_stream_goes_on_from_its_last_token(follow, server, model, probe_for):
    whole, probe = server.choices, probe_for(model)
    *_, expected = follow(probe)
    first = server.body
    rest = {"prompt": first["prompt"] + IDS[:30], "max_tokens": first["max_tokens"] - 30}
    server.choices = lambda body: whole[30:] if rest.items() <= body.items() else whole[:30]
    assert list(follow(probe))[-1] == expected


@pytest.mark.heavy
def test_a_vote_on_a_server_is_scored_here(model, probe_for, tmp_path):
    probe, options = probe_for(model, "mlp", "mean", 1, "steps", MEMBERS), {"model": model, "dtype": "float32"}
    with scripted(lambda prompt: f"{TEXT} {len(prompt)}") as running:
        voting = {"strategy": "best-of-n", "samples": 2, "limit": 2, "server": running.url, "view": 1, "ig_steps": 2}
        probekit.solve("builtin", probe=probe, out=tmp_path / "out", **voting, **options)
    path = tmp_path / "out/samples/problems.jsonl"
    offline = read_jsonl(probekit.score(path, probe=probe, out=tmp_path / "s.jsonl", **options))
    assert [each["score"] for each in read_jsonl(path)] == pytest.approx([each["score"] for each in offline], abs=1e-4)
