"""Whatever a file holds, reading it gives traces and problems that can be stored and replayed, or a message."""

import csv
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny import make_tokenizer

from probekit import ProbekitError
from probekit.data.options import PromptOptions
from probekit.data.sets import load_problems
from probekit.data.trace_files import read_traces
from probekit.data.traces import label_columns
from probekit.data.turns import has_tool_calls
from probekit.models.extraction.rendering import ReplayPrompts

TURN = {"role": "user", "content": "Q"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
REFERENCE = {"output": {"text": "x"}, "tags": ["correct"]}
CHOICE = {"message": {"role": "assistant", "content": "R"}}
ROWS = [
    {"question": "Q", "answer": "A", "response": "R", "choices": ["x", "y"], "table": [["a"]], "system": "S"},
    {"id": 1, "input": "Q", "steps": ["a", "b"], "answer": "1", "target": "2", "correct": True, "task_id": 0},
    {"question": "Q", "responses": ["a", "b"], "score": [1, 0], "answer": [1, 2], "aliases": ["3"], "prompt": "P"},
    {"messages": [TURN, CALL, {"role": "tool", "content": "T"}, CALL], "tools": [{"function": {"name": "f"}}]},
    {"prompt": [TURN], "completion": [CALL], "question": "Q", "choices": {"text": ["x"], "label": ["A"]}},
    {"format_version": 1, "question": "Q", "response": "R", "history": [TURN], "tool_turns": [CALL], "passage": "P"},
    {"custom_id": "a", "question": "Q", "response": {"status_code": 200, "body": {"choices": [CHOICE]}}},
    {"input": "system\nS\nuser\nQ\nassistant\n", "output": "R", "gts": "1", "score": 1},
    {"doc": {"question": "Q", "passage": "P"}, "target": "1", "arguments": [["Q", {}]], "resps": [["R"]]},
    {"epoch": 1, "input": [TURN], "target": "1", "messages": [TURN], "output": {"choices": [CHOICE]}},
    {"doc": {"query": "Q", "choices": ["x"], "gold_index": 0}, "model_response": {"text": ["R"], "input": "Q"}},
    {
        "instance": {"input": {"text": "Q"}, "references": [REFERENCE]},
        "output_mapping": {"A": "x"},
        "request": {"prompt": "Q"},
        "result": {"success": True, "completions": [{"text": "A"}]},
    },
]
ODD = [
    "\u0301",
    "\ud83d",
    "\udc80",
    "\0",
    "²",
    "٣",
    " ",
    "",
    "[",
    "[{",
    "['\\ud800']",
    "[{1}]",
    "{}",
    "#DIV/0!",
    "9" * 5000,
]
TEXTS = st.lists(st.sampled_from(ODD) | st.text(max_size=3), min_size=1, max_size=2).map("".join)
CELLS = st.recursive(
    TEXTS | st.none() | st.booleans() | st.integers(-1, 3) | st.floats(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*TURN, *CALL, "text", "type"]), inner),
    max_leaves=3,
)
PROMPTS = ReplayPrompts(make_tokenizer("{{ tools }}{% for m in messages %}{{ m }}{% endfor %}"), PromptOptions())


def damaged(value, draw):
    """With one part of it, at any depth, replaced or removed."""
    if not (isinstance(value, list | dict) and value):
        return draw(CELLS)
    value, key = value.copy(), draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    match draw(st.integers(0, 5)):
        case 0:
            del value[key]
        case 1 | 2:
            value[key] = draw(CELLS)
        case _:
            value[key] = damaged(value[key], draw)
    return value


def write(path, row):
    with path.open("w", encoding="utf-8", errors="surrogatepass", newline="") as file:
        if path.suffix == ".csv":
            cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
            csv.writer(file, escapechar="\\").writerows([list(row), cells])
        else:
            json.dump({"7": row} if path.suffix == ".json" else row, file)


@pytest.mark.parametrize("row", ROWS)
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(data=st.data(), suffix=st.sampled_from(["jsonl", "jsonl", "json", "csv"]))
def test_a_damaged_row_is_read_or_refused(tmp_path_factory, row, data, suffix):
    write(path := tmp_path_factory.getbasetemp() / f"damaged.{suffix}", damaged(row, data.draw))
    with suppress(ProbekitError):
        for problem in load_problems(str(path)):
            assert problem.question.encode().strip()
            json.dumps(problem.extra, ensure_ascii=False).encode()
    with suppress(ProbekitError):
        for trace in read_traces(path):
            json.dumps([trace.to_record(), label_columns(trace), trace.reply], ensure_ascii=False).encode()
            assert PROMPTS.of(trace).encode()
            if has_tool_calls(trace.extra.get("tool_calls")):
                PROMPTS.with_tool_calls(trace)


@pytest.mark.parametrize("cell", ["[{1}]", "[b'a']"])
def test_a_cell_that_only_python_could_hold_is_refused(save, cell):
    with pytest.raises(ProbekitError, match="must be a list"):
        list(read_traces(save("t.csv", f"question,responses,score\nQ,['R'],{cell}\n")))


def test_half_of_a_character_is_replaced_and_a_whole_one_kept(save):
    line = r'{"question": "Q\\ud83d", "response": "\ud83d\ude00 \ud83d"}'
    (trace,) = read_traces(save("t.jsonl", line))
    assert (trace.question, trace.response) == (r"Q\ud83d", "\U0001f600 \ufffd")
