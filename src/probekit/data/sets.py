"""From the name of a set to its problems."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.data.adapters.base import ReadSettings
from probekit.data.adapters.named_sets import NAMED
from probekit.data.builtin import builtin_problems
from probekit.data.columns import Columns
from probekit.data.context import NO_CONTEXT, cell_text, is_usual_context
from probekit.data.hub import hub_records, is_laid_out_for_the_hub
from probekit.data.ids import ProblemIds, problem_digest, prompt_digest
from probekit.data.memory import MemoryTable
from probekit.data.notices import Notices
from probekit.data.options import SetOptions, joined_names
from probekit.data.paths import SUFFIXES, is_glob, uncompressed
from probekit.data.problem_columns import ParsedProblem, take_problem
from probekit.data.problems import Problem, sample_ids
from probekit.data.prompts import named_columns
from probekit.data.reader import headings, plain_records
from probekit.data.records import Record, fold
from probekit.data.references import final_reference, is_missing
from probekit.data.tables import read_records
from probekit.data.text import read_lines
from probekit.data.traces import FIELDS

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
    split = _builtin_split(sources[0])
    if split and not (sources[1:] or options.context_column):
        problems = builtin_problems(split)
        for template in (options.prompting.system, options.prompting.prompt_template):
            named_columns(template, problems[0].extra)
    else:
        records, notices = chain.from_iterable(_records(each, options) for each in sources), Notices()
        problems = _distinct(plain_records(records, ReadSettings(True, options, notices)), options, seed, notices)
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
    lines = enumerate(map(str.strip, read_lines(path)), 1)
    records = (Record(f"{path}, line {number}", {"question": line}) for number, line in lines if line)
    problems = _distinct(records, SetOptions(prompting=options.prompting), seed, Notices(quiet=True))
    if not problems:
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


def _records(source: Set, options: SetOptions) -> Iterator[Record]:
    if isinstance(source, MemoryTable):
        return read_records(source, ())
    if split := _builtin_split(source):
        cells = ({"question": each.question, "answer": each.answer, **each.extra} for each in builtin_problems(split))
        return (Record(source, each) for each in cells)
    path = Path(source).expanduser()
    is_shards = path.is_dir() and path.name and source.lower() not in NAMED and not is_laid_out_for_the_hub(path)
    if path.is_file() or is_glob(path) or is_shards:
        return read_records(path, headings(options))
    name = source.partition(":")[0]
    folder = Path(name).expanduser()
    like_a_file = re.fullmatch(r"\.[A-Za-z]{2,7}", folder.suffix) or folder.parent.is_dir()
    on_the_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not like_a_file
    if name.lower() in NAMED or (name and folder.is_dir()) or on_the_hub:
        return hub_records(source)
    raise ProbekitError(
        f"{source}: file not found. Give the path of a file, a Hub data set (owner/name), "
        f"or one of: builtin, {', '.join(NAMED)}."
    )


def _distinct(records: Iterator[Record], options: SetOptions, seed: int, notices: Notices) -> list[Problem]:
    """A repeat gives the model the same to read as an earlier record, and has the same reference."""
    by_id: dict[str, Problem] = {}
    by_prompt: dict[str, Problem] = {}  # the first with each digest
    ids, seen, unanswered = ProblemIds(), set[str](), list[str]()
    for record in records:
        is_exported = isinstance(record.cells.get("format_version"), str)  # to CSV, where its lists became text
        columns = Columns(record, exact=record.is_native and not is_exported)
        parsed = take_problem(columns, options, seed)
        problem = _problem(columns, parsed)
        notices.describe(columns)
        prompt = prompt_digest(parsed, problem.extra, options.prompting)
        whole, earlier = problem_digest(parsed, prompt), by_prompt.setdefault(prompt, problem)
        if earlier is not problem and not (whole in seen and problem.answer) and NO_CONTEXT not in options.named:
            _require_no_unread_text(record, problem, earlier)
        if whole in seen:
            notices.count(record, "left out {} repeated problem(s)")
            continue
        seen.add(whole)
        name = ids.of(parsed, whole)
        if name in by_id:
            raise record.error(
                f"the problem_id {name!r} already names another question, or one with another answer. "
                "Make it unique, or remove the column."
            )
        by_id[name] = replace(problem, problem_id=name)
        if earlier.answer != problem.answer:
            notices.count(record, "kept {} question(s) that come again with another answer")
        if not problem.answer:
            unanswered.append(record.where)
    notices.summarise()
    if 0 < len(unanswered) < len(by_id):
        warn(f"{len(unanswered)} of {len(by_id)} problems have no reference answer, the first at {unanswered[0]}.")
    return list(by_id.values())


def _require_no_unread_text(record: Record, problem: Problem, earlier: Problem) -> None:
    """If one question has several answers, or none, then a text that differs between its rows is what it is about."""
    for name, cell in problem.extra.items():
        text = cell_text(cell)
        may_be_context = is_usual_context(name) or (len(text.split()) > 3 and not _NOT_CONTEXT.search(fold(name)))
        if may_be_context and text and text != cell_text(earlier.extra.get(name)):
            raise record.error(
                f"an earlier row asks the same question, with another text in {name!r}, which the model would not "
                f"read. Put that before the question with --context-column {name}, or ask without it by "
                f"--context-column {NO_CONTEXT}."
            )


def _problem(columns: Columns, parsed: ParsedProblem) -> Problem:
    answer = parsed.answer
    columns.rest |= {name: cell for name, cell in columns.record.cells.items() if fold(name) == "solution"}
    worked = [columns.peek(name) for name in _SOLUTIONS]
    worked += [answer] if answer and ("####" in answer or "\n" in answer.strip()) else []
    solution = next((re.sub("<<[^<>]*>>", "", each).strip() for each in worked if isinstance(each, str) and each), None)
    reference = None if is_missing(answer) else final_reference(answer or "") or None
    extra = columns.passed_on(_RESERVED)
    return Problem(parsed.problem_id, parsed.question, reference, parsed.choices, extra, solution)
