"""Extraction: against a bare forward pass and the peers, on short traces and long ones, and as it scales."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import probekit
from benchmarks import peers
from benchmarks.harness import CUDA, at_best, once, race, require_equal, verdict
from benchmarks.workloads import (
    HOME,
    HYBRID_SHAPE,
    LONG_SHAPE,
    QWEN_VOCABULARY,
    peer_model,
    random_model,
    random_thinker,
    random_traces,
    real_model,
    real_traces,
    thinking_traces,
    token_pairs,
)
from probekit.core.job import execute
from probekit.models.extraction.job import ExtractionJob
from probekit.models.extraction.options import ExtractOptions
from probekit.models.model import Model
from probekit.models.runtime.workers import InProcess
from probekit.models.text import decode

TWO, THREE = ("topk", "mlp"), ("topk", "mlp", "attention")
OURS_TWO, OURS_THREE, BARE = "probekit, topk + mlp", "probekit, three signals", "bare forward pass"
SLICED = "hooks with a hand-sliced head"


def ours(model: Model, traces: Path, read: Callable[[Any], Any] = bool, **options: Any) -> Any:
    """The whole command but for loading weights: checking the file, replaying it, and syncing the store to disk."""
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        checked = ExtractOptions.of({"traces": traces, "model": model.name} | options)
        return read(execute(ExtractionJob(checked, InProcess(model), Path(folder))))


def check_peers(model: Model, traces: Path, contenders: dict[str, Any], lmprobe: peers.Lmprobe) -> None:
    pairs = token_pairs(traces)[:8]

    def read(store: Any) -> dict[str, np.ndarray]:
        layered = {s: np.stack([store.features(s, layer)[:8] for layer in range(model.layers)]) for s in THREE[1:]}
        first = next(store.sequences("topk.tokens", ids=store.traces["id"][:1]))[1][:, :20]
        entropies = layered["attention"][..., ::6]
        return {"mlp": layered["mlp"], "attention": entropies, "topk": store.features("topk")[:8, :20], "first": first}

    expected = once(partial(ours, model, traces, read))[0]
    for name, run in contenders.items():
        for signal, values in run(pairs, 4).items():
            require_equal(f"{name}'s {signal}", values, expected[signal])
    (prompt, response), first = pairs[0], expected["first"]
    logits = once(partial(lmprobe, [decode(model.tokenizer, prompt + response)], 1, read_first=True))[0]
    count = min(len(response), 16)  # it tokenises the text again, and a sampled trace may then drift from its ids
    top = logits[len(prompt) - 1 :][:count].float()
    require_equal("lmprobe's topk", top - top[:, :1], (first - first[:, :1])[:count])


def _texts(model: Model, pairs: peers.Pairs) -> list[str]:
    return [decode(model.tokenizer, prompt + response) for prompt, response in pairs]


def _versus(costs: dict[str, Any], names: Sequence[str], target: float) -> None:
    verdict("three signals over a bare forward pass", costs[OURS_THREE].seconds / costs[BARE].seconds, at_most=1.1)
    fastest = min((name for name in names if name in costs), key=lambda name: costs[name].seconds)
    verdict(
        f"speed over the fastest peer, {fastest}", costs[fastest].seconds / costs[OURS_TWO].seconds, at_least=target
    )
    verdict(f"speed over {SLICED}", costs[SLICED].seconds / costs[OURS_TWO].seconds)


def short() -> None:
    folder, traces = real_model(), real_traces()
    model, lmprobe = Model(folder), peers.Lmprobe(folder)
    pairs = [pair for pair in token_pairs(traces) if pair[1]]
    lengths = np.array([list(map(len, pair)) for pair in pairs])
    print(f"  {len(pairs)} traces; tokens in prompts {lengths[:, 0].sum()}, in responses {lengths[:, 1].sum()}")
    others = {
        "transformers hooks": peers.plain_hooks(folder),
        "nnsight": peers.with_nnsight(folder),
        "transformer-lens": peers.with_transformer_lens(folder),
    }
    runs = others | {SLICED: peers.plain_hooks(folder, sliced=True)}
    check_peers(model, traces, runs, lmprobe)
    runs[BARE] = peers.bare_forward(peer_model(folder))
    once(partial(runs[BARE], pairs[:2], 2))  # the check has warmed the others up
    work = {name: partial(run, pairs) for name, run in runs.items()}
    work["lmprobe"] = partial(lmprobe, _texts(model, pairs))
    tuned = {name: at_best(name, run, (16, 64, 256) if CUDA else (2, 4, 8)) for name, run in work.items()}
    costs = race(
        {OURS_THREE: partial(ours, model, traces), OURS_TWO: partial(ours, model, traces, signals=TWO)} | tuned
    )
    _versus(costs, [*others, "lmprobe"], 1.5)


def long() -> None:
    folder = random_model("long", QWEN_VOCABULARY, **LONG_SHAPE)
    model, lmprobe = Model(folder), peers.Lmprobe(folder)
    two = {"transformers hooks": peers.plain_hooks(folder), "nnsight": peers.with_nnsight(folder)}
    three = {
        "transformers hooks, three signals": peers.plain_hooks(folder, attention=True),
        "nnsight, three signals": peers.with_nnsight(folder, attention=True),
        "transformer-lens, three signals": peers.with_transformer_lens(folder, attention=True),
    }
    sliced_three, longer = f"{SLICED}, three signals", "probekit, three signals, 32k tokens"
    runs = two | three | {SLICED: peers.plain_hooks(folder, sliced=True)}
    runs[sliced_three] = peers.plain_hooks(folder, attention=True, sliced=True)
    check_peers(model, random_traces("check", QWEN_VOCABULARY, 128, [1024]), runs, lmprobe)
    files = {k: random_traces(f"{k}k", QWEN_VOCABULARY, 128, [k * 1024]) for k in (16, 32)}
    pairs = token_pairs(files[16])
    costs = race(
        {OURS_THREE: partial(ours, model, files[16]), OURS_TWO: partial(ours, model, files[16], signals=TWO)}
        | {
            name: partial(run, pairs, 1)
            for name, run in ({BARE: peers.bare_forward(peer_model(folder))} | runs).items()
        }
        | {"lmprobe": partial(lmprobe, _texts(model, pairs), 1), longer: partial(ours, model, files[32])}
    )
    _versus(costs, [*two, *three, "lmprobe"], 1)
    if fitting := [name for name in (*three, sliced_three) if name in costs]:
        leanest = min(fitting, key=lambda name: costs[name].peak_mb)
        verdict(f"peak memory over {leanest}", costs[OURS_THREE].peak_mb / costs[leanest].peak_mb, at_most=0.2)
    verdict("peak memory at 32k tokens over 16k", costs[longer].peak_mb / costs[OURS_THREE].peak_mb, at_most=2)


def stock() -> None:
    """The stock runner: made to take the real model, and on a hybrid that has no other."""
    hybrid = random_model("hybrid", QWEN_VOCABULARY, "qwen3_5_text", **HYBRID_SHAPE)
    long_trace = random_traces("hybrid", QWEN_VOCABULARY, 128, [16384 if CUDA else 4096])
    for name, folder, traces in (("short traces", real_model(), real_traces()), ("one long trace", hybrid, long_trace)):
        model, bare = Model(folder), peers.bare_forward(peer_model(folder))
        model.may_pack, pairs = False, [pair for pair in token_pairs(traces) if pair[1]]
        _ = model.fingerprint
        once(partial(bare, [(pairs[0][0], pairs[0][1][:64])], 1))
        sizes = (16, 64, 256) if CUDA else (4, 8)
        best = at_best(BARE, partial(bare, pairs), sizes) if len(pairs) > 1 else partial(bare, pairs, 1)
        costs = race({OURS_THREE: partial(ours, model, traces), BARE: best})
        verdict(
            f"the stock runner over a bare pass, {name}", costs[OURS_THREE].seconds / costs[BARE].seconds, at_most=1.15
        )


def forced() -> None:
    try:
        model = Model(random_thinker(36 if CUDA else 4))
    except OSError:
        print("  SmolLM3's config and tokenizer are out of reach.")
        return
    force_answers(model, (3, 8))


def force_answers(model: Model, lengths: Sequence[int]) -> None:
    """Random weights close no box, so each answer is given a length: `{A}` is 3 tokens."""
    traces, plain = thinking_traces(64 if CUDA else 1, 75), "a plain replay"

    def forcing(tokens: int) -> None:
        with patch.multiple(
            "probekit.models.signals.forced", answer_is_complete=lambda _: False, MOST_ANSWER_TOKENS=tokens
        ):
            ours(model, traces, force_answers=True)

    _ = model.fingerprint
    forcings = {f"forced answers of {tokens} tokens": partial(forcing, tokens) for tokens in lengths}
    costs = race({plain: partial(ours, model, traces)} | forcings)
    for name in forcings:
        verdict(f"{name} over {plain}", costs[name].seconds / costs[plain].seconds, at_most=1.25)


def scale() -> None:
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = Model(random_model("small", 2048, num_hidden_layers=4, **shape))
    lengths = np.random.default_rng(0).integers(64, 256, 1000).tolist()
    few, many = (random_traces(f"scale-{times}", 2048, 48, lengths * times) for times in (1, 10))
    once(partial(ours, model, few))
    small, large = race(
        {"1,000 traces": partial(ours, model, few), "10,000 traces": partial(ours, model, many)}
    ).values()
    verdict("time for ten times the traces", large.seconds / small.seconds, at_most=11)
    verdict("peak memory for ten times the traces", large.peak_mb / small.peak_mb, at_most=1.1)

    wide = Model(random_model("wide", 2048, num_hidden_layers=28, **shape | {"hidden_size": 1024}))
    traces = random_traces("probe", 2048, 4, [8] * 2000)
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        options = ExtractOptions.of({"traces": traces, "model": wide.name, "signals": "mlp", "pool": "mean"})
        once(lambda: execute(ExtractionJob(options, InProcess(wide), Path(folder))))

        def probe(layers: int) -> None:
            with tempfile.TemporaryDirectory(dir=HOME) as out:
                probekit.probe(folder, out=out, layers=range(layers))

        one, every = race(
            {"probe, 1 layer of 8 MB": partial(probe, 1), "probe, 28 layers": partial(probe, 28)}
        ).values()
    verdict("probe's peak memory for 28 layers over 1", every.peak_mb / one.peak_mb, at_most=1.2)
