"""Finding the final answer in a reply. Plain string work: boxes, then markers, then the conclusion."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from string import ascii_uppercase

from probekit.data.references import MATH, MAX_PROSE, Span, find_boxes, join_boxes, last_boxes, trim
from probekit.grading.json_replies import answer_field
from probekit.grading.languages import (
    ANSWER_WORDS,
    COPULAS,
    FULL_STOPS,
    HAN_NUMBER,
    UNSPACED,
    ascii_marks,
    is_foreign,
)
from probekit.grading.values import FOREIGN_NUMBER, NUMBER, NUMBER_WORDS, PROSE, VERB, is_symbolic, stated_value

_LEAD = re.compile(r"(?:\\boxed\{|<answer>|####|(?i:\banswer\b(?: is)?)[*:]*)[\s(*$]*\Z")
_END_TOKEN = re.compile(r"(?:</s>|<[|\uff5c][^<>\s]{1,30}[|\uff5c]>|<(?:eos|pad|end_of_turn|seed:eos|turn\|)>)\Z")
_EMPTY_BOX = re.compile(
    r"(?:(?:the )?(?:final )?answer(?: is)?[:* ]{1,4}(?:(?:inside|within|in) )?)?(\$?)\\boxed\{ {0,3}\}\1\.?", re.I
)
_MARKER = re.compile(
    r"(?P<terse>####|^A:)|(?i:\banswer(?: to [^\n.:]{1,40}?)?\*{0,2}"
    r"(?: (?:is|would be|will be|should be)\b(?! not\b):?| ?[:=])"
    r"|^[#* ]{0,8}(?:final )?answer\*{0,2}$)|<answer>"
    rf"|(?i:(?<![a-z])(?:{'|'.join(ANSWER_WORDS)})(?: finale?| correcte?a?)?\*{{0,2}}"
    rf"(?: ?(?:{'|'.join(COPULAS)})(?![a-z]):?| ?[:=]))",
    re.M,
)
# "Answer:" may head the working or the result. These tell which.
_LEAD_IN = re.compile(r"\b(?:to (?:\w+ ){1,2}(?:the|our|an)(?: final)?|step[- ]by[- ]step|detailed|worked) $", re.I)
_WORKING = re.compile(r"\W*(?:first|step|let|to (?:find|solve|calculate)|we (?:need|know|start))\b|.*:\W*$", re.I)
_EXPLANATION = re.compile(
    r"\W*(?:explanation|reason(?:ing)?|because|(?:this|that)(?: is|'s) because|here(?: is|'s) (?:how|why)|"
    r"(?:to )?(?:check|verify)|note)\b",
    re.I,
)
_INFERENCE = re.compile(r"\b(?:so|therefore|thus|hence|then|finally)\b", re.I)
_SENTENCE_END = re.compile(
    r"(?<!\bMr)(?<!\bMrs)(?<!\bMs)(?<!\bDr)(?<!\bSt)(?<!\bMt)(?<!\b[ap]\.m)"
    rf"[.!?][*\"']*(?=\s|$|[{UNSPACED}])|[{FULL_STOPS}]|\n|</answer>|\\\](?= +[A-Z][a-z])"
)
_LIST_NUMBER = re.compile(r"^\d{1,2}\. +\S", re.M)
_UNFINISHED = re.compile(
    r"(?:[-+*/=,:;(]|\.\.\.|\b(?:and|then|so|but|or|the|a|an|is|are|of|to|we|if|by|that|which))$"
    r"|^\W*(?:(?:now|so|first|next|then|ok|okay),? )?(?:try|let|let's|suppose|assume|maybe|consider|step(?!.*=))\b"
    r"|\b(?:we|you|I) (?:need|have) to (?:add|subtract|multiply|divide)\b(?!.*(?:=|\bget|\bis\b|\bgiv))",
    re.I,
)
_DOUBT = re.compile(r"\b(?:wait|wrong|incorrect|mistake|cannot|can't|don't know|not sure|not right|hmm)\b", re.I)
_PLEASANTRY = re.compile(
    r"\b(?:hope (?:this|that|it|you)|let me know|feel free|thank you|anything else|would you like)\b", re.I
)


@dataclass(frozen=True)
class FoundAnswer:
    text: str
    start: int
    end: int  # `start:end` is `text`, except that it covers all the boxes of a joined answer
    alternatives: tuple[str, ...] = ()  # other values that the reply may equally mean
    is_marked: bool = True  # or else it is only what the conclusion seems to state


def find_answer(text: str, *, choices: Sequence[str] = (), question: str = "") -> FoundAnswer | None:
    """The final answer of a reply that has had its thinking removed, with its character offsets."""
    text = cleaned_reply(text)
    boxes, field = find_boxes(text), answer_field(text)
    if field and _is_final(text, field[1], boxes):
        value, (start, end) = field
        is_prose = "\\boxed" in value or (len(value.split()) > 3 and re.search(r"\d", value) and PROSE.search(value))
        inner = find_answer(value.replace('"', " "), choices=choices, question=question) if is_prose else None
        return FoundAnswer(inner.text if inner else value.strip(), start, end) if value.strip() else None
    if boxes:
        run = last_boxes(text, boxes)
        return FoundAnswer(join_boxes(text, run), run[0][0], run[-1][1])
    letters, foreign = ascii_uppercase[: len(choices)], is_foreign(f"{question[-300:]} {text[-MAX_PROSE:]}")
    marked = _lone_letter(text, letters) or _marked(text, letters, foreign)
    readings = marked or (_concluded_abroad(text, letters, question) if foreign else [_concluded(text, letters)])
    if (span := readings[0]) is None:
        return None
    return FoundAnswer(text[slice(*span)], *span, tuple(text[slice(*o)] for o in readings[1:] if o), bool(marked))


def marked_text(text: str) -> str | None:
    """All that a JSON field, a box or the last marker gives as the answer. For an answer in words."""
    boxes, field = find_boxes(text), answer_field(text)
    if field and "\\boxed" not in field[0] and _is_final(text, field[1], boxes):
        return field[0].strip() or None
    if boxes:
        return join_boxes(text, last_boxes(text, boxes))
    for _, span in _marked_sentences(text):
        if not re.match(r"(?:correct|right|as follows|below)\b|.*:$", text[slice(*span)]):
            return text[slice(*span)]
    return None


def _is_final(text: str, field: Span, boxes: list[Span]) -> bool:
    """Whether no box or marker follows the field, unless within another of the object's fields."""
    later = [start for start, _ in boxes[-1:]] + [marker.end() for marker, _ in islice(_marked_sentences(text), 1)]
    last = max(later, default=0)
    return last <= field[1] or bool(re.search(r"""["']\s*:""", text[field[1] : last]) and text.endswith(("}", "```")))


