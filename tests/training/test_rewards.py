"""Against values worked out by hand from the papers' formulas."""

from itertools import permutations

import numpy as np
import pytest
from support.tiny import CHAT, make_tokenizer
from transformers import AutoModelForSequenceClassification

from probekit.data.grading.rules import RuleGrader
from probekit.data.problems import Problem
from probekit.data.traces import Trace
from probekit.models.options import ModelOptions
from probekit.papers.training import rewards
from probekit.papers.training.forks import least_confident, score_drops
from probekit.papers.training.rollouts import adaptive_score
from probekit.papers.training.scoring import RewardModel
from probekit.papers.training.trainers import batch_at

PLANNED = "<difficulty> Medium </difficulty>\n<plan>Add.</plan>"
MEDIUM = frozenset(["medium"])


def test_advantages_are_normalised_within_groups_of_any_size():
    found = rewards.group_advantages([1, 5, 0, 0, 0, 5, 7], "abaaabc")  # a: mean 0.25, deviation 0.5
    assert found == pytest.approx([1.5, 0, -0.5, -0.5, -0.5, 0, 0], abs=1e-3)


def test_consistency_counts_equivalent_answers_and_no_missing_ones():
    assert rewards.consistency_reward(["0.5", "\\frac{1}{2}", "3", None, None, None, "1/2", "3"]) == 3 / 8
    assert rewards.consistency_reward([None, None]) == 0


@pytest.mark.parametrize(
    ("directive", "levels", "expected"),
    [
        (PLANNED, MEDIUM, 0.75 + 0.2 + 0.5),
        (PLANNED, frozenset(["hard"]), 0.75 + 0.5),
        (PLANNED + "\\boxed{1}", MEDIUM, 0.75 + 0.2 - 1),
        ("It is medium.", MEDIUM, 0.75),
    ],
)
def test_the_meta_level_reward(directive, levels, expected):
    assert rewards.meta_reward(directive, ["1", "1", "1", "2"], levels) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("right", "level", "text", "expected"),
    [
        (True, "easy", "<think>a</think>b", 1 - 0.1 + 0.1),
        (True, "medium", "b", 1 - 0.05),
        (False, "hard", "<think>a", -0.1),
        (True, None, "</think><think>", 1 - 0.1),
    ],
)
def test_the_object_level_reward(right, level, text, expected):
    assert rewards.object_reward(right, level, 512, text) == pytest.approx(expected)


def test_the_monitors_rewards():
    table = [rewards.localisation_reward(said, right) for said in (True, False, None) for right in (True, False)]
    assert table == [1, -1, -1, 1, -1, -1]
    assert [rewards.gain_reward(right, [True, True, True, False]) for right in (False, True)] == [0.75, -0.25]


def picks(function, *arguments):
    """Every ordered choice of up to two that some seed gives."""
    return {tuple(function(*arguments, 2, np.random.default_rng(seed))) for seed in range(80)}


def test_seeds_are_wrong_solutions_first():
    assert picks(rewards.priority_seeds, [False, True, False, False]) == set(permutations([0, 2, 3], 2))
    assert picks(rewards.priority_seeds, [True, False, True]) == {(1, 0), (1, 2)}


def test_reports_are_drawn_evenly_from_those_that_find_an_error():
    """The paper ranks them by reward. Those on one solution all earn the same, so none of them comes first."""
    assert picks(rewards.reliable_reports, [False, True, False, None, False]) == set(permutations([0, 2, 4], 2))
    assert picks(rewards.reliable_reports, [True, False, None]) == {(1,)}
    assert picks(rewards.reliable_reports, [True, None]) == {()}


def test_paper_twos_labels_and_rewards():
    labels = [rewards.adaptive_label([True] * count + [False] * (4 - count)) for count in (1, 2)]
    assert labels == ["correctness", "conciseness"]
    table = [rewards.adaptive_reward(*case) for case in ((True, False), (True, True), (False, True), (False, False))]
    assert table == [1, 0.5, -0.5, -1]
    assert rewards.combined_reward(2.5, [5, 3], 2) == 4


def test_forks_go_to_the_most_doubtful_places():
    sites = [{1: 9.0, 2: 3.0, 3: 1.0, 4: 2.0}, {1: 8.0}]
    assert least_confident(sites, 3, 0.5, 2) == [[3, 4], []]
    assert least_confident(sites, None, 0.25, 1) == [[3], []]
    assert score_drops([0.5, 0.5, 0.75, 0.75, 0.75, 0.25, 0.25, 0.5]) == {3: -0.5}


def test_an_epoch_takes_every_problem_and_the_next_has_another_order():
    first, second = (
        [place for step in steps for place in batch_at(step, 10, 4, 0)] for steps in (range(3), range(3, 6))
    )
    assert sorted(first[:10]) == sorted(second[:10]) == list(range(10))
    assert first != second and first[10:] == first[:2]


@pytest.mark.parametrize(
    ("start", "reward"),
    [("<think>\n\n</think>\n", 1), ("<think>So.</think>", 0.5), ("<think></think><think>So.</think>", 0.5)],
)
def test_thinking_in_a_second_span_earns_no_more_than_in_the_first(start, reward):
    reply = Trace("t", "p", "?", start + "\\boxed{1}", "1")
    assert adaptive_score(RuleGrader())([Problem("p", "?", "1")], [reply]) == [(reward, True)]


def test_a_reward_model_reads_the_pinned_date(model, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(tmp_path)
    scores = []
    for year in ("{{ strftime_now('%Y') }}", "2025", "2026"):
        make_tokenizer(year + CHAT).save_pretrained(tmp_path)
        scores.append(RewardModel(str(tmp_path), ModelOptions(model=model))("Why?", "So."))
    assert scores[0] == scores[1] != scores[2]
