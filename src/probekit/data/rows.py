"""The former name of `records`."""

from probekit.data.records import fold

__all__ = ["fold"]
