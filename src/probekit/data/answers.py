"""Finding the final answer in a reply. Plain string work: boxes, then markers, then the conclusion."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

_Span = tuple[int, int]
_REACH = 600  # characters of prose examined, which keeps the patterns below cheap on any input

_BRACES = re.compile(r"\\(?:boxed|fbox) ?\{|\\boxed (-?[\w.]*\w)|\\.|[{}]", re.S)
_MARKER = re.compile(
    r"(?P<terse>####|^A:)|(?i:\banswer(?: to [^\n.:]{1,40}?)?\*{0,2}"
    r"(?: (?:is|would be|will be|should be)\b(?! not\b):?| ?[:=])|^[#* ]{0,8}(?:final )?answer\*{0,2}$)|<answer>",
    re.M,
)
_NUMBER = re.compile(
    r"(?<![\w.^/])(?:(?<!\))[-\u2212])?(?:\\?\$)?(?:\\[dt]?frac\{\d+\}\{\d+\}|\d+(?::\d+)+(?: ?[ap]\.?m\b\.?)?"
    r"|(?:\d+ )?\d+/\d+|(?:\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:e[-+]?\d+)?)"
    r"(?: ?\\?%| (?:thousand|million|billion)\b)?"
)
_MATH = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(?! )([^$\n]+?)(?<![ \\])\$(?!\d)", re.S
)
_SENTENCE_END = re.compile(
    r"(?<!\bMr)(?<!\bMrs)(?<!\bMs)(?<!\bDr)(?<!\b[ap]\.m)[.!?][*\"']*(?=\s|$)|\n|</answer>"
)
_PROSE = re.compile(r"(?<![\\A-Za-z])(?!sqrt|sin|cos|tan|log)[A-Za-z]{3,}")
_UNFINISHED = re.compile(
    r"(?:[-+*/=,:;(]|\.\.\.|\b(?:and|then|so|but|or|the|a|an|is|are|of|to|we|if|by|that|which))$"
    r"|^\W*(?:(?:now|so|first|next|then|ok|okay),? )?(?:try|let|let's|suppose|assume|maybe|consider|step)\b",
    re.I,
)
_DOUBT = re.compile(
    r"\b(?:wait|wrong|incorrect|mistake|cannot|can't|don't know|not sure|not right|hmm)\b", re.I
)
_PLEASANTRY = re.compile(
    r"\b(?:hope|let me know|feel free|thanks?|anything else|happy to|would you like)\b", re.I
)
# A clause that gives a circumstance, not the result: "after giving away 3".
_ASIDE = re.compile(
    r"\b(?:after|before|because|since|when|if|given|while|although|once)\b(?:[^,]|,(?=\d))*|(?<!\\)\([^()]*\)",
    re.I,
)
_VERB = re.compile(
    r"\b(?:is|are|was|were|be|equals?|has|have|had|gets?|got|leaves|leaving|gives us|makes?|costs?|needs?|"
    r"pays?|total of)\b:?(?: (?:about|only|now|exactly|approximately|equal to|left with))? [*$]*$",
    re.I,
)
_PREPOSITION = re.compile(
    r"\b(?:of|in|for|from|on|over|per|than|among|into|by|at|with)(?: the| all)? $", re.I
)


@dataclass(frozen=True)
class FoundAnswer:
    text: str
    start: int
    end: int


def find_answer(text: str, *, choices: Sequence[str] = ()) -> FoundAnswer | None:
    """The final answer of a reply that has had its thinking removed, with its character offsets."""
    letters = ascii_uppercase[: len(choices)]
    span = _last_box(text) or _marked(text, letters) or _concluded(text, letters)
    return FoundAnswer(text[span[0] : span[1]], *span) if span else None


def final_reference(text: str) -> str:
    """The answer within a reference, which may be a worked solution or carry its unit in brackets."""
    if marked := re.search(r"(?:####|\nA:)([^\n#]{1,200})$", text.rstrip()[-300:]):
        text = marked[1] if "\\boxed" not in text else text
    if box := _last_box(text):
        text = text[box[0] : box[1]]
    text = text.strip()
    if len(text) > _REACH:
        return text
    if (math := _MATH.match(text)) and math.end() == len(text):
        text = math[math.lastindex or 0].strip()
    text = re.sub(r"^([-\d.,/:]+) +\([A-Za-z][A-Za-z .'/-]*[\d^]*\)$", r"\1", text)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def sentences(text: str) -> list[_Span]:
    """The last few sentences, each with its closing mark. A formula is never split."""
    start = max(0, len(text.rstrip()) - _REACH)
    formulas = [match.span() for match in _MATH.finditer(text, start, start + _REACH)]
    ends = [match.end() for match in _SENTENCE_END.finditer(text, start, start + _REACH)]
    ends = [end for end in ends if not any(low < end < high for low, high in formulas)]
    spans = [_trim(text, low, high, "") for low, high in zip([start, *ends], [*ends, len(text)], strict=True)]
    return [span for span in spans if span and any(map(str.isalnum, text[span[0] : span[1]]))]


def _trim(text: str, start: int, end: int, marks: str = "*`") -> _Span | None:
    piece = text[start:end]
    start += len(piece) - len(piece.lstrip(marks + " \t\r\n"))
    end = start + len(text[start:end].rstrip(marks + (".!" if marks else "") + " \t\r\n"))
    return (start, end) if start < end else None


def _last_box(text: str) -> _Span | None:
    last = (0, 0)
    opened: list[int | None] = []  # for each open brace, where its box's content starts
    for token in _BRACES.finditer(text):
        if token[1]:
            last = token.span(1)
        elif token[0] == "}":
            start = opened.pop() if opened else None
            # An empty box repeats the instruction. Of nested boxes the inner one counts.
            if start is not None and start > last[0] and text[start : token.start()].strip():
                last = (start, token.start())
        elif token[0].endswith("{") and token[0] != "\\{":
            opened.append(None if token[0] == "{" else token.end())
    return _trim(text, *last, "")


def _marked(text: str, letters: str) -> _Span | None:
    for marker in reversed(list(_MARKER.finditer(text))[-8:]):
        rest = _trim(text, marker.end(), marker.end() + _REACH, "*`:")
        if rest is None:
            continue
        start, limit = rest[0], min(len(text), rest[0] + _REACH)
        formula = _MATH.match(text, start, limit)
        stop = _SENTENCE_END.search(text, formula.end() if formula else start, limit)
        end = stop.start() if stop else limit
        span = _trim(text, start, end)
        if span is None or (stop and stop[0].startswith("?")):
            continue
        if marker["terse"]:
            # These also start headings ("#### 1. Add") and worked answers ("A: First, ...").
            line = text[start:limit].partition("\n")[0].strip()
            last = not text[start + len(line) :].strip() and not _NUMBER.search(text, end, limit)
            if not (last or _NUMBER.fullmatch(line)):
                continue
        if found := _letter(text, *span, letters) or _value(text, *span):
            return found
        words = text[span[0] : span[1]]
        if len(words.split()) <= 6 and not re.search(
            r"\b(?:correct|right|follows|below|following)\b|:$", words
        ):
            return span
    return None


def _concluded(text: str, letters: str) -> _Span | None:
    for start, end in reversed(sentences(text)[-4:]):
        sentence = text[start:end]
        if _PLEASANTRY.search(sentence) and not _VERB.search(re.split(r"\d", sentence)[0]):
            continue
        if letters and (letter := _letter(text, start, end, letters)):
            return letter
        if sentence.endswith("?") or _DOUBT.search(sentence) or _UNFINISHED.search(sentence.rstrip("*")):
            return None
        if re.search(r"\d|\\pi", sentence) and (span := _trim(text, start, end)):
            return _value(text, *span)
    return None


def _letter(text: str, start: int, end: int, letters: str) -> _Span | None:
    if not letters:
        return None
    one = f"([{letters}])"
    pattern = (
        rf"^\W*{one}(?:\W*$|[).:,*]| is\b| -)|\({one}\)|\b(?i:option|choice|is|choose|pick):? \**{one}\b"
    )
    matches = list(re.finditer(pattern, text[start:end]))
    if len({match[match.lastindex or 0] for match in matches}) != 1:
        return None
    position = start + matches[0].start(matches[0].lastindex or 0)
    return position, position + 1


def _value(text: str, start: int, end: int) -> _Span | None:
    """The value that a sentence arrives at."""
    sentence = re.sub(r"<<[^<>]*>>", _blank, text[start:end])  # GSM8K's calculator notes
    formulas = [match.span(match.lastindex or 0) for match in _MATH.finditer(sentence)]
    prose = _MATH.sub(lambda match: "#" * len(match[0]), sentence)
    if not _PROSE.search(prose) and not re.search(r"\b(?:is|so|of)\b", prose, re.I) and len(formulas) < 2:
        low, high = formulas[0] if formulas else (0, len(sentence))
        if re.match(r"[^=]*\d[^=]*=|.*=.*=", sentence[low:high]) and not re.search(
            "[a-z][^=]*=", sentence[low:high]
        ):
            low = sentence.rindex("=", low, high) + 1
        return _trim(text, start + low, start + high) if re.search(r"[\d\\]", sentence) or formulas else None
    numbers = [match.span() for match in _NUMBER.finditer(prose)]
    values = sorted(
        numbers + [span for span in formulas if re.search(r"[\d\\]", sentence[span[0] : span[1]])]
    )
    main = _ASIDE.sub(_blank, prose)
    values = [span for span in values if main[span[0]] != " "] or values

    def before(span: _Span) -> str:
        return sentence[: span[0]].removesuffix("\\(")

    results = [span for span in values if before(span).rstrip(" *$\\").endswith(("=", "\u2248"))]
    bold = [span for span in values if before(span).endswith("**") and before(span).count("**") % 2]
    stated = [span for span in values if _VERB.search(before(span))]
    free = [span for span in values if not _PREPOSITION.search(before(span))]
    for low, high in bold[-1:] or results[-1:] or stated[-1:] or free[:1] or values[-1:]:
        if (low, high) in formulas:
            return (
                _value(text, start + low, start + high)
                if "=" in sentence[low:high]
                else (start + low, start + high)
            )
        return start + low, start + high
    return None


def _blank(match: re.Match[str]) -> str:
    return " " * len(match[0])
