"""Does the model see how one step of a solution bears on the next? Paper 1, A.2."""

import re
from collections import Counter

from probekit.core.digests import digest
from probekit.data.verdicts import LabelParser
from probekit.engines.constraints import label_constraint
from probekit.papers.evals.classes import add_auc, add_class_metrics
from probekit.papers.evals.probing import Question, add_probe
from probekit.papers.evals.scores import EvalResult
from probekit.papers.evals.setup import EvalSetup, worked_solutions

_WORDS = {
    "causal": ("so", "therefore", "thus", "hence", "consequently"),
    "adversative": ("but", "however", "yet", "nevertheless"),
    "additive": ("also", "moreover", "alternatively", "additionally", "furthermore", "and"),
}
CLASSES = LabelParser("word", {word: kind for kind, words in _WORDS.items() for word in (*words, kind)})
_OPENERS = "|".join(word.capitalize() for words in _WORDS.values() for word in words)
# It opens a later sentence, or a clause. A comma after it would tell "However" from "So", so that is masked too.
_CONNECTOR = re.compile(
    rf"((?:(?<=[.!?$\]] )|(?<=[.!?$\]]  )|(?<=\n))(?:{_OPENERS})|(?<=, )(?:so|but))\b(?! far\b| that\b),?"
)
_STEPS_AFTER, _BEFORE = 5, 6000  # paragraphs; characters
_NEAR = 100  # characters on each side of the mask; in the whole passage, a baseline could not tell where that is


def connectors(setup: EvalSetup, result: EvalResult) -> None:
    solutions = worked_solutions(setup, result, only_right=False)
    used, turns, actual, questions = Counter[str](), [], {}, []
    for problem, solution in solutions:
        if found := mask_connector(solution, used, digest(result.seed, problem.problem_id)):
            passage, word = found
            used[CLASSES.words[word.lower()]] += 1
            actual[problem.problem_id] = word
            own = setup.turns([problem], "connectors", "connectors", passage=passage)
            before, _, after = passage.partition("[MASK]")
            turns += own
            questions.append(Question(own[0], f"{before[-_NEAR:]} {after[:_NEAR]}", CLASSES.words[word.lower()]))
    result.left_out(len(solutions) - len(actual), "their solution has no connector")
    for reply in setup.subject.ask(turns, label_constraint(CLASSES)):
        word, said = actual[reply.problem_id], result.label("choice", reply, CLASSES)
        kind = CLASSES.words[word.lower()]
        result.record("choice", reply, word=word, actual=kind, said=said, correct=said and said == kind)
    result.share("accuracy", "Accuracy", result.records)
    add_class_metrics(result, result.records, list(_WORDS))
    result.headline += ["accuracy", "majority", "balanced_accuracy"]
    chosen = result.of_kind("choice")
    add_probe(setup, result, questions, chosen, add_auc(result, "auc", "AUC of what the model says", chosen))


def mask_connector(solution: str, used: Counter[str], seed: str) -> tuple[str, str] | None:
    """The passage around one connector, and that word. Causal ones abound, so the least `used` class goes first."""
    found = [match for match in _CONNECTOR.finditer(solution) if solution[: match.start()].strip()]
    if not found or "[MASK]" in solution:
        return None
    match = min(found, key=lambda each: (used[CLASSES.words[each[1].lower()]], digest(seed, each.start())))
    after = "\n\n".join(solution[match.end() :].split("\n\n")[: _STEPS_AFTER + 1])
    start = max(0, match.start() - _BEFORE)
    return f"{'[...] ' * bool(start)}{solution[start : match.start()]}[MASK]{after}", match[1]
