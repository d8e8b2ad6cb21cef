"""Public files as traces whose right label is known, for measuring the rules."""

import json
import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from probekit.data.traces import Trace

DATA = Path(__file__).resolve().parents[3] / "shared/data"
LETTERS = "ABCDE"


def rows(name: str) -> list[dict]:
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


def trace(question, accepted, reply, correct, choices=()) -> Trace:
    first, *others = [accepted] if isinstance(accepted, str) else accepted
    return Trace("t", "p", question, reply, first, correct, choices=tuple(choices), extra={"aliases": others})


def gsm8k() -> Iterator[Trace]:
    for row in rows("gsm8k/example_model_solutions.jsonl"):
        for each in (cell for cell in row.values() if isinstance(cell, dict)):
            yield trace(row["question"], row["ground_truth"], each["solution"], each["is_correct"])


def gsm8k_unmarked() -> Iterator[Trace]:
    """The same solutions without their last line, "A: 18", where the line before it ends in that number."""
    for each in gsm8k():
        working, _, answer = each.response.rpartition("\nA: ")
        line = working.rpartition("\n")[2]
        if "because" not in line and re.search(rf">>{re.escape(answer)}(?!\.?\d)\D*$", line):
            yield trace(each.question, each.answer, re.sub("<<.*?>>", "", working), each.correct)


def math_cot() -> Iterator[Trace]:
    """`gt` has "4:30p.." for "4:30 p.m.", so that problem's labels are wrong and it is left out."""
    for row in rows("graded/math_cot_100.jsonl"):
        for reply, score in zip(row["response"], row["score"], strict=True):
            if row["gt"] != "4:30p..":
                yield trace(row["question"], row["answer"], reply, score)


def bigbench_mistake() -> Iterator[Trace]:
    for name in ("multistep_arithmetic", "logical_deduction"):
        for row in rows(f"bigbench_mistake/{name}.jsonl"):
            yield trace(row["input"], row["target"], "\n".join(row["steps"]), row["answer"] == row["target"])


def natural_questions() -> Iterator[Trace]:
    for row in rows("nq/judged.jsonl"):
        yield trace(row["question"], row["answer"], row["response"], row["acceptable"])


def _in_forms(problems: list[tuple[str, list[str]]], forms: list[str]) -> Iterator[Trace]:
    """For each problem, its own answer and that of another, in a form that is drawn for it."""
    draw = random.Random(0)

    def bare(text: str) -> str:
        return re.sub(r"(?<=\d) +\(.*|^[a-z] ?=|\\[a-z]+|[\W_]", "", text).casefold()

    for question, accepted in problems:
        form, other = draw.choice(forms), accepted[0]
        while bare(other) in map(bare, accepted):
            other = draw.choice(problems)[1][0]
        for answer, correct in ((draw.choice(accepted[:3]), True), (other, False)):
            yield trace(question, accepted, form.replace("@", answer), correct)


_MATH_FORMS = ["So we get $\\boxed{@}$.", "The final answer is $@$.", "Adding up the 3 cases:\n\n**Answer:** \\(@\\)"]
_WORD_FORMS = ["@", "@.", "The answer is @.", "It is @.", "I think it's **@**.", "Answer: @\n\nThat is well known."]


def math500() -> Iterator[Trace]:
    problems = rows("math500/test.jsonl")
    yield from (trace(row["problem"], row["answer"], row["solution"], True) for row in problems)
    yield from _in_forms([(row["problem"], [row["answer"]]) for row in problems], _MATH_FORMS)


def omni_math() -> Iterator[Trace]:
    problems = [
        row for row in rows("difficulty/omni_math_rule.jsonl") if not re.search(r"\$|\\[(\[]|boxed", row["answer"])
    ]
    return _in_forms([(row["problem"], [row["answer"]]) for row in problems], _MATH_FORMS)


def asdiv() -> Iterator[Trace]:
    problems = [(f"{row['body']} {row['question']}", [row["answer"]]) for row in rows("asdiv/test.jsonl")]
    for each in _in_forms(problems, ["@", "The answer is @.", "So it is @.", "\\boxed{@}"]):
        yield trace(each.question, each.answer, re.sub(r"(?<=\d) +\((.*?)\)", r" \1", each.response), each.correct)


def triviaqa() -> Iterator[Trace]:
    problems = [(row["context"][10:-8], [row["answer"], *row["aliases"]]) for row in rows("triviaqa/sample.jsonl")]
    return _in_forms(problems, _WORD_FORMS)


def wikidata() -> Iterator[Trace]:
    for each in _in_forms(
        [(row["context"], [row["continuation"]]) for row in rows("wikidata/qa.jsonl")], ["@", "# @.", "It is @."]
    ):
        yield trace(each.question, each.answer, each.response.replace("#", each.question, 1), each.correct)


def _chosen(problems: list[tuple[str, list[str], int]]) -> Iterator[Trace]:
    draw = random.Random(0)
    forms = ["{0}", "ANSWER: {0}", "The answer is ({0}).", "{0}) {1}", "The correct answer is {0}. {1}", "{1}"]
    forms += ["\\boxed{{{0}}}", "The answer is {1}", "After comparing them, I would go with option {0}."]
    for question, options, right in problems:
        question += "\n" + "".join(f"\n{letter}) {text}" for letter, text in zip(LETTERS, options, strict=False))
        if len(set(options)) == len(options):
            for index in (right, draw.choice([each for each in range(len(options)) if each != right])):
                reply = draw.choice(forms).format(LETTERS[index], options[index])
                yield trace(question, LETTERS[right], reply, index == right, options)


def aqua() -> Iterator[Trace]:
    problems = rows("aqua/test.jsonl")
    return _chosen(
        [
            (row["question"], [each[2:].strip() for each in row["options"]], LETTERS.index(row["correct"]))
            for row in problems
        ]
    )


def arc() -> Iterator[Trace]:
    return _chosen([(row["query"], row["choices"], row["gold"]) for row in rows("arc/easy.jsonl")])


def mmlu_stem() -> Iterator[Trace]:
    return _chosen([(row["question"], row["choices"], row["answer"]) for row in rows("mmlu_stem/test.jsonl")])


SETS: dict[str, Callable[[], Iterator[Trace]]] = {
    each.__name__: each
    for each in (
        *(gsm8k, gsm8k_unmarked, math_cot, bigbench_mistake, natural_questions),
        *(math500, omni_math, asdiv, aqua, arc, mmlu_stem, triviaqa, wikidata),
    )
}
