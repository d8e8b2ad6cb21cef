"""Grade the traces that have been sampled so far, store their signals, and keep their forced answers beside this file.

python -m experiments.early_exit.replay OUT

A second call replays only the new traces.
"""

import argparse
from pathlib import Path

import pandas as pd

import probekit
from experiments.early_exit.sample import STUDY, Protocol
from probekit.core.errors import ProbekitError
from probekit.core.files import write_bytes

FORCED = "forced.csv"
_KEPT = ["id", "end", "forced_answer", "settled", "agrees", "forced_correct", "forced_confidence", "forced_tokens"]


def store_path(out: Path, name: str) -> Path:
    return out / f"activations/{name}.zarr"


def replay(protocol: Protocol, folder: Path, out: Path) -> None:
    tables = []
    for name in protocol.sets:
        traces, graded = out / f"traces/{name}.jsonl", out / f"graded/{name}.jsonl"
        if not traces.stat().st_size:
            continue
        probekit.grade(traces, out=graded)
        store = probekit.extract(
            graded,
            model=protocol.model,
            dtype=protocol.dtype,
            out=store_path(out, name),
            signals=["topk", "mlp", "attention", "residual"],
            pool=["first", "last", "mean", "prompt", "steps"],
            force_answers=True,
        )
        at_once, at_steps = store.thinking.assign(end=store.thinking["start"]), store.steps
        forced = pd.concat([at_once[_KEPT], at_steps[at_steps["forced_tokens"].notna()][_KEPT]])
        tables.append(forced.sort_values(["id", "end"], kind="stable"))
    if not tables:
        raise ProbekitError("No trace has been sampled yet, so there is nothing to replay.")
    write_bytes(folder / FORCED, pd.concat(tables).to_csv(index=False, float_format="%.6g").encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder that the traces were written to")
    replay(STUDY, Path(__file__).parent, parser.parse_args().out)
