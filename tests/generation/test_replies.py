"""`--prefill` and `--stop-at`."""

import pytest
from support.tiny import make_tokenizer, read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.cli.main import main
from probekit.models.model import Model

TOKENIZER = make_tokenizer()


@pytest.fixture
def generate(tmp_path, model):
    def call(out="t.jsonl", **options):
        defaults = {"model": model, "limit": 3, "samples": 4, "max_new_tokens": 30, "dtype": "float32"}
        return read_jsonl(probekit.generate("builtin", out=tmp_path / out, **defaults | options))

    return call


@pytest.mark.parametrize("late_reads", [False, True])
def test_a_response_ends_with_the_token_that_completes_a_stop_string(generate, monkeypatch, late_reads):
    whole = generate("whole.jsonl")
    across_tokens = next(
        text for trace in whole if (text := TOKENIZER.decode(trace["response_token_ids"][4:7])).isascii()
    )
    stops = [across_tokens, "ey"]
    monkeypatch.setattr(Model, "asynchronous", property(lambda _: late_reads, lambda *_: None), raising=False)
    stopped = 0
    for full, trace in zip(whole, generate(stop_at=stops), strict=True):
        ids = full["response_token_ids"]
        ends = [end for end in range(len(ids) + 1) if any(stop in TOKENIZER.decode(ids[:end]) for stop in stops)]
        expected = (ids[: ends[0]], "stop") if ends else (ids, full["finish_reason"])
        assert (trace["response_token_ids"], trace["finish_reason"]) == expected
        stopped += bool(ends)
    assert 0 < stopped < len(whole)


def test_the_prefill_ends_the_prompt_and_is_recorded(generate):
    plain, trace = generate("plain.jsonl")[0], generate(prefill="{question} {a} =")[0]
    assert (
        trace["prompt"]
        == f"{plain['prompt']}{plain['question']} {{a}} ="
        == TOKENIZER.decode(trace["prompt_token_ids"])
    )
    assert trace["sampling"]["prefill"] == "{question} {a} =" and "prefill" not in plain["sampling"]


@pytest.mark.parametrize(
    ("first", "second"), [({}, {"prefill": "So"}), ({"stop_at": "."}, {}), ({"stop_at": "."}, {"stop_at": ";"})]
)
def test_a_file_is_not_resumed_with_other_ones(generate, first, second):
    traces = generate(**first)
    assert generate(**first) == traces
    with pytest.raises(ProbekitError, match="sampled another way"):
        generate(**second)


def test_a_line_break_can_be_typed_and_an_empty_string_is_refused(tmp_path, model, capsys):
    command = [
        "generate",
        "builtin",
        "--model",
        str(model),
        "--limit",
        "1",
        "--max-new-tokens",
        "2",
        "--out",
        str(tmp_path / "t.jsonl"),
    ]
    assert main([*command, "--stop-at", ""]) == 2 and "empty string" in capsys.readouterr().err
    assert main([*command, "--stop-at", r"\n", "Q:"]) == 0
    assert read_jsonl(tmp_path / "t.jsonl")[0]["sampling"]["stop_at"] == ["\n", "Q:"]


def test_a_box_that_the_prefill_opened_holds_the_answer(tmp_path, model):
    row = {
        "question": "Half?",
        "answer": "1/2",
        "prompt": "It is \\boxed{",
        "sampling": {"prefill": "It is \\boxed{"},
        "response": "\\frac{1}{2}} and not 3.",
    }
    traces = probekit.grade(write_jsonl(tmp_path / "t.jsonl", [row]), out=tmp_path / "g.jsonl")
    assert [read_jsonl(traces)[0][key] for key in ("extracted_answer", "correct")] == ["\\frac{1}{2}", True]
    options = {"model": model, "signals": "topk", "pool": "answer", "dtype": "float32"}
    store = probekit.extract(traces, out=tmp_path / "s.zarr", **options)
    ((_, tokens),), ids = store.sequences("topk.tokens"), TOKENIZER.encode(row["response"])
    end = next(end for end in range(len(ids)) if TOKENIZER.decode(ids[:end]).startswith("\\frac{1}{2}"))
    assert store.features("topk", pool="answer")[0] == pytest.approx(tokens[:end].mean(0), abs=1e-2)


@pytest.mark.parametrize(
    ("prefill", "response", "reference"),
    [
        ("The answer is ", "12. This is because 3 groups hold 4.", "12"),
        ("Answer: ", "7. Not 12.", "12"),
        ("The answer is", " B. Option A is false.", "B"),
        ("Final answer:", " Paris", "Paris"),
    ],
)
def test_a_response_is_graded_as_going_on_from_a_prefill_that_announces_it(tmp_path, prefill, response, reference):
    problem = {"question": "Which?", "answer": reference}
    rows = [
        problem | {"response": prefill + response},
        problem | {"response": response, "sampling": {"prefill": prefill}},
    ]
    whole, split = read_jsonl(probekit.grade(rows, out=tmp_path / "g.jsonl"))
    assert split["extracted_answer"] and all(whole[key] == split[key] for key in ("extracted_answer", "correct"))


def test_the_numbers_in_a_prefill_are_not_taken_for_the_answer(tmp_path):
    row = {"question": "3 * 1", "answer": "1", "response": "hmm", "sampling": {"prefill": "3 * 1 = "}}
    assert read_jsonl(probekit.grade([row], out=tmp_path / "g.jsonl"))[0]["extracted_answer"] is None
