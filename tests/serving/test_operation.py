"""Leaving the server running: its queue, clients that go away, its metrics and its end."""

import asyncio
import socket
import sys
from contextlib import nullcontext

import httpx2
import numpy as np
import openai
import pytest
import uvicorn
from starlette.responses import PlainTextResponse
from support.probes import random_probe, with_head
from support.serving import served
from support.tiny import make_tokenizer
from transformers import AutoModelForCausalLM

import probekit
from probekit import ProbekitError
from probekit.inference.serving.connection import Connection
from probekit.models.model import Model
from probekit.probes.saved import save_probe

ENDLESS = {"temperature": 0, "max_tokens": 2000}


@pytest.fixture(scope="module")
def model(model_of, tmp_path_factory):
    """Its likeliest token is never the one that ends a response."""
    folder, network = tmp_path_factory.mktemp("endless"), AutoModelForCausalLM.from_pretrained(model_of())
    network.lm_head.weight.data[2] = 0
    network.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def serve(model, probe_for, tmp_path):
    return lambda **options: served(tmp_path, **{"model": model, "probe": probe_for(model)} | options)


@pytest.mark.heavy
def test_a_full_queue_refuses_at_once_and_a_client_that_leaves_frees_its_place(serve):
    with serve(batch_size=1, max_queue=1) as server:
        running, waiting = server.chat(stream=True, **ENDLESS), server.chat(stream=True, **ENDLESS)
        server.until(running_responses=1, waiting_responses=1)
        with pytest.raises(openai.RateLimitError) as refusal:
            server.chat()
        assert refusal.value.response.headers["retry-after"]
        waiting.close()
        running.close()
        server.until(running_responses=0, waiting_responses=0)
        with pytest.raises(openai.APITimeoutError):
            server.chat(timeout=0.2, **ENDLESS)
        server.until(**{"responses_total disconnected": 3, "requests_total 499": 3, "running_responses": 0})
        assert server.metrics()["generated_tokens_total"] < 2000
        assert len(server.chat(n=2, max_tokens=3).choices) == 2


@pytest.mark.heavy
def test_sigterm_lets_running_requests_end_and_takes_no_more(serve):
    with serve() as server:
        stream = server.chat(stream=True, temperature=0, max_tokens=200)
        chunks = [next(stream)]
        server.command.process.terminate()
        chunks += stream
        assert sum(len(chunk.choices[0].token_ids) for chunk in chunks) == 200
        with pytest.raises(httpx2.ConnectError):
            httpx2.get(f"{server.url}/health")
        assert server.command.wait() == 0, server.command.output


@pytest.mark.heavy
def test_the_drain_has_a_limit(serve):
    with serve(drain_timeout=0) as server:
        stream = server.chat(stream=True, **ENDLESS)
        server.command.process.terminate()
        with pytest.raises(openai.APIError, match="stopped before"):
            list(stream)
        assert server.command.wait() == 0 and "Traceback" not in server.command.output


@pytest.mark.heavy
def test_a_token_with_no_embedding_is_refused_and_a_sampler_that_keeps_failing_ends_the_server(serve, model, tmp_path):
    network, tokenizer = AutoModelForCausalLM.from_pretrained(model), make_tokenizer()
    tokenizer.add_tokens(["<image>"])
    network.model.embed_tokens.weight.data[tokenizer.encode("~")[0]] = np.nan
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path / "odd")
    save_probe(random_probe(Model(str(tmp_path / "odd"))), tmp_path / "probe")
    with serve(model=tmp_path / "odd", probe=tmp_path / "probe") as server:
        with pytest.raises(openai.BadRequestError, match="no embedding for the token <image>"):
            server.chat("What is <image>?")
        for question in "~~a~~~":
            with pytest.raises(openai.InternalServerError) if question == "~" else nullcontext():
                server.chat(question, max_tokens=2, temperature=0)  # a draw could be "~" too
        assert server.command.wait() == 2 and "cannot go on" in server.command.output


@pytest.mark.heavy
def test_the_share_of_far_responses_is_that_of_the_replies(serve, model, tmp_path):
    probe = random_probe(Model(model), "mlp", "mean", partial=None)
    with serve() as server:
        assert not server.chat(max_tokens=4).choices[0].probekit["far"] and server.metrics()["far_share"] == 0
    save_probe(with_head(probe, random_projection=np.ones_like(probe.head.random_projection)), tmp_path / "far")
    with serve(probe=tmp_path / "far") as server:
        far = [choice.probekit["far"] for choice in server.chat(n=5, max_tokens=4, seed=0).choices]
        metrics = server.metrics()
    assert any(far) and (metrics["far_responses_total"], metrics["far_share"]) == (sum(far), sum(far) / 5)


def test_mistakes_show_before_the_weights_load(model, model_of, probe_for, no_weights, tmp_path):
    probe = probe_for(model)
    no_weights()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, words in [
            ({"port": taken.getsockname()[1]}, "another --host or --port"),
            ({"thresholds": tmp_path}, "no calibrated rule"),
            ({"api_key": " "}, "empty"),
            ({"model": model_of("llama")}, "another model"),
        ]:
            with pytest.raises(ProbekitError, match=words):
                probekit.serve(**{"model": model, "probe": probe, "port": 0} | options)


def test_a_missing_extra_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    monkeypatch.delitem(sys.modules, "probekit.inference.serving.job", raising=False)
    with pytest.raises(ProbekitError, match=r"probekit\[serve\]"):
        probekit.serve(model=model, probe="probe", port=0)


def test_a_connection_whose_headers_are_late_is_closed_and_a_slow_reply_is_not(monkeypatch):
    async def app(scope, receive, send):
        await asyncio.sleep(1)
        await PlainTextResponse("done")(scope, receive, send)

    async def trickled(reader, writer):
        writer.write(b"GET / HTTP/1.1\r\n")
        while not (reader.at_eof() or reader.exception()):
            writer.write(b"a: b\r\n")
            await asyncio.sleep(0.05)

    async def clients(listening):
        server = uvicorn.Server(uvicorn.Config(app, http=Connection, lifespan="off", ws="none", log_config=None))
        running = asyncio.create_task(server.serve([listening]))
        silent, slow, again = [await asyncio.open_connection(*listening.getsockname()) for _ in range(3)]
        again[1].write(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n")
        async with asyncio.timeout(20):
            await asyncio.gather(silent[0].read(), trickled(*slow), again[0].readuntil(b"done"))
            await trickled(*again)
        server.should_exit = True
        await running

    monkeypatch.setattr("probekit.inference.serving.connection._HEADER_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as listening:
        asyncio.run(clients(listening))
