"""The public functions that only read or copy files, and so need no job."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from probekit.api.command import command
from probekit.data.options import TemplatesOptions
from probekit.reports.options import ReportOptions
from probekit.store.options import ExportOptions, InfoOptions, VerifyOptions

if TYPE_CHECKING:
    from probekit.api.types import PathArg, StoreArg
    from probekit.store.health import StoreHealth
    from probekit.store.summary import StoreInfo


@command(InfoOptions)
def info(store: StoreArg) -> StoreInfo:
    """Describe a store: its recipe, its counts of traces and labels, and its signals."""
    from probekit.store.reader import Store

    return Store(store).describe()


@command(VerifyOptions)
def verify(store: StoreArg) -> StoreHealth:
    """Read a whole store, and change nothing. In the result, `ok` is false if `damage` lists anything."""
    from probekit.store.health import verify_store
    from probekit.store.location import locate

    return verify_store(locate(store))


@command(ExportOptions)
def export(store: StoreArg, *, out: PathArg) -> Path:
    """Stream a store's signals, labels, texts and recipe into one HDF5 file, and return its path."""
    from probekit.store.reader import Store

    Store(store).to_hdf5(Path(out))
    return Path(out)


@command(ReportOptions)
def report(folder: PathArg, *, skip_embeddings: bool = False) -> Path:
    """Write `report.html` and `figures/` from a folder's result files alone, and return the page's path."""
    from probekit.reports.report import write_report

    return write_report(Path(folder), skip_embeddings)


@command(TemplatesOptions)
def templates(*, out: PathArg) -> Path:
    """Copy each prompt into `out`, unless a file of its name is there, and return the folder."""
    from probekit.data.prompts import copy_templates

    return copy_templates(Path(out))
