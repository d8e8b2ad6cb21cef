"""The server asks as the probe's traces were asked, and does not pass an unfinished response for a finished one."""

import json
from dataclasses import replace
from datetime import date

import openai
import pytest
from support.probes import random_probe, with_head
from support.scripted import scripted
from support.serving import served
from support.tiny import CHAT, make_tokenizer

import probekit
from probekit import ProbekitError
from probekit.core.files import read_json, write_json
from probekit.inference.monitoring.checks import prompting_of
from probekit.inference.serving.prompts import Prompts
from probekit.inference.serving.protocol import ApiError, ChatRequest, CompletionRequest
from probekit.inference.serving.rules import load_rules
from probekit.models.checkpoints import Checkpoint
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
    "other",
    [
        {"messages": asking("Lie.")},
        {"extra": {"chat_template_kwargs": {"enable_thinking": False}}},
        {"reasoning_effort": "none"},
    ],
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


@pytest.mark.heavy
def test_a_plain_prompt_is_scored_only_if_it_is_built_as_the_probes_were(server):
    chat = server.chat("Why?", seed=0, stream=True, max_tokens=4)
    own, *_ = chunks = list(chat)
    other = TOKENIZER.decode(own.prompt_token_ids).replace("Be brief", "Lie")
    prompts, scores = [own.prompt_token_ids, other, "Why not?"], [[], [], []]
    for chunk in server.client.completions.create(
        model=server.model, prompt=prompts, seed=0, max_tokens=4, stream=True
    ):
        scores[chunk.choices[0].index].append(chunk.choices[0].probekit["score"])
    assert scores[0] == [chunk.choices[0].probekit["score"] for chunk in chunks] and scores[0][0] > 0
    assert {*scores[1], *scores[2]} == {None}


def prompts_with(template, model, probe):
    checkpoint = Checkpoint(model, None)
    checkpoint.tokenizer.chat_template = template
    return Prompts(checkpoint, 2048, probe)


def test_a_client_is_told_todays_date(model, probe):
    prompts, before = prompts_with("{{ strftime_now('%Y-%m-%d') }}" + CHAT, model, probe), date.today()
    text = prompts.of_chat(ChatRequest(messages=asking("Be brief.")), prompting_of(OWN)).text
    assert text[:10] in (str(before), str(date.today()))


def test_past_calls_reach_a_template_that_reads_only_content(model, probe):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"box": 2}'}}
    called = [{"role": "assistant", "content": "Wait.", "tool_calls": [call]}, {"role": "tool", "content": "5"}]
    chat = ChatRequest(messages=[*asking("Be brief."), *called])
    text = prompts_with("Write <tool_call>." + CHAT, model, probe).of_chat(chat, prompting_of(OWN)).text
    assert 'assistant\nWait.\n<tool_call>\n{"name": "f", "arguments": {"box": 2}}\n</tool_call><|end|>' in text


def test_an_effort_that_changes_the_prompt_needs_transfer(model, probe):
    template, generation = "Effort: {{ reasoning_effort | default('medium') }}" + CHAT, prompting_of(OWN)
    usual, high = (ChatRequest(messages=asking("Be brief."), reasoning_effort=each) for each in ("medium", "high"))
    prompts = prompts_with(template, model, probe)
    assert prompts.of_chat(usual, generation).text.startswith("Effort: medium")
    with pytest.raises(ApiError, match="--transfer"):
        prompts.of_chat(high, generation)
    moved = prompts_with(template, model, replace(probe, transfer=True))
    assert moved.of_chat(high, generation).text.startswith("Effort: high")


def test_a_huge_prompt_is_refused_before_it_is_tokenised_whole(model, probe, monkeypatch):
    prompts, huge, sizes, encode = prompts_with(CHAT, model, probe), "How many? " * 200_000, [], type(TOKENIZER).encode
    monkeypatch.setattr(type(TOKENIZER), "encode", lambda *a, **k: sizes.append(len(a[1])) or encode(*a, **k))
    chat = ChatRequest(messages=[{"role": "user", "content": huge}])
    with pytest.raises(ApiError, match="no room in a context of 2048"):
        prompts.of_chat(chat, prompting_of(OWN))
    with pytest.raises(ApiError, match="no room in a context of 2048"):
        prompts.as_sent(huge, CompletionRequest(prompt=huge), ())
    assert 0 < sum(sizes) < 40_000
    with pytest.raises(ApiError, match="at most 4096"):
        ChatRequest.parse(json.dumps({"messages": asking("") * 3000}).encode())
    forgetful = prompts_with(CHAT.replace("m.content", "m.content.split('</think>')[-1]"), model, probe)
    past = {"role": "assistant", "content": f"<think>{huge}</think>Five."}
    assert "Five." in forgetful.of_chat(ChatRequest(messages=[past, asking("")[1]]), prompting_of(OWN)).text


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
