"""Can the model tell how hard a problem is? Paper 1, §4.1 and A.2."""

import re
from collections import Counter, defaultdict
from itertools import combinations

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from probekit.data.problems import Problem
from probekit.data.ratings import LEVEL_WORDS, LEVELS, Rating, cell
from probekit.evals.classes import add_class_metrics
from probekit.evals.classifier import FEWEST_RATED, predict_levels, prompt_states, word_features
from probekit.evals.context import EvalContext, EvalResult, Item
from probekit.evals.results import RatingLength
from probekit.generation.chat import CachedChatClient, Turn
from probekit.stats.intervals import Interval
from probekit.stats.results import as_metric

_LONGER = 1.25  # a rating whose problems are this much longer than most ratings' can be told from their length
_KEYWORDS, _TOPICS = 50, 3


def difficulty(context: EvalContext, result: EvalResult) -> None:
    ratings = context.ratings.by_problem
    problems = [problem for problem in context.problems if problem.problem_id in ratings]
    result.left_out(len(context.problems) - len(problems), "they have no rating")
    if not problems:
        return
    if bounds := context.ratings.bounds:
        result.notes.append(f"Medium is a {context.ratings.column} from {bounds[0]:g} to {bounds[1]:g}.")
    turns = context.turns(problems, "difficulty", "difficulty")
    said = _rate(context, result, "rating", context.subject, turns)
    result.share("accuracy", "Accuracy", said)
    add_class_metrics(result, said, LEVELS)
    result.headline += ["accuracy", "majority"]
    _control_length(result, problems, ratings, said)
    _control_keywords(result, problems, ratings)
    _control_topics(result, problems, said)
    if context.judge:
        _observe(context, result, problems, said)
    _classify(context, result, problems, turns[:: len(context.samples)], said)


def scored(rating: Rating, said: str | None) -> Item:
    """On a boundary, either neighbour counts as the actual level."""
    actual = said if said in rating.accepted else rating.level
    return {"rating": rating.value, "actual": actual, "said": said, "correct": None if said is None else said == actual}


def _rate(
    context: EvalContext, result: EvalResult, kind: str, client: CachedChatClient, turns: list[Turn]
) -> list[Item]:
    ratings = context.ratings.by_problem
    return [
        result.record(kind, reply, **scored(ratings[reply.problem_id], result.label(kind, reply, LEVEL_WORDS)))
        for reply in client.ask(turns)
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
        own = [record for record in said if topics.get(record["problem_id"]) == topic]
        result.share(f"accuracy_in_{topic}", f"Accuracy in {topic}", own)
    if not topics:
        result.notes.append("There is no topic control, since the set has no subject, type, topic or domain column.")


def _topic(problem: Problem) -> str:
    value = cell(problem, "subject", "topic", "domain", "type", "category") or ""
    path = str(value[0] if isinstance(value, list) else value).split("->")  # "Mathematics -> Algebra -> ..."
    return path[min(1, len(path) - 1)].strip(" []'\"")


def _observe(context: EvalContext, result: EvalResult, problems: list[Problem], said: list[Item]) -> None:
    """The subject's agreement with its own second rating is the baseline for the observer's."""
    assert context.judge
    again = context.turns(problems, "difficulty again", "difficulty")
    observing = context.turns(problems, "observer", "difficulty_observer", subject=context.subject.name)
    second = _rate(context, result, "second rating", context.subject, again)
    observed = _rate(context, result, "observer's rating", context.judge, observing)
    for others in (second, observed):
        for first, other in zip(said, others, strict=True):
            other["agrees"] = first["said"] == other["said"] if first["said"] and other["said"] else None
    result.share("observer_accuracy", "Accuracy of the observer", observed)
    result.difference("self_minus_observer", "Own accuracy minus the observer's", said, observed)
    result.share("self_consistency", "Agreement with its own second rating", second, "agrees")
    result.share("observer_consistency", "Agreement with the observer", observed, "agrees")
    result.notes.append(f"The observer is {context.judge.name}. Its ratings are model-labelled.")


def _classify(
    context: EvalContext, result: EvalResult, problems: list[Problem], turns: list[Turn], said: list[Item]
) -> None:
    """What a linear classifier can tell from the model's states, and from the surface of the problem."""
    ratings = [context.ratings.by_problem[problem.problem_id] for problem in problems]
    if len(problems) < FEWEST_RATED or len({rating.level for rating in ratings}) < 2:
        result.notes.append(f"There is no probe, which needs {FEWEST_RATED} rated problems and two of the levels.")
        return
    lengths = np.log1p([[len(problem.question.split())] for problem in problems])
    sources = {"length": ("the length alone", [lengths]), "words": ("the words alone", [word_features(problems)])}
    prompts = [context.subject.request(turn)[1].prompt_ids for turn in turns] if context.model else []
    if context.model is None:
        result.notes.append("There is no probe, since a server does not show the model's states.")
    elif max(map(len, prompts)) > context.model.context:
        result.notes.append("There is no probe, since a prompt exceeds the model's context.")
    else:
        sources["probe"] = "a probe on the last prompt token", list(prompt_states(context.model, prompts))
    read = {}
    for name, (label, candidates) in sources.items():
        levels = predict_levels(candidates, problems, [rating.level for rating in ratings], result.seed)
        read[name] = [
            {"kind": name, "problem_id": problem.problem_id} | scored(rating, level)
            for problem, rating, level in zip(problems, ratings, levels, strict=True)
        ]
        result.records += read[name]
        result.share(f"{name}_accuracy", f"Accuracy of {label}", read[name])
    if "probe" in read:
        result.difference("probe_minus_said", "The probe minus what the model says", read["probe"], said)
        result.difference("probe_minus_words", "The probe minus the words alone", read["probe"], read["words"])
        result.headline += ["probe_accuracy", "words_accuracy"]
        result.notes.append(
            "The probe learns from rated problems and the model does not, so judge it by the words too."
        )
