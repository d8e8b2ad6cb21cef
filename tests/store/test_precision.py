import numpy as np
import pytest
import zarr
from support.tiny import random_traces, write_jsonl

import probekit
from probekit.models.signals.base import Signal
from probekit.store.precision import rounded


def test_rounding_keeps_a_half_precision_value_and_the_range_of_float32():
    values = np.random.default_rng(0).normal(size=1000).astype(np.float32) * np.float32(10) ** np.arange(
        -20, 20, 0.04, "f4"
    )
    assert (abs(rounded(values) / values - 1) <= 2**-11).all()
    exact = np.array([60_000, -0.1, 0, np.inf, np.nan], np.float16).astype(np.float32)
    np.testing.assert_array_equal(rounded(exact), exact)
    assert np.isnan(rounded(np.array([0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32))).all()  # as CUDA makes it


@pytest.mark.heavy
def test_a_bfloat16_model_takes_half_the_room_and_any_zarr_reader_opens_it(tmp_path, model_of, monkeypatch):
    path = write_jsonl(tmp_path / "t.jsonl", random_traces({length: [20] * 8 for length in range(5, 25)}))
    options = {"model": model_of(hidden_size=256), "dtype": "bfloat16", "signals": "mlp"}
    announced = probekit.extract(path, out=tmp_path / "half.zarr", dry_run=True, **options)["disk_bytes"]
    half = probekit.extract(path, out=tmp_path / "half.zarr", **options)
    monkeypatch.setattr(Signal, "is_rounded", lambda *_: False)
    whole = probekit.extract(path, out=tmp_path / "whole.zarr", **options)

    def size(store, pattern):
        return sum(file.stat().st_size for file in store.path.glob(pattern) if file.is_file())

    assert size(half, "parts/*/mlp/*") <= 0.5 * size(whole, "parts/*/mlp/*")
    assert size(half, "**/*") == pytest.approx(announced, rel=0.2)
    np.testing.assert_array_equal(half.features("mlp", 2, "last"), whole.features("mlp", 2, "last"))
    np.testing.assert_allclose(half.features("mlp", 2, "mean"), whole.features("mlp", 2, "mean"), rtol=2**-11)
    raw = zarr.open_array(next(half.path.glob("parts/*/mlp")), mode="r")[:]
    assert raw.dtype == np.float32
    assert np.isin(
        raw[:, 2], [half.features("mlp", 2, pool) for pool in half.describe()["signals"]["mlp"]["pools"]]
    ).all()
