"""The model reads all that a row gives it: its context, its system message, its tools and any named column."""

import importlib.util
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.tiny import make_tokenizer, read_jsonl, save_model, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.data.options import PromptOptions, SetOptions, TraceOptions
from probekit.data.problems import question_hash
from probekit.data.prompts import Templates, chat_for
from probekit.data.sets import load_problems
from probekit.data.trace_files import read_traces
from probekit.engines.chat import plain_turn, turn_request
from probekit.engines.interface import Sampling
from probekit.engines.requests import GenerationConfig
from probekit.models.extraction.rendering import ReplayPrompts

WITH_TOOLS = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TOKENIZER = make_tokenizer(WITH_TOOLS)


def problems(rows, **options):
    return load_problems(TraceOptions(traces=rows).traces, SetOptions.of(options))


def traces(rows, **options):
    return list(read_traces(TraceOptions.of({"traces": rows, **options})))


def replayed(row, tokenizer=TOKENIZER, **options):
    (trace,) = traces([row])
    prompts = ReplayPrompts(tokenizer, PromptOptions(**options))
    return (
        "".join(prompts.with_tool_calls(trace)) if "tool_calls" in trace.extra else prompts.of(trace) + trace.response
    )


@pytest.mark.parametrize(
    ("cells", "context"),
    [
        ({"Passage": " It rained. ", "explanation": "It says so."}, "It rained.\n\n"),
        ({"table": "a | 1", "table_title": "Sales"}, "Sales\n\na | 1\n\n"),
        ({"table": {"header": ["a", "b"], "rows": [[1, 2]], "name": "t.csv"}}, "a | b\n1 | 2\n\n"),
        ({"ctxs": [{"title": "T", "text": "One.", "has_answer": True}, {"text": "Two."}]}, "T\nOne.\n\nTwo.\n\n"),
        ({"context": {"title": ["T", "U"], "sentences": [["A.", "B."], ["C."]]}}, "T\nA.\nB.\n\nU\nC.\n\n"),
        ({"knowledge": "Who won", "passage": 17, "context": [5, 9], "input": "Q: Who won?"}, ""),
    ],
)
def test_context_goes_before_the_question_once(tmp_path, cells, context):
    row = {"question": "Who won?", "response": "Ann", **cells}
    (problem,), (trace,) = problems([row]), traces([row])
    assert problem.question == trace.question == f"{context}Who won?"
    assert problem.problem_id == trace.problem_id == question_hash(trace.question)
    own = write_jsonl(tmp_path / "own.jsonl", [trace.to_record()])
    assert traces(own) == [trace]
    assert load_problems(str(own))[0].question == trace.question


def test_other_columns_can_be_named_and_the_usual_ones_left_out(tmp_path):
    rows = [{"question": "Q?", "response": "R", "passage": "P.", "notes": "N.", "doc": {"map": "M."}}]
    assert problems(rows, context_column=["notes", "doc.map"])[0].question == "P.\n\nN.\n\nM.\n\nQ?"
    assert problems(rows, context_column=["Notes", "passage"])[0].question == "N.\n\nP.\n\nQ?"
    for names, question in (("notes", "P.\n\nN.\n\nQ?"), ("none", "Q?")):
        own = write_jsonl(tmp_path / "own.jsonl", [traces(rows, context_column=names)[0].to_record()])
        assert traces(own)[0].question == traces(own, context_column=names)[0].question == question
    with pytest.raises(ProbekitError, match=r"no column 'nots'.*--context-column"):
        problems(rows, context_column="nots")


def test_an_earlier_file_gains_its_context_unless_its_model_never_read_it():
    row = {"format_version": 1, "id": "t", "problem_id": question_hash("Q?"), "question": "Q?", "response": "R"}
    graded, sampled = traces([row | {"table": "T"}, row | {"id": "u", "table": "T", "prompt": "Q?"}])
    assert (graded.id, graded.question, graded.problem_id) == ("t", "T\n\nQ?", question_hash("T\n\nQ?"))
    assert (sampled.question, sampled.problem_id) == ("Q?", row["problem_id"])
    with pytest.raises(ProbekitError, match="sampled without 'table'"):
        traces([sampled.to_record()], context_column="table")


