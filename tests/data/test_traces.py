import json
from pathlib import Path

import pytest

from probekit.core.errors import ProbekitError
from probekit.data.options import TraceOptions
from probekit.data.problems import question_hash
from probekit.data.trace_files import read_traces
from probekit.data.traces import Trace, label_columns

FROZEN = Path(__file__).parents[1] / "frozen/traces-v1.jsonl"


@pytest.fixture
def read(save):
    def traces(*rows, **options):
        lines = (json.dumps({"question": "Q?", "response": "R"} | row) for row in rows)
        return list(read_traces(TraceOptions.of({"traces": save("t.jsonl", "\n".join(lines)), **options})))

    return traces


def test_version_1_reads_whole_and_is_written_back_as_version_2():
    traces = list(read_traces(FROZEN))
    assert [(trace.correct, trace.cut_off) for trace in traces] == [
        (True, False),
        (None, True),
        (False, False),
        (None, False),
    ]
    assert traces[0].response_token_ids == [30, 3, 37]
    assert (traces[2].choices, traces[2].reasoning) == (("1", "2"), "Zoë guesses.")
    assert (traces[3].answer, traces[3].extra["settings"]) == (None, {"seed": 0})
    lines = FROZEN.read_bytes().replace(b'"format_version": 1', b'"format_version": 2').splitlines()
    assert [trace.to_line().strip() for trace in traces] == lines


def test_version_2_reads_whole_and_is_written_back_unchanged():
    path = FROZEN.with_name("traces-v2.jsonl")
    calling, logged = read_traces(path)
    assert calling.extra["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 2}}
    assert (calling.extra["tool_turns"][1]["content"], logged.extra["add_bos_token"]) == ("3", False)
    assert [trace.to_line().strip() for trace in (calling, logged)] == path.read_bytes().splitlines()


def test_extra_never_becomes_a_field():
    record = json.loads(Trace("t", "p", "Q", "R", extra={"id": 3, "correct": "A"}).to_line())
    assert (record["id"], "correct" in record, record["source_correct"]) == ("t", False, "A")


def test_a_long_reference_and_answer_are_kept_for_the_viewer():
    cells = {"answer": "a" * 500, "extracted_answer": "b" * 500}
    assert (
        label_columns(Trace.from_record(cells | dict.fromkeys(("id", "problem_id", "question", "response")))) == cells
    )


def test_a_long_text_is_no_label_but_may_name_a_task():
    url = "https://tasks.example/" + "a" * 100
    assert label_columns(Trace("t", "p", "Q", "R", extra={"task_id": url, "page": url})) == {
        "task_id": url,
        "page": None,
    }


def test_default_ids_are_unique_and_ignore_order(read):
    first, second = read({}, {"response": ""}, {}), read({"response": ""}, {}, {})
    assert len({trace.id for trace in first}) == 3
    assert {(t.id, t.response) for t in first} == {(t.id, t.response) for t in second}
    assert first[0].problem_id == question_hash("Q?")


def test_ids_that_number_problems_get_a_suffix(read, capsys):
    traces = read({"id": 0}, {"id": 0, "response": "S"}, {"id": 0, "response": "S"}, {"id": 1, "question": "P?"})
    assert len({trace.id for trace in traces}) == 4
    assert (traces[0].id, traces[3].id) == ("0", "1")
    assert capsys.readouterr().err.count("warning") == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": 1}, {"id": 1, "question": "P?"}], "line 2: the id '1' is used twice"),
        ([{"id": 1}, {"id": 2}, {"id": 1}], "line 3: the id '1' is used twice"),
        ([{"id": 1, "format_version": 1}] * 2, "line 2: the id '1' is used twice"),
        ([{}, {"correct": 0.7}], r"t\.jsonl, line 2: the label 0.7"),
        ([{"response_token_ids": [1, -1]}], "response_token_ids must hold whole numbers"),
        ([{"prompt_token_ids": [True]}], "prompt_token_ids must hold whole numbers"),
        ([{"prompt_token_ids": "1 2"}], "must be a list"),
        ([{"response": {"text": "R"}}], "the response must be text"),
        ([{"format_version": 3}], "Upgrade probekit"),
        ([], "holds no traces"),
    ],
)
def test_mistakes(read, rows, message):
    with pytest.raises(ProbekitError, match=message):
        read(*rows)


def test_labels(read):
    traces = read(*({"Correct": label} for label in (True, "FALSE", 1, 0.0, " Yes", "no", "", None)))
    assert [trace.correct for trace in traces] == [True, False, True, False, True, False, None, None]


def test_limit_keeps_every_trace_of_a_problem(read):
    rows = [{"question": f"Q{n % 10}?"} for n in range(30)]
    whole, few, more = read(*rows), read(*rows, limit=2), read(*rows, limit=5)
    assert (len(few), len(more)) == (6, 15)
    assert few == [trace for trace in whole if trace in few and trace in more]


def test_lists_of_responses_expand(read):
    traces = read({"id": 7, "response": ["a", "b"], "score": [True, False], "pred": [1, 2], "level": 3})
    assert [(t.id, t.response, t.correct, t.extra["pred"], t.extra["level"]) for t in traces] == [
        ("7-0", "a", True, 1, 3),
        ("7-1", "b", False, 2, 3),
    ]
    assert read({"response": ["a"], "score": [0.9]})[0].correct is None


def test_nested_solutions_expand(save):
    row = {"question": "Q?", "ground_truth": "A: 2", "small": {"solution": "A: 1", "is_correct": False}}
    (trace,) = read_traces(save("t.jsonl", json.dumps(row)))
    assert (trace.response, trace.answer, trace.correct, trace.extra) == (
        "A: 1",
        "A: 2",
        False,
        {"sample": "small"},
    )


def test_a_prompt_that_is_the_question_is_not_the_rendered_prompt(save):
    text = 'Prompt,Completion,response_token_ids\nQ?,,"[1, 2]"\n'
    (trace,) = read_traces(save("t.csv", text))
    assert (trace.question, trace.prompt, trace.response, trace.response_token_ids) == (
        "Q?",
        None,
        "",
        [1, 2],
    )


def test_chat_messages(save):
    row = {
        "prompt": [{"role": "user", "content": "Q?"}],
        "completion": [{"role": "assistant", "content": "R"}],
    }
    (trace,) = read_traces(save("t.jsonl", json.dumps(row)))
    assert (trace.question, trace.response) == ("Q?", "R")


def test_reading_streams(save):
    traces = read_traces(save("t.jsonl", '{"question": "Q?", "response": "R"}\n{"quest'))
    assert next(traces).response == "R"
    with pytest.raises(ProbekitError, match="line 2: not valid JSON"):
        next(traces)


@pytest.mark.parametrize(
    ("response", "fields", "expected"),
    [
        ("4", {"finish_reason": "MAX_TOKENS"}, True),
        ("4", {"finish_reason": "stop"}, False),
        ("<think>4", {}, True),
        ("4", {"prompt": "Q<think>\n"}, True),
        ("4", {"prompt": "Q<think>\n", "reasoning": "hm"}, False),
        ("", {"reasoning": "hm"}, True),
    ],
)
def test_cut_off(response, fields, expected):
    assert Trace("t", "p", "Q", response, **fields).cut_off is expected
