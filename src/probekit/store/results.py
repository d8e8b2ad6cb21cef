"""The folder that a command leaves its results in. It may hold the user's own files too.

`results.json` is written last, and vouches for the rest.
"""

import json
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, TypedDict

from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.core.files import check_version, exclusive, read_json, write_bytes, write_json
from probekit.core.job import Job
from probekit.store.migrations.results import RESULTS_VERSION, upgraded

FORMAT_VERSION = 1  # of the files beside results.json
PROBE, COMPARISON, SOLVE, EVAL, TRAIN = "probe", "comparison", "solve", "eval", "train"  # the kinds of results
RECALIBRATION = "recalibration"
LIVE_PROBE, SAMPLES, SOLUTIONS, VIEWER = "live-probe", "samples", "solutions.jsonl", "viewer.json"
STACKED_PROBE, EXIT_PROBE, STEER, TARGET = "stacked-probe", "exit-probe", "steer", "target"
REPLIES, RECORDS, STAGES, MODEL, RECIPE = "replies.jsonl", "records", "stages", "model", "recipe.json"
_RESULTS, PREDICTIONS, ARRAYS = "results.json", "predictions.jsonl", "arrays.safetensors"
FOLD_PROBES = "fold-probes"
PROBE_OUTPUTS = (PREDICTIONS, ARRAYS, "probe", LIVE_PROBE, STACKED_PROBE, FOLD_PROBES, VIEWER)
_CLAIMS = ".probekit.json"
_REPORT = ("report.html", "figures")


class Provenance(TypedDict):
    """Where the results of one model came from."""

    probekit: str  # its version
    model: str
    options: dict[str, Any]


class ResultsJob(Job[Any]):
    """A job that leaves a folder of results."""

    kind: ClassVar[str]
    outputs: ClassVar[tuple[str, ...]] = ()  # the names that it writes there, besides the results and the report
    reported = True  # whether the report is drawn when it ends

    def __init__(self, out: Path) -> None:
        self.out, self.notes = out, list[str]()
        self.results: Any = earlier_results(out, self.kind, self.outputs)

    def lock(self) -> AbstractContextManager[object]:
        return nullcontext() if self.finished() else writing_results(self.out, self.kind, self.outputs)

    def note(self, note: str) -> None:
        """Warn now, and again in the results."""
        warn(note)
        self.notes.append(note)

    def save(self, results: Mapping[str, Any]) -> None:
        self.results = write_results(self.out, self.kind, results)

    def save_with(self, files: Callable[[Path], object], results: Mapping[str, Any], outdated: Iterable[str]) -> None:
        """`files` writes into the folder that it is given. A full disk leaves the earlier results whole."""
        staging = self.out / ".staged"
        shutil.rmtree(staging, ignore_errors=True)
        try:
            files(staging)
            self.results = write_results(staging, self.kind, results)
            withdraw_results(self.out)
            for name in outdated:
                shutil.rmtree(self.out / name, ignore_errors=True)
            _move_up(staging)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def finish(self) -> Any:
        return self.results


def fold_probe(name: str, fold: int) -> str:
    """The folder of the probe that scored the traces of a fold. A test set's fold is -1, and has the saved probe."""
    return name if fold < 0 else f"{FOLD_PROBES}/{name}-{fold}"


def earlier_results(folder: Path, kind: str, outputs: Iterable[str] = ()) -> dict[str, Any] | None:
    """What an earlier command of this kind left in the folder. Anything else there is not ours to replace."""
    if not (folder / _RESULTS).exists():
        require_free(folder, [*outputs, *_REPORT])
        return None
    results = read_json(folder / _RESULTS)
    if not isinstance(results, dict) or results.get("kind") != kind:
        raise ProbekitError(f"{folder} already holds a {_RESULTS} from something else. Give a new --out.")
    return read_results(folder)


@contextmanager
def writing_results(folder: Path, kind: str, outputs: Collection[str] = ()) -> Iterator[None]:
    with exclusive(folder / _RESULTS):
        earlier_results(folder, kind, outputs)
        claim(folder, [*outputs, *_REPORT])
        yield


def read_results(folder: Path) -> dict[str, Any]:
    if not (folder / _RESULTS).is_file():
        raise ProbekitError(f"{folder} holds no {_RESULTS}. Give the --out folder of `probekit probe` or `run`.")
    results = read_json(folder / _RESULTS)
    if not isinstance(results, dict) or not {"kind", "format_version"} <= results.keys():
        raise ProbekitError(f"probekit did not write {folder / _RESULTS}. Give the --out folder of `probekit probe`.")
    check_version(results, RESULTS_VERSION, folder / _RESULTS)
    return upgraded(results)


def is_newer_than_results(path: Path, folder: Path) -> bool:
    return path.exists() and path.stat().st_mtime_ns > (folder / _RESULTS).stat().st_mtime_ns


def write_results(folder: Path, kind: str, results: Mapping[str, Any]) -> dict[str, Any]:
    write_json(folder / _RESULTS, {"format_version": RESULTS_VERSION, "kind": kind, **results})
    return read_results(folder)


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    lines = (json.dumps({"format_version": FORMAT_VERSION, **record}, allow_nan=False) + "\n" for record in records)
    write_bytes(path, "".join(lines).encode())


def read_records(path: Path) -> list[Any]:
    return list(map(json.loads, path.read_bytes().splitlines()))


def withdraw_results(folder: Path) -> None:
    """Before the files that they vouch for change."""
    for outdated in (_RESULTS, "report.html"):
        (folder / outdated).unlink(missing_ok=True)


def _move_up(staging: Path) -> None:
    """A new folder appears whole, and the results come last."""
    folder = staging.parent
    for new in [each for each in staging.iterdir() if each.is_dir() and not (folder / each.name).exists()]:
        new.rename(folder / new.name)
    for file in sorted(filter(Path.is_file, staging.rglob("*")), key=lambda file: file == staging / _RESULTS):
        target = folder / file.relative_to(staging)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, target)


def require_free(folder: Path, names: Iterable[str]) -> None:
    """Refuse if any of these names is taken by something that probekit did not make."""
    if folder.exists() and not folder.is_dir():
        raise ProbekitError(f"{folder} is a file. Give a folder as --out.")
    own = _claims(folder)
    for path in (folder / name for name in names if name not in own):
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise ProbekitError(f"{path} exists, and probekit did not make it. Move it, or give a new --out.")


def claim(folder: Path, names: Collection[str]) -> None:
    """Note the names before writing under them, so that a killed command can still be run again."""
    own = _claims(folder)
    if not own.issuperset(names):
        write_json(folder / _CLAIMS, {"format_version": 1, "names": sorted(own.union(names))})


def _claims(folder: Path) -> set[str]:
    return set(read_json(folder / _CLAIMS)["names"]) if (folder / _CLAIMS).exists() else set()
