import pytest

import probekit
from probekit.data.overlap import copy_keys, shared_affixes
from probekit.data.problems import question_key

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
    assert probekit.load_probe(tmp_path / "out/probe").was_trained_on("Problem: Ann has 3 pens. Why?")
