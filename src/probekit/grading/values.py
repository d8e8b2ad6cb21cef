"""The numbers and formulas in a sentence, and which of them is its point."""

import re

from probekit.data.references import MATH, Span, trim
from probekit.grading.languages import FOREIGN_DIGITS

_COUNTING = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
NUMBER_WORDS = {word: str(number) for number, word in enumerate(_COUNTING.split())}
_SIGN = r"(?<![A-Za-z\d_.^/])(?:(?<!\))[-\u2212\u8d1f\u8ca0])?(?:\\?[$\u00a3\u20ac])?"
_DIGITS = (
    r"(?:\\[dt]?frac\{\d+\}\{\d+\}|\d+(?::\d+)+(?: ?[ap]\.?m\b\.?)?"
    r"|\d*\.\d*\\overline\{\d+\}|(?:\d+ )?\d+/\d+|[1-9]\d{0,2}(?:\.\d{3}){2,}(?!\.?\d)"
    r"|(?:\d{1,3}(?:(?:,\d\d)*(?:,|\{,\})\d{3}|(?:[ ']|\\,)\d{3}(?!-[a-z]))+(?!\d)"
    r"|\d+|(?=\.\d))(?:\.\d+)?(?:e[-+]?\d+)?)"
)
_SUFFIX = r"(?: ?\\?%| (?:thousand|million|billion|and a half)\b)?"
NUMBER = re.compile(_SIGN + _DIGITS + _SUFFIX)
FOREIGN_NUMBER = re.compile(f"{_SIGN}(?:{FOREIGN_DIGITS}|{_DIGITS}){_SUFFIX}")
# Mathematics written in prose without delimiters, of which a number is only a part: 2x + 1, 2^10, 52_8.
_SYMBOL = (
    r"\u03c0|(?<![A-Za-z])\\?pi\b|(?:\u221a|\\?sqrt)(?:[({][^(){}]{1,20}[)}]|\d+)"
    r"|(?<=\d)(?:[\^_](?:\{-?\d+\}|-?\d+)|[\u00b2\u00b3]|(?:[xyz]{1,3}|[abin])\b(?! ?\d| (?:more|as|the)\b))"
    r"|\b[xyn](?:\^\d+|(?= ?[-+/] ?\d))"
)
_TERM = rf"(?:\d++(?:\.\d+)?| ?(?:{_SYMBOL})|\^\d+)++"
_EXPRESSION = re.compile(rf"(?<![\w.,])(?! )-?{_TERM}(?: ?[-+*/] ?{_TERM})*+")
PROSE = re.compile(
    r"(?<![\\A-Za-z])(?!sqrt|sin|cos|tan|log)(?:[A-Za-z]{3}|(?i:is|so|of)\b)|[^\W\d_\x00-\xbf\u0370-\u03ff\u2070-\u218f]|[\u0370-\u03ff]{3}"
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
VERB = re.compile(
    r"\b(?:is|are|was|were|be|equals?|has|have|had|gets?|got|leaves|leaving|gives(?: us)?|makes?|costs?|needs?|"
    r"pays?|takes?(?: \d+ [a-z]+)?|total of|(?:up|comes?|amounts?) to)\b:?"
    r"(?: (?:about|only|now|exactly|approximately|equal to|left with))? [*$]*$",
    re.I,
)
_PREPOSITION = re.compile(r"\b(?:of|in|for|from|on|over|per|than|among|into|by|at|with)(?: the| all)? $", re.I)


def is_symbolic(text: str, start: int, end: int) -> bool:
    return bool(re.search(r"[\^\u03c0\u221a]|\d[xyz]\b|\d ?[-+*] ?[xyn]\b", text[start:end]))


def stated_value(text: str, start: int, end: int) -> Span | None:
    """The value that a sentence arrives at."""
    sentence = re.sub(r"<<[^<>]*>>", _blank, text[start:end])  # GSM8K's calculator notes
    formulas = [match.span(match.lastindex or 0) for match in MATH.finditer(sentence)]
    prose = MATH.sub(lambda match: "#" * len(match[0]), sentence)
    if PROSE.search(prose) or len(formulas) > 1:
        numbers = [match.span() for match in _EXPRESSION.finditer(prose) if re.search(_SYMBOL, match[0])]
        numbers += [
            match.span()
            for match in NUMBER.finditer(prose)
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
    stated = [span for span in values if VERB.search(before[span][-40:])]
    free = [span for span in free if span in values]
    return next(iter(bold[-1:] + computed[-1:] + stated[-1:] + free[:1] + values[-1:]), None)


def _blank(match: re.Match[str]) -> str:
    return " " * len(match[0])
