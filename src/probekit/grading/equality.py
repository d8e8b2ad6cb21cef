"""Whether an answer means the same as the reference. Numbers and words are settled without sympy."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from string import ascii_lowercase

from probekit.grading.languages import UNSPACED, ascii_marks
from probekit.grading.values import NUMBER_WORDS
from probekit.grading.verifier import Undecided, equivalent, size_of
from probekit.grading.words import MONTHS, keys, same_phrase

_LONGEST = 1000  # characters of an answer or a reference
_TEXT = r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}"
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+"
_QUANTITY = re.compile(
    rf"(?P<sign>[-+]?)\s*(?:(?P<whole>\d+) )??(?P<value>\d+/0*[1-9]\d*"
    rf"|(?:{_GROUPED}|\d+|(?=\.\d))(?:\.(?P<places>\d*))?(?:[eE][-+]?\d{{1,3}})?)"
    r"(?P<unit>\s*%|\s+[A-Za-z][A-Za-z ./'-]*(?:\^\{?[23]\}?)?"
    r"|(?:[ck]m|mm|kg|ml|ft|mph|st|nd|rd|th)(?:\^[23])?)?"
)
_SCALES = {"%": Fraction(1, 100), "dozen": Fraction(12)} | {
    word: Fraction(10**power) for word, power in (("hundred", 2), ("thousand", 3), ("million", 6), ("billion", 9))
}
_SPELLINGS = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, "
    "in inch inche, ft foot feet, yd yard, mi mile, g gram, kg kilogram, lb pound, oz ounce, "
    "ml milliliter, l liter litre, sec second, min minute, h hr hour, day, week, month, year, "
    "cent, dollar, degree, radian, % percent"
)
_UNITS = {spelling: unit.split()[0] for unit in _SPELLINGS.split(", ") for spelling in unit.split()}
_SHORT_WORDS = "am pm sq cu cc mg qt pt pc yr wk kw hz mph kph kmh mpg rpm tsp tbsp st nd rd th of to on at tv dvd cd"
# Words that change the number before them, so they are no unit.
_OPERATION = re.compile(
    r"\b(?:pi|or|factorial|plus|minus|sqrt|root of|sin|cos|tan|ln|exp|log [a-z]|times [b-z]|divided|power|"
    r"and (?:an?|one|two|three))\b|^\W*(?:squared|cubed|halves|thirds?|fourths|fifths|tenths)\W*$|(?: - ?| -)[a-z]\b",
    re.I,
)
_SYMBOLS = r"[A-Z][a-z]\b|[K-Z]$|(?:[A-Z][a-z]?\d*){2,}+$"  # Fe, K, H2O
_BASE = re.compile(r"([\dA-F.]+)_[{( ]*(\w+)[}) ]*")
_CLOCK = re.compile(r"(\d+(?::\d+)+) ?(?:([ap])\.? ?m\b\.?)?", re.I)


@dataclass(frozen=True)
class _Quantity:
    value: Fraction
    unit: str
    error: Fraction  # how far from `value` the number may lie, if it was rounded to many places


def same_answer(reference: str, answer: str) -> bool:
    """Raises `Undecided` when the reference cannot be understood or the comparison does not finish."""
    if len(reference) > _LONGEST:
        raise Undecided("unparsable reference")
    if len(answer) > _LONGEST:
        raise Undecided("the answer is too long to compare")
    reference, answer = _tidy(reference), _tidy(answer)
    gold, found = _plain(reference), _plain(answer)
    if not gold:
        raise Undecided("unparsable reference")
    if gold == found:
        return True
    if _is_date(gold) and _is_date(found):
        return same_phrase(gold, found)
    if (a := _quantity(reference)) and (b := _quantity(re.sub(r"^[A-Za-z] ?= ?", "", answer))):
        return _same_quantity(a, b)
    if a and "," not in gold and len(parts := answer.split(", ")) > 1 and all(map(_quantity, parts)):
        return all(same_answer(reference, part) for part in parts)  # one value, written two ways?
    if (ours := _BASE.fullmatch(gold)) and (theirs := _BASE.fullmatch(found)):
        return len({(side[1].lstrip("0"), NUMBER_WORDS.get(side[2], side[2])) for side in (ours, theirs)}) == 1
    if re.fullmatch(r"-?\d+(?:\.\d{3})*,\d+", gold) and not a and re.fullmatch(r"-?\d+\.\d+", found):
        raise Undecided("unparsable reference: its comma may be a decimal point")
    if clock := _CLOCK.fullmatch(gold):
        if other := _CLOCK.fullmatch(found):
            halves = {half.lower() for half in (clock[2], other[2]) if half}
            return clock[1].lstrip("0") == other[1].lstrip("0") and len(halves) < 2
        return not clock[2] and clock[1].count(":") == 1 and same_answer(gold.replace(":", "/"), answer)
    if is_words(reference):
        return same_phrase(gold, found) and not re.search(r"[+*/^\\]", found.replace(gold, ""))
    if re.fullmatch(r"\(?[A-Z]\)?", gold):
        return found.strip("()").upper() == gold.strip("()") or found.startswith(f"({gold.strip('()')})")
    listed = any(re.search(r"\d, +-?\d", side) for side in (gold, found))
    return equivalent(_latex(reference, listed), _latex(answer, listed))


def canonical(answer: str) -> str:
    """One spelling for equal numbers, and for text that differs only in case or typography.

    Unlike `same_answer` it does no algebra, which would take far too long for every pair of samples in a store.
    """
    tidy = _tidy(answer[:_LONGEST])
    if is_phrase(tidy):
        return "".join(keys(_plain(tidy)))
    if quantity := _quantity(re.sub(r"^[A-Za-z] ?= ?", "", tidy)):
        return str(quantity.value)
    return "".join(re.sub(r"\bthe\b", "", _plain(tidy).casefold()).split())


def comparison_keys(answer: str) -> list[float | str | None]:
    """Two answers can be the same only if they share a text or nearly share a size. None stands for any key."""
    if len(answer) > _LONGEST:
        return [answer]
    tidy = _tidy(answer)
    plain = _plain(tidy)
    if _BASE.fullmatch(plain) or _CLOCK.fullmatch(plain) or re.fullmatch(r"\(?[A-Z]\)?", plain):
        return [None]
    found: list[float | str | None] = [plain]
    if re.search(r"[^\W\d]{2}", re.sub(r"\\[a-z]+", "", plain)):  # words, or a product of letters, in any order
        found.append("".join(sorted("".join(key for key in keys(plain) if key != "and"))))
    whole, first = (_quantity(re.sub(r"^[A-Za-z] ?= ?", "", each)) for each in (tidy, tidy.partition(", ")[0]))
    if quantity := whole or first:
        size = min(abs(quantity.value), Fraction(10**290))
        found += [float(size), float(size * _SCALES.get(quantity.unit.partition(" ")[0], 1))]
    if (whole and not whole.unit and "," not in tidy) or is_words(tidy):
        return found
    try:
        return found + [size_of(latex) for latex in {_latex(tidy, listed) for listed in (False, True)}]
    except Undecided:
        return found if whole else [None]


def plain_text(text: str) -> str:
    """Without LaTeX's and Markdown's typography."""
    return _plain(_tidy(text[:_LONGEST]))


def is_phrase(reference: str) -> bool:
    """Whether a reference is sought as words in a sentence: also a date, U2, or 10 Downing Street."""
    text = plain_text(reference)
    if is_words(reference) or (_is_date(text) and "\\" not in text):
        return True
    if re.search(r"[\\^=*<>_]", reference) or _CLOCK.fullmatch(text) or text.lower() in NUMBER_WORDS:
        return False
    if quantity := _quantity(reference):
        return bool(re.search(r"\b[A-Z][a-z]{2} ?[a-z]* [A-Z]", text)) and quantity.unit not in _UNITS
    if re.match(r"(?!sqrt|arc|[a-z]{3}h\b)[a-z]{4,} ", text) and not re.search(r"[+/]|\d ?-", text):
        return True
    return bool(re.match(rf"[A-Z][A-Za-z]{{2,}}|[A-Z]\.?[A-Z]\b|[A-Z](?:\d+$|\+\+|#)|{_SYMBOLS}", text))


def is_words(reference: str) -> bool:
    """Whether a reference is a name or a phrase, as opposed to mathematics."""
    reference = _tidy(reference[:_LONGEST])
    if "\\circ" in reference:
        return False
    text = _plain(reference)
    wordy = re.search(rf"[^\W\d_]{{3}}|^no$|^[{UNSPACED}\u0900-\u0dff\uac00-\ud7af]", text, re.I) and not re.search(
        r"[\\^=+*<>(]|\d,? (?:and|or) -?\d", text
    )
    words = re.findall(r"[^\W\d_]+", text)
    algebra = text == reference and (
        all(map(_is_variables, words)) or re.match(r"-?\d+ ?(?:sin|cos|tan|log|sqrt)\b", text)
    )
    return bool(wordy) and not algebra and _quantity(reference) is None


def _is_variables(word: str) -> bool:
    """Whether letters outside \\text{} are a product, such as xy or abc, and not a word."""
    if {word.lower(), word.lower().removesuffix("s")} & {*_UNITS, *_SHORT_WORDS.split(), "no"}:
        return False
    short = re.fullmatch(r"[a-zA-Z]{1,2}|[b-df-hj-np-tv-xz]{3,4}|[a-z]{0,2}(?:xy|yz|xz|yx)[a-z]?", word)
    return bool(short) or word in ascii_lowercase


def _tidy(text: str) -> str:
    """Drop what is only typography."""
    text = re.sub("[\u00b2\u00b3]", r"^\g<0>", ascii_marks(text)).replace("\u00b0", "^\\circ")
    text = re.sub("[\u2212\u2013]", "-", text)
    text = unicodedata.normalize("NFKC", re.sub("(?=[\u00bc-\u00be])", " ", text)).replace("\u2044", "/")
    text = re.sub(r",\\! *|\{,\}", ",", text)
    text = re.sub(r"(?<=\d)\\,(?=\d{3})|\\?[$\u00a3\u20ac]|\\(?:left|right|displaystyle)(?![a-z])|\\!", "", text)
    text = re.sub(r"(?<!\\)\\[,;: ()\[\]]|~|\\q?quad", " ", text)
    if re.fullmatch(r"-?[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?", text):
        text = text.replace(" ", "")
    text = re.sub(r"\\[dt]frac", r"\\frac", text)
    text = re.sub(r"(?<![\w)}*])(\*\*?|`)(?=\S)([^*`]+)\1(?![\w(])", r"\2", text)  # Markdown, but not 2**3
    text = re.sub(r"(?<![\d.])(\d*)\.(\d*) ?\\(?:overline|bar) ?(?:\{(\d+)\}|(\d))", _repeating, text)
    text = re.sub(r"(?<![\d./])(\d+) ?(\\text\{)? ?and (?:a|one)[ -]half\b", r"\1.5\2", text).replace("\\text{}", "")
    return " ".join(text.split()).rstrip(". ")


def _repeating(match: re.Match[str]) -> str:
    fixed, period = f"0{match[1]}{match[2]}", match[3] or match[4]
    value = Fraction(int(fixed + period) - int(fixed), (10 ** len(period) - 1) * 10 ** len(match[2]))
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def _plain(text: str) -> str:
    text = re.sub(_TEXT, r" \1", text).replace("\\%", "%")
    text = re.sub(r"\^ ?(?:\\circ|\{\\circ\})", " degrees", text)
    text = re.sub(r"\\frac\{(\d+)\}\{(\d+)\}(?= [A-Za-z]{2}|$)", r" \1/\2", text)
    text = " ".join(text.split()).rstrip(". ")
    return NUMBER_WORDS.get(text.lower(), text)


def _quantity(text: str) -> _Quantity | None:
    match = _QUANTITY.fullmatch(_plain(text))
    if not match or (match["whole"] and "/" not in match["value"]):
        return None
    unit = (match["unit"] or "").strip().lower()
    if re.fullmatch(r"[a-z]|[a-z]\^.*", unit) and unit[0] not in "mglhs":
        return None  # a variable
    bare = re.findall("[A-Za-z]+", match["unit"] or "") if not re.search(_TEXT, text) else []
    product = bare and (all(map(_is_variables, bare)) or re.fullmatch(r"[a-z](?: [a-z])+", unit))
    if (product and unit != "s") or _OPERATION.search(unit):
        return None
    value = Fraction(match["value"].replace(",", "")) + int(match["whole"] or 0)
    places = match["places"] or ""
    rounded = len(places.lstrip("0")) >= 5 and len(places) >= 6 and "e" not in match["value"].lower()
    error = max(Fraction(1, 2 * 10 ** len(places)), value / 10**14) if rounded else Fraction(0)
    word = unit.removesuffix("s")
    return _Quantity(-value if match["sign"] == "-" else value, _UNITS.get(word, word), error)


def _same_quantity(a: _Quantity, b: _Quantity) -> bool:
    if a.unit != b.unit and a.unit in _UNITS and b.unit in _UNITS:
        return False
    one = Fraction(1)
    # 10% may answer "what percentage?" (10) or "what fraction?" (0.1), and "2 million" likewise.
    scale_a, scale_b = (_SCALES.get(side.unit.partition(" ")[0], one) for side in (a, b))
    readings = [(scale_a, scale_b)] + [(one, one)] * (one in (scale_a, scale_b))
    return any(abs(a.value * x - b.value * y) <= max(a.error * x, b.error * y) for x, y in readings)


def _is_date(text: str) -> bool:
    return not MONTHS.isdisjoint(keys(text)) and bool(re.search(r"\d", text))


def _latex(text: str, listed: bool) -> str:
    """Spell out what math-verify would misread."""
    unit = re.search(r"(?<=[\d}])\s*\\(?:text|mbox|mathrm)\s*\{([A-Za-z ./'-]{2,})\}(?:\^\{?[23]\}?)?$", text)
    if unit and _OPERATION.search(unit[1]):
        raise Undecided("words after the number may change its value")
    text = text[: unit.start()] if unit else text
    text = re.sub(r"\u03c0|(?<![\\A-Za-z])pi\b", r"\\pi ", text)
    text = re.sub(r"(?:\u221a|(?<!\\)sqrt) ?(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+))", r"\\sqrt{\1\2\3}", text)
    text = re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)\b", r"(\1 \\cdot 10^{\2})", text)
    text = re.sub(r"(?<![\w.])0+(?=\d)(?<!,0)(?<!,00)", "", text)
    if listed or re.fullmatch(r"(?:[(\[]|\\\{).*[)\]}]", text):
        return re.sub(r"(?<=\d),(?=[1-9])", ", ", text)
    return re.sub(rf"(?<![\d,.]){_GROUPED}(?![\d,])", lambda number: number[0].replace(",", ""), text)
