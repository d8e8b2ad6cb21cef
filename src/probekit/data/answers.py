"""Finding the final answer in a reply. Plain string work: boxes, then markers, then the conclusion."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

_Span = tuple[int, int]
_REACH = 600  # characters of prose examined, which keeps the patterns below cheap on any input

_COUNTING = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
NUMBER_WORDS = {word: str(number) for number, word in enumerate(_COUNTING.split())}

_BRACES = re.compile(r"\\(?:boxed|fbox) ?\{|\\boxed (-?[\w.]*\w)|\\.|[{}]", re.S)
_MARKER = re.compile(
    r"(?P<terse>####|^A:)|(?i:\banswer(?: to [^\n.:]{1,40}?)?\*{0,2}"
    r"(?: (?:is|would be|will be|should be)\b(?! not\b):?| ?[:=])"
    r"|^[#* ]{0,8}(?:final )?answer\*{0,2}$)|<answer>",
    re.M,
)
_NUMBER = re.compile(
    r"(?<![\w.^/])(?:(?<!\))[-\u2212])?(?:\\?[$\u00a3\u20ac])?"
    r"(?:\\[dt]?frac\{\d+\}\{\d+\}|\d+(?::\d+)+(?: ?[ap]\.?m\b\.?)?"
    r""
    r"|(?:\d+ )?\d+/\d+|(?:\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:e[-+]?\d+)?)"
    r"(?: ?\\?%| (?:thousand|million|billion)\b)?"
)
_MATH = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(?! )([^$\n]+?)(?<![ \\])\$(?!\d)", re.S)
_SENTENCE_END = re.compile(r"(?<!\bMr)(?<!\bMrs)(?<!\bMs)(?<!\bDr)(?<!\b[ap]\.m)[.!?][*\"']*(?=\s|$)|\n|</answer>")
_LIST_NUMBER = re.compile(r"^\d{1,2}\. +\S", re.M)
_PROSE = re.compile(r"(?<![\\A-Za-z])(?!sqrt|sin|cos|tan|log)(?:[A-Za-z]{3}|(?i:is|so|of)\b)")
_UNFINISHED = re.compile(
    r"(?:[-+*/=,:;(]|\.\.\.|\b(?:and|then|so|but|or|the|a|an|is|are|of|to|we|if|by|that|which))$"
    r"|^\W*(?:(?:now|so|first|next|then|ok|okay),? )?(?:try|let|let's|suppose|assume|maybe|consider|step)\b"
    r"|\b(?:we|you|I) (?:need|have) to (?:add|subtract|multiply|divide)\b(?!.*(?:=|\bget|\bis\b|\bgiv))",
    re.I,
)
_DOUBT = re.compile(r"\b(?:wait|wrong|incorrect|mistake|cannot|can't|don't know|not sure|not right|hmm)\b", re.I)
_PLEASANTRY = re.compile(
    r"\b(?:hope (?:this|that|it|you)|let me know|feel free|thank you|anything else|would you like)\b", re.I
)
# A clause that gives a circumstance, not the result: "after giving away 3".
_ASIDE = re.compile(
    r"\b(?:after|before|because|since|when|if|given that|while|although|once)\b(?:[^,]|,(?=\d))*"
    r"|(?<!\\)\([^()]*\)",
    re.I,
)
_VERB = re.compile(
    r"\b(?:is|are|was|were|be|equals?|has|have|had|gets?|got|leaves|leaving|gives us|makes?|costs?|needs?|"
    r"pays?|total of)\b:?(?: (?:about|only|now|exactly|approximately|equal to|left with))? [*$]*$",
    re.I,
)
_PREPOSITION = re.compile(r"\b(?:of|in|for|from|on|over|per|than|among|into|by|at|with)(?: the| all)? $", re.I)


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
    text = re.sub(r"^([-\d.,/:]+) +\((?![xyzabn]\))[A-Za-z][A-Za-z .'/-]*[\d^]*\)$", r"\1", text)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def sentences(text: str) -> list[_Span]:
    """The last few sentences, each with its closing mark. A formula is never split."""
    start = max(0, len(text.rstrip()) - _REACH)
    formulas = [match.span() for match in _MATH.finditer(text, start, start + _REACH)]
    ends = [match.end() for match in _SENTENCE_END.finditer(text, start, start + _REACH)]
    ends = [end for end in ends if not any(low < end < high for low, high in formulas)]
    spans = [_trim(text, low, high, "") for low, high in zip([start, *ends], [*ends, len(text)], strict=True)]
    return [
        span
        for span in spans
        if span and any(map(str.isalnum, text[span[0] : span[1]])) and not _LIST_NUMBER.match(text, span[0])
    ]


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
        if len(words.split()) <= 6 and not re.search(r"\b(?:correct|right|follows|below|following)\b|:$", words):
            return span
    return None


def _concluded(text: str, letters: str) -> _Span | None:
    for start, end in reversed(sentences(text)[-4:]):
        sentence = text[start:end]
        if _PLEASANTRY.search(sentence):
            continue
        if letters and (letter := _letter(text, start, end, letters)):
            return letter
        if sentence.endswith("?") or _DOUBT.search(sentence) or _UNFINISHED.search(sentence.rstrip("*")):
            return None
        if re.search(r"\d|\\pi", sentence) and (span := _trim(text, start, end)):
            return _value(text, *span)
        for word in re.finditer("[a-z-]+", sentence):
            if word[0] in NUMBER_WORDS and _VERB.search(sentence[: word.start()]):
                return start + word.start(), start + word.end()
    return None


def _letter(text: str, start: int, end: int, letters: str) -> _Span | None:
    if not letters:
        return None
    one = f"([{letters}])"
    pattern = rf"^\W*{one}(?:\W*$|[).:,*]| is\b| -)|\({one}\)|\b(?i:option|choice|is|choose|pick):? \**{one}\b"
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
    if _PROSE.search(prose) or len(formulas) > 1:
        numbers = [match.span() for match in _NUMBER.finditer(prose)]
        formulas = [span for span in formulas if re.search(r"[\d\\]", sentence[span[0] : span[1]])]
        span = _result(sentence, prose, sorted(numbers + formulas))
    else:
        span = formulas[0] if formulas else (0, len(sentence)) if re.search(r"[\d\\]", sentence) else None
    if span is None:
        return None
    low, high = span
    # A calculation ends in its result, but an equation such as y = 2x + 1 is the answer as a whole.
    left, equals, right = sentence[low:high].rpartition("=")
    if equals and ("=" in left or not re.search("[a-z]", re.sub(r"\\[a-z]+|(?<=\d) ?x ?(?=\d)", "", left))):
        low = high - len(right) if not re.search(r", *[a-z] *$", left) else low
    return _trim(text, start + low, start + high)


def _result(sentence: str, prose: str, values: list[_Span]) -> _Span | None:
    """Which of a sentence's values is its point, going by the words before each."""
    main = _ASIDE.sub(_blank, prose)
    values = [span for span in values if main[span[0]] != " "] or values
    before = {span: sentence[: span[0]].removesuffix("\\(") for span in values}
    bold = [span for span in values if before[span].endswith("**") and before[span].count("**") % 2]
    computed = [span for span in values if before[span].rstrip(" *$\u00a3\u20ac\\").endswith(("=", "\u2248"))]
    stated = [span for span in values if _VERB.search(before[span][-40:])]
    free = [span for span in values if not _PREPOSITION.search(before[span][-40:])]
    return next(iter(bold[-1:] + computed[-1:] + stated[-1:] + free[:1] + values[-1:]), None)


def _blank(match: re.Match[str]) -> str:
    return " " * len(match[0])
