"""`solve`: problems to answers, by a vote among samples or by the reasoning loop, with what each strategy costs."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace

from probekit.core import VERSION
from probekit.core.console import say
from probekit.core.digests import digest
from probekit.core.job import ResultsJob
from probekit.core.resources import ResourceEstimate
from probekit.core.results import REPLIES, SAMPLES, SOLUTIONS, SOLVE, VIEWER, withdraw_results, write_records
from probekit.core.vocabulary import LOOP
from probekit.data.options import joined_names
from probekit.data.overlap import copy_keys
from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.sets import load_problems, sampled
from probekit.generation.chat import REFUSED
from probekit.generation.constrained import chat_client
from probekit.generation.generators import estimate_replies, external_generator, local_generator, server_generator
from probekit.generation.graders import JUDGE_REPLIES, open_grader
from probekit.generation.interface import Generator
from probekit.generation.server import ServerGenerator, VotingServer
from probekit.generation.vllm import VllmGenerator
from probekit.grading.grader import is_right
from probekit.monitoring.checks import generation_like, load_live_probe, open_probed_model, require_same_weights
from probekit.monitoring.vllm import ProbedVllm
from probekit.probing.results import as_feature
from probekit.solving.accuracy_cost import AccuracyCost, compare_strategies
from probekit.solving.loop import Attempt, loop_config, run_loop
from probekit.solving.loop_comparison import (
    ProbeGate,
    checkers,
    compared_rows,
    row_performance,
    variant_counts,
)
from probekit.solving.options import SolveOptions
from probekit.solving.parsing import form_notes
from probekit.solving.results import (
    PLAIN_LOOP,
    LoopMetrics,
    LoopResults,
    Rule,
    RulePerformance,
    SolveHeader,
    SolveResults,
    Threshold,
)
from probekit.solving.sampling import SampleFile, calibrate
from probekit.solving.stopping import StoppingSimulation, abstained, count_losses, require_enough
from probekit.solving.viewer import write_views
from probekit.solving.voting import Decision, Sample, Strategy

_BEST_SCORED = "loop with the probe, best score stands"
_UNGRADED = "problem(s) have no reference, and are in no accuracy."
_UNDECIDED = "answer(s) could not be compared with their reference, and count as wrong."


def open_solve(options: SolveOptions) -> AbstractContextManager["SolveJob"]:
    return (LoopJob if options.strategy == LOOP else VoteJob).open(options)


class SolveJob(ResultsJob):
    name, kind = "solve", SOLVE
    recorded: Sequence[str]  # the options that go into the results
    _external: Generator | None = None  # the vLLM or the server that samples

    def __init__(self, options: SolveOptions) -> None:
        super().__init__(options.out)
        self._options, self._probe = options, load_live_probe(options.probe) if options.probe else None
        self._generation = generation_like(self._probe, options.sampling, options.samples)
        self._seed = self._generation.seed
        self._problems = load_problems(options.problems, options.sets, self._seed)
        loading, templates = options.loading, options.sampling.mode.templates
        self._grader = open_grader(
            options.grading, self.out / JUDGE_REPLIES, templates, loading.device, loading.dtype, options.remote
        )
        self.notes += self._grader.notes

    def close(self) -> None:
        if self._external:
            self._external.unload()

    def _trained_on(self, problem: Problem) -> bool:
        return self._probe is not None and self._probe.was_trained_on(problem.question)

    def _note_any(self, count: int, what: str) -> None:
        if count:
            self.note(f"{count} {what}")

    def _header(self, model: str, answers: Sequence[Attempt | Decision], **more: object) -> SolveHeader:
        """The first keys of the results."""
        probe = self._probe
        more |= {"problems": joined_names(self._options.problems), "grader": self._grader.name}
        return {
            "probekit": VERSION,
            "model": model,
            "probe": as_feature(probe.signal, probe.layer, probe.pool) if probe else None,
            "stacked_probe": bool(probe and probe.stack),
            "options": self._options.recorded(self.recorded) | more | {"sampling": asdict(self._generation)},
            "problems": len(self._problems),
            "graded": sum(bool(problem.answer) for problem in self._problems),
            "answered": sum(each.answer is not None for each in answers),
            "tokens": sum(each.tokens for each in answers),
        }

    def _write_solutions(self, solutions: Iterable[Mapping[str, object]]) -> None:
        withdraw_results(self.out)
        asked = ({"problem_id": p.problem_id, "question": p.question, "answer": p.answer} for p in self._problems)
        write_records(self.out / SOLUTIONS, ({**lead, **rest} for lead, rest in zip(asked, solutions, strict=True)))


class VoteJob(SolveJob):
    recorded = (
        *("problems", "calibration", "limit", "strategy", "samples", "stop", "risk", "delta", "grader"),
        *("keep", "confidence_measure", "confidence_window"),
    )

    def __init__(self, options: SolveOptions) -> None:
        super().__init__(options)
        probe, every, unlimited = self._probe, self._problems, replace(options.sets, limit=None)
        others = load_problems(options.calibration, unlimited, self._seed) if options.calibration else every
        self._strategy = Strategy(options.strategy, options.keep, scored=probe is not None)
        self._rules, self._held_out = list[str](), list[Problem]()
        if options.risk:
            self._rules = [options.stop] if options.stop else ["abandon", "settle", "abstain"][0 if probe else 1 :]
            self._held_out = self._hold_out(others)
            require_enough(self._rules[0], len(self._held_out), options.risk, options.delta)
        if seen := sum(map(self._trained_on, self._problems)):
            self.note(f"The probe was trained on {seen} of these problems, so its metrics here are optimistic.")
        model, path = open_probed_model(options.loading, probe), self.out / SAMPLES / "problems.jsonl"
        external: ProbedVllm | ServerGenerator | None = None
        if options.vllm.enabled:
            external = ProbedVllm(options.vllm, options.loading, options.batch_size, model, probe)
            external.reserved_bytes = self._grader.weight_bytes()
        elif options.remote.server:  # with a probe, the confidences are read here
            kind = ServerGenerator if probe else VotingServer
            external = server_generator(options.remote, options.loading, options.batch_size, kind)
        self._external = external
        self._file = SampleFile(options, self._grader, model, probe, self._generation, every, path, external)
        self._calibration = self._file
        if options.calibration:
            self._calibration = replace(self._file, problems=others, path=path.with_stem("calibration"))

    def estimate(self) -> ResourceEstimate:
        asked, other = self._file.estimate(self._problems), self._calibration.estimate(self._held_out)
        weights, working = asked.weights + self._grader.weight_bytes(), max(asked.working, other.working)
        return replace(asked, disk=asked.disk + other.disk, weights=weights, working=working)

    def run(self) -> None:
        stop, file, problems, thresholds = self._options.stop, self._file, self._problems, dict[str, Threshold]()
        for rule in self._rules:
            thresholds[rule] = calibrate(self._calibration, self._held_out, self._strategy, rule)
            if reason := thresholds[rule]["reason"]:
                outcome = "every answer is withheld" if rule == "abstain" else "nothing is stopped"
                self.note(f"No threshold for {rule}{f', so {outcome}' if stop else ''}: {reason}.")
        at = thresholds[stop]["value"] if stop else None
        if stop in ("abandon", "think") and at is not None:
            file = file.with_cut(stop, at)
        if stop == "settle" and at is not None:
            samples = file.draw_until_settled(problems, self._strategy, at)
        else:
            samples = file.draw(problems)
        decisions = list(map(self._strategy, samples))
        if stop == "abstain":
            decisions = [abstained(each, at, self._strategy.scored) for each in decisions]
        self._note_any(len(file.undecided | self._calibration.undecided), _UNDECIDED)
        self._note_any(sum(not problem.answer for problem in problems), _UNGRADED)
        self._note_any(len({*file.refused, *self._calibration.refused}), REFUSED)
        results = self._results(samples, decisions, thresholds, whole=at is None or stop == "abstain")
        self._write_solutions(map(_vote_record, problems, decisions, samples))  # first, since the views are slow
        self.close()  # the views need the model here
        write_views(file, [name for p, own in zip(problems, samples, strict=True) for name in file.names(p, len(own))])
        self.save(results)

    def _hold_out(self, others: list[Problem]) -> list[Problem]:
        """The calibration problems. Without a set of their own, they are a seeded half of the problems."""
        usable = [problem for problem in others if problem.answer and not self._trained_on(problem)]
        if not self._options.calibration:
            usable = sorted(usable, key=lambda problem: digest("calibration", self._seed, problem.problem_id))
            taken = {problem.problem_id for problem in usable[: len(usable) // 2]}
            self._problems = [problem for problem in others if problem.problem_id not in taken]
            usable = [problem for problem in others if problem.problem_id in taken]
        asked = {key for problem in self._problems for key in copy_keys(problem.question)}
        held_out = [problem for problem in usable if asked.isdisjoint(copy_keys(problem.question))]
        if not self._options.calibration:
            say(f"{len(held_out)} problems calibrate the rule, and the other {len(self._problems)} are answered.")
        elif left_out := len(others) - len(held_out):
            self.note(f"{left_out} calibration problem(s) lack a reference, trained the probe or are also asked.")
        return sampled(held_out, self._options.sets.limit, self._seed)

    def _results(
        self, drawn: list[list[Sample]], answers: list[Decision], thresholds: dict[str, Threshold], whole: bool
    ) -> SolveResults:
        """`whole` says that every sample was drawn, and ran to its end."""
        graded = [index for index, problem in enumerate(self._problems) if problem.answer]
        samples, decisions = [drawn[i] for i in graded], [answers[i] for i in graded]
        whole = whole and bool(graded)
        accuracy_cost = AccuracyCost(len(graded), self._seed, samples if whole else None)
        simulations = [StoppingSimulation(each, self._strategy) for each in samples] if whole else []
        rules, full = list[Rule](), [each.full for each in simulations]
        for rule, threshold in thresholds.items():
            under = decisions if self._options.stop else [each.under(rule, threshold["value"]) for each in simulations]
            losses, trials = count_losses(rule, under, full) if whole else (None, None)
            here = RulePerformance(**accuracy_cost.of(under), losses=losses, trials=trials) if graded else None
            rules.append({"name": rule, "threshold": threshold["value"], "calibration": threshold, "measured": here})
        on, compared = ("problems", samples) if whole else ("calibration", self._calibration.draw(self._held_out))
        return {
            **self._header(self._file.model.name, answers),
            "calibration_problems": len(self._held_out),
            "notes": self.notes,
            "chosen": accuracy_cost.of(decisions) if graded else None,
            "rules": rules,
            "comparison": compare_strategies(compared, self._strategy, on, self._seed) if compared else None,
        }


def _vote_record(problem: Problem, decision: Decision, samples: list[Sample]) -> dict[str, object]:
    def record(each: Decision | Sample, *names: str) -> dict[str, object]:
        correct = each.right if problem.answer else None
        return {"prediction": each.answer, "correct": correct} | {name: getattr(each, name) for name in names}

    listed = [record(sample, "group", "tokens", "score", "confidence") for sample in samples]
    return record(decision, "tokens", "agreement", "assurance") | {"samples": listed}


class LoopJob(SolveJob):
    recorded = ("problems", "limit", "strategy", "samples", "grader", "passes", "failures", "ablations", "trust")

    def __init__(self, options: SolveOptions) -> None:
        super().__init__(options)
        if self._generation.prefill or self._generation.sampling.stop_at:
            self.note("The loop cannot use the probe's prefill or stop strings, so its scores here may mean little.")
        sampling = replace(self._generation.sampling, stop_at=())
        self._generation = replace(self._generation, sampling=sampling, prefill="")
        probe, templates = self._probe, Templates(options.sampling.mode.templates)
        self._config = config = loop_config(options.loop, templates, self._generation, self._grader)
        self._external = external = external_generator(
            options.remote, options.vllm, options.loading, options.batch_size
        )
        self._model = model = open_probed_model(options.loading, probe) if probe or not external else None
        self._generators: list[Generator] = [external] if external else []
        self._generators += [local_generator(model, options.batch_size)] if model else []
        if isinstance(external, VllmGenerator):
            external.reserved_bytes = self._grader.weight_bytes() + (model.weight_bytes if model else 0)
        replies, constrain = options.out / SAMPLES / REPLIES, options.grading.judging.constrain
        self._client = chat_client(self._generators[0], self._generation, replies, constrain)
        self._gate = ProbeGate(model, probe, self._client, options.trust) if model and probe else None
        self._variants = {"loop with the probe": replace(config, trusts=self._gate)} if self._gate else {}
        self._variants[PLAIN_LOOP] = config
        self._variants |= {f"loop, {name}": replace(config, ablation=name) for name in options.ablations}

    def estimate(self) -> ResourceEstimate:
        turns = -(-self._config.budget // self._generation.sampling.max_new_tokens)
        replies = len(self._problems) * (turns * len(self._variants) + max(turns, self._options.samples))
        estimate = estimate_replies(self._generators, self._problems, self._generation, replies)
        return replace(estimate, weights=estimate.weights + self._grader.weight_bytes())

    def run(self) -> None:
        options, probe = self._options, self._probe
        if probe and self._model:
            require_same_weights(probe, self._model, self._model.identity)
        attempts = {
            name: self._client.converse([run_loop(problem, config) for problem in self._problems])
            for name, config in self._variants.items()
        }
        answers = next(iter(attempts.values()))
        best = {_BEST_SCORED: [self._gate.best(each, self._grader) for each in answers]} if self._gate else {}
        rows, matched = compared_rows(self._client, attempts | best, self._grader, options.samples, self._seed)
        solutions = list(map(self._record, answers))
        for index, solution in enumerate(solutions):
            solution["variants"] = {
                name: self._record(own[index]) | {"steps": own[index].steps} for name, own in attempts.items()
            }
        if seen := sum(map(self._trained_on, self._problems)):
            self.note(f"{seen} problem(s) trained the probe, so its metrics here are optimistic.")
        self._note_any(sum(not problem.answer for problem in self._problems), _UNGRADED)
        graded = (each for problem, each in zip(self._problems, solutions, strict=True) if problem.answer)
        self._note_any(sum(each["correct"] is None for each in graded), _UNDECIDED)
        self._note_any(len(self._client.refused), REFUSED)
        if not any(each.answer for each in answers):
            self.note("Nothing could be scored, since no reply gave an answer.")
        if replaced := self._config.templates.replaced:
            self.note(f"These prompts are your own: {', '.join(replaced)}.")
        chosen = row_performance(rows[0]) if rows else None
        constrain = options.grading.judging.constrain
        header = self._header(self._client.name, answers, token_budget=self._config.budget, constrain=constrain)
        variants = {name: variant_counts(own, self._grader) for name, own in attempts.items()}
        for note in form_notes(variants[PLAIN_LOOP]["replies"], constrain):
            self.note(note)
        compared = checkers(attempts[PLAIN_LOOP], self._gate, self._grader, self._seed)
        self._write_solutions(solutions)
        (self.out / VIEWER).unlink(missing_ok=True)
        loop: LoopMetrics = {"rows": rows, "variants": variants, "checkers": compared, "matched": matched}
        self.save(LoopResults(**header, notes=self.notes, chosen=chosen, loop=loop))

    def _record(self, attempt: Attempt) -> dict[str, object]:
        scores = self._gate.scores if self._gate else {}
        return {
            "prediction": attempt.answer,
            "correct": is_right(attempt.problem, attempt.solution, self._grader),
            "score": attempt.solution and scores.get(attempt.solution.id),
            **{name: getattr(attempt, name) for name in ("outcome", "tokens", "difficulty")},
        }
