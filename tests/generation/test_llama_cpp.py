"""`generate --server`, against llama.cpp with a real model."""

import shutil

import pytest
from support.llama_cpp import serving, write_gguf
from support.probes import random_probe
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.models.model import Model
from probekit.probes.saved import save_probe

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def url(real_model, tmp_path_factory):
    if not (program := shutil.which("llama-server")):
        pytest.skip("llama-server is not on the PATH; conda-forge has it, as llama.cpp")
    weights = write_gguf(real_model, tmp_path_factory.mktemp("gguf") / "model.gguf", "smollm")
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32"]
    hidden_defaults = ["--top-k", "1", "--min-p", "0.99", "--repeat-penalty", "2"]
    with serving(program, weights, "--api-key", "sesame", "--ctx-size", "2048", *exact, *hidden_defaults) as address:
        yield address
    weights.unlink()


@pytest.fixture
def generate(real_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PROBEKIT_API_KEY", "sesame")

    def call(name, questions=("Write a long story.",), **options):
        problems = write_jsonl(tmp_path / "p.jsonl", [{"question": question} for question in questions])
        defaults = {"model": real_model, "samples": 1, "max_new_tokens": 24, "dtype": "float32"}
        return read_jsonl(probekit.generate(problems, out=tmp_path / f"{name}.jsonl", **defaults | options))

    return call


def test_greedy_ids_equal_the_local_ones(url, generate):
    options = {"temperature": 0, "prompt_template": "{question}", "questions": ["Hi!", "Write a long story."]}
    served, local = generate("served", server=url, **options), generate("local", **options)
    assert [trace["finish_reason"] for trace in served] == ["stop", "length"]
    for trace in (*served, *local):
        del trace["sampling"]
    assert served == local


def test_the_servers_own_sampling_defaults_do_not_apply(url, generate):
    traces = generate("t", server=url, samples=6, max_new_tokens=10)
    assert len({trace["response"] for trace in traces}) > 3
    assert not any("warnings" in trace for trace in traces)


def test_ids_that_it_leaves_out_are_noticed(url, generate):
    (trace,) = generate("t", ["Repeat this: 龘龘龘龘"], server=url, temperature=0, prompt_template="{question}")
    assert not trace["response"].isascii()
    assert "tokenised again" in trace["warnings"][0]


def test_a_wrong_key_is_named(url, generate, monkeypatch):
    monkeypatch.setenv("PROBEKIT_API_KEY", "wrong")
    with pytest.raises(ProbekitError, match="refused the key"):
        generate("t", server=url)


def test_the_monitor_follows_its_stream(url, real_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PROBEKIT_API_KEY", "sesame")
    save_probe(random_probe(Model(real_model, dtype="float32"), layer=12, partial="steps"), tmp_path)
    options = {"model": real_model, "probe": tmp_path, "temperature": 0, "max_new_tokens": 24, "dtype": "float32"}
    for question in ("Hi!", "Write a long story."):
        options |= {"prompt": question, "prompt_template": "{question}"}
        served, local = (list(probekit.monitor(**options, server=server))[-1] for server in (url, None))
        assert all(served.get(key) == local.get(key) for key in ("response_token_ids", "finish_reason", "warnings"))
        assert served["scores"] == pytest.approx(local["scores"], abs=1e-3)
        assert served["confidences"] == pytest.approx(local["confidences"], abs=0.05)
