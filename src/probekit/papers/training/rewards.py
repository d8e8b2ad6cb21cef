"""Rewards, advantages and seed selection, as pure functions. Numbers in brackets are paper 1's equations."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from probekit.data.grading.groups import group_answers
from probekit.data.thinking import CLOSE, OPEN
from probekit.papers.training.formats import read_directive

DIFFICULTY_WEIGHT = 0.2
LENGTH_WEIGHTS = {"easy": 0.2, "medium": 0.1, "hard": 0.0}
REFERENCE_LENGTH = 1024
# The paper gives the signs of the format rewards, and not their sizes.
_DIRECTIVE_FORMAT, _LEAK, _THINKING_FORMAT = 0.5, -1.0, 0.1
_EPSILON = 1e-4  # as in TRL


class Reward(NamedTuple):
    """A reply that cannot be scored earns what a wrong one does, or a policy would learn to hide its wrong answers."""

    value: float
    scored: bool = True  # if not, it is left out of the reported mean, and counted


def group_advantages(rewards: Sequence[float], groups: Sequence[Hashable]) -> list[float]:
    """Each reward's distance from its group's mean, in the group's standard deviations (3, 28)."""
    members = defaultdict(list)
    for reward, group in zip(rewards, groups, strict=True):
        members[group].append(reward)
    moments = {
        group: (np.mean(values), np.std(values, ddof=1) if values[1:] else 0.0) for group, values in members.items()
    }
    return [float((r - moments[g][0]) / (moments[g][1] + _EPSILON)) for r, g in zip(rewards, groups, strict=True)]


def consistency_reward(answers: Sequence[str | None]) -> float:
    """The share that give the commonest answer (13). Those that give none agree with nothing."""
    votes = Counter(group for group in group_answers(answers) if group is not None)
    return max(votes.values(), default=0) / len(answers)


def meta_reward(directive: str, answers: Sequence[str | None], levels: frozenset[str]) -> float:
    """Consistency, difficulty and format (15). `levels` are those that count as right."""
    read = read_directive(directive)
    form = _LEAK if "\\boxed" in directive else _DIRECTIVE_FORMAT * bool(read)
    return consistency_reward(answers) + DIFFICULTY_WEIGHT * bool(read and read[0] in levels) + form


def object_reward(right: bool, level: str | None, tokens: int, text: str) -> float:
    """Correctness, length for the predicted level, and format (18). `text` has any tag that the prompt opened."""
    tagged = text.count(OPEN) == text.count(CLOSE) == 1 and text.index(OPEN) < text.index(CLOSE)
    form = _THINKING_FORMAT if tagged else -_THINKING_FORMAT * (OPEN in text or CLOSE in text)
    return right - LENGTH_WEIGHTS.get(level or "", 0.0) * tokens / REFERENCE_LENGTH + form


def localisation_reward(says_right: bool | None, right: bool) -> float:
    """A report with no verdict is not a right one (22)."""
    return 1.0 if says_right == right else -1.0


def gain_reward(seed_right: bool, corrections: Sequence[bool]) -> float:
    """What corrections mended of a wrong seed, or spoilt of a right one (25, 26)."""
    return sum(corrections) / len(corrections) - seed_right


def priority_seeds(rights: Sequence[bool], count: int, generator: np.random.Generator) -> list[int]:
    """PGSS: wrong solutions first, each kind in random order."""
    return sorted(generator.permutation(len(rights)).tolist(), key=rights.__getitem__)[:count]


def reliable_reports(says_right: Sequence[bool | None], count: int, generator: np.random.Generator) -> list[int]:
    """RGRS: reports that find an error. The paper ranks them by reward, but on one solution they all earn the same."""
    return [index for index in generator.permutation(len(says_right)).tolist() if says_right[index] is False][:count]


def adaptive_label(rights: Sequence[bool | None]) -> str:
    """Paper 2, appendix F: from replies drawn with no thinking, of which half of those with a label are right."""
    judged = [right for right in rights if right is not None]
    return "conciseness" if judged and 2 * sum(judged) >= len(judged) else "correctness"


def adaptive_reward(right: bool, thought: bool) -> float:
    """Paper 2, appendix F."""
    return (1.0 if right else -1.0) * (0.5 if thought else 1.0)


def combined_reward(answer: float, scores: Sequence[int], weight: float) -> float:
    """Paper 2, §5.2.1, which gives no formula: the mean of the 1-5 scores is moved to run from 0 to 1."""
    return answer + weight * (sum(scores) / len(scores) - 1) / 4
