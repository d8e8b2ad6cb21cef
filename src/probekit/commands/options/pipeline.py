"""The options of the commands that lead from problems to a probe and its report."""

from dataclasses import dataclass
from pathlib import Path

from probekit.commands.options.groups import (
    SET,
    WithExtraction,
    WithGrader,
    WithLoadedModel,
    WithProbing,
    WithSampling,
    WithSeed,
    WithShard,
    WithTraces,
)
from probekit.commands.schema import Address, Options, option
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import VECTOR_POOLS


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(WithShard, WithSampling):
    """Sample responses to a set of problems."""

    problems: str = option(SET, positional=True)
    out: Path = option("the JSONL file of traces")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.server and self.on_ray:
            raise ProbekitError("--server needs no --workers. Set how many requests run at once with --batch-size.")


@dataclass(frozen=True, kw_only=True)
class GradeOptions(WithGrader, WithTraces):
    """Label each trace right or wrong."""

    out: Path = option("the JSONL file of labelled traces")


@dataclass(frozen=True, kw_only=True)
class ExtractOptions(WithLoadedModel, WithShard, WithExtraction, WithTraces):
    """Replay traces through a model, and store its internal signals."""

    out: Address | None = option("the Zarr store, as a path or URL; by default activations/NAME.zarr", None)


@dataclass(frozen=True, kw_only=True)
class InfoOptions(Options):
    """Describe a store."""

    store: Address = option("a Zarr store", positional=True)


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(InfoOptions):
    """Check every byte of a store, and name any damage."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions(InfoOptions):
    """Write a store as one HDF5 file."""

    out: Path = option("the HDF5 file")


@dataclass(frozen=True, kw_only=True)
class ProbeOptions(WithProbing):
    """Train a probe on each signal, layer and pool, and test the best against baselines."""

    stores: tuple[Address, ...] = option("the stores to train on", positional=True)
    out: Path = option("the folder for results and the probe")
    test: tuple[Address, ...] = option("stores to test on, out of distribution", ())
    signals: tuple[str, ...] | None = option("signals to probe; by default all stored", None)
    layers: tuple[int, ...] | None = option("layers to probe; by default all stored", None)
    pool: tuple[str, ...] | None = option("pools to probe; by default all stored", None, choices=VECTOR_POOLS)
    transfer: bool = option("allow stores of different models", False)


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    """Draw the figures and the HTML page."""

    folder: Path = option("a folder that `probe`, `run`, `compare`, `solve`, `eval` or `train` wrote", positional=True)


@dataclass(frozen=True, kw_only=True)
class CompareOptions(WithSeed):
    """Set runs on the same problems side by side."""

    folders: tuple[Path, ...] = option("the runs; each is compared with the first", positional=True)
    out: Path = option("the folder for the comparison")


@dataclass(frozen=True, kw_only=True)
class RunOptions(WithProbing, WithExtraction, WithGrader, WithSampling):
    """Generate, grade, extract, probe and report, resuming where an earlier run stopped."""

    train: tuple[str, ...] = option(f"the sets to train on: each is {SET}")
    out: Path = option("the folder for every stage's output")
    test: tuple[str, ...] = option("sets to test on, out of distribution", ())


@dataclass(frozen=True, kw_only=True)
class DemoOptions(Options):
    """Run the whole job on a small model and built-in problems."""

    out: Path = option("the folder for every stage's output", Path("runs/demo"))
