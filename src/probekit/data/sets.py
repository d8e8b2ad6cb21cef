"""From the name of a set to its problems."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.data.builtin import builtin_problems
from probekit.data.chats import WORKED, plain_rows
from probekit.data.columns import Columns, headings
from probekit.data.context import NO_CONTEXT, cell_text, is_usual_context
from probekit.data.hub import NAMED, hub_rows, is_laid_out_for_the_hub
from probekit.data.layouts import Announcer, Asked, ProblemIds, flattened, take_problem
from probekit.data.memory import MemoryTable
from probekit.data.options import SetOptions, joined_names
from probekit.data.own_results import without_own_results
from probekit.data.paths import SUFFIXES, is_glob, uncompressed
from probekit.data.problems import Problem, sample_ids
from probekit.data.prompts import named_columns
from probekit.data.records import Record, fold
from probekit.data.references import final_reference, is_missing
from probekit.data.tables import read_rows, text_rows
from probekit.data.traces import FIELDS, FORMAT_VERSION

Set = str | MemoryTable
_RESERVED = (*FIELDS, "score", "extracted_answer")
_SOLUTIONS = ("solution", "rationale", "r1_solution_1")
_NOT_CONTEXT = re.compile(  # by folded name: columns that give the answer away, or that describe the row
    "solution|expla|rational|reason|answer|alias|response|reply|output|completion|generat|predict|chosen|rejected|"
    "step|formula|equation|support|hint|messages|conversation|source|meta|info|categor|domain|topic|subject|tag|type"
)
_GENERIC = {"train", "test", "validation", "valid", "val", "dev", "eval", "data", "problems", "traces"}


def load_problems(source: Set | tuple[Set, ...], options: SetOptions = SetOptions(), seed: int = 0) -> list[Problem]:
    """The problems of files, Hub data sets, named sets or tables, each once."""
    sources = source if isinstance(source, tuple) else (source,)
    if (split := _builtin_split(sources[0])) and not (sources[1:] or options.context_column):
        problems = builtin_problems(split)
        for template in (options.prompting.system, options.prompting.prompt_template):
            named_columns(template, problems[0].extra)
    else:
        given = chain.from_iterable(_rows(each, options.question_column) for each in sources)
        rows = plain_rows(flattened(given, options.named, as_problems=True), WORKED, options.question_column)
        problems = _distinct(rows if options.answer_column else without_own_results(rows), options, seed)
    if not problems:
        raise ProbekitError(f"{joined_names(sources)} holds no problems. Each needs at least a question.")
    return sampled(problems, options.limit, seed)


def _builtin_split(source: Set) -> str | None:
    name, _, split = str(source).partition(":")
    return split or "train" if name.lower() == "builtin" else None


def load_prompts(source: str | MemoryTable, options: SetOptions, seed: int) -> list[Problem]:
    """A set, or a text file with a prompt on each line."""
    path = Path(str(source)).expanduser()
    if path.suffix.lower() != ".txt" or not path.is_file():
        return load_problems(source, options, seed)
    if not (problems := _distinct(text_rows(path), SetOptions(prompting=options.prompting), seed, quiet=True)):
        raise ProbekitError(f"{source} holds no prompts. Put one on each line.")
    return sampled(problems, options.limit, seed)


def sampled(problems: list[Problem], limit: int | None, seed: int) -> list[Problem]:
    if limit is None:
        return problems
    kept = sample_ids((problem.problem_id for problem in problems), limit, seed)
    return [problem for problem in problems if problem.problem_id in kept]


def set_names(sources: Sequence[object]) -> list[str]:
    """A short name for each source, distinct from the others and safe in a file name."""
    options = [_short_and_long_name(str(source)) for source in sources]
    shorts = [short.lower() for short, _ in options]
    names: list[str] = []
    for short, long in options:
        name = stem = long if shorts.count(short.lower()) > 1 else short
        count = 1
        while name.lower() in map(str.lower, names):  # some file systems ignore case
            count += 1
            name = f"{stem}-{count}"
        names.append(name)
    return names


def _short_and_long_name(source: str) -> tuple[str, str]:
    path = uncompressed(Path(source))
    stem = path.stem if path.suffix.lower() in (*SUFFIXES, ".zarr") else path.name
    long = f"{path.parent.name}-{stem}"
    names = (long if stem.lower() in _GENERIC else stem, long)
    short, long = (re.sub(r"[^\w.]+", "-", name).strip("-.")[:80] or "set" for name in names)
    return short, long


def _rows(source: str | MemoryTable, question_column: str | None) -> Iterator[Record]:
    if isinstance(source, MemoryTable):
        return read_rows(source, ())
    if split := _builtin_split(source):
        cells = ({"question": each.question, "answer": each.answer, **each.extra} for each in builtin_problems(split))
        return (Record(source, each) for each in cells)
    path = Path(source).expanduser()
    is_shards = path.is_dir() and path.name and source.lower() not in NAMED and not is_laid_out_for_the_hub(path)
    if path.is_file() or is_glob(path) or is_shards:
        return read_rows(path, headings(question_column))
    name = source.partition(":")[0]
    folder = Path(name).expanduser()
    like_a_file = re.fullmatch(r"\.[A-Za-z]{2,7}", folder.suffix) or folder.parent.is_dir()
    on_the_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not like_a_file
    if name.lower() in NAMED or (name and folder.is_dir()) or on_the_hub:
        return hub_rows(source)
    raise ProbekitError(
        f"{source}: file not found. Give the path of a file, a Hub data set (owner/name), "
        f"or one of: builtin, {', '.join(NAMED)}."
    )


def _distinct(rows: Iterator[Record], options: SetOptions, seed: int, quiet: bool = False) -> list[Problem]:
    """A repeat gives the model the same to read as an earlier row, and has the same reference."""
    by_identity: dict[str, Problem] = {}
    by_prompt: dict[str, Problem] = {}
    ids, taken = ProblemIds(options.prompting), set[str]()
    repeats, conflicts, unanswered, announce = [], [], [], Announcer(quiet)
    for row in (each for each in rows if each.cells):
        columns = Columns(row, exact=row.cells.get("format_version") in range(1, FORMAT_VERSION + 1))
        asked = take_problem(columns, options, seed)
        problem = _problem(columns, asked)
        announce(columns)
        identity, earlier = (
            ids.identity(asked, problem.extra),
            by_prompt.setdefault(ids.prompt(asked, problem.extra), problem),
        )
        is_repeat = identity in by_identity
        if earlier is not problem and not (is_repeat and problem.answer) and NO_CONTEXT not in options.named:
            _require_no_unread_text(row, problem, earlier)
        if is_repeat:
            repeats.append(row.where)
            continue
        problem = by_identity[identity] = replace(problem, problem_id=ids.of(asked, identity))
        if problem.problem_id in taken:
            raise row.error(
                f"the problem_id {problem.problem_id!r} already names another question, or one with another answer. "
                "Make it unique, or remove the column."
            )
        conflicts += [] if earlier.answer == problem.answer else [row.where]
        unanswered += [] if problem.answer else [row.where]
        taken.add(problem.problem_id)
    if repeats:
        warn(f"left out {len(repeats)} repeated problem(s), the first at {repeats[0]}.")
    if conflicts:
        warn(
            f"{len(conflicts)} question(s) come again with another answer, the first at {conflicts[0]}. Both are kept."
        )
    if 0 < len(unanswered) < len(by_identity):
        warn(
            f"{len(unanswered)} of {len(by_identity)} problems have no reference answer, the first at {unanswered[0]}."
        )
    return list(by_identity.values())


def _require_no_unread_text(row: Record, problem: Problem, earlier: Problem) -> None:
    """If one question has several answers, or none, then a text that differs between its rows is what it is about."""
    for name, cell in problem.extra.items():
        text = cell_text(cell)
        may_be_context = is_usual_context(name) or (len(text.split()) > 3 and not _NOT_CONTEXT.search(fold(name)))
        if may_be_context and text and text != cell_text(earlier.extra.get(name)):
            raise row.error(
                f"an earlier row asks the same question, with another text in {name!r}, which the model would not "
                f"read. Put that before the question with --context-column {name}, or ask without it by "
                f"--context-column {NO_CONTEXT}."
            )


def _problem(columns: Columns, asked: Asked) -> Problem:
    answer = asked.answer
    columns.rest |= {name: cell for name, cell in columns.row.cells.items() if fold(name) == "solution"}
    worked = [columns.peek(name) for name in _SOLUTIONS]
    worked += [answer] if answer and ("####" in answer or "\n" in answer.strip()) else []
    solution = next((re.sub("<<[^<>]*>>", "", each).strip() for each in worked if isinstance(each, str) and each), None)
    reference = None if is_missing(answer) else final_reference(answer or "") or None
    return Problem(asked.problem_id, asked.question, reference, asked.choices, columns.passed_on(_RESERVED), solution)
