"""`solve` by a vote among samples, with what each strategy costs."""

from dataclasses import asdict, replace
from typing import Any, cast

from probekit.core.console import progress, say
from probekit.core.digests import digest
from probekit.core.files import read_if_current, write_json
from probekit.core.resources import ResourceEstimate
from probekit.core.results import FORMAT_VERSION, SAMPLES, SOLUTIONS, VIEWER, withdraw_results, write_records
from probekit.core.vocabulary import PROBE_STRATEGIES, STRATEGIES
from probekit.data.problems import Problem, question_key
from probekit.data.sets import load_problems, sampled
from probekit.data.traces import read_traces
from probekit.monitoring.checks import is_training, open_probed_model
from probekit.solving.accuracy_cost import AccuracyCost, risk_by_coverage
from probekit.solving.base_job import SolveJob
from probekit.solving.options import SolveOptions
from probekit.solving.results import Losses, Rule, RulePerformance, SolveResults, StrategyComparison
from probekit.solving.risk import Threshold, count_losses, require_enough
from probekit.solving.sampling import SampleConfig, SampleFile
from probekit.solving.solver import Answers, Solver
from probekit.solving.viewer import view
from probekit.solving.voting import Decision, Sample, Strategy


class VoteJob(SolveJob):
    def __init__(self, options: SolveOptions) -> None:
        super().__init__(options)
        probe, generation, every = self._probe, self._generation, self._problems
        self._seed = generation.seed
        unlimited = replace(options.sets, limit=None)
        others = load_problems(options.calibration, unlimited, self._seed) if options.calibration else every
        self._rules = [options.stop] if options.stop else []
        self._held_out = self._hold_out(others) if options.risk else []
        if options.risk and not options.stop:
            self._rules = ["abandon", "settle", "abstain"][0 if probe else 1 :]
        if options.risk:
            require_enough(self._rules[0], len(self._held_out), options.risk, options.delta)
        if seen := sum(is_training(problem, probe) for problem in self._problems):
            self.note(f"The probe was trained on {seen} of these problems, so its figures here are optimistic.")
        self._setup = setup = SampleConfig(
            open_probed_model(options.loading, probe),
            probe,
            generation,
            options.batch_size,
            options.grader,
            options.confidence_measure,
            options.confidence_window,
        )
        self._file = self._calibration = SampleFile(setup, every, options.out / SAMPLES / "problems.jsonl")
        if options.calibration:
            self._calibration = SampleFile(setup, others, options.out / SAMPLES / "calibration.jsonl")
        self._solver = Solver(Strategy(options.strategy, options.keep), probe is not None, options.samples)

    def estimate(self) -> ResourceEstimate:
        asked, other = self._file.estimate(self._problems), self._calibration.estimate(self._held_out)
        return replace(asked, disk=asked.disk + other.disk, working=max(asked.working, other.working))

    def run(self) -> None:
        options, thresholds = self._options, dict[str, Threshold]()
        for rule in self._rules:
            found = self._solver.calibrate(rule, self._calibration, self._held_out, options.risk or 0, options.delta)
            thresholds[rule] = found
            if found.reason:
                outcome = "every answer is withheld" if rule == "abstain" else "nothing is stopped"
                self.note(f"No threshold for {rule}{f', so {outcome}' if options.stop else ''}: {found.reason}.")
        at = thresholds[options.stop].value if options.stop else None
        answers = self._solver.answer(self._file, self._problems, options.stop, at)
        if undecided := len(answers.file.undecided | self._calibration.undecided):
            self.note(f"{undecided} answer(s) could not be compared with their reference, and count as wrong.")
        results = self._results(answers, thresholds)
        withdraw_results(options.out)
        solutions = map(_solution, self._problems, answers.decisions, answers.samples)
        write_records(options.out / SOLUTIONS, solutions)
        write_json(options.out / VIEWER, self._views(answers), indent=None)  # slow, so the answers go first
        self.save(results)

    def _hold_out(self, others: list[Problem]) -> list[Problem]:
        """The calibration problems. Without a set of their own, they are a seeded half of the problems."""
        usable = [problem for problem in others if problem.answer and not is_training(problem, self._probe)]
        if not self._options.calibration:
            usable = sorted(usable, key=lambda problem: digest("calibration", self._seed, problem.problem_id))
            taken = {problem.problem_id for problem in usable[: len(usable) // 2]}
            self._problems = [problem for problem in others if problem.problem_id not in taken]
            usable = [problem for problem in others if problem.problem_id in taken]
        asked = {question_key(problem.question) for problem in self._problems}
        held_out = [problem for problem in usable if question_key(problem.question) not in asked]
        if not self._options.calibration:
            say(f"{len(held_out)} problems calibrate the rule, and the other {len(self._problems)} are answered.")
        elif left_out := len(others) - len(held_out):
            self.note(f"{left_out} calibration problem(s) lack a reference, trained the probe or are also asked.")
        return sampled(held_out, self._options.sets.limit, self._seed)

    def _results(self, answers: Answers, thresholds: dict[str, Threshold]) -> SolveResults:
        options = self._options
        graded = [index for index, problem in enumerate(self._problems) if problem.answer]
        if len(graded) < len(self._problems):
            self.note(f"{len(self._problems) - len(graded)} problem(s) have no reference, and are in no accuracy.")
        samples, decisions = [answers.samples[i] for i in graded], [answers.decisions[i] for i in graded]
        whole = bool(graded) and answers.whole
        accuracy_cost = AccuracyCost(len(graded), self._seed, samples if whole else None)
        simulations = self._solver.simulate(samples) if whole else []
        rules, full = list[Rule](), [each.full for each in simulations]
        for rule, threshold in thresholds.items():
            under = decisions if options.stop else [each.under(rule, threshold.value) for each in simulations]
            losses, trials = count_losses(rule, under, full) if whole else (None, None)
            here: RulePerformance | None = (
                {**accuracy_cost.of(under), "losses": losses, "trials": trials} if graded else None
            )
            calibration = cast(Losses, asdict(threshold))
            rules.append({"name": rule, "threshold": threshold.value, "calibration": calibration, "measured": here})
        compared = samples if whole else self._calibration.draw(self._held_out)
        return {
            **self._header(self._setup.model.name, _RECORDED, answers.decisions),
            "calibration_problems": len(self._held_out),
            "notes": self.notes,
            "chosen": accuracy_cost.of(decisions) if graded else None,
            "rules": rules,
            "comparison": self._comparison(compared, "problems" if whole else "calibration") if compared else None,
        }

    def _comparison(self, samples: list[list[Sample]], on: str) -> StrategyComparison:
        names = [name for name in STRATEGIES if self._probe or name not in PROBE_STRATEGIES]
        accuracy_cost = AccuracyCost(len(samples), self._seed, samples)
        return {
            "on": on,
            "problems": len(samples),
            "strategies": accuracy_cost.curves(samples, [Strategy(name, self._options.keep) for name in names]),
            "risk_by_coverage": risk_by_coverage(list(map(self._solver.strategy, samples)), self._probe is not None),
        }

    def _views(self, answers: Answers) -> dict[str, Any]:
        """The first right and the first other answers, in turn. Attributions that are on disk are used again."""
        options, file = self._options, answers.file
        pairs = zip(self._problems, answers.samples, strict=True)
        drawn = [name for problem, samples in pairs for name in file.names(problem, len(samples))]
        ranked = sorted((name for name in drawn if file.samples[name].tokens), key=lambda n: not file.samples[n].answer)
        kinds = [[name for name in ranked if file.samples[name].right == right] for right in (True, False)]
        names = [kind[place] for place in range(options.view) for kind in kinds if place < len(kind)][: options.view]
        traces = [trace for trace in read_traces(file.path) if trace.id in names]
        settings = options.ig_target, options.ig_steps, options.grader
        inputs, path = digest(settings, *(trace.to_line() for trace in traces)), options.out / VIEWER
        if earlier := read_if_current(path, inputs=inputs):
            return earlier
        views = []
        with progress("viewer", len(traces), "trace", quiet=not traces) as bar:
            for trace in traces:
                sample = file.samples[trace.id]
                views.append(view(self._setup.model, trace, sample, options.ig_target, options.ig_steps))
                bar.update()
        return {"format_version": FORMAT_VERSION, "inputs": inputs, "traces": views}


_RECORDED = (
    *("problems", "calibration", "limit", "strategy", "samples", "stop", "risk", "delta", "grader"),
    *("keep", "confidence_measure", "confidence_window"),
)


def _solution(problem: Problem, decision: Decision, samples: list[Sample]) -> dict[str, Any]:
    def judged(right: bool) -> bool | None:
        return right if problem.answer else None

    return {
        "problem_id": problem.problem_id,
        "question": problem.question,
        "answer": problem.answer,
        "prediction": decision.answer,
        "correct": judged(decision.right),
        **{name: getattr(decision, name) for name in ("tokens", "agreement", "assurance")},
        "samples": [
            {"prediction": each.answer, "correct": judged(each.right)}
            | {name: getattr(each, name) for name in ("group", "tokens", "score", "confidence")}
            for each in samples
        ],
    }
