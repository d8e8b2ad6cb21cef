from itertools import product

import pytest

import probekit
from probekit.data.memory import MemoryTable
from probekit.data.options import SetOptions
from probekit.data.overlap import Copies, copy_keys, shared_affixes
from probekit.data.problems import Problem, question_key
from probekit.inference.held_out import ProblemSet

QUESTION = "Ann has 3 pens, and buys 4. How many has she now?"


@pytest.mark.parametrize(
    "wrapped",
    [
        "Problem: {}",
        "**Question 12:** {}\nAnswer:",
        "Q: {}\nA:",
        "Please solve: {} Give only the number.",
        "{}\nA: Let's think step by step.",
        'End your response with "ANSWER: $X" on its own line.\n\n{}\n\nReasoning:',
        r"{} Put your answer in \boxed{{}}.",
        "Solve the following math problem step by step.\n\n{}\n\nRemember to put your answer on its own line.",
        "You are a careful student. Problem: {}\nLet's think step by step.",
    ],
)
def test_a_copy_is_found_under_labels_and_instructions(wrapped):
    assert question_key(QUESTION) in copy_keys(wrapped.format(QUESTION))


def test_a_question_needs_no_mark_before_the_instruction():
    assert question_key("who wrote the iliad") in copy_keys(r"who wrote the iliad Put your answer in \boxed{}.")


def test_the_order_of_options_does_not_count():
    assert set(copy_keys("Which is a gas?\n\nA) iron\nB) neon")) & set(copy_keys("Which is a gas?\n(A) neon\n(B) iron"))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (QUESTION, QUESTION.replace("4", "5")),
        (QUESTION, f"{QUESTION} Then she loses 2. Put your answer in a box."),
        ("Which is a gas?\nA) iron\nB) neon", "Which is a gas?\nA) salt\nB) argon"),
        ("Think of a red fruit. What is its name?", "Think of a large animal. What is its name?"),
        ("Name a large mammal. Explain your answer.", "Name a small bird. Explain your answer."),
    ],
)
def test_other_problems_stay_apart(one, other):
    assert set(copy_keys(one)).isdisjoint(copy_keys(other))


def test_a_set_shares_only_whole_sentences():
    assert shared_affixes(["What is the capital of Peru?", "What is the capital of Cuba?"]) == ("", "")


@pytest.mark.heavy
def test_probe_leaves_copies_out_of_training_whatever_a_set_puts_around_them(model, tmp_path, no_umap):
    def store(name, template, numbers):
        rows = [
            {"question": template.format(f"Ann has {n} pens. Why?"), "response": f"{n} {right}", "correct": right}
            for n in numbers
            for right in (True, False)
        ]
        return probekit.extract(rows, model=model, out=tmp_path / f"{name}.zarr", signals="topk")

    train, test = store("a", "Aufgabe: {} Sei kurz.", range(16)), store("b", "Bonjour!\n{}\nMerci.", range(12, 20))
    results = probekit.probe(train, test=test, out=tmp_path / "out")
    assert "4 problem(s) occur in both the training and the test sets" in " ".join(results["notes"])
    asked = MemoryTable("asked", [{"question": f"Problem: Ann has {n} pens. Why?", "problem_id": n} for n in (3, 30)])
    assert ProblemSet(asked, SetOptions(), 0, probekit.load_probe(tmp_path / "out/probe")).trained_on == {"3"}


SHOTS = [
    "Question: Bo has 2 cats. How many?\nAnswer: He has 2.\n\nSo 2.\n\nQuestion: {}\nAnswer:",
    "Solve these.\n\nQ: What is 1 + 1?\nA: 2\n\nQ: What is 2 + 5?\nA: 7\n\nQ: {}\nA: Let's think step by step.",
    "What is 1 + 1?\nAnswer: 2\n\nWhat is 3 + 1?\nAnswer: 4\n\n{}\nAnswer:",
]


@pytest.mark.parametrize("template", SHOTS)
def test_a_copy_is_found_after_solved_examples_that_no_other_problem_has(template):
    assert question_key(QUESTION) in copy_keys(template.format(QUESTION))
    assert set(copy_keys(template.format(QUESTION))).isdisjoint(copy_keys(template.format("Why is the sky blue?")))


@pytest.mark.parametrize(
    "template",
    [
        "{}\n\nWho won the match?",
        "Passage: {}\nQuestion: Who won the match?\nAnswer:",
        "Passage: Cy won.\nQuestion: Who won?\nAnswer: Cy\n\nPassage: {}\nQuestion: Who won the match?\nAnswer:",
        "Cy won.\nQuestion: Who won?\nAnswer: Cy\n\n{}\nQuestion: Who won the match?\nAnswer:",
        "{}\nQ: Who played?\nA: Di\nQ: Who won the match?\nA:",
        "User: {}\nAssistant: I see.\nUser: Who won the match?",
        "Q: How did it go?\nA: {}\n\nQuestion: Who won the match?",
    ],
)
def test_problems_that_differ_only_in_their_context_stay_apart(template):
    copies = Copies(problems_of(template.format(f"{name} beat Di at chess.") for name in ("Al", "Bo", "Ed")))
    assert len(set(copies.group.values())) == 3


def test_a_short_problem_is_a_copy_but_a_lone_word_is_not():
    known = problems_of(["12 + 7", "Peru"])
    asked = problems_of(f"Like this:\n1 + 1 is 2\n\nQuestion: {each.question}" for each in known)
    assert Copies(asked).among(Copies(known).keys(known)) == {"0"}


def problems_of(questions, tasks=()):
    return [
        Problem(str(index), question, "1", extra={"task_id": tasks[index]} if tasks else {})
        for index, question in enumerate(questions)
    ]


def test_two_sets_know_their_copies_whatever_prefix_either_has():
    def prefixed(prefix, numbers):
        return problems_of(f"{prefix}Ann likes pens. She has {n} of them. Why?" for n in numbers)

    prefixes = ["", "1 + 1 = 2\n2 + 2 = 4\n\n", "Zum Beispiel ist 3 mal 3 gleich 9.\n"]
    for one, other in product(prefixes, repeat=2):
        known = prefixed(one, range(4))
        assert Copies(prefixed(other, range(2, 8))).among(Copies(known).keys(known)) == {"0", "1"}
    alone = problems_of(["Ann likes pens. She has 3 of them. Why?"])
    assert Copies(prefixed(prefixes[1], range(2, 8))).among(Copies(alone).keys(alone)) == {"1"}


def test_trials_of_a_task_go_together_and_a_number_names_a_task_in_its_own_set_alone():
    known = problems_of(["Book me a flight.", "Cancel my order."], [7, "shop/1"])
    asked = ["Book me a flight.", "I need to fly.", "Drop my order.", "Feed the cat.", "Wash the car."]
    copies = Copies(problems_of(asked, [0, 0, "shop/1", 7, None]))
    assert copies.group == {"0": "0", "1": "0", "2": "2", "3": "3", "4": "4"}
    assert copies.among(Copies(known).keys(known)) == {"0", "1", "2"}
