"""The options of the commands that look at a store."""

from pathlib import Path

from probekit.core.options import Address, Options, option


class InfoOptions(Options):
    """Describe a store."""

    store: Address = option("a Zarr store", positional=True)


class VerifyOptions(InfoOptions):
    """Check every byte of a store, and name any damage."""


class ExportOptions(InfoOptions):
    """Write a store as one HDF5 file."""

    out: Path = option("the HDF5 file")
