"""A store's pooled features as xarray and pandas objects."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import psutil

from probekit.core.errors import ProbekitError, missing_extra
from probekit.store.index import Index
from probekit.store.layout import Feature


def to_xarray(index: Index, features: Sequence[Feature]) -> Any:
    try:
        import xarray
    except ImportError:
        raise missing_extra("to_xarray", "export") from None
    _require_room(index, features)
    axes: dict[str, list[Any]] = {
        "pool": list(dict.fromkeys(feature.pool for feature in features if feature.pool)),
        "layer": sorted({feature.layer for feature in features if feature.layer is not None}),
    }
    variables = {}
    for signal in dict.fromkeys(feature.signal for feature in features):
        own = [feature for feature in features if feature.signal == signal]
        used = [axis for axis in axes if getattr(own[0], axis) is not None]
        values = np.full((len(index.traces), *(len(axes[axis]) for axis in used), index.width(signal)), np.nan, "f4")
        for feature in own:
            place: list[Any] = [axes[axis].index(getattr(feature, axis)) for axis in used]
            values[:, *place] = index.read(feature)
        variables[signal] = (("trace", *used, f"{signal}_column"), values)
    table = index.traces.astype({"correct": "Float64"}).astype({"correct": float}).fillna({"grade_reason": ""})
    coordinates: dict[str, Any] = {name: ("trace", column.to_numpy()) for name, column in table.items() if name != "id"}
    coordinates |= {"trace": table["id"].to_numpy()} | {axis: values for axis, values in axes.items() if values}
    return xarray.Dataset(variables, coordinates, {"recipe": json.dumps(index.settings)})


def to_pandas(index: Index, features: Sequence[Feature]) -> pd.DataFrame:
    _require_room(index, features)
    blocks = [
        pd.DataFrame(index.read(feature), copy=False).add_prefix("".join(f"{x}." for x in feature if x is not None))
        for feature in features
    ]
    table = pd.concat([index.traces, *blocks], axis=1)
    table.attrs["recipe"] = index.settings
    return table


def _require_room(index: Index, features: Sequence[Feature]) -> None:
    widths = {signal: index.width(signal) for signal in {feature.signal for feature in features}}
    needed = 4 * len(index.traces) * sum(widths[feature.signal] for feature in features)
    if needed > (free := psutil.virtual_memory().available):
        raise ProbekitError(
            f"These features take {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is free. "
            "Choose fewer signals, layers or pools, or stream them to a file with `probekit export`."
        )
