"""The loop and its variants on a set of problems, beside plain sampling at the same cost."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from probekit.data.problems import Problem
from probekit.generation.chat import CachedChatClient, tokens_of
from probekit.grading.grader import is_right, read_answer
from probekit.solving.loop import ACCEPTED, Attempt, LoopConfig, run_loop
from probekit.solving.results import LoopMetrics, LoopRow, LoopVariant
from probekit.solving.sampling import grouped
from probekit.solving.voting import Sample, Strategy
from probekit.stats.shares import difference, mean, share

BEST_OF = 7
_MOST_SAMPLES = 256


@dataclass(frozen=True)
class LoopComparison:
    attempts: dict[str, list[Attempt]]  # by variant; the first gives the answers
    samples: list[list[Sample]]  # of the problems that have a reference
    matched: int  # the fewest samples that cost as much as the first variant, on average


def compare_loop(
    client: CachedChatClient, problems: Sequence[Problem], variants: Mapping[str, LoopConfig], samples: int
) -> LoopComparison:
    attempts = {name: client.converse([run_loop(p, config) for p in problems]) for name, config in variants.items()}
    grader, graded = next(iter(variants.values())).grader, [problem for problem in problems if problem.answer]
    spent = sum(attempt.tokens for attempt in next(iter(attempts.values())) if attempt.problem.answer)
    drawn: list[list[Sample]] = [[] for _ in graded]
    costs: list[int] = []  # of the first 1, 2... samples of every problem
    wanted = samples if graded else 0
    while len(costs) < wanted:
        turns = [client.plain(problem, sample) for problem in graded for sample in range(len(costs), wanted)]
        for index, (turn, reply) in enumerate(zip(turns, client.ask(turns), strict=True)):
            right = bool(is_right(turn.problem, reply, grader))
            sample = Sample(read_answer(reply, grader), None, right, max(1, tokens_of(reply)))
            drawn[index // (wanted - len(costs))].append(sample)
        costs = [sum(sample.tokens for each in drawn for sample in each[:count]) for count in range(1, wanted + 1)]
        wanted = min(max(wanted, math.ceil(wanted * spent / costs[-1])), max(samples, _MOST_SAMPLES))
    matched = next((count for count, cost in enumerate(costs, 1) if cost >= spent), len(costs))
    return LoopComparison(attempts, list(map(grouped, drawn)), matched)


def loop_metrics(compared: LoopComparison, grader: str, samples: int, seed: int) -> LoopMetrics:
    """Every row's difference is from the first variant. An answer that cannot be compared counts as wrong."""
    problems = [each.problem.problem_id for each in next(iter(compared.attempts.values())) if each.problem.answer]
    rows = {  # whether each problem is right, and its tokens
        name: [(bool(is_right(a.problem, a.solution, grader)), a.tokens) for a in attempts if a.problem.answer]
        for name, attempts in compared.attempts.items()
    }
    first, best_of, matched = next(iter(rows.values())), min(BEST_OF, samples), compared.matched
    reached = sum(s.tokens for each in compared.samples for s in each[:matched]) >= sum(tokens for _, tokens in first)
    cost = "at equal tokens" if reached else "at fewer tokens"
    vote = Strategy("majority")
    for name, count, oracle in (
        ("pass@1", 1, True),
        (f"majority of {best_of}", best_of, False),
        (f"pass@{best_of} (oracle)", best_of, True),
        (f"majority of {matched}, {cost}", matched, False),
        (f"pass@{matched} (oracle), {cost}", matched, True),
    ):
        runs = [each[:count] for each in compared.samples]
        rows[name] = [(any(s.right for s in run) if oracle else vote(run).right, vote(run).tokens) for run in runs]

    def measure(name: str) -> LoopRow:
        rights, tokens = (list(zip(problems, column, strict=True)) for column in zip(*rows[name], strict=True))
        reference = [(problem, right) for problem, (right, _) in zip(problems, first, strict=True)]
        return {
            "name": name,
            "kind": "loop" if name in compared.attempts else "oracle" if "oracle" in name else "sampling",
            "accuracy": share("accuracy", rights),
            "tokens": mean("tokens", tokens, seed),
            "difference": difference("difference", rights, reference, seed),
        }

    variants = {name: _variant(attempts, grader) for name, attempts in compared.attempts.items()}
    return {"rows": list(map(measure, rows)) if problems else [], "variants": variants}


def _variant(attempts: Sequence[Attempt], grader: str) -> LoopVariant:
    steps = [step for attempt in attempts for step in attempt.steps]
    accepted = [
        (a.problem.problem_id, is_right(a.problem, a.solution, grader)) for a in attempts if a.outcome in ACCEPTED
    ]
    return {
        "outcomes": dict(Counter(attempt.outcome for attempt in attempts).most_common()),
        "accepted": share("accuracy", accepted),
        "verdicts": dict(Counter(step["read"] for step in steps if step["role"] == "verifier" and step["read"])),
        "replies": {
            role: {"replies": len(own), "parsed": sum(step["read"] is not None for step in own)}
            for role in ("planner", "solver", "verifier", "corrector")
            if (own := [step for step in steps if step["role"] == role])
        },
    }
