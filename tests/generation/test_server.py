"""`generate --server`, against a server of our own that can be told to misbehave."""

import json
import shutil
import ssl
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tenacity
from support.tiny import make_tokenizer, read_jsonl, write_jsonl
from tokenizers import normalizers
from transformers import AutoTokenizer

import probekit
from probekit import ProbekitError
from probekit.core.job import complete
from probekit.data.problems import Problem
from probekit.engines.chat import CachedChatClient
from probekit.engines.interface import Sampling
from probekit.engines.job import GenerationJob
from probekit.engines.options import ServerOptions
from probekit.engines.registry import open_engine
from probekit.engines.requests import GenerationConfig
from probekit.models.options import ModelOptions

TOKENIZER = make_tokenizer()
TEXT = "She has 7 apples."
IDS = [token for letter in TEXT for token in TOKENIZER.encode(letter)]  # not how the tokenizer would split it


def reply(**choice):
    return 200, {"choices": [{"finish_reason": "stop", **choice}]}


def exact(path, body):
    return reply(text=TEXT, token_ids=[*IDS, TOKENIZER.eos_token_id])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": [{"id": name, **self.server.listing} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, body, self.headers["authorization"], time.monotonic()))
        if callable(answer := self.server.answer(self.path, body)):
            self.send_response(200)
            self.end_headers()
            with suppress(ConnectionError):
                answer(self.wfile)
        elif answer:  # otherwise the connection just closes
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
    monkeypatch.setattr("probekit.engines.client._BACK_OFF", tenacity.wait_exponential(0.002))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.seen, running.models, running.answer, running.listing = [], ["served"], exact, {}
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


def test_ollamas_ignored_options_are_recorded_and_top_k_is_refused(server, generate, tmp_path):
    def ollama(path, body):
        if "chat" not in path:
            return 400, {"error": "the prompt must be a string"}
        return 200, reply(message={"content": TEXT})[1] | {"system_fingerprint": "fp_ollama"}

    server.answer = ollama
    with pytest.raises(ProbekitError, match="Leave --top-k out"):
        generate(top_k=5)
    assert all("own defaults" in trace["warnings"][0] for trace in generate())


def test_a_reasoning_model_of_openais_gets_its_limit_under_the_name_that_it_takes(server, generate):
    def strict(path, body):
        unknown = body.keys() - {"model", "messages", "max_completion_tokens", "temperature", "seed"}
        return (400, {"error": f"Unsupported: {min(unknown)}"}) if unknown else reply(message={"content": TEXT})

    server.answer = strict
    assert [trace["response"] for trace in generate(max_new_tokens=50, temperature=1, top_p=1)] == [TEXT] * 4
    assert server.seen[-1][1]["max_completion_tokens"] == 50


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


def test_a_server_that_names_another_hub_model_is_refused(server, generate, real_model):
    server.models, name = ["family/larger"], "HuggingFaceTB/SmolLM2-135M-Instruct"
    with pytest.raises(ProbekitError, match=r"runs family/larger.*--server-model family/larger"):
        generate(model=name)
    assert not server.seen
    assert generate()  # a folder may hold any model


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


@pytest.fixture
def ask(server, model, tmp_path, no_weights, monkeypatch):
    """A command on three problems, of which the second is the one that tests single out."""
    no_weights()
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)
    rows = [{"question": text, "answer": "7"} for text in ("First?", "Forbidden? " * 9, "Third?")]
    problems, url = write_jsonl(tmp_path / "set.jsonl", rows), f"http://127.0.0.1:{server.server_port}"
    defaults = {"model": model, "server": url, "samples": 2, "prompt_template": "{question}", "out": tmp_path / "out"}
    return lambda command, *test, **options: command(*test, problems, **defaults | options)


def streamed(tops=None, tokens=IDS, finish="stop"):
    """`tops` gives the top log-probabilities at each position."""

    def write(file):
        for position, token in enumerate(tokens):
            choice = {"text": TOKENIZER.decode([token]), "token_ids": [token]}
            choice |= {"logprobs": {"top_logprobs": [tops(position)]}} if tops else {}
            file.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        if finish:
            file.write(f"data: {json.dumps({'choices': [{'finish_reason': finish}]})}\n\n".encode())

    return write


def ranks(scale=1.0, count=20):
    return {str(rank): -scale * rank for rank in range(1, count + 1)}


