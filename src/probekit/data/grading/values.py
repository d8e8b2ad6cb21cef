"""An answer or a reference as a typed value: a number, a time, a date, a formula, a list, yes or no, or words."""

import re
import unicodedata
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from string import ascii_lowercase

from probekit.data.grading.languages import TEXT_COMMAND, ascii_marks
from probekit.data.grading.units import unit_of
from probekit.data.grading.words import MONTHS, NUMBER_WORDS, keys, word_set

LONGEST = 1000  # characters of an answer or a reference


@dataclass(frozen=True)
class Number:
    value: Fraction
    step: Fraction = Fraction(0)  # the worth of its last digit, if it is a decimal and so may have been rounded
    scale: Fraction = Fraction(1)  # of "%" or "million", which the other side may leave out
    unit: str = ""  # or what it counts

    @property
    def digits(self) -> int:
        """The significant ones of a decimal."""
        return len(str(int(abs(self.value) / self.step))) if self.step else 0


@dataclass(frozen=True)
class Time:
    """Without `half`, it may be a ratio."""

    parts: tuple[int, ...]
    half: str  # "a", "p" or empty


@dataclass(frozen=True)
class Date:
    parts: frozenset[str]


@dataclass(frozen=True)
class Formula:
    latex: str
    unit: str = ""


@dataclass(frozen=True)
class Equation:
    latex: str
    left: str
    right: "Value"


@dataclass(frozen=True)
class Several:
    latex: str
    parts: tuple["Value", ...]
    link: str  # ",", "or" or "≈"


@dataclass(frozen=True)
class Brackets:
    text: str


@dataclass(frozen=True)
class Words:
    text: str


Value = Number | Time | Date | Formula | Equation | Several | Brackets | Words | bool

SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺"
SCALES = {"%": Fraction(1, 100), "percent": Fraction(1, 100), "dozen": Fraction(12)} | {
    word: Fraction(10**power)
    for word, power in (("hundred", 2), ("thousand", 3), ("million", 6), ("billion", 9), ("trillion", 12))
}
_MONTH = "|".join(f"{month[:3]}(?:{month[3:]}|\\.)?" for month in MONTHS) + r"|sept\.?"
_DAY = r"[0-3]?\d(?:st|nd|rd|th)?\b(?![.,:]\d)"
DATE = (
    rf"(?i:(?:{_DAY} (?:of )?(?:{_MONTH})(?![a-z])|\b(?:{_MONTH}) (?:{_DAY}|(?=\d{{4}})))(?: ?,? ?\d{{4}}\b)?)"
    r"|\d{4}-(?:0[1-9]|1[0-2])-[0-3]\d\b|\d{2,4} (?:BCE?|AD|CE)\b|AD \d+"
)
TIME = r"\d+(?:(?::| : )\d+)+(?: ?(?i:[ap]\.? ?m)\b\.?)?|\d\d? ?(?:[ap]\.m\b\.?|[AP]\.?M\b|am\b)"
_DATE, _TIME = re.compile(DATE), re.compile(TIME)
_GROUPED = r"[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?!\d)"
POWER = (  # of ten
    r"(?:[eE]|[ $]*(?:[xX*·\u00d7\u22c5]|\\times|\\cdot|times)[ $~]*10[ $]*(?:\^|\*\*|<sup>|to the (?:power of )?) ?)"
    r"(?:[{(] ?[-+\u2013]?\d{1,3} ?[})]|[-+\u2013]?\d{1,3}(?!\d)(?:th\b|</sup>)?)"
)
_NUMBER = re.compile(
    r"(?P<sign>[-+]?) ?(?:(?:(?P<whole>\d+) )?(?P<above>\d+) ?/ ?(?P<below>0*[1-9]\d*)(?![.\d])"
    rf"|(?P<digits>{_GROUPED}|\d+|(?=\.\d))(?:\.(?P<places>\d*)(?:\\(?:overline|bar) ?\{{?(?P<period>\d+)\}}?)?)?"
    rf"(?P<power>{POWER})?)(?P<half> and (?:a|one)[ -]half)?"
    rf"(?: ?(?P<scale>{'|'.join(SCALES)})(?![a-z])|(?:st|nd|rd|th)\b|_[{{(]? ?(?P<base>\w+) ?[)}}]?$)?"
)
_PARTS = {"half": 2, "halves": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "eighth": 8, "tenth": 10}
_NUMBER_WORD = "|".join(sorted(NUMBER_WORDS, key=len, reverse=True))
SPELT = (
    rf"(?i:(?P<count>(?:{_NUMBER_WORD})(?:(?:[ -]|(?<=hundred) and )(?:{_NUMBER_WORD}|{'|'.join(SCALES)}))*)\b"
    rf"(?:(?P<and_a_half> and a half)|[ -](?P<part>{'|'.join(_PARTS)})s?(?![ -]grade))?)\b"
)
_SPELT = re.compile(rf"(?P<minus>-)?{SPELT}")
_ERROR_BAR = re.compile(r"\d ?\\pm ?\d*\.|\.\d+ ?\\pm")
_WORD_BETWEEN_DIGITS = re.compile(r"\d ?\\text\{ ?[A-Za-z]+ ?\} ?\d")  # 3 R 2 is no product
_INTEGER = re.compile(r"-?\d+")
_DECIMAL = re.compile(r"-?\d+(?:\.\d+)?")
_REWRITES = [
    (re.compile(pattern), new)
    for pattern, new in (
        (r",\\! *|\{,\}", ","),
        (r"\{\\rm ", r"\\text{"),
        (r"\\frac\{(\\(?:text|mathrm)\{[^{}]*\}[^{}]*)\}\{(\\(?:text|mathrm)\{[^{}]*\}[^{}]*)\}", r"\1/\2"),  # a unit
        (r"(?<=\d)\\,(?=\d{3})|\\?[$£€]|\\(?:left|right|displaystyle|boxed|rm)(?![a-z])|\\!", ""),
        (r"(?<!\\)\\[,;: ()\[\]]|~|\\q?quad", " "),
        (r"(?<![\w)}*])(\*\*?|`|__)(?=\S)([^*`]+)\1(?![\w(])", r"\2"),  # Markdown, but not 2**3
        (r"(?:\{ ?\})? ?(?:\^ ?\\circ|\^? ?\{ ?\\circ ?\})|\\(?:text)?degree", "°"),
        (r"^\{(-?[\d.]+)\}$", r"\1"),
        (r"\\mathrm\{([eid])\}", r"\1"),
        (rf"^(?i:(?:negative|minus) (?=\d|(?:{_NUMBER_WORD})\b))", "-"),
        (r"^(?i:(?:at )?about|approximately|approx\.|around|roughly|exactly|either|both|≈) ?(?=[-.\d\\])", ""),
    )
]
_SPELLINGS = {
    "\\dfrac": "\\frac",
    "\\tfrac": "\\frac",
    "\\%": "%",
    "\\approx": "≈",
    "\u2013": "-",
    "\u2044": "/",
    "\\&": "&",
    "qslant": "q",
    "±": "\\pm ",
    "∞": "\\infty ",
}
_UNIT_SPELLINGS = {"\\cdot": "·", "\\mu ": "μ", "\\mu": "μ", "\\Omega": "Ω", "\\AA": "Å", "μ ": "μ", "k Ω": "kΩ"}
_BETWEEN_WORDS = str.maketrans("/-·", "   ", ".'")
_RAISED = re.compile(f"[{SUPERSCRIPTS}]+|(?=[¼-¾⅐-⅞])")
_FRACTION = re.compile(r"\\frac ?(?:\{ ?(\d+) ?\}|(\d)) ?(?:\{ ?(\d+) ?\}|(\d))")
_SEPARATOR = re.compile(
    rf"(?<![\d.,]){_GROUPED}(?!,\d)|(?P<open>[(\[{{](?!or ))|(?P<close>[)\]}}])"
    r"|(?P<link>[,;]? \(?(?:and/or|and|or) |[,;≈=])"
)
_LETTERS = re.compile(r"\\[A-Za-z]+(?:(?<=begin)\{\w+\}(?:\{[lrc|]+\})?|(?<=end)\{\w+\})?|([^\W\d_]+)")
_TRUTH = re.compile(r"(yes|no|true|false)(?:$| ?[,:;!(—-](?!\w)|\.(?! ?\d)| (?:because|since)\b)", re.I)
_FUNCTIONS = word_set("sqrt sin cos tan cot sec csc log ln exp pi arcsin arccos arctan sinh cosh tanh mod inf")
# Words that change the number before them, so they are not what it counts.
_OPERATIONS = _FUNCTIONS - {"sec"} | word_set(
    "or and factorial plus minus root divided power squared cubed halves half third thirds fourths fifths tenths"
)


@lru_cache(2**14)
def parse(text: str) -> Value:
    if text.strip() and not text.strip("()[]{}<> \\"):
        return Brackets("".join(text.replace("\\", "").split()))
    value = _parse(_tidy(text))
    is_money = text.lstrip("-").startswith(("$", "\\$")) and text.count("$") == 1
    return replace(value, unit="dollar") if is_money and isinstance(value, Number) and not value.unit else value


def is_words(text: str) -> bool:
    return isinstance(parse(text), Words)


