"""Self-consistency: how many of a problem's other samples give the same answer, and what a probe adds to that."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import logit

from probekit.probes.blending import Blender
from probekit.probes.crossfit import CONTEXTS, FINAL, NestedCV
from probekit.probes.dataset import TraceSet, answers_of
from probekit.probes.results import SINGLE_SAMPLES
from probekit.probes.stacking import Blended
from probekit.probes.sweep import Margins


def agreement(traces: TraceSet) -> Margins:
    """The share of the others that agree, smoothed to lie strictly between 0 and 1. With no answer, it is lowest.

    A sample needs no label to vote.
    """
    voters = pd.concat([traces.table, traces.excluded[traces.excluded["exclusion"] == "unlabelled"]])
    samples = Counter(voters["problem"])
    if all(samples[problem] == 1 for problem in traces.problems):
        return Margins.undefined(traces, SINGLE_SAMPLES)
    keys = answers_of(voters, traces.stores)
    if None in keys:
        return Margins.undefined(traces, "the store does not record answers; run `probekit extract` again to add them")
    answers = list(zip(voters["problem"], keys, strict=True))
    votes = Counter(answers)
    shares = [(votes[each] - 0.5 if each[1] else 0.25) / samples[each[0]] for each in answers[: len(traces)]]
    return Margins(np.array(shares))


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
