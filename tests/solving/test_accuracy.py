"""One definition of accuracy: in every command, in paired differences, in calibration and in rewards."""

import io
import json
from itertools import product

import numpy as np
import pytest
from support.drawing import page_text
from support.scripted import TOKENIZER, scripted
from support.tiny import read_jsonl, taught

import probekit
from probekit.data.grading.accuracy import NOT_SAMPLED, accuracy, accuracy_difference, any_right, are_right
from probekit.data.grading.function import FunctionGrader
from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.traces import Trace
from probekit.inference.solving.stopping import count_losses
from probekit.inference.solving.voting import Decision, Sample, Strategy
from probekit.papers.training.rewards import group_advantages
from probekit.papers.training.rollouts import adaptive_score
from probekit.papers.training.scoring import Scorer

# Two are right, one is wrong, one cannot be judged, one has no answer, and one is cut off.
REPLIES = {"a": "\\boxed{1}", "b": "\\boxed{1}", "c": "\\boxed{2}", "d": "\\boxed{3}", "e": "", "f": "z" * 30}
PROBLEMS = [{"question": f"Pick {letter}", "answer": "1"} for letter in REPLIES]
SAMPLING = {"samples": 1, "temperature": 0, "max_new_tokens": 16, "prompt_template": "{question}"}


def unsure_of_3(trace):
    return None if "3" in trace["reply"] else "1" in trace["reply"]


def reply(text, **fields):
    return Trace("t", "p", "?", text, **{"answer": "1"} | fields)


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)


def test_the_labels_of_replies():
    replies = [reply(text) for text in ("\\boxed{1}", "\\boxed{2}", "\\boxed{3}", "")]
    replies += [reply("\\boxed{1}", finish_reason="length"), reply("", finish_reason="length", answer=None)]
    replies.append(reply("", finish_reason="length", extra={NOT_SAMPLED: True}))
    assert are_right(replies, FunctionGrader(unsure_of_3)) == [True, False, None, False, False, None, None]
    found = accuracy("", [("a", True), ("a", None), ("b", False), ("b", True), ("c", None)])
    assert (found["value"], found["problems"], found["unjudged"]) == (0.75, 2, 2)
    assert [any_right(each) for each in ([None, True], [None, False], [None])] == [True, False, None]


@pytest.mark.heavy
def test_every_command_gives_the_same_accuracy_on_the_same_replies(model_of, probe_for, tmp_path):
    encode = TOKENIZER.encode
    rows = [
        (encode(f"<|start|>user\nPick {letter}<|end|>\n<|start|>assistant\n"), encode(f"{text}<|end|>"))
        for letter, text in REPLIES.items()
    ]
    model = taught(model_of(), tmp_path / "model", rows, 150)
    options = {"model": model, "grader": unsure_of_3, "dtype": "float32", **SAMPLING}
    tested = probekit.eval("accuracy", PROBLEMS, out=tmp_path / "eval", **options)["models"][str(model)]["accuracy"]
    labels = [each["correct"] for each in read_jsonl(tmp_path / "eval" / tested["records"])]
    assert labels == [True, True, False, None, False, False]
    solved = probekit.solve(PROBLEMS, out=tmp_path / "solve", view=0, **options)
    assert [each["correct"] for each in read_jsonl(tmp_path / "solve/solutions.jsonl")] == labels
    steered = probekit.steer(PROBLEMS, out=tmp_path / "steer", probe=probe_for(model), strengths=0, ablate=0, **options)
    loop = {"strategy": "loop", "ablations": "no-planning", "token_budget": 1}
    single = probekit.solve(PROBLEMS, out=tmp_path / "loop", **loop, **options)["loop"]["rows"][2]
    assert single["name"] == "pass@1"
    figures = [tested["metrics"]["accuracy"], steered["plain"]["accuracy"], single["accuracy"]]
    votes = [solved["chosen"], *(each["points"][0] for each in solved["comparison"]["strategies"])]
    found = [(each["value"], each["ci"], each["unjudged"]) for each in figures]
    found += [(each["accuracy"], each["accuracy_ci"], each["unjudged"]) for each in votes]
    assert found == [(0.4, figures[0]["ci"], 1)] * len(found)
    assert "on 5 is 0.40 [0.05, 0.85], leaving out 1" in solved.summary() and "1 unjudged" in page_text(solved)
    options |= {"samples": 2, "temperature": 0.01, "max_steps": 1, "step_problems": 6}
    (step,) = probekit.train("grpo", PROBLEMS, out=tmp_path / "train", **options)["stages"][0]["log"]
    assert (step["reward"], step["unscored"]) == pytest.approx((0.4, 1 / 6))


