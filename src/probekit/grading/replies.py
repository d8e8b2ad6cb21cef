"""The part of a reply that can hold its answer. What cannot is blanked, so that offsets are kept."""

import re

from probekit.data.references import MAX_PROSE
from probekit.grading.languages import ascii_marks

_TURN_END = re.compile(
    r"</s>|<(?:eos|pad|end_of_turn|start_of_turn|seed:eos|turn\|)>|\[INST\]"
    r"|<\|(?:end.?of.?(?:text|sentence|turn)|im_end|im_start|eo[tm]_id|end|return|user|start_header_id)\|>",
    re.I,
)
_FIGURE = (
    r"[\s*$:=]{0,8}(?:\\[(\[] ?)?(?:\\boxed\{(?:[^{}]|\{[^{}]*\}){1,30}\}|\d[\d.]{0,5}(?:/\d+| out of \d+)?)(?: ?\\?%)?"
)
_NO_ANSWERS = (
    # Other special tokens, and GSM8K's calculator notes.
    r"<\|[^<>\s]{1,30}\|>|<<[^<>\n]{0,100}=[^<>\n]{1,40}>>",
    # An empty box only repeats the instruction, as do the words that announce it.
    r"(?:(?:the )?(?:final )?answer(?: is)?[:* ]{1,4}(?:(?:inside|within|in) )?)?\$?\\boxed\{ {0,3}\}\$?\.?",
    # A confidence. "The confidence level" may be what a question of statistics asks for.
    r"(?:\b(?:with|my) (?:an? )?)?(?<!the )\b(?:confidence|certainty|(?:probability|chance|likelihood)"
    r" (?:that |of )?(?:[a-z']+ ){1,4}(?:correct|right))(?: (?:level|score|rating|estimate))?"
    r"(?: in (?:this|my|the|that)(?: (?:final )?(?:answer|result))?)?[* ]{0,3}(?:\([^()\n]{1,30}\))?"
    rf"(?:,? (?:is|of|at|would be)(?: about| around)?)?[>}}]?{_FIGURE}(?:</confidence>)?",
    rf"(?:\b(?:I am|I'm|with)(?: about)?{_FIGURE}|\\boxed\{{[\d.]{{1,5}}(?:\\?%)?\}}|\b\d\d\d?%)[$ ]{{1,3}}"
    r"(?:confiden(?:t|ce(?! (?:interval|level)))|sure|certain(?:ty)?)\b",
    # Numbered headings, and the numbers of steps.
    r"^(?:#{1,6} \**|\*\*(?=.{0,80}\*\*:?$))(?:(?:step|part) )?\d{1,2}[.):] (?!.*(?:answer|boxed|[=\d]))\S.{0,60}$(?=\n)",
    r"^[#* ]{0,8}(?:step|part) \d{1,2}\b[.):*]*|^#{1,6} \**\d{1,2}[.)] ",
)
_NO_ANSWER = re.compile("|".join(_NO_ANSWERS), re.I | re.M)
_LIST_NUMBER = re.compile(r"^[ *]{0,6}\(?(\d{1,2})[.)]\** +(?=\S)(?!Because|Since)", re.M)
_NEXT_QUESTION = re.compile(
    r"(?:^|(?<=[.!$}] ))[#*\[ ]{0,8}(?i:(?:new |next |another )?(?:q|question|problem|exercise|human|user|instruction))"
    r" ?#?(?P<number>\d{0,3})(?:[*\]]{0,2}:|[*\]]{0,2}$|(?<=\d)[.)])|(?<=\n\n)(?P<bare>)(?=(?:What|How|Who|Which) .{1,300}\?$)",
    re.M,
)


def own_text(reply: str) -> str:
    """Up to the end of its first turn, with ASCII digits and punctuation."""
    text = ascii_marks(reply)
    end = _TURN_END.search(text, len(text) - len(text.lstrip()) + 1)
    text = _NO_ANSWER.sub(lambda match: " " * len(match[0]), text[: end.start()] if end else text)
    last = 0

    def without_number(match: re.Match[str]) -> str:
        nonlocal last
        if int(match[1]) not in (1, last + 1):
            return match[0]
        last = int(match[1])
        return " " * len(match[0])

    return _LIST_NUMBER.sub(without_number, text).rstrip()


def next_questions(text: str) -> list[tuple[int, str, bool]]:
    """Where it may go on to a question of its own, that question, and whether it is headed as one."""
    found = []
    for match in _NEXT_QUESTION.finditer(text):
        if match["number"] == "1" and not found:
            return []  # it numbers the parts of its own working
        asked = text[match.end() : match.end() + MAX_PROSE].lstrip("* \n").partition("\n")[0].partition("?")[0]
        found.append((match.start(), asked, match["bare"] is None))
        if len(found) == 3:
            break
    return found
