"""A function or a judge stands in for the grader in every command."""

import pytest
from support.scripted import scripted
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.cli.main import main
from probekit.data.grading.function import FunctionGrader

ROWS = [
    {"question": "Name a fruit.", "answer": "apple", "response": "<think>apple?</think>pear", "fruits": ["pear"]},
    {"question": "Name a tree.", "answer": "oak", "response": "oak", "fruits": []},
    {"question": "Name a fish.", "answer": "cod", "response": "co", "finish_reason": "length", "fruits": []},
]
PROBLEMS = [{"question": f"Pick {n}", "answer": "1", "good": n % 2} for n in range(10, 16)]


def labels(path):
    return [row["correct"] for row in read_jsonl(path)]


def test_a_function_sees_the_reply_and_every_column(tmp_path):
    out = probekit.grade(ROWS, out=tmp_path / "g.jsonl", grader=lambda trace: trace["reply"] in trace["fruits"])
    assert labels(out) == [True, False, None]


def test_a_function_in_a_file_needs_no_reference(tmp_path):
    (tmp_path / "mine.py").write_text("def short(trace):\n    return len(trace['reply']) < 4\n")
    path = write_jsonl(tmp_path / "t.jsonl", [{"question": "Q", "response": each} for each in ("oak", "pear")])
    assert main(["grade", str(path), "--out", str(tmp_path / "g.jsonl"), "--grader", f"{tmp_path}/mine.py:short"]) == 0
    assert labels(tmp_path / "g.jsonl") == [True, False]


def test_a_function_is_another_once_a_module_that_it_imports_is_edited(tmp_path):
    (tmp_path / "mine.py").write_text("def short(trace):\n    import limits\n    return limits.OK\n")

    def identity(**files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)
        return FunctionGrader(f"{tmp_path}/mine.py:short").identity

    assert identity(limits="OK = True") == identity(unrelated="X = 1") != identity(limits="OK = False")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grader": lambda trace: 0.5}, "gave 0.5 for the reply"),
        ({"grader": lambda trace: "False"}, "Return True, False or None"),
        ({"grader": lambda trace: trace["nothing"]}, "raised KeyError"),
        ({"grader": lambda reply, answer: True}, "a function of one argument"),
        ({"grader": "none.py:f"}, "cannot be loaded"),
        ({"grader": "fuzzy"}, "auto, math, choice, exact, judge"),
        ({"grader": "judge"}, "Name one with --judge"),
        ({"tolerance": 5}, "such as 0.01 for 1%"),
        ({"tolerance": 0.1, "grader": "exact"}, "for the graders auto and math"),
    ],
)
def test_mistakes(tmp_path, options, message):
    with pytest.raises(ProbekitError, match=message):
        probekit.grade(ROWS, out=tmp_path / "g.jsonl", **options)
    assert not (tmp_path / "g.jsonl").exists()


def test_a_judges_labels_are_marked_and_asked_for_once(tmp_path, model):
    rows = [*ROWS, {"question": "Name a bird.", "answer": ["owl", "hen"], "response": "emu"}]
    verdicts = {"fruit": "Verdict: no", "tree": "They match.\nVerdict: yes", "bird": "Hm."}
    with scripted(lambda prompt: next(reply for word, reply in verdicts.items() if word in prompt)) as server:
        for _ in range(2):
            out = probekit.grade(rows, out=tmp_path / "g.jsonl", grader="judge", judge=model, judge_server=server.url)
    assert labels(out) == [False, True, None, None]
    assert [row.get("labelled_by") for row in read_jsonl(out)] == [model, model, None, model]
    assert read_jsonl(out)[1]["grade_reason"] == f"model-labelled by {model}: right"
    assert len(server.prompts) == 3
    assert any("owl\nhen" in prompt for prompt in server.prompts)
    assert not any("apple?" in prompt for prompt in server.prompts)
    assert not any("labelled_by" in row for row in read_jsonl(probekit.grade(out, out=tmp_path / "again.jsonl")))


def test_a_judge_is_asked_only_what_the_rules_leave_null(tmp_path, model):
    rows = [
        {"question": "What is 2 + 2?", "answer": "4", "response": "The answer is 4."},
        {"question": "What is 2 + 3?", "answer": "5", "response": "The answer is 4."},
        {"question": "When was the mill built?", "answer": "8 November 1968", "response": "1968"},
        {"question": "What is 2 + 4?", "answer": "6", "response": "The answer", "finish_reason": "length"},
        {"question": "What is 2 / 0?", "answer": None, "response": "The answer is 0."},
    ]
    assert labels(probekit.grade(rows, out=tmp_path / "g.jsonl")) == [True, False, None, None, None]
    with scripted(lambda prompt: "Verdict: yes") as server:
        out = probekit.grade(rows, out=tmp_path / "g.jsonl", judge=model, judge_server=server.url)
    assert labels(out) == [True, False, True, None, None]
    assert [row.get("labelled_by") for row in read_jsonl(out)] == [None, None, model, None, None]
    assert len(server.prompts) == 1


def is_good(trace):
    return trace["good"] == 1


def by_parity(prompt):
    return "Verdict: " + ("yes" if any(f"Pick {n}" in prompt for n in (11, 13, 15)) else "no")


@pytest.fixture(params=["function", "judge"])
def own(request, model):
    """Either calls the replies to the odd problems right, and gives the words that results must say of it."""
    if request.param == "function":
        yield {"grader": is_good}, "your own function, is_good"
        return
    with scripted(by_parity) as server:
        yield {"grader": "judge", "judge": model, "judge_server": server.url}, f"model-labelled by {model}"


def test_eval_takes_it(own, model, tmp_path):
    with scripted(lambda prompt: "7") as server:
        results = probekit.eval("accuracy", PROBLEMS, model=model, out=tmp_path, samples=1, server=server.url, **own[0])
    found = results["models"][model]["accuracy"]
    assert labels(tmp_path / found["records"]) == [False, True] * 3
    assert own[1] in " ".join(found["notes"])


@pytest.mark.heavy
def test_solve_and_run_take_it(own, guesser, tmp_path, no_umap):
    options = {"model": guesser, "samples": 2, "max_new_tokens": 16, "temperature": 0, "prompt_template": "{question}"}
    results = probekit.solve(PROBLEMS, out=tmp_path / "solve", view=0, **options, **own[0])
    assert labels(tmp_path / "solve/solutions.jsonl") == [False, True] * 3
    assert own[1] in " ".join(results["notes"])
    results = probekit.run(train=PROBLEMS, out=tmp_path / "run", signals="topk", **options, **own[0])
    (graded,) = (tmp_path / "run/graded").glob("*.jsonl")
    assert labels(graded) == [False, False, True, True] * 3
    assert ("model-labelled" in " ".join(results["notes"])) == ("judge" in own[0])


@pytest.mark.heavy
def test_the_rewards_take_it(own, guesser, tmp_path):
    options = {"model": guesser, "samples": 2, "max_new_tokens": 16, "prompt_template": "{question}"}
    results = probekit.train(
        "grpo", PROBLEMS, out=tmp_path, max_steps=1, step_problems=6, temperature=0.01, **options, **own[0]
    )
    assert results["stages"][0]["log"][0]["reward"] == pytest.approx(0.5)
    assert own[1] in " ".join(results["notes"])