def refusing(refusal):
    def answer(path, body):
        if "Forbidden" in TOKENIZER.decode(body["prompt"]):
            return refusal
        return streamed(lambda _: ranks()) if body.get("stream") else exact(path, body)

    return answer


@pytest.mark.parametrize("refusal", [(400, {"error": "flagged"}), reply(text="", finish_reason="content_filter")])
def test_a_refused_prompt_is_named_and_the_rest_are_finished(server, ask, tmp_path, refusal):
    server.answer, out = refusing(refusal), tmp_path / "t.jsonl"
    with pytest.raises(ProbekitError, match=r"(?s)2 request.*'Forbidden.*(flagged|filter).*the other 4 traces"):
        ask(probekit.generate, out=out, batch_size=1)
    assert [(each["question"], each["response_token_ids"]) for each in read_jsonl(out)] == [
        (question, IDS) for question in ("First?", "First?", "Third?", "Third?")
    ]
    server.seen, server.answer = [], exact
    assert (len(read_jsonl(ask(probekit.generate, out=out))), len(server.seen)) == (6, 2)


@pytest.mark.parametrize("command", [[probekit.solve], [probekit.eval, "accuracy"]])
@pytest.mark.heavy
def test_other_commands_go_on_and_say_what_was_refused(server, ask, capsys, command):
    server.answer = refusing((400, {}))
    assert "2 request(s) were refused" in json.dumps(dict(ask(*command)))
    assert "'Forbidden" in capsys.readouterr().err
    server.answer = lambda path, body: streamed() if body.get("stream") else exact(path, body)
    assert "were refused" not in json.dumps(dict(ask(*command)))


def test_an_early_refusal_moves_nothing_to_the_chat_endpoint(server, generate):
    server.answer = lambda *request: exact(*request) if len(server.seen) > 1 else (400, {})
    assert [trace["response_token_ids"] for trace in generate(batch_size=1)] == [IDS] * 4
    assert {path for path, *_ in server.seen} == {"/v1/completions"}


def test_the_servers_context_bounds_each_request(server, ask, tmp_path):
    def answer(_, body):
        assert len(body["prompt"]) + body["max_tokens"] == 40
        return reply(
            text="7" * body["max_tokens"], token_ids=TOKENIZER.encode("7") * body["max_tokens"], finish_reason="length"
        )

    server.listing, server.answer = {"max_model_len": 40}, answer
    with pytest.raises(ProbekitError, match="no room in a context of 40"):
        ask(probekit.generate, out=tmp_path / "t.jsonl")
    warnings = [trace["warnings"] for trace in read_jsonl(tmp_path / "t.jsonl")]
    assert warnings == [["the response was cut off by a context of 40 tokens"]] * 4


def test_samples_that_a_smaller_context_cut_off_are_not_reused(server, generate, model, tmp_path):
    def filling(_, body):
        ids = (IDS * 30)[: body["max_tokens"]]
        return reply(text=TOKENIZER.decode(ids), token_ids=ids, finish_reason="length")

    def lengths(context):
        """Of a trace in a folder of results, and of a chat client's reply."""
        server.listing = {"max_model_len": context}
        remote = ServerOptions(server=f"http://127.0.0.1:{server.server_port}")
        engine, problem = open_engine(remote, ModelOptions(model=model)), Problem("p", "Why?", None)
        generation = GenerationConfig(Sampling(500), 1, 0, None, "{question}")
        (trace,) = read_jsonl(complete(GenerationJob(engine, [problem], tmp_path / "own.jsonl", generation)))
        client = CachedChatClient(engine, generation, tmp_path / "replies.jsonl")
        traces = [trace, client.ask([client.plain(problem)])[0].to_record()]
        return [len(each["prompt_token_ids"] + each["response_token_ids"]) for each in traces]

    server.answer = filling
    assert [lengths(context) for context in (40, 40, 60, 60)] == [[40, 40], [40, 40], [60, 60], [60, 60]]
    assert len(server.seen) == 4
    server.listing = {"max_model_len": 300}
    generate(prompt_template="{question}", limit=1, samples=1)
    server.listing = {"max_model_len": 400}
    with pytest.raises(ProbekitError, match="cut off by a context of 300 tokens"):
        generate(prompt_template="{question}", limit=1, samples=1)