def test_a_prompt_that_lacks_the_rows_system_message_is_the_users_message():
    text = replayed({"question": "Q?", "prompt": "Say: Q?", "system": "Be brief.", "response": "R"})
    assert text == "<|start|>system\nBe brief.<|end|>\n<|start|>user\nSay: Q?<|end|>\n<|start|>assistant\nR"


def test_as_many_passages_as_responses_are_not_dealt_out():
    found = traces([{"question": "Q?", "passages": ["A.", "B."], "responses": ["x", "y"]}])
    assert [each.question for each in found] == ["A.\nB.\n\nQ?"] * 2


@pytest.mark.parametrize(
    "other",
    [
        {"question": "Is 1 MW a power?"},
        {"answer": "no"},
        {"system": "Lie."},
        {"tools": [{"name": "convert"}]},
        {"table": "mW | 1"},
    ],
)
def test_problems_that_differ_are_kept_apart_and_the_first_keeps_its_id(other):
    first = {"question": "Is 1 mW a power?", "answer": "yes", "response": "R"}
    rows = [first, first | other, first, first | other]
    ids = [each.problem_id for each in problems(rows)]
    assert (ids[0], len(set(ids)), len(ids)) == (question_hash(first["question"]), 2, 2)
    assert [each.problem_id for each in traces(rows)] == ids * 2


def test_a_column_that_the_template_names_tells_problems_apart():
    rows = [{"question": "Q?", "answer": "1", "language": each} for each in ("Welsh", "Thai")]
    assert (len(problems(rows)), len(problems(rows, prompt_template="In {language}: {question}"))) == (1, 2)


@pytest.mark.parametrize(("name", "text"), [("memo", "We have {} of them."), ("context", "3, 5, {}")])
def test_one_question_about_texts_that_would_go_unread_is_refused(name, text):
    rows = [{"question": "How many?", "answer": n, name: text.format(n)} for n in (1, 2)]
    with pytest.raises(ProbekitError, match=f"--context-column {name}"):
        problems(rows)
    assert len(problems(rows, context_column=name)) == len(problems(rows, context_column="none")) == 2


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{question} Use: {context}", "T\n\nQ {id}? Use: C"),
        (r"{Table}\n{context}{question} {id}", r"T\nCQ {id}? 7"),
        (r"{question} \boxed{answer} \frac{\sqrt{id}}{id} x^{id} {x} \{id\} {a, b}", None),
        ('{question} {"answer": 1} {your answer} {}', None),
        ("{question} {{answer}}", "C\n\nT\n\nQ {id}? {answer}"),
    ],
)
def test_a_template_fills_in_columns_and_leaves_other_braces(template, message):
    (problem,) = problems([{"id": 7, "question": "Q {id}?", "context": "C", "table": "T"}], prompt_template=template)
    expected = message or template.replace("{question}", "C\n\nT\n\nQ {id}?")
    assert chat_for(problem.question, problem.extra, None, template).message == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt_template": "{contxt} {question}"}, r"names \{contxt\}.*context"),
        ({"prompt_template": "{question} {answer}"}, "never filled in"),
        ({"system": "Use {notes}."}, r"names \{notes\}"),
    ],
)
def test_a_name_that_is_no_column_is_refused_before_a_model_is_looked_for(tmp_path, options, cause):
    with pytest.raises(ProbekitError, match=cause):
        rows = [{"question": "Q?", "answer": "1", "context": "C"}]
        probekit.generate(rows, model=tmp_path / "absent", out=tmp_path / "t.jsonl", **options)


def test_a_template_file_may_name_nothing_that_stays_unfilled(tmp_path):
    (tmp_path / "plan_only.txt").write_text(Templates().texts["plan_only"] + " {context}")
    with pytest.raises(ProbekitError, match=r"names \{context\}"):
        Templates(tmp_path)


