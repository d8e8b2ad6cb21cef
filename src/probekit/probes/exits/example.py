"""One trace that shows where a rule stops."""

import numpy as np
import pandas as pd

from probekit.probes.dataset import TraceSet
from probekit.probes.exits.results import ExampleStep, ExampleTrace
from probekit.probes.exits.rules import Rule, thinking_of, thought_until


def typical_trace(rule: Rule, probe: np.ndarray, traces: TraceSet, threshold: float) -> ExampleTrace | None:
    """Of those that it stops, the one with the median share saved. Whether its answer is kept has no say.

    `probe` has the probe's own score of each step.
    """
    spans = thinking_of(traces).set_index("trace")
    steps = rule.moments.assign(
        score=probe, deciding=rule.scores, forces=rule.forces, tokens=thought_until(rule.moments, traces)
    )
    stops = steps[steps["deciding"] >= threshold].groupby("trace")["tokens"].min()
    if stops.empty:
        return None
    whole = (spans["end"] - spans["start"])[stops.index]
    trace = stops.index[np.argsort((stops / whole).to_numpy(float), kind="stable")[len(stops) // 2]]
    own = steps[(steps["trace"] == trace) & steps["score"].notna()]
    return ExampleTrace(
        id=spans["id"][trace],
        tokens=int(whole[trace]),
        stop=int(stops[trace]),
        answer=_text(spans["final_answer"][trace]),
        steps=[_step(row) for _, row in own.iterrows()],
    )


def _step(row: pd.Series) -> ExampleStep:
    answer, agrees = _text(row["forced_answer"]), bool(row["agrees"])
    step = ExampleStep(tokens=int(row["tokens"]), score=float(row["score"]), answer=answer, agrees=agrees)
    if row["forces"]:
        step["combined"] = float(row["deciding"])
    return step


def _text(answer: object) -> str | None:
    return None if pd.isna(answer) else str(answer)