def _parse(latex: str) -> Value:
    plain = _plain(latex)
    truth = _TRUTH.match(plain)
    if truth and not _TRUTH.fullmatch(plain[truth.end() :].strip()):
        return truth[1].lower() in ("yes", "true")
    if _DATE.fullmatch(plain):
        year, *rest = plain.split("-")
        spelt = f"{year} {MONTHS[int(rest[0]) - 1]} {rest[1]}" if rest else plain
        return Date(frozenset(each.lstrip("0") for each in keys(spelt)) - {"of", "ad", "ce"})
    if _TIME.fullmatch(plain):
        clock = plain.rstrip("apmAPM. ")
        return Time(tuple(map(int, clock.split(":"))), plain[len(clock) :].strip()[:1].lower())
    value = _number(latex, plain) or _spaced_numbers(plain) or _compound(latex) or _both_signs(latex)
    return value or _formula(latex, plain) or Words(plain)


def _tidy(text: str) -> str:
    """Drop what is only typography."""
    text = _RAISED.sub(lambda match: f"^{{{match[0]}}}" if match[0] else " ", ascii_marks(text[:LONGEST]))
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    for old, new in _SPELLINGS.items():
        text = text.replace(old, new)
    for pattern, new in _REWRITES:
        text = pattern.sub(new, text.strip())
    return " ".join(text.split()).rstrip(". ")


def _plain(latex: str) -> str:
    text = TEXT_COMMAND.sub(r" \1", TEXT_COMMAND.sub(r" \1", latex))
    for old, new in _UNIT_SPELLINGS.items():
        text = " ".join(text.replace(old, new).split())
    return text.rstrip(". ")


def plain_text(text: str) -> str:
    """Without LaTeX's and Markdown's typography."""
    return _plain(_tidy(text))


def _spelt_number(text: str) -> Fraction | None:
    """Of "nine" or "two hundred and forty-one"."""
    total = group = Fraction(0)
    words = text.lower().replace("-", " ").replace("hundred and ", "hundred ").split()
    for index, word in enumerate(words):
        if word in NUMBER_WORDS and group % (10 if NUMBER_WORDS[word] < 10 else 100) == 0 and group != 10:
            group += NUMBER_WORDS[word]
        elif word in ("dozen", "hundred") and index:
            group *= SCALES[word]
        elif SCALES.get(word, 0) > 100 and index:
            total, group = total + group * SCALES[word], Fraction(0)
        else:
            return None
    return total + group if words else None


def _number(latex: str, plain: str) -> Number | None:
    spelt = _SPELT.match(plain)
    value = _spelt_number(spelt["count"]) if spelt else None
    if spelt and value is not None and _is_unit(plain[spelt.end() :], True):
        value += Fraction(1, 2) if spelt["and_a_half"] else 0
        scale = Fraction(1, _PARTS[spelt["part"].lower()] if spelt["part"] else 1)  # "three quarters" may be coins
        return Number(-value if spelt["minus"] else value, scale=scale, unit=plain[spelt.end() :].strip())
    plain = _FRACTION.sub(lambda match: f" {match[1] or match[2]}/{match[3] or match[4]}", plain, count=1)
    plain = " ".join(plain.split())
    match = _NUMBER.match(plain)
    if not match or not _is_unit(plain[match.end() :], bool(TEXT_COMMAND.search(latex))):
        return None
    places, period, step = match["places"] or "", match["period"], Fraction(0)
    if match["below"]:
        value = int(match["whole"] or 0) + Fraction(int(match["above"]), int(match["below"]))
    else:
        step = Fraction(10) ** (int(_INTEGER.findall(match["power"] or "0")[-1]) - len(places))
        value = int(match["digits"].replace(",", "").replace(" ", "") + places) * step
        value += Fraction(int(period), 10 ** len(period) - 1) * step if period else 0
    value += Fraction(1, 2) if match["half"] else 0
    unit = f"base {NUMBER_WORDS.get(match['base'], match['base'])}" if match["base"] else plain[match.end() :].strip()
    step = step if places and not period else Fraction(0)
    return Number(-value if match["sign"] == "-" else value, step, SCALES.get(match["scale"], Fraction(1)), unit)


def _is_unit(tail: str, is_text: bool) -> bool:
    """Whether what follows a number is its unit or what it counts, and not a variable or an operation."""
    if tail in ("", "°") or (tail not in "mgshl" and unit_of(tail)):  # 5m is a product
        return True
    words = [word.partition("^")[0].strip("(){}") for word in tail.translate(_BETWEEN_WORDS).split()]
    are_words = all(word.isalpha() or (word[:1].isdecimal() and "^{" in tail) for word in words)
    if not (are_words and tail[:1] == " " and tail[1:2].isalpha()):
        return False
    is_title = sum(word.istitle() and len(word) > 2 for word in words) > 1  # 10 Downing Street
    is_counted = any(is_prose(word) or (word[:-1].isupper() and word[2:].endswith("s")) for word in words)  # DVDs
    return _OPERATIONS.isdisjoint(map(str.lower, words)) and (is_text or (is_counted and not is_title))


