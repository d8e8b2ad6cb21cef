"""The folder that a command leaves its results in. `results.json` is written last, and vouches for the rest."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

from probekit.core.errors import ProbekitError
from probekit.core.files import check_version, exclusive, read_json, write_bytes, write_json
from probekit.core.folders import claim, require_free

FORMAT_VERSION = 1
PROBE, COMPARISON, SOLVE, EVAL, TRAIN = "probe", "comparison", "solve", "eval", "train"  # the kinds of results
LIVE_PROBE, SAMPLES, SOLUTIONS, VIEWER = "live-probe", "samples", "solutions.jsonl", "viewer.json"
REPLIES, RECORDS, STAGES, MODEL, RECIPE = "replies.jsonl", "records", "stages", "model", "recipe.json"
_RESULTS, PREDICTIONS, ARRAYS = "results.json", "predictions.jsonl", "arrays.safetensors"
_NAMES = {
    PROBE: (PREDICTIONS, ARRAYS, "probe", LIVE_PROBE, "report.html", "figures"),
    COMPARISON: ("report.html", "figures"),
    SOLVE: (SAMPLES, SOLUTIONS, VIEWER, "report.html", "figures"),
    TRAIN: (REPLIES, STAGES, MODEL, RECIPE, "report.html", "figures"),
    EVAL: (REPLIES, RECORDS, "report.html", "figures"),
}


class Provenance(TypedDict):
    """Where the results of one model came from."""

    probekit: str  # its version
    model: str
    options: dict[str, Any]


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


def page_of(results: Mapping[str, Any]) -> str:
    """The kind of results, with the reasoning loop's apart from `solve`'s others."""
    return "loop" if "loop" in results else results["kind"]


def write_results(folder: Path, kind: str, results: Mapping[str, Any]) -> dict[str, Any]:
    write_json(folder / _RESULTS, {"format_version": FORMAT_VERSION, "kind": kind, **results})
    return read_results(folder)


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    lines = (json.dumps({"format_version": FORMAT_VERSION, **record}, allow_nan=False) + "\n" for record in records)
    write_bytes(path, "".join(lines).encode())


def withdraw_results(folder: Path) -> None:
    """Before the files that they vouch for change."""
    for outdated in (_RESULTS, "report.html"):
        (folder / outdated).unlink(missing_ok=True)
