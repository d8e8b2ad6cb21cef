"""The loop and its variants on a set of problems, beside plain sampling at the same cost."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from probekit.data.problems import Problem
from probekit.data.thinking import full_response
from probekit.data.traces import Trace
from probekit.generation.chat import CachedChatClient, tokens_of
from probekit.generation.forms import answer_form
from probekit.grading.grader import Grader, is_right, read_answer
from probekit.models.model import Model
from probekit.models.text import encode, thinking_format
from probekit.monitoring.projector import ProbeProjector
from probekit.monitoring.replay import read_whole
from probekit.probing.saved import Probe
from probekit.solving.loop import ACCEPTED, Attempt, LoopStep
from probekit.solving.results import Checker, LoopRow, LoopVariant, Performance, ReplyCounts
from probekit.solving.voting import Sample, Strategy, grouped
from probekit.stats.auc import mean_auc
from probekit.stats.intervals import Interval
from probekit.stats.results import as_metric
from probekit.stats.shares import difference, mean, share

BEST_OF = 7
_MOST_SAMPLES = 256


class ProbeGate:
    """A solution is scored as a reply to the plain problem, since that is the kind of trace the probe learnt from."""

    def __init__(self, model: Model, probe: Probe, client: CachedChatClient, threshold: float) -> None:
        self._model, self._client, self._threshold = model, client, threshold
        self._projector = ProbeProjector(replace(probe, running=None))
        self.scores: dict[str, float | None] = {}  # by the solution's id

    def __call__(self, problem: Problem, solution: Trace) -> bool:
        return (score := self.score(problem, solution)) is not None and score >= self._threshold

    def score(self, problem: Problem, solution: Trace) -> float | None:
        if solution.id not in self.scores:
            self.scores[solution.id] = self._score(problem, solution)
        return self.scores[solution.id]

    def best(self, attempt: Attempt, grader: Grader) -> Attempt:
        """The same attempt, had its best-scored solution stood in place of its latest."""
        best = max(attempt.solutions, key=lambda each: self.score(attempt.problem, each) or 0, default=None)
        return replace(attempt, solution=best, answer=read_answer(best, grader) if best else None)

    def _score(self, problem: Problem, solution: Trace) -> float | None:
        model = self._model
        prompt, request = self._client.request(self._client.plain(problem))
        text = full_response(
            prompt, solution.response, solution.reasoning, request.thinking_tags, thinking_format(model.tokenizer)
        )
        tokens = solution.response_token_ids or encode(model.tokenizer, text)
        if len(request.prompt_ids) + len(tokens) > model.context:
            return None
        return read_whole(model, self._projector, request, tokens, self._projector.reads_topk).score


def _plain_samples(
    client: CachedChatClient, graded: Sequence[Problem], grader: Grader, samples: int, spent: int
) -> tuple[list[list[Sample]], int]:
    """Each problem's samples, and the fewest of them that cost `spent` tokens over all problems."""
    drawn: list[list[Sample]] = [[] for _ in graded]
    costs: list[int] = []  # of the first 1, 2... samples of every problem
    wanted = samples
    while len(costs) < wanted:
        turns = [client.plain(problem, sample) for problem in graded for sample in range(len(costs), wanted)]
        for index, (turn, reply) in enumerate(zip(turns, client.ask(turns, answer_form(grader)), strict=True)):
            right = bool(is_right(turn.problem, reply, grader))
            sample = Sample(read_answer(reply, grader), None, right, max(1, tokens_of(reply)))
            drawn[index // (wanted - len(costs))].append(sample)
        costs = [sum(sample.tokens for each in drawn for sample in each[:count]) for count in range(1, wanted + 1)]
        wanted = min(max(wanted, math.ceil(wanted * spent / costs[-1])), max(samples, _MOST_SAMPLES))
    matched = next((count for count, cost in enumerate(costs, 1) if cost >= spent), len(costs))
    return list(map(grouped, drawn)), matched


def compared_rows(
    client: CachedChatClient, variants: Mapping[str, Sequence[Attempt]], grader: Grader, samples: int, seed: int
) -> list[LoopRow]:
    """Every row's difference is from the first variant. An answer that cannot be compared counts as wrong."""
    if not (graded := [each.problem for each in next(iter(variants.values())) if each.problem.answer]):
        return []
    rows = {  # whether each problem is right, and its tokens
        name: [(bool(is_right(a.problem, a.solution, grader)), a.tokens) for a in attempts if a.problem.answer]
        for name, attempts in variants.items()
    }
    first, best_of, problems = next(iter(rows.values())), min(BEST_OF, samples), [each.problem_id for each in graded]
    spent = sum(tokens for _, tokens in first)
    drawn, matched = _plain_samples(client, graded, grader, samples, spent)
    cost = "at equal tokens" if sum(s.tokens for each in drawn for s in each[:matched]) >= spent else "at fewer tokens"
    vote = Strategy("majority")
    for name, count, oracle in (
        ("pass@1", 1, True),
        (f"majority of {best_of}", best_of, False),
        (f"pass@{best_of} (oracle)", best_of, True),
        (f"majority of {matched}, {cost}", matched, False),
        (f"pass@{matched} (oracle), {cost}", matched, True),
    ):
        runs = [each[:count] for each in drawn]
        rows[name] = [(any(s.right for s in run) if oracle else vote(run).right, vote(run).tokens) for run in runs]

    def measure(name: str) -> LoopRow:
        rights, tokens = (list(zip(problems, column, strict=True)) for column in zip(*rows[name], strict=True))
        reference = [(problem, right) for problem, (right, _) in zip(problems, first, strict=True)]
        return {
            "name": name,
            "kind": "loop" if name in variants else "oracle" if "oracle" in name else "sampling",
            "accuracy": share("accuracy", rights),
            "tokens": mean("tokens", tokens, seed),
            "difference": difference("difference", rights, reference, seed),
        }

    return list(map(measure, rows))


def row_performance(row: LoopRow) -> Performance:
    right, cost = row["accuracy"], row["tokens"]
    return {"accuracy": right["value"], "accuracy_ci": right["ci"], "tokens": cost["value"], "tokens_ci": cost["ci"]}


def variant_counts(attempts: Sequence[Attempt], grader: Grader) -> LoopVariant:
    steps = [step for attempt in attempts for step in attempt.steps]
    accepted = [
        (a.problem.problem_id, is_right(a.problem, a.solution, grader)) for a in attempts if a.outcome in ACCEPTED
    ]
    return {
        "outcomes": dict(Counter(attempt.outcome for attempt in attempts).most_common()),
        "accepted": share("accuracy", accepted),
        "verdicts": dict(Counter(step["read"] for step in steps if step["role"] == "verifier" and step["read"])),
        "replies": {
            role: _reply_counts(own)
            for role in ("planner", "solver", "verifier", "corrector")
            if (own := [step for step in steps if step["role"] == role])
        },
    }


def _reply_counts(steps: Sequence[LoopStep]) -> ReplyCounts:
    counts: ReplyCounts = {"replies": len(steps), "parsed": sum(step["read"] is not None for step in steps)}
    if forced := sum("forced" in step for step in steps):
        counts["forced"] = forced
    return counts


def checkers(attempts: Sequence[Attempt], gate: ProbeGate | None, grader: Grader, seed: int) -> list[Checker]:
    """On the same solutions: each that has a first verdict that could be read, and an answer that could be graded."""
    checked = [(each.problem, check) for each in attempts if each.problem.answer for check in each.checks.values()]
    graded = [(p, c, right) for p, c in checked if c.verdict and (right := is_right(p, c.solution, grader)) is not None]
    problems, rights = [problem.problem_id for problem, _, _ in graded], [right for _, _, right in graded]

    def measure(name: str, accepts: list[bool], scores: list[float | None]) -> Checker:
        auc, rows = Interval(), list(zip(problems, rights, accepts, strict=True))
        if (known := np.array([score is not None for score in scores])).any():
            labels, values = np.array(rights)[None, known], np.array(scores, dtype=float)[None, known]
            auc = mean_auc(labels, values, np.array(problems)[known], seed)
        return {
            "name": name,
            "solutions": len(graded),
            "precision": share("precision", [(problem, right) for problem, right, accepted in rows if accepted]),
            "recall": share("recall", [(problem, accepted) for problem, right, accepted in rows if right]),
            "auc": as_metric("AUC", "share", auc, len(set(problems))),
        }

    if not graded:
        return []
    found = [measure("verifier", [c.verdict == "correct" for _, c, _ in graded], [c.probability for _, c, _ in graded])]
    if gate:
        pairs = [(problem, check.solution) for problem, check, _ in graded]
        found.append(measure("probe", [gate(*each) for each in pairs], [gate.score(*each) for each in pairs]))
    return [*found, measure("accepting all", [True] * len(graded), [None] * len(graded))]
