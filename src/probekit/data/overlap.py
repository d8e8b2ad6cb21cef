"""Telling that two texts are copies of one problem, whatever was put around it."""

import os
import re
from collections.abc import Collection

from probekit.data.problems import question_key

_SHORTEST = 12  # characters that must be left of a problem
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


def copy_keys(question: str, affixes: tuple[str, str] = ("", "")) -> list[str]:
    """Copies share one of these. The first is `question_key`. `affixes` are those of the question's set."""
    own = question.removeprefix(affixes[0]).removesuffix(affixes[1])
    forms = [question, _bare(question)]
    if own != question and len(own) >= _SHORTEST:
        forms.append(_bare(own))
    return list(map(question_key, dict.fromkeys(forms)))


def shared_affixes(questions: Collection[str]) -> tuple[str, str]:
    """The whole sentences with which all of a set's questions begin, and end: its examples and instructions."""
    if len(questions) < 2:
        return "", ""
    start = os.path.commonprefix(list(questions))  # noqa: RUF071 (by character)
    end = os.path.commonprefix([question[::-1] for question in questions])[::-1]  # noqa: RUF071
    end = end[max(0, end.rfind("?")) :]  # a question is part of the problem, however many share it
    before = max((each.end() for each in _BREAK.finditer(start)), default=0)
    return start[:before], end[each.start() :] if (each := _BREAK.search(end)) else ""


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
    return bare if len(bare) >= min(_SHORTEST, len(text) // 2) else question


def _is_instruction(sentence: str) -> bool:
    """A sentence with a number or a question in it may be the problem itself."""
    return len(sentence) < 300 and not re.search(r"\d|\?", sentence) and bool(_INSTRUCTION.search(sentence))
