"""`eval`: a model's metacognition, test by test."""

import gc
import re
from dataclasses import asdict, replace
from typing import Any

import probekit
from probekit.analysis.confidence import Thresholds
from probekit.commands.asking import admit_asking, asking_of, loop_rules, server_generator
from probekit.commands.generate import read_problems
from probekit.commands.options import EvalOptions
from probekit.commands.report import report
from probekit.commands.schema import command
from probekit.commands.second import second_generator
from probekit.core.console import say, warn
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.results import EVAL, RECORDS, REPLIES, earlier_results, write_records, write_results, writing_results
from probekit.core.vocabulary import METACOGNITION_TESTS
from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.ratings import Ratings, read_ratings
from probekit.evals.alignment import rival_reply
from probekit.evals.context import EvalContext, EvalResult
from probekit.evals.suite import JUDGED, TESTS
from probekit.generation.chat import CachedChatClient
from probekit.generation.interface import Generator
from probekit.generation.modes import ThinkingMode
from probekit.generation.pool import PoolGenerator
from probekit.generation.server import ConfidenceServer
from probekit.models.model import Model
from probekit.monitoring.generator import MonitoredGenerator
from probekit.reporting.summary import Results
from probekit.runtime.workers import InProcess

_NEED_ANSWERS = ("confidence", "decomposition", "flexibility", "accuracy")
_MOST_TURNS = 5  # of one test, for each problem and sample


@command(EvalOptions)
def eval(options: EvalOptions) -> dict[str, Any]:
    """Run a test on each model, and return the results.

    `out` gets `replies.jsonl`, `records/`, `results.json`, `report.html` and `figures/`. Earlier tests and models
    in it stay, and replies that it holds are not drawn again. A dry run returns its estimate.
    """
    earlier_results(options.out, EVAL)
    tests = METACOGNITION_TESTS if options.test == "all" else (options.test,)
    problems = read_problems(options)
    if options.test in _NEED_ANSWERS and not any(problem.answer for problem in problems):
        raise ProbekitError(f"{options.test} needs reference answers. Name their column with --answer-column.")
    if options.test == "win-rate" and not any(rival_reply(problem, options.rival_column) for problem in problems):
        raise ProbekitError(
            f"{options.problems} has no replies to compare with. Name their column with --rival-column."
        )
    ratings = _ratings(options, problems) if "difficulty" in tests else Ratings(None, None, {})
    judged = options.rewrite == "judge" or not JUDGED.isdisjoint(tests)
    judge = second_generator(options, "judge", options.device) if judged else None
    contexts = [_context(options, name, problems, ratings, judge) for name in options.model]
    replies = len(problems) * options.samples * (_MOST_TURNS * len(tests) + 32 * options.loop)
    estimates = [
        admit_asking("eval", _generators(context), problems, context.subject.generation, replies, options.out)
        for context in contexts
    ]
    if options.dry_run:
        return {name: max(each[name] for each in estimates) for name in estimates[0]}
    if options.server and len({context.subject.generator.settings()["server_model"] for context in contexts}) < len(
        contexts
    ):
        raise ProbekitError(f"{options.server} runs one model, and not each of these. Run each on its own server.")
    with writing_results(options.out, EVAL):
        while contexts:
            for test in tests:
                results = run_eval(options, contexts[0], test)
            del contexts[0]
            gc.collect()  # its weights make room for the next model's
    say(f"Wrote {report(options.out)}")
    return Results(results, options.out)


def _ratings(options: EvalOptions, problems: list[Problem]) -> Ratings:
    ratings = read_ratings(problems, options.difficulty_column, options.difficulty_bounds)
    if options.test == "difficulty" and not ratings.by_problem:
        raise ProbekitError(
            f"{options.problems} has no ratings. Name their column with --difficulty-column, or use a rated set "
            "such as math500 or builtin."
        )
    return ratings


def _context(
    options: EvalOptions, name: str, problems: list[Problem], ratings: Ratings, judge: Generator | None
) -> EvalContext:
    generation, templates, path = asking_of(options), Templates(options.templates), options.out / REPLIES
    model = None if options.server else Model(name, options.revision, options.device, options.dtype)
    plain: Generator
    watched: Generator
    if model:
        plain = PoolGenerator(InProcess(model), options.batch_size)
        watched = MonitoredGenerator(model, None, options.batch_size)
    else:
        plain = server_generator(options, name)
        watched = server_generator(options, plain.checkpoint, ConfidenceServer)
    if model and judge and options.judge == name and not (options.judge_server or options.revision):
        judge = plain
    return EvalContext(
        problems,
        CachedChatClient(plain, generation, path),
        templates,
        CachedChatClient(judge, replace(generation, system=None, mode=ThinkingMode()), path) if judge else None,
        CachedChatClient(watched, generation, path),
        model,
        ratings,
        options.grader,
        own_solutions=options.solutions == "own",
        judge_rewrites=options.rewrite == "judge",
        loop=loop_rules(options, templates, generation, options.grader) if options.loop else None,
        rival_column=options.rival_column,
        window=options.confidence_window,
        thresholds=Thresholds(options.confidence_high, options.confidence_low, options.confidence_change),
    )


def _generators(context: EvalContext) -> list[Generator]:
    return list(dict.fromkeys(client.generator for client in (context.subject, context.judge) if client))


def run_eval(options: EvalOptions, context: EvalContext, test: str) -> dict[str, Any]:
    """Run one test, and put it in the place of any earlier run of it on this model."""
    name = options.server_model or context.subject.name + (f"@{options.revision}" if options.revision else "")
    name += f" (thinking: {' '.join(filter(None, [options.thinking, options.priority]))})" if options.thinking else ""
    say(f"{test}: {name}")
    result = EvalResult(context.seed)
    TESTS[test](context, result)
    if context.templates.replaced:
        result.notes.append(f"These prompts are your own: {', '.join(context.templates.replaced)}.")
    folder = re.sub(r"[^\w.]+", "-", name)[-60:].strip("-.") + f"-{digest(name)[:6]}"
    found: dict[str, Any] = result.results() | {
        "records": f"{RECORDS}/{folder}/{test}.jsonl",
        "set": options.problems,
        "problems": len(context.problems),
        "problems_digest": digest(*sorted(problem.problem_id for problem in context.problems)),
        "judge": context.judge and context.judge.name,
        "sampling": asdict(context.subject.generation),
    }
    if found["reason"]:
        warn(f"{test}: {found['reason']}")
    models = (earlier_results(options.out, EVAL) or {}).get("models", {})
    models.setdefault(name, {})[test] = found
    write_records(options.out / found["records"], result.records)
    return write_results(options.out, EVAL, {"probekit": probekit.__version__, "models": models})
