"""Continuous batching, and prompts that begin alike."""

import numpy as np
import pytest
from support.probes import random_probe
from support.tiny import read_jsonl, save_model

import probekit
from probekit.engines.batch import Batch
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.engines.scheduling import SequenceState
from probekit.inference.monitoring.observer import ProbeObserver
from probekit.models.model import Model

STOPS = frozenset(range(2, 400, 25))  # so that rows end at very different times


def engine_of(folder, packed=True):
    model = Model(folder, dtype="float32")
    model.stop_ids, model.may_pack = STOPS, packed
    return LocalEngine(model)


def one_by_one(engine, requests, sampling):
    return [engine.complete([request], sampling)[0] for request in requests]


@pytest.mark.parametrize(("kind", "packed"), [("qwen3", True), ("gemma2", True), ("gpt2", True), ("qwen3", False)])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_rows_that_join_late_get_the_tokens_that_they_get_alone(model_of, kind, packed, asynchronous):
    engine, sampling = engine_of(model_of(kind), packed), Sampling(50)
    requests = [Request(tuple(range(10, 14 + 3 * (seed // 2))), seed) for seed in range(14)]
    expected = one_by_one(engine, requests, sampling)
    engine.model.asynchronous = asynchronous
    assert LocalEngine(engine.model, 4).complete(requests, sampling) == expected


def test_a_finished_row_is_given_at_once_and_its_place_is_taken(model):
    engine = engine_of(model)
    engine.model.asynchronous = False
    requests = {str(seed): Request((10, 11, 12), seed) for seed in range(60)}
    rows, ends = [], {}
    for drawn, finished in LocalEngine(engine.model, 8).generate(requests, Sampling(200)):
        rows.append(drawn)
        ends |= {int(name): (len(rows), len(each.token_ids)) for name, each in finished.items()}
    assert all(ends[index][0] == ends[index][1] + 1 for index in range(8))
    in_fixed_batches = sum(max(ends[i][1] + 1 for i in range(start, min(start + 8, 60))) for start in range(0, 60, 8))
    assert max(rows) == 8
    assert len(rows) < 0.65 * in_fixed_batches


def test_a_job_that_never_sees_its_batch_end_still_advances(tmp_path, monkeypatch):
    folder = save_model(tmp_path / "model", eos_token_id=sorted(STOPS))
    options = {"model": folder, "limit": 4, "samples": 4, "max_new_tokens": 300, "dtype": "float32"}
    whole = read_jsonl(probekit.generate("builtin", out=tmp_path / "whole.jsonl", **options))
    lengths, steps, advance = [len(trace["response_token_ids"]) for trace in whole], iter(range(16)), Batch.advance

    def limited(batch):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return advance(batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Batch, "advance", limited)
        probekit.generate("builtin", out=tmp_path / "t.jsonl", device="cpu", **options)
    assert 0 < len(read_jsonl(tmp_path / "t.jsonl")) == sum(length < 16 for length in lengths) < len(whole)
    assert read_jsonl(probekit.generate("builtin", out=tmp_path / "t.jsonl", **options)) == whole


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "gpt2"])
def test_a_shared_start_is_read_once_and_changes_no_token(model_of, kind):
    engine, sampling, draw = engine_of(model_of(kind)), Sampling(6), np.random.default_rng(0)
    shots = draw.integers(5, 400, 200).tolist()
    requests = [Request((*shots, *draw.integers(5, 400, 3 + seed).tolist()), seed) for seed in range(8)]
    requests.insert(3, Request((7, 8, 9), 99))
    expected, read = one_by_one(engine, requests, sampling), []
    with engine.model.runner.parts.tables[0].register_forward_hook(lambda _, ids, __: read.append(ids[0].numel())):
        assert engine.complete(requests, sampling) == expected
    assert sum(read) < 3 * len(shots)


def test_an_out_that_is_a_link_stays_one(tmp_path):
    folder, link = save_model(tmp_path / "model", eos_token_id=sorted(STOPS)), tmp_path / "t.jsonl"
    link.symlink_to(tmp_path / "elsewhere.jsonl")
    probekit.generate("builtin", model=folder, out=link, limit=1, samples=8, max_new_tokens=30)
    assert link.is_symlink()
    assert [trace["id"][-1] for trace in read_jsonl(link)] == list("01234567")


@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
@pytest.mark.heavy
def test_rows_that_come_one_by_one_with_their_own_sampling_get_their_own_tokens_and_scores(model_of, kind):
    """More of them join than there are caches, and one is aborted."""
    model = Model(model_of(kind), dtype="float32")
    observer = ProbeObserver(random_probe(model, "attention", partial="steps"), model.checkpoint)
    engine = LocalEngine(model).with_observer(observer)
    asked = [(Request(tuple(range(10, 15 + 7 * (i % 4))), i), Sampling(40, [1, 0, 0.6][i % 3])) for i in range(12)]
    scheduler, found = engine.scheduler(12), {}
    rows = [
        SequenceState(str(i), *each, model.context_length, observer.watch("", *each)) for i, each in enumerate(asked)
    ]
    for row in rows:
        scheduler.add(row)
        found |= scheduler.step().finished | scheduler.step().finished
        assert row.tokens
    scheduler.abort(rows[9])
    while not scheduler.is_idle:
        found |= scheduler.step().finished
    assert set(map(int, found)) == set(range(12)) - {9}
    for name, completion in found.items():
        request, sampling = asked[int(name)]
        (alone,) = engine.complete([request], sampling)
        assert completion.token_ids == alone.token_ids
        assert completion.extra["score"] == pytest.approx(alone.extra["score"], abs=1e-4)
