"""Problems rated easy, medium or hard."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from probekit.core.errors import ProbekitError
from probekit.core.options import Options, option
from probekit.data.problems import Problem
from probekit.data.verdicts import LabelParser
from probekit.papers.problems import cell

LEVELS = ("easy", "medium", "hard")
LEVEL_WORDS = LabelParser(
    "difficulty", {level: level for level in LEVELS} | {"moderate": "medium", "difficult": "hard"}
)
_BOUNDS = {"difficulty": (3.5, 6.5), "rating": (3.5, 6.5), "level": (1.5, 3.5)}  # by column: 1 to 10, or MATH's 1 to 5


class RatingOptions(Options):
    difficulty_column: str | None = option(
        "the column of difficulty ratings; by default difficulty, rating or level", None
    )
    difficulty_bounds: tuple[float, ...] | None = option(
        "the two ratings at which medium difficulty begins and ends; by default 3.5 6.5, or 1.5 3.5 for a column "
        "named level",
        None,
    )

    def check(self) -> None:
        bounds = self.difficulty_bounds
        if bounds and (len(bounds) != 2 or bounds[0] > bounds[1]):
            raise ProbekitError("--difficulty-bounds takes two different numbers, the lower first.")


@dataclass(frozen=True)
class Rating:
    value: float
    level: str
    accepted: frozenset[str]  # both neighbours, for a rating on their boundary


@dataclass(frozen=True)
class Ratings:
    column: str | None
    bounds: tuple[float, ...] | None  # None if the column holds the three words
    by_problem: dict[str, Rating]


def read_ratings(problems: Sequence[Problem], options: RatingOptions) -> Ratings:
    """A problem whose cell is empty or holds no rating, such as "Level ?", is left out."""
    column, bounds = options.difficulty_column, options.difficulty_bounds
    present = (name for name in ([column] if column else _BOUNDS) if any(cell(p, name) is not None for p in problems))
    name = next(present, None)
    if name is None:
        if column:
            raise ProbekitError(f"No problem has a value in the column {column!r}. Check --difficulty-column.")
        return Ratings(None, None, {})
    cells = {problem.problem_id: str(cell(problem, name)).strip().lower() for problem in problems}
    rated = {
        key: Rating(LEVELS.index(level), level, frozenset([level]))
        for key, text in cells.items()
        if (level := LEVEL_WORDS.words.get(text))
    }
    values = {key: value for key, text in cells.items() if (value := _number(text, name)) is not None}
    if not values:
        return Ratings(name, None, rated)
    usual = _BOUNDS.get(name.lower())
    if not bounds and (not usual or max(values.values()) > (5 if name.lower() == "level" else 10)):
        raise ProbekitError(
            f"The column {name!r} runs from {min(values.values()):g} to {max(values.values()):g}, on a scale that "
            "probekit does not know. Say where medium begins and ends, with --difficulty-bounds LOW HIGH."
        )
    low, high = bounds or usual or ()
    return Ratings(name, (low, high), rated | {key: rate(value, low, high) for key, value in values.items()})


def rate(value: float, low: float, high: float) -> Rating:
    fits = (value <= low, low <= value <= high, value >= high)
    level = "medium" if fits[1] else "easy" if fits[0] else "hard"
    return Rating(value, level, frozenset(name for name, fit in zip(LEVELS, fits, strict=True) if fit))


def _number(text: str, column: str) -> float | None:
    try:
        value = float(text.removeprefix("level"))
    except ValueError:
        if any(character.isdigit() for character in text):
            raise ProbekitError(f"The {column} {text!r:.40} is not a plain number. Write it like 3.5.") from None
        return None
    return value if math.isfinite(value) else None
