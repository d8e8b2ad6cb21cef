"""`eval`: a model's metacognition, test by test."""

import gc
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pkgutil import resolve_name

from probekit.core.console import say, warn
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.resources import ResourceEstimate
from probekit.data.grading.accuracy import REFUSED
from probekit.data.options import joined_names
from probekit.data.prompts import Templates
from probekit.data.sets import load_problems
from probekit.engines.chat import CachedChatClient, estimate_replies
from probekit.engines.constrained import chat_client
from probekit.engines.graders import JUDGE_REPLIES, open_grader
from probekit.engines.registry import open_engine, open_second_engine
from probekit.engines.requests import GenerationConfig
from probekit.inference.monitoring.observer import ProbeObserver
from probekit.models.modes import ThinkingMode
from probekit.models.options import ModelOptions
from probekit.papers.evals import alignment
from probekit.papers.evals.folder import add_run, records_path
from probekit.papers.evals.options import EvalOptions
from probekit.papers.evals.registry import METACOGNITION_TESTS, TESTS
from probekit.papers.evals.results import CONSTRAINED, EvalRun, Grading
from probekit.papers.evals.scores import EvalResult
from probekit.papers.evals.setup import EvalSetup
from probekit.papers.loop.options import LOOP_RESPONSES
from probekit.papers.problems import content_digest
from probekit.papers.ratings import Ratings, read_ratings
from probekit.papers.replies import parsing_notes
from probekit.store.results import EVAL, RECORDS, REPLIES, ResultsJob

_MOST_TURNS = 5  # of one test, for each problem and sample


