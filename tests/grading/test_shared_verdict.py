"""A reply gets the same verdict from `grade`, `solve`, `eval` and the training rewards."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.scripted import scripted
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit.data.grading.accuracy import is_right
from probekit.data.grading.grader import grade_traces
from probekit.data.grading.options import GRADERS
from probekit.data.grading.rules import RuleGrader, read_answer
from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.traces import Trace
from probekit.papers.training.rollouts import adaptive_score
from probekit.papers.training.scoring import Scorer

CASES = [  # question, reference, reply, verdict
    ("What is 2 + 2? (A) 3 (B) 4", "B", "So 2 + 2 = 4, which is option B.", True),
    ("What is 1 + 2? (A) 3 (B) 4", "A", "So 1 + 2 = 4, which is option B.", False),
    ("What does she make?", "18", "Answer: She makes $18. She sells 9 eggs.", None),
    ("What is the capital of France?", "Paris", "Paris is the capital of France.", True),
    ("Which city is France's capital?", "Paris", "The capital of France is Paris.", True),
    ("Who won?", "Ann", "Ann, with 12 points.", True),
    ("Say whether 12 is more than 7.", "yes", "Yes, since 12 - 7 = 5.", True),
    ("Are all gone? If not, how many are left?", "7", "No, there are 7 left.", True),
    ("How many legs has a dog?", "4", "Four.", True),
]
QUESTIONS, _, REPLIES, VERDICTS = map(list, zip(*CASES, strict=True))


@pytest.fixture
def problems(tmp_path):
    return write_jsonl(tmp_path / "set.jsonl", [{"question": case[0], "answer": case[1]} for case in CASES])


@pytest.mark.parametrize(("question", "reference", "reply", "verdict"), CASES)
def test_grade_and_the_rewards_agree(question, reference, reply, verdict):
    problem, trace = Problem("p", question, reference), Trace("t", "p", question, reply, reference)
    assert next(grade_traces([trace], RuleGrader())).correct is verdict
    (reward,) = Scorer(Templates(), RuleGrader())([problem], [trace])
    (adaptive,) = adaptive_score(RuleGrader())([problem], [trace])
    assert (reward.value, reward.scored) == (int(verdict is True), verdict is not None)
    assert (adaptive.value, adaptive.scored) == (1 if verdict else -1, verdict is not None)


def test_eval_gives_the_same_verdicts(problems, model, tmp_path):
    def script(prompt):
        return next(reply for question, reply in zip(QUESTIONS, REPLIES, strict=True) if question in prompt)

    with scripted(script) as server:
        results = probekit.eval("confidence", problems, model=model, out=tmp_path / "out", samples=1, server=server.url)
    records = read_jsonl(tmp_path / "out" / results["models"][model]["confidence"]["records"])
    assert [record["correct"] for record in records] == VERDICTS


def test_solve_gives_the_same_verdicts(problems, model, tmp_path):
    options = {"model": model, "out": tmp_path / "out", "samples": 1, "max_new_tokens": 4, "view": 0}
    probekit.solve(problems, strategy="majority", **options)
    (path,) = (tmp_path / "out/samples").glob("*.jsonl")
    drawn = zip(read_jsonl(path), REPLIES, strict=True)
    write_jsonl(path, [trace | {"response": reply, "finish_reason": "stop"} for trace, reply in drawn])
    probekit.solve(problems, strategy="majority", **options)
    solutions = read_jsonl(tmp_path / "out/solutions.jsonl")
    assert [solution["correct"] for solution in solutions] == VERDICTS
    assert [solution["prediction"] for solution in solutions[:2]] == ["B", "B"]


_FORMS = [("4", "7", "18"), ("A", "B", "C"), ("yes", "no"), ("Paris", "Rome")]  # references of one form each
_PIECES = ["Yes,", "No.", "Paris.", "Answer:", "The answer is", "4", "7.", "\\boxed{18}", "(B)", "option A.", "She has"]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    reply=st.lists(st.sampled_from([*_PIECES, "\n", "<think>"]), max_size=7).map(" ".join),
    question=st.sampled_from(["How many?", "Is it so?"]),
    references=st.sampled_from(_FORMS),
    choices=st.sampled_from([(), ("4", "7", "4.0")]),
    grader=st.sampled_from(GRADERS),
    finish=st.sampled_from(["stop", "stop", "length"]),
)
def test_any_reply_has_one_verdict_and_one_vote(reply, question, references, choices, grader, finish):
    traces = [Trace("t", "p", question, reply, each, choices=choices, finish_reason=finish) for each in references]
    assert len({read_answer(trace, grader) for trace in traces}) == 1
    for trace, graded in zip(traces, grade_traces(traces, RuleGrader(grader)), strict=True):
        answered = graded.extra["extracted_answer"] is not None
        assert is_right(trace, RuleGrader(grader)) is (False if trace.cut_off else graded.correct)
        assert read_answer(trace, grader) or not answered
