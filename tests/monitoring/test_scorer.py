"""A probe in other people's code: in memory, as TRL's reward, and as inspect's scorer."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.probes import MEMBERS, random_probe
from support.tiny import read_jsonl
from transformers import AutoModelForCausalLM

import probekit
from probekit import ProbekitError
from probekit.inference.monitoring import scoring
from probekit.models.model import Model
from probekit.probes.heads.parts import PART_HEADS
from probekit.probes.parts.scores import located_in_store

TURNS = [("user", "Book?"), ("assistant", "When?"), ("user", "Now."), ("assistant", "\\boxed{9}"), ("user", "Bye.")]
ROWS = [
    {"question": "Why?", "response": "It is \\boxed{4}."},
    {"question": "Why?", "response": "So, after some time, \\boxed{5}."},
    {"messages": [{"role": role, "content": text} for role, text in TURNS]},
]
UNCLOSED, LONG = {"question": "Why?", "response": "<think>It is"}, {"question": "Why?", "response": "ab " * 2000}


@pytest.fixture(scope="module")
def opened(model_of):
    return Model(model_of(), dtype="float32")


def of_transcripts(probe):
    return replace(probe, recipe=probe.recipe | {"transcripts": True})


@pytest.mark.parametrize("kind", [{"members": MEMBERS}, {"target": "classes"}, {"pool": "prompt", "target": "number"}])
def test_it_gives_what_score_and_a_store_do_and_leaves_no_file_or_word(
    model, opened, tmp_path, capfd, monkeypatch, kind
):
    probe = of_transcripts(random_probe(opened, **kind))
    monkeypatch.chdir(tmp_path)
    capfd.readouterr()
    found = probekit.Scorer(probe)(ROWS)
    assert (capfd.readouterr(), os.listdir()) == (("", ""), [])  # noqa: PTH208
    scored = read_jsonl(probekit.score(ROWS, model=model, probe=probe, out="s.jsonl"))
    assert found.tolist() == [list(row["scores"].values()) if probe.classes else row["score"] for row in scored]
    signals, pools = ["topk", "mlp", "residual", "attention"], ["first", "last", "mean", "prompt", "answer"]
    store = probekit.extract(ROWS, model=model, out="s.zarr", signals=signals, pool=pools)
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found, probe.scores(store), atol=1e-5)


def test_a_probe_of_single_responses_reads_a_chats_last_reply(model, opened, tmp_path):
    probe, turns = random_probe(opened), ROWS[2]["messages"]
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "find", "arguments": {}}}]}
    rows = [{"messages": turns[:3], "response": TURNS[3][1]}, {"messages": turns[:4]}, {"messages": turns}]
    alone, *found = probekit.Scorer(probe)(rows)
    assert found == pytest.approx([alone] * 2, abs=1e-6)
    assert abs(probekit.Scorer(of_transcripts(probe))(rows[1:2])[0] - alone) > 1e-3
    assert np.isfinite(probekit.Scorer(probe, tools_as_text=True)([{"messages": [*turns[:3], called]}])).all()
    store = probekit.extract(rows[1:2], model=model, out=tmp_path / "s.zarr", signals="mlp", layers=1, pool="mean")
    with pytest.raises(ProbekitError, match="whole transcripts, where training had single responses"):
        probe.scores(store)


def test_what_has_no_score_is_nan_and_what_is_wrong_is_refused(model, opened, capfd):
    probe = random_probe(opened)
    scorer = probekit.Scorer(probe, model, skip_long=True)
    capfd.readouterr()
    assert np.isnan(scorer([UNCLOSED, LONG, ROWS[0]])).tolist() == [True, True, False]
    assert scorer.details([LONG, UNCLOSED]) == [
        {"score": None, "cut_off": each, "far": False} for each in (False, True)
    ]
    assert (np.isnan(scorer([LONG])).all(), scorer([]).shape, capfd.readouterr()) == (True, (0,), ("", ""))
    asked = replace(probe, sampling=[{"system": "Be brief.", "prompt_template": "{question}"}])
    for cause, call in {
        "would not line up": lambda: scorer([{"question": None}, ROWS[0]]),
        "no option 'sytem'": lambda: probekit.Scorer(probe, sytem="x"),
        "too long": lambda: probekit.Scorer(probe)([LONG]),
        "another prompt": lambda: probekit.Scorer(asked)([ROWS[0] | {"system": "Lie."}]),
        "class.name": lambda: probekit.trl_reward(random_probe(opened, target="classes")),
    }.items():
        with pytest.raises(ProbekitError, match=cause):
            call()


def test_a_loaded_model_that_is_trained_afterwards_is_refused(model, opened):
    network = AutoModelForCausalLM.from_pretrained(model)
    scorer = probekit.Scorer(random_probe(opened), network)
    assert scorer(ROWS) == pytest.approx(probekit.Scorer(random_probe(opened))(ROWS))
    network(torch.tensor([[5, 6]]), labels=torch.tensor([[5, 6]])).loss.backward()
    torch.optim.AdamW(network.parameters(), fused=True).step()
    with pytest.raises(ProbekitError, match="weights have changed"):
        scorer(ROWS)


def test_score_resumes_from_the_batches_that_it_finished(model, opened, tmp_path, monkeypatch):
    options = {"model": model, "probe": random_probe(opened), "batch_tokens": 1}
    fresh, scored, calls = probekit.score(ROWS, out=tmp_path / "fresh.jsonl", **options), scoring._scored, []

    def failing_at_the_third(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return scored(*arguments)

    monkeypatch.setattr(scoring, "_scored", failing_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        probekit.score(ROWS, out=tmp_path / "s.jsonl", **options)
    assert probekit.score(ROWS, out=tmp_path / "s.jsonl", **options).read_text() == fresh.read_text()
    assert (len(calls), list(tmp_path.glob(".*.scores"))) == (4, [])


@pytest.mark.heavy
@pytest.mark.parametrize("is_chat", [True, False])
def test_trl_trains_on_the_scores(model, opened, tmp_path, monkeypatch, is_chat):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    probe, seen = random_probe(opened, target="number"), []

    def spy(completion_ids, **_):
        seen.append(completion_ids)
        return [0.0] * len(completion_ids)

    prompt = [{"role": "user", "content": "Why?"}] if is_chat else "Why?"
    settings = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 6, "max_steps": 2}
    config = trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False, learning_rate=0.1, logging_steps=1, **settings)
    config.save_strategy = "no"
    data = datasets.Dataset.from_list([{"prompt": prompt}] * 2)
    trainer = trl.GRPOTrainer(model, [probekit.trl_reward(probe), spy], config, data)
    trainer.train()
    assert len(seen) == 2
    for ids, logged in zip(seen, trainer.state.log_history, strict=False):
        rows = [{"question": "Why?", "response": opened.tokenizer.decode(i), "response_token_ids": i} for i in ids]
        scored = read_jsonl(probekit.score(rows, model=model, probe=probe, out=tmp_path / "s.jsonl"))
        assert logged["rewards/probe_reward/mean"] == pytest.approx(np.mean([row["score"] for row in scored]), abs=1e-5)


def test_a_reward_reads_the_tags_that_trl_strips_and_fails_what_was_cut_off(opened):
    probe, texts = random_probe(opened), ["<think>So</think>It is 4<|end|>", "<think>So<|end|>", "It is"]
    ids = [opened.tokenizer.encode(text) for text in texts]
    stripped = opened.tokenizer.batch_decode(ids, skip_special_tokens=True)
    whole = probekit.Scorer(probe)([{"question": "Why?", "response": "<think>So</think>It is 4"}])[0]
    found = probekit.trl_reward(probe)(prompts=["Why?"] * 3, completions=stripped, completion_ids=ids)
    assert found == pytest.approx([whole, 0, 0], abs=1e-6)


@pytest.mark.heavy
def test_inspect_scores_an_agent_over_the_turns_that_it_generated(model, opened, tmp_path, monkeypatch):
    inspect_ai = pytest.importorskip("inspect_ai")
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ChatMessageAssistant, ChatMessageUser, ModelOutput, ModelUsage, get_model
    from inspect_ai.solver import generate, use_tools
    from inspect_ai.tool import ToolDef

    async def find():
        return "Seat 9"

    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    outputs = [ModelOutput.for_tool_call("m", "find", {}, content=""), ModelOutput.from_content("m", "Done.")]
    for output in outputs:
        output.usage = ModelUsage()  # or else the scripted model would fetch a tokenizer to count with
    example = [ChatMessageUser(content="Hi?"), ChatMessageAssistant(content="Hi."), ChatMessageUser(content="Book?")]
    probe, solver = (
        of_transcripts(random_probe(opened)),
        [use_tools(ToolDef(find, "find", "Finds.", {}).as_tool()), generate()],
    )
    task = inspect_ai.Task([Sample(example)], solver=solver, scorer=probekit.inspect_scorer(probe, tools_as_text=True))
    (log,) = inspect_ai.eval(
        task, get_model("mockllm/m", custom_outputs=outputs), log_dir=str(tmp_path), display="none", ctl_server=False
    )
    schema = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "find", "arguments": {}}}]}
    row = {
        "prompt": [{"role": each.role, "content": each.content} for each in example],
        "completion": [call, {"role": "tool", "content": "Seat 9"}, {"role": "assistant", "content": "Done."}],
        "tools": [{"name": "find", "description": "Finds.", "parameters": schema}],
    }
    (scored,) = read_jsonl(
        probekit.score([row], model=model, probe=probe, out=tmp_path / "s.jsonl", tools_as_text=True)
    )
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["mean"].value == pytest.approx(scored["score"], abs=1e-6)


def test_inspects_mean_counts_a_sample_that_was_cut_off_as_a_failure(opened, tmp_path, monkeypatch):
    inspect_ai = pytest.importorskip("inspect_ai")
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ModelOutput, ModelUsage, get_model

    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    outputs = [ModelOutput.from_content("m", row["response"]) for row in (ROWS[0], UNCLOSED)]
    for output in outputs:
        output.usage = ModelUsage()
    probe, scripted = random_probe(opened), get_model("mockllm/m", custom_outputs=outputs)
    task = inspect_ai.Task([Sample("Why?"), Sample("Why?")], scorer=probekit.inspect_scorer(probe))
    (log,) = inspect_ai.eval(task, scripted, log_dir=str(tmp_path), display="none", ctl_server=False)
    assert log.results.scores[0].metrics["mean"].value == pytest.approx(probekit.Scorer(probe)(ROWS[:1])[0] / 2)


@pytest.mark.parametrize(("unit", "pool"), [("step", "step_mean"), ("token", "token")])
def test_steps_and_tokens_are_scored_as_from_a_store_and_a_users_columns_stay(model, opened, tmp_path, unit, pool):
    plain = random_probe(opened, pool=pool, partial=None)
    label = {"label": {"column": "label", "positive": ["true"]}}
    probe = replace(plain, head=PART_HEADS[unit](plain.head, threshold=0.5), recipe=plain.recipe | label)
    empty = probekit.Scorer(probe)([ROWS[0] | {"response": ""}, ROWS[0]])
    assert [len(each) > 0 for each in empty] == [False, True]
    name, rows = probe.locator.fields[1], [*ROWS, LONG]
    options = {"model": model, "out": tmp_path / "s.jsonl", "skip_long": True}
    probekit.score([row | {name: "mine"} for row in rows], probe=probe, **options)
    *scored, long = read_jsonl(probekit.score(options["out"], probe=probe, **options))
    store = probekit.extract(ROWS, model=model, out=tmp_path / "s.zarr", signals="mlp", layers=1, pool=f"{unit}s")
    found = probekit.Scorer(probe, skip_long=True)(rows)
    for row, values, (_, expected, _) in zip(scored, found, located_in_store(probe, store), strict=False):
        assert row[f"{unit}_scores"] == values.tolist() == pytest.approx(expected[f"{unit}_scores"], abs=1e-5)
        assert (row[name], row[f"source_{name}"], "score" in row) == (expected[name], "mine", False)
    assert (long[f"{unit}_scores"], len(found[-1]), unit == "token" or len(found[2]) == 2) == (None, 0, True)
    assert name not in read_jsonl(probekit.score(options["out"], probe=random_probe(opened), **options))[0]
