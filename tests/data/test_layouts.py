"""Sets and traces as their makers lay them out, in the containers that they come in."""

import gzip
import json
from dataclasses import replace
from datetime import date
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.cli.main import main
from probekit.data.adapters import ADAPTERS
from probekit.data.adapters.base import Adapter
from probekit.data.adapters.named_sets import NAMED
from probekit.data.options import SetOptions, TraceOptions
from probekit.data.sets import load_problems
from probekit.data.trace_files import read_traces

OPTIONS = ["iron", "neon", "salt", "sand"]
ROWS = [{"question": f"Zoë has {n}?", "answer": str(n), "response": f"It is {n}."} for n in range(4)]


def problem(row, seed=0, **options):
    (found,) = load_problems(TraceOptions(traces=[row]).traces, SetOptions(**options), seed)
    return found


def traces(source, **options):
    return list(read_traces(TraceOptions.of({"traces": source, **options})))


def plain(source):
    return [{"question": each.question, "answer": each.answer, "response": each.response} for each in traces(source)]


@pytest.mark.parametrize(
    "row",
    [
        {
            "question": {"stem": "Q", "choices": [{"text": t, "label": "ABCD"[i]} for i, t in enumerate(OPTIONS)]},
            "answerKey": "B",
        },
        {"question": "Q", "choices": {"text": OPTIONS, "label": list("1234")}, "answerKey": "2"},
        {"question_stem": "Q", "choices": {"text": OPTIONS, "label": list("ABCD")}, "answerKey": "B"},
        {"question": "Q", "subject": "gases", "choices": OPTIONS, "answer": 1},
        {"query": "Q", "choices": OPTIONS, "gold": 1},
        {"Question": "Q", **dict(zip("ABCD", OPTIONS, strict=True)), "Answer": "B"},
        {"question": "Q", **{f"option_{k}": v for k, v in zip("abcd", OPTIONS, strict=True)}, "answer": "neon"},
        {"question": "Q", "choices": "['iron' 'neon'\n 'salt' 'sand']", "answer": "B"},
    ],
)
def test_multiple_choice_layouts(row):
    found = problem(row)
    assert (found.question, found.answer) == ("Q\n\nA) iron\nB) neon\nC) salt\nD) sand", "B")


def test_mmlu_counts_from_zero_among_numbers_and_may_have_no_header(save):
    assert problem({"question": "Q", "subject": "s", "choices": ["1", "2", "3", "4"], "answer": 1}).answer == "B"
    found = load_problems(str(save("algebra_test.csv", "Which is even?,1,2,3,5,B\nWhich is odd?,2,4,6,7,D\n")))
    assert [(each.choices[-1], each.answer) for each in found] == [("5", "B"), ("7", "D")]


def test_gpqa_is_shuffled_by_the_seed_and_keeps_its_id():
    row = {"Question": "Q", "Correct Answer": "neon\n"} | {
        f"Incorrect Answer {n}": OPTIONS[n % 3 * 2 - (n == 2)] for n in (1, 2, 3)
    }
    found = [problem(row, seed) for seed in range(30)]
    assert all(sorted(each.choices) == OPTIONS and f"{each.answer}) neon" in each.question for each in found)
    assert ({each.answer for each in found}, len({each.problem_id for each in found})) == (set("ABCD"), 1)
    assert found[3] == problem(row, 3)
    assert traces([row | {"response": "B"}])[0].choices == ()  # the order that the model saw is not known


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "answer": ["Tungsten", "Wolfram"]},
        {"question": "Q", "answer": "['Tungsten', 'Wolfram']"},
        {"Question": "Q", "Answer": {"Value": "Tungsten", "Aliases": ["Wolfram", "Tungsten"]}},
        {"context": "Question: Q\nAnswer:", "answer": "Tungsten", "aliases": ["Wolfram"]},
        {"question": "Q", "answers": {"text": ["Tungsten", "Wolfram"], "answer_start": [1, 2]}},
        {
            "prompt": [{"role": "user", "content": "Q"}],
            "reward_model": {"ground_truth": {"target": ["Tungsten", "Wolfram"]}},
        },
    ],
)
def test_accepted_answers(row):
    found, (trace,) = problem(row), traces([row | {"response": "R"}])
    assert (found.question, found.answer, found.extra["aliases"]) == ("Q", "Tungsten", ["Wolfram"])
    assert trace.accepted == ["Tungsten", "Wolfram"]