class EvalJob(ResultsJob):
    """The results are saved after each test, beside those of earlier tests and models."""

    name, kind = "eval", EVAL
    outputs = (REPLIES, RECORDS)

    def __init__(self, options: EvalOptions) -> None:
        super().__init__(options.out)
        self._options, self._tests = options, METACOGNITION_TESTS if options.test == "all" else (options.test,)
        self._problems = problems = load_problems(options.problems, options.sets, options.sampling.seed)
        self._ratings = Ratings(None, None, {})
        if "difficulty" in self._tests:
            self._ratings = read_ratings(problems, options.ratings)
        self._require_columns()
        models = [ModelOptions.of(options.keywords() | {"model": name}) for name in options.model]
        judging, judge = options.judging, None
        if options.rewrite == "judge" or any(TESTS[test].judge != "unused" for test in self._tests):
            judge = open_second_engine(judging.names, models[0], options.sampling.batch_size, options.remote)
        templates, replies = options.sampling.mode.templates, self.out / JUDGE_REPLIES
        self._grader = open_grader(
            options.grading, replies, templates, options.device, options.dtype, options.remote, judge
        )
        self._judge = judge
        self._setups = [self._setup(loading) for loading in models]

    def estimate(self) -> ResourceEstimate:
        """For the largest model, since one is in memory at a time."""
        turns = _MOST_TURNS * len(self._tests) + LOOP_RESPONSES * self._options.loop
        replies, needs = len(self._problems) * self._options.sampling.samples * turns, []
        for setup in self._setups:
            engines = dict.fromkeys(client.engine for client in (setup.subject, setup.judge) if client)
            need = estimate_replies(engines, self._problems, setup.subject.generation, replies)
            counted = self._judge in engines  # the grader's judge is that one, if there is one
            needs.append(replace(need, weights=need.weights + (0 if counted else self._grader.weight_bytes())))
        return replace(max(needs, key=lambda each: each.weights + each.working), disk=max(each.disk for each in needs))

    def lock(self) -> AbstractContextManager[object]:
        """The server is asked first, so that a refusal leaves no folder behind."""
        setups, server = self._setups, self._options.remote.server
        if server and len({each.subject.engine.settings()["server_model"] for each in setups}) < len(setups):
            raise ProbekitError(f"{server} runs one model, and not each of these. Run each on its own server.")
        return super().lock()

    def run(self) -> None:
        while self._setups:
            for test in self._tests:
                self._run_eval(self._setups[0], test)
            self._setups.pop(0).subject.engine.unload()
            gc.collect()  # its weights make room for the next model's

    def close(self) -> None:
        self._grader.unload()
        if self._judge:
            self._judge.unload()
        for setup in self._setups:
            setup.subject.engine.unload()

    def _require_columns(self) -> None:
        options, problems, name = self._options, self._problems, joined_names(self._options.problems)
        needs_answers = options.test != "all" and TESTS[options.test].needs_answers
        if needs_answers and not any(problem.answer for problem in problems):
            raise ProbekitError(f"{options.test} needs reference answers. Name their column with --answer-column.")
        if options.test == "win-rate" and not alignment.rival_replies(problems, options.rival_column):
            raise ProbekitError(f"{name} has no replies to compare with. Name their column with --rival-column.")
        if options.test == "judging" and not alignment.known_pairs(problems):
            raise ProbekitError(
                f"{name} has no pairs to judge. Give each request a better reply in the column `chosen`, and a worse "
                "one in `rejected`, both as plain text."
            )
        if options.test == "difficulty" and not self._ratings.by_problem:
            raise ProbekitError(
                f"{name} has no ratings. Name their column with --difficulty-column, or use a rated set "
                "such as math500 or builtin."
            )

    def _setup(self, loading: ModelOptions) -> EvalSetup:
        options, path, constrain = self._options, self.out / REPLIES, self._options.judging.constrain
        engine, judge = open_engine(options, loading), self._judge
        is_on_server = engine.is_remote or options.judging.judge_server
        if judge and options.judging.judge == engine.checkpoint.name and not (is_on_server or options.revision):
            judge = engine
        if engine.fills_memory:
            engine.reserve(max(self._grader.weight_bytes(), judge.memory([]).weights if judge else 0))
        generation = GenerationConfig.of(options.sampling)
        unbudgeted = replace(generation.sampling, thinking_budget=None)
        mode = ThinkingMode(options.judge_thinking)
        judging = replace(generation, sampling=unbudgeted, system=None, template=None, mode=mode)
        observed = engine.with_observer(ProbeObserver(None, engine.checkpoint, confidences="required"))
        return EvalSetup(
            options,
            self._problems,
            self._ratings,
            Templates(options.sampling.mode.templates),
            self._grader,
            subject=chat_client(engine, generation, path, constrain),
            with_confidence=CachedChatClient(observed, generation, path),
            judge=chat_client(judge, judging, path, constrain) if judge else None,
        )

    def _run_eval(self, setup: EvalSetup, test: str) -> None:
        """Run one test, and put it in the place of any earlier run of it on this model."""
        options, mode = self._options, self._options.sampling.mode
        name = options.remote.server_model or "@".join(filter(None, [setup.subject.name, options.revision]))
        name += CONSTRAINED * options.judging.constrain
        if mode.thinking:
            name += f" (thinking: {' '.join(filter(None, [mode.thinking, mode.priority]))})"
        if mode.thinking_budget:
            name += f" (thinking budget: {mode.thinking_budget})"
        say(f"{test}: {name}")
        result = EvalResult(options.sampling.seed, self._grader)
        clients = [client for client in (setup.subject, setup.with_confidence, setup.judge) if client]
        for client in clients:
            client.refused.clear()
        resolve_name(TESTS[test].function)(setup, result)
        result.note_count(sum(len(client.refused) for client in clients), REFUSED)
        result.notes += parsing_notes(result.replies, options.judging.constrain)
        graded = TESTS[test].needs_answers or (test == "solvability" and "solutions" in result.details)
        if graded:
            result.notes.extend(self._grader.notes)
        if setup.templates.replaced:
            result.notes.append(f"These prompts are your own: {', '.join(setup.templates.replaced)}.")
        judge = (options.judging.judge_server_model or setup.judge.name) if setup.judge else None
        if judge and options.judge_thinking:
            judge += f" (thinking: {options.judge_thinking})"
        found: EvalRun = {
            **result.scores(),
            "records": records_path(name, test),
            "set": joined_names(options.problems),
            "problems": len(setup.problems),
            "problems_digest": digest(*sorted(problem.problem_id for problem in setup.problems)),
            "content_digest": content_digest(setup.problems),
            "model_digest": digest(setup.subject.engine.fingerprint()["weights"]),
            "judge": judge,
            "sampling": asdict(setup.subject.generation),
        }
        if test == "win-rate":
            rivals = alignment.rival_replies(setup.problems, options.rival_column)
            found["rivals_digest"] = digest(*(text for _, text in sorted(rivals.items())))
        if graded:
            grader, tolerance = self._grader, options.grading.tolerance
            found["grading"] = Grading(
                grader=grader.name, tolerance=tolerance, judge=options.judging.judge, identity=grader.identity
            )
        if found["reason"]:
            warn(f"{test}: {found['reason']}")
        self.save(add_run(self.out, name, test, found, result.records, options.sampling.seed))
