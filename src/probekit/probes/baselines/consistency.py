"""Self-consistency: how many of a problem's other samples give the same answer."""

from collections import Counter

import numpy as np
import pandas as pd

from probekit.probes.dataset import TraceSet, answers_of
from probekit.probes.predictions import Predictions
from probekit.probes.results import MOSTLY_SINGLE, SINGLE_SAMPLES


def agreement(traces: TraceSet) -> Predictions:
    """The share of the others that agree, smoothed to lie strictly between 0 and 1. With no answer, it is lowest.

    A sample needs no label to vote.
    """
    voters = pd.concat([traces.table, traces.excluded[traces.excluded["exclusion"] == "unlabelled"]])
    samples = Counter(voters["problem"])
    alone = [samples[problem] == 1 for problem in traces.problems]
    if all(alone) or sum(alone) > len(alone) / 2:  # they all tie, so any probe would seem to beat it
        return Predictions.undefined(len(traces), SINGLE_SAMPLES if all(alone) else MOSTLY_SINGLE)
    keys = answers_of(voters, traces.stores)
    if None in keys:
        return Predictions.undefined(
            len(traces), "the store does not record answers; run `probekit extract` again to add them"
        )
    answers = list(zip(voters["problem"], keys, strict=True))
    votes = Counter(answers)
    shares = [(votes[each] - 0.5 if each[1] else 0.25) / samples[each[0]] for each in answers[: len(traces)]]
    return Predictions(np.array(shares))
