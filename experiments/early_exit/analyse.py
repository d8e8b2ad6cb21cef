"""Train both probes on the replayed traces, and keep what they found beside this file.

python -m experiments.early_exit.analyse OUT

OUT/exit and OUT/correctness get the two studies. What is kept is all that the checks need, so the stores may then go.
"""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import probekit
from experiments.early_exit.replay import store_path
from experiments.early_exit.sample import STUDY, Protocol
from probekit.api.pipeline.options import ProbeOptions
from probekit.core.errors import ProbekitError
from probekit.core.files import write_bytes
from probekit.probes.exits.calibration import halves
from probekit.probes.setup import StudySetup
from probekit.store.reader import Store
from probekit.store.results import EXIT_PROBE

CALIBRATING, LAYER_STRIDE = "calibrating.csv", 3


def train_exit_probe(protocol: Protocol, folder: Path, out: Path, risk: float = 0.05) -> None:
    first, *others = _stores(protocol, out)
    layers = list(range(first.recipe["layers"] - 1, -1, -LAYER_STRIDE))
    probekit.probe(first, test=others, out=out / "exit", early_exit=True, risk=risk, layers=layers)
    setup = study_setup(protocol, out)
    calibrating = halves(setup.train, setup.learner.seed)[1].table[["problem_id", "id"]].sort_values("problem_id")
    calibrating["thinking_tokens"] = thinking_tokens(first, list(calibrating["id"]))
    write_bytes(folder / CALIBRATING, calibrating.to_csv(index=False).encode())
    shutil.copytree(out / "exit" / EXIT_PROBE, folder / EXIT_PROBE, dirs_exist_ok=True)
    shutil.copyfile(out / "exit/results.json", folder / "exit.json")
    probekit.report(out / "exit")


def train_correctness_probe(protocol: Protocol, folder: Path, out: Path) -> None:
    first, *others = _stores(protocol, out)
    probekit.probe(first, test=others, out=out / "correctness", signals=["topk", "mlp", "attention"])
    shutil.copyfile(out / "correctness/results.json", folder / "correctness.json")
    probekit.report(out / "correctness")


def study_setup(protocol: Protocol, out: Path) -> StudySetup:
    first, *others = (store_path(out, name) for name in protocol.sets)
    options = ProbeOptions.of({"stores": first, "test": others, "out": out / "exit"})
    return StudySetup(options.study, options.stores, options.test, options.transfer, labelled=False)


def thinking_tokens(store: Store, ids: Sequence[str]) -> np.ndarray:
    spans = store.thinking.set_index("id")
    return (spans["end"] - spans["start"]).reindex(ids, fill_value=0).to_numpy(int)


def _stores(protocol: Protocol, out: Path) -> list[Store]:
    stores = [probekit.open_store(store_path(out, name)) for name in protocol.sets]
    if [len(store.traces) for store in stores] != list(protocol.sets.values()):
        raise ProbekitError("Not every trace has been sampled and replayed yet, and the split depends on them all.")
    return stores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder that the traces were replayed in")
    given = parser.parse_args()
    train_exit_probe(STUDY, Path(__file__).parent, given.out)
    train_correctness_probe(STUDY, Path(__file__).parent, given.out)
