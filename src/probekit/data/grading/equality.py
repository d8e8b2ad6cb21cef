"""Whether an answer means the same as a reference. Numbers and words are settled without sympy."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

from probekit.data.grading import verifier
from probekit.data.grading.phrases import same_phrase
from probekit.data.grading.questions import Question, read_question
from probekit.data.grading.units import Unit, opening_unit, unit_of
from probekit.data.grading.values import (
    LONGEST,
    SCALES,
    Brackets,
    Date,
    Equation,
    Formula,
    Number,
    Several,
    Time,
    Value,
    Words,
    has_error_bar,
    parse,
    plain_text,
)
from probekit.data.grading.verifier import Undecided
from probekit.data.grading.words import keys

_NAME = re.compile(r"(?:\\?[^\W\d_])+(?:_\{?[\w\\{}]+)?'?(?:\([a-z,]+\))?")  # x, v_0, \theta, f(x)
_ASKS_TO_ROUND = re.compile(r"\b(?:round|nearest|decimal|significant|approximate|about|estimate)", re.I)
_RANGE = re.compile(r"[<>≤≥]|\\(?:[lg]e|cup|infty)")
# A version, an address, a date in digits or a hexadecimal number, which math-verify would work out as arithmetic.
_CODE = re.compile(r"\d+([./])\d+(?:\1\d+)+|0x[\da-fA-F]+")
_DASHED = re.compile(r"\d+(?:-\d+)+")  # as a reference: a range, a score or a telephone number
_VARIABLE = re.compile(r"\\(?:begin|end|text\w*|math\w+)\{\w*\}|\\[A-Za-z]+|([A-Za-z])")
_SCALE_WORDS = SCALES | {"quarter": Fraction(1, 4)}
_DECIMAL_COMMA = re.compile(r"-?\d+(?:\.\d{3})*,\d+")


def any_of(checks: Iterable[Callable[[], bool]]) -> bool:
    """True if one is. Otherwise undecided if one is."""
    doubt = None
    for check in checks:
        try:
            if check():
                return True
        except Undecided as undecided:
            doubt = doubt or undecided
    if doubt:
        raise doubt
    return False


@dataclass(frozen=True)
class Comparison:
    """Its methods raise `Undecided` where they are not sure."""

    question: Question = read_question("")
    tolerance: float | None = None
    unit: str = ""  # of a reference that gives none
    rounds: bool = True  # votes do not, or 2.65 would join 2.646 and 2.654

    def same(self, reference: str, answer: str) -> bool:
        plain = plain_text(reference)
        if len(reference) > LONGEST or not plain:
            raise Undecided("unparsable reference")
        if len(answer) > LONGEST:
            raise Undecided("the answer is too long to compare")
        if plain == plain_text(answer):
            return True
        ours, theirs = parse(reference), parse(answer)
        if isinstance(ours, Brackets) or isinstance(theirs, Brackets):
            return ours == theirs
        is_code = _CODE.fullmatch(plain) or _CODE.fullmatch(plain_text(answer))
        if is_code or (_DASHED.fullmatch(plain) and not isinstance(ours, Date)):
            return _same_code(reference, answer)
        if isinstance(ours, bool):
            if isinstance(theirs, Words):
                raise Undecided("the reply says neither yes nor no")
            return ours == theirs
        if Words in (type(ours), type(theirs)) or isinstance(theirs, bool):
            return same_phrase(plain, plain_text(answer), self.question)
        if {type(ours), type(theirs)} == {Several, Number} and reference.count(",") == answer.count(","):
            ours, theirs = (parse(each.replace(",", ", ")) for each in (reference, answer))  # 200,100
        is_decimal = isinstance(theirs, Number) and theirs.step and not isinstance(ours, Number)
        if is_decimal and _DECIMAL_COMMA.fullmatch(plain) and plain.replace(",", ".") == plain_text(answer):
            raise Undecided("unparsable reference: its comma may be a decimal point")
        return self._same(ours, theirs)

    def is_sure(self, reference: str, answer: str) -> bool:
        try:
            return self.same(reference, answer)
        except Undecided:
            return False

    def _same(self, ours: Value, theirs: Value) -> bool:
        match ours, theirs:
            case Several(link="≈"), _:
                return any_of(partial(self._same, part, theirs) for part in ours.parts)
            case _, Several() if forms := _one_value(theirs):
                return any_of(partial(self._same, ours, form) for form in forms)
            case Several(), _ if forms := _one_value(ours):
                return any_of(partial(self._same, form, theirs) for form in forms)
            case Several(), Several():
                return self._same_parts(ours.parts, theirs.parts)
            case (Several(a), Formula(b)) | (Formula(a), Several(b)):
                is_same = self._same_formula(a, b)
                if not is_same and _RANGE.search(a) and _RANGE.search(b):
                    raise Undecided("the ranges are written in ways that cannot be compared")
                return is_same
            case (Several(), _) | (_, Several()):
                return False  # a hedge, or one of several parts
            case Equation(), Equation():
                return self._same_equation(ours, theirs)
            case _, Equation():
                return self._same(ours, theirs.right)
            case Equation(), _:
                return bool(_NAME.fullmatch(ours.left)) and self._same(ours.right, theirs)
            case (Date(), _) | (_, Date()):
                return _same_date(ours, theirs)
            case Time(), Time():
                return _same_time(ours, theirs)
            case Formula(), Formula() if self.tolerance is None and len({ours.unit, theirs.unit} - {""}) < 2:
                return self._same_formula(ours.latex, theirs.latex)
        one, other = self.as_number(ours, is_reference=True), self.as_number(theirs)
        if one and other:
            return self._same_quantity(one, other)
        if isinstance(ours, Formula) and isinstance(theirs, Formula):
            return self._same_formula(ours.latex, theirs.latex)
        return ours == theirs

    def _same_parts(self, ours: tuple[Value, ...], theirs: tuple[Value, ...]) -> bool:
        if len(ours) != len(theirs):
            return False
        if self.question.kind == "order":
            return all(map(self._same, ours, theirs))
        unmatched = list(theirs)
        for one in ours:
            if not any_of(partial(self._takes, one, index, unmatched) for index in range(len(unmatched))):
                return False
        return True

    def _takes(self, part: Value, index: int, unmatched: list[Value]) -> bool:
        """Each part matches once, so 1, 1, 2 is not 1, 2, 2."""
        is_same = self._same(part, unmatched[index])
        if is_same:
            del unmatched[index]
        return is_same

    def _same_equation(self, ours: Equation, theirs: Equation) -> bool:
        if ours.left == theirs.left.partition("=")[0] and self._same(ours.right, theirs.right):
            return True
        if all(isinstance(each.right, Number) and _NAME.fullmatch(each.left) for each in (ours, theirs)):
            is_renamed = theirs.left.lower() not in self.question.keys and theirs.left not in ("x", "y", "z")
            return is_renamed and self._same(ours.right, theirs.right)
        return self._same_formula(ours.latex, theirs.latex)

    def _same_formula(self, ours: str, theirs: str) -> bool:
        if ours.replace(" ", "") == theirs.replace(" ", ""):
            return True
        letters, their_letters = (sorted(each.replace(" ", "")) for each in (ours, theirs))
        if letters == their_letters and "".join(letters).isalpha():
            if self.question.kind == "order":
                return False
            raise Undecided("the same letters are in another order, as a product may be and a string may not")
        layouts = {("matrix}" in each, "[[" in each) for each in (ours, theirs)}
        entries, their_entries = (re.findall(r"-?\d+", each) for each in (ours, theirs))
        if len(layouts) > 1 and entries[1:] and entries == their_entries:
            raise Undecided("the same entries are laid out in another way")
        return verifier.equivalent(ours, theirs) and _same_capitals(ours, theirs)

    def as_number(self, value: Value, is_reference: bool = False) -> Number | None:
        if isinstance(value, Time) and len(value.parts) == 2 and value.parts[1] and not value.half:
            return Number(Fraction(*value.parts))
        if isinstance(value, Time) and not any(value.parts[1:]):
            return Number(Fraction(value.parts[0]))
        if not isinstance(value, Formula):
            return value if isinstance(value, Number) else None
        # 5m is a product, unless the question speaks of metres.
        spaced = parse(f"{value.latex[:-1]} {value.latex[-1]}") if value.latex[-1:].isalpha() else None
        if isinstance(spaced, Number):
            unit = unit_of(spaced.unit)
            if unit and unit.dimensions in (each.dimensions for each in self.question.units):
                return spaced
        if has_error_bar(value.latex) or "\\text" in value.latex or "\\mathrm" in value.latex:
            raise Undecided("words or an uncertainty may change the value")
        try:
            exact = verifier.value_of(value.latex)
        except verifier.Unparsable:
            if is_reference:
                raise
            return None
        return None if exact is None else Number(exact, unit=value.unit)

    def _same_quantity(self, ours: Number, theirs: Number) -> bool:
        if not theirs.unit or ours.unit == theirs.unit:
            is_same = self._same_number(ours, theirs)
            if not is_same and ours.unit == "°" and not theirs.unit and self.rounds:
                return self._same_quantity(theirs, ours)  # it may be in radians
            return is_same
        if ours.unit.startswith("base ") and theirs.unit.startswith("base "):
            return False
        given = opening_unit(theirs.unit)
        wanted = opening_unit(ours.unit or self.unit or self.question.unit) if given else None
        if given and wanted and given.dimensions == wanted.dimensions:
            return self._same_number(ours, _converted(theirs, given, wanted))
        if given and wanted and ours.unit:
            # "$60" may be short for "60 dollars per hour", and "25 degrees" for "25 degrees Celsius".
            is_rate = " per " in ours.unit + theirs.unit and (
                given.dimensions < wanted.dimensions or wanted.dimensions < given.dimensions
            )
            is_degrees = unit_of("°") in (given, wanted) and bool(given.offset or wanted.offset)
            return (is_rate or is_degrees) and self._same_number(ours, theirs)
        if self._same_number(ours, theirs):
            if not given and ours.unit.istitle() and keys(ours.unit) != keys(theirs.unit):
                raise Undecided("the answer's words match only in part")  # "Seven Samurai" and "Seven Sisters"
            return True
        if given and not ours.unit and self.rounds:
            prefixed = [given._replace(scale=given.scale * Fraction(1000) ** power) for power in (-2, -1, 1, 2)]
            prefixed.append(given._replace(scale=Fraction(1)))  # the SI unit, or the radian
            others = [each for each in (*self.question.units, *prefixed) if each.dimensions == given.dimensions]
            if any(self._same_number(ours, _converted(theirs, given, each)) for each in others):
                raise Undecided("the answer is right in another unit, and the reference names none")
        return False

    def _same_number(self, ours: Number, theirs: Number) -> bool:
        """10% may answer "what percentage?" (10) or "what fraction?" (0.1). "2 million" is 2 only if that is asked."""
        is_as_written = ours.scale != theirs.scale and 1 in (ours.scale, theirs.scale)
        if not (is_as_written and self._is_near(ours, theirs)):
            return self._is_near(_scaled(ours), _scaled(theirs))
        left_out, asked = ours.scale * theirs.scale, self.question.text.lower()
        is_named = any(word in asked for word, scale in _SCALE_WORDS.items() if scale == left_out)
        if is_named or not self.rounds or (left_out == SCALES["%"] and not 0 < ours.value < 1):
            return True
        raise Undecided("the numbers agree only without a word such as million or percent")

    def _is_near(self, ours: Number, theirs: Number) -> bool:
        distance, size = abs(ours.value - theirs.value), max(abs(ours.value), abs(theirs.value))
        is_float = max(ours.digits, theirs.digits) > 14  # 0.30000000000000004
        if distance <= size * max(Fraction(str(self.tolerance or 0)), Fraction(is_float, 10**14)):
            return True
        shorter = max(ours, theirs, key=lambda each: each.step)
        if distance > shorter.step / 2 or ours.step == theirs.step:
            return False
        if shorter.digits >= 6 or not self.rounds:
            return shorter.digits >= 6
        is_asked = bool(_ASKS_TO_ROUND.search(self.question.text))
        if shorter.digits >= 3 and (shorter is ours or is_asked or ours.digits >= 5):
            return True
        if shorter.digits >= (2 if shorter is ours or is_asked else 3):
            raise Undecided("the numbers agree only when rounded to few digits; --tolerance would decide")
        return False


def _same_code(reference: str, answer: str) -> bool:
    ours, theirs = ([key.lstrip("0") for key in keys(each) if key[0].isdecimal()] for each in (reference, answer))
    if ours == theirs and type(parse(reference)) in (type(parse(answer)), Formula) and "or" not in keys(answer):
        return not isinstance(parse(answer), Number | Several)
    if ours and theirs and (set(ours) <= set(theirs) or set(theirs) <= set(ours)):
        raise Undecided("the answer has the reference's numbers in part, or in another order")
    return False


def _same_capitals(ours: str, theirs: str) -> bool:
    """Of formulas that are equal to math-verify, which takes M for m."""
    letters = [set(_VARIABLE.findall(each)) for each in (ours, theirs)]
    capitals = {each for each in letters[0] | letters[1] if each.isupper() and each.lower() in letters[0] | letters[1]}
    marked = (_VARIABLE.sub(lambda match: match[0] + "_{77}" * (match[1] in capitals), each) for each in (ours, theirs))
    if not capitals or verifier.equivalent(*marked):
        return True
    if any({each, each.lower()} <= letters[0] for each in capitals):
        return False
    raise Undecided("the formulas differ only in their capitals")


def _scaled(number: Number) -> Number:
    return Number(number.value * number.scale, number.step * number.scale)


def _converted(number: Number, given: Unit, wanted: Unit) -> Number:
    if given == wanted:
        return number
    value = given.convert(number.value * number.scale, wanted)
    nearest = value.limit_denominator(10**4)  # pint's factors have twelve digits
    error, step = abs(value) / 10**10, number.step * number.scale * given.scale / wanted.scale
    return Number(nearest, step) if abs(nearest - value) <= error else Number(value, step or error)


def _one_value(several: Several) -> tuple[Value, ...]:
    """Its forms, if it is one value: "1/3 or 0.33", "2 hours and 30 minutes". A hedge has none."""
    parts = tuple(part.right if isinstance(part, Equation) else part for part in several.parts)
    otherwise = parts[-1:] if several.link == "≈" else ()
    unknowns = {each.left for each in several.parts if isinstance(each, Equation)}
    if not isinstance(parts[-1], Number) or len(unknowns) > 1:
        return otherwise
    numbers = list(filter(None, map(Comparison().as_number, parts)))
    if len(numbers) < len(parts):
        return otherwise
    unit, units = numbers[0].unit, list(filter(None, (opening_unit(each.unit) for each in numbers)))
    if len(units) == len(numbers) and len({each.dimensions for each in units}) == 1:
        numbers = [_converted(each, given, units[0]) for each, given in zip(numbers, units, strict=True)]
        if several.link == "," and numbers[0].value > numbers[1].value and units[0].scale > units[1].scale:
            return (Number(sum((each.value for each in numbers), Fraction(0)), unit=unit),)
    first, *others = map(_scaled, numbers)
    for each in others:
        is_rounded = several.link != "," and each.step and each.step != first.step
        if abs(each.value - first.value) > (max(each.step, first.step) / 2 if is_rounded else 0):
            return otherwise
    return parts


def _same_time(ours: Time, theirs: Time) -> bool:
    halves = {each.half or ("p" if each.parts[0] > 12 else "") for each in (ours, theirs)} - {""}
    period = 12 if ours.half or theirs.half else 10**9
    one, other = ((each.parts[0] % period, *each.parts[1:], 0, 0)[: max(3, len(each.parts))] for each in (ours, theirs))
    return one == other and len(halves) < 2


def _same_date(ours: Value, theirs: Value) -> bool:
    """A date gives its own year or month."""
    one, other = (
        each.parts if isinstance(each, Date) else frozenset([str(each.value) if isinstance(each, Number) else ""])
        for each in (ours, theirs)
    )
    if other < one:
        raise Undecided("the answer gives only a part of the date")
    return one <= other


def canonical(answer: str) -> str:
    """One spelling for equal numbers, and for text that differs only in case or typography.

    It does no algebra, which would take far too long for every pair of samples in a store.
    """
    value = parse(answer)
    match value.right if isinstance(value, Equation) and _NAME.fullmatch(value.left) else value:
        case Number(value=number):
            return str(number)
        case Words(text=text):
            return "".join(keys(text)) or text
        case Date(parts=parts):
            return " ".join(sorted(parts))
        case bool(truth):
            return str(truth)
    return "".join(plain_text(answer).casefold().split())