def own_turn(reply: str, question: str, in_words: bool) -> str:
    """Without the next question and answer that a base model goes on to invent."""
    invented = re.search(r"\n(?:Q|Question|Problem): *(.{1,2000}+)\n+(?:A|Answer|Solution):", reply)
    if not invented or invented[1].strip() in question or not (own := reply[: invented.start()]).strip():
        return reply
    return own if in_words or marked_text(own.rstrip()) else reply


def answer_lead(prefill: str) -> str:
    """The end of a prefill, if that announces the answer. The response is read as going on from it."""
    found = _LEAD.search(prefill)
    return found[0] if found else ""


def cleaned_reply(text: str) -> str:
    """Offsets are kept. An empty box only repeats the instruction, as do the words that announce it."""
    text = _without_end_tokens(text)
    if "\\boxed" in text:
        text = _EMPTY_BOX.sub(lambda found: " " * len(found[0]), text).rstrip()
    return ascii_marks(text)


def _without_end_tokens(text: str) -> str:
    """A reply less the end-of-sequence and padding text that decoding left on it."""
    end = len(text)
    while True:
        while end and text[end - 1].isspace():
            end -= 1
        if not (token := _END_TOKEN.search(text, max(0, end - 40), end)):
            return text[:end]
        end = token.start()


