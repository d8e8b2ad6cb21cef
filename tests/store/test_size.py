"""A store of 100,000 traces."""

import itertools
import time

import numpy as np
import pytest
from support.planted import SETTINGS
from support.tiny import random_traces, write_jsonl

import probekit
from probekit.store import writer
from probekit.store.groups import start_store
from probekit.store.labels import LabelRow, LabelTable
from probekit.store.layout import Entry, Grid, TraceValues

pytestmark = pytest.mark.heavy
TOTAL = 100_000
PLAN = {"mlp": Grid(("mean",), (0,))}


def record(row):
    entry = Entry(f"{row // 8:016x}-{row % 8}", f"{row:016x}", 100, 16_000)
    return TraceValues(entry, ("q", "r"), {"mlp": np.full((1, 1, 2), row, "f4")}, {})


@pytest.fixture(scope="module")
def files_in_a_part(model_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("part")
    traces = write_jsonl(folder / "t.jsonl", random_traces({5: [5]}))
    store = probekit.extract(traces, model=model_of(), out=folder / "s").path
    return sum(path.is_file() for pattern in ("parts/*/**/*", "receipts/parts-*/*") for path in store.glob(pattern))


@pytest.mark.parametrize(("shards", "seconds"), [(1, 0.01), (1, 3), (64, 0.5), (64, 3)])
def test_it_has_under_10_000_files_at_any_pace(monkeypatch, files_in_a_part, shards, seconds):
    parts, batch = [], [record(0)]
    monkeypatch.setattr(writer, "write_part", lambda *arguments: parts.append(len(arguments[2])))
    monkeypatch.setattr(writer, "monotonic", itertools.count(0, seconds).__next__)
    with writer.Writer(None, PLAN, {}, TOTAL) as one_shard:
        for _ in range(TOTAL // shards):
            one_shard.add(batch)
    assert sum(parts) == TOTAL // shards
    assert files_in_a_part == 18
    assert shards * len(parts) * files_in_a_part < 9_900


def test_it_opens_in_under_two_seconds(tmp_path):
    records = list(map(record, range(TOTAL)))
    start_store(tmp_path, {"model": "m", "layers": 1} | SETTINGS)
    labels = {
        entry.id: LabelRow(entry.id[:16], True, False, None, entry.digest) for entry in (r.entry for r in records)
    }
    LabelTable(tmp_path).update(labels, [], {})
    with writer.Writer(tmp_path, PLAN, SETTINGS, TOTAL) as parts:
        for start in range(0, TOTAL, 100):
            parts.add(records[start : start + 100])
    del records, labels
    times = []
    for _ in range(3):
        began = time.thread_time()  # so that a busy machine does not count
        store = probekit.open_store(tmp_path)
        times.append(time.thread_time() - began)
    assert min(times) < 2
    assert store.features("mlp", 0)[:, 0].tolist() == list(range(TOTAL))