def accuracies(model, server, folder, problems, **options):
    """Of `eval`, a vote, and the loop, each with its notes."""
    options |= {"model": model, "server": server.url, "samples": 1, "prompt_template": "{question}"}
    tested = probekit.eval("accuracy", problems, out=folder / "eval", **options)["models"][model]["accuracy"]
    voted = probekit.solve(problems, out=folder / "vote", view=0, **options)
    looped = probekit.solve(problems, out=folder / "loop", strategy="loop", passes=1, failures=1, **options)
    values = [tested["metrics"]["accuracy"]["value"], voted["chosen"]["accuracy"], looped["chosen"]["accuracy"]]
    return values, [" ".join(each["notes"]) for each in (tested, voted, looped)]


def script(prompt):
    if "Check the solution" in prompt:
        return "Verdict: correct"
    answers = (answer for letter, answer in zip("abcd", "1123", strict=True) if f"Pick {letter}" in prompt)
    return f"\\boxed{{{next(answers, 0)}}}"


@pytest.mark.heavy
def test_a_refused_request_is_not_a_wrong_answer(model, tmp_path):
    with scripted(script) as server:
        answering = server.RequestHandlerClass

        class Refusing(answering):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if "Pick d" in TOKENIZER.decode(json.loads(body)["prompt"]):
                    return self.send_error(400, "This prompt is too long")
                self.rfile = io.BytesIO(body)
                return answering.do_POST(self)

        server.RequestHandlerClass = Refusing
        values, notes = accuracies(model, server, tmp_path, PROBLEMS[:4])
    assert values == pytest.approx([2 / 3] * 3)
    assert all("were refused, and are in no figure" in each for each in notes)


@pytest.mark.heavy
def test_a_second_call_grades_by_the_edited_references_and_aliases(model, tmp_path):
    edits = [{"answer": "1"}, {"answer": "2"}, {"answer": "2", "aliases": ["1"]}]
    with scripted(script) as server:
        for edit, expected in zip(edits, (0.5, 0.25, 0.75), strict=True):
            problems = [problem | edit for problem in PROBLEMS[:4]]
            assert accuracies(model, server, tmp_path, problems)[0] == [expected] * 3


@pytest.mark.heavy
def test_a_judge_decides_what_the_rules_leave_null_and_is_named(model, tmp_path):
    problems = PROBLEMS[:4]
    with scripted(script) as server, scripted(lambda _: "Verdict: yes") as judge:
        judging = {"judge": model, "judge_server": judge.url, "judge_server_model": "j"}
        values, notes = accuracies(model, server, tmp_path, problems, grader=unsure_of_3, **judging)
    assert values == [0.75] * 3 and all("Pick d" in prompt for prompt in judge.prompts)
    assert all("model-labelled" in each for each in notes)


def test_a_reply_that_casts_no_vote_keeps_its_label():
    cut_off, unread = Sample(None, None, False, 9, cut_off=True), Sample(None, None, True, 9)
    assert [Strategy("majority")(each).right for each in ([cut_off], [cut_off, unread])] == [False, True]


def test_a_paired_interval_covers_whatever_the_unjudged_answers_are():
    generator, names = np.random.default_rng(0), list(map(str, range(200)))
    truth, others = generator.random((2, 200)) < 0.5
    others[:100] = truth[:100]
    theirs = list(zip(names, others.tolist(), strict=True))
    whole = accuracy_difference("", zip(names, truth.tolist(), strict=True), theirs, 0)
    hiding = [(name, True if right else None) for name, right in zip(names, truth, strict=True)]
    hidden = accuracy_difference("", hiding, theirs, 0)
    assert hidden["value"] > 0.2 and hidden["ci"][0] == pytest.approx(whole["ci"][0]) and whole["ci"][0] < 0
    both = [(name, None) for name in "abcdefgh"]  # these favour neither side
    assert accuracy_difference("", hiding + both, theirs + both, 0) == hidden


@pytest.mark.parametrize("rule", ["settle", "abstain"])
def test_counted_losses_are_never_fewer_than_the_true_ones(rule):
    def losses(labels, answers):
        stopped, full = ([Decision(each, labels[each], 1, 1)] for each in answers)
        return count_losses(rule, stopped, full)[0]

    for answers, known in product(product("12", repeat=2), product([True, False, None], repeat=2)):
        truths = product(*([True, False] if label is None else [label] for label in known))
        worst = max(losses(dict(zip("12", truth, strict=True)), answers) for truth in truths)
        assert losses(dict(zip("12", known, strict=True)), answers) == worst


@pytest.mark.parametrize("make", [adaptive_score, lambda grader: Scorer(Templates(), grader)])
def test_an_unjudgeable_answer_has_the_advantage_of_a_wrong_one(make):
    replies = [reply(f"\\boxed{{{answer}}}") for answer in "1123"]
    rewards = make(FunctionGrader(unsure_of_3))([Problem("p", "?", "1")] * 4, replies)
    *_, wrong, unjudged = group_advantages([each.value for each in rewards], "pppp")
    assert unjudged == wrong < 0 and [each.scored for each in rewards] == [True, True, True, False]
