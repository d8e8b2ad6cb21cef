"""The logs of lm-eval, inspect, lighteval and verl."""

import json
import os
import subprocess
import sys

import pytest
from support.tiny import make_tokenizer, read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.data.options import TraceOptions
from probekit.data.sets import load_problems
from probekit.data.trace_files import read_traces
from probekit.extraction.encoding import Encoder
from probekit.models.model import Model

TOKENIZER = make_tokenizer()
LM_EVAL = {
    "doc_id": 0,
    "doc": {"problem": "6 times 7?", "solution": r"\boxed{42}"},
    "target": "42",
    "arguments": {"gen_args_0": {"arg_0": "Q: 6 times 7?\nA:", "arg_1": {"until": ["Q:"]}}},
    "resps": [[" It is 48."]],
    "filter": "strict",
    "metrics": ["exact_match"],
    "exact_match": 0.0,
}


def traces(source, **options):
    return list(read_traces(TraceOptions.of({"traces": source, **options})))


def replayed_prompts(model, found):
    return [TOKENIZER.decode(Encoder(Model(str(model)), 16)(trace).spans.prompt) for trace in found]


def test_lm_eval_gives_each_response_once(tmp_path, capsys):
    path = write_jsonl(tmp_path / "s.jsonl", [LM_EVAL, LM_EVAL | {"filter": "flexible"}])
    (row,) = read_jsonl(probekit.grade(path, out=tmp_path / "g.jsonl"))
    assert (row["question"], row["prompt"], row["response"]) == ("6 times 7?", "Q: 6 times 7?\nA:", " It is 48.")
    assert (row["correct"], row["source_correct"]) == (False, False)
    assert "Only 'strict' is read" in capsys.readouterr().err
    assert traces(path, answer_column="doc.solution")[0].answer == r"\boxed{42}"


def test_lm_evals_target_may_be_an_index_or_a_stand_in():
    assert traces([LM_EVAL | {"doc": {"question": "Q", "choices": ["x", "y"]}, "target": "1"}])[0].answer == "B"
    assert traces([LM_EVAL | {"doc": {"prompt": "Write a poem."}, "target": "0"}])[0].answer is None
    assert traces([LM_EVAL | {"doc": {"question": "Q", "answer": 0}, "target": "0"}])[0].answer == "0"


def test_lm_evals_label_of_a_vote_is_no_samples_label():
    assert [each.correct for each in traces([LM_EVAL | {"resps": [["1", "2"]]}])] == [None, None]


def test_lm_evals_likelihoods_are_a_set_but_no_traces():
    arguments = {"gen_args_0": {"arg_0": "Q", "arg_1": " x"}}
    row = LM_EVAL | {"doc": {"question": "Q", "choices": ["x", "y"]}, "target": "1", "arguments": arguments}
    with pytest.raises(ProbekitError, match="holds no generated text"):
        traces([row])
    assert load_problems(TraceOptions(traces=[row]).traces)[0].answer == "B"


def test_thinking_that_lm_eval_removed_is_graded_but_never_replayed(tmp_path, model, no_weights):
    row = LM_EVAL | {"arguments": {"gen_args_0": {"arg_0": "Q<think>\n", "arg_1": {}}}, "resps": [["42"]]}
    write_jsonl(tmp_path / "samples_a_b_2026-01-02T03-04-05.6.jsonl", [row])
    summary = {"config": {"model_args": {"think_end_token": "</think>"}}}
    (tmp_path / "results_2026-01-02T03-04-05.6.json").write_text(json.dumps(summary))
    out = probekit.grade(tmp_path, out=tmp_path / "graded/g.jsonl")
    assert read_jsonl(out)[0]["correct"] is True
    with pytest.raises(ProbekitError, match="without think_end_token"):
        probekit.extract(out, model=model, out=tmp_path / "s.zarr")


def test_inspect_keeps_the_message_as_sent_and_the_reasoning(tmp_path, model):
    content = [{"type": "reasoning", "reasoning": "Hm."}, {"type": "text", "text": "attachment://h"}]
    choice = {"message": {"role": "assistant", "content": content}, "stop_reason": "stop"}
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Solve: 3 + 8\n"},
        choice["message"],
    ]
    sample = {"id": 1, "epoch": 1, "input": "3 + 8", "target": "11", "messages": chat, "output": {"choices": [choice]}}
    sample |= {"attachments": {"h": "ANSWER: 11"}, "scores": {"model_graded_qa": {"value": "I"}}}
    failed = sample | {"epoch": 2, "error": {"message": "down"}}
    (path := tmp_path / "log.json").write_text(json.dumps({"status": "error", "eval": {}, "samples": [sample, failed]}))
    (trace,) = traces(path)
    assert (trace.question, trace.response, trace.reasoning, trace.correct) == ("3 + 8", "ANSWER: 11", "Hm.", False)
    assert trace.extra["labelled_by"] == "inspect's model_graded_qa"
    assert replayed_prompts(model, [trace]) == [
        TOKENIZER.apply_chat_template(chat[:2], tokenize=False, add_generation_prompt=True)
    ]


