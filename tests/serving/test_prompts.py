"""The server asks as the probe's traces were asked, and does not pass an unfinished response for a finished one."""

from dataclasses import replace

import openai
import pytest
from support.probes import random_probe, with_head
from support.scripted import scripted
from support.serving import served
from support.tiny import make_tokenizer

import probekit
from probekit import ProbekitError
from probekit.core.files import read_json, write_json
from probekit.inference.serving.rules import load_rules
from probekit.models.model import Model
from probekit.probes.saved import save_probe

TOKENIZER = make_tokenizer()
OWN = {"system": "Be brief.", "prompt_template": "Task: {question}", "prefill": "<think>\nSo", "max_new_tokens": 60}


@pytest.fixture(scope="module")
def probe(model_of):
    return replace(random_probe(Model(model_of(), dtype="float32")), sampling=[OWN])


@pytest.fixture(scope="module")
def server(model_of, probe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    save_probe(probe, folder / "probe")
    with served(folder, model=model_of(), probe=folder / "probe") as running:
        yield running


def asking(system):
    return [{"role": "system", "content": system}, {"role": "user", "content": "Task: Why?"}]


@pytest.mark.heavy
def test_the_probes_prompt_is_applied_once(server):
    expected = TOKENIZER.apply_chat_template(asking("Be brief."), add_generation_prompt=True, tokenize=False)
    for reply in (server.chat("Why?", max_tokens=1), server.chat(messages=asking("Be brief."), max_tokens=1)):
        assert TOKENIZER.decode(reply.prompt_token_ids) == f"{expected}<think>\nSo"


@pytest.mark.heavy
@pytest.mark.parametrize(
    "other", [{"messages": asking("Lie.")}, {"extra": {"chat_template_kwargs": {"enable_thinking": False}}}]
)
def test_a_clients_own_prompt_is_refused(server, other):
    with pytest.raises(openai.BadRequestError, match="--transfer") as refusal:
        server.chat(**other)
    assert "Be brief" not in str(refusal.value)


@pytest.mark.heavy
def test_thinking_that_a_stop_string_ends_is_unfinished(server):
    options = {"stop": ["e", "a"], "seed": 0, "n": 3}
    for choice in server.chat(**options).choices:
        assert choice.finish_reason == "stop"
        assert choice.probekit.items() >= {"score": None, "cut_off": True, "final": False}.items()
    (best,) = server.chat(extra={"probekit": {"strategy": "best-of-n"}}, **options).choices
    assert best.probekit.items() >= {"score": None, "answer": None, "assurance": 0, "cut_off": True}.items()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "[::]", "192.0.2.1", "example.invalid"])
def test_no_other_machine_is_served_without_a_key(model, probe, monkeypatch, host):
    def fail(*_):
        pytest.fail("it went on without a key")

    monkeypatch.delenv("PROBEKIT_API_KEY", raising=False)
    monkeypatch.setattr("probekit.inference.serving.job._bind", fail)
    monkeypatch.setattr("probekit.inference.serving.job.open_probed_model", fail)
    with pytest.raises(ProbekitError, match="has no key"):
        probekit.serve(model=model, probe=probe, host=host, port=0)


def test_another_prompt_or_dtype_is_refused_before_the_weights_load(model, probe, no_weights):
    no_weights()
    for options in ({"prompt_template": "{question}"}, {"system": ""}, {"dtype": "bfloat16"}):
        with pytest.raises(ProbekitError, match="--transfer"):
            probekit.serve(model=model, probe=probe, port=0, **options)
    with pytest.raises(ProbekitError, match="no column"):
        probekit.serve(model=model, probe=probe, port=0, prompt_template="{passage} {question}", transfer=True)


@pytest.mark.heavy
def test_a_threshold_holds_only_for_its_probe_and_prompt(model, probe, picks, tmp_path):
    probe, out = replace(probe, sampling=[OWN | {"prefill": None}]), tmp_path / "solved"
    with scripted(lambda _: "\\boxed{1}") as remote:
        options = {"server": remote.url, "samples": 1, "view": 0, "stop": "settle", "risk": 0.5, "delta": 0.5}
        probekit.solve(picks(range(100, 108)), model=model, probe=probe, out=out, **options)
    opened = Model(model, dtype="float32")
    assert list(load_rules([out], probe, opened)) == ["settle"]
    with pytest.raises(ProbekitError, match="not calibrated with this probe"):
        load_rules([out], with_head(probe, feature=probe.features[0]._replace(layer=0)), opened)
    with pytest.raises(ProbekitError, match="another prompt"):
        load_rules([out], replace(probe, sampling=[OWN]), opened)
    results = read_json(out / "results.json")
    results["options"]["sampling"]["system"] = "Lie."
    write_json(out / "results.json", results)
    with pytest.raises(ProbekitError, match="calibrated in another way"):
        load_rules([out], replace(probe, transfer=True), opened)
