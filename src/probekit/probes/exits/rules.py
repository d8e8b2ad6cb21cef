"""The rules that stop thinking. Each gives every step a score, and stops at the first that reaches its threshold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from probekit.core.vocabulary import COMBINED_RULE, PROBE_RULE
from probekit.data.grading.groups import group_answers
from probekit.probes.dataset import TraceSet
from probekit.probes.heads.exit import Combination
from probekit.probes.predictions import Predictions
from probekit.probes.steps import StepSet
from probekit.probes.targets.binary import Binary

# Fixed before any data is seen, each from the most cautious on.
PROBABILITIES = expit(np.linspace(16, -8, 481))
_COUNTS = np.unique(np.geomspace(1, 2**17, 481).round())[::-1]


class Rule(NamedTuple):
    """On one set."""

    moments: pd.DataFrame  # where it may stop, in order: `trace`, `end`, and what a forced answer gives there
    scores: np.ndarray  # NaN where it never stops
    thresholds: np.ndarray
    forces: np.ndarray | bool = False  # where it needs a forced answer, even to go on


def thinking_of(traces: TraceSet) -> pd.DataFrame:
    """`store.thinking`, for those of the set's traces that think, with each one's row as `trace`."""
    spans = pd.concat([store.thinking.assign(store=name) for name, store in traces.stores.items()])
    return traces.table[["store", "id"]].assign(trace=range(len(traces))).merge(spans, on=["store", "id"])


def as_live(steps: StepSet, traces: TraceSet) -> StepSet:
    """Generation cannot stop at a response's end, or once the budget is spent. An answer must fit the token limit."""
    table = steps.table

    def setting(name: str) -> pd.Series:
        """Of a store that was sampled in several ways, the largest."""
        stores = traces.stores.items()
        return table["store"].map({key: max(each.get(name) or np.inf for each in own.sampling) for key, own in stores})

    owners = traces.table.iloc[table["trace"]].set_index(table.index)
    limit = owners["response_tokens"].where(owners["cut_off"].astype(bool), setting("max_new_tokens"))
    fits = (table["end"] + table["forced_tokens"] <= limit).astype(bool)
    answered = table.assign(**{name: table[name].where(fits, False) for name in ("agrees", "forced_correct")})
    may_stop = (thought_until(table, traces) < setting("thinking_budget")) & (table["end"] < owners["response_tokens"])
    return replace(steps, table=answered[may_stop].reset_index(drop=True))


def thought_until(steps: pd.DataFrame, traces: TraceSet) -> np.ndarray:
    """The tokens of thinking up to each step's end."""
    return (steps["end"] - steps["trace"].map(thinking_of(traces).set_index("trace")["start"])).to_numpy(float)


def forced_confidence(steps: StepSet) -> np.ndarray:
    """An answer that cannot be read has none."""
    return steps.table["forced_confidence"].where(steps.table["forced_answer"].notna(), 0).to_numpy(float, na_value=0)


def fit_combination(steps: StepSet, scores: np.ndarray, target: Binary) -> Combination:
    """`scores` are the probe's, each from a fold that did not train on its step."""
    columns = Combination.columns(scores, forced_confidence(steps))
    model = target.final_model(target.fit(np.nan_to_num(columns).astype(np.float32)))
    of_score, of_confidence = model.weight.tolist()
    return Combination(of_score, of_confidence, float(model(np.zeros((1, 2)))[0]))


def probe_rule(steps: StepSet, scores: np.ndarray, combination: Combination | None) -> Rule:
    """As an exit probe with these scores stops generation."""
    if combination is None:
        return Rule(steps.table, scores, PROBABILITIES)
    combined = combination(scores, forced_confidence(steps))
    return Rule(steps.table, combined, PROBABILITIES, ~np.isnan(combined))


def rules_by_set(
    traces: Sequence[TraceSet],
    steps: Sequence[StepSet],
    combination: Combination,
    probe: Sequence[np.ndarray],
    baselines: Mapping[str, list[Predictions]],
) -> list[dict[str, Rule]]:
    """For each set but the first, which trains those that learn. `probe` is each set's scores."""
    found = []
    for place in range(1, len(steps)):
        table, spans, tokens = steps[place].table, thinking_of(traces[place]), baselines["token_probabilities"][place]
        rules = {
            PROBE_RULE: probe_rule(steps[place], probe[place], None),
            COMBINED_RULE: probe_rule(steps[place], probe[place], combination),
            "budget": Rule(table, thought_until(table, traces[place]), _COUNTS),
            "no_thinking": Rule(
                spans.assign(end=spans["start"]), spans["forced_tokens"].notna().to_numpy(float), np.ones(1)
            ),
            "forced_confidence": Rule(table, forced_confidence(steps[place]), PROBABILITIES, True),
            "forced_agreement": Rule(table, _streaks(table), _COUNTS, True),
        }
        if not tokens.reason:
            rules["token_probabilities"] = Rule(table, tokens.scores, PROBABILITIES)
        found.append(rules)
    return found


def _streaks(steps: pd.DataFrame) -> np.ndarray:
    """How many forced answers in a row have been the same, up to each step."""
    streaks: list[int] = []
    for _, answers in steps.groupby("trace")["forced_answer"]:
        groups = group_answers([None if pd.isna(each) else each for each in answers])
        for group, before in zip(groups, [None, *groups], strict=False):
            streaks.append(0 if group is None else streaks[-1] + 1 if group == before else 1)
    return np.array(streaks, float)