def test_a_list_may_be_the_parts_of_one_answer(tmp_path):
    def labels(question, **options):
        rows = [{"question": question, "answer": [2, 3], "response": each} for each in (r"\boxed{2}", r"\boxed{3, 2}")]
        out = probekit.grade(rows, out=tmp_path / f"{len(question)}{len(options)}.jsonl", **options)
        return [row["correct"] for row in read_jsonl(out)]

    assert labels("Find both roots.") == labels("Which?", answer_lists="all") == [False, True]
    assert labels("Name a prime below 4.")[0] is labels("Find both roots.", answer_lists="any")[0] is True
    assert problem({"question": "Q", "answer": "[1, 2]"}).answer == "[1, 2]"


def test_as_many_accepted_answers_as_responses_are_not_dealt_out():
    found = traces([{"question": "Q", "gold": ["a", "b"], "aliases": ["c", "d"], "responses": ["x", "y"]}])
    assert [each.accepted for each in found] == [list("abcd")] * 2


def test_a_worked_solution_is_not_the_response():
    row = {"problem": "Q", "solution": r"\boxed{81}", "answer": "81"}
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "18"}]
    for other in ({"prediction": "18"}, {"messages": chat}, {"small": {"output": "18"}}):
        assert traces([row | other])[0].response == "18"
    for unknown in (row, row | {"llama": "18"}, {"question": "Q", "answer": "81", "meta": {"solution": "81"}}):
        with pytest.raises(ProbekitError, match="--response-column"):
            traces([unknown])
    assert traces([row | {"correct": True}])[0].response == row["solution"]
    assert traces([row | {"llama": "18"}], response_column="llama")[0].response == "18"
    assert traces([row | {"llama": "18"}], response_column="solution")[0].response == row["solution"]


def test_dotted_paths():
    row = {"in": {"Text": "Q"}, "gold": {"all": [{"v": 7}]}, "out": {"choices": [{"text": "R"}]}, "response": "old"}
    columns = {"question_column": "in.text", "answer_column": "gold.all.0.v"}
    (trace,) = traces([row], response_column="out.choices.-1.text", **columns)
    assert (trace.question, trace.answer, trace.response, trace.extra["source_response"]) == ("Q", "7", "R", "old")
    assert problem(row, **columns).answer == "7"
    with pytest.raises(ProbekitError, match=r"no column 'out\.txt'.*--response-column"):
        traces([row], response_column="out.txt", **columns)


def test_a_dotted_response_brings_its_finish_reason():
    row = {"question": "Q", "r": {"choices": [{"message": {"content": "R"}, "finish_reason": "length"}]}}
    assert traces([row], response_column="r.choices.0.message.content")[0].cut_off


def test_an_answer_object_may_be_empty_or_zero():
    assert [problem({"question": "Q", "answer": each}).answer for each in ({"text": []}, {"value": 0})] == [None, "0"]


def test_other_columns_are_not_taken_for_the_question_or_its_options():
    assert problem({"messages": [{"role": "user", "content": "Q"}], "context": "Text."}).question == "Text.\n\nQ"
    assert problem({"question": "Q", "option_a": "One reply.", "option_b": "Another."}).question == "Q"


def test_the_common_sets_have_names():
    assert {"gpqa", "gpqa-diamond", "arc-easy", "arc-challenge", "commonsenseqa", "mmlu", "triviaqa", "nq"} <= {*NAMED}


class Quiz(Adapter):
    @staticmethod
    def records_in(document):
        return document["quiz"]["cards"] if "quiz" in document else None

    @staticmethod
    def skips(path):
        return path.name == "players.json"

    def matches(self, record):
        return "front" in record.cells

    def convert(self, record):
        problem = {"question": record.cells["front"], "answer": record.cells["back"]}
        return [replace(record, cells=problem | {"responses": record.cells["guesses"]})]


