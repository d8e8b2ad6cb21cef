"""Telling that two texts are copies of one problem, whatever was put around it."""

import os
import re
from collections.abc import Collection, Hashable, Iterable, Sequence

from scipy.cluster.hierarchy import DisjointSet

from probekit.core.digests import digest
from probekit.data.problems import Problem, question_key

_SHORTEST = 12  # characters of a problem that is one word, or has no spaces
_LABEL = re.compile(
    r"\A(?:[#*\s]*(?:(?:math |word )?(?:problem|question|task|exercise|query|input)|q|user|human)(?: #?\d+)?[*\s]*"
    r"(?:[:\uff1a]|(?<=\d)[.)]|\n)[*\s]*|\d{1,4}[.)]\s+)+",
    re.I,
)
_CUE = re.compile(r"(?:^|\s)[#*]*(?:(?:final )?answer|solution|reasoning|a|response|assistant)\**[:\uff1a]\**\Z", re.I)
_BREAK = re.compile(
    r"(?<=[.?!:])(?<![A-Z]{3}:)\s+|(?<=[\u3002\uff1f\uff1a])|\n\s*|(?<=\w) (?=(?:Put|Please|Give|Let's|Answer) [a-z])"
)
_INSTRUCTION = re.compile(
    r"\\boxed ?\{|####|<answer>|</?think>|step.by.step"
    r"|\b(?:your|the final) (?:final )?(?:answer|response|reasoning|work)\b"
    r"|\b(?:following|this|below|given) (?:[\w-]+ ){0,3}(?:problem|question)\b"
    r"|^(?:answer|reply|respond|think carefully|remember to|you are an?)\b|^(?:please )?solve\W*$"
    r"|^(?:please )?(?:give|output|return|write|provide) (?:only|just)\b",
    re.I,
)
_OPTION = re.compile(r"^\(?[A-J][).:] +(.*)$", re.M)
_ASKED = re.compile(r"^[#* ]*(problem|question|exercise|query|input|q)(?: #?\d+)?\**[:\uff1a]", re.I | re.M)
_ANSWERED = re.compile(r"^[#* ]*((?:final )?answer|solution|a|output)\**[:\uff1a]\**", re.I | re.M)
_BLOCK = re.compile(r"\n\s*\n")


def copy_keys(question: str, affixes: tuple[str, str] = ("", "")) -> list[str]:
    """Copies share one of these. The first is `question_key`. `affixes` are those of the question's set."""
    start, end = affixes
    lines = start[: start.rfind("\n") + 1]  # a sentence after them may open every problem, and be a part of it
    parts = [question.removeprefix(each).removesuffix(end) for each in (start, lines)] + [_after_examples(question)]
    inner = [part for part in dict.fromkeys(parts) if part != question and _is_enough(part)]
    return list(dict.fromkeys(map(question_key, dict.fromkeys([question, _bare(question), *map(_bare, inner)]))))


def task_keys(task_id: object) -> list[str]:
    """The key of a task's name, which holds in any set. A mere number has none, since many sets count from 0."""
    name = "" if task_id is None else str(task_id).strip()
    return [digest("task", name)] if re.search(r"[^\W\d]", name) else []


def problem_keys(problems: Sequence[Problem]) -> list[list[str]]:
    """For each problem of one set, the keys by which it is known in others."""
    affixes = shared_affixes({problem.question for problem in problems})
    return [copy_keys(each.question, affixes) + task_keys(each.extra.get("task_id")) for each in problems]


