"""Train the probes on the replayed traces, and then sample two checks: real stops, and the model with its thinking off.

python -m experiments.early_exit.analyse DATA OUT

OUT/exit and OUT/correctness get the two studies. The checks' tokens are kept beside this file, so they resume.
"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import probekit
from experiments.early_exit.replay import store_path
from experiments.early_exit.sample import STUDY, Protocol, Study
from probekit.api.pipeline.options import ProbeOptions
from probekit.core.console import say
from probekit.core.errors import ProbekitError
from probekit.core.stats.intervals import Interval, resample
from probekit.data.trace_files import read_traces
from probekit.data.traces import Trace
from probekit.probes.exits.calibration import halves
from probekit.probes.setup import StudySetup
from probekit.reports.wording import signed
from probekit.store.reader import Store

REAL_STOPS, LAYER_STRIDE = 50, 3


def train(protocol: Protocol, out: Path, risk: float = 0.05) -> list[str]:
    """Returns the ids of the problems that calibrated the exit probe."""
    first, *others = (probekit.open_store(store_path(out, name)) for name in protocol.sets)
    if [len(store.traces) for store in (first, *others)] != list(protocol.sets.values()):
        raise ProbekitError("Not every trace has been sampled and replayed yet, and the split depends on them all.")
    layers = list(range(first.recipe["layers"] - 1, -1, -LAYER_STRIDE))
    probekit.probe(first, test=others, out=out / "exit", early_exit=True, risk=risk, layers=layers)
    probekit.report(out / "exit")
    options = ProbeOptions.of({"stores": first.path, "test": [each.path for each in others], "out": out / "exit"})
    setup = StudySetup(options.study, options.stores, options.test, options.transfer, labelled=False)
    return sorted(halves(setup.train, options.study.seed)[1].table["problem_id"])


def check(protocol: Protocol, data: Path, folder: Path, out: Path, calibrating: Sequence[str]) -> dict[str, Interval]:
    """By name, how each check differs from the whole thinking. Only one holds the model at a time."""
    whole = {name: _by_problem(out / f"graded/{name}.jsonl") for name in protocol.sets}
    first, *others = protocol.sets
    found = _real_stops(protocol, data, folder, out, calibrating[:REAL_STOPS], whole[first])
    unthinking = replace(protocol, sampling={**protocol.sampling, "thinking": "none", "thinking_budget": None})
    held_out = {*calibrating, *(problem for name in others for problem in whole[name])}
    off = Study(unthinking, data, folder / "thinking_off", out / "thinking_off", held_out)
    for name, traces in _sampled(off, out / "thinking_off").items():
        found |= _differences(f"thinking off on {name}", traces, whole[name])
    return found


def _real_stops(
    protocol: Protocol, data: Path, folder: Path, out: Path, problems: Sequence[str], whole: Mapping[str, Trace]
) -> dict[str, Interval]:
    probe, name = probekit.load_probe(out / "exit/exit-probe"), next(iter(protocol.sets))
    assert probe.guarantee
    if (threshold := probe.guarantee.threshold) is None:
        say("No threshold of the exit probe keeps to the risk, so there are no real stops to check.")
        return {}
    study = Study(protocol, data, folder / "stops", out / "stops", problems, (probe, threshold))
    stopped = _sampled(study, out / "stops")[name]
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
    replayed = store.steps[probe.scores(store) >= threshold].groupby("id")["end"].min()
    ends = {each.id: each.extra["stopped_thinking"] and each.extra["thinking_closed_at"] for each in stopped.values()}
    alike = sum(replayed.get(trace, False) == end for trace, end in ends.items())
    say(f"{alike} of {len(stopped)} real responses stopped just where the replay said, or like it never.")

    kept, thought = (_thinking_tokens(each, list(ends)) for each in (store, probekit.open_store(store_path(out, name))))
    counts = resample(len(ends), 0)
    saved = Interval.from_draws(1 - kept.sum() / thought.sum(), 1 - kept @ counts / (thought @ counts))
    return {f"real stops on {name}: thinking saved": saved} | _differences(f"real stops on {name}", stopped, whole)


def _thinking_tokens(store: Store, ids: Sequence[str]) -> np.ndarray:
    spans = store.thinking.set_index("id")
    return (spans["end"] - spans["start"]).reindex(ids, fill_value=0).to_numpy(int)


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
        return int(bool(trace.correct) and not trace.cut_off), len(trace.response_token_ids or ())

    gaps = np.array([np.subtract(values(trace), values(whole[problem])) for problem, trace in traces.items()]).T
    draws = gaps @ resample(len(traces), 0) / len(traces)
    named = zip((f"{name}: accuracy", f"{name}: tokens"), gaps.mean(1).tolist(), draws, strict=True)
    return {key: Interval.from_draws(mean, own) for key, mean, own in named}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the sets")
    parser.add_argument("out", type=Path, help="the folder that the traces were replayed in")
    given = parser.parse_args()
    calibrating = train(STUDY, given.out)
    first, *others = (store_path(given.out, name) for name in STUDY.sets)
    probekit.probe(first, test=others, out=given.out / "correctness", signals=["topk", "mlp", "attention"])
    probekit.report(given.out / "correctness")
    for name, gap in check(STUDY, given.data, Path(__file__).parent, given.out, calibrating).items():
        say(f"{name}, against the whole thinking: {signed(gap)}")


if __name__ == "__main__":
    main()
