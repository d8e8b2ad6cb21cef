"""A 3B model on a laptop: weights held in 16 bits against float32 ones, and sampling against `model.generate`.

In `thinker`, the model has two of SmolLM3's 36 layers, the same share of its vocabulary, and random weights. Times are
those of the processor, on one core. `smollm3` has the real model, on all cores.
"""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.extraction import force_answers
from benchmarks.harness import CUDA, race, require_equal, verdict
from benchmarks.workloads import THINKER, peer_model, random_thinker
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.models.model import Model

ROWS, PROMPT, RESPONSE, ROUNDS = 32, 16, 64, 3


def _step(model: Model, rows: int) -> Callable[[], Tensor]:
    cache, _ = model.runner.prefill([(5, 6, 7 + row) for row in range(rows)], 3 * ROUNDS + 1)
    return lambda: model.logits(model.runner.extend(cache, torch.arange(rows)[:, None]))


def _replay(model: Model, tokens: int) -> Callable[[], Tensor]:
    layout = model.runner.lay_out([(np.arange(8), np.arange(8, tokens))])
    return lambda: model.logits(model.runner.replay(layout))


def _seconds(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Medians over interleaved runs."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for name in [*contenders] * rounds:
        start = time.process_time()
        contenders[name]()
        seconds[name].append(time.process_time() - start)
    return {name: float(np.median(own)) for name, own in seconds.items()}


def _holding(half: Model, whole: Model) -> None:
    cases = {f"sampling {rows} row(s)": partial(_step, rows=rows) for rows in (1, 8, ROWS)}
    for name, case in (cases | {"replaying 256 tokens": partial(_replay, tokens=256)}).items():
        steps = {"half": case(half), "whole": case(whole)}
        require_equal("The model with float32 weights", steps["whole"](), steps["half"](), 1e-5)
        seconds = _seconds(steps, 3 * ROUNDS)
        verdict(f"{name}, over the time of float32 weights", seconds["half"] / seconds["whole"], at_most=1.3)


def _samplers(model: Model, peers: Mapping[str, Any]) -> dict[str, Callable[[], Any]]:
    """No response ends early, so all draw as many tokens."""
    prompts = torch.randint(model.config.vocab_size, (ROWS, PROMPT), generator=torch.Generator().manual_seed(0))
    requests = [Request(tuple(ids), seed) for seed, ids in enumerate(prompts.tolist())]
    options = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 0, "max_new_tokens": RESPONSE}
    options |= {"use_cache": True, "pad_token_id": 0, "attention_mask": torch.ones_like(prompts)}
    model.stop_ids = frozenset()
    ours = partial(LocalEngine(model, ROWS).complete, requests, Sampling(RESPONSE, 0.6, 0.95))
    options |= {"eos_token_id": None}
    return {"probekit": ours} | {name: partial(network.generate, prompts, **options) for name, network in peers.items()}


def _sampling(model: Model, folder: str) -> None:
    peers = {
        "model.generate": AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        "model.generate on oneDNN": peer_model(folder),
    }
    seconds = _seconds(_samplers(model, peers), ROUNDS)
    for name in peers:
        verdict(f"speed with {ROWS} rows over {name}", seconds[name] / seconds["probekit"], at_least=2)


@torch.inference_mode()
def thinker() -> None:
    if CUDA:
        print("  This section is for a CPU.")
        return
    try:
        folder = random_thinker(2, whole_vocabulary=False)
    except OSError:
        print("  SmolLM3's config and tokenizer are out of reach.")
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with patch("probekit.models.half_weights._MEMORY_SHARE", 0):
        half = Model(folder, device="cpu")
    _holding(half, Model(folder, device="cpu", is_updated=True))
    _sampling(half, folder)
    torch.set_num_threads(threads)


def smollm3() -> None:
    if CUDA or not torch.cpu._is_avx512_bf16_supported():
        print("  This section is for a CPU with bfloat16 instructions. In float32, the two models need 24 GB.")
        return
    try:
        peer = AutoModelForCausalLM.from_pretrained(THINKER, dtype=torch.bfloat16)
    except OSError:
        print("  SmolLM3 is out of reach.")
        return
    model = Model(THINKER, dtype="bfloat16")
    force_answers(model, (3,))
    with torch.inference_mode():
        ours, theirs = race(_samplers(model, {"model.generate": peer})).values()
    verdict(f"speed with {ROWS} rows over model.generate", theirs.seconds / ours.seconds, at_least=2)