def sentences(text: str) -> list[Span]:
    """The last few sentences, each with its closing mark. A formula is never split."""
    start = max(0, len(text.rstrip()) - MAX_PROSE)
    formulas = [match.span() for match in MATH.finditer(text, start, start + MAX_PROSE)]
    ends = [match.end() for match in _SENTENCE_END.finditer(text, start, start + MAX_PROSE)]
    ends = [end for end in ends if not any(low < end < high for low, high in formulas)]
    spans = filter(None, (trim(text, low, high, "") for low, high in pairwise([start, *ends, len(text)])))
    return [
        (low, high)
        for low, high in spans
        if any(map(str.isalnum, text[low:high])) and not _LIST_NUMBER.match(text, low)
    ]


def _lone_letter(text: str, letters: str) -> list[Span | None]:
    """A last line that is nothing but a choice's letter."""
    line = re.compile(rf"(?:^|\n)[ *(\[]*([{letters or '?'}])[*).\]]*\Z").search(text, max(0, len(text) - 20))
    return [line.span(1)] if letters and line else []


def _marked_sentences(text: str) -> Iterator[tuple[re.Match[str], Span]]:
    """What follows each marker, from the last back."""
    for marker in reversed(list(_MARKER.finditer(text))[-8:]):
        rest = trim(text, marker.end(), marker.end() + MAX_PROSE, "*`:")
        if rest is None:
            continue
        start, limit = rest[0], min(len(text), rest[0] + MAX_PROSE)
        formula = MATH.match(text, start, limit)
        stop = _SENTENCE_END.search(text, formula.end() if formula else start, limit)
        end = stop.start() if stop else limit
        span = trim(text, start, end)
        if span is None or (stop and stop[0].startswith("?")):
            continue
        if marker["terse"]:
            # These also start headings ("#### 1. Add") and worked answers ("A: First, ...").
            line = text[start:limit].partition("\n")[0].strip()
            last = not text[start + len(line) :].strip() and not NUMBER.search(text, end, limit)
            if not (last or NUMBER.fullmatch(line)):
                continue
        yield marker, span


def _marked(text: str, letters: str, foreign: bool) -> list[Span | None]:
    """The readings of the last marker that has any, the likeliest first."""
    for marker, span in _marked_sentences(text):
        end = span[1]
        if letter := _letter(text, *span, letters):
            return [letter]
        found = stated_value(text, *span)
        if foreign and found and not re.search(r"[=\\]", text[slice(*span)]):
            numbers = [each.span() for each in FOREIGN_NUMBER.finditer(text, *span)]
            found = numbers[0] if len(numbers) == 1 and not is_symbolic(text, *span) else found
            if len(numbers) > 1 and numbers[0][0] > span[0] + 1:  # a whole sentence, which need not be the last
                continue
        if found and (marker["terse"] or marker[0] == "<answer>" or not NUMBER.search(text, end, end + MAX_PROSE)):
            return [found]
        if found:
            return _result_or_working(text, marker, span, found, letters)
        words = text[span[0] : span[1]]
        if len(words.split()) <= 6 and not re.search(r"\b(?:correct|right|follows|below|following)\b|:$", words):
            return [span]
    return []


