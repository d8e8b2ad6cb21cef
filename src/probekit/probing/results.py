"""The files that `probe` leaves in its folder. `results.json` is written last, and vouches for the rest."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from probekit.errors import ProbekitError
from probekit.files import check_version, exclusive, read_json, read_tensors, write_bytes, write_json, write_tensors
from probekit.probing.folder import claim, require_free
from probekit.probing.saved import Probe, save_probe

FORMAT_VERSION = 1
PROBE, COMPARISON, SOLVE, EVAL, TRAIN = "probe", "comparison", "solve", "eval", "train"  # the kinds of results
LIVE_PROBE, SAMPLES, SOLUTIONS, VIEWER = "live-probe", "samples", "solutions.jsonl", "viewer.json"
REPLIES, RECORDS, STAGES, MODEL, RECIPE = "replies.jsonl", "records", "stages", "model", "recipe.json"
_RESULTS, _PREDICTIONS, _ARRAYS = "results.json", "predictions.jsonl", "arrays.safetensors"
_NAMES = {
    PROBE: (_PREDICTIONS, _ARRAYS, "probe", LIVE_PROBE, "report.html", "figures"),
    COMPARISON: ("report.html", "figures"),
    SOLVE: (SAMPLES, SOLUTIONS, VIEWER, "report.html", "figures"),
    TRAIN: (REPLIES, STAGES, MODEL, RECIPE, "report.html", "figures"),
    EVAL: (REPLIES, RECORDS, "report.html", "figures"),
}


def earlier_results(folder: Path, kind: str) -> dict[str, Any] | None:
    """What an earlier command of this kind left in the folder. Anything else there is not ours to replace."""
    if not (folder / _RESULTS).exists():
        require_free(folder, _NAMES[kind])
        return None
    results = read_json(folder / _RESULTS)
    if not isinstance(results, dict) or results.get("kind") != kind:
        raise ProbekitError(f"{folder} already holds a {_RESULTS} from something else. Give a new --out.")
    return read_results(folder)


@contextmanager
def writing_results(folder: Path, kind: str) -> Iterator[None]:
    with exclusive(folder / _RESULTS):
        earlier_results(folder, kind)
        claim(folder, _NAMES[kind])
        yield


def read_results(folder: Path) -> dict[str, Any]:
    if not (folder / _RESULTS).is_file():
        raise ProbekitError(f"{folder} holds no {_RESULTS}. Give the --out folder of `probekit probe` or `run`.")
    results = read_json(folder / _RESULTS)
    if not isinstance(results, dict) or results.get("kind") not in _NAMES:
        raise ProbekitError(f"probekit did not write {folder / _RESULTS}. Give the --out folder of `probekit probe`.")
    check_version(results, FORMAT_VERSION, folder / _RESULTS)
    return results


def write_results(folder: Path, kind: str, figures: Mapping[str, Any]) -> dict[str, Any]:
    write_json(folder / _RESULTS, {"format_version": FORMAT_VERSION, "kind": kind, **figures})
    return read_results(folder)


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    lines = (json.dumps({"format_version": FORMAT_VERSION, **record}, allow_nan=False) + "\n" for record in records)
    write_bytes(path, "".join(lines).encode())


def withdraw_results(folder: Path) -> None:
    """Before the files that they vouch for change."""
    for outdated in (_RESULTS, "report.html"):
        (folder / outdated).unlink(missing_ok=True)


def write_probe_results(
    folder: Path,
    figures: Mapping[str, Any],
    probes: Mapping[str, Probe],
    predictions: pd.DataFrame,
    arrays: Mapping[str, np.ndarray],
) -> dict[str, Any]:
    withdraw_results(folder)
    for outdated in {"probe", LIVE_PROBE} - probes.keys():
        shutil.rmtree(folder / outdated, ignore_errors=True)
    for name, probe in probes.items():
        save_probe(probe, folder / name)
    write_bytes(folder / _PREDICTIONS, predictions.to_json(orient="records", lines=True, double_precision=15).encode())
    write_tensors(folder / _ARRAYS, arrays)
    return write_results(folder, PROBE, figures)


def is_whole(folder: Path, results: Mapping[str, Any]) -> bool:
    probes = ("probe", LIVE_PROBE) if results.get("live") else ("probe",)
    names = (_PREDICTIONS, _ARRAYS, *(f"{name}/probe.{kind}" for name in probes for kind in ("json", "safetensors")))
    return all((folder / name).is_file() for name in names)


def read_predictions(folder: Path) -> pd.DataFrame:
    with (folder / _PREDICTIONS).open("rb") as file:  # pandas' own reader would turn the id "007" into 7
        return pd.DataFrame(map(json.loads, file)).astype({"margin": float, "score": float})


def read_arrays(folder: Path) -> dict[str, np.ndarray]:
    return read_tensors(folder / _ARRAYS)
