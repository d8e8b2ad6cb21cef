"""Damage of every kind is named by `verify`, is an error to read, and is mended by `extract`."""

import shutil

import pytest
from support.stores import assert_same, assert_within, contents
from support.tiny import random_traces, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.cli.main import main

TRACES = random_traces({9: [12, 17], 20: [33, 5]})
OPTIONS = {"signals": ["topk", "mlp"], "layers": [1], "pool": "mean", "batch_tokens": 1}


@pytest.fixture(scope="module")
def sound(model_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    for count in (2, 4):
        traces = write_jsonl(folder / f"{count}.jsonl", TRACES[:count])
        probekit.extract(traces, model=model_of(), out=folder / "s.zarr", **OPTIONS)
    return folder


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


HARMS = {
    "delete": lambda path: shutil.rmtree(path) if path.is_dir() else path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "flip": flip,
}
FILES = ("parts/*/mlp/c.*", "parts/*/text/c.*", "parts/*/topk/zarr.json", "parts/*/zarr.json", "labels/*/zarr.json")


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [(pattern, harm) for pattern in (*FILES, "zarr.json") for harm in HARMS]
    + [(pattern, "delete") for pattern in ("parts/*/mlp", "parts/[0-9a-f]*", "parts", "labels/000001", "labels")],
)
def test_damage_is_named_refused_and_mended(sound, model, tmp_path, capsys, pattern, harm):
    store = shutil.copytree(sound / "s.zarr", tmp_path / "s.zarr")
    victim = min(store.glob(pattern))
    HARMS[harm](victim)
    assert main(["verify", str(store)]) == 2
    assert str(victim.relative_to(store)) in capsys.readouterr().out
    with pytest.raises(ProbekitError, match="missing or damaged"):
        contents(store)
    mended = probekit.extract(sound / "4.jsonl", model=model, out=store, **OPTIONS)
    assert len(mended.traces) == len(TRACES)
    assert_within(contents(mended), contents(sound / "s.zarr"))
    assert main(["verify", str(store)]) == 0


def test_mending_restores_signals_that_the_command_does_not_name(sound, model, tmp_path):
    store = shutil.copytree(sound / "s.zarr", tmp_path / "s.zarr")
    for path in store.glob("parts/*/mlp/c.*"):
        flip(path)
    probekit.extract(sound / "4.jsonl", model=model, out=store, **OPTIONS | {"signals": "topk"})
    assert_same(store, sound / "s.zarr")


def test_damage_to_traces_of_another_file_stays_an_error(sound, model, tmp_path):
    store = shutil.copytree(sound / "s.zarr", tmp_path / "s.zarr")
    for path in store.glob("parts/*/mlp/c.*"):
        flip(path)
    probekit.extract(sound / "2.jsonl", model=model, out=store, **OPTIONS)
    assert [sorted(damage["traces"]) for damage in probekit.verify(store)["damage"]] == [["t2", "t3"]]
    with pytest.raises(ProbekitError, match="missing or damaged"):
        contents(store)


def test_a_part_that_lost_its_attributes_is_replayed_whole_or_kept(sound, model, tmp_path):
    store = shutil.copytree(sound / "s.zarr", tmp_path / "s.zarr")
    more = probekit.extract(sound / "4.jsonl", model=model, out=store, **OPTIONS | {"signals": "residual"})
    expected = contents(more)
    flip(next(store.glob("parts/*/residual")).with_name("zarr.json"))
    with pytest.raises(ProbekitError, match="each file that went into the store"):
        probekit.extract(sound / "2.jsonl", model=model, out=store, **OPTIONS)
    assert [len(damage["traces"]) for damage in probekit.verify(store)["damage"]] == [4]
    assert_same(probekit.extract(sound / "4.jsonl", model=model, out=store, **OPTIONS), expected)


def test_losing_corrected_labels_never_brings_the_old_ones_back(sound, model, tmp_path):
    store = shutil.copytree(sound / "s.zarr", tmp_path / "s.zarr")
    corrected = write_jsonl(tmp_path / "t.jsonl", [*TRACES[:3], TRACES[3] | {"correct": True}])
    probekit.extract(corrected, model=model, out=store, **OPTIONS)
    flip(store / "labels/000002/zarr.json")
    with pytest.raises(ProbekitError, match="labels/000002"):
        probekit.extract(sound / "2.jsonl", model=model, out=store, **OPTIONS)
    assert probekit.extract(corrected, model=model, out=store, **OPTIONS).traces["correct"][3]


def test_a_large_job_reads_its_store_through_only_once_it_has_no_other_work(sound, model, tmp_path, monkeypatch):
    monkeypatch.setattr("probekit.models.extraction.backlog._QUICK_TO_READ", 0)
    store = probekit.extract(sound / "2.jsonl", model=model, out=tmp_path / "s.zarr", **OPTIONS).path
    flip(next(store.glob("parts/*/mlp/c.*")))
    for sound_after in (False, True):
        probekit.extract(sound / "4.jsonl", model=model, out=store, **OPTIONS)
        assert probekit.verify(store)["ok"] == sound_after
