"""`solve`: problems to answers, by a vote among samples, with what each strategy costs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Protocol

from probekit.core import VERSION
from probekit.core.console import say
from probekit.core.errors import ProbekitError
from probekit.core.job import ResultsJob
from probekit.core.resources import ResourceEstimate
from probekit.core.results import SAMPLES, SOLUTIONS, SOLVE, VIEWER, withdraw_results, write_records
from probekit.data.grading.accuracy import REFUSED, UNJUDGED
from probekit.data.options import joined_names
from probekit.data.problems import Problem
from probekit.data.sets import sampled
from probekit.engines.engine import Engine
from probekit.engines.graders import JUDGE_REPLIES, open_grader
from probekit.engines.registry import open_engine
from probekit.inference.monitoring.checks import (
    generation_like,
    keeping_own_systems,
    load_live_probe,
    loading_like,
    open_probed_model,
    require_as_trained,
    require_running_score,
    require_same_weights,
)
from probekit.inference.solving.accuracy_cost import AccuracyCost, compare_strategies
from probekit.inference.solving.held_out import ProblemSet
from probekit.inference.solving.options import SolveOptions
from probekit.inference.solving.results import (
    Rule,
    RulePerformance,
    SolveHeader,
    SolveResults,
    Threshold,
)
from probekit.inference.solving.sampling import SampleFile, calibrate
from probekit.inference.solving.stopping import StoppingSimulation, abstained, count_losses, require_enough
from probekit.inference.solving.viewer import write_views
from probekit.inference.solving.voting import Decision, Sample, Strategy
from probekit.models.model import Model
from probekit.probes.results import as_feature

RECORDED = ("problems", "limit", "strategy", "samples", "grader", "tolerance", "judge", "transfer")


class Answered(Protocol):
    @property
    def answer(self) -> str | None: ...

    @property
    def tokens(self) -> int: ...


class SolveJob(ResultsJob):
    name, kind = "solve", SOLVE
    outputs = (SAMPLES, SOLUTIONS, VIEWER)
    recorded: Sequence[str]  # the options that go into the results
    _engine: Engine

    def __init__(self, options: SolveOptions) -> None:
        super().__init__(options.out)
        self._options = options
        self._probe = load_live_probe(options.probe, transfer=options.transfer) if options.probe else None
        self._loading = loading_like(self._probe, options.loading)
        self._generation = generation_like(self._probe, options.sampling, options.samples)
        self._seed = self._generation.seed
        self._set = ProblemSet(options.problems, options.sets, self._seed, self._probe)
        self._problems = self._set.problems
        self._generation = keeping_own_systems(self._generation, options.sampling.prompting, self._problems)
        loading, templates = options.loading, options.sampling.mode.templates
        self._grader = open_grader(
            options.grading, self.out / JUDGE_REPLIES, templates, loading.device, loading.dtype, options.remote
        )

    def close(self) -> None:
        self._grader.unload()
        self._engine.close()

    def _note_left_out(self, measuring: str | None) -> None:
        """`measuring` is an option that has no other use."""
        graded = [problem for problem in self._problems if problem.answer]
        if measuring and graded and not self._set.unseen(graded):
            raise ProbekitError(
                f"The probe was trained on all {len(graded)} problem(s) that have a reference, so {measuring} has "
                "nothing to measure. Give other problems."
            )
        for note in self._set.notes(self._problems):
            self.note(note)

    def _require_as_trained(self, model: Model | None, problems: Sequence[Problem]) -> None:
        if self._probe and model:
            for difference in require_as_trained(self._probe, model, self._generation, problems):
                self.note(difference)

    def _require_same_weights(self, model: Model | None) -> None:
        if self._probe and model:
            for difference in require_same_weights(self._probe, model, model.weight_settings):
                self.note(difference)

    def _note_any(self, count: int, what: str) -> None:
        if count:
            self.note(f"{count} {what}")

    def _header(self, model: str, answers: Sequence[Answered], graded: int, **more: object) -> SolveHeader:
        """The first keys of the results."""
        probe = self._probe
        self.notes += self._grader.notes
        more |= {"problems": joined_names(self._options.problems), "grader": self._grader.name}
        return {
            "probekit": VERSION,
            "model": model,
            "probe": as_feature(probe.signal, probe.layer, probe.pool) if probe else None,
            "stacked_probe": bool(probe and probe.stack),
            "options": self._options.recorded(self.recorded) | more | {"sampling": asdict(self._generation)},
            "problems": len(self._problems),
            "graded": graded,
            "trained_on": len(self._problems) - len(self._set.unseen(self._problems)),
            "answered": sum(each.answer is not None for each in answers),
            "tokens": sum(each.tokens for each in answers),
        }

    def _write_solutions(self, solutions: Iterable[Mapping[str, object]]) -> None:
        withdraw_results(self.out)
        seen = self._set.trained_on
        asked = (
            {"problem_id": p.problem_id, "question": p.question, "answer": p.answer, "trained_on": p.problem_id in seen}
            for p in self._problems
        )
        write_records(self.out / SOLUTIONS, ({**lead, **rest} for lead, rest in zip(asked, solutions, strict=True)))


class VoteJob(SolveJob):
    recorded = (
        *RECORDED,
        *("calibration", "stop", "risk", "delta", "keep", "confidence_measure", "confidence_window"),
    )

    def __init__(self, options: SolveOptions) -> None:
        super().__init__(options)
        probe, every = self._probe, self._problems
        others = ProblemSet(options.calibration, options.sets, self._seed, probe) if options.calibration else None
        self._strategy = Strategy(options.strategy, options.keep, scored=probe is not None)
        self._rules, self._held_out = list[str](), list[Problem]()
        if probe and options.stop in ("abandon", "think"):
            require_running_score(probe, f"--stop {options.stop}")
        if options.risk:
            replayed = ["abandon", "settle", "abstain"] if probe and probe.running else ["settle", "abstain"]
            self._rules = [options.stop] if options.stop else replayed
            self._held_out = self._hold_out(others)
            require_enough(self._rules[0], len(self._held_out), options.risk, options.delta)
        self._note_left_out("--risk without --stop" if options.risk and not options.stop else None)
        model, path = open_probed_model(options.loading, probe), self.out / SAMPLES / "problems.jsonl"
        self._generation = keeping_own_systems(self._generation, options.sampling.prompting, self._held_out)
        self._require_as_trained(model, [*self._problems, *self._held_out])
        self._engine = engine = open_engine(options, self._loading, model)
        if engine.fills_memory:
            engine.reserve(self._grader.weight_bytes())
        self._file = SampleFile(options, self._grader, model, probe, self._generation, every, path, engine)
        self._calibration = self._file
        if others:
            self._calibration = replace(self._file, problems=others.whole, path=path.with_stem("calibration"))

    def estimate(self) -> ResourceEstimate:
        asked, other = self._file.estimate(self._problems), self._calibration.estimate(self._held_out)
        weights, working = asked.weights + self._grader.weight_bytes(), max(asked.working, other.working)
        return replace(asked, disk=asked.disk + other.disk, weights=weights, working=working)

    def run(self) -> None:
        stop, file, problems, thresholds = self._options.stop, self._file, self._problems, dict[str, Threshold]()
        if self._probe:
            for difference in require_same_weights(self._probe, file.model, file.observed.fingerprint()):
                self.note(difference)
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
        measured, self._held_out = file.served(self._set.measurable(problems)), self._calibration.served(self._held_out)
        self._note_any(file.unjudged(measured), UNJUDGED)
        if self._probe:
            unscored = sum(each.answer is not None and each.score is None for own in samples for each in own)
            self._note_any(unscored, "answer(s) lack what the probe reads. They have no score, and no weight by it.")
        if unjudged := self._calibration.unjudged(self._held_out):
            self.note(f"{unjudged} calibration answer(s) could not be judged. What may be a loss counts as one.")
        self._note_any(len({*file.refused, *self._calibration.refused}), REFUSED)
        results = self._results(samples, decisions, measured, thresholds, whole=at is None or stop == "abstain")
        self._write_solutions(map(_vote_record, problems, decisions, samples))  # first, since the views are slow
        self._grader.unload()
        if self._engine.fills_memory:  # the views need the model here
            self._engine.unload()
        write_views(file, [name for p, own in zip(problems, samples, strict=True) for name in file.names(p, len(own))])
        self.save(results)

    def _hold_out(self, others: ProblemSet | None) -> list[Problem]:
        """The calibration problems. Without a set of their own, they are a seeded half of the problems."""
        if not others:
            held_out, self._problems = self._set.halves()
            say(f"{len(held_out)} problems calibrate the rule, and another {len(self._problems)} are answered.")
            return held_out
        held_out = others.apart_from(self._set.copies.keys(self._problems))
        why = "lack a reference, trained the probe, are also asked, or repeat another's question or task."
        self._note_any(len(others.whole) - len(held_out), f"calibration problem(s) {why}")
        return sampled(held_out, self._options.sets.limit, self._seed)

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
        rules, full = list[Rule](), [each.full for each in simulations]
        for rule, threshold in thresholds.items():
            under = decisions if self._options.stop else [each.under(rule, threshold["value"]) for each in simulations]
            losses, trials = count_losses(rule, under, full) if whole else (None, None)
            here = RulePerformance(**accuracy_cost.of(under), losses=losses, trials=trials) if graded else None
            rules.append({"name": rule, "threshold": threshold["value"], "calibration": threshold, "measured": here})
        on, compared = ("problems", samples) if whole else ("calibration", self._calibration.draw(self._held_out))
        return {
            **self._header(self._file.model.name, answers, len(graded)),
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
