"""Predicting a problem's level with a linear classifier, under nested cross-validation."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer

from probekit.core.console import progress
from probekit.data.problems import Problem, question_key
from probekit.extraction.capture import Capture
from probekit.models.devices import split_on_out_of_memory
from probekit.models.model import Model
from probekit.probing.crossfit import FOLDS, assign_folds
from probekit.probing.solver import fit_logistic
from probekit.probing.sweep import C_GRID
from probekit.signals.spans import Spans
from probekit.store.layout import Grid

FEWEST_RATED = 30
_LAYERS, _WORDS = 8, 2000
_LEFT_OUT = [folds for count in (1, 2) for folds in combinations(range(FOLDS), count)]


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
) -> list[str]:
    """Each problem's level, by one-against-the-rest models that never saw it.

    Each fold chooses among the [problem, feature] candidates, and a penalty, on the other folds alone.
    """
    classes, actual = np.unique(levels, return_inverse=True)
    folds = assign_folds(np.array([question_key(problem.question) for problem in problems]), seed)
    training = np.array([~np.isin(folds, left_out) for left_out in _LEFT_OUT])
    rows = np.arange(len(folds))
    predictions = np.concatenate([_predictions(features, actual, training) for features in candidates], axis=1)
    found = np.empty(len(folds), dtype=int)
    for fold in range(FOLDS):
        inner = np.array([_LEFT_OUT.index(tuple(sorted({fold, other}))) for other in range(FOLDS)])
        hits = (predictions[inner[folds], :, rows] == actual[:, None])[folds != fold].sum(0)
        found[folds == fold] = predictions[fold, hits.argmax(), folds == fold]
    return classes[found].tolist()


def _predictions(features: np.ndarray, actual: np.ndarray, training: np.ndarray) -> np.ndarray:
    """[split, penalty, problem] classes."""
    log_odds = []
    for each in range(actual.max() + 1):
        fits = fit_logistic(features, actual == each, training, C_GRID, torch.device("cpu"))
        seen = (training & (actual == each)).sum(1)
        # A split with none of this class, or with nothing else, fits no model.
        settled = np.select([seen == 0, seen == training.sum(1)], [-np.inf, np.inf], 0)
        log_odds.append(fits.margins + (fits.intercepts + settled[:, None])[..., None])
    return np.argmax(log_odds, axis=0)
