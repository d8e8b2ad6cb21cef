"""What is known of a step or a token without activations. Each gets its threshold as the probe does."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize

from probekit.probes.baselines.binary import fit_words
from probekit.probes.crossfit import FINAL, OUTER_FOLDS
from probekit.probes.heads.statistics import STATISTICS, TOKEN_STATISTICS, length_knots, length_pieces
from probekit.probes.parts.sets import PartSet
from probekit.probes.predictions import Predictions
from probekit.probes.results import COMBINED
from probekit.probes.steps import fitted
from probekit.probes.targets.binary import Binary

_PIECES, _NUMBERED = 8, 12  # of a curve; and the first steps or tokens, which each have a column
_RECENT_TOKENS, _WORD_PENALTIES, _ID_COLUMNS = 16, (0.3, 3.0), 2**18


def part_baselines(sets: Sequence[PartSet], target: Binary) -> dict[str, list[Predictions]]:
    """Some know how long the whole response is, which the probe does not."""

    def curve(counts: Sequence[np.ndarray]) -> list[np.ndarray]:
        knots = length_knots(counts[0], _PIECES)
        return [np.column_stack([np.log(own), length_pieces(own, knots)]) for own in counts]

    def joined(*blocks: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(np.hstack, zip(*blocks, strict=True)))

    fit = partial(fitted, target, sample=sets[0].table["trains"].to_numpy())
    starts, ends = ([each.table[name].to_numpy() for each in sets] for name in ("start", "end"))
    position = joined(curve([each + 1 for each in starts]), list(map(_place, sets)))
    whole = [each.traces.lengths[each.table["trace"]] for each in sets]
    length = joined(curve([end - start for start, end in zip(starts, ends, strict=True)]), curve(whole))
    found = {"position": fit(position), "length": fit(length), "text": _text(sets, target)}
    if reason := next(filter(None, (each.traces.why_no_tokens for each in sets)), None):
        missing = [Predictions.undefined(len(each), reason) for each in sets]
        return found | {"min_logprob": missing, COMBINED: fit(joined(position, length))}
    own, of_trace = list(map(_statistics, sets)), [each.traces.statistics[each.table["trace"]] for each in sets]
    return found | {
        "min_logprob": fit([each[:, [STATISTICS.index("min_logprob")]] for each in own]),
        COMBINED: fit(joined(position, length, own, of_trace)),
    }


def _place(parts: PartSet) -> np.ndarray:
    number, count = parts.table[parts.unit].to_numpy(), parts.table["parts"].to_numpy()
    return np.column_stack([number[:, None] == np.arange(_NUMBERED), (number + 1) / count, number + 1 == count])


def _statistics(parts: PartSet) -> np.ndarray:
    found, bounds = np.empty((len(parts), len(STATISTICS))), parts.table[["start", "end"]].to_numpy()
    for rows, tokens in parts.by_trace("topk.tokens"):
        columns = TOKEN_STATISTICS(tokens)
        for row in range(rows.start, rows.stop):
            found[row] = TOKEN_STATISTICS.pool(columns[slice(*bounds[row])])
    return found


def _tokens(parts: PartSet) -> sparse.csr_matrix:
    """[row, column]: which tokens it holds, and which come just before its end."""
    bounds, rows, columns = parts.table[["start", "end"]].to_numpy(), parts.rows_by_trace(), {}
    for trace, ids in parts.traces.response_ids():
        for row in range(rows[trace].start, rows[trace].stop):
            start, end = bounds[row]
            own, recent = ids[start:end], ids[max(0, end - _RECENT_TOKENS) : end]
            columns[row] = np.union1d(own % _ID_COLUMNS, recent % _ID_COLUMNS + _ID_COLUMNS)
    ordered = [columns[row] for row in range(len(parts))]
    indices, starts = np.concatenate(ordered), np.cumsum([0, *map(len, ordered)])
    return normalize(sparse.csr_matrix((np.ones(len(indices)), indices, starts), (len(parts), 2 * _ID_COLUMNS)))


def _text(sets: Sequence[PartSet], target: Binary) -> list[Predictions]:
    found, cv = list(map(_tokens, sets)), target.cv
    train, *tests = (each[:, np.unique(found[0].indices)] for each in found)
    sample = train[sets[0].table["trains"].to_numpy()]
    models = [fit_words(cv, sample, split, _WORD_PENALTIES) for split in range(len(cv.training))]
    fit = cv.cross_fit(np.stack([model(sample) for model in models]))

    def scored(values: sparse.csr_matrix, outer: int = FINAL) -> np.ndarray:
        return models[outer](values)[fit.penalties[outer]] / fit.spreads[outer]

    margins = [np.choose(cv.scored, [scored(train, fold) for fold in range(FINAL)]), *map(scored, tests)]
    return target.by_set(list(map(Predictions, margins)), [fit] * len(OUTER_FOLDS))