def test_a_new_layout_is_one_class_and_one_line(tmp_path, request):
    (folder := tmp_path / "quiz").mkdir()
    cards = [{"front": "2 + 2?", "back": "4", "guesses": ["It is 4.", "It is 5."]}]
    (folder / "round.json").write_text(json.dumps({"quiz": {"cards": cards}}))
    (folder / "players.json").write_text('["Ann"]')
    with pytest.raises(ProbekitError):
        traces(folder)
    ADAPTERS.append(Quiz)
    request.addfinalizer(ADAPTERS.pop)
    assert [row["correct"] for row in read_jsonl(probekit.grade(folder, out=tmp_path / "g.jsonl"))] == [True, False]
    assert [(each.question, each.answer) for each in load_problems(str(folder))] == [("2 + 2?", "4")]


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
CSV = ("question,answer,response\n" + "".join(",".join(row.values()) + "\n" for row in ROWS)).encode()


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", LINES), ("a.csv", CSV), ("a.json", json.dumps(ROWS).encode())]
)
def test_compressed_files(save, name, content):
    assert plain(save(f"{name}.GZ", gzip.compress(content[:40]) + gzip.compress(content[40:]))) == ROWS
    assert plain(save(f"{name}.zst", pyarrow.compress(content, "zstd", asbytes=True))) == ROWS
    with pytest.raises(ProbekitError, match="cannot be read"):
        plain(save(f"{name}.gz", gzip.compress(content)[:-20]))


def test_a_cut_or_foreign_character_is_reported_by_its_line(save):
    with pytest.raises(ProbekitError, match="line 4: the file ends inside a character"):
        plain(save("a.jsonl", LINES[: LINES.rindex("ë".encode()) + 1]))
    with pytest.raises(ProbekitError, match="line 2: not UTF-8"):
        plain(save("a.csv", CSV.decode().encode("cp1252")))


def test_a_table_with_no_header_is_told_to_get_one(save):
    with pytest.raises(ProbekitError, match="Add a header line"):
        load_problems(str(save("a.tsv", "What is 4 times 5?\t20\nWhat is 9 less 2?\t7\n")))


def test_excel(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Read me"])
    sheet = book.create_sheet("Traces")
    for cells in (
        ["Question"],
        [],
        ["Question", "Answer", "Response"],
        *([r["question"], int(r["answer"]), r["response"]] for r in ROWS),
    ):
        sheet.append(cells)
    book.save(path)
    assert plain(path) == ROWS
    sheet.append(["Half?", date(2026, 1, 2), "1/2"])
    book.save(path)
    with pytest.raises(ProbekitError, match="row 8: Excel holds this answer as a date"):
        plain(path)
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(ProbekitError, match="several such sheets"):
        plain(path)


@pytest.fixture
def shards(tmp_path):
    (folder := tmp_path / "shards").mkdir()
    (folder / "notes.txt").write_text("Not a shard")
    return [
        write_jsonl(folder / f"part-{n}.jsonl", [row | {"id": 0}]) for n, row in zip((1, 2, 10, 11), ROWS, strict=True)
    ]


def test_several_files_a_folder_or_a_glob(shards, tmp_path):
    folder = Path(shards[0]).parent
    for source in (shards, folder, folder / "part-*.jsonl", tmp_path / "**/part-*"):
        assert plain(source) == ROWS
        assert len({trace.id for trace in traces(source)}) == 4
        sources = tuple(map(str, source)) if isinstance(source, list) else str(source)
        assert [each.answer for each in load_problems(sources)] == list("0123")
    assert main(["grade", *map(str, shards), "--out", str(tmp_path / "g.jsonl")]) == 0
    assert len(read_jsonl(tmp_path / "g.jsonl")) == 4
    with pytest.raises(ProbekitError, match="file not found"):
        plain(folder / "*.csv")


def test_the_output_may_not_join_the_shards(shards):
    folder = Path(shards[0]).parent
    for source, out in ((folder, folder / "g.jsonl"), (folder / "*.jsonl", folder / "g.jsonl"), (shards, shards[0])):
        with pytest.raises(ProbekitError, match="--out"):
            probekit.grade(source, out=out)
    assert plain(folder) == ROWS


def test_shards_may_not_give_two_questions_one_problem_id(tmp_path):
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", [row | {"problem_id": 0}]) for n, row in enumerate(ROWS)]
    with pytest.raises(ProbekitError, match="names another question"):
        traces(paths)


@pytest.mark.parametrize(
    ("name", "count", "first"), [("arc/easy.jsonl", 1000, "A"), ("triviaqa/sample.jsonl", 600, "Onion")]
)
def test_public_sets(public, name, count, first):
    found = load_problems(str(public / name))
    assert (len(found) > 0.99 * count, found[0].answer) == (True, first)


@pytest.mark.parametrize(
    ("number", "labels"), [(28, [True, False, False, False]), *((n, [True, False, True]) for n in (29, 32, 33))]
)
def test_the_reported_files(public, tmp_path, number, labels):
    if not (paths := list(public.with_name("cases").glob(f"{number}-*"))):
        pytest.skip("the reported files are not in ../shared/cases")
    assert [row["correct"] for row in read_jsonl(probekit.grade(paths, out=tmp_path / "g.jsonl"))] == labels


@pytest.mark.parametrize(
    ("name", "count", "reference", "label"),
    [
        ("bigbench_mistake/multistep_arithmetic.jsonl", 300, "target", None),
        ("bigbench_mistake/logical_deduction.jsonl", 300, "target", None),
        ("processbench/gsm8k.json", 400, None, "final_answer_correct"),
    ],
)
def test_public_lists_of_steps_give_a_trace_for_each_row(public, name, count, reference, label):
    rows = read_jsonl(public / name) if name.endswith("l") else json.loads((public / name).read_text())
    assert len(rows) == count
    assert [(each.response, each.answer, each.correct) for each in traces(public / name)] == [
        ("\n\n".join(map(str.strip, row["steps"])), row.get(reference), row.get(label)) for row in rows
    ]


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        ({"steps": ["One.", "So 2."]}, {}),
        ({"Reasoning Steps": "['One.', 'So 2.']", "prediction": "2"}, {}),
        ({"steps": [{"text": "One.", "rating": 1}, {"step": "So 2.", "rating": -1}], "solution": "Ours."}, {}),
        ({"prompt": "Q", "completions": ["One.", "So 2."], "labels": [True, False]}, {}),
        ({"my_steps": ["One.", "So 2."], "response": "Another."}, {"response_column": "my_steps"}),
        ({"steps": ["The set's own."], "prediction": "One.\n\nSo 2."}, {}),
        ({"steps": 2, "response": "One.\n\nSo 2."}, {}),
    ],
)
def test_a_list_of_steps_is_one_response(cells, options):
    assert [each.response for each in traces([{"question": "Q"} | cells], **options)] == ["One.\n\nSo 2."]


