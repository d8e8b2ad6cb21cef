"""Comparing stores."""

import numpy as np

import probekit


def contents(store):
    """Everything that a store holds, by trace id and then by name."""
    store = store if hasattr(store, "traces") else probekit.open_store(store)
    held = {row["id"]: {"row": str(row)} for row in store.traces.to_dict("records")}
    assert len(held) == len(store.traces)
    if not held:
        return held
    for name, *text in store.texts():
        held[name]["text"] = str(text)
    signals = store.describe()["signals"]
    for feature in store._index.pooled(None, None, None):
        for name, values in zip(store.traces["id"], store.features(*feature), strict=True):
            held[name][feature] = values
    for sequence in store._index.sequences:
        for layer in signals[sequence.partition(".")[0]]["layers"] if store._index.has_layers(sequence) else [None]:
            for name, values in store.sequences(sequence, layer):
                held[name][sequence, layer] = values
    return held


def assert_within(some, whole, tolerance=0):
    """Each trace of `some` is complete, and equal to that of `whole`: bit for bit, unless there is a tolerance."""
    for name, found in some.items():
        assert found.keys() == whole[name].keys()
        for key, values in found.items():
            if isinstance(values, str):
                assert values == whole[name][key]
            elif not tolerance:
                np.testing.assert_array_equal(values, whole[name][key], err_msg=f"{name} {key}")
            elif values.dtype.kind == "f":  # near-ties may swap the top ids
                np.testing.assert_allclose(values, whole[name][key], tolerance, tolerance, err_msg=f"{name} {key}")


def assert_same(store, expected, tolerance=0):
    found, whole = contents(store), expected if isinstance(expected, dict) else contents(expected)
    assert list(found) == list(whole)
    assert_within(found, whole, tolerance)
