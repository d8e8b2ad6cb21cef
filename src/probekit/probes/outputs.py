"""The files that `probe` leaves beside its results."""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from probekit.core.files import write_bytes
from probekit.probes.results import FOLDS, runs_live
from probekit.probes.saved import Probe, read_tensors, save_probe, write_tensors
from probekit.store.results import ARRAYS, FOLD_PROBES, LIVE_PROBE, PREDICTIONS, PROBE, STACKED_PROBE, fold_probe

PROBES = (PROBE, LIVE_PROBE, STACKED_PROBE, FOLD_PROBES)
FIGURES = (  # that a report may draw, for any kind of label
    *("baselines", "cross", "learning_curve", "signal_by_set", "auc_by_layer", "calibration", "by_tokens_seen"),
    *("geometry_selected", "geometry_by_signal", "confidence_trajectories", "confidence_patterns"),
    *("by_layer", "predictions", "early_exit"),
)


def write_probe_files(
    probes: Mapping[str, Probe], predictions: pd.DataFrame, arrays: Mapping[str, np.ndarray], folder: Path
) -> None:
    for name, probe in probes.items():
        save_probe(probe, folder / name)
    write_predictions(predictions, folder)
    write_tensors(folder / ARRAYS, arrays)


def write_predictions(predictions: pd.DataFrame, folder: Path) -> None:
    write_bytes(folder / PREDICTIONS, predictions.to_json(orient="records", lines=True, double_precision=15).encode())


def remove_figures(folder: Path) -> None:
    """Those of earlier results. Any others there are the user's."""
    for name, kind in product(FIGURES, ("png", "pdf")):
        (folder / "figures" / f"{name}.{kind}").unlink(missing_ok=True)
    with suppress(OSError):
        (folder / "figures").rmdir()


def is_whole(folder: Path, results: Mapping[str, Any]) -> bool:
    by_fold = [fold_probe(name, fold) for name in (PROBE, STACKED_PROBE) for fold in range(-1, FOLDS)]
    probes = by_fold if results.get("live") else [PROBE]
    can_run_live = any(each["competes"] and runs_live(each["pool"]) for each in results["features"])
    if can_run_live and not runs_live(results["selected"]["pool"]):
        probes.append(LIVE_PROBE)
    names = (PREDICTIONS, ARRAYS, *(f"{name}/probe.{kind}" for name in probes for kind in ("json", "safetensors")))
    return all((folder / name).is_file() for name in names)


def read_predictions(folder: Path) -> pd.DataFrame:
    with (folder / PREDICTIONS).open("rb") as file:  # pandas' own reader would turn the id "007" into 7
        table = pd.DataFrame(map(json.loads, file))
    return table.astype({name: float for name in ("margin", "score") if name in table})


def read_arrays(folder: Path) -> dict[str, np.ndarray]:
    return read_tensors(folder / ARRAYS)
