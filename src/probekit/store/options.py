"""The options of the commands that look at a store."""

from pathlib import Path

from probekit.core.options import Address, Options, option, same_as


class InfoOptions(Options):
    """Describe a store."""

    store: Address = option("a Zarr store", positional=True)


class VerifyOptions(Options):
    """Check every byte of a store, and name any damage."""

    store: Address = same_as(InfoOptions, "store")


class ExportOptions(Options):
    """Write a store as one HDF5 file."""

    store: Address = same_as(InfoOptions, "store")
    out: Path = option("the HDF5 file")
