"""A probe is used as it was trained, or else with --transfer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.probes import random_probe, with_head
from support.tiny import make_tokenizer, read_jsonl, write_jsonl
from transformers import AutoModelForCausalLM

import probekit
from probekit import ProbekitError
from probekit.data.traces import Trace
from probekit.inference.monitoring.checks import prompting_of
from probekit.inference.monitoring.observer import probe_settings
from probekit.models.extraction.prompts import VARIED, PromptReader
from probekit.models.model import Model
from probekit.probes.transfer import Conditions, differences_from_training
from probekit.store.layout import Feature

TOKENIZER = make_tokenizer()
QUESTION = "How many pens?"
OWN = {"system": "Be brief.", "prompt_template": "Task: {question}\nGo."}


@pytest.fixture(scope="module")
def plain(model_of):
    return random_probe(Model(model_of(), dtype="float32"), "residual")


@pytest.fixture
def probe(plain):
    return replace(plain, sampling=[OWN])


def chat(message, system=None):
    turns = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": message}]
    return TOKENIZER.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)


def scored(rows, tmp_path, **options):
    rows = [{"question": QUESTION, "response": "Seven of them."} | row for row in rows]
    return read_jsonl(probekit.score(write_jsonl(tmp_path / "t.jsonl", rows), out=tmp_path / "s.jsonl", **options))


def monitored(**options):
    return list(probekit.monitor(**{"prompt": QUESTION, "max_new_tokens": 4} | options))[-1]


@pytest.mark.parametrize(
    "settings",
    [
        {"system": None, "prompt_template": "{question}"},
        OWN,
        OWN | {"thinking": "none", "prefill": "So {question} is"},
        {"system": "Use {{braces}}.", "prompt_template": "{question} Put it in \\boxed{} or {{here}}."},
    ],
)
def test_a_rendered_prompt_is_read_back_into_its_settings(settings):
    found, question = PromptReader(TOKENIZER).recognise(
        prompting_of(settings).request(TOKENIZER, QUESTION)[0], QUESTION
    )
    del found["chat_template"]
    assert (found, question) == (settings, QUESTION)


def test_the_date_in_a_chat_template_is_no_other_prompt():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "Today: {{ strftime_now('%d %B %Y') }}\n" + tokenizer.chat_template
    found = PromptReader(tokenizer).recognise(f"Today: 17 March 2031\n{chat(QUESTION)}").settings
    assert found.items() >= {"system": None, "prompt_template": "{question}"}.items()


def test_tools_and_other_turns_are_no_part_of_the_prompts_settings():
    tokenizer, tools = make_tokenizer(), [{"type": "function", "function": {"name": "count"}}]
    tokenizer.chat_template = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}" + tokenizer.chat_template
    turns = [("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi"), ("user", f"Task: {QUESTION}\nGo.")]
    turns += [("assistant", "I will count."), ("tool", "7")]
    messages = [{"role": role, "content": text} for role, text in turns]
    prompt = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
    assert PromptReader(tokenizer).recognise(prompt, QUESTION, {"tools": tools}).settings.items() >= OWN.items()


def test_prompts_that_differ_in_every_trace_are_recorded_in_a_few_entries():
    reader, prompts = PromptReader(TOKENIZER), [chat(f"Example {n}.\n{QUESTION}") for n in range(100)]
    recorded = [reader.settings(Trace("", "", QUESTION, "r", prompt=each), each) for each in prompts]
    assert len(set(map(str, recorded))) == 9 and recorded[-1]["prompt_template"] == VARIED
    trained, unseen = Conditions({}, recorded), {"system": None, "prompt_template": "Example 200.\n{question}"}
    assert not differences_from_training(trained, Conditions({}, [unseen]))
    assert differences_from_training(trained, Conditions({}, [unseen | {"system": "Lie."}]))


@pytest.mark.parametrize(
    ("recipe", "prompt", "words"),
    [
        ({"weights": "b"}, {}, "its weights differ"),
        ({"config": {"rope": 2}}, {}, "its config differs"),
        ({"dtype": "bfloat16"}, {}, "another dtype"),
        ({}, {"system": None}, "the system message is not set"),
        ({}, {"prompt_template": None}, "the prompt template is"),
        ({}, {"thinking": "none"}, "the thinking mode is 'none'"),
        ({}, {"prefill": "So"}, "the prefill is 'So'"),
        ({}, {"chat_template": "y"}, "the chat template is"),
        ({}, {"plain_text": True}, "plain texts, where training had chats"),
    ],
)
def test_each_kind_of_difference_is_named(recipe, prompt, words):
    trained = Conditions({"weights": "a", "config": {"rope": 1}, "dtype": "float32"}, [OWN | {"chat_template": "x"}])
    same = trained.sampling[0] | {"seed": 5, "thinking_tags": ["<a>", "</a>"]}
    assert not differences_from_training(trained, Conditions(trained.recipe, [same]))
    (found,) = differences_from_training(trained, Conditions(trained.recipe | recipe, [same, same | prompt]))
    assert words in found.text


@pytest.mark.parametrize(
    ("sampling", "options", "prompt"),
    [
        (OWN | {"thinking_tags": ["<a>", "</a>"]}, {"thinking_tags": ["<a>", "</a>"]}, "{chat}"),
        (OWN | {"seed": 0, "thinking": "none", "prefill": "So: "}, {}, "{chat}<think>\n\n</think>\n\nSo: "),
        ({"rendered": "Q: {question}\nA:"}, {}, f"Q: {QUESTION}\nA:"),
    ],
)
def test_score_asks_as_the_probes_traces_were_asked(model, plain, tmp_path, sampling, options, prompt):
    prompt = prompt.format(chat=chat(f"Task: {QUESTION}\nGo.", "Be brief."))
    expected, other = scored([{"prompt": prompt}, {}], tmp_path, model=model, probe=plain)
    bare, same = scored(
        [{}, {"prompt": prompt}], tmp_path, model=model, probe=replace(plain, sampling=[sampling]), **options
    )
    assert [bare["score"], same["score"]] == pytest.approx([expected["score"]] * 2, abs=1e-6)
    assert abs(bare["score"] - other["score"]) > 1e-4


def test_a_message_that_holds_the_template_does_not_get_it_twice(model, probe, tmp_path):
    bare, whole = scored([{}, {"question": f"Task: {QUESTION}\nGo."}], tmp_path, model=model, probe=probe)
    assert bare["score"] == pytest.approx(whole["score"], abs=1e-6)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({}, {"prompt_template": "{question}"}),
        ({}, {"dtype": "bfloat16"}),
        ({"system": "Lie."}, {}),
        ({"prompt": chat(QUESTION, "Be brief.")}, {}),
        ({"prompt_token_ids": TOKENIZER.encode(f"Task: {QUESTION}\nGo.")}, {}),
        ({"prompt": chat(QUESTION), "sampling": {"system": None, "prompt_template": "{question}"}}, {}),
    ],
)
def test_score_needs_transfer_for_another_prompt_or_dtype(model, probe, tmp_path, no_weights, row, options):
    (moved,) = scored([row], tmp_path, model=model, probe=probe, transfer=True, **options)
    assert moved["score"] is not None and "another" in moved["scored_by"]["transfer"][0]
    no_weights()
    with pytest.raises(ProbekitError, match=r"another (prompt|dtype).*--transfer"):
        scored([row], tmp_path, model=model, probe=probe, **options)


def test_a_stores_prompt_is_checked_wherever_it_came_from(model, probe, tmp_path):
    def store(name, row, **options):
        traces = write_jsonl(tmp_path / f"{name}.jsonl", [{"question": QUESTION, "response": "Seven."} | row])
        return probekit.extract(traces, model=model, out=tmp_path / f"{name}.zarr", signals="residual", **options)

    own, logged = store("own", {}, **OWN), store("log", {"prompt": chat(f"Task: {QUESTION}\nGo.", "Be brief.")})
    assert probe.probabilities(own) == pytest.approx(probe.probabilities(logged))
    other = store("other", {"prompt_token_ids": TOKENIZER.encode(chat(QUESTION))})
    with pytest.raises(ProbekitError, match="another prompt"):
        probe.probabilities(other)
    assert probe.probabilities(other, transfer=True) != pytest.approx(probe.probabilities(own))


def test_monitor_takes_any_of_the_probes_prompts_and_no_other(model, plain, no_weights, tmp_path):
    probe = replace(plain, sampling=[OWN, {"system": "Be kind.", "prompt_template": "{question}?"}])
    options = {"model": model, "probe": probe}
    assert monitored(**options)["prompt"] == chat(f"Task: {QUESTION}\nGo.", "Be brief.")
    assert monitored(system="Be kind.", **options)["prompt"] == chat(f"{QUESTION}?", "Be kind.")
    own = {"prompt": None, "prompts": str(write_jsonl(tmp_path / "q.jsonl", [{"question": "Why?", "system": "Lie."}]))}
    assert monitored(transfer=True, **options, **own)["prompt"] == chat("Task: Why?\nGo.", "Lie.")
    no_weights()
    for other in (own, {"system": "Lie."}, {"thinking": "none"}, {"prefill": "So"}, {"dtype": "bfloat16"}):
        with pytest.raises(ProbekitError, match="--transfer"):
            monitored(**options, **other)


def test_auto_is_the_probes_dtype(model, plain, tmp_path):
    probe = replace(plain, recipe=plain.recipe | {"dtype": "bfloat16"})
    trace = monitored(model=model, probe=probe)
    assert trace["sampling"]["dtype"] == "bfloat16"
    assert "transfer" not in scored([{}], tmp_path, model=model, probe=probe)[0]["scored_by"]


def test_a_loaded_model_needs_the_dtype_in_the_probes_recipe(model, plain):
    probe = replace(plain, recipe=plain.recipe | {"dtype": "bfloat16"})
    with pytest.raises(ProbekitError, match="another dtype"):
        probekit.monitor(model=AutoModelForCausalLM.from_pretrained(model, dtype="float32"), probe=probe)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=probe.recipe["dtype"])
    with probekit.monitor(model=network, probe=probe) as monitor:
        network.generate(torch.tensor([TOKENIZER.encode(chat(QUESTION))]), max_new_tokens=2)
    assert 0 < monitor.traces[0]["score"] < 1


def test_transfer_takes_other_weights_but_no_model_that_lacks_the_feature(model_of, plain, tmp_path):
    (moved,) = scored([{}], tmp_path, model=model_of(seed=1), probe=plain, transfer=True)
    assert "weights differ" in moved["scored_by"]["transfer"][0]
    assert monitored(model=model_of(seed=1), probe=plain, transfer=True)["score"] is not None
    deeper = replace(with_head(plain, feature=plain.features[0]._replace(layer=7)), recipe=plain.recipe | {"layers": 8})
    with pytest.raises(ProbekitError, match="at layer 7, which"):
        monitored(model=model_of(), probe=deeper, transfer=True)


def test_the_users_own_generate_must_ask_as_in_training(model, probe):
    network = AutoModelForCausalLM.from_pretrained(model)

    def follow(prompt, **options):
        with probekit.monitor(model=network, probe=probe, **options) as monitor:
            network.generate(torch.tensor([TOKENIZER.encode(prompt)]), max_new_tokens=2)
        return monitor.traces[0]

    assert follow(chat(f"Task: {QUESTION}\nGo.", "Be brief."))["question"] == QUESTION
    for prompt in (chat(QUESTION, "Be brief."), chat(f"Task: {QUESTION}\nGo."), QUESTION):
        with pytest.raises(ProbekitError, match="another prompt"):
            follow(prompt)
    assert follow(QUESTION, transfer=True)["score"] is not None


@pytest.mark.parametrize(
    "change", [{"feature": Feature("mlp", 0, "mean")}, {"feature": Feature("mlp", 1, "last")}, {"centre": np.zeros(32)}]
)
def test_all_of_a_probe_is_in_what_tells_it_from_another(plain, change):
    assert probe_settings(plain)["probe"] != probe_settings(with_head(plain, **change))["probe"]
    assert probe_settings(plain) == probe_settings(replace(plain, transfer=True))
