import json
import tracemalloc

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.planted import plant
from support.tiny import random_traces, write_jsonl

import probekit

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def store(model_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    traces = random_traces({9: [12, 0, 30], 20: [33, 5]})
    traces[2]["correct"] = None
    options = {
        "signals": ["topk", "mlp", "ig"],
        "pool": ["mean", "last", "tokens", "steps"],
        "layers": [0, 2],
        "ig_steps": 2,
    }
    for some in (traces[3:], traces):
        made = probekit.extract(write_jsonl(folder / "t.jsonl", some), model=model_of(), out=folder / "s", **options)
    return made


def test_hdf5_holds_everything_in_the_documented_layout(store, tmp_path):
    probekit.export(store.path, out=tmp_path / "s.h5")
    with h5py.File(probekit.export(store.path, out=tmp_path / "s.h5")) as file:
        assert json.loads(file.attrs["recipe"]) == store.recipe | {
            "step_rule": 2,
            "ig": {"target": "first", "steps": 2},
        }
        ids, questions, responses = (list(file["traces"][key].asstr()) for key in ("id", "question", "response"))
        assert ids == list(store.traces["id"]) == ["t0", "t1", "t2", "t3", "t4"]
        assert list(file["traces/correct"]) == [1, 0, -1, 0, 1]
        texts = {(name, *(each.replace("\0", "\u2400") for each in text)) for name, *text in store.texts()}
        assert set(zip(ids, questions, responses, strict=True)) == texts
        assert list(file["features/mlp/last"].attrs["layers"]) == [0, 2]
        assert_array_equal(file["features/mlp/last"][1], store.features("mlp", 2, "last"))
        assert_array_equal(file["features/topk/mean"], store.features("topk"))
        assert_array_equal(file["features/ig"], store.features("ig"))
        assert sorted(file["sequences"]) == store._index.sequences
        for name, group in file["sequences"].items():
            layer, offsets = 2 if name.startswith("mlp.") else None, group["offsets"]
            values = group["values"][1] if layer else group["values"]
            for trace, expected in store.sequences(name, layer):
                row = ids.index(trace)
                assert_array_equal(values[offsets[row] : offsets[row + 1]], expected)


def test_export_streams(tmp_path, monkeypatch):
    monkeypatch.setattr("support.planted.WIDTH", 1024)
    monkeypatch.setattr("support.planted.LAYERS", 16)
    store = plant(tmp_path / "s.zarr", topk=False)
    probekit.export(store, out=tmp_path / "s.h5")  # so that no import counts
    tracemalloc.start()
    size = probekit.export(store, out=tmp_path / "s.h5").stat().st_size
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 3


def test_xarray_labels_every_axis(store, tmp_path):
    dataset = store.to_xarray()
    assert_array_equal(dataset["mlp"].sel(layer=2, pool="last"), store.features("mlp", 2, "last"))
    assert_array_equal(dataset["topk"].sel(pool="mean", trace="t0"), store.features("topk")[0])
    assert_array_equal(dataset["ig"], store.features("ig"))
    assert_array_equal(dataset["correct"], [1, 0, np.nan, 0, 1])
    assert json.loads(dataset.attrs["recipe"])["weights"] == store.recipe["weights"]
    assert dict(store.to_xarray("mlp", -1, "mean").sizes) == {"trace": 5, "pool": 1, "layer": 1, "mlp_column": 32}


def test_pandas_has_a_column_for_each_value(store):
    table = store.to_pandas()
    assert table[store.traces.columns].equals(store.traces)
    assert_array_equal(table.filter(like="mlp.2.last."), store.features("mlp", 2, "last"))
    assert table.shape[1] == store.traces.shape[1] + 4 * 32 + 2 * 22 + 32
    assert list(store.to_pandas("topk", pool="last").columns[-2:]) == ["topk.last.20", "topk.last.21"]
    with pytest.raises(probekit.ProbekitError, match="layer 1 is not in"):
        store.to_pandas("mlp", 1)


def test_traces_can_have_their_text_and_the_users_columns(model, tmp_path):
    rows = [
        {"id": "b", "question": "Two?", "response": "A long one, which is stored first.", "level": 2, "digest": "x"},
        {"id": "a", "question": "One?", "response": "Short.", "meta": {"topic": "sums"}},
    ][::-1]
    store = probekit.extract(rows, model=model, out=tmp_path / "s.zarr", signals="topk")
    plain, table = store.traces.copy(), store.traces_with().set_index("id")
    assert table[["question", "response"]].to_numpy().tolist() == [[row["question"], row["response"]] for row in rows]
    assert (table.at["b", "level"], table.at["a", "meta.topic"], table.at["b", "source_digest"]) == (2, "sums", "x")
    assert np.isnan(table.at["a", "level"]) and store.traces.equals(plain)
    assert list(store.traces_with("level", "response", "id")) == [*plain, "level", "response"]
    with pytest.raises(probekit.ProbekitError, match=r"no column 'levle'.*level"):
        store.traces_with("levle")


def test_a_killed_export_leaves_nothing_once_it_is_run_again(store, tmp_path):
    (tmp_path / ".s.h5.0123abcd.partial").write_bytes(b"half")
    probekit.export(store.path, out=tmp_path / "s.h5")
    assert not list(tmp_path.glob("*.partial"))
