"""Prompts that begin alike, as with a system prompt or few-shot examples."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference
from support.tiny import random_traces, write_jsonl

import probekit
from probekit.models.runners.packed import PackedRunner
from probekit.models.runners.prefixes import PrefixFinder

SHOTS = np.random.default_rng(1).integers(5, 400, (2, 150)).tolist()


def traces_after_shots():
    """Four prompts after each set of examples, and one after none."""
    traces = random_traces({length: [9, 40] for length in range(3, 12)})
    for index, trace in enumerate(traces[:-2]):
        trace["prompt_token_ids"] = SHOTS[index // 2 % 2] + trace["prompt_token_ids"]
    return traces


@pytest.mark.parametrize("kind", ["qwen3", "mistral", "gemma2", "gpt2"])
def test_each_prefix_is_read_once_and_every_signal_is_the_plain_one(tmp_path, model_of, monkeypatch, kind):
    traces, read, run = traces_after_shots(), [], PackedRunner.read_prefix
    monkeypatch.setattr(PackedRunner, "read_prefix", lambda self, ids: read.append(len(ids)) or run(self, ids))
    options = {"dtype": "float32", "pool": ["prompt", "mean"], "attention_rows": True, "batch_tokens": 120}
    path = write_jsonl(tmp_path / "t.jsonl", traces)
    store = probekit.extract(path, model=model_of(kind), out=tmp_path / "s.zarr", **options)
    assert list(filter(None, read)) == [144, 144]

    plain, rows = reference.load(model_of(kind)), dict(store.sequences("attention.rows", 2))
    pairs = [(trace["prompt_token_ids"], trace["response_token_ids"]) for trace in traces]
    expected = [(reference.per_token(plain, *pair), pair) for pair in pairs]
    for signal, layer in (("topk", None), ("mlp", 2), ("attention", 1), ("attention", 2)):
        for pool in options["pool"]:
            means = [v[signal][layer or 0][reference.positions(signal, pool, *pair)].mean(0) for v, pair in expected]
            assert_allclose(store.features(signal, layer, pool), means, 2e-4, 2e-4, err_msg=f"{signal} {layer} {pool}")
    for trace, (values, (prompt, response)) in zip(traces, expected, strict=True):
        queries = [len(prompt) - 1, *reference.positions("attention", "tokens", prompt, response)]
        assert_allclose(rows[trace["id"]], values["matrices"][2][:, queries], 2e-4, 2e-4)


@pytest.mark.parametrize("seed", range(20))
def test_prompts_with_one_prefix_begin_with_the_same_tokens(seed):
    draw, finder = np.random.default_rng(seed), PrefixFinder()
    pieces = [draw.integers(0, 9, draw.integers(1, 200)) for _ in range(3)]
    prompts = [np.concatenate([pieces[i] for i in draw.integers(0, 3, draw.integers(1, 5))]) for _ in range(40)]
    starts = {}
    for prompt, key in [(prompt, finder.add(prompt)) for prompt in prompts]:
        prefix = finder.prefix(key)
        assert prefix.length <= max(0, len(prompt) - 2)
        assert starts.setdefault(prefix, prompt[: prefix.length].tolist()) == prompt[: prefix.length].tolist()
    assert any(prefix.length for prefix in starts)
