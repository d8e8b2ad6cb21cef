"""The one definition of accuracy, for `solve`, `steer`, `eval` and `train`.

A reply that is cut off, or gives no answer, is wrong. One that the grader could not judge, or that the model was never
asked for, has no label: it is left out, and counted beside the figure.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NotRequired

from probekit.core.stats.shares import Metric, Scores, difference, mean_gap, share
from probekit.data.grading.grader import Grader, grade_traces
from probekit.data.traces import Trace

NOT_SAMPLED = "not_sampled"  # in a reply's `extra`: a server refused it, or its prompt left no room
UNJUDGED = "answer(s) could not be judged, and are in no accuracy. With --judge, a model decides them."
REFUSED = "request(s) were refused, and are in no figure. Run the command again to try them again."


class Accuracy(Metric):
    unjudged: NotRequired[int]  # replies that are left out of it, if any


def was_sampled(reply: Trace) -> bool:
    return not reply.extra.get(NOT_SAMPLED)


def are_right(replies: Sequence[Trace], grader: Grader) -> list[bool | None]:
    """Each reply's label. With no reference, it has none."""
    gradable = [bool(reply.answer) and was_sampled(reply) for reply in replies]
    graded = grade_traces((reply for reply, can in zip(replies, gradable, strict=True) if can), grader)
    found = (False if trace.cut_off else trace.correct for trace in graded)
    return [next(found) if can else None for can in gradable]


def is_right(reply: Trace, grader: Grader) -> bool | None:
    return are_right([reply], grader)[0]


def any_right(labels: Iterable[bool | None]) -> bool | None:
    """For pass@N, of the replies that have a label. To drop a problem for one without would drop only unsolved ones."""
    return max((label for label in labels if label is not None), default=None)


def accuracy(name: str, labels: Scores) -> Accuracy:
    """The mean over problems of the share of their labelled replies that are right."""
    labels = list(labels)
    found = Accuracy(**share(name, labels))
    if unjudged := sum(label is None for _, label in labels):
        found["unjudged"] = unjudged
    return found


def accuracy_difference(name: str, labels: Scores, others: Scores, seed: int) -> Metric:
    """Paired, over the problems that both sides have a label for.

    A side could gain by giving unjudgeable answers where it would be wrong. So where one has more of them in a problem
    than the other, the interval also covers those being all right, and all wrong.
    """
    labels, others = list(labels), list(others)
    found, ours, theirs = difference(name, labels, others, seed), _shares(labels), _shares(others)
    least, most = [], []
    for problem in (each for each in ours if each in theirs):
        (right, unknown), (their_right, their_unknown) = ours[problem], theirs[problem]
        both = min(unknown, their_unknown)
        if both < 1:
            least.append((problem, (right - their_right - (their_unknown - both)) / (1 - both)))
            most.append((problem, (right - their_right + (unknown - both)) / (1 - both)))
    if found["ci"] and least != most:
        ends = [end for gaps in (least, most) for end in mean_gap(name, gaps, seed)["ci"] or ()]
        found["ci"] = [min(found["ci"][0], *ends), max(found["ci"][1], *ends)]
    return found


def _shares(labels: Scores) -> dict[str, tuple[float, float]]:
    """By problem, the share of its replies that are right, and the share that have no label."""
    grouped = defaultdict(list)
    for problem, label in labels:
        grouped[problem].append(label)
    return {name: (sum(filter(None, each)) / len(each), each.count(None) / len(each)) for name, each in grouped.items()}
