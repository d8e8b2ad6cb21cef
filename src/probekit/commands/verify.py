"""`verify`: whether every byte of a store is as it was written."""

from typing import Any

from probekit.commands.options import VerifyOptions
from probekit.commands.schema import command
from probekit.store.health import verify_store
from probekit.store.location import locate


@command(VerifyOptions)
def verify(options: VerifyOptions) -> dict[str, Any]:
    """Read a whole store, and change nothing. In the result, `ok` is false if `damage` lists anything."""
    return verify_store(locate(options.store))
