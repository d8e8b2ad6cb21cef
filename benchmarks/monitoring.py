"""What the live monitor adds to plain generation, and scoring in memory to a forward pass."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

import probekit
from benchmarks.harness import CUDA, DEVICE, RUNS, TOLERANCE, once, race, require_equal, verdict
from benchmarks.workloads import HOME, peer_model, real_model, real_traces, token_pairs
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.engines.kinds.server import CHUNK
from probekit.engines.projector import Projector
from probekit.engines.replay import Replay
from probekit.inference.monitoring.observer import ProbeObserver, projections_of
from probekit.inference.monitoring.tracker import ScoreTracker
from probekit.models.model import Model
from probekit.probes.distance import RANDOM_COLUMNS
from probekit.probes.heads.linear import LinearHead
from probekit.probes.heads.stacked import StackedHead
from probekit.probes.running import RunningProbe
from probekit.probes.saved import Probe, save_probe
from probekit.store.layout import Feature

TOKENS, ROWS = (512, 64) if CUDA else (80, 8)


def random_probe(model: Model, steps: bool) -> Probe:
    """It reads the middle layer's MLP. Its weights do not change what it costs."""
    generator, layer = np.random.default_rng(0), model.layers // 2

    def arrays(width: int) -> list[np.ndarray]:
        shapes = (width, width, (width, RANDOM_COLUMNS))
        return [1e-4 * generator.standard_normal(shape, np.float32) for shape in shapes]

    source, width = (("mlp", layer, "steps"), model.sizes.hidden) if steps else (("topk", None, "mean"), 22)
    running = RunningProbe(*source, 0.5, *arrays(width), np.full(30, 0.01))
    recipe = {"model": model.name, "layers": model.layers, "dtype": model.dtype_name, "first_tokens": 16}
    recipe |= {"weights": model.fingerprint, "tokenizer": model.tokenizer_fingerprint}
    centre, weight, random_projection = arrays(model.sizes.hidden)
    head = LinearHead(Feature("mlp", layer, "mean"), centre, weight, np.zeros(1), random_projection)
    return Probe(head, recipe, [], running=running)


def monitor() -> None:
    model, network = Model(real_model()), peer_model(real_model())
    model.stop_ids = frozenset()  # so that every response has the same length
    prompt, sampling = tuple(token_pairs(real_traces())[0][0]), Sampling(TOKENS)
    probe = random_probe(model, steps=False)
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        save_probe(probe, Path(folder))
        watch = probekit.monitor(model=network, tokenizer=model.tokenizer, probe=folder)

    def plain(rows: int) -> list[list[int]]:
        requests = [Request(prompt, seed) for seed in range(rows)]
        return [each.token_ids for each in LocalEngine(model).complete(requests, sampling)]

    def monitored(rows: int) -> list[list[int]]:
        requests = [Request(prompt, seed) for seed in range(rows)]
        engine = LocalEngine(model).with_observer(ProbeObserver(probe, model.checkpoint, on_token=lambda *_: None))
        return [each.token_ids for each in engine.complete(requests, sampling)]

    def own(rows: int) -> None:
        ids = torch.tensor([prompt] * rows, device=DEVICE)
        torch.manual_seed(0)
        lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        network.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, **lengths)

    def own_monitored(rows: int) -> None:
        with watch:
            own(rows)

    response = once(partial(plain, 1))[0][0]
    require_equal("The monitored response", once(partial(monitored, 1))[0][0][:4], response[:4], TOLERANCE)
    for rows in (1, ROWS):
        pairs = {"probekit's sampler": (plain, monitored), "model.generate": (own, own_monitored)}
        for name, (without, with_monitor) in pairs.items():
            work = {f"{name}, {rows} row(s)": without, "the same, monitored": with_monitor}
            before, after = race({key: partial(run, rows) for key, run in work.items()}).values()
            verdict(
                f"time monitored over unmonitored, {name}, {rows} row(s)", after.seconds / before.seconds, at_most=1.05
            )

    def replayed(steps: bool) -> None:
        replayed_probe = random_probe(model, steps)
        projector = Projector(projections_of(replayed_probe))
        replay, tracker = (
            Replay(model, projector, projector.reads_topk),
            ScoreTracker(replayed_probe, model.checkpoint, Request(tuple(prompt), 0)),
        )
        tracker.take(response, replay.start(prompt), False)
        for start in range(0, TOKENS, CHUNK):
            tracker.take(response, replay.feed(response[start : start + CHUNK]), start + CHUNK >= TOKENS)

    work = {"replay to the middle layer": partial(replayed, True), "replay of every layer": partial(replayed, False)}
    *replays, sampled = race(work | {"sampling here": partial(plain, 1)}).values()
    for name, cost in zip(work, replays, strict=True):
        verdict(f"a server's {name}, over sampling here", cost.seconds / sampled.seconds)


def scorer() -> None:
    """A probe of the last layer and the tokens' probabilities is the worst case, which spares no part of the pass."""
    model, network = Model(real_model()), peer_model(real_model())
    middle = random_probe(model, steps=False)
    single = replace(middle.head, feature=Feature("mlp", model.layers - 1, "mean"))  # type: ignore[call-arg]
    whole = replace(middle, head=StackedHead(single, (), True, np.log([2, 10, 50]), np.full(9, 0.01), 0.0))
    scorers = {"the whole model": probekit.Scorer(whole, network), "its middle layer": probekit.Scorer(middle, network)}
    response = "Add the first two numbers, and then take the third away from their sum. "
    for count, repeats in ((1, 2), (1, 16), (8, 4)):
        rows = [{"question": f"What is {n} + 8 - 3?", "response": response * repeats} for n in range(count)]
        chats = [[{"role": "user", "content": row["question"]}] for row in rows]
        prompts = model.tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        ids = model.tokenizer([each + response * repeats for each in prompts], return_tensors="pt").input_ids.to(DEVICE)
        work = {"forward": partial(network, ids, use_cache=False)} | {k: partial(v, rows) for k, v in scorers.items()}
        seconds: dict[str, list[float]] = {name: [] for name in work}
        for _, name in product(range(1 + RUNS), work):  # the first of each warms up
            seconds[name].append(_busy_seconds(work[name]))
        forward, *scoring = (statistics.median(each[1:]) for each in seconds.values())
        print(f"  a forward pass over {count} trace(s) of {ids.shape[1]} tokens: {forward:.2f} s")
        for name, own in zip(scorers, scoring, strict=True):
            verdict(f"Scorer reading {name}, over that", own / forward, at_most=1.2)


@torch.inference_mode()
def _busy_seconds(work: Callable[[], object]) -> float:
    """On a CPU it is the processor's time, which other jobs do not add to."""
    before = time.process_time()
    if CUDA:
        return once(work)[1].seconds
    work()
    return time.process_time() - before
