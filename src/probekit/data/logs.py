"""The former home of the adapters."""

from probekit.data.adapters.verl import without_dated_header

__all__ = ["without_dated_header"]
