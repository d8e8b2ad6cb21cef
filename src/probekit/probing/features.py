"""Which stored features a sweep covers."""

from collections.abc import Sequence

from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.store.index import feature_order
from probekit.store.layout import Feature
from probekit.store.reader import Store


def choose_features(
    stores: Sequence[Store],
    signals: Sequence[str] | None,
    layers: Sequence[int] | None,
    pools: Sequence[str] | None,
) -> list[Feature]:
    """Those that every training store holds whole. Whatever is asked for by name must be among them."""
    held = [set(store.pooled(signals, layers, pools)) for store in stores]
    shared = set.intersection(*held)
    if not shared:
        raise ProbekitError(
            "The training stores share no signal, layer and pool with one vector for each trace. "
            "Extract them with the same --signals and --layers, and a pool such as mean."
        )
    if skipped := sorted(set.union(*held) - shared, key=feature_order):
        warn(f"left out {len(skipped)} feature(s) that only some training stores hold, such as {skipped[0]}.")
    return sorted(shared, key=feature_order)