def is_prose(word: str) -> bool:
    """Whether letters are a word, and not a function or a product such as xy, abc or mgh."""
    if not word.isascii():
        return len(word) > 2 or word[0] > "\u03ff" or any(map(str.isascii, word))
    lower = word.lower()
    has_vowel = not set(lower).isdisjoint("aeiou") or ("y" in lower and set(lower).isdisjoint("xz"))
    is_product = lower in _FUNCTIONS or lower in ascii_lowercase or "xy" in lower[-3:] or not has_vowel
    return (len(word) > 2 and not is_product) or lower in ("is", "so", "of", "to", "or", "it", "we")


def prose_words(text: str) -> list[str]:
    return [word for word in _LETTERS.findall(text) if word and is_prose(word)]


def _compound(latex: str) -> Value | None:
    """A list or an equation, by the marks that stand outside all brackets."""
    text = TEXT_COMMAND.sub(lambda match: f" {match[1]} " if match[1].strip(", ") in ("and", "or") else match[0], latex)
    text, depth, marks = " ".join(text.split()), 0, []
    for match in _SEPARATOR.finditer(text):
        depth += bool(match["open"]) - bool(match["close"] and depth)
        if match["link"] and not depth and text[match.start() - 1 : match.start()] not in "<>!":
            marks.append(match)
    links = [each for each in marks if each[0] not in "=≈"] or [each for each in marks if each[0] == "≈"] or marks[-1:]
    if not links or len(marks) > 50:
        return None
    starts, ends = [0, *(each.end() for each in links)], [*(each.start() for each in links), len(text)]
    pieces = [text[start:end].strip() for start, end in zip(starts, ends, strict=True)]
    if "(" in links[-1][0]:
        pieces[-1] = pieces[-1].removesuffix(")")
    parts = tuple(map(_parse, pieces))
    if links[0][0] == "=" and isinstance(parts[1], Several):
        return _both_signs(text)
    if links[0][0] == "=":
        return None if isinstance(parts[1], Words) else Equation(text, pieces[0].replace(" ", ""), parts[1])
    link = "≈" if links[0][0] == "≈" else "or" if any("or" in each[0] for each in links) else ","
    if any(isinstance(part, Words) for part in (parts[-1:] if link == "≈" else parts)):
        return None
    if link != "≈":
        parts = tuple(each for part in parts for each in (part.parts if isinstance(part, Several) else [part]))
    return Several(", ".join(pieces), parts, link)


def _spaced_numbers(plain: str) -> Several | None:
    """A list such as 7 12 30, which math-verify would add up. 7 -3 is a difference."""
    pieces = plain.split()
    if not all(map(_DECIMAL.fullmatch, pieces)) or all(piece[0] == "-" for piece in pieces[1:]):
        return None
    return Several(", ".join(pieces), tuple(map(_parse, pieces)), ",")


def _both_signs(latex: str) -> Several | None:
    """The two values of x = ±2."""
    if latex.count("\\pm") != 1 or has_error_bar(latex):
        return None
    before, _, after = latex.partition("\\pm")
    plus = "+" if before.strip()[-1:] not in "=({[," else ""
    pieces = [before + sign + after.lstrip() for sign in (plus, "-")]
    parts = tuple(map(_parse, pieces))
    return None if isinstance(parts[0], Words) else Several(", ".join(pieces), parts, ",")


def has_error_bar(latex: str) -> bool:
    return bool(_ERROR_BAR.search(latex))


def _formula(latex: str, plain: str) -> Formula | None:
    unit = ""
    starts = [match.start() for match in TEXT_COMMAND.finditer(latex)][:1]
    for start in starts or [index for index, each in enumerate(latex) if each == " "][-3:]:
        head, tail = latex[:start].strip(), _plain(latex[start:])
        is_number = head[-1:].isdecimal() or head.endswith(("}", "π", "pi"))
        if is_number and (starts or len(tail) > 1) and _is_unit(f" {tail}", bool(starts)):
            latex, plain, unit = head, _plain(head), tail
            break
    if latex.endswith("°"):
        latex, unit = latex[:-1], f"°{unit}"
    if _WORD_BETWEEN_DIGITS.search(latex):
        return None
    has_commands = any(mark in TEXT_COMMAND.sub("", latex) for mark in "\\^")
    is_symbol = plain[:1].isupper() and plain.strip("+#").replace("&", "").replace(".", "").replace(" ", "").isalnum()
    if len(prose_words(plain)) > has_commands or is_symbol or not any(map(str.isalnum, plain)):
        return None
    return Formula(latex, unit)
