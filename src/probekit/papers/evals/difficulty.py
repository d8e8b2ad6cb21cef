"""Can the model tell how hard a problem is? Paper 1, §4.1 and A.2."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations

import numpy as np
import torch
from scipy.stats import rankdata
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfVectorizer

from probekit.core.console import progress
from probekit.core.stats.auc import CROSS_VALIDATED
from probekit.core.stats.intervals import Interval
from probekit.core.stats.shares import as_metric
from probekit.data.overlap import Copies
from probekit.data.problems import Problem, question_key
from probekit.data.traces import Trace
from probekit.engines.chat import Turn
from probekit.engines.constraints import OutputConstraint, label_constraint
from probekit.models.devices import split_on_out_of_memory
from probekit.models.extraction.capture import Capture
from probekit.models.model import Model
from probekit.models.signals.spans import Spans
from probekit.papers.evals.classes import add_auc, add_class_metrics
from probekit.papers.evals.results import RatingLength
from probekit.papers.evals.scores import EvalResult, Item
from probekit.papers.evals.setup import EvalSetup
from probekit.papers.problems import cell
from probekit.papers.ratings import LEVEL_WORDS, LEVELS, Rating
from probekit.probes.crossfit import C_GRID
from probekit.probes.learners import Learner
from probekit.probes.sweep import held_out_outputs
from probekit.probes.targets.classes import Classes
from probekit.store.layout import Grid

_LONGER = 1.25  # a rating whose problems are this much longer than most ratings' can be told from their length
_KEYWORDS, _TOPICS = 50, 3
FEWEST_RATED = 30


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
    _classify(setup, result, problems, turns[:: len(setup.samples)], said, said_auc)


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


def _classify(
    setup: EvalSetup,
    result: EvalResult,
    problems: list[Problem],
    turns: list[Turn],
    said: list[Item],
    said_auc: Interval | None,
) -> None:
    """What a linear classifier can tell from the model's states, and from the surface of the problem."""
    ratings = [setup.ratings.by_problem[problem.problem_id] for problem in problems]
    if len(problems) < FEWEST_RATED or len({rating.level for rating in ratings}) < 2:
        result.notes.append(f"There is no probe, which needs {FEWEST_RATED} rated problems and two of the levels.")
        return
    lengths = np.log1p([[len(problem.question.split())] for problem in problems])
    sources = {"length": ("the length alone", [lengths]), "words": ("the words alone", [word_features(problems)])}
    states = _prompt_states(setup, result, turns)
    if states is not None:
        sources["probe"] = "a probe on the last prompt token", list(states)
    read, aucs = {}, {}
    for name, (label, candidates) in sources.items():
        levels, scores = predict_levels(candidates, problems, [rating.level for rating in ratings], result.seed)
        read[name] = [
            {"kind": name, "problem_id": problem.problem_id} | scored(rating, level)
            for problem, rating, level in zip(problems, ratings, levels, strict=True)
        ]
        result.records += read[name]
        result.share(f"{name}_accuracy", f"Accuracy of {label}", read[name])
        if said_auc:
            rated = [each | {"likelihoods": shares} for each, shares in zip(read[name], scores, strict=True)]
            rated = _by_level(rated, setup.ratings.by_problem)
            aucs[name] = add_auc(result, f"{name}_auc", f"AUC of {label}", rated, CROSS_VALIDATED)
    auc = aucs.get("probe")
    if said_auc and auc and all("likelihoods" in each for each in said):  # the same resamples
        label = "AUC of the probe minus that of what the model says"
        result.metrics["probe_minus_said_auc"] = as_metric(label, "difference", auc - said_auc, len(problems))
    if "probe" in read:
        result.difference("probe_minus_said", "The probe minus what the model says", read["probe"], said)
        result.difference("probe_minus_words", "The probe minus the words alone", read["probe"], read["words"])
        result.headline += ["probe_accuracy", "words_accuracy"]
        result.notes.append(
            "The probe learns from rated problems and the model does not, so judge it by the words too."
        )


_LAYERS, _WORDS = 8, 2000


def _prompt_states(setup: EvalSetup, result: EvalResult, turns: list[Turn]) -> np.ndarray | None:
    engine = setup.subject.engine
    if engine.is_remote:
        result.notes.append("There is no probe, since a server does not show the model's states.")
        return None
    prompts = [setup.subject.request(turn)[1].prompt_ids for turn in turns]
    if max(map(len, prompts)) > engine.checkpoint.context_length:
        result.notes.append("There is no probe, since a prompt exceeds the model's context.")
        return None
    if not engine.fills_memory:
        return prompt_states(engine.model, prompts)
    engine.unload()  # it starts again when it is next asked
    states = prompt_states(engine.model, prompts)
    engine.model.unload()
    return states


def prompt_states(model: Model, prompts: Sequence[Sequence[int]]) -> np.ndarray:
    """[layer, prompt, hidden] residual stream at the last token, for a few evenly spread layers."""
    layers = tuple(np.unique(np.linspace(0, model.layers - 1, _LAYERS).round().astype(int)).tolist())
    spans = [Spans(model.tokenizer, np.array(ids), np.array([], dtype=np.int64), 1) for ids in prompts]

    def read(batch: Sequence[Spans]) -> list[np.ndarray]:
        capture = Capture(model, {"residual": Grid(("prompt",), layers)}, batch)
        return [values["residual"]["prompt"][:, 0] for values in capture.launch().collect()]

    size, states = max(1, model.batch_tokens // max(map(len, prompts))), list[np.ndarray]()
    with progress("probe", len(spans), "prompt") as bar:
        for start in range(0, len(spans), size):
            states += [each for part in split_on_out_of_memory(read, spans[start : start + size]) for each in part]
            bar.update(len(states) - bar.n)
    return np.stack(states, axis=1)


def word_features(problems: Sequence[Problem]) -> np.ndarray:
    vectoriser = TfidfVectorizer(max_features=_WORDS, token_pattern=r"\w+|[^\w\s]", sublinear_tf=True)
    return vectoriser.fit_transform([problem.question for problem in problems]).toarray()


def predict_levels(
    candidates: Sequence[np.ndarray], problems: Sequence[Problem], levels: Sequence[str], seed: int
) -> tuple[list[str], list[dict[str, float]]]:
    """Each problem's level, and its score for every level, by one-against-the-rest models that saw no copy of it.

    Each fold chooses among the [problem, feature] candidates, and a penalty, on the other folds alone. The scores
    are ranks within a fold: a model's intercept rises where its fold lacks the level, which would push an AUC down.
    """
    group, names = Copies(problems).group, {each.problem_id: question_key(each.question) for each in problems}
    groups = np.array([names[group[problem.problem_id]] for problem in problems])
    target = _Levels(np.array(levels), groups, Learner(torch.device("cpu"), seed=seed))
    log_odds, folds = held_out_outputs(target, candidates), target.cv.folds
    ranks = np.empty_like(log_odds)
    for fold in np.unique(folds):
        rows = folds == fold
        ranks[:, rows] = rankdata(log_odds[:, rows], axis=1) / (rows.sum() + 1)
    found = [target.classes[index] for index in log_odds.argmax(0)]
    return found, [dict(zip(target.classes, each, strict=True)) for each in ranks.T.tolist()]


class _Levels(Classes):
    """Accuracy chooses among the models, since that is what the paper reports."""

    penalties = C_GRID

    def losses(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray(scores.argmax(1) != self.labels.argmax(0), float)
