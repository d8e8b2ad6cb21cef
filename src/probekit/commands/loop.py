"""`solve --strategy loop`."""

from dataclasses import asdict, replace
from typing import Any

import probekit
from probekit.commands.asking import admit_asking, loop_rules, server_generator
from probekit.commands.options import SolveOptions
from probekit.commands.watched import asking_like, watched_model
from probekit.core.console import warn
from probekit.core.results import (
    REPLIES,
    SAMPLES,
    SOLUTIONS,
    SOLVE,
    VIEWER,
    withdraw_results,
    write_records,
    write_results,
)
from probekit.data.prompts import Templates
from probekit.data.sets import load_problems
from probekit.generation.chat import CachedChatClient
from probekit.generation.interface import Generator
from probekit.generation.pool import PoolGenerator
from probekit.grading.grader import is_right
from probekit.monitoring.checks import is_training, load_live_probe, require_same_weights
from probekit.runtime.workers import InProcess
from probekit.solving.gate import ProbeGate
from probekit.solving.loop import Attempt
from probekit.solving.loop_comparison import compare_loop, trial_figures


class LoopJob:
    """Making one checks everything that can be checked without the weights."""

    def __init__(self, options: SolveOptions) -> None:
        self._options = options
        self._probe = probe = load_live_probe(options.probe) if options.probe else None
        self._generation = generation = asking_like(probe, options, options.samples)
        columns = {"question_column": options.question_column, "answer_column": options.answer_column}
        self._problems = load_problems(options.problems, limit=options.limit, seed=generation.seed, **columns)
        self._rules = rules = loop_rules(options, Templates(options.templates), generation, options.grader)
        on_server_alone = options.server and not probe and isinstance(options.model, str)
        self._model = model = None if on_server_alone else watched_model(options, probe)
        self._generators: list[Generator] = [PoolGenerator(InProcess(model), options.batch_size)] if model else []
        if options.server:
            self._generators.insert(0, server_generator(options, model.checkpoint if model else options.model))
        self._client = CachedChatClient(self._generators[0], generation, options.out / SAMPLES / REPLIES)
        self._trust = ProbeGate(model, probe, self._client, options.trust) if model and probe else None
        self._variants = {"loop with the probe": replace(rules, trusts=self._trust)} if self._trust else {}
        self._variants |= {"loop": rules} | {
            f"loop, {name}": replace(rules, ablation=name) for name in options.ablations
        }

    def check_resources(self) -> dict[str, int]:
        turns = -(-self._rules.budget // self._generation.sampling.max_new_tokens)
        replies = len(self._problems) * (turns * len(self._variants) + max(turns, self._options.samples))
        return admit_asking("solve", self._generators, self._problems, self._generation, replies, self._options.out)

    def run(self) -> dict[str, Any]:
        options, probe = self._options, self._probe
        if probe and self._model:
            require_same_weights(probe, self._model, self._model.fingerprint)
        trial = compare_loop(self._client, self._problems, self._variants, options.samples)
        figures = trial_figures(trial, options.grader, options.samples, self._generation.seed)
        attempts, *_ = trial.attempts.values()
        solutions = [
            self._solution(own[0]) | {"variants": dict(zip(trial.attempts, map(self._course, own), strict=True))}
            for own in zip(*trial.attempts.values(), strict=True)
        ]
        given = {name: getattr(options, name) for name in _RECORDED}
        results = {
            "probekit": probekit.__version__,
            "model": self._client.name,
            "probe": probe and {"signal": probe.signal, "layer": probe.layer, "pool": probe.pool},
            "options": given | {"token_budget": self._rules.budget, "sampling": asdict(self._generation)},
            "problems": len(attempts),
            "graded": len(trial.samples),
            "answered": sum(attempt.answer is not None for attempt in attempts),
            "tokens": sum(attempt.tokens for attempt in attempts),
            "notes": self._notes(solutions),
            "chosen": _chosen(figures["rows"][0]) if figures["rows"] else None,
            "loop": figures,
        }
        withdraw_results(options.out)
        (options.out / VIEWER).unlink(missing_ok=True)
        write_records(options.out / SOLUTIONS, solutions)
        return write_results(options.out, SOLVE, results)

    def _solution(self, attempt: Attempt) -> dict[str, Any]:
        problem, course = attempt.problem, self._course(attempt)
        del course["steps"]
        return {"problem_id": problem.problem_id, "question": problem.question, "answer": problem.answer} | course

    def _course(self, attempt: Attempt) -> dict[str, Any]:
        scores = self._trust.scores if self._trust else {}
        return {
            "prediction": attempt.answer,
            "correct": is_right(attempt.problem, attempt.solution, self._options.grader),
            "score": attempt.solution and scores.get(attempt.solution.id),
            **{name: getattr(attempt, name) for name in ("outcome", "tokens", "difficulty", "steps")},
        }

    def _notes(self, solutions: list[dict[str, Any]]) -> list[str]:
        counts = {
            "problem(s) trained the probe, so its figures here are optimistic": sum(
                is_training(problem, self._probe) for problem in self._problems
            ),
            "problem(s) have no reference, and are in no accuracy": sum(not each["answer"] for each in solutions),
            "answer(s) could not be compared with their reference, and count as wrong": sum(
                bool(each["answer"]) and each["correct"] is None for each in solutions
            ),
        }
        notes = [f"{count} {what}." for what, count in counts.items() if count]
        if not any(each["prediction"] for each in solutions):
            notes.append("Nothing could be scored, since no reply gave an answer.")
        if replaced := self._rules.templates.replaced:
            notes.append(f"These prompts are your own: {', '.join(replaced)}.")
        for note in notes:
            warn(note)
        return notes


_RECORDED = ("problems", "limit", "strategy", "samples", "grader", "passes", "failures", "ablations", "trust")


def _chosen(row: dict[str, Any]) -> dict[str, Any]:
    return {
        name + end: row[name][key] for name in ("accuracy", "tokens") for end, key in (("", "value"), ("_ci", "ci"))
    }
