"""`export`: a store to an HDF5 file."""

from pathlib import Path

from probekit.commands.options import ExportOptions
from probekit.commands.schema import command
from probekit.store.reader import Store


@command(ExportOptions)
def export(options: ExportOptions) -> Path:
    """Stream a store's signals, labels, texts and recipe into one HDF5 file, and return its path."""
    Store(options.store).to_hdf5(options.out)
    return options.out
