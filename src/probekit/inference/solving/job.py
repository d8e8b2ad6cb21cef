"""`solve`: problems to answers, by a vote among samples, with what each strategy costs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Literal, Protocol

from probekit.core.console import say
from probekit.core.errors import ProbekitError
from probekit.core.resources import ResourceEstimate
from probekit.data.grading.accuracy import REFUSED, UNJUDGED
from probekit.data.problems import Problem
from probekit.data.sets import sampled
from probekit.inference.held_out import ProblemSet
from probekit.inference.monitoring.checks import (
    exit_rule,
    load_live_probe,
    prefer_set_systems,
    require_running_score,
)
from probekit.inference.problem_job import ProblemJob
from probekit.inference.solving.accuracy_cost import AccuracyCost, compare_strategies
from probekit.inference.solving.calibration import calibrate
from probekit.inference.solving.options import SolveOptions
from probekit.inference.solving.results import (
    Performance,
    Rule,
    RulePerformance,
    SolveResults,
    SolveTotals,
    Threshold,
)
from probekit.inference.solving.sampling import SampleFile
from probekit.inference.solving.stopping import FIXED, StoppingSimulation, abstained, count_losses, require_enough
from probekit.inference.solving.viewer import write_views
from probekit.inference.solving.voting import Decision, Sample, Strategy
from probekit.probes.results import as_feature
from probekit.store.results import SAMPLES, SOLUTIONS, SOLVE, VIEWER, write_records

RECORDED = ("limit", "strategy", "samples", "tolerance", "judge", "transfer")


class Answered(Protocol):
    @property
    def answer(self) -> str | None: ...

    @property
    def tokens(self) -> int: ...


class SolveJob(ProblemJob):
    name, kind, outputs = "solve", SOLVE, (SAMPLES, SOLUTIONS, VIEWER)

    def __init__(self, options: SolveOptions) -> None:
        needs: Literal["exit", "correctness"] = "exit" if options.stop == "think" else "correctness"
        super().__init__(options, load_live_probe(options.probe, options.transfer, needs) if options.probe else None)
        self._options, self._problems, self._held_out = options, self._set.problems, list[Problem]()
        source = options.calibration
        self._others = ProblemSet(source, options.sets, self._seed, self._probe) if source else None

    def _hold_out(self) -> list[Problem]:
        """The calibration problems. Without a set of their own, they are a seeded half of the problems."""
        others = self._others
        if not others:
            held_out, self._problems = self._set.halves()
            say(f"{len(held_out)} problems calibrate the rule, and another {len(self._problems)} are answered.")
            return held_out
        held_out = others.apart_from(self._set.copies.keys(self._problems))
        why = "lack a reference, trained the probe, are also asked, or repeat another's question or task."
        self._note_any(len(others.whole) - len(held_out), f"calibration problem(s) {why}")
        return sampled(held_out, self._options.sets.limit, self._seed)

    def _note_left_out(self, measuring: str | None) -> None:
        """`measuring` is an option that has no other use."""
        graded = [problem for problem in self._problems if problem.answer]
        if measuring and graded and not self._set.unseen(graded):
            raise ProbekitError(
                f"The probe was trained on all {len(graded)} problem(s) that have a reference, so {measuring} has "
                "nothing to measure. Give other problems."
            )
        self._note_all(self._set.notes(self._problems))

    def _totals(
        self, model: str, answers: Sequence[Answered], graded: int, chosen: Performance | None, **more: object
    ) -> SolveTotals:
        """`more` is recorded with the options."""
        probe = self._probe
        return {
            **self._provenance(model, **more),
            "probe": as_feature(probe.signal, probe.layer, probe.pool) if probe else None,
            "stacked_probe": bool(probe and probe.head.kind == "stacked"),
            "problems": len(self._problems),
            "graded": graded,
            "trained_on": len(self._problems) - len(self._set.unseen(self._problems)),
            "answered": sum(each.answer is not None for each in answers),
            "tokens": sum(each.tokens for each in answers),
            "notes": self.notes,
            "chosen": chosen,
        }

    def _write_solutions(self, solutions: Iterable[Mapping[str, object]], folder: Path) -> None:
        seen = self._set.trained_on
        asked = (
            {"problem_id": p.problem_id, "question": p.question, "answer": p.answer, "trained_on": p.problem_id in seen}
            for p in self._problems
        )
        write_records(folder / SOLUTIONS, ({**lead, **rest} for lead, rest in zip(asked, solutions, strict=True)))


class VoteJob(SolveJob):
    recorded = (
        *RECORDED,
        *("calibration", "stop", "risk", "delta", "keep", "confidence_measure", "confidence_window"),
    )

    def __init__(self, options: SolveOptions) -> None:
        super().__init__(options)
        probe, others = self._probe, self._others
        self._strategy = Strategy(options.strategy, options.keep, scored=bool(probe and not probe.guarantee))
        self._rules = list[str]()
        self._guarantee = guarantee = probe.guarantee if probe else None
        if probe and options.stop == "abandon":
            require_running_score(probe, "--stop abandon")
        if probe and guarantee:
            if options.risk and (options.risk < guarantee.risk or options.delta < guarantee.delta):
                raise ProbekitError(
                    f"{probe.folder} was calibrated at --risk {guarantee.risk:g} and --delta {guarantee.delta:g}. "
                    "Leave those out here, or give lower ones to `probekit run --early-exit`."
                )
            exit_rule(probe, self._generation.sampling, self.note)
        elif options.risk:
            replayed = ["abandon", "settle", "abstain"] if probe and probe.running else ["settle", "abstain"]
            self._rules = [options.stop] if options.stop else replayed
            self._held_out = self._hold_out()
            require_enough(self._rules[0], len(self._held_out), options.risk, options.delta)
        self._note_left_out("--risk without --stop" if options.risk and not options.stop else None)
        self._generation = prefer_set_systems(self._generation, options.sampling.prompting, self._held_out)
        self._require_as_trained([*self._problems, *self._held_out])
        if self._engine.fills_memory:
            self._engine.reserve(self._grader.weight_bytes())
        path = self.out / SAMPLES / "problems.jsonl"
        self._file = SampleFile(options, self._grader, self._engine, probe, self._generation, self._set.problems, path)
        self._calibration = self._file
        if others:
            self._calibration = replace(self._file, problems=others.whole, path=path.with_stem("calibration"))

    def estimate(self) -> ResourceEstimate:
        asked, other = self._file.estimate(self._problems), self._calibration.estimate(self._held_out)
        weights, working = asked.weights + self._grader.weight_bytes(), max(asked.working, other.working)
        return replace(asked, disk=asked.disk + other.disk, weights=weights, working=working)

    def run(self) -> None:
        stop, file, problems = self._options.stop, self._file, self._problems
        thresholds = {rule: self._calibrate(rule) for rule in self._rules}
        if own := self._guarantee:
            thresholds["think"] = Threshold(value=own.threshold, losses=own.losses, trials=own.trials, reason=None)
        threshold = thresholds[stop]["value"] if stop else None
        if stop in ("abandon", "think") and threshold is not None:
            file = file.with_cut(stop, threshold)
        if stop == "settle" and threshold is not None:
            samples = file.draw_until_settled(problems, self._strategy, threshold)
        else:
            samples = file.draw(problems)
        decisions = list(map(self._strategy, samples))
        if stop == "abstain":
            decisions = [abstained(each, threshold, self._strategy.scored) for each in decisions]
        measured, self._held_out = file.served(self._set.measurable(problems)), self._calibration.served(self._held_out)
        self._note_gaps(file, measured, samples)
        results = self._results(samples, decisions, measured, thresholds, whole=threshold is None or stop == "abstain")
        solutions = list(map(_vote_record, problems, decisions, samples))
        if not self.results:  # the views are slow, and no earlier results vouch for this file
            self._write_solutions(solutions, self.out)
        self._grader.unload()
        if self._engine.fills_memory:  # the views need the model here
            self._engine.unload()
        names = [file.names(problem, len(drawn)) for problem, drawn in zip(problems, samples, strict=True)]

        def write(folder: Path) -> None:
            write_views(file, list(chain(*names)), self._cache, folder)
            self._write_solutions(solutions, folder)

        self.save_with(write, results, ())

    def _calibrate(self, rule: str) -> Threshold:
        threshold = calibrate(self._calibration, self._held_out, self._strategy, rule)
        if threshold["reason"]:
            outcome = ", so every answer is withheld" if rule == "abstain" else ", so nothing is stopped"
            self.note(f"No threshold for {rule}{outcome if self._options.stop else ''}: {threshold['reason']}.")
        return threshold

    def _note_gaps(self, file: SampleFile, measured: list[Problem], samples: list[list[Sample]]) -> None:
        """The samples that lack a label, a score or a response."""
        self._note_any(file.unjudged(measured), UNJUDGED)
        if self._strategy.scored:
            unscored = sum(each.answer is not None and each.score is None for each in chain(*samples))
            self._note_any(unscored, "answer(s) lack what the probe reads. They have no score, and no weight by it.")
        unjudged = self._calibration.unjudged(self._held_out)
        self._note_any(unjudged, "calibration answer(s) could not be judged. What may be a loss counts as one.")
        self._note_any(len({*file.refused, *self._calibration.refused}), REFUSED)

    def _results(
        self,
        drawn: list[list[Sample]],
        answers: list[Decision],
        measured: list[Problem],
        thresholds: dict[str, Threshold],
        whole: bool,
    ) -> SolveResults:
        """`whole` says that every sample was drawn, and ran to its end."""
        ids = {problem.problem_id for problem in measured}
        graded = [index for index, problem in enumerate(self._problems) if problem.problem_id in ids]
        samples, decisions = [drawn[i] for i in graded], [answers[i] for i in graded]
        whole = whole and bool(graded)
        accuracy_cost = AccuracyCost(len(graded), self._seed, samples if whole else None)
        simulations = [StoppingSimulation(each, self._strategy) for each in samples] if whole else []
        full = [each.full for each in simulations]

        def measure(rule: str, threshold: Threshold) -> Rule:
            """A rule that was not applied can be measured only on whole samples."""
            is_applied, value = rule == self._options.stop, threshold["value"]
            under = decisions if is_applied else [each.under(rule, value) for each in simulations]
            losses, trials = count_losses(rule, under, full) if whole else (None, None)
            here = RulePerformance(**accuracy_cost.of(under), losses=losses, trials=trials) if under else None
            found = Rule(name=rule, threshold=value, calibration=threshold, measured=here)
            if rule == "settle":
                found["rival"] = measure(FIXED, calibrate(self._calibration, self._held_out, self._strategy, FIXED))
            return found

        rules = [measure(rule, threshold) for rule, threshold in thresholds.items()]
        on, compared = ("problems", samples) if whole else ("calibration", self._calibration.draw(self._held_out))
        chosen = accuracy_cost.of(decisions) if graded else None
        own = self._guarantee
        promised = {"risk": own.risk, "delta": own.delta, "loss": own.loss} if own else {}
        return {
            **self._totals(self._engine.checkpoint.name, answers, len(graded), chosen, **promised),
            "calibration_problems": len(self._held_out),
            "rules": rules,
            "comparison": compare_strategies(compared, self._strategy, on, self._seed) if compared else None,
        }


def _vote_record(problem: Problem, decision: Decision, samples: list[Sample]) -> dict[str, object]:
    def record(each: Decision | Sample, *names: str) -> dict[str, object]:
        correct = each.right if problem.answer else None
        return {"prediction": each.answer, "correct": correct} | {name: getattr(each, name) for name in names}

    listed = [record(sample, "group", "tokens", "score", "confidence") for sample in samples]
    return record(decision, "tokens", "agreement", "assurance") | {"samples": listed}
