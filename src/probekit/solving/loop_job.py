"""`solve --strategy loop`."""

from dataclasses import replace
from typing import Any

from probekit.core.resources import ResourceEstimate
from probekit.core.results import REPLIES, SAMPLES, SOLUTIONS, VIEWER, withdraw_results, write_records
from probekit.data.prompts import Templates
from probekit.generation.chat import CachedChatClient
from probekit.generation.generators import estimate_replies, local_generator, server_generator
from probekit.generation.interface import Generator
from probekit.grading.grader import is_right
from probekit.monitoring.checks import is_training, open_probed_model, require_same_weights
from probekit.solving.base_job import SolveJob
from probekit.solving.gate import ProbeGate
from probekit.solving.loop import Attempt, loop_config
from probekit.solving.loop_comparison import compare_loop, loop_metrics
from probekit.solving.options import SolveOptions
from probekit.solving.results import LoopResults, as_performance
from probekit.stats.results import interval_of


class LoopJob(SolveJob):
    def __init__(self, options: SolveOptions) -> None:
        super().__init__(options)
        probe, templates = self._probe, Templates(options.sampling.mode.templates)
        self._config = config = loop_config(options.loop, templates, self._generation, options.grader)
        self._model = model = open_probed_model(options.loading, probe) if probe or not options.remote.server else None
        self._generators: list[Generator] = [local_generator(model, options.batch_size)] if model else []
        if options.remote.server:
            self._generators.insert(0, server_generator(options.remote, options.loading, options.batch_size))
        self._client = CachedChatClient(self._generators[0], self._generation, options.out / SAMPLES / REPLIES)
        self._gate = ProbeGate(model, probe, self._client, options.trust) if model and probe else None
        self._variants = {"loop with the probe": replace(config, trusts=self._gate)} if self._gate else {}
        self._variants |= {"loop": config} | {
            f"loop, {name}": replace(config, ablation=name) for name in options.ablations
        }

    def estimate(self) -> ResourceEstimate:
        turns = -(-self._config.budget // self._generation.sampling.max_new_tokens)
        replies = len(self._problems) * (turns * len(self._variants) + max(turns, self._options.samples))
        return estimate_replies(self._generators, self._problems, self._generation, replies)

    def run(self) -> None:
        options, probe = self._options, self._probe
        if probe and self._model:
            require_same_weights(probe, self._model, self._model.fingerprint)
        compared = compare_loop(self._client, self._problems, self._variants, options.samples)
        metrics = loop_metrics(compared, options.grader, options.samples, self._generation.seed)
        attempts, *_ = compared.attempts.values()
        solutions = [
            self._solution(own[0])
            | {"variants": dict(zip(compared.attempts, map(self._attempt_record, own), strict=True))}
            for own in zip(*compared.attempts.values(), strict=True)
        ]
        self._add_notes(solutions)
        first = next(iter(metrics["rows"]), None)
        results: LoopResults = {
            **self._header(self._client.name, _RECORDED, attempts, token_budget=self._config.budget),
            "notes": self.notes,
            "chosen": as_performance(interval_of(first["accuracy"]), interval_of(first["tokens"])) if first else None,
            "loop": metrics,
        }
        withdraw_results(options.out)
        (options.out / VIEWER).unlink(missing_ok=True)
        write_records(options.out / SOLUTIONS, solutions)
        self.save(results)

    def _solution(self, attempt: Attempt) -> dict[str, Any]:
        problem, record = attempt.problem, self._attempt_record(attempt)
        del record["steps"]
        return {"problem_id": problem.problem_id, "question": problem.question, "answer": problem.answer} | record

    def _attempt_record(self, attempt: Attempt) -> dict[str, Any]:
        scores = self._gate.scores if self._gate else {}
        return {
            "prediction": attempt.answer,
            "correct": is_right(attempt.problem, attempt.solution, self._options.grader),
            "score": attempt.solution and scores.get(attempt.solution.id),
            **{name: getattr(attempt, name) for name in ("outcome", "tokens", "difficulty", "steps")},
        }

    def _add_notes(self, solutions: list[dict[str, Any]]) -> None:
        if seen := sum(is_training(problem, self._probe) for problem in self._problems):
            self.note(f"{seen} problem(s) trained the probe, so its figures here are optimistic.")
        if ungraded := sum(not each["answer"] for each in solutions):
            self.note(f"{ungraded} problem(s) have no reference, and are in no accuracy.")
        if undecided := sum(bool(each["answer"]) and each["correct"] is None for each in solutions):
            self.note(f"{undecided} answer(s) could not be compared with their reference, and count as wrong.")
        if not any(each["prediction"] for each in solutions):
            self.note("Nothing could be scored, since no reply gave an answer.")
        if replaced := self._config.templates.replaced:
            self.note(f"These prompts are your own: {', '.join(replaced)}.")


_RECORDED = ("problems", "limit", "strategy", "samples", "grader", "passes", "failures", "ablations", "trust")
