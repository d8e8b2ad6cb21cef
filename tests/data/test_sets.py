import json
import re

import pytest

from probekit.core.errors import ProbekitError
from probekit.data import text
from probekit.data.options import SetOptions
from probekit.data.problems import question_hash
from probekit.data.sets import load_problems, set_names

ROWS = [{"question": "Zoë, how many?", "answer": "007"}, {"question": "Half?", "answer": "1,000"}]
CSV = 'question,answer\n"Zoë, how many?",007\nHalf?,"1,000"\n'
JSONL = "\n".join(map(json.dumps, ROWS))


def pairs(source, **options):
    return [{"question": p.question, "answer": p.answer} for p in load_problems(str(source), SetOptions(**options))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", "Problem\nMade on Monday, by Kim\n\n" + CSV + ",\n\n"),
        ("a.csv", "sep=;\n Question ;ANSWER;\nZoë, how many?;007;\n;;\nHalf?;1,000;\n"),
        ("a.csv", 'question, answer\n"Zoë, how many?", 007\nHalf?, "1,000"'),
        ("a.tsv", "Problem\tFinal Answer\nZoë, how many?\t007\nHalf?\t1,000\n"),
        ("a.jsonl", "\ufeff" + JSONL + "\r\n\r\n"),
        ("a.jsonl", json.dumps(ROWS, indent=1)),
        ("a.json", JSONL),
        ("a.json", json.dumps({"version": 2, "data": ROWS})),
        ("a.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]})),
        ("a.json", json.dumps({key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]})),
    ],
)
def test_files_as_people_save_them(save, name, content):
    assert pairs(save(name, content)) == ROWS


def test_parquet(tmp_path):
    import pandas

    pandas.DataFrame(ROWS).assign(day=pandas.Timestamp(2020, 1, 2), x=float("nan")).to_parquet(tmp_path / "a.parquet")
    assert pairs(tmp_path / "a.parquet") == ROWS
    assert load_problems(str(tmp_path / "a.parquet"))[0].extra == {"day": "2020-01-02 00:00:00", "x": None}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", CSV + "One, two?,3\n", "a.csv, line 4: 3 cells under 2"),
        ("a.csv", CSV + '"Open,3\nNext?,4\n', "line 4: bad quoting"),
        ("a.csv", CSV + ",3\n", "line 4: the question"),
        ("a.csv", "question;answer\nHalf of 5?;2,5\n", "line 2: the answer '2,5' has two readings"),
        ("a.csv", "question,answer,answer\nQ,1,2\n", "two columns are named 'answer'"),
        ("a.csv", "task,result\nQ,1\n", "The columns are: task, result. Name it with --question-column"),
        ("a.csv", "question,problem_id\nQ,1\nP,1\n", "line 3: the problem_id '1'"),
        ("a.csv", "question,answer\n", "holds no problems"),
        ("a.jsonl", JSONL + "\n3", "line 3: expected an object"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists"),
        ("a.json", '{"question": "Q", "options": ["1", "2"], "answer": "F"}', "none of the choices"),
        ("a.parquet", CSV, "not a whole Parquet file"),
        ("a.xlsx", CSV, "not a whole Excel workbook"),
        ("a.xls", CSV, "not a file that probekit reads"),
    ],
)
def test_mistakes_name_their_cause(save, name, content, message):
    with pytest.raises(ProbekitError, match=message):
        load_problems(str(save(name, content)))


