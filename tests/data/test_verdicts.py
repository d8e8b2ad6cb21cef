import time

import pytest

from probekit import ProbekitError
from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.verdicts import read_tagged
from probekit.papers.evals.connectors import CLASSES
from probekit.papers.evals.flexibility import YES_OR_NO
from probekit.papers.evals.solvability import WORDS
from probekit.papers.loop.dialogue import VERDICTS
from probekit.papers.ratings import LEVEL_WORDS, RatingOptions, read_ratings


@pytest.mark.parametrize(
    ("reply", "words", "label"),
    [
        ("It looks hard at first.\n**Difficulty:** Easy", LEVEL_WORDS, "easy"),
        ('```json\n{"Difficulty_category": "Medium", "Rationale": "not hard"}\n```', LEVEL_WORDS, "medium"),
        ("\\boxed{\\text{Hard}}", LEVEL_WORDS, "hard"),
        ("Medium.", LEVEL_WORDS, "medium"),
        ("The difficulty is easy, as one step will do.", LEVEL_WORDS, "easy"),
        ("Difficulty: hard\nOn second thought...\nDifficulty: medium", LEVEL_WORDS, "medium"),
        ("The problem is not easy.", LEVEL_WORDS, None),
        ("The problem is hard to read.", LEVEL_WORDS, None),
        ("Difficulty: easy, medium or hard", LEVEL_WORDS, None),
        ("Difficulty: easy to medium", LEVEL_WORDS, None),
        ("Difficulty: medium-hard", LEVEL_WORDS, None),
        ("- easy: one step\n- medium: several\n- hard: insight", LEVEL_WORDS, None),
        ("Difficulty: 3", LEVEL_WORDS, None),
        ("", LEVEL_WORDS, None),
        (None, LEVEL_WORDS, None),
        ("Verdict: Unsolvable", WORDS, "unsolvable"),
        ("Verdict: not solvable", WORDS, "unsolvable"),
        ('"Verdict: solvable" if it does, or "Verdict: unsolvable" if not', WORDS, None),
        ("Verdict: gap\nThe final answer is correct.", VERDICTS, "gap"),
        ("Step 1\nCorrect.\nStep 2 has a mistake, so the solution fails.", VERDICTS, None),
        ("<difficulty> Hard </difficulty> <plan>It is easy.</plan>", LEVEL_WORDS, "hard"),
        ("Word: However", CLASSES, "adversative"),
        ("So, it seems that a word is missing.", CLASSES, None),
        ("Verdict: incorrect", VERDICTS, "error"),
        ("Final verdict: a Critical Error", VERDICTS, "error"),
        ("Verdict: not correct", VERDICTS, None),
        ("Step 1: Correct.\nVerdict: gap", VERDICTS, "gap"),
        ("No, it followed the trap.", YES_OR_NO, "no"),
        ("No one can tell.", YES_OR_NO, None),
    ],
)
def test_a_label_is_read_only_where_the_reply_settles_on_one(reply, words, label):
    assert words.read(reply) == label


@pytest.mark.parametrize("piece", [" ", "\n", "Difficulty: ", "easy, ", "\\boxed{", "- "])
def test_a_degenerate_reply_is_read_quickly(piece):
    start = time.perf_counter()
    assert LEVEL_WORDS.read("Difficulty:" + piece * 100_000 + "medium, hard or x") in (None, "easy", "hard")
    assert time.perf_counter() - start < 3


def test_a_tagged_passage_needs_both_tags():
    assert read_tagged("Between <step> and </step>: <step> 2 + 2 </step>", "step") == "2 + 2"
    assert [read_tagged(each, "step") for each in ("<step>2", "2</step>", "<step> and </step>")] == [None] * 3


def rated(column, values, **options):
    problems = [Problem(str(index), "?", None, extra={column: value}) for index, value in enumerate(values)]
    found = read_ratings(
        problems, RatingOptions(difficulty_column=options.get("name"), difficulty_bounds=options.get("bounds"))
    ).by_problem
    return ["/".join(sorted(found[p.problem_id].accepted)) if p.problem_id in found else None for p in problems]


def test_ratings_on_each_scale():
    assert rated("difficulty", [3.25, 3.5, "5", 6.5, 6.75]) == ["easy", "easy/medium", "medium", "hard/medium", "hard"]
    assert rated("Level", ["Level 1", 2, "3", "level 4", "Level ?", ""]) == [
        "easy",
        "medium",
        "medium",
        "hard",
        None,
        None,
    ]
    assert rated("grade", ["Easy", "HARD "], name="grade") == ["easy", "hard"]
    assert rated("elo", [900, 1500], name="elo", bounds=(1000, 2000)) == ["easy", "medium"]
    for column, values, cause in (("level", [1, 9], "bounds"), ("rating", [800], "bounds"), ("rating", ["3,5"], "3.5")):
        with pytest.raises(ProbekitError, match=cause):
            rated(column, values)


def test_templates_are_replaced_by_name_and_filled_once(tmp_path):
    (tmp_path / "Follow_Plan.TXT").write_bytes("\ufeff{plan} for {question} in \\boxed{answer}\r\n".encode())
    templates = Templates(tmp_path)
    assert templates("follow_plan", question="{plan}", plan="{question}") == "{question} for {plan} in \\boxed{answer}"
    assert list(templates.replaced) == ["follow_plan"]
    for name, cause in (("plan.txt", "lacks {question}"), ("aplan.txt", "no template's name")):
        (tmp_path / name).write_text("Plan it.")
        with pytest.raises(ProbekitError, match=cause):
            Templates(tmp_path)
