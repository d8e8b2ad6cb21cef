"""The loop and its variants on a set of problems, beside plain sampling at the same cost."""

import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence

import numpy as np

from probekit.core.stats.auc import mean_auc
from probekit.core.stats.intervals import Interval
from probekit.core.stats.shares import as_metric, mean, pooled_share
from probekit.data.grading.accuracy import accuracy, accuracy_difference, any_right, are_right
from probekit.data.grading.grader import Grader
from probekit.data.problems import Problem
from probekit.engines.chat import CachedChatClient
from probekit.inference.solving.voting import Sample, Strategy, grouped
from probekit.papers.loop.dialogue import ACCEPTED, Attempt
from probekit.papers.loop.gate import ProbeGate
from probekit.papers.loop.results import PLAIN_LOOP, Checker, LoopRow, LoopVariant
from probekit.papers.replies import ReplyCounts, answer_constraint, tokens_of

BEST_OF = 7
_MOST_SAMPLES = 256


def _plain_samples(
    client: CachedChatClient, graded: Sequence[Problem], grader: Grader, samples: int, spent: int
) -> tuple[list[list[Sample]], list[int]]:
    """Each problem's samples, enough to cost `spent` tokens in all, and the cost of the first 1, 2... of each."""
    drawn: list[list[Sample]] = [[] for _ in graded]
    costs: list[int] = []
    wanted = samples
    while len(costs) < wanted:
        turns = [client.plain(problem, sample) for problem in graded for sample in range(len(costs), wanted)]
        replies = client.ask(turns, answer_constraint(grader))
        for index, (reply, right) in enumerate(zip(replies, are_right(replies, grader), strict=True)):
            sample = Sample(grader.answer(reply), None, right, max(1, tokens_of(reply)), cut_off=reply.cut_off)
            drawn[index // (wanted - len(costs))].append(sample)
        costs = [sum(sample.tokens for each in drawn for sample in each[:count]) for count in range(1, wanted + 1)]
        wanted = min(max(wanted, math.ceil(wanted * spent / costs[-1])), max(samples, _MOST_SAMPLES))
    return list(map(grouped, drawn)), costs


def _outcomes(drawn: Sequence[list[Sample]], count: float, oracle: bool) -> np.ndarray:
    """[problem, (right or NaN, tokens)]. A count of 3.4 is what is expected if two problems in five get a fourth."""
    vote, found = Strategy("majority"), []
    for whole in (math.floor(count), math.ceil(count)):
        votes = [(each[:whole], vote(each[:whole])) for each in drawn]
        outcomes = [(any_right(s.right for s in run) if oracle else won.right, won.tokens) for run, won in votes]
        found.append(np.array(outcomes, dtype=float))
    return found[0] + count % 1 * (found[1] - found[0])


def served(client: CachedChatClient, problems: Sequence[Problem], grader: Grader, samples: int) -> set[str]:
    """The ids of those for which no turn of a loop, and no plain sample, was refused."""
    turns = [client.plain(problem, sample) for problem in problems for sample in range(samples)]
    client.ask(turns, answer_constraint(grader))
    return {problem.problem_id for problem in problems} - {reply.problem_id for reply in client.refused.values()}


def compared_rows(
    client: CachedChatClient, variants: Mapping[str, Sequence[Attempt]], grader: Grader, samples: int, seed: int
) -> list[LoopRow]:
    """Each is set against the first variant, and against the plain loop if that is another."""
    first = next(iter(variants))
    graded = [each.problem for each in variants[first]]
    if not graded:
        return []
    rows = {  # [problem, (right, tokens)]
        name: np.array([(each.is_right(grader), each.tokens) for each in attempts], dtype=float)
        for name, attempts in variants.items()
    }
    spent, best_of = {name: int(rows[name][:, 1].sum()) for name in (first, PLAIN_LOOP)}, min(BEST_OF, samples)
    drawn, costs = _plain_samples(client, graded, grader, samples, max(spent.values()))
    rows["pass@1"] = _outcomes(drawn, 1, oracle=True)
    rows[f"majority of {best_of}"] = _outcomes(drawn, best_of, oracle=False)
    rows[f"pass@{best_of} (oracle)"] = _outcomes(drawn, best_of, oracle=True)
    for name, tokens in spent.items():
        if tokens >= costs[0]:  # or else pass@1 already costs more
            count = float(np.interp(tokens, costs, range(1, len(costs) + 1)))
            cost = f"at the exact cost of the {name}" if tokens <= costs[-1] else "at fewer tokens"
            rows[f"majority of {count:.1f}, {cost}"] = _outcomes(drawn, count, oracle=False)

    def column(name: str, place: int) -> list[tuple[str, float | None]]:
        values = [None if math.isnan(value) else value for value in rows[name][:, place].tolist()]
        return [(problem.problem_id, value) for problem, value in zip(graded, values, strict=True)]

    def measure(name: str) -> LoopRow:
        row: LoopRow = {
            "name": name,
            "kind": "loop" if name in variants else "oracle" if "oracle" in name else "sampling",
            "accuracy": accuracy("accuracy", column(name, 0)),
            "tokens": mean("tokens", column(name, 1), seed),
            "difference": accuracy_difference("difference", column(name, 0), column(first, 0), seed),
        }
        if first != PLAIN_LOOP:
            row["from_plain_loop"] = accuracy_difference("difference", column(name, 0), column(PLAIN_LOOP, 0), seed)
        return row

    return list(map(measure, rows))


def variant_counts(attempts: Sequence[Attempt], measured: Container[str], grader: Grader) -> LoopVariant:
    steps = [step for attempt in attempts for step in attempt.steps]
    kept = (attempt for attempt in attempts if attempt.problem.problem_id in measured)
    accepted = [(each.problem.problem_id, each.is_right(grader)) for each in kept if each.outcome in ACCEPTED]
    replies = {}
    for role in ("planner", "solver", "verifier", "corrector"):
        played = [step for step in steps if step["role"] == role]
        if played:
            parsed = [step["read"] is not None for step in played]
            replies[role] = _reply_counts(parsed, sum("forced" in step for step in played))
    plans = [step["plan"] for step in steps if "plan" in step]
    if plans:
        replies["plan"] = _reply_counts(list(map(bool, plans)), plans.count("forced"))
    return {
        "outcomes": dict(Counter(attempt.outcome for attempt in attempts).most_common()),
        "accepted": accuracy("accuracy", accepted),
        "verdicts": dict(Counter(step["read"] for step in steps if step["role"] == "verifier" and step["read"])),
        "replies": replies,
    }


def _reply_counts(parsed: Sequence[bool], forced: int) -> ReplyCounts:
    counts: ReplyCounts = {"replies": len(parsed), "parsed": sum(parsed)}
    if forced:
        counts["forced"] = forced
    return counts


def checkers(attempts: Sequence[Attempt], gate: ProbeGate | None, grader: Grader, seed: int) -> list[Checker]:
    """On the same solutions: each that has a first verdict that could be read, and an answer that could be graded."""
    checked = [(each.problem, check) for each in attempts for check in each.checks.values() if check.verdict]
    labels = are_right([check.solution for _, check in checked], grader)
    graded = [(*each, right) for each, right in zip(checked, labels, strict=True) if right is not None]
    problems, rights = [problem.problem_id for problem, _, _ in graded], [right for _, _, right in graded]

    def measure(name: str, accepts: list[bool], scores: list[float | None]) -> Checker:
        auc, rows = Interval(), list(zip(problems, rights, accepts, strict=True))
        known = np.array([score is not None for score in scores])
        if known.any():
            labels, values = np.array(rights)[None, known], np.array(scores, dtype=float)[None, known]
            auc = mean_auc(labels, values, np.array(problems)[known], seed)
        return {
            "name": name,
            "solutions": len(graded),
            "precision": pooled_share("precision", [(p, right) for p, right, accepted in rows if accepted], seed),
            "recall": pooled_share("recall", [(p, accepted) for p, right, accepted in rows if right], seed),
            "auc": as_metric("AUC", "share", auc, len(set(problems))),
        }

    if not graded:
        return []
    found = [measure("verifier", [c.verdict == "correct" for _, c, _ in graded], [c.probability for _, c, _ in graded])]
    if gate:
        pairs = [(problem, check.solution) for problem, check, _ in graded]
        found.append(measure("probe", [gate(*each) for each in pairs], [gate.score(*each) for each in pairs]))
    return [*found, measure("accepting all", [True] * len(graded), [None] * len(graded))]
