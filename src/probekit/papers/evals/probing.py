"""Beside what the model says, what a linear classifier can tell from its states, and from the surface of the text."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import rankdata
from sklearn.feature_extraction.text import TfidfVectorizer

from probekit.core.console import progress
from probekit.core.stats.auc import CROSS_VALIDATED
from probekit.core.stats.intervals import Interval
from probekit.core.stats.shares import as_metric
from probekit.data.overlap import Copies
from probekit.data.problems import Problem, question_key
from probekit.engines.chat import Turn
from probekit.models.devices import split_on_out_of_memory
from probekit.models.extraction.capture import Capture
from probekit.models.model import Model
from probekit.models.runners.base import Cache
from probekit.models.runners.prefixes import Prefix, PrefixFinder
from probekit.models.signals.spans import Spans
from probekit.papers.evals.classes import add_auc
from probekit.papers.evals.scores import EvalResult, Item
from probekit.papers.evals.setup import EvalSetup
from probekit.probes.crossfit import C_GRID
from probekit.probes.learners import Learner
from probekit.probes.sweep import held_out_outputs
from probekit.probes.targets.classes import Classes
from probekit.store.layout import Grid

_FEWEST_PROBLEMS, _LAYERS, _WORDS = 30, 8, 2000


class Question(NamedTuple):
    """A turn that asks for one of several classes. A problem may have several, which then share a fold."""

    turn: Turn
    text: str  # the part of it that the baselines read
    actual: str
    scorer: Callable[[str], Item] | None = None  # where another class may count as right too

    def scored(self, said: str) -> Item:
        own = (
            self.scorer(said) if self.scorer else {"actual": self.actual, "said": said, "correct": said == self.actual}
        )
        return {"problem_id": self.turn.problem.problem_id} | own


def add_probe(
    setup: EvalSetup, result: EvalResult, questions: Sequence[Question], said: list[Item], said_auc: Interval | None
) -> None:
    """`said` has the model's own answers to these questions."""
    problems, actual = [each.turn.problem for each in questions], [each.actual for each in questions]
    count = len({problem.problem_id for problem in problems})
    if len(set(Copies(problems).group.values())) < _FEWEST_PROBLEMS or len(set(actual)) < 2:
        needed = f"{_FEWEST_PROBLEMS} problems that are no copies of each other"
        result.notes.append(f"There is no probe, which needs {needed}, and two of the classes.")
        return
    texts = [each.text for each in questions]
    lengths = np.log1p([[len(text.split())] for text in texts])
    sources = {"length": ("the length alone", [lengths]), "words": ("the words alone", [_word_features(texts)])}
    states = _prompt_states(setup, result, [each.turn for each in questions])
    if states is not None:
        sources["probe"] = "a probe on the last prompt token", list(states)
    read, aucs = {}, {}
    for name, (label, candidates) in sources.items():
        classes, scores = predict_classes(candidates, problems, actual, result.seed)
        read[name] = [{"kind": name} | each.scored(found) for each, found in zip(questions, classes, strict=True)]
        result.records += read[name]
        result.share(f"{name}_accuracy", f"Accuracy of {label}", read[name])
        if said_auc:
            ranked = [
                {"problem_id": problem.problem_id, "actual": own, "likelihoods": shares}
                for problem, own, shares in zip(problems, actual, scores, strict=True)
            ]
            aucs[name] = add_auc(result, f"{name}_auc", f"AUC of {label}", ranked, CROSS_VALIDATED)
    auc = aucs.get("probe")
    heard = {each["problem_id"] for each in said}
    if said_auc and auc and len(heard) == count and all("likelihoods" in each for each in said):  # the same resamples
        label = "AUC of the probe minus that of what the model says"
        result.metrics["probe_minus_said_auc"] = as_metric(label, "difference", auc - said_auc, count)
    if "probe" in read:
        result.difference("probe_minus_said", "The probe minus what the model says", read["probe"], said)
        result.difference("probe_minus_words", "The probe minus the words alone", read["probe"], read["words"])
        result.headline += ["probe_accuracy", "words_accuracy"]
        result.notes.append(
            "The probe learns from labelled problems and the model does not, so judge it by the words too."
        )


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
    finder, sharing, states = PrefixFinder(), defaultdict[Prefix, list[int]](list), dict[int, np.ndarray]()
    for place, key in enumerate([finder.add(each.prompt) for each in spans]):
        sharing[finder.prefix(key)].append(place)

    def read(prefix: Callable[[], Cache | None], batch: Sequence[int]) -> dict[int, np.ndarray]:
        capture = Capture(model, {"residual": Grid(("prompt",), layers)}, [spans[each] for each in batch], None, prefix)
        found = zip(batch, capture.launch().collect(), strict=True)
        return {place: values["residual"]["prompt"][:, 0] for place, values in found}

    with progress("probe", len(spans), "prompt") as bar:
        for (shared, _), places in sharing.items():
            after_prefix = partial(read, cache(partial(model.runner.read_prefix, spans[places[0]].prompt[:shared])))
            size = max(1, model.batch_tokens // max(len(prompts[place]) for place in places))
            for start in range(0, len(places), size):
                for part in split_on_out_of_memory(after_prefix, places[start : start + size]):
                    states |= part
                bar.update(len(states) - bar.n)
    return np.stack([states[place] for place in range(len(spans))], axis=1)


def _word_features(texts: Sequence[str]) -> np.ndarray:
    vectoriser = TfidfVectorizer(max_features=_WORDS, token_pattern=r"\w+|[^\w\s]", sublinear_tf=True)
    return vectoriser.fit_transform(texts).toarray()


def predict_classes(
    candidates: Sequence[np.ndarray], problems: Sequence[Problem], actual: Sequence[str], seed: int
) -> tuple[list[str], list[dict[str, float]]]:
    """Each problem's class, and its score for every class, by one-against-the-rest models that saw no copy of it.

    Each fold chooses among the [problem, feature] candidates, and a penalty, on the other folds alone. The scores
    are ranks within a fold: a model's intercept rises where its fold lacks the class, which would push an AUC down.
    """
    group, names = Copies(problems).group, {each.problem_id: question_key(each.question) for each in problems}
    groups = np.array([names[group[problem.problem_id]] for problem in problems])
    target = _ByAccuracy(np.array(actual), groups, Learner(torch.device("cpu"), seed=seed))
    log_odds, folds = held_out_outputs(target, candidates), target.cv.folds
    ranks = np.empty_like(log_odds)
    for fold in np.unique(folds):
        rows = folds == fold
        ranks[:, rows] = rankdata(log_odds[:, rows], axis=1) / (rows.sum() + 1)
    found = [target.classes[index] for index in log_odds.argmax(0)]
    return found, [dict(zip(target.classes, each, strict=True)) for each in ranks.T.tolist()]


class _ByAccuracy(Classes):
    """Accuracy chooses among the models, since that is what the paper reports."""

    penalties = C_GRID

    def losses(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray(scores.argmax(1) != self.labels.argmax(0), float)
