"""From the name of a set to its problems."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.data.builtin import builtin_problems
from probekit.data.chats import WORKED, plain_rows, whole_question
from probekit.data.columns import Columns, headings
from probekit.data.hub import NAMED, hub_rows, is_laid_out_for_the_hub
from probekit.data.layouts import Announcer, flattened, take_problem
from probekit.data.memory import MemoryTable
from probekit.data.options import SetOptions, joined_names
from probekit.data.paths import SUFFIXES, is_glob, uncompressed
from probekit.data.problems import Problem, question_hash, sample_ids
from probekit.data.references import final_reference, is_missing
from probekit.data.rows import Row, fold
from probekit.data.tables import read_rows, text_rows
from probekit.data.traces import FIELDS

Set = str | MemoryTable
_RESERVED = (*FIELDS, "score", "extracted_answer")
_SOLUTIONS = ("solution", "rationale", "r1_solution_1")
_GENERIC = {"train", "test", "validation", "valid", "val", "dev", "eval", "data", "problems", "traces"}


def load_problems(source: Set | tuple[Set, ...], options: SetOptions = SetOptions(), seed: int = 0) -> list[Problem]:
    """The problems of files, Hub data sets, named sets or tables, each once."""
    sources = source if isinstance(source, tuple) else (source,)
    if (split := _builtin_split(sources[0])) and not sources[1:]:
        problems = builtin_problems(split)
    else:
        given = chain.from_iterable(_rows(each, options.question_column) for each in sources)
        rows = flattened(given, (options.question_column, options.answer_column), as_problems=True)
        problems = _distinct(plain_rows(rows, WORKED, options.question_column), options, seed)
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
    if not (problems := _distinct(text_rows(path), SetOptions(), seed, quiet=True)):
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


def _rows(source: str | MemoryTable, question_column: str | None) -> Iterator[Row]:
    if isinstance(source, MemoryTable):
        return read_rows(source, ())
    if split := _builtin_split(source):
        cells = ({"question": each.question, "answer": each.answer, **each.extra} for each in builtin_problems(split))
        return (Row(source, each) for each in cells)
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


def _distinct(rows: Iterator[Row], options: SetOptions, seed: int, quiet: bool = False) -> list[Problem]:
    by_text: dict[str, Problem] = {}
    ids: set[str] = set()
    repeats, unanswered, announce = [], [], Announcer(quiet)
    for row in (each for each in rows if each.cells):
        columns = Columns(row, exact=row.cells.get("format_version") == 1)
        problem = _problem(columns, options, seed)
        announce(columns)
        key = question_hash(whole_question(problem.question, problem.extra.get("history")))
        if key in by_text:
            repeats.append((row.where, by_text[key].answer != problem.answer))
            continue
        if problem.problem_id in ids:
            raise row.error(
                f"the problem_id {problem.problem_id!r} already names another question. "
                "Make it unique, or remove the column."
            )
        by_text[key] = problem
        unanswered += [] if problem.answer else [row.where]
        ids.add(problem.problem_id)
    if repeats:
        conflicts = sum(differs for _, differs in repeats)
        warn(
            f"left out {len(repeats)} repeated problem(s), the first at {repeats[0][0]}."
            + (f" {conflicts} had another answer than the one kept." if conflicts else "")
        )
    if 0 < len(unanswered) < len(by_text):
        warn(f"{len(unanswered)} of {len(by_text)} problems have no reference answer, the first at {unanswered[0]}.")
    return list(by_text.values())


def _problem(columns: Columns, options: SetOptions, seed: int) -> Problem:
    asked, row = take_problem(columns, options, seed), columns.row
    answer = asked.answer
    columns.rest |= {name: cell for name, cell in row.cells.items() if fold(name) == "solution"}
    worked = [columns.peek(name) for name in _SOLUTIONS]
    worked += [answer] if answer and ("####" in answer or "\n" in answer.strip()) else []
    solution = next((re.sub("<<[^<>]*>>", "", each).strip() for each in worked if isinstance(each, str) and each), None)
    reference = None if is_missing(answer) else final_reference(answer or "") or None
    return Problem(asked.problem_id, asked.question, reference, asked.choices, columns.passed_on(_RESERVED), solution)
