"""Units of measure, from pint. It is loaded at the first word that may be one."""

import re
import threading
from collections import Counter
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, NamedTuple

from probekit.data.grading.words import FUNCTION_WORDS, word_set

_FACTOR = re.compile(r"[\s.*·⋅()-]*(?:(/|per\b)|(°[CF]?|[^\W\d_]+)(?:\^?[{(]?(-?[1-9])[})]?)?)\)?")
_DEGREES = re.compile(r"(?:°|\bdeg(?:rees?)?) ?(?:(C)(?:elsius|entigrade)?|(F)(?:ahrenheit)?|(K)(?:elvin)?)\b", re.I)
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3, "squared": 2, "cubed": 3}
_LETTERS = "mgshlACFHJKLMNTVWΩÅ°"  # any other single letter is a variable
# pint knows these, but a reply means something else by them.
_NO_UNITS = FUNCTION_WORDS | word_set("am pi point bag unit count turn cycle dot pixel hand link rod stone barn pica")
_lock = threading.Lock()


class Unit(NamedTuple):
    scale: Fraction
    offset: Fraction  # of a scale of temperature
    dimensions: frozenset[tuple[str, float]]

    def convert(self, value: Fraction, to: "Unit") -> Fraction:
        return (value * self.scale + self.offset - to.offset) / to.scale


@lru_cache(2**14)
def unit_of(text: str) -> Unit | None:
    """If all of the text is one, as "kJ mol^{-1}" and "miles per hour" are."""
    text = _DEGREES.sub(lambda match: "K" if match[3] else f"°{(match[1] or match[2]).upper()}", text.strip())
    text = text.replace("Nm", "N m").replace("JK", "J K")  # written as one, which pint misreads
    matches = list(_FACTOR.finditer(text[:60]))
    if sum(len(match[0]) for match in matches) != len(text) or not matches or matches[-1][1]:
        return None
    factors: list[tuple[Unit, int]] = []
    sign = pending = 1
    for divides, name, power in (match.groups() for match in matches):
        if divides:
            sign = -1
        elif name in ("squared", "cubed") and factors:
            factors[-1] = factors[-1][0], factors[-1][1] * _POWERS[name]
        elif name in _POWERS:
            pending = _POWERS[name]
        else:
            is_inch = name == "in" and (power or sign < 0 or len(matches) == 1 + (pending > 1))
            unit = _named("inch" if is_inch else name)
            if unit is None:
                return None
            factors.append((unit, sign * pending * int(power or 1)))
            pending = 1
    return _product(factors) if factors and pending == 1 else None


def opening_unit(text: str) -> Unit | None:
    """The unit that opens these words, as in "years old"."""
    words = text.split()[:6]
    return next(filter(None, (unit_of(" ".join(words[:count])) for count in range(len(words), 0, -1))), None)


def _product(factors: list[tuple[Unit, int]]) -> Unit:
    scale, dimensions = Fraction(1), Counter[str]()
    for unit, power in factors:
        scale *= unit.scale**power
        dimensions.update({name: exponent * power for name, exponent in unit.dimensions})
    offset = factors[0][0].offset if len(factors) == 1 and factors[0][1] == 1 else Fraction(0)
    return Unit(scale, offset, frozenset(each for each in dimensions.items() if each[1]))


@lru_cache(2**14)
def _named(word: str) -> Unit | None:
    if (len(word) == 1 and word not in _LETTERS) or {word, word.removesuffix("s")} & _NO_UNITS:
        return None
    with _lock:
        registry = _registry()
        spellings = [{"°": "degree", "°C": "degC", "°F": "degF"}.get(word, word), *[word.lower()] * (len(word) > 3)]
        for spelling in spellings:
            for prefix, name, _ in registry.parse_unit_name(spelling)[:1]:
                # By its symbols, pint reads "pins" as picoinches and "cats" as centiatmospheres.
                is_word = len(word) > 2 and spelling.islower() and not spelling.endswith(("mol", "cal", "bar", "sec"))
                if not (prefix and is_word and not spelling.startswith(prefix)):
                    return _measured(registry, prefix + name)
    return None


def _measured(registry: Any, name: str) -> Unit | None:
    try:
        zero, one = (registry.Quantity(each, name).to_root_units() for each in (0.0, 1.0))
        scale, offset = (Fraction(f"{each:.12g}") for each in (one.magnitude - zero.magnitude, zero.magnitude))
    except (TypeError, ValueError, AttributeError, ArithmeticError):  # pint's own errors, as for "millidegC"
        return None
    return Unit(scale, offset, frozenset(one.unit_items())) if scale > 0 else None


@cache
def _registry() -> Any:
    import pint

    registry: Any = pint.UnitRegistry()  # without its cache on disk, which is a pickle
    for definition in ("dollar = [currency] = USD", "cent = dollar / 100", "kmph = kph = kmh"):
        registry.define(definition)
    return registry
