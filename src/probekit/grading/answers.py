"""Finding the final answer in a reply. Plain string work: boxes, then markers, then the conclusion."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from string import ascii_uppercase

from probekit.data.references import MATH, MAX_PROSE, Span, find_boxes, join_boxes, last_boxes, trim
from probekit.grading.json_replies import answer_field
from probekit.grading.languages import (
    ANSWER_WORDS,
    COPULAS,
    FOREIGN_NUMBER,
    FULL_STOPS,
    UNSPACED,
    ascii_marks,
    is_foreign,
)

_COUNTING = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
NUMBER_WORDS = {word: str(number) for number, word in enumerate(_COUNTING.split())}

_LEAD = re.compile(r"(?:\\boxed\{|<answer>|####|(?i:\banswer\b(?: is)?)[*:]*)[\s(*$]*\Z")
_END_TOKEN = re.compile(r"(?:</s>|<[|\uff5c][^<>\s]{1,30}[|\uff5c]>|<(?:eos|pad|end_of_turn|seed:eos|turn\|)>)\Z")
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
_SIGN = r"(?<![A-Za-z\d_.^/])(?:(?<!\))[-\u2212])?(?:\\?[$\u00a3\u20ac])?"
_DIGITS = (
    r"(?:\\[dt]?frac\{\d+\}\{\d+\}|\d+(?::\d+)+(?: ?[ap]\.?m\b\.?)?"
    r"|\d*\.\d*\\overline\{\d+\}|(?:\d+ )?\d+/\d+"
    r"|(?:\d{1,3}(?:(?:,\d\d)*(?:,|\{,\})\d{3}|(?:[ ']|\\,)\d{3}(?!-[a-z]))+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:e[-+]?\d+)?)"
)
_SUFFIX = r"(?: ?\\?%| (?:thousand|million|billion|and a half)\b)?"
_NUMBER = re.compile(_SIGN + _DIGITS + _SUFFIX)
_FOREIGN_NUMBER = re.compile(f"{_SIGN}(?:{FOREIGN_NUMBER}|{_DIGITS}){_SUFFIX}")
# Mathematics written in prose without delimiters, of which a number is only a part: 2x + 1, 2^10, 52_8.
_SYMBOL = (
    r"\u03c0|(?<![A-Za-z])\\?pi\b|(?:\u221a|\\?sqrt)(?:[({][^(){}]{1,20}[)}]|\d+)"
    r"|(?<=\d)(?:[\^_](?:\{-?\d+\}|-?\d+)|[\u00b2\u00b3]|(?:[xyz]{1,3}|[abin])\b(?! ?\d| (?:more|as|the)\b))"
    r"|\b[xyn](?:\^\d+|(?= ?[-+/] ?\d))"
)
_TERM = rf"(?:\d++(?:\.\d+)?| ?(?:{_SYMBOL})|\^\d+)++"
_EXPRESSION = re.compile(rf"(?<![\w.,])(?! )-?{_TERM}(?: ?[-+*/] ?{_TERM})*+")
_SENTENCE_END = re.compile(
    r"(?<!\bMr)(?<!\bMrs)(?<!\bMs)(?<!\bDr)(?<!\bSt)(?<!\bMt)(?<!\b[ap]\.m)(?<![A-Z]\.[A-Z])(?<![a-z] [A-Z](?=\. [A-Z][a-z]+\b(?! [a-z])))"
    rf"[.!?][*\"']*(?=\s|$|[{UNSPACED}])|[{FULL_STOPS}]|\n|</answer>|\\\](?= +[A-Z][a-z])"
)
_LIST_NUMBER = re.compile(r"^\d{1,2}\. +\S", re.M)
_PROSE = re.compile(
    r"(?<![\\A-Za-z])(?!sqrt|sin|cos|tan|log)(?:[A-Za-z]{3}|(?i:is|so|of)\b)|[^\W\d_\x00-\xbf\u0370-\u03ff\u2070-\u218f]|[\u0370-\u03ff]{3}"
)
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
# A clause that gives a circumstance, not the result: "after giving away 3".
_ASIDE = re.compile(
    r"\b(?:after|before|because|since|when|if|given that|while|although|once)\b(?:[^,]|,(?=\d))*"
    r"|(?<!\\)\([^()]*\)",
    re.I,
)
# A purpose or a description, which follows the result: "5 more to have 12", "than Ann, who has 3".
# It ends where the main clause may resume. "Which is" and "means that" lead to a result instead.
_OPENER = (
    r"\b(?:[Tt]o (?!(?:the|an?|his|her|their|about|approximately)\b)"
    r"|(?:who|whose|where|(?<!means )(?<!find )(?<!see )(?<!know )(?<!, )(?<!and )that"
    r"|which(?! (?:means|gives|equals|makes|leaves|results|comes|totals|simplifies)\b)"
    r"(?:(?<!, which)|(?! is\b)|(?= is \S+ (?:\w+ ){1,2}than\b))) )[a-z]+"
)
_RESUMES = r"\b(?:is|are|was|were|equals|gives|leaves|(?:will|would) be|so|and|but|for a total)\b"
_DEPENDENT = re.compile(rf"{_OPENER}(?:(?!{_OPENER}|{_RESUMES})[^,;:]|,(?=\d))*")
_ARITHMETIC = re.compile(r"\b(?:add|subtract|multipl|divid|sum|combin|simplif|round|convert)(?:[ey]|ing|i?ed)?\b", re.I)
_DETERMINER = re.compile(r"\b(?:the|all|these|those) $", re.I)
_VERB = re.compile(
    r"\b(?:is|are|was|were|be|equals?|has|have|had|gets?|got|leaves|leaving|gives(?: us)?|makes?|costs?|needs?|"
    r"pays?|takes?(?: \d+ [a-z]+)?|total of|(?:up|comes?|amounts?) to)\b:?"
    r"(?: (?:about|only|now|exactly|approximately|equal to|left with))? [*$]*$",
    re.I,
)
_PREPOSITION = re.compile(r"\b(?:of|in|for|from|on|over|per|than|among|into|by|at|with)(?: the| all)? $", re.I)


@dataclass(frozen=True)
class FoundAnswer:
    text: str
    start: int
    end: int  # `start:end` is `text`, except that it covers all the boxes of a joined answer
    alternatives: tuple[str, ...] = ()  # other values that the reply may equally mean
    is_marked: bool = True  # or else it is only what the conclusion seems to state


def find_answer(text: str, *, choices: Sequence[str] = (), question: str = "") -> FoundAnswer | None:
    """The final answer of a reply that has had its thinking removed, with its character offsets."""
    text = ascii_marks(without_end_tokens(text))
    boxes, field = find_boxes(text), answer_field(text)
    if field and _is_final(text, field[1], boxes):
        value, (start, end) = field
        is_prose = "\\boxed" in value or (len(value.split()) > 3 and re.search(r"\d", value) and _PROSE.search(value))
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
    return not boxes or boxes[-1][0] < field[1] or text.endswith(("}", "```"))


def answer_lead(prefill: str) -> str:
    """The end of a prefill, if that announces the answer. The response is read as going on from it."""
    found = _LEAD.search(prefill)
    return found[0] if found else ""


def without_end_tokens(text: str) -> str:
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
            last = not text[start + len(line) :].strip() and not _NUMBER.search(text, end, limit)
            if not (last or _NUMBER.fullmatch(line)):
                continue
        yield marker, span


def _marked(text: str, letters: str, foreign: bool) -> list[Span | None]:
    """The readings of the last marker that has any, the likeliest first."""
    for marker, span in _marked_sentences(text):
        end = span[1]
        if letter := _letter(text, *span, letters):
            return [letter]
        found = _value(text, *span)
        if foreign and found and not re.search(r"[=\\]", text[slice(*span)]):
            numbers = [each.span() for each in _FOREIGN_NUMBER.finditer(text, *span)]
            found = numbers[0] if len(numbers) == 1 and not _is_symbolic(text, *span) else found
            if len(numbers) > 1 and numbers[0][0] > span[0] + 1:  # a whole sentence, which need not be the last
                continue
        if found and (marker["terse"] or marker[0] == "<answer>" or not _NUMBER.search(text, end, end + MAX_PROSE)):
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
            return _value(text, *span)
        for word in re.finditer("[a-z-]+", sentence):
            if word[0] in NUMBER_WORDS and _VERB.search(sentence[: word.start()]):
                return start + word.start(), start + word.end()
    return None


def _concluded_abroad(text: str, letters: str, question: str) -> list[Span | None]:
    """With no grammar to go by, the result is the number that is bold or computed, or else new."""
    for start, end in reversed(sentences(text)[-2:]):
        if letters and (letter := _letter(text, start, end, letters)):
            return [letter]
        if not (span := trim(text, start, end)) or not re.search(r"\d", text[start:end]):
            continue
        numbers = [each.span() for each in _FOREIGN_NUMBER.finditer(text, *span)]
        if not numbers or MATH.search(text, *span) or _is_symbolic(text, *span):
            return [_value(text, *span)]
        stressed = [each for each in numbers if text[start : each[0]].rstrip(" $").endswith(("**", "=", "\u2248"))]
        given = set(_FOREIGN_NUMBER.findall(ascii_marks(question)))
        new = {text[slice(*each)]: each for each in numbers if text[slice(*each)] not in given}
        return [*(stressed[-1:] or reversed(list(new.values()) or numbers))]
    return [None]


def _is_symbolic(text: str, start: int, end: int) -> bool:
    return bool(re.search(r"[\^\u03c0\u221a]|\d[xyz]\b|\d ?[-+*] ?[xyn]\b", text[start:end]))


def _letter(text: str, start: int, end: int, letters: str) -> Span | None:
    if not letters:
        return None
    one = f"([{letters}])"
    pattern = rf"^\W*{one}(?:\W*$|[).:,*]| is\b| -)|\({one}\)|\b(?i:option|choice|is|choose|pick):? \**{one}\b"
    pattern += rf"|(?:[^\x00-\x7f]|\b(?:{'|'.join(COPULAS[:8])}|la|opción)):? ?\**{one}(?![A-Za-z]| [a-z])"
    matches = list(re.finditer(pattern, text[start:end]))
    if len({match[match.lastindex or 0] for match in matches}) != 1:
        return None
    position = start + matches[0].start(matches[0].lastindex or 0)
    return position, position + 1


def _value(text: str, start: int, end: int) -> Span | None:
    """The value that a sentence arrives at."""
    sentence = re.sub(r"<<[^<>]*>>", _blank, text[start:end])  # GSM8K's calculator notes
    formulas = [match.span(match.lastindex or 0) for match in MATH.finditer(sentence)]
    prose = MATH.sub(lambda match: "#" * len(match[0]), sentence)
    if _PROSE.search(prose) or len(formulas) > 1:
        numbers = [match.span() for match in _EXPRESSION.finditer(prose) if re.search(_SYMBOL, match[0])]
        numbers += [
            match.span()
            for match in _NUMBER.finditer(prose)
            if not any(low < match.end() and match.start() < high for low, high in numbers)
        ]
        formulas = [span for span in formulas if re.search(r"\d|\\(?!angle|triangle|overline)", sentence[slice(*span)])]
        span = _result(sentence, prose, sorted(numbers + formulas))
    else:
        span = formulas[0] if formulas else (0, len(sentence)) if re.search(r"[\d\\\u03c0]", sentence) else None
    if span is None:
        return None
    low, high = span
    # A calculation ends in its result, but an equation such as y = 2x + 1 is the answer as a whole.
    left, equals, right = sentence[low:high].rpartition("=")
    if equals and ("=" in left or not re.search("[a-z]", re.sub(r"\\[a-z]+|(?<=\d) ?x ?(?=\d)", "", left))):
        low = high - len(right) if not re.search(r", *[a-z] *$", left) else low
    return trim(text, start + low, start + high)


def _result(sentence: str, prose: str, values: list[Span]) -> Span | None:
    """Which of a sentence's values is its point, going by the words before each."""
    main = _ASIDE.sub(_blank, prose)
    values = [span for span in values if main[span[0]] != " "] or values
    before = {span: sentence[: span[0]].removesuffix("\\(") for span in values}
    free = [span for span in values if not _PREPOSITION.search(before[span][-40:])]
    first = next((low for low, _ in free if not _DETERMINER.search(sentence[:low][-10:])), len(main))
    for clause in _DEPENDENT.finditer(main):
        # "Add 3 and 4 to get 7" has its result in the purpose.
        verb = re.match("to (?!have|reach)", clause[0]) and _ARITHMETIC.search(main, 0, clause.start())
        calculation = verb or ("=" in clause[0] and "=" not in main[: clause.start()])
        opening = re.fullmatch(r"\W*(?:\w+,? )?(?:in order )?", main[: clause.start()], re.I) and clause[0][1] == "o"
        if (first < clause.start() and not calculation) or (opening and main[clause.end() :].startswith(",")):
            values = [span for span in values if not clause.start() <= span[0] < clause.end()] or values
    bold = [span for span in values if before[span].endswith("**") and before[span].count("**") % 2]
    computed = [span for span in values if before[span].rstrip(" *$\u00a3\u20ac\\").endswith(("=", "\u2248"))]
    computed += [span for span in values[-1:] if "=" in sentence[slice(*span)] and not prose[span[1] :].strip("#$ ")]
    stated = [span for span in values if _VERB.search(before[span][-40:])]
    free = [span for span in free if span in values]
    return next(iter(bold[-1:] + computed[-1:] + stated[-1:] + free[:1] + values[-1:]), None)


def _blank(match: re.Match[str]) -> str:
    return " " * len(match[0])
