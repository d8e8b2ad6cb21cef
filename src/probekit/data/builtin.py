"""Generated word problems with whole-number answers, for use without a download."""

import random
from collections.abc import Callable

from probekit.core.errors import ProbekitError
from probekit.data.problems import Problem, question_hash

NAMES = ("Ann", "Ben", "Carl", "Dana", "Eva", "Finn", "Gus", "Ivy", "Jack", "Kim", "Leo", "Mia", "Omar", "Rosa")
THINGS = ("apples", "books", "coins", "cards", "pens", "shells", "stamps", "eggs", "cups", "beads", "hats")

# (operation, wording). The answer is `a <operation> b`.
_EASY = (
    ("+", "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?"),
    ("+", "{name} has {a} {things}. {other} has {b} {things}. How many {things} do they have in total?"),
    ("-", "{name} has {a} {things} and gives away {b}. How many {things} are left?"),
    ("-", "{name} had {a} {things} and lost {b}. How many {things} does {name} have now?"),
    ("*", "{name} has {a} boxes with {b} {things} in each. How many {things} are there in total?"),
)
_SHIFTED = (
    ("+", "{name} walks {a} miles, then {b} more miles. How many miles does {name} walk?"),
    ("+", "{name} is {a} years old. How old will {name} be in {b} years?"),
    ("-", "{name}'s rope is {a} feet long. {name} cuts off {b} feet. How many feet remain?"),
    ("*", "A ticket costs {a} dollars. How many dollars does {name} pay for {b} tickets?"),
    ("/", "{name} splits {a} players into {b} equal teams. How many players are on each team?"),
)
_STEPS = {
    "+": ("{name} buys {b} more.", "{other} gives {name} {b} more.", "{name} finds another {b}."),
    "-": ("{name} sells {b} of them.", "{name} gives {b} to {other}.", "{name} loses {b} of them."),
    "*": ("After a trade, {name} has {b} times as many as before.",),
    "/": ("{name} sorts them into {b} equal piles and keeps only one pile.",),
}

_Story = tuple[str, int, list[str]]  # question, answer, and a line of working for each step


def builtin_problems(split: str = "train") -> list[Problem]:
    """The same problems on every call. No two splits share one."""
    if split in ("train", "test"):
        problems = _generate("steps", 1300, _several_steps)
        return problems[:1000] if split == "train" else problems[1000:]
    if split in ("easy", "shifted"):
        wordings = _EASY if split == "easy" else _SHIFTED
        return _generate(split, 400, lambda rng, index: _one_step(rng, *wordings[index % len(wordings)]))
    raise ProbekitError(f"builtin has no split {split!r}. Choose train, test, easy or shifted.")


def _generate(seed: str, count: int, story: Callable[[random.Random, int], _Story]) -> list[Problem]:
    rng = random.Random(seed)
    problems: dict[str, Problem] = {}
    while len(problems) < count:
        question, answer, steps = story(rng, len(problems))
        key, extra = question_hash(question), {"level": len(steps)}
        problems.setdefault(key, Problem(key, question, str(answer), extra=extra, solution="\n".join(steps)))
    return list(problems.values())


def _between(rng: random.Random, low: int, high: int) -> int:
    """Python promises the same stream in every version for `random()` alone."""
    return low + int(rng.random() * (high - low + 1))


def _pick(rng: random.Random, options: tuple[str, ...]) -> str:
    return options[_between(rng, 0, len(options) - 1)]


def _names(rng: random.Random) -> dict[str, str]:
    name = _pick(rng, NAMES)
    other = _pick(rng, tuple(other for other in NAMES if other != name))
    return {"name": name, "other": other, "things": _pick(rng, THINGS)}


def _one_step(rng: random.Random, operation: str, wording: str) -> _Story:
    x, b = _between(rng, 2, 9), _between(rng, 2, 9 if operation in "+-" else 5)
    a, answer = {"+": (x, x + b), "-": (x + b, x), "*": (x, x * b), "/": (x * b, x)}[operation]
    return wording.format(a=a, b=b, **_names(rng)), answer, [f"{a} {operation} {b} = {answer}."]


def _several_steps(rng: random.Random, index: int) -> _Story:
    """A problem of level n takes n steps, on numbers that grow with n."""
    level = index % 5 + 1
    largest = (12, 30, 60, 150, 400)[level - 1]
    names, count = _names(rng), _between(rng, 4, largest)
    sentences = ["{name} starts with {a} {things}.".format(a=count, **names)]
    steps = []
    for step in range(level):
        factor = _between(rng, 2, 3 + level)
        operations = ["+", "+"] + ["-", "-"] * (count > 3) + ["*"] * (count < 5 * largest)
        operation = _pick(rng, tuple(operations + ["/", "/"] * (count % factor == 0 and count > factor)))
        b = {"+": _between(rng, 2, largest), "-": _between(rng, 2, min(largest, count - 2))}.get(operation, factor)
        opening, before = "So" if step + 1 == level > 1 else "Then" if step else "First", count
        count = {"+": count + b, "-": count - b, "*": count * b, "/": count // factor}[operation]
        steps.append(f"{opening} {names['name']} has {before} {operation} {b} = {count} {names['things']}.")
        sentences.append(_pick(rng, _STEPS[operation]).format(b=b, **names))
    sentences.append("How many {things} does {name} have in the end?".format(**names))
    return " ".join(sentences), count, steps
