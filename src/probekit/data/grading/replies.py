"""The part of a reply that can hold its answer. What cannot is blanked, so that offsets are kept."""

import re
from collections.abc import Iterator

from probekit.data.grading.languages import ascii_marks
from probekit.data.references import MAX_PROSE, Span

_TURN_END = re.compile(
    r"</s>|<(?:eos|pad|end_of_turn|start_of_turn|seed:eos|turn\|)>|\[INST\]"
    r"|<\|(?:end.?of.?(?:text|sentence|turn)|im_end|im_start|eo[tm]_id|end|return|user|start_header_id)\|>",
    re.I,
)
# Other special tokens, GSM8K's calculator notes, layout, and an empty box, which only repeats the instruction.
_MARKUP = re.compile(
    r"<\|[^<>\s]{1,30}\|>|<<[^<>\n]{0,100}=[^<>\n]{1,40}>>"
    r"|<(?:b|strong|em)>(?=.{1,200}</)|(?<=[^\s>])</(?:b|strong|em)>|&nbsp;|(?m:^> (?=\*|[A-Z][a-z]))"
    r"|\\(?:text)?color\{\w+\}|\\(?:begin|end)\{(?:align(?:ed)?|equation)\*?\}"
    r"|(?i:(?:the )?(?:final )?answer(?: is)?[:* ]{1,4}(?:(?:inside|within|in) )?)?\$?\\boxed\{ {0,3}\}\$?\.?"
)
_FIGURE = r"(?:\\boxed\{(?:[^{}]|\{[^{}]*\}){1,30}\}|\d[\d.]{0,5}(?:/\d+| out of \d+)?)(?: ?\\?%)?"
_CONFIDENCE = re.compile(
    r"(?:\\boxed\{(?:\\text\{)?|\b(?:with|my) (?:an? )?)?\b"
    r"(?:confidence|how confident am I\?|certainty|(?P<chance>probability|likelihood)(?=\**:)"
    r"|(?:probability|chance|likelihood) (?:that |of )?(?:[a-z']+ ){1,4}(?:correct|right)(?= ?[:=*(]| is \W*boxed))"
    r"(?: (?:level|score|rating|estimate))?(?: in (?:this|my|the|that)(?: (?:final )?(?:answer|result))?)?"
    r"[* ]{0,3}(?:\([^()\n]{1,30}\))?(?:,? (?:is|of|at|as|would be)(?: about| around)?)?"
    rf"(?:[\s*$:=>}}]|\\[(\[]){{0,12}}{_FIGURE}(?:\}}|</confidence>)?"
    rf"|(?:\b(?:I am|I'm|with)(?: about)? \$?{_FIGURE}|\\boxed\{{[\d.]{{1,5}}\\?%\}}|\b\d\d\d?%)[$ ]{{1,3}}"
    r"(?:confiden(?:t|ce(?! (?:interval|level)))|sure|certain(?:ty)?)\b",
    re.I,
)
_ASKS_CONFIDENCE = re.compile(r"(?<!your )\b(?:confidence (?:level|interval|coefficient)|level of confidence)", re.I)
_ASKS_CHANCE = re.compile(r"\b(?:probabilit|chance|likel|odds)(?![^.?]*\b(?:you|your|correct)\b)", re.I)
_NUMBERING = re.compile(
    r"^(?P<heading>#{1,6} )?[ *(]{0,6}(?P<step>(?i:step|part) )?(?P<number>\d{1,2})"
    r"(?(step)\b[.):*]*|(?:[.)]\**(?= +\S)|(?(heading)(?:\.\d)?(?= [A-Z].*\n)|(?!))))(?! +(?:Because|Since))"
    r"(?:(?!.*(?i:answer))[^\d\n.=\\]{1,50}$(?=\n+[A-Z]))?",  # its title, if a paragraph follows
    re.M,
)
_EMPTIED = re.compile(r"\( {9,}\)")  # the brackets that a confidence stood in
_BULLETS = re.compile(r"(?:\A|(?<=:\n)|(?<=:\n\n))(?:[-*•] (?:[a-z] = )?[^\s:=]+(?: [^\s:=]+){0,2}(?:\n|\Z)){2,20}\Z")
_NEXT_QUESTION = re.compile(
    r"(?:^|(?<=[.!$}\d] ))[#*\[ ]{0,8}"
    r"(?P<label>(?i:(?:new |next |another )?(?:q|question|problem|exercise|human|user|instruction)))"
    r" ?#?\d{0,3}(?:\*{0,2}:|\]|\*{0,2}$|(?<=\d)[.)])|(?<=\n\n)(?=(?:What|How|Who|Which) .{1,300}\?$)",
    re.M,
)
_KEYS = (
    "final[ _-]?answer",
    "answer",
    "(?:final|correct|selected)[ _-]?(?:result|choice|option)",
    "result|choice",
)
_FIELD = re.compile(
    rf"""[{{,]\s{{0,40}}["'](?:{"|".join(f"({name})" for name in _KEYS)})["']\s*:\s*"""
    r"""(?:"(?P<text>(?:[^"\\]|\\.){0,2000}+)"|'(?P<python>(?:[^'\\]|\\.){0,2000}+)'"""
    r"""|\[(?P<list>[^\[\]{}]{0,2000}+)\]|(?P<bare>[^\s,{}\[\]"']{1,100}+))""",
    re.I | re.S,
)
# A model that writes \frac or \boxed in JSON means LaTeX, and not a form feed or a backspace.
_ESCAPE = re.compile(r"""\\(?:u([0-9a-fA-F]{4})|([\\"'/])|n(?![a-z]))""")


