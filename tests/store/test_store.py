import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import zarr
from support.planted import plant

import probekit
from probekit import ProbekitError
from probekit.store import index
from probekit.store.labels import LabelTable
from probekit.store.parts import Part


@pytest.fixture
def path(tmp_path):
    return plant(tmp_path / "s.zarr", pools=("last", "mean"))


def first_part(path):
    return min(path.glob("parts/*/zarr.json")).parent


@pytest.mark.filterwarnings("error")
def test_plain_zarr_reads_the_documented_layout(path):
    store, root = probekit.open_store(path), zarr.open_group(path, mode="r")
    assert (root.attrs["format_version"], root.attrs["recipe"]["model"]) == (3, "planted-w")
    expected = dict(zip(store.traces["id"], store.features("mlp", layer=3, pool="mean"), strict=True))
    confidence = dict(store.sequences("confidence"))
    for _, part in root["parts"].groups():
        assert {name for name, _ in part.arrays()} == {"text", "token_ids", "mlp", "topk", "topk.tokens", "confidence"}
        grid, offsets = part.attrs["signals"]["mlp"], part.attrs["offsets"]["confidence"]
        values, tokens = part["mlp"][grid["pools"].index("mean"), grid["layers"].index(3)], part["confidence"][:]
        for row, name in enumerate(part.attrs["traces"]["id"]):
            assert np.array_equal(values[row], expected.pop(name))
            assert np.array_equal(tokens[offsets[row] : offsets[row + 1]], confidence[name])
    assert not expected


def test_sequences_can_be_read_for_some_traces(path):
    store = probekit.open_store(path)
    everything, some = dict(store.sequences("topk.tokens")), dict(store.sequences("topk.tokens", ids=["7-1", "59-5"]))
    assert sorted(some) == ["59-5", "7-1"]
    assert all(np.array_equal(values, everything[name]) for name, values in some.items())


@pytest.mark.parametrize("window", [1, 20_000, index.WINDOW_BYTES])
def test_texts_and_sequences_follow_the_traces_in_any_order(path, monkeypatch, window):
    store = probekit.open_store(path)
    texts, tokens = {name: text for name, *text in store.texts()}, dict(store.sequences("topk.tokens"))
    rows = LabelTable(path).by_id
    order = np.random.default_rng(0).permutation(list(rows))[: 20 if window == 1 else 300].tolist()
    LabelTable(path).update({name: rows[name] for name in order}, [], {})
    monkeypatch.setattr(index, "WINDOW_BYTES", window)
    store = probekit.open_store(path)
    assert list(store.traces["id"]) == order
    assert list(store.texts()) == [(name, *texts[name]) for name in order]
    for ids, expected in ((None, order), (order[::-3], order[::-3][::-1])):
        found = list(store.sequences("topk.tokens", ids=ids))
        assert [name for name, _ in found] == expected
        assert all(np.array_equal(values, tokens[name]) for name, values in found)


def test_sequences_are_read_a_window_at_a_time_and_each_part_about_once(path, monkeypatch):
    reads, read = [], Part.read
    monkeypatch.setattr(Part, "read", lambda *given: reads.append(read(*given)) or reads[-1])
    monkeypatch.setattr(index, "WINDOW_BYTES", 50_000)
    total = sum(values.nbytes for _, values in probekit.open_store(path).sequences("topk.tokens"))
    assert sum(each.nbytes for each in reads) == total > 500_000
    assert max(each.nbytes for each in reads) < 55_000


def test_an_uncommitted_part_is_invisible_and_a_repeated_one_counts_once(path):
    before, part = probekit.open_store(path).features("mlp", 0), first_part(path)
    shutil.copytree(part, part.with_name("copy"))
    shutil.copytree(part, part.with_name("killed"), ignore=lambda folder, _: ["zarr.json"] * (folder == str(part)))
    assert np.array_equal(probekit.open_store(path).features("mlp", 0), before)


@pytest.mark.parametrize("damage", ["missing", "short", "flipped"])
def test_a_damaged_chunk_is_an_error_never_zeros(path, damage):
    shard = first_part(path) / "mlp/c.0.0.0.0"
    content = shard.read_bytes()
    shard.unlink()
    if damage != "missing":
        shard.write_bytes(content[:-9] if damage == "short" else bytes([content[0] ^ 1]) + content[1:])
    with pytest.raises(ProbekitError, match="missing or damaged"):
        probekit.open_store(path).features("mlp", 0, "last")


def test_features_of_all_zeros_survive(tmp_path):
    path = plant(tmp_path / "s.zarr", edit=lambda features: features.fill(0))
    assert probekit.open_store(path).features("mlp", 1).tolist() == [[0] * 12] * 360


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        (("mlp", 7, "mean"), r"layer 7 of mlp is not in .*\(stored: 0, 1, 2, 3\).*--layers 7"),
        (("mlp", None, "mean"), "needs a layer"),
        (("mlp", 0, "first"), r"pool first of mlp .*\(stored: last, mean\)"),
        (("topk", 0, "mean"), "has no layers"),
        (("topk", None, "tokens"), r"store.sequences\('topk.tokens'\)"),
        (("residual", 0, "mean"), "--signals residual"),
    ],
)
def test_an_absent_feature_says_what_is_there(path, feature, message):
    with pytest.raises(ProbekitError, match=message):
        probekit.open_store(path).features(*feature)


def test_values_of_two_models_are_never_mixed(path):
    other = plant(path.with_name("other.zarr"), start=60, weights="other")
    shutil.copytree(first_part(other), path / "parts/copied")
    with pytest.raises(ProbekitError, match="weights w and other"):
        probekit.open_store(path)


def test_a_later_format_is_refused(path):
    root = json.loads((path / "zarr.json").read_text())
    root["attributes"]["format_version"] = 4
    (path / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(ProbekitError, match=r"format version 4.*Upgrade"):
        probekit.open_store(path)


def test_reading_a_store_loads_no_torch_and_its_table_no_text(path):
    for text in path.glob("parts/*/text"):
        shutil.rmtree(text)
    code = f"import sys, probekit; print(len(probekit.open_store({str(path)!r}).traces), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "360 False\n"
