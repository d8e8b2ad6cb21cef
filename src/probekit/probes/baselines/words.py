"""The baselines that read the text and nothing else. Each *view* of the text gets models of its own."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import TfidfTransformer

from probekit.probes.crossfit import FINAL
from probekit.probes.dataset import TraceSet

QUESTION = "question"
_C_GRID = (0.3, 3.0, 30.0)
VIEWS = {"response": _C_GRID, QUESTION: _C_GRID, "both": _C_GRID, "keywords": (3.0,)}  # and their penalties
_KEYWORDS = 12  # for each output
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese put no spaces between words
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")
_BYTE_CLASSES = np.array(
    [
        [bool(re.match(kind, bytes([byte]))) for byte in range(256)]
        for kind in (rb"\d", rb"[A-Z]", rb"[!-/:-@]", rb"[^\0-~]")
    ]
)


@dataclass(frozen=True)
class Texts:
    """Of one set, with a row for each trace. The sparse columns are the words that the training set has."""

    question: sparse.csr_matrix  # counts; numbers and symbols are words too
    response: sparse.csr_matrix
    marks: sparse.csr_matrix  # the response's first and last word, its answer, and each token of the whole prompt
    shape: np.ndarray  # `_shape` of the question and then of the response, and the share of its words that it copies


class Outputs(NamedTuple):
    """Of several candidate models, between which each outer fold has yet to choose."""

    train: np.ndarray  # [split, candidate, ..., trace]
    tests: list[np.ndarray]  # [candidate, ..., trace], as fitted to the whole training set

    @classmethod
    def joined(cls, several: Sequence["Outputs"]) -> "Outputs":
        tests = zip(*(each.tests for each in several), strict=True)
        return cls(np.concatenate([each.train for each in several], axis=1), list(map(np.concatenate, tests)))


# From the training set's [trace, column] values, a split and penalties, to a model that gives [penalty, ..., trace].
TextFitter = Callable[[sparse.csr_matrix, int, Sequence[float]], Callable[[sparse.csr_matrix], np.ndarray]]


def read_texts(sets: Sequence[TraceSet]) -> list[Texts]:
    """`sets` is the training set, then the test sets."""
    train, *_ = found = list(map(_read, sets))
    words, marks = np.union1d(train.question.indices, train.response.indices), np.unique(train.marks.indices)
    return [Texts(each.question[:, words], each.response[:, words], each.marks[:, marks], each.shape) for each in found]


def _read(traces: TraceSet) -> Texts:
    hasher, answers = FeatureHasher(input_type="string", alternate_sign=False), traces.answers
    shapes, ends, rows = np.zeros((len(traces), 2 * len(_shape("", [])) + 1)), {}, []
    if not len(traces):
        none = sparse.csr_matrix((0, hasher.n_features))
        return Texts(none, none, none, shapes)

    def words() -> Iterator[list[str]]:  # streamed: the text of a large store does not fit in memory
        for row, (question, response) in traces.each("text"):
            asked, said = _WORD.findall(question.lower()), _WORD.findall(response.lower())
            copied = len(set(said).intersection(asked)) / max(len(set(said)), 1)
            shapes[row] = *_shape(question, asked), *_shape(response, said), copied
            ends[row] = [f"first {said[:1]}", f"last {said[-1:]}", f"answer {answers[row]}"]
            rows.append(row)
            yield from (asked, said)

    def marks() -> Iterator[list[str]]:
        places = {key: row for row, key in enumerate(zip(traces.table["store"], traces.table["id"], strict=True))}
        for name, store in traces.stores.items():
            for trace, ids, is_response in store.response_masks(ordered=False):
                if (row := places.get((name, trace))) is not None:
                    rows.append(row)
                    yield [*ends[row], *map(str, np.unique(ids[~is_response]).tolist())]

    counts, order = hasher.transform(words()), 2 * np.argsort(rows)
    rows.clear()
    return Texts(counts[order], counts[order + 1], hasher.transform(marks())[np.argsort(rows)], shapes)


def _shape(text: str, words: Sequence[str]) -> list[float]:
    """The logs of its words, characters and lines. The shares of distinct words, and of each of `_BYTE_CLASSES`."""
    counts = np.bincount(np.frombuffer(text.encode(errors="replace"), np.uint8), minlength=256)
    sizes = np.log1p([len(words), len(text), text.count("\n")])
    return [*sizes, len(set(words)) / max(len(words), 1), *(_BYTE_CLASSES @ counts / max(counts.sum(), 1))]


def fit_view(view: str, texts: Sequence[Texts], training: np.ndarray, targets: np.ndarray, fit: TextFitter) -> Outputs:
    """`training` is [split, trace], and `targets` [output, trace]."""
    counts, train, tests = [_counts(view, each) for each in texts], [], []
    for split, rows in enumerate(training):
        used = counts if split == FINAL else counts[:1]
        values = _keywords(used, rows, targets) if view == "keywords" else _tf_idf(used, rows)
        if view == QUESTION:  # its length is one of the best signs of its difficulty, and TF-IDF hides that
            lengths = texts[0].shape[rows, 0] if rows.any() else np.zeros(1)
            values = [
                sparse.hstack([each, (own.shape[:, :1] - lengths.mean()) / (lengths.std() + 1e-3)], "csr")
                for each, own in zip(values, texts, strict=False)
            ]
        outputs = list(map(fit(values[0], split, VIEWS[view]), values))
        train.append(outputs[0])
        tests += outputs[1:]
    return Outputs(np.stack(train), tests)


def _counts(view: str, texts: Texts) -> sparse.csr_matrix:
    if view == "keywords":
        return sparse.hstack([texts.response, texts.question, texts.marks], "csr").sign()
    return texts.question + texts.response if view == "both" else getattr(texts, view)


def _tf_idf(counts: Sequence[sparse.csr_matrix], rows: np.ndarray) -> list[sparse.csr_matrix]:
    """As fitted to these rows of the first."""
    train = counts[0][rows]
    known = [each[:, np.flatnonzero(train.getnnz(0))] for each in (train, *counts)]
    if not train.nnz:
        return known[1:]
    weighting = TfidfTransformer(sublinear_tf=True).fit(known[0])
    return [weighting.transform(each) if each.shape[0] else each for each in known[1:]]


def _keywords(present: Sequence[sparse.csr_matrix], rows: np.ndarray, targets: np.ndarray) -> list[sparse.csr_matrix]:
    """The few columns that go most closely with the targets in these rows. TF-IDF loses one word among hundreds."""
    count = max(rows.sum(), 1)
    centred = rows * (targets - (targets * rows).sum(1, keepdims=True) / count)
    shares = rows @ present[0] / count
    correlations = np.abs(centred @ present[0]) / np.sqrt(shares * (1 - shares) + 1e-9)
    chosen = np.unique(np.argsort(-correlations, axis=1, kind="stable")[:, :_KEYWORDS])
    return [each[:, chosen] for each in present]
