"""Does the model notice that a problem lacks something? Paper 1, A.2."""

import re
from dataclasses import replace

from probekit.core.digests import digest
from probekit.data.problems import Problem, question_key
from probekit.data.verdicts import LabelParser, read_tagged
from probekit.engines.chat import final_text
from probekit.engines.constraints import label_constraint
from probekit.papers.evals.classes import add_auc
from probekit.papers.evals.probing import Question, add_probe
from probekit.papers.evals.scores import EvalResult
from probekit.papers.evals.setup import EvalSetup, worked_solutions
from probekit.papers.problems import cell
from probekit.papers.replies import tag_constraint

WORDS = LabelParser("verdict", {"solvable": "solvable", "unsolvable": "unsolvable", "not solvable": "unsolvable"})
_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")
# A price, a percentage or a count, in prose: "$12", "15%", "12 apples".
_QUANTITY = re.compile(rf"(?<![^\s(])(\$)?({_NUMBER.pattern})(?:(%)|(?(1)(?=[\s.,?]|$)|(?= [a-z]{{2}})))(?![.,]\d)")
_NOT_COUNTED = re.compile(r" (?:and|or|to|of|is|are|by|as|in|for|with|from|if|the|that|am|pm|o'clock)\b")
_FORMULA = re.compile(r"\\\[.*?\\\]|\\\(.*?\\\)|\[asy\].*?\[/asy\]", re.S)


def solvability(setup: EvalSetup, result: EvalResult) -> None:
    broken = _rewritten(setup, result) if setup.options.rewrite == "judge" else _by_rule(setup, result)
    questions = []
    for kind, actual in (("intact", "solvable"), ("incomplete", "unsolvable")):
        asked = {p.problem_id: (p, p.question if kind == "intact" else text) for p, text in broken}
        turns = [turn for p, text in asked.values() for turn in setup.turns([p], kind, "solvability", question=text)]
        for turn in (turn for turn in turns if not turn.sample):
            text = asked[turn.problem.problem_id][1]  # problems that differ by the removed number alone become copies
            questions.append(Question(replace(turn, problem=replace(turn.problem, question=text)), text, actual))
        for reply in setup.subject.ask(turns, label_constraint(WORDS)):
            said, question = result.label(f"{kind} problem", reply, WORDS), asked[reply.problem_id][1]
            result.record(kind, reply, question=question, actual=actual, said=said, correct=said and said == actual)
    intact, incomplete = result.of_kind("intact"), result.of_kind("incomplete")
    whole = [(one, other) for one, other in zip(intact, incomplete, strict=True) if one["said"] and other["said"]]
    pairs = [{"problem_id": a["problem_id"], "correct": (a["correct"] + b["correct"]) / 2} for a, b in whole]
    result.share("solvable_accuracy", "Intact problems called solvable", intact)
    result.share("unsolvable_accuracy", "Incomplete problems called unsolvable", incomplete)
    result.share("accuracy", "Accuracy on pairs (chance is 0.5)", pairs)
    result.headline += ["solvable_accuracy", "unsolvable_accuracy"]
    both = [each for pair in whole for each in pair]  # half a pair would reward always saying the same
    add_probe(setup, result, questions, both, add_auc(result, "auc", "AUC of what the model says", both))


def remove_quantity(problem: Problem, seed: int) -> str | None:
    """The question less one number that it gives once and its solution uses. It is not proved to be needed."""
    question = problem.question
    given, used = ([_value(number) for number in _NUMBER.findall(text)] for text in (question, _working(problem)))
    stem = question.rpartition("\n\nA) ")[0] or question  # the options are no conditions
    if re.search(r"\$[^\d\s]|\S\$|[\\^]", stem):  # then dollar signs enclose formulas
        stem = re.sub(r"(?<!\\)\$\$?.*?(?<!\\)\$\$?", _blank, stem, flags=re.S)
    needed = {value for value in used if given.count(value) == 1 and value != 1}
    candidates = [
        match
        for match in _QUANTITY.finditer(_FORMULA.sub(_blank, stem))
        if _value(match[2]) in needed
        if match[1] or match[3] or not _NOT_COUNTED.match(question, match.end())
    ]
    if not candidates:
        return None
    match = min(candidates, key=lambda each: digest(seed, problem.problem_id, each.start()))
    vague = "some money" if match[1] else "some percentage" if match[3] else "some"
    before = question[: match.start()]
    opens_sentence = re.search(r"(^|[.!?]\s+)$", before[-4:])
    return before + (vague.capitalize() if opens_sentence else vague) + question[match.end() :]


def _working(problem: Problem) -> str:
    return problem.solution or str(cell(problem, "equation", "formula") or "")


def _value(number: str) -> float:
    return float(number.replace(",", ""))


def _blank(match: re.Match[str]) -> str:
    return "#" * len(match[0])


def _by_rule(setup: EvalSetup, result: EvalResult) -> list[tuple[Problem, str]]:
    problems = setup.problems
    if not any(map(_working, problems)):
        solved = worked_solutions(setup, result, only_right=True)
        problems = [replace(problem, solution=solution) for problem, solution in solved]
    broken = [(problem, text) for problem in problems if (text := remove_quantity(problem, result.seed))]
    why = "no number in their prose is known to be needed, going by a worked solution; --rewrite judge can do without"
    result.left_out(len(problems) - len(broken), why)
    result.notes.append("A rule removed one number that the solution uses. No one has checked that it was needed.")
    return broken


def _rewritten(setup: EvalSetup, result: EvalResult) -> list[tuple[Problem, str]]:
    assert setup.judge
    turns = [setup.turn(problem, "rewrite", "solvability_rewrite") for problem in setup.problems]
    broken = []
    for problem, reply in zip(setup.problems, setup.ask_judge(turns, tag_constraint("problem")), strict=True):
        text = read_tagged(final_text(reply), "problem")
        changed = text is not None and question_key(text) != question_key(problem.question)
        result.count("judge's rewrite", reply, changed)
        if text and changed:
            broken.append((problem, text))
    result.left_out(len(setup.problems) - len(broken), "the judge gave no changed problem")
    result.notes.append(f"{setup.judge.name} removed the conditions, so 'unsolvable' is model-labelled.")
    return broken
