"""`solve --strategy loop`: the loop and its variants on each problem."""

from dataclasses import replace
from functools import partial

from probekit.core.errors import ProbekitError
from probekit.core.resources import ResourceEstimate
from probekit.data.grading.accuracy import REFUSED, UNJUDGED
from probekit.data.prompts import Templates
from probekit.engines.chat import estimate_replies
from probekit.engines.constrained import chat_client
from probekit.engines.kinds.local import LocalEngine
from probekit.inference.monitoring.checks import prefer_set_systems
from probekit.inference.solving.accuracy_cost import as_performance
from probekit.inference.solving.job import RECORDED, SolveJob
from probekit.inference.solving.results import Threshold
from probekit.inference.solving.stopping import require_enough
from probekit.papers.loop.comparison import checkers, compared_rows, served, variant_counts
from probekit.papers.loop.dialogue import Attempt, converse, loop_config, run_loop
from probekit.papers.loop.gate import LIKE, ProbeGate
from probekit.papers.loop.options import SolveOrLoopOptions
from probekit.papers.loop.results import PLAIN_LOOP, LoopMetrics, LoopResults
from probekit.papers.replies import parsing_notes
from probekit.store.results import REPLIES, SAMPLES, VIEWER

_BEST_SCORED = "loop with the probe, best score stands"


class LoopJob(SolveJob):
    recorded = (*RECORDED, "passes", "failures", "ablations", "trust", "risk", "delta", "calibration")
    _options: SolveOrLoopOptions

    def __init__(self, options: SolveOrLoopOptions) -> None:
        super().__init__(options)
        if (self._generation.prefill or self._generation.sampling.stop_at) and not options.transfer:
            raise ProbekitError(
                "The probe's traces had a prefill or stop strings, which the loop's turns cannot have. Choose a vote "
                "as --strategy, train a probe without them, or pass --transfer."
            )
        if self._generation.sampling.stop_at:
            self.note("The probe's traces ended at stop strings, and the loop's solutions do not.")
        if options.risk:
            self._held_out = self._hold_out()
            require_enough(LIKE, len(self._held_out), options.risk, options.delta, "the loop's gate")
            self._generation = prefer_set_systems(self._generation, options.sampling.prompting, self._held_out)
        self._note_left_out("--ablations" if options.ablations else None)
        sampling = replace(self._generation.sampling, stop_at=())
        self._generation = replace(self._generation, sampling=sampling, prefill="")
        probe, templates = self._probe, Templates(options.sampling.mode.templates)
        self._config = config = loop_config(options.loop, templates, self._generation, self._grader)
        self._require_as_trained([*self._problems, *self._held_out])
        engine, model = self._engine, self._model
        is_apart = engine.is_remote or engine.fills_memory  # so the probe needs a copy of the weights
        self._engines = [engine, LocalEngine(model, options.batch_size)] if model and is_apart else [engine]
        if engine.fills_memory:
            engine.reserve(self._grader.weight_bytes() + (model.weight_bytes if model else 0))
        replies, constrain = options.out / SAMPLES / REPLIES, options.grading.judging.constrain
        self._client = chat_client(engine, self._generation, replies, constrain)
        self._gate = ProbeGate(model, probe, self._client, options.trust, self._cache) if model and probe else None
        self._variants = {"loop with the probe": replace(config, trusts=self._gate)} if self._gate else {}
        self._variants[PLAIN_LOOP] = config
        self._variants |= {f"loop, {name}": replace(config, ablation=name) for name in options.ablations}

    def estimate(self) -> ResourceEstimate:
        turns = -(-self._config.budget // self._generation.sampling.max_new_tokens)
        replies = len(self._problems) * (turns * len(self._variants) + max(turns, self._options.samples))
        replies += len(self._held_out) * turns
        estimate = estimate_replies(self._engines, [*self._problems, *self._held_out], self._generation, replies)
        return replace(estimate, weights=estimate.weights + self._grader.weight_bytes())

    def run(self) -> None:
        options, calibrated = self._options, self._calibrate()
        attempts = {
            name: converse(self._client, [run_loop(problem, config) for problem in self._problems])
            for name, config in self._variants.items()
        }
        answers = next(iter(attempts.values()))
        best = {_BEST_SCORED: [self._gate.best(each, self._grader) for each in answers]} if self._gate else {}
        ids = served(self._client, self._set.measurable(self._problems), self._grader, options.samples)
        measured = {
            name: [a for a in variant if a.problem.problem_id in ids] for name, variant in (attempts | best).items()
        }
        rows = compared_rows(self._client, measured, self._grader, options.samples, self._seed)
        compared = checkers(measured[PLAIN_LOOP], self._gate, self._grader, self._seed)
        solutions = list(map(self._record, answers))
        for index, solution in enumerate(solutions):
            solution["variants"] = {
                name: self._record(variant[index]) | {"steps": variant[index].steps}
                for name, variant in attempts.items()
            }
        self._note_any(rows[0]["accuracy"].get("unjudged", 0) if rows else 0, UNJUDGED)
        self._note_any(len(self._client.refused), REFUSED)
        if not any(each.answer for each in answers):
            self.note("Nothing could be scored, since no reply gave an answer.")
        if replaced := self._config.templates.replaced:
            self.note(f"These prompts are your own: {', '.join(replaced)}.")
        chosen = as_performance(rows[0]["accuracy"], rows[0]["tokens"]) if rows else None
        constrain = options.grading.judging.constrain
        variants = {name: variant_counts(variant, ids, self._grader) for name, variant in attempts.items()}
        by_role = {role: counts for role, counts in variants[PLAIN_LOOP]["replies"].items() if role != "plan"}
        for note in parsing_notes(by_role, constrain):
            self.note(note)
        totals = self._totals(
            self._client.name, answers, len(ids), chosen, token_budget=self._config.budget, constrain=constrain
        )
        loop: LoopMetrics = {"rows": rows, "variants": variants, "checkers": compared}
        if calibrated:
            loop["gate"] = calibrated
        self.save_with(partial(self._write_solutions, solutions), LoopResults(**totals, loop=loop), ())
        (self.out / VIEWER).unlink(missing_ok=True)

    def _calibrate(self) -> Threshold | None:
        risk = self._options.risk
        if not (self._gate and risk):
            return None
        attempts = converse(self._client, [run_loop(problem, self._config) for problem in self._held_out])
        threshold = self._gate.calibrate(attempts, self._grader, risk, self._options.delta)
        if threshold["reason"]:
            self.note(f"No threshold for the loop's gate, so every solution is verified: {threshold['reason']}.")
        return threshold

    def _record(self, attempt: Attempt) -> dict[str, object]:
        scores = self._gate.scores if self._gate else {}
        return {
            "prediction": attempt.answer,
            "correct": attempt.is_right(self._grader),
            "score": attempt.solution and scores.get(attempt.solution.id),
            **{name: getattr(attempt, name) for name in ("outcome", "tokens", "difficulty")},
        }
