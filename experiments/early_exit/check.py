"""Sample two checks of the exit probe: real stops, and the model with its thinking off.

python -m experiments.early_exit.check DATA OUT

It needs only what is kept beside this file, and not the stores. Its own tokens are kept there too, so it resumes.
"""

import argparse
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import probekit
from experiments.early_exit.analyse import CALIBRATING
from experiments.early_exit.replay import store_path
from experiments.early_exit.sample import STUDY, Protocol, Study
from probekit.core.console import say
from probekit.core.errors import ProbekitError
from probekit.core.stats.intervals import Interval, resample
from probekit.data.trace_files import read_traces
from probekit.data.traces import Trace
from probekit.reports.wording import signed
from probekit.store.results import EXIT_PROBE

REAL_STOPS = 50


def check(protocol: Protocol, data: Path, folder: Path, out: Path) -> dict[str, Interval]:
    """By name, how each check differs from the whole thinking. Only one holds the model at a time."""
    if not (folder / CALIBRATING).exists():
        raise ProbekitError("There is no exit probe to check yet. Make early-exit-results first.")
    calibrating = pd.read_csv(folder / CALIBRATING, dtype={"problem_id": str, "id": str})
    whole = _sampled(Study(protocol, data, folder, out), out)
    first, *others = protocol.sets
    found = _real_stops(protocol, data, folder, out, calibrating[:REAL_STOPS], whole[first])
    unthinking = replace(protocol, sampling={**protocol.sampling, "thinking": "none", "thinking_budget": None})
    held_out = {*calibrating["problem_id"], *(problem for name in others for problem in whole[name])}
    off = Study(unthinking, data, folder / "thinking_off", out / "thinking_off", held_out)
    for name, traces in _sampled(off, out / "thinking_off").items():
        found |= _differences(f"thinking off on {name}", traces, whole[name])
    return found


def _real_stops(
    protocol: Protocol, data: Path, folder: Path, out: Path, problems: pd.DataFrame, whole: Mapping[str, Trace]
) -> dict[str, Interval]:
    probe, name = probekit.load_probe(folder / EXIT_PROBE), next(iter(protocol.sets))
    assert probe.guarantee
    if (threshold := probe.guarantee.threshold) is None:
        say("No threshold of the exit probe keeps to the risk, so there are no real stops to check.")
        return {}
    only, rule = set(problems["problem_id"]), (probe, threshold)
    stopped = _sampled(Study(protocol, data, folder / "stops", out / "stops", only, rule), out / "stops")[name]
    # In bfloat16 a response soon parts from the one that had its seed, so each is replayed itself.
    store = probekit.extract(
        out / f"stops/graded/{name}.jsonl",
        model=protocol.model,
        dtype=protocol.dtype,
        out=store_path(out / "stops", name),
        signals=probe.signal,
        layers=probe.layer,
        pool="steps",
        force_answers=True,
    )
    steps, budget = store.steps, protocol.sampling["thinking_budget"]
    thought = steps["end"] - steps["id"].map(store.thinking.set_index("id")["start"])
    may_stop = steps["forced_tokens"].notna() & (thought < budget)  # not in the reply, nor once the budget is spent
    scores, confidences = probe.scores(store), steps["forced_confidence"].to_numpy(float, na_value=0)
    scores = probe.combination(scores, confidences) if probe.combination else scores
    replayed = steps[may_stop & (scores >= threshold)].groupby("id")["end"].min()
    ends = {each.id: each.extra["stopped_thinking"] and each.extra["thinking_closed_at"] for each in stopped.values()}
    alike = sum(replayed.get(trace, False) == end for trace, end in ends.items())
    say(f"{alike} of {len(stopped)} real responses stopped just where the replay said, or like it never.")

    spans, full = store.thinking.set_index("id"), problems["thinking_tokens"].to_numpy()
    last = pd.Series({trace: ends[trace] or end for trace, end in spans["end"].items()})  # with no forced newline
    kept = (last - spans["start"]).reindex(problems["id"], fill_value=0).to_numpy(int)
    kept = kept + [stopped[problem].extra.get("discarded_tokens", 0) for problem in problems["problem_id"]]
    counts = resample(len(ends), 0)
    saved = Interval.from_draws(1 - kept.sum() / full.sum(), 1 - kept @ counts / (full @ counts))
    return {f"real stops on {name}: thinking saved": saved} | _differences(f"real stops on {name}", stopped, whole)


def _sampled(study: Study, out: Path) -> dict[str, dict[str, Trace]]:
    study.sample()
    names = [name for name, traces in study.write_traces().items() if traces]
    for name in names:
        probekit.grade(out / f"traces/{name}.jsonl", out=out / f"graded/{name}.jsonl")
    return {name: _by_problem(out / f"graded/{name}.jsonl") for name in names}


def _by_problem(path: Path) -> dict[str, Trace]:
    return {trace.problem_id: trace for trace in read_traces(path)}


def _differences(name: str, traces: Mapping[str, Trace], whole: Mapping[str, Trace]) -> dict[str, Interval]:
    """Tokens include the reply, in which a model that may not think can reason instead."""

    def values(trace: Trace) -> tuple[int, int]:
        tokens = len(trace.response_token_ids or ()) + trace.extra.get("discarded_tokens", 0)
        return int(bool(trace.correct) and not trace.cut_off), tokens

    gaps = np.array([np.subtract(values(trace), values(whole[problem])) for problem, trace in traces.items()]).T
    draws = gaps @ resample(len(traces), 0) / len(traces)
    named = zip((f"{name}: accuracy", f"{name}: tokens"), gaps.mean(1).tolist(), draws, strict=True)
    return {key: Interval.from_draws(mean, own) for key, mean, own in named}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the sets")
    parser.add_argument("out", type=Path, help="the folder for the traces")
    given = parser.parse_args()
    for name, gap in check(STUDY, given.data, Path(__file__).parent, given.out).items():
        say(f"{name}, against the whole thinking: {signed(gap)}")


if __name__ == "__main__":
    main()
