"""Self-consistency: how many of a problem's other samples give the same answer, and what a probe adds to that."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.special import logit

from probekit.probing.blending import Blender
from probekit.probing.crossfit import CONTEXTS, FINAL, NestedCV
from probekit.probing.dataset import TraceSet
from probekit.probing.stacking import Blended
from probekit.probing.sweep import Margins


def agreement(traces: TraceSet) -> Margins:
    """The share of the others that agree, smoothed to lie strictly between 0 and 1. With no answer, it is lowest."""
    problems = traces.problems.tolist()
    if len(samples := Counter(problems)) == len(traces):
        return Margins.undefined(traces, "no problem has several samples")
    keys = [
        traces.stores[store].answers[name]
        for store, name in zip(traces.table["store"], traces.table["id"], strict=True)
    ]
    if None in keys:
        return Margins.undefined(traces, "the store does not record answers; run `probekit extract` again to add them")
    answers = list(zip(problems, keys, strict=True))
    votes = Counter(answers)
    return Margins(np.array([(votes[each] - 0.5 if each[1] else 0.25) / samples[each[0]] for each in answers]))


def with_agreement(stacked: Blended, shares: Sequence[Margins], cv: NestedCV) -> Blended:
    """One model over the stacked probe's log-odds and self-consistency, which the training set must have."""

    def columns(share: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
        return np.column_stack([logit(share), log_odds])

    inner = [columns(shares[0].values, log_odds) for log_odds in stacked.log_odds]
    blends = [Blender(cv, context).fit(inner[context], free=1) for context in CONTEXTS]
    tests = [
        Margins(blends[FINAL](columns(share.values, own.values)), share.reason or own.reason)
        for share, own in zip(shares[1:], stacked.tests, strict=True)
    ]
    return Blended(np.stack([blend(each) for blend, each in zip(blends, inner, strict=True)]), tests)
