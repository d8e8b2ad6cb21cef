"""The logs of lm-eval, inspect, lighteval, verl and HELM."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from support.tiny import make_tokenizer, read_jsonl, write_jsonl
from tokenizers.processors import TemplateProcessing

import probekit
from probekit import ProbekitError
from probekit.data.options import PromptOptions, TraceOptions
from probekit.data.sets import load_problems
from probekit.data.trace_files import read_traces
from probekit.models.extraction.encoding import Encoder
from probekit.models.extraction.rendering import ReplayPrompts
from probekit.models.model import Model
from probekit.models.text import encode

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
    chat = [{"role": "system", "content": "Help the user"}, {"role": "user", "content": "3 + 8?"}]
    prompt = TOKENIZER.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    row = {"input": TOKENIZER.decode(TOKENIZER.encode(prompt), skip_special_tokens=True), "output": "11", "gts": "11"}
    found = traces([row | {"score": score} for score in (1.0, -1.0, 0.1)])
    assert [(each.question, each.answer, each.correct) for each in found] == [
        ("3 + 8?", "11", c) for c in (True, False, None)
    ]
    assert replayed_prompts(model, found[:1]) == [prompt]


def dated(date):
    """A template that always writes a system turn, which begins with the date."""
    return (
        f"<|start|>system\nCutting Knowledge Date: May 2023\nToday Date: {date}\n\n"
        "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}<|end|>"
        "{% for m in messages if m.role != 'system' %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
        "<|start|>assistant{{ '\\n' }}"
    )


def turns(*roles):
    return [{"role": role, "content": f"Tell the user {n}."} for n, role in enumerate(roles)]


@pytest.mark.parametrize("chat", [turns("user"), turns("system", "user"), turns("system", "user", "assistant", "user")])
def test_verls_dated_header_comes_once_with_its_own_date(tmp_path, chat):
    tokenizer = make_tokenizer(dated('{{ strftime_now("%d %b %Y") }}'))
    prompt = tokenizer.apply_chat_template(chat, chat_template=dated("09 Mar 2024"), tokenize=False)
    text = tokenizer.decode(tokenizer.encode(prompt), skip_special_tokens=True)
    rows = [{"input": text, "output": "11", "gts": "11", "score": 1}]
    for (trace,) in (traces(rows), traces(write_jsonl(tmp_path / "own.jsonl", [traces(rows)[0].to_record()]))):
        assert ReplayPrompts(tokenizer, PromptOptions()).of(trace) == prompt
        assert ReplayPrompts(tokenizer, PromptOptions(prompt_template="Q: {question}")).of(trace).count("Today") == 1
    header = text.removeprefix("system\n").partition("user\n")[0]
    graded_earlier = replace(trace, extra={"system": header, "sent_message": "Q", "reward": 1})
    assert ReplayPrompts(tokenizer, PromptOptions()).of(graded_earlier).count("Today") == 1
    (problem,) = load_problems(TraceOptions(traces=rows).traces)
    assert problem.extra["system"] == (chat[0]["content"] if chat[1:] else None)


def test_a_verl_prompt_that_fits_no_template_is_refused():
    (trace,) = traces([{"input": "### Ask: 3 + 8?\n### Say:", "output": "11", "gts": "11", "score": 1}])
    with pytest.raises(ProbekitError, match="does not fit this model's chat template"):
        ReplayPrompts(TOKENIZER, PromptOptions()).of(trace)


@pytest.fixture(scope="module")
def with_bos():
    tokenizer = make_tokenizer(None)
    tokenizer.bos_token = "<|start|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 1)])
    return tokenizer


@pytest.mark.parametrize(
    ("prompt", "summary", "is_added"),
    [
        ("Q:", None, True),
        ("<|start|>Q:", None, False),
        ("Q:", {"config": {"model": "hf", "model_args": "pretrained=a"}, "lm_eval_version": "0.4.13"}, True),
        ("Q:", {"config": {"model": "hf", "model_args": "pretrained=a"}, "lm_eval_version": "0.4.8"}, False),
        ("Q:", {"config": {"model": "hf", "model_args": "pretrained=a,add_bos_token=False"}}, False),
        ("Q:", {"config": {"model": "sglang", "model_args": {"add_bos_token": True}}}, True),
        ("Q:", {"config": {"model": "local-completions", "model_args": {}}}, False),
    ],
)
def test_lm_evals_prompt_has_the_bos_that_it_had(tmp_path, with_bos, prompt, summary, is_added):
    row = LM_EVAL | {"arguments": {"gen_args_0": {"arg_0": prompt, "arg_1": {}}}}
    path = write_jsonl(tmp_path / "samples_a_2026-01-02T03-04-05.6.jsonl", [row])
    if summary:
        (tmp_path / "results_2026-01-02T03-04-05.6.json").write_text(json.dumps(summary))
    for (trace,) in (traces(path), traces(write_jsonl(tmp_path / "own.jsonl", [traces(path)[0].to_record()]))):
        replayed = ReplayPrompts(with_bos, PromptOptions()).of(trace)
        assert encode(with_bos, replayed) == with_bos.encode(prompt, add_special_tokens=is_added)
        assert encode(with_bos, replayed).count(1) == (is_added or prompt.startswith("<"))


def test_a_logs_passage_is_part_of_its_problem():
    rows = [LM_EVAL | {"doc": {"question": "Who?", "passage": f"{name} did."}} for name in ("Ann", "Bo")]
    found = load_problems(TraceOptions(traces=rows).traces)
    assert [each.question for each in found] == ["Ann did.\n\nWho?", "Bo did.\n\nWho?"]
    assert [each.problem_id for each in traces(rows)] == [each.problem_id for each in found]


def helm_request(references, *replies, reason="stop", **fields):
    """A reference that ends in * is tagged as correct."""
    listed = [{"output": {"text": each.rstrip("*")}, "tags": ["correct"] * each.endswith("*")} for each in references]
    completions = [{"text": each, "finish_reason": {"reason": reason}} for each in replies]
    return {
        "instance": {"input": {"text": f"Which of {len(references)}?"}, "references": listed, "id": "id1"},
        "request": {"prompt": "Q: Which?\nA:"},
        "result": {"success": bool(replies), "completions": completions},
    } | fields


def test_a_helm_run_gives_a_trace_for_each_completion(tmp_path, with_bos):
    requests = [
        helm_request(["oak", "elm*"], " B", " A", reason="length", output_mapping={"A": "oak", "B": "elm"}),
        helm_request(["Wolfram*", "Tin", "Tungsten*"], "Tungsten", "Tin"),
        helm_request(["12*"]),
        helm_request(["12*"], "It is 1", reason="length"),
    ]
    (run := tmp_path / "run").mkdir()
    (run / "scenario_state.json").write_text(json.dumps({"adapter_spec": {}, "request_states": requests}))
    (run / "stats.json").write_text('[{"name": {"name": "exact_match"}}]')
    graded = read_jsonl(probekit.grade(run, out=tmp_path / "g.jsonl"))
    assert [row["correct"] for row in graded] == [True, False, True, False, None]
    assert {ReplayPrompts(with_bos, PromptOptions()).of(each) for each in traces(run)} == {"<|start|>Q: Which?\nA:"}
    assert [each.answer for each in load_problems(str(run))] == ["B", "Wolfram", "12"]
    with pytest.raises(ProbekitError, match="holds no generated text"):
        traces([helm_request(["oak", "elm*"], "Q oak", reference_index=0)])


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
         epochs=2, max_tokens=16, temperature=0.2, log_dir=kind, log_format=kind, display="none")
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
