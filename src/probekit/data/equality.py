"""Whether an answer means the same as the reference. Numbers and words are settled without sympy."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

from probekit.data.answers import NUMBER_WORDS
from probekit.data.verifier import Undecided, equivalent

_LONGEST = 1000  # characters of an answer or a reference
_TEXT = r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}"
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+"
_QUANTITY = re.compile(
    rf"(?P<sign>[-+]?)\s*(?:(?P<whole>\d+) )??(?P<value>\d+/0*[1-9]\d*"
    rf"|(?:{_GROUPED}|\d+|(?=\.\d))(?:\.(?P<places>\d*))?(?:[eE][-+]?\d{{1,3}})?)"
    r"(?P<unit>\s*%|\s+[A-Za-z][A-Za-z ./]*(?:\^\{?[23]\}?)?"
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
    if (a := _quantity(gold)) and (b := _quantity(re.sub(r"^[A-Za-z] ?= ?", "", found))):
        return _same_quantity(a, b)
    if re.fullmatch(r"-?\d+(?:\.\d{3})*,\d+", gold) and not a and re.fullmatch(r"-?\d+\.\d+", found):
        raise Undecided("unparsable reference: its comma may be a decimal point")
    if clock := _CLOCK.fullmatch(gold):
        if other := _CLOCK.fullmatch(found):
            halves = {half.lower() for half in (clock[2], other[2]) if half}
            return clock[1].lstrip("0") == other[1].lstrip("0") and len(halves) < 2
        return not clock[2] and clock[1].count(":") == 1 and same_answer(gold.replace(":", "/"), answer)
    if is_words(reference):
        return _same_words(gold, found)
    if re.fullmatch(r"\(?[A-Z]\)?", gold):
        return found.strip("()").upper() == gold.strip("()") or found.startswith(f"({gold.strip('()')})")
    listed = any(re.search(r"\d, +-?\d", side) for side in (gold, found))
    return equivalent(_latex(reference, listed), _latex(answer, listed))


def is_words(reference: str) -> bool:
    """Whether a reference is a name or a phrase, as opposed to mathematics."""
    reference = _tidy(reference[:_LONGEST])
    if "\\circ" in reference:
        return False
    text = _plain(reference)
    wordy = re.search(r"[^\W\d_]{3}|^no$", text, re.I) and not re.search(r"[\\^=+*<>(]|\d,? (?:and|or) -?\d", text)
    return bool(wordy) and _quantity(text) is None


def _tidy(text: str) -> str:
    """Drop what is only typography."""
    text = re.sub("[\u00b2\u00b3]", r"^\g<0>", text).replace("\u00b0", "^\\circ")
    text = re.sub("[\u2212\u2013]", "-", text)
    text = unicodedata.normalize("NFKC", re.sub("(?=[\u00bc-\u00be])", " ", text)).replace("\u2044", "/")
    text = re.sub(r",\\! *|\{,\}", ",", text)
    text = re.sub(r"(?<=\d)\\,(?=\d{3})|\\?[$\u00a3\u20ac]|\\(?:left|right|displaystyle)(?![a-z])|\\!", "", text)
    text = re.sub(r"(?<!\\)\\[,;: ()\[\]]|~|\\q?quad", " ", text)
    if re.fullmatch(r"-?[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?", text):
        text = text.replace(" ", "")
    text = re.sub(r"\\[dt]frac", r"\\frac", text)
    return " ".join(text.split()).rstrip(". ")


def _plain(text: str) -> str:
    text = re.sub(_TEXT, r" \1", text).replace("\\%", "%")
    text = re.sub(r"\^ ?(?:\\circ|\{\\circ\})", " degrees", text)
    text = re.sub(r"\\frac\{(\d+)\}\{(\d+)\}(?= [A-Za-z]{2}|$)", r" \1/\2", text)
    text = " ".join(text.split()).rstrip(". ")
    return NUMBER_WORDS.get(text.lower(), text)


def _quantity(text: str) -> _Quantity | None:
    match = _QUANTITY.fullmatch(text)
    if not match or (match["whole"] and "/" not in match["value"]):
        return None
    unit = (match["unit"] or "").strip().lower()
    if re.fullmatch(r"[a-z]|[a-z]\^.*", unit) and unit[0] not in "mglhs":
        return None  # a variable
    if re.search(r"\b(?:pi|or|squared|cubed|factorial)\b", unit) and not _UNITS.get(unit.split()[0].rstrip("s")):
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


def _same_words(reference: str, answer: str) -> bool:
    gold, found = (
        " ".join(word for word in re.findall(r"\w+", text.casefold()) if word != "the") for text in (reference, answer)
    )
    if gold == found:
        return True
    if len(gold.split()) > 8:
        raise Undecided("unparsable reference")
    if f"{found} ".startswith(f"{gold} ") and not re.search(r"\b(?:or|and)\b", found.removeprefix(gold)[:5]):
        return True
    if found and (f" {gold} " in f" {found} " or f" {found} " in f" {gold} "):
        raise Undecided("the answer's words match the reference only in part")
    return False


def _latex(text: str, listed: bool) -> str:
    """Spell out what math-verify would misread."""
    text = re.sub(r"(?<=[\d}])\s*\\(?:text|mbox|mathrm)\s*\{[A-Za-z ./]{2,}\}(?:\^\{?[23]\}?)?$", "", text)
    text = re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)\b", r"(\1 \\cdot 10^{\2})", text)
    text = re.sub(r"(?<![\w.])0+(?=\d)(?<!,0)(?<!,00)", "", text)
    if listed or re.fullmatch(r"(?:[(\[]|\\\{).*[)\]}]", text):
        return re.sub(r"(?<=\d),(?=[1-9])", ", ", text)
    return re.sub(rf"(?<![\d,.]){_GROUPED}(?![\d,])", lambda number: number[0].replace(",", ""), text)
