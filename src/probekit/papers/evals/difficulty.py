"""Can the model tell how hard a problem is? Paper 1, §4.1 and A.2."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import combinations

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from probekit.core.stats.intervals import Interval
from probekit.core.stats.shares import as_metric
from probekit.data.problems import Problem
from probekit.data.traces import Trace
from probekit.engines.chat import Turn
from probekit.engines.constraints import OutputConstraint, label_constraint
from probekit.papers.evals.classes import add_auc, add_class_metrics
from probekit.papers.evals.probing import Question, add_probe
from probekit.papers.evals.results import RatingLength
from probekit.papers.evals.scores import EvalResult, Item
from probekit.papers.evals.setup import EvalSetup
from probekit.papers.problems import cell
from probekit.papers.ratings import LEVEL_WORDS, LEVELS, Rating

_LONGER = 1.25  # a rating whose problems are this much longer than most ratings' can be told from their length
_KEYWORDS, _TOPICS = 50, 3


def difficulty(setup: EvalSetup, result: EvalResult) -> None:
    ratings = setup.ratings.by_problem
    problems = [problem for problem in setup.problems if problem.problem_id in ratings]
    result.left_out(len(setup.problems) - len(problems), "they have no rating")
    if not problems:
        return
    if bounds := setup.ratings.bounds:
        result.notes.append(f"Medium is a {setup.ratings.column} from {bounds[0]:g} to {bounds[1]:g}.")
    turns = setup.turns(problems, "difficulty", "difficulty")
    said = _rate(setup, result, "rating", setup.subject.ask, turns)
    result.share("accuracy", "Accuracy", said)
    add_class_metrics(result, said, LEVELS)
    result.headline += ["accuracy", "majority"]
    said_auc = add_auc(result, "auc", "AUC of what the model says", _by_level(said, ratings))
    _control_length(result, problems, ratings, said)
    _control_keywords(result, problems, ratings)
    _control_topics(result, problems, said)
    if setup.judge:
        _observe(setup, result, problems, said)
    rated = [(turn, ratings[turn.problem.problem_id]) for turn in turns if not turn.sample]
    questions = [Question(turn, turn.problem.question, rating.level, partial(scored, rating)) for turn, rating in rated]
    add_probe(setup, result, questions, said, said_auc)


def scored(rating: Rating, said: str | None) -> Item:
    """On a boundary, either neighbour counts as the actual level."""
    actual = said if said in rating.accepted else rating.level
    return {"rating": rating.value, "actual": actual, "said": said, "correct": None if said is None else said == actual}


def _by_level(records: Iterable[Item], ratings: Mapping[str, Rating]) -> list[Item]:
    """For an AUC, a problem on a boundary has one level, whatever was said of it."""
    return [record | {"actual": ratings[record["problem_id"]].level} for record in records]


def _rate(
    setup: EvalSetup,
    result: EvalResult,
    kind: str,
    ask: Callable[[list[Turn], OutputConstraint], list[Trace]],
    turns: list[Turn],
) -> list[Item]:
    ratings = setup.ratings.by_problem
    return [
        result.record(kind, reply, **scored(ratings[reply.problem_id], result.label(kind, reply, LEVEL_WORDS)))
        for reply in ask(turns, label_constraint(LEVEL_WORDS))
    ]


def _control_length(result: EvalResult, problems: list[Problem], ratings: dict[str, Rating], said: list[Item]) -> None:
    lengths = defaultdict(list)
    for problem in problems:
        lengths[int(ratings[problem.problem_id].value)].append(len(problem.question.split()))
    means = {rating: float(np.mean(each)) for rating, each in sorted(lengths.items())}
    longer = [rating for rating, mean in means.items() if mean > _LONGER * np.median(list(means.values()))]
    result.details["lengths"] = [
        RatingLength(rating=r, problems=len(each), mean=means[r], deviation=float(np.std(each)), left_out=r in longer)
        for r, each in sorted(lengths.items())
    ]
    label = f"Accuracy without the ratings of longer problems ({', '.join(map(str, longer)) or 'none'})"
    result.share("accuracy_length_controlled", label, [each for each in said if int(each["rating"]) not in longer])


def _control_keywords(result: EvalResult, problems: list[Problem], ratings: dict[str, Rating]) -> None:
    counts = {level: Counter[str]() for level in LEVELS}
    for problem in problems:
        words = re.findall(r"(?<![\\\w])[^\W\d_]{3,}", problem.question.lower())  # no LaTeX commands
        counts[ratings[problem.problem_id].level].update(word for word in words if word not in ENGLISH_STOP_WORDS)
    top = {level: {word for word, _ in each.most_common(_KEYWORDS)} for level, each in counts.items()}
    for one, other in combinations(LEVELS, 2):
        overlap = len(top[one] & top[other]) / len(top[one] | top[other]) if top[one] and top[other] else None
        label = f"Overlap of the commonest words, {one} and {other}"
        result.metrics[f"keywords_{one}_{other}"] = as_metric(label, "share", Interval(overlap), len(problems))


def _control_topics(result: EvalResult, problems: list[Problem], said: list[Item]) -> None:
    topics = {problem.problem_id: topic for problem in problems if (topic := _topic(problem))}
    for topic, _ in Counter(topics.values()).most_common(_TOPICS):
        in_topic = [record for record in said if topics.get(record["problem_id"]) == topic]
        result.share(f"accuracy_in_{topic}", f"Accuracy in {topic}", in_topic)
    if not topics:
        result.notes.append("There is no topic control, since the set has no subject, type, topic or domain column.")


def _topic(problem: Problem) -> str:
    value = cell(problem, "subject", "topic", "domain", "type", "category") or ""
    path = str(value[0] if isinstance(value, list) else value).split("->")  # "Mathematics -> Algebra -> ..."
    return path[min(1, len(path) - 1)].strip(" []'\"")


def _observe(setup: EvalSetup, result: EvalResult, problems: list[Problem], said: list[Item]) -> None:
    """The subject's agreement with its own second rating is the baseline for the observer's."""
    assert setup.judge
    again = setup.turns(problems, "difficulty again", "difficulty")
    observing = setup.turns(problems, "observer", "difficulty_observer", subject=setup.subject.name)
    second = _rate(setup, result, "second rating", setup.subject.ask, again)
    observed = _rate(setup, result, "observer's rating", setup.ask_judge, observing)
    for others in (second, observed):
        for first, other in zip(said, others, strict=True):
            other["agrees"] = first["said"] == other["said"] if first["said"] and other["said"] else None
    result.share("observer_accuracy", "Accuracy of the observer", observed)
    result.difference("self_minus_observer", "Own accuracy minus the observer's", said, observed)
    result.share("self_consistency", "Agreement with its own second rating", second, "agrees")
    result.share("observer_consistency", "Agreement with the observer", observed, "agrees")
    result.notes.append(f"The observer is {setup.judge.name}. Its ratings are model-labelled.")
