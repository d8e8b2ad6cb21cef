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
from probekit.console import say, warn
from probekit.data.problems import Problem, digest
from probekit.data.prompts import Templates
from probekit.data.ratings import Ratings, read_ratings
from probekit.errors import ProbekitError
from probekit.generation.interface import Generator
from probekit.generation.modes import Mode
from probekit.generation.pool import PoolGenerator
from probekit.generation.server import ConfidenceServer
from probekit.generation.speaker import Speaker
from probekit.metaeval.alignment import rival_reply
from probekit.metaeval.sheet import Exam, Sheet
from probekit.metaeval.suite import JUDGED, TESTS
from probekit.models.model import Model
from probekit.models.workers import InProcess
from probekit.monitoring.watching import WatchedGenerator
from probekit.reporting.summary import Results
from probekit.results import EVAL, RECORDS, REPLIES, earlier_results, write_records, write_results, writing_results
from probekit.vocabulary import METACOGNITION_TESTS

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
    exams = [_exam(options, name, problems, ratings, judge) for name in options.model]
    replies = len(problems) * options.samples * (_MOST_TURNS * len(tests) + 32 * options.loop)
    estimates = [
        admit_asking("eval", _generators(exam), problems, exam.subject.asking, replies, options.out) for exam in exams
    ]
    if options.dry_run:
        return {name: max(each[name] for each in estimates) for name in estimates[0]}
    if options.server and len({exam.subject.generator.settings()["server_model"] for exam in exams}) < len(exams):
        raise ProbekitError(f"{options.server} runs one model, and not each of these. Run each on its own server.")
    with writing_results(options.out, EVAL):
        while exams:
            for test in tests:
                results = _sit(options, exams[0], test)
            del exams[0]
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


def _exam(options: EvalOptions, name: str, problems: list[Problem], ratings: Ratings, judge: Generator | None) -> Exam:
    asking, templates, path = asking_of(options), Templates(options.templates), options.out / REPLIES
    model = None if options.server else Model(name, options.revision, options.device, options.dtype)
    plain: Generator
    watched: Generator
    if model:
        plain = PoolGenerator(InProcess(model), options.batch_size)
        watched = WatchedGenerator(model, None, options.batch_size)
    else:
        plain = server_generator(options, name)
        watched = server_generator(options, plain.checkpoint, ConfidenceServer)
    if model and judge and options.judge == name and not (options.judge_server or options.revision):
        judge = plain
    return Exam(
        problems,
        Speaker(plain, asking, path),
        templates,
        Speaker(judge, replace(asking, system=None, mode=Mode()), path) if judge else None,
        Speaker(watched, asking, path),
        model,
        ratings,
        options.grader,
        own_solutions=options.solutions == "own",
        judge_rewrites=options.rewrite == "judge",
        loop=loop_rules(options, templates, asking, options.grader) if options.loop else None,
        rival_column=options.rival_column,
        window=options.confidence_window,
        thresholds=Thresholds(options.confidence_high, options.confidence_low, options.confidence_change),
    )


def _generators(exam: Exam) -> list[Generator]:
    return list(dict.fromkeys(speaker.generator for speaker in (exam.subject, exam.judge) if speaker))


def _sit(options: EvalOptions, exam: Exam, test: str) -> dict[str, Any]:
    """Run one test, and put it in the place of any earlier run of it on this model."""
    name = options.server_model or exam.subject.name + (f"@{options.revision}" if options.revision else "")
    name += f" (thinking: {' '.join(filter(None, [options.thinking, options.priority]))})" if options.thinking else ""
    say(f"{test}: {name}")
    sheet = Sheet(exam.seed)
    TESTS[test](exam, sheet)
    if exam.templates.replaced:
        sheet.notes.append(f"These prompts are your own: {', '.join(exam.templates.replaced)}.")
    folder = re.sub(r"[^\w.]+", "-", name)[-60:].strip("-.") + f"-{digest(name)[:6]}"
    found: dict[str, Any] = sheet.results() | {
        "records": f"{RECORDS}/{folder}/{test}.jsonl",
        "set": options.problems,
        "problems": len(exam.problems),
        "problems_digest": digest(*sorted(problem.problem_id for problem in exam.problems)),
        "judge": exam.judge and exam.judge.name,
        "sampling": asdict(exam.subject.asking),
    }
    if found["reason"]:
        warn(f"{test}: {found['reason']}")
    models = (earlier_results(options.out, EVAL) or {}).get("models", {})
    models.setdefault(name, {})[test] = found
    write_records(options.out / found["records"], sheet.records)
    return write_results(options.out, EVAL, {"probekit": probekit.__version__, "models": models})