@pytest.mark.parametrize("text", ["The mean y\u0304 is 7 \u2126.", "\u0301e\u0301"])
def test_text_that_the_tokenizer_would_normalise_is_kept(server, generate, model, tmp_path, text):
    folder, ids = shutil.copytree(model, tmp_path / "nfc"), TOKENIZER.encode(text)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    tokenizer.save_pretrained(folder)
    assert AutoTokenizer.from_pretrained(folder).encode(text) != ids
    server.answer = lambda *_: reply(text=text, token_ids=ids)
    assert generate(model=str(folder))[0]["response"] == text


def confidence_of(ask, **options):
    (tests,) = ask(probekit.eval, "confidence", **options)["models"].values()
    return tests["confidence"]["metrics"].get("confidence_right", {}).get("value"), tests["confidence"]


def test_a_token_whose_top_strings_repeat_is_left_out_of_the_confidence(server, ask):
    server.answer = lambda *_: streamed(lambda position: ranks(count=19 if position == 4 else 20))
    value, results = confidence_of(ask)
    assert value == 10.5 and "6 token(s) lack" in results["notes"][0]
    assert server.seen[0][1]["return_tokens_as_token_ids"]


@pytest.mark.parametrize(
    ("is_raw", "temperature", "expected"), [(False, 0.7, None), (False, 1, 10.5), (True, 0.7, 10.5)]
)
@pytest.mark.heavy
def test_probabilities_after_the_temperature_are_not_taken_as_raw(server, ask, is_raw, temperature, expected):
    server.listing = {"owned_by": "sglang"}
    server.answer = lambda _, body: streamed(lambda _: ranks(1 if is_raw else 1 / body["temperature"]))
    value, results = confidence_of(ask, temperature=temperature)
    assert value == expected and (expected or "SGLANG_RETURN_ORIGINAL_LOGPROB" in results["reason"])


def test_a_dropped_stream_is_tried_again(server, ask):
    whole, dropped = streamed(lambda _: ranks()), streamed(lambda _: ranks(3), IDS[:5], None)
    server.answer = lambda *_: whole if len(server.seen) % 2 == 0 else dropped
    assert confidence_of(ask, batch_size=1, retries=1)[0] == 10.5


@pytest.mark.parametrize("command", [[probekit.generate], [probekit.eval, "confidence"]])
@pytest.mark.heavy
def test_the_timeout_bounds_a_reply_that_trickles(server, ask, tmp_path, command):
    def trickle(file):
        for _ in range(500):
            file.write(b" ")
            time.sleep(0.02)

    server.answer, start = lambda *_: trickle, time.monotonic()
    with pytest.raises(ProbekitError, match=r"took over --timeout 0\.2"):
        ask(*command, out=tmp_path / "t.jsonl", timeout=0.2, retries=0)
    assert time.monotonic() - start < 5


def test_certificates_are_not_read_for_every_request(generate, monkeypatch):
    contexts, make = [], ssl.SSLContext.__new__
    monkeypatch.setattr(ssl.SSLContext, "__new__", lambda *a, **k: contexts.append(0) or make(*a, **k))
    generate(samples=10)
    assert 0 < len(contexts) < 10


@pytest.mark.parametrize("gives_probabilities", [True, False])
@pytest.mark.heavy
def test_a_vote_is_sampled_on_a_server_with_no_weights_here(server, ask, gives_probabilities):
    if gives_probabilities:
        server.answer = lambda *_: streamed(lambda _: ranks())
    else:
        server.answer = lambda path, body: (400, {}) if "logprobs" in body else exact(path, body)
    server.listing = {"owned_by": "vllm"}
    results = ask(probekit.solve, temperature=0.7)
    names = [each["name"] for each in results["comparison"]["strategies"]]
    assert results["chosen"]["accuracy"] == 1 and ("confidence-weighted" in names) == gives_probabilities
    assert results["tokens"] == 6 * len(IDS)
    if not gives_probabilities:
        with pytest.raises(ProbekitError, match="needs each token's top 20"):
            ask(probekit.solve, strategy="confidence-weighted", temperature=0.7)


@pytest.mark.heavy
def test_a_server_that_comes_to_refuse_everything_stops_the_job(server, ask):
    server.answer = lambda *_: (
        streamed(lambda _: ranks()) if len(server.seen) == 1 else (404, {"error": "no such model"})
    )
    with pytest.raises(ProbekitError, match=r"no such model.*now refuses every prompt"):
        ask(probekit.solve, batch_size=1)