class Copies:
    """The problems of one set, in groups that no split may part: copies of a question, and trials of a task.

    A problem may come several times, in several wordings. A copy of any of them is in its group.
    """

    def __init__(self, problems: Sequence[Problem]) -> None:
        self._keys: dict[str, set[str]] = {}
        for problem, keys in zip(problems, problem_keys(problems), strict=True):
            self._keys.setdefault(problem.problem_id, set()).update(keys)
        joined, firsts = DisjointSet(self._keys), dict[Hashable, str]()
        for problem in problems:
            task = problem.extra.get("task_id")
            tasks = [] if task in (None, "") else [("task", str(task))]
            for key in (*self._keys[problem.problem_id], *tasks):
                joined.merge(problem.problem_id, firsts.setdefault(key, problem.problem_id))
        # By each problem's id, the least id in its group.
        self.group: dict[str, str] = {}
        for members in joined.subsets():
            self.group |= dict.fromkeys(members, min(members))

    def keys(self, problems: Iterable[Problem]) -> set[str]:
        """Those of these problems' groups."""
        groups = {self.group[problem.problem_id] for problem in problems}
        return {key for name, own in self._keys.items() if self.group[name] in groups for key in own}

    def among(self, keys: Iterable[str]) -> set[str]:
        """The ids of the problems whose group has any of another set's keys."""
        known = set(keys)
        groups = {self.group[name] for name, own in self._keys.items() if not known.isdisjoint(own)}
        return {name for name, group in self.group.items() if group in groups}


def shared_affixes(questions: Collection[str]) -> tuple[str, str]:
    """The whole sentences with which all of a set's questions begin, and end: its examples and instructions."""
    if len(questions) < 2:
        return "", ""
    start = os.path.commonprefix(list(questions))  # noqa: RUF071 (by character)
    end = os.path.commonprefix([question[::-1] for question in questions])[::-1]  # noqa: RUF071
    end = end[max(0, end.rfind("?")) :]  # a question is part of the problem, however many share it
    before = max((each.end() for each in _BREAK.finditer(start)), default=0)
    after = _BREAK.search(end)
    return start[:before], end[after.start() :] if after else ""


def _after_examples(question: str) -> str:
    """What follows any solved examples, which may differ from problem to problem.

    Examples are told from a passage by their form: the problem repeats their label, or their cue for the answer.
    """
    cues, labels = list(_ANSWERED.finditer(question)), list(_ASKED.finditer(question))
    solved = [cue for cue in cues if labels and labels[0].start() < cue.start() < labels[-1].start()]
    if solved and labels[-1][1] == labels[0][1]:
        after, label = solved[-1].end(), labels[-1].start()
        if not question[: labels[0].start()].strip():
            return question[label:]
        block = _BLOCK.search(question, after, label)  # each may have a passage before its label
    elif cues[1:] and cues[-1][1] == cues[-2][1] and not question[cues[-1].end() :].strip():
        block = _BLOCK.search(question, cues[-2].end(), cues[-1].start())
    else:
        block = None
    return question[block.end() :] if block else question


def _bare(question: str) -> str:
    """Without labels, or instructions at either end, and with any options in one order."""
    options = sorted(_OPTION.findall(question))
    text = _CUE.sub("", (_OPTION.sub("", question) if options[1:] else question).strip())
    parts = [part for part in _BREAK.split(_LABEL.sub("", text)) if part.strip()]
    start, end = 0, len(parts)
    while end - start > 1 and (_is_instruction(parts[start]) or _LABEL.fullmatch(parts[start])):
        start += 1
    while end - start > 1 and (_is_instruction(parts[end - 1]) or _CUE.fullmatch(parts[end - 1])):
        end -= 1
    bare = " ".join([*parts[start:end], *(options if options[1:] else ())])
    return bare if _is_enough(bare) or len(bare) >= len(text) // 2 else question


def _is_enough(text: str) -> bool:
    """To be a problem, as `12 + 7` is. A lone word or number may be what quite different sets ask about."""
    return len(text) >= _SHORTEST or bool(re.search(r"\w\W+\w", text))


def _is_instruction(sentence: str) -> bool:
    """A sentence with a number or a question in it may be the problem itself."""
    return len(sentence) < 300 and not re.search(r"\d|\?", sentence) and bool(_INSTRUCTION.search(sentence))