def searchable_text(reply: str, question: str) -> str:
    """Up to the end of its first turn, with ASCII digits and punctuation, and with no confidence or numbering."""
    text, last = ascii_marks(reply), 0
    end = _TURN_END.search(text, len(text) - len(text.lstrip()) + 1)
    text = _MARKUP.sub(_blank, text[: end.start()] if end else text)
    if not _ASKS_CONFIDENCE.search(question):
        asks_chance = _ASKS_CHANCE.search(question)
        text = _CONFIDENCE.sub(lambda match: match[0] if match["chance"] and asks_chance else _blank(match), text)
        text = _EMPTIED.sub(_blank, text)
    text = _BULLETS.sub(_in_one_line, text.rstrip())
    has_list = "\n2" in text

    def without_number(match: re.Match[str]) -> str:
        nonlocal last
        if not (match["heading"] or match["step"] or int(match["number"]) in (1, last + 1)):
            return match[0]
        if not has_list and text.startswith((" That", " This", " It ", " There"), match.end()):
            return match[0]  # "1. That is all."
        last = int(match["number"])
        return _blank(match)

    return _NUMBERING.sub(without_number, text).rstrip()


def _blank(match: re.Match[str]) -> str:
    return " " * len(match[0])


def _in_one_line(bullets: re.Match[str]) -> str:
    """Short items that end a reply are one answer, as they would be with commas."""
    return "  " + ",  ".join(line[2:] for line in bullets[0].split("\n"))


def next_questions(text: str) -> Iterator[tuple[int, str, str]]:
    """Where it may go on to a question of its own, that question's label, and its text."""
    for match in _NEXT_QUESTION.finditer(text):
        asked = text[match.end() : match.end() + MAX_PROSE].lstrip("* \n").partition("\n")[0].partition("?")[0]
        yield match.start(), match[0].strip("#*[]:.) "), asked


def answer_field(text: str) -> tuple[str, Span] | None:
    """The answer of a reply in JSON, which need not be valid, and where it stands. It is empty if null."""
    is_json = text.lstrip().startswith(("{", "```"))
    # A result may be a tool's, or that of one step in a list.
    first, last = text.find("["), text.rfind("]")
    fields = [
        each for each in _FIELD.finditer(text) if not each[4] or (is_json and not 0 <= first < each.start() < last)
    ]
    if not fields:
        return None
    field = min(reversed(fields), key=lambda each: next(i for i, name in enumerate(each.groups()) if name))
    kind = field.lastgroup or ""
    value = _ESCAPE.sub(lambda each: chr(int(each[1], 16)) if each[1] else each[2] or "\n", field[kind])
    if kind == "list":
        value = ", ".join(part.strip().strip("\"'") for part in value.split(","))
    return "" if kind == "bare" and value in ("null", "None") else value, field.span(kind)