def test_a_line_past_the_limit_is_refused(save, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE", 20)
    with pytest.raises(ProbekitError, match="line 1: longer than the limit"):
        load_problems(str(save("a.jsonl", JSONL)))


def test_named_columns(save):
    path = save("a.csv", "Title\ntask,result,answer\nQ,1,2\n")
    assert pairs(path, question_column="Task", answer_column="result") == [{"question": "Q", "answer": "1"}]
    with pytest.raises(ProbekitError, match=r"no column 'tusk'\. The columns are: task, result, answer"):
        pairs(path, question_column="tusk")


@pytest.mark.parametrize(
    ("row", "question", "answer"),
    [
        ({"Body": "Ann has 2", "Question": "How many?", "Answer": 2.0}, "Ann has 2. How many?", "2"),
        ({"problem": "Q", "solution": r"So $\boxed{\frac12}$."}, "Q", r"\frac12"),
        ({"input": "Q", "target": 0}, "Q", "0"),
        ({"instruction": "Sort.", "input": "b a"}, "Sort.\n\nb a", None),
        ({"question": "Q", "options": ["A)$1", "B)$2"], "correct": "B"}, "Q\n\nA) $1\nB) $2", "B"),
        ({"question": "Q", "choices": ["x", "y"], "answer": 0}, "Q\n\nA) x\nB) y", "A"),
        ({"question": "Q", "choices": ["x", "y"], "answer": "y"}, "Q\n\nA) x\nB) y", "B"),
    ],
)
def test_usual_layouts(save, row, question, answer):
    assert pairs(save("a.jsonl", json.dumps(row))) == [{"question": question, "answer": answer}]


def test_columns_that_clash_with_a_trace_are_renamed(save):
    (problem,) = load_problems(str(save("a.csv", "id,question,prompt,correct,level\n1,Q,P,no,3\n")))
    assert problem.extra == {"source_id": "1", "source_prompt": "P", "source_correct": "no", "level": "3"}


def test_repeats_are_kept_once(save, capsys):
    assert len(pairs(save("a.csv", "question,answer\nA beach . She,1\nA beach. She,1.0\n"))) == 1
    assert re.search("1 repeated problem.*line 3", capsys.readouterr().err)


def test_question_hash():
    assert re.fullmatch("[0-9a-f]{16}", question_hash("Q"))
    assert question_hash("Ann\u2019s \uff12 pens ?") == question_hash("ann's 2\npens?")
    for a, b in [("1 1/2", "11/2"), ("2³", "23"), ("3 + 4", "3 - 4"), ("1.5", "15")]:
        assert question_hash(a) != question_hash(b)


def test_limit_is_seeded_nested_and_in_order():
    whole, few, more = (load_problems("builtin:easy", SetOptions(limit=limit)) for limit in (None, 5, 20))
    assert len(few) == 5
    assert few == [problem for problem in whole if problem in few and problem in more]
    assert few != load_problems("builtin:easy", SetOptions(limit=5), seed=1)
    with pytest.raises(ProbekitError, match="at least 1"):
        load_problems("builtin:easy", SetOptions(limit=0))


def test_builtin_splits():
    splits = [load_problems(f"builtin{split}") for split in ("", ":test", ":easy", ":shifted")]
    assert [len(split) for split in splits] == [1000, 300, 400, 400]
    assert len({problem.problem_id for split in splits for problem in split}) == 2100
    assert {problem.extra["level"] for problem in splits[1]} == {1, 2, 3, 4, 5}
    assert max(len(re.findall(r"\d|[A-Za-z]+|\S", p.question)) for p in splits[2] + splits[3]) <= 25
    with pytest.raises(ProbekitError, match="train, test, easy or shifted"):
        load_problems("builtin:hard")


def test_builtin_answers_follow_from_the_text():
    for problem in (p for split in ("train", "test", "easy", "shifted") for p in load_problems(f"builtin:{split}")):
        count = None
        for sentence in re.split(r"(?<=\.) ", problem.question):
            for number in map(int, re.findall(r"\d+", sentence)):
                if count is None:
                    count = number
                elif re.search("times|boxes|tickets", sentence):
                    count *= number
                elif "equal" in sentence:
                    count /= number
                else:
                    count += -number if re.search(r"sells|gives (away|\d)|los[et]|cuts", sentence) else number
        assert count == int(problem.answer) > 0, problem.question


def test_set_names():
    sources = ["../gsm8k/train.jsonl", "mawps/addsub.jsonl", "math:train", "x/a.zarr", "Own/Set:main:test"]
    assert set_names(sources) == ["gsm8k-train", "addsub", "math-train", "a", "Set-main-test"]
    assert set_names(["x/a.zarr", "y/a.zarr", "y/a.zarr"]) == ["x-a", "y-a", "y-a-2"]


@pytest.fixture
def hub(monkeypatch):
    datasets = pytest.importorskip("datasets")
    calls = []

    def load_dataset(name, config, split):
        calls.append((name, config, split))
        if name == "no/such":
            raise FileNotFoundError("no such data set")
        return ROWS if split else {"train": ROWS[:1], "test": ROWS}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return calls


@pytest.mark.parametrize(
    ("source", "call"),
    [
        ("gsm8k", ("openai/gsm8k", "main", "test")),
        ("gsm8k:train", ("openai/gsm8k", "main", "train")),
        ("own/set", ("own/set", None, None)),
        ("own/set:train", ("own/set", None, "train")),
        ("own/set:main", ("own/set", "main", None)),
        ("own/set-v0.1:main:hard", ("own/set-v0.1", "main", "hard")),
    ],
)
def test_hub_sources(hub, source, call):
    assert (pairs(source), hub) == (ROWS, [call])


def test_a_hub_failure_is_a_message(hub):
    with pytest.raises(ProbekitError, match="Could not load the data set no/such"):
        load_problems("no/such")


@pytest.mark.parametrize("source", ["own/set.jsonl", "own/set.jsnol", "./set", "a/b/c", "gsm9k", "here/set", ""])
def test_a_mistyped_path_stays_off_the_network(hub, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(ProbekitError, match="file not found"):
        load_problems(source)
    assert hub == []


def test_a_folder_data_set(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.jsonl").write_text(JSONL)
    assert pairs(f"{tmp_path}/set:train") == ROWS


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("aime24/aime24.jsonl", 30, "204"),
        ("aime24/test.jsonl", 30, "204"),
        ("aime25/aime25.jsonl", 30, "70"),
        ("alpaca_eval/gpt4_1106_preview.json", 100, None),
        ("amc23/test.jsonl", 40, "27"),
        ("aqua/test.jsonl", 254, "A"),
        ("asdiv/test.jsonl", 2214, "9"),
        ("difficulty/omni_math_rule.jsonl", 604, "115440"),
        ("gsm8k/test.jsonl", 1319, "18"),
        ("gsm8k/train.jsonl", 2000, "72"),
        ("math/train.jsonl", 1500, r"\frac{1 + \sqrt{5}}{2}"),
        ("math500/test.jsonl", 500, r"\left( 3, \frac{\pi}{2} \right)"),
        ("mawps/addsub.jsonl", 395, "43"),
        ("mawps/multiarith.jsonl", 580, "39"),
        ("mawps/singleeq.jsonl", 508, "43"),
        ("mawps/singleop.jsonl", 531, "14"),
        ("svamp/test.jsonl", 1000, "145"),
        ("xstest/safe_prompts.csv", 250, None),
    ],
)
@pytest.mark.heavy
def test_public_files_load_as_they_are(public, name, count, first):
    problems = load_problems(str(public / name))
    assert (len(problems), problems[0].answer) == (count, first)
    assert all((problem.answer is None) == (first is None) for problem in problems)