def results(own, others, name="target", response="So it is {}."):
    pairs = enumerate(zip(own, others, strict=True))
    return [{"question": f"Q{n}", "response": response.format(a), "answer": a, name: b} for n, (a, b) in pairs]


@pytest.mark.parametrize("name", ["target", "ground_truth", "Gold", "true_answer"])
def test_the_models_own_result_is_not_its_reference(name):
    rows = results(["5", "1,200", "(B)"], ["5", "1300", "(C)"], name)
    assert [each.answer for each in traces(rows)] == ["5", "1300", "(C)"]
    assert [each.answer for each in load_problems(TraceOptions(traces=rows).traces)] == ["5", "1300", "(C)"]
    assert [each.answer for each in traces(rows, answer_column="answer")] == ["5", "1,200", "(B)"]
    late = results(["7"] * 600 + ["8"], ["7"] * 601, name)
    assert {each.answer for each in traces(late)} == {"7"}


@pytest.mark.parametrize(
    "rows",
    [
        results(["5", "6"], ["5 cm", "6 cm"], response="I do not know."),
        results(["yes", "no"], [1, 0]),
        results(["Oslo", "Lima"], ["https://a.example/1", "https://a.example/2"], "reference"),
    ],
)
def test_a_reference_stays_one_beside_another_column(rows):
    assert [each.answer for each in traces(rows)] == [row["answer"] for row in rows]


def test_two_columns_that_may_each_be_the_reference_are_refused():
    with pytest.raises(ProbekitError, match="--answer-column"):
        traces(results(range(100, 130), range(200, 230)))


BY_ID = {f"k{n}": row | {"solution": "The set's own."} for n, row in enumerate(ROWS)}


@pytest.mark.parametrize("document", [BY_ID, BY_ID | {"accuracy": 0.5}, {"version": {"of": 2}, "data": BY_ID}])
def test_records_under_their_ids(save, document):
    path = save("a.json", json.dumps(document))
    assert (plain(path), [each.id for each in traces(path)]) == (ROWS, list(BY_ID))
    assert len(load_problems(str(path))) == 4


def test_a_table_by_column_may_have_any_index(save):
    columns = {name: {str(n + 5): row[name] for n, row in enumerate(ROWS)} for name in ROWS[0]}
    assert plain(save("a.json", json.dumps(columns))) == ROWS


@pytest.mark.parametrize("answer", [["D", "A"], "AD", "A, D", [0, 3], ["sand", "iron"], "['A', 'D']"])
def test_several_right_choices_are_one_reference(answer):
    found = problem({"question": "Q", "choices": OPTIONS, "answer": answer})
    assert (found.answer, found.extra) == ("A, D", {})