def _result_or_working(text: str, marker: re.Match[str], span: Span, found: Span, letters: str) -> list[Span | None]:
    """The readings of a marked sentence, whose value is `found`, when more numbers follow it."""
    start, end = span
    sentence, after, before = text[start:end], text[end : end + MAX_PROSE], text[: marker.start()][-40:]
    listed = re.match(r"1(?:\.|\)|\.\*\*) +\S", text[start : start + 20]) and (
        "\n" in text[marker.end() : start] or re.search(r"\s2[.)] ", after)
    )
    tail = re.split(r"[,(]|\b(?:because|since)\b", text[found[1] : end])[0]
    bare = not re.search(r"\w", text[start : found[0]]) and len(tail.split()) <= 3
    if not listed and (bare or _EXPLANATION.match(after)):
        return [found]
    working = listed or _WORKING.match(sentence) or _LEAD_IN.search(before)
    if not working and re.search(r" (?:is|be)\b", marker[0]):
        return [found]
    concluded = _concluded(text, letters)
    if working:
        return [concluded]
    if concluded is None or concluded[0] < end:
        return [found]
    closing = next((text[low:high] for low, high in sentences(text) if low <= concluded[0] < high), "")
    onward = _INFERENCE.search(closing) or ("=" in sentence and "=" in closing)
    return [concluded] if onward and "final" not in (before[-8:] + marker[0]).lower() else [found, concluded]


def _concluded(text: str, letters: str) -> Span | None:
    for start, end in reversed(sentences(text)[-4:]):
        sentence = text[start:end]
        if _PLEASANTRY.search(sentence):
            continue
        if letters and (letter := _letter(text, start, end, letters)):
            return letter
        if sentence.endswith("?") or _DOUBT.search(sentence) or _UNFINISHED.search(sentence.rstrip("*")):
            return None
        if re.search(r"\d|\\pi|\u03c0", sentence) and (span := trim(text, start, end)):
            return stated_value(text, *span)
        for word in re.finditer("[a-z-]+", sentence):
            if word[0] in NUMBER_WORDS and VERB.search(sentence[: word.start()]):
                return start + word.start(), start + word.end()
    return None


def _concluded_abroad(text: str, letters: str, question: str) -> list[Span | None]:
    """With no grammar to go by, the result is the number that is bold or computed, or else new."""
    for start, end in reversed(sentences(text)[-2:]):
        if letters and (letter := _letter(text, start, end, letters)):
            return [letter]
        if not (span := trim(text, start, end)) or not re.search(r"\d", text[start:end]):
            if len(spelt := [each.span() for each in HAN_NUMBER.finditer(text, start, end)]) == 1:
                return [*spelt]
            continue
        if re.search(r"(?:\b(?:\u043d\u0435|nicht|pas|no es|não é) |不是)\d", text[start:end]):
            return [None]
        numbers = [each.span() for each in FOREIGN_NUMBER.finditer(text, *span)]
        if not numbers or MATH.search(text, *span) or is_symbolic(text, *span):
            return [stated_value(text, *span)]
        stressed = [each for each in numbers if text[start : each[0]].rstrip(" $").endswith(("**", "=", "\u2248"))]
        given = set(FOREIGN_NUMBER.findall(ascii_marks(question)))
        new = {text[slice(*each)]: each for each in numbers if text[slice(*each)] not in given}
        return [*(stressed[-1:] or reversed(list(new.values()) or numbers))]
    return [None]


def _letter(text: str, start: int, end: int, letters: str) -> Span | None:
    if not letters:
        return None
    one = f"([{letters}])"
    pattern = (
        rf"^\W*{one}(?:\W*$|[).:,*]| is\b| -)|\({one}\)|\b(?i:option|choice|is|choose|pick|go with|so):? \**{one}\b"
    )
    pattern += rf"|(?:[^\x00-\x7f]|\b(?:{'|'.join(COPULAS[:8])}|la|opción)):? ?\**{one}(?![A-Za-z]| [a-z])"
    denied = rf"\bnot (?:option )?\(?{one}\b|\b{one}\)? is (?:not|wrong|incorrect)"
    matches = list(re.finditer(pattern, re.sub(denied, lambda match: "#" * len(match[0]), text[start:end])))
    if len({match[match.lastindex or 0] for match in matches}) != 1:
        return None
    position = start + matches[0].start(matches[0].lastindex or 0)
    return position, position + 1