def test_lighteval_keeps_its_token_ids_without_the_padding():
    output = {"text": ["6", "7"], "input_tokens": [0, 0, 5, 6], "padded_tokens_count": 2, "output_tokens": [[8], [9]]}
    row = {
        "doc": {"query": "Q", "choices": ["6", "six"], "gold_index": [0, 1]},
        "metric": {"pass@2": 1},
        "model_response": output,
    }
    found = [(t.accepted, t.prompt_token_ids, t.response_token_ids, t.correct) for t in traces([row])]
    assert found == [(["6", "six"], [5, 6], [8], None), (["6", "six"], [5, 6], [9], None)]


def test_verls_stripped_chat_is_restored(model):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "3 + 8?"}]
    prompt = TOKENIZER.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    row = {"input": TOKENIZER.decode(TOKENIZER.encode(prompt), skip_special_tokens=True), "output": "11", "gts": "11"}
    found = traces([row | {"score": score} for score in (1.0, -1.0, 0.1)])
    assert [(each.question, each.answer, each.correct) for each in found] == [
        ("3 + 8?", "11", c) for c in (True, False, None)
    ]
    assert replayed_prompts(model, found[:1]) == [prompt]


PROBLEMS = [{"question": f"Pick {n}", "answer": str(1 + n % 2)} for n in range(10, 16)]
INSPECT = """
import json, sys
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes

samples = [Sample(input=row["question"], target=row["answer"]) for row in map(json.loads, open("set.jsonl"))]
for kind in ("eval", "json"):
    eval(Task(dataset=samples, scorer=includes()), model="hf/local",
         model_args={"model_path": sys.argv[1], "device": "cpu"},
         epochs=2, max_tokens=16, log_dir=kind, log_format=kind, display="none")
"""


def run_tool(folder, *arguments):
    write_jsonl(folder / "set.jsonl", PROBLEMS)
    own = {name: str(folder / "cache") for name in ("HF_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME")}
    subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=folder, env=os.environ | own | {"HF_HUB_OFFLINE": "1"}, check=True
    )


def check_log(log, count, guesser, tmp_path):
    graded = read_jsonl(probekit.grade(log, out=tmp_path / f"{log.name}-graded.jsonl"))
    assert len(graded) == count
    assert [row["correct"] for row in graded] == [row["source_correct"] for row in graded]
    assert {row["correct"] for row in graded} == {True, False}
    found = traces(log)
    assert replayed_prompts(guesser, found) == [
        f"<|start|>user\n{t.question}<|end|>\n<|start|>assistant\n" for t in found
    ]
    store = probekit.extract(log, model=guesser, out=tmp_path / f"{log.name}.zarr", signals="topk")
    assert store.traces["correct"].tolist() == [row["correct"] for row in graded]


@pytest.mark.slow
def test_a_log_that_lm_eval_writes(guesser, tmp_path):
    filters = [
        {"name": name, "filter": [{"function": "regex", "regex_pattern": r"(\d)"}, {"function": "take_first"}]}
        for name in "ab"
    ]
    task = {
        "task": "pick",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "set.jsonl"}},
        "test_split": "test",
    }
    task |= {
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{answer}}",
        "output_type": "generate_until",
        "filter_list": filters,
    }
    task |= {"generation_kwargs": {"until": ["Pick"], "max_gen_toks": 16}, "metric_list": [{"metric": "exact_match"}]}
    (tmp_path / "pick.yaml").write_text(json.dumps(task))
    flags = [
        "--tasks",
        "pick.yaml",
        "--device",
        "cpu",
        "--apply_chat_template",
        "--log_samples",
        "--output_path",
        "logs",
    ]
    run_tool(tmp_path, "-m", "lm_eval", "--model", "hf", "--model_args", f"pretrained={guesser}", *flags)
    check_log(tmp_path / "logs", 6, guesser, tmp_path)


@pytest.mark.slow
def test_the_logs_that_inspect_writes(guesser, tmp_path):
    run_tool(tmp_path, "-c", INSPECT, guesser)
    for kind in ("eval", "json"):
        check_log(tmp_path / kind, 12, guesser, tmp_path)
