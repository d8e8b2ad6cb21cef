"""The scripts behind the study in `experiments`, beside plain loops."""

from collections import Counter

import numpy as np
import pytest
from support.tiny import write_jsonl

from experiments.trivia import is_accepted
from experiments.votes import FEWER_LEADS, LEADS, read_problems, simulate, stopped
from probekit.inference.solving.voting import Sample


def plain_vote(samples, weighted, lead):
    """(right, tokens), when samples are drawn until one answer leads by this much or cannot be caught."""
    totals, tokens = Counter(), 0
    for drawn, sample in enumerate(samples, 1):
        tokens += sample.tokens
        if sample.answer:
            totals[sample.answer] += sample.score if weighted else 1
        first, second, *_ = *sorted(totals.values(), reverse=True), 0, 0
        if first - second >= lead or first - second > len(samples) - drawn:
            break
    return max(totals, key=totals.get, default=None) == "1", tokens


@pytest.mark.parametrize("weighted", [False, True])
def test_votes_and_stopping_are_those_of_a_plain_loop(weighted):
    random = np.random.default_rng(0)
    problems = [
        [Sample(str(g) if g else None, g or None, g == 1, random.integers(1, 99), random.random()) for g in groups]
        for groups in random.integers(0, 4, (12, 6)).tolist()
    ]
    found = simulate(problems, weighted)
    for index, samples in enumerate(problems):
        orders = [samples[first:] + samples[:first] for first in range(6)]
        settled = [[plain_vote(order, weighted, lead) for lead in LEADS] for order in orders]
        assert found.by_lead[index] == pytest.approx(np.mean(settled, axis=0))
        rules = [(most, lead) for most in range(1, 7) for lead in FEWER_LEADS]
        capped = [[plain_vote(order[:most], weighted, lead) for most, lead in rules] for order in orders]
        assert found.by_both[index] == pytest.approx(np.mean(capped, axis=0))
        whole = np.mean([plain_vote(order, weighted, np.inf)[0] for order in orders])
        assert found.by_count[index, -1] == pytest.approx([whole, sum(sample.tokens for sample in samples)])


def test_a_question_in_two_sets_counts_once(tmp_path):
    (tmp_path / "graded").mkdir()
    scores = dict.fromkeys(["margin", "score", "stacked_score", "combined_score"], 0.5)
    scores, predictions = scores | {"set": "in-distribution", "fold": 0}, []
    for store, names in {"first": "ab", "second": "bc"}.items():
        rows = [{"id": f"{name}-0", "problem_id": name, "question": name, "response": "1"} for name in names]
        write_jsonl(tmp_path / f"graded/{store}.jsonl", rows)
        kept = rows[store == "second" :]  # `probe` leaves a repeated trace out
        predictions += [row | scores | {"store": store, "problem": row["question"] * 2} for row in kept]
    write_jsonl(tmp_path / "predictions.jsonl", predictions)
    assert len(list(read_problems(tmp_path))) == 3


def test_a_threshold_is_chosen_on_other_training_problems():
    """The cheap threshold loses in fold 0 and in the test set. Fold 0 cannot know, and the test set has no say."""
    loses, holds = [[1, 80], [0, 10]], [[1, 80], [1, 10]]
    found = stopped(np.array([loses, holds, loses]), np.ones(3), np.array([0, 1, -1]), slack=0)
    assert found.tolist() == [[0, 10], [1, 80], [1, 80]]


@pytest.mark.parametrize(
    ("reply", "right"),
    [("It is the RHÔNE.", True), ("Rhonenberg", False), ("Lyon", False), ("The river in Lyon is the Seine", False)],
)
def test_a_trivia_answer_is_a_whole_alias_that_the_question_does_not_give_away(reply, right):
    assert is_accepted(reply, "Which river is in Lyon?", ["The Rhone", "Lyon", ""]) is right


def test_a_trivia_answer_may_be_one_of_the_choices_in_the_question():
    question = "Which is longer, the Rhone or the Seine?"
    assert [is_accepted(reply, question, ["Rhone"]) for reply in ("The Rhone.", "Seine", question)] == [
        True,
        False,
        False,
    ]
