"""Looking at a store."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from probekit.api.command import command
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
