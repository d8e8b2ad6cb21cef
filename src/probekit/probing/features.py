"""Which stored features a sweep covers."""

from collections.abc import Sequence

from probekit.console import warn
from probekit.errors import ProbekitError
from probekit.store.layout import Feature, resolve_layers
from probekit.store.reader import Store
from probekit.vocabulary import SIGNALS, VECTOR_POOLS


def choose_features(
    stores: Sequence[Store],
    signals: Sequence[str] | None,
    layers: Sequence[int] | None,
    pools: Sequence[str] | None,
) -> list[Feature]:
    """Those that every training store holds whole. Whatever is asked for by name must be among them."""
    if layers:
        layers = resolve_layers(layers, stores[0].recipe["layers"], stores[0].recipe["model"])
    held = [_matching(store, signals, layers, pools) for store in stores]
    shared = set.intersection(*held)
    if not shared:
        raise ProbekitError(
            "The training stores share no signal, layer and pool with one vector for each trace. "
            "Extract them with the same --signals and --layers, and a pool such as mean."
        )
    if skipped := sorted(set.union(*held) - shared, key=_order):
        warn(f"left out {len(skipped)} feature(s) that only some training stores hold, such as {skipped[0]}.")
    return sorted(shared, key=_order)


def _matching(
    store: Store, signals: Sequence[str] | None, layers: Sequence[int] | None, pools: Sequence[str] | None
) -> set[Feature]:
    found = {feature for feature in store._index.coverage if feature.pool in (None, *VECTOR_POOLS)}
    for axis, (flag, asked) in enumerate((("--signals", signals), ("--layers", layers), ("--pool", pools))):
        stored = sorted({feature[axis] for feature in found} - {None})  # type: ignore[type-var]
        for value in asked or ():
            if value not in stored and (stored or not signals):
                raise ProbekitError(
                    f"The {Feature._fields[axis]} {value} is not in {store.path} (stored: "
                    f"{', '.join(map(str, stored)) or 'none'}). Pick one, or extract again with {flag} {value}."
                )
        if asked:
            found = {feature for feature in found if feature[axis] in (None, *asked)}
    if unfinished := sorted(found - store._index.complete, key=_order):
        raise ProbekitError(
            f"{store.path} holds {unfinished[0]} for only some of its traces. Run `probekit extract` again "
            "to finish it, or leave it out with --signals, --layers or --pool."
        )
    return found


def _order(feature: Feature) -> tuple[int, int, int]:
    return SIGNALS.index(feature.signal), (None, *VECTOR_POOLS).index(feature.pool), feature.layer or 0
