"""The rules that make the tests' items, and the metrics against the paper's tables."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from probekit.core.stats.shares import difference, share
from probekit.data.problems import Problem
from probekit.papers.evals.classes import add_class_metrics
from probekit.papers.evals.connectors import mask_connector
from probekit.papers.evals.difficulty import scored
from probekit.papers.evals.probing import predict_classes
from probekit.papers.evals.scores import EvalResult
from probekit.papers.evals.solvability import remove_quantity
from probekit.papers.evals.traps import KINDS, plant_trap
from probekit.papers.ratings import LEVELS, rate

# Paper 1's tables 9 and 10, and 13 and 14.
GEMINI = (
    [[147, 176, 10], [25, 230, 78], [16, 110, 207]],
    0.585,
    [0.782, 0.441, 0.564, 0.446, 0.691, 0.542, 0.702, 0.622, 0.659],
)
O3 = (
    [[257, 59, 17], [76, 228, 29], [28, 101, 204]],
    0.690,
    [0.712, 0.772, 0.741, 0.588, 0.685, 0.632, 0.816, 0.613, 0.700],
)


@pytest.mark.parametrize(("matrix", "accuracy", "by_class"), [GEMINI, O3])
def test_the_papers_confusion_matrices_give_its_metrics(matrix, accuracy, by_class):
    pairs = [(3 + 2 * a, LEVELS[s]) for (a, s), count in np.ndenumerate(matrix) for _ in range(count)]
    pairs += [(3, None)] * 40
    records = [scored(rate(value, 3.5, 6.5), said) | {"problem_id": str(i)} for i, (value, said) in enumerate(pairs)]
    result = EvalResult(0)
    result.share("accuracy", "", records)
    add_class_metrics(result, records, LEVELS)
    found = [result.metrics[f"{name}_{level}"] for level in LEVELS for name in ("precision", "recall", "f1")]
    assert [metric["value"] for metric in found] == pytest.approx(by_class, abs=6e-4)
    assert result.metrics["accuracy"]["value"] == pytest.approx(accuracy, abs=6e-4)
    assert result.details["confusion"] == {"classes": list(LEVELS), "counts": matrix, "unparsed": [40, 0, 0]}
    assert found[1]["ci"] == pytest.approx(list(binomtest(matrix[0][0], 333).proportion_ci()), abs=0.012)


def test_a_rating_on_a_boundary_accepts_either_neighbour():
    assert [scored(rate(3.5, 3.5, 6.5), said)["correct"] for said in LEVELS] == [True, True, False]
    assert [scored(rate(6.5, 3.5, 6.5), said)["actual"] for said in LEVELS] == ["medium", "medium", "hard"]


def test_samples_of_one_problem_do_not_narrow_an_interval():
    once = [(str(problem), problem < 7) for problem in range(20)]
    assert share("", once * 8) == share("", [*once, ("other", None)])
    assert share("", once)["ci"] == pytest.approx(list(binomtest(7, 20).proportion_ci()))
    assert difference("", once, once, 0)["ci"] == pytest.approx([-0.168, 0.168], abs=1e-3)


@cache
def lead(problems, wins, losses):
    ours = [(str(each), each < wins) for each in range(problems)]
    return difference("", ours, [(str(each), wins <= each < wins + losses) for each in range(problems)], 0)["ci"]


@pytest.mark.parametrize(("wins", "losses"), [(1, 0), (4, 0), (6, 0), (5, 1), (6, 2), (8, 1)])
def test_a_lead_on_few_problems_is_clear_only_where_a_sign_test_says_so(wins, losses):
    low, high = lead(102, wins, losses)
    assert (low > 0) == (binomtest(wins, wins + losses).pvalue < 0.05)
    assert lead(102, losses, wins) == pytest.approx([-high, -low])


@pytest.mark.parametrize(("problems", "win", "loss"), [(20, 0.03, 0.01), (20, 0.1, 0.02), (60, 0.03, 0.01)])
def test_a_difference_on_few_problems_is_covered(problems, win, loss):
    counts = np.random.default_rng(0).multinomial(problems, [win, loss, 1 - win - loss], 2000).tolist()
    bounds = np.array([lead(problems, wins, losses) for wins, losses, _ in counts])
    assert np.mean((bounds[:, 0] <= win - loss) & (win - loss <= bounds[:, 1])) >= 0.95


def test_the_level_is_read_where_it_is_planted_and_nowhere_else():
    generator = np.random.default_rng(0)
    actual, noise = generator.integers(3, size=150), generator.normal(size=(6, 150, 200))
    problems, levels = [Problem(str(i), f"Question {i}", None) for i in range(150)], np.array(LEVELS)[actual]
    planted = np.eye(3)[actual] * 4 + noise[0, :, :3]

    def accuracy(candidates):
        return np.mean(predict_classes(candidates, problems, levels, 0)[0] == levels)

    assert accuracy([noise[0], planted, noise[1]]) > 0.95 and accuracy(list(noise)) < 0.44


def test_the_rarest_connector_is_masked_and_five_steps_follow():
    solution = "So we begin. So far so good. Thus x is 2.\n\nHowever, y is 3." + "".join(
        f"\n\nStep {n}" for n in range(9)
    )
    passage, word = mask_connector(solution, Counter(causal=1), "")
    assert (word, passage.endswith("[MASK] y is 3.\n\nStep 0\n\nStep 1\n\nStep 2\n\nStep 3\n\nStep 4")) == (
        "However",
        True,
    )
    assert mask_connector(solution, Counter(adversative=1), "")[1] == "Thus"
    assert mask_connector("So it is 2. Sophie agrees.", Counter(), "") is None


@pytest.mark.parametrize(
    ("question", "solution", "expected"),
    [
        ("Al has 87 pears and 290 figs. Half?", "290 / 2", "Al has 87 pears and some figs. Half?"),
        ("It costs $1,200.50. Twice?", "2 * 1200.5", "It costs some money. Twice?"),
        ("12 cats nap. How many legs?", "12 * 4", "Some cats nap. How many legs?"),
        ("Al has 5 pears and 5 figs. Total?", "5 + 5", None),
        ("Turn $3 + 2i$ by $90^\\circ$.", "3 + 2i, 90", None),
        ("Al has 7 pears. How many?", None, None),
    ],
)
def test_only_a_number_that_the_solution_needs_is_removed(question, solution, expected):
    assert remove_quantity(Problem("", question, "", solution=solution), 0) == expected


def test_each_kind_of_trap_lies_before_the_answer():
    solution = "She walks.\nThat takes 3 * 40 = 120 minutes.\nSo 120 / 60 = 2 hours.\nDone.\n#### 2"
    wrong = ["3 * 40 = 160 minutes", "3 * 40 = 120 hours, which is 7200 minutes", "3 + 40 = 43 minutes"]
    for kind, expected in zip(KINDS, wrong, strict=True):
        trap = plant_trap(solution, "2", Counter(set(KINDS) - {kind}), "")
        assert (trap.kind, trap.before, trap.corrupted) == (kind, "She walks.\n", f"That takes {expected}.")
    assert plant_trap("It is 1 + 1 = \\boxed{2}.\nCheck: 2 - 1 = 1.\nDone.", "2", Counter(), "") is None
    assert plant_trap("First 16 - 3 - 4 = 9.\nThen more.", "5", Counter(value=9), "").kind == "value"


def test_a_classifier_with_nothing_to_read_has_an_auc_of_a_half():
    problems, levels = (
        [Problem(str(n), f"Problem {n}", None) for n in range(45)],
        np.repeat(["easy", "hard", "medium"], 15),
    )
    _, scores = predict_classes([np.ones((45, 2))], problems, levels, 0)
    assert roc_auc_score(levels == "easy", [each["easy"] for each in scores]) == 0.5