def test_a_picture_is_not_left_out_silently():
    with pytest.raises(ProbekitError, match="comes with 'image'"):
        replayed({"question": "What is shown?", "response": "R", "image": "1.png"})
    assert replayed({"question": "Q?", "response": "R", "image": ""}).endswith("R")


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("caller"), template=WITH_TOOLS)


def test_sampling_and_replay_give_one_prompt(caller, tmp_path):
    chat = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Two?"}]
    rows = [
        {"question": "One?", "system_prompt": "Be brief.", "passage": "P.", "tools": [{"name": "add"}], "tone": "dry"},
        {"messages": chat, "tone": "wry"},
        {"problem": "Two?", "messages": chat, "tone": "sly"},
    ]
    options = {"prompt_template": "{question} ({tone})"}
    found = read_jsonl(
        probekit.generate(rows, model=caller, out=tmp_path / "t.jsonl", max_new_tokens=1, samples=1, **options)
    )
    prompts = [row["prompt"] for row in found]
    assert prompts == [replayed(row | {"response": ""}, **options) for row in rows]
    assert '"name": "add"' in prompts[0]
    assert "system\nBe brief.<|end|>\n<|start|>user\nP.\n\nOne? (dry)<|end|>" in prompts[0]
    assert prompts[2].startswith("<|start|>system\nBe kind.<|end|>\n<|start|>user\nTwo? (sly)")
    assert "kind" not in replayed(rows[1] | {"response": ""}, system="Mine.")


def test_a_dialogue_is_given_the_same_prompt():
    (problem,) = problems([{"question": "One?", "system": "Be brief.", "tools": [{"name": "add"}], "tone": "dry"}])
    generation = GenerationConfig(Sampling(1), 1, 0, None, "{question} ({tone})")
    prompt, _ = turn_request(SimpleNamespace(tokenizer=TOKENIZER), generation, plain_turn(generation, problem))
    assert prompt == generation.request(TOKENIZER, problem)[0]
    assert all(part in prompt for part in ("Be brief.", '"add"', "One? (dry)"))


ASKING, TOLD = {"role": "user", "content": "Book?"}, {"role": "assistant", "content": "Done."}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": {"properties": {}}}}]


def calling(name="find"):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": '{"n": 4}'}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def result(text="Seat 9"):
    return {"role": "tool", "tool_call_id": "abcdefghi", "content": text}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKING, calling(), result(), TOLD], "tools": json.dumps(TOOLS)},
        {"prompt": [ASKING], "completion": [calling(), result(), TOLD], "tools": [TOOLS[0]["function"]]},
        {"question": "Book?", "response": "Done.", "messages": [ASKING, calling(), result(), TOLD], "tools": TOOLS},
        {
            "conversations": [
                {"from": "human", "value": "Book?"},
                {"from": "function_call", "value": '{"name": "find", "arguments": {"n": 4}}'},
                {"from": "observation", "value": "Seat 9"},
                {"from": "gpt", "value": "Done."},
            ],
            "tools": TOOLS,
        },
        {
            "messages": [
                ASKING,
                {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "find", "input": {"n": 4}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Seat 9"}]},
                TOLD,
            ],
            "tools": TOOLS,
        },
    ],
)
def test_tools_their_calls_and_their_results_reach_the_template(row):
    assert replayed(row) == (
        f"<|start|>tools\n{json.dumps(TOOLS)}<|end|>\n<|start|>user\nBook?<|end|>\n"
        '<|start|>assistant\nfind({"n": 4})<|end|>\n<|start|>tool\nSeat 9<|end|>\n<|start|>assistant\nDone.'
    )


