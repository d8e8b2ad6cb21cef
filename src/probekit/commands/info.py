"""`info`: what a store holds."""

from typing import Any

from probekit.commands.options import InfoOptions
from probekit.commands.schema import command
from probekit.store.reader import Store


@command(InfoOptions)
def info(options: InfoOptions) -> dict[str, Any]:
    """Describe a store: its recipe, its counts of traces and labels, and its signals."""
    return Store(options.store).describe()
