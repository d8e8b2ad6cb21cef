import csv
import json

import pytest
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.data.options import TraceOptions
from probekit.data.sets import load_problems
from probekit.data.trace_files import read_traces

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+1?"}]
REPLY = {"role": "assistant", "content": "It is \\boxed{2}.", "tool_calls": None}
SHARED = [
    {"from": "system", "value": "Be brief."},
    {"from": "human", "value": "1+1?"},
    {"from": "gpt", "value": REPLY["content"]},
]
IN_PARTS = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in (*CHAT, REPLY)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*CHAT, REPLY]},
        {"conversations": SHARED},
        {"Messages": IN_PARTS},
        {"messages": CHAT, "response": REPLY["content"]},
    ],
)
def test_a_chat_is_a_trace(tmp_path, row):
    (trace,) = read_traces(write_jsonl(tmp_path / "t.jsonl", [row | {"Correct": "YES"}]))
    assert (trace.question, trace.response, trace.correct) == ("1+1?", REPLY["content"], True)
    assert trace.extra == {"system": "Be brief."}


@pytest.mark.parametrize("written", [json.dumps, repr])
def test_a_chat_in_a_csv_cell_is_a_problem_with_its_solution(tmp_path, written):
    with (tmp_path / "p.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [written([*CHAT, REPLY])]])
    (problem,) = load_problems(tmp_path / "p.csv")
    assert (problem.question, problem.answer, problem.solution) == ("1+1?", "2", REPLY["content"])


def test_earlier_turns_are_replayed_and_never_silently_dropped(model, tmp_path, capsys):
    turns = [*CHAT, REPLY, {"role": "user", "content": "Sure?"}, {"role": "assistant", "content": "Yes"}]
    path = write_jsonl(tmp_path / "t.jsonl", [{"messages": turns, "answer": "yes"}])
    probekit.extract(probekit.grade(path, out=tmp_path / "g.jsonl"), model=model, out=tmp_path / "s.zarr")
    assert (
        "".join(f"<|start|>{turn['role']}\n{turn['content']}<|end|>\n" for turn in turns)[:-8]
        in capsys.readouterr().err
    )
    with pytest.raises(ProbekitError, match="ends a longer chat"):
        probekit.generate(path, model=model, out=tmp_path / "new.jsonl")


def batch_line(name, *texts, status=200, finish="stop"):
    choices = [{"message": {"role": "assistant", "content": text}, "finish_reason": finish} for text in texts]
    return {
        "id": "batch_req",
        "custom_id": name,
        "response": {"status_code": status, "body": {"choices": choices}},
        "error": None,
    }


def test_a_batchs_output_is_joined_with_its_questions(tmp_path, capsys):
    failed = {"id": "x", "custom_id": "c", "response": None, "error": {"code": "expired"}}
    lines = [
        batch_line("b", "\\boxed{3}", "\\boxed{4}"),
        failed,
        batch_line("d", status=429),
        batch_line("007", "It", finish="length"),
    ]
    output, table = write_jsonl(tmp_path / "out.jsonl", lines), tmp_path / "asked.csv"
    table.write_text("custom_id,question,answer\n007,1+1?,2\nb,2+2?,4\n")
    graded = read_jsonl(probekit.grade(output, requests=table, out=tmp_path / "g.jsonl"))
    assert [(each["id"], each["question"], each["correct"]) for each in graded] == [
        ("b-0", "2+2?", False), ("b-1", "2+2?", True), ("007", "1+1?", None),
    ]  # fmt: skip
    assert "left out 2 request(s)" in capsys.readouterr().err
    asked = [{"custom_id": name, "method": "POST", "url": "/v1", "body": {"messages": CHAT}} for name in ("007", "b")]
    assert {
        each.question
        for each in read_traces(TraceOptions(traces=output, requests=write_jsonl(tmp_path / "in.jsonl", asked)))
    } == {"1+1?"}
    for requests, cause in (
        (None, "line 1: a batch's output holds no"),
        (write_jsonl(tmp_path / "in.jsonl", asked[:1]), "no request 'b'"),
    ):
        with pytest.raises(ProbekitError, match=cause):
            list(read_traces(TraceOptions(traces=output, requests=requests)))


@pytest.mark.parametrize("turns", [[REPLY], ["hello"], [{"role": "user", "content": [{"type": "image_url"}]}, REPLY]])
def test_a_chat_that_cannot_be_replayed_names_its_line(tmp_path, turns):
    with pytest.raises(ProbekitError, match=r"t\.jsonl, line 1"):
        list(read_traces(write_jsonl(tmp_path / "t.jsonl", [{"messages": turns}])))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"problem": "Mine?", "completion": "5", "messages": [*CHAT, REPLY]}, [("Mine?", "5")]),
        ({"problem": "Mine?", "generations": ["5", "6"], "messages": [*CHAT, REPLY]}, [("Mine?", "5"), ("Mine?", "6")]),
        ({"question": "Mine?", "response": "5", "conversation": "Bob: hi", "custom_id": "a"}, [("Mine?", "5")]),
        ({"question": "Mine?", "response": None, "messages": 3, "custom_id": "a"}, [("Mine?", "")]),
        ({"response": None, "messages": [*CHAT, REPLY]}, [("1+1?", REPLY["content"])]),
        ({"prompt": CHAT, "completion": [REPLY]}, [("1+1?", REPLY["content"])]),
        (
            {"question": "Mine?", "responses": "['5', '6']", "correct": "[True, False]"},
            [("Mine?", "5"), ("Mine?", "6")],
        ),
    ],
)
def test_a_rows_own_columns_come_before_its_chat(tmp_path, row, expected):
    assert [
        (each.question, each.response) for each in read_traces(write_jsonl(tmp_path / "t.jsonl", [row]))
    ] == expected


def test_chats_that_end_alike_are_different_problems(tmp_path):
    ending = [REPLY, {"role": "user", "content": "Sure?"}, REPLY]
    path = write_jsonl(
        tmp_path / "t.jsonl", [{"messages": [{"role": "user", "content": each}, *ending]} for each in "ab"]
    )
    assert len({trace.problem_id for trace in read_traces(path)}) == len(load_problems(path)) == 2