@pytest.mark.parametrize(
    "cells",
    [
        {"tools": TOOLS[0]},
        {"tools": json.dumps(TOOLS[0]["function"])},
        {"tools": [json.dumps(TOOLS[0])]},
        {"tools": None, "functions": TOOLS},
    ],
)
def test_tools_reach_the_template_in_any_form(cells):
    assert replayed({"messages": [ASKING, TOLD]} | cells).startswith(f"<|start|>tools\n{json.dumps(TOOLS)}<|end|>")


@pytest.mark.parametrize(
    "cells",
    [
        {"history": json.dumps([ASKING, TOLD])},
        {"history": json.dumps([ASKING, TOLD]), "format_version": "2"},
        {"history": [["Book?", "Done."]]},
        {"Chat History": [{"from": "human", "value": "Book?"}, {"from": "gpt", "value": "Done."}]},
        {"history": [ASKING, TOLD], "system": [{"type": "text", "text": "Be brief."}]},
    ],
)
def test_the_columns_of_a_chat_are_replayed_as_that_chat(cells):
    chat = [{"role": "system", "content": "Be brief."}, ASKING, TOLD, {"role": "user", "content": "Sure?"}]
    row = {"question": "Sure?", "response": "Yes", "system": "Be brief."} | cells
    assert replayed(row) == replayed({"messages": chat, "response": "Yes"})


def test_a_copy_of_the_question_is_no_rendered_prompt_unless_a_tool_logged_it():
    own = {"question": "Q?", "prompt": "Q?", "response": "R", "doc_id": 7}
    logged = {"doc": {"question": "Q?"}, "target": "1", "arguments": [["Q?", {}]], "resps": [["R"]]}
    assert [each.prompt for each in traces([own, logged])] == [None, "Q?"]


def test_chats_that_differ_in_a_call_have_different_features(caller, tmp_path):
    chats = [
        turns
        for name in ("get_booking", "delete_all")
        for turns in ([ASKING, calling(name)], [ASKING, calling(name), result(), TOLD, ASKING, TOLD])
    ]
    graded = probekit.grade([{"messages": each, "answer": "1"} for each in chats], out=tmp_path / "g.jsonl")
    store = probekit.extract(graded, model=caller, out=tmp_path / "s.zarr", signals="mlp", layers=1, pool="mean")
    assert len(np.unique(store.features("mlp", 1, "mean"), axis=0)) == 4


@pytest.mark.parametrize(
    ("template", "row", "lost"),
    [
        (None, {"messages": [ASKING, calling(), result(), TOLD]}, "tool_calls"),
        (WITH_TOOLS.replace("m.tool_calls", "none"), {"messages": [ASKING, calling()]}, "tool_calls"),
        (WITH_TOOLS.replace("if tools", "if none"), {"messages": [ASKING, TOLD], "tools": TOOLS}, "tools"),
        (WITH_TOOLS.replace("messages", "messages[-1:]"), {"messages": [ASKING, TOLD], "system": "S"}, "system turns"),
    ],
)
def test_a_template_that_leaves_a_part_out_is_refused(template, row, lost):
    with pytest.raises(ProbekitError, match=f"leaves out the chat's {lost}"):
        replayed(row, make_tokenizer(template))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss", "glm4moe"])
def test_real_templates_get_a_call_as_they_take_it(name):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("the real templates come with TRL")
    tokenizer = make_tokenizer((Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text())
    text = replayed({"messages": [ASKING, calling("look"), result(), calling("drop")], "tools": TOOLS}, tokenizer)
    assert text.index("Finds.") < text.index("look") < text.index("Seat 9") < text.index("drop")
    assert '\\"n\\"' not in text


def test_trials_of_one_task_are_one_problem():
    openings = [(0, "Hi."), (0, "Hello."), (1, "Hey.")]
    rows = [{"TaskId": n, "traj": [{"role": "user", "content": text}, TOLD, ASKING, TOLD]} for n, text in openings]
    first, second, third = traces(rows)
    assert first.problem_id == second.problem_id != third.problem_id
    assert [each.extra["task_id"] for each in (first, second, third)] == [0, 0, 1]
