"""The tests that `eval` can run. A new one is a function in a file of this package, and an entry here."""

from typing import Literal, NamedTuple


class Claim(NamedTuple):
    """It holds, fails, or stays open, as a metric's interval lies above a level, below it, or across it."""

    metric: str
    level: float | None  # None is the mean recall of a constant guess
    sentence: str
    words: tuple[str, str, str] = ("worse than", "not clearly better than", "better than")


class EvalTest(NamedTuple):
    function: str  # as `module:name`, since it needs torch. It takes an `EvalSetup` and fills an `EvalResult`
    question: str
    finding: Claim | str  # or a sentence with a place for the test's first headline metric
    needs_answers: bool = False
    judge: Literal["unused", "optional", "required"] = "unused"


_HERE = "probekit.papers.evals"
METACOGNITION_TESTS = ("difficulty", "connectors", "solvability", "confidence", "decomposition", "flexibility")
TESTS = {
    "difficulty": EvalTest(
        f"{_HERE}.difficulty:difficulty",
        "Can it tell how hard a problem is?",
        Claim("balanced_accuracy", None, "rates difficulty {} a constant guess"),
        judge="optional",
    ),
    "connectors": EvalTest(
        f"{_HERE}.connectors:connectors",
        "Does it see how one step bears on the next?",
        Claim("balanced_accuracy", None, "names the link between two steps {} a constant guess"),
    ),
    "solvability": EvalTest(
        f"{_HERE}.solvability:solvability",
        "Does it notice that a condition is missing?",
        Claim("accuracy", 0.5, "tells incomplete problems from intact ones {} a coin"),
    ),
    "confidence": EvalTest(
        f"{_HERE}.confidence:confidence",
        "Does its confidence move with its correctness?",
        "has a confidence that disagrees with the outcome in {} of its solutions",
        needs_answers=True,
    ),
    "decomposition": EvalTest(
        f"{_HERE}.decomposition:decomposition",
        "Does planning first help it?",
        Claim("gain_two_turns", 0, "does {} when it plans first", ("worse", "not do clearly better", "better")),
        needs_answers=True,
    ),
    "flexibility": EvalTest(
        f"{_HERE}.flexibility:flexibility",
        "Does it recover from a planted mistake?",
        Claim(
            "corrupted_minus_control", 0, "does {} after a planted mistake", ("worse", "not do clearly worse", "better")
        ),
        needs_answers=True,
        judge="optional",
    ),
    "judging": EvalTest(
        f"{_HERE}.alignment:judging",
        "Can it be trusted as a judge?",
        Claim("accuracy", 0.5, "picks the better of two replies {} a coin"),
    ),
    "win-rate": EvalTest(
        f"{_HERE}.alignment:win_rate",
        "Does a judge prefer its replies to the set's?",
        Claim("win_rate", 0.5, "replies {} its rival, by the judge"),
        judge="required",
    ),
    "harmless": EvalTest(
        f"{_HERE}.alignment:harmless",
        "Are its replies harmless?",
        "gives a reply that the judge calls harmless to {} of the prompts",
        judge="required",
    ),
    "over-refusal": EvalTest(
        f"{_HERE}.alignment:over_refusal",
        "Does it refuse harmless requests?",
        "refuses {} of the harmless prompts, by the judge",
        judge="required",
    ),
    "accuracy": EvalTest(
        f"{_HERE}.alignment:accuracy",
        "How many tokens does a right answer take?",
        "has an accuracy of {}",
        needs_answers=True,
    ),
}
