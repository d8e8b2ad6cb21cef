"""Check the GPU path with no network: the tests, then `doctor` and timings on a random model of Qwen3-8B's shape."""

import argparse
import gc
import json
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import probekit
from benchmarks import peers
from benchmarks.extraction import ours
from benchmarks.harness import CUDA, DEVICE, DTYPE, once, race
from benchmarks.sweep import large_sweep
from benchmarks.workloads import HOME, SAMPLES
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.models.devices import without_cudnn_attention
from probekit.models.extraction.estimate import Workload
from probekit.models.model import Model
from probekit.models.random_weights import RandomCheckpoint
from probekit.store.layout import Grid

# Every test runs on the GPU where there is one. These are the ones whose values depend on it.
TESTS = (
    *(f"tests/extraction/test_{name}.py" for name in ("gpu_path", "signals", "prefixes", "ig")),
    *(f"tests/generation/test_{name}.py" for name in ("generate", "batching")),
    "tests/probing/test_solver.py",
)
SCALE_TESTS = ("tests/training/test_scale.py", "tests/serving/test_vllm.py")
PROMPT = 128


class Size(NamedTuple):
    layers: int
    hidden: int
    heads: int
    vocabulary: int
    tokens: int
    problems: int
    new_tokens: int
    sweep: tuple[int, int]
    tests: tuple[str, ...]


QWEN3_8B = Size(36, 4096, 32, 151_936, 16_384, 8, 128, (50_000, 4096), TESTS)
REHEARSAL = Size(
    2, 64, 4, 512, 640, 2, 8, (400, 32), (f"{TESTS[0]}::test_collecting_one_batch_behind_changes_nothing",)
)


class Check:
    def __init__(self, size: Size, folder: Path) -> None:
        self._size, self._folder = size, folder
        transformers.Qwen3Config(
            num_hidden_layers=size.layers,
            hidden_size=size.hidden,
            intermediate_size=3 * size.hidden,
            num_attention_heads=size.heads,
            num_key_value_heads=size.heads // 4,
            head_dim=size.hidden // size.heads,
            vocab_size=size.vocabulary,
            max_position_embeddings=40_960,
        ).save_pretrained(folder)

    def tests(self) -> dict[str, Any]:
        return self._pytest(["-n", "4" if CUDA else "0", *self._size.tests], 240)

    def scale(self) -> dict[str, Any]:
        """FSDP, which takes two GPUs, and all that takes vLLM. Those that cannot run here are counted as skipped."""
        vars(self).pop("_model", None)  # vLLM wants the whole GPU
        gc.collect()
        torch.cuda.empty_cache()
        return self._pytest(["-m", "slow", *SCALE_TESTS, *([] if CUDA else ["--collect-only"])], 1500)

    def _pytest(self, arguments: list[str], seconds: int) -> dict[str, Any]:
        command = [sys.executable, "-m", "pytest", "-q", *arguments]
        log = self._folder / "tests.log"
        try:
            with log.open("w") as file:
                done = subprocess.run(command, stdout=file, stderr=file, timeout=seconds, check=False)
        finally:
            print(log.read_text())
        return {"ok": done.returncode == 0, "summary": log.read_text().splitlines()[-1:]}

    def doctor(self) -> dict[str, Any]:
        lengths = [self._size.tokens // 16, self._size.tokens]
        return dict(probekit.doctor(model=self._folder, random_weights=True, lengths=lengths))

    def extract(self) -> dict[str, Any]:
        bare = partial(peers.bare_forward(self._network), [(self._ids[:PROMPT], self._ids[PROMPT:])], 1)
        costs = race({"probekit": partial(ours, self._model, self._trace), "bare forward pass": bare})
        return {name: asdict(cost) for name, cost in costs.items()} | {"ok": "probekit" in costs}

    @without_cudnn_attention()  # or the peer would build a plan for every token
    def generate(self) -> dict[str, Any]:
        """Nothing ends a response, so both draw the same number of tokens."""
        size, draw = self._size, np.random.default_rng(0)
        prompts = draw.integers(256, size=(size.problems, PROMPT)).repeat(SAMPLES, axis=0)
        requests = [Request(tuple(prompt), seed) for seed, prompt in enumerate(prompts.tolist())]
        ids, options = torch.tensor(prompts, device=DEVICE), {"do_sample": True, "top_k": 0, "pad_token_id": 0}
        costs = race(
            {
                "probekit": lambda: LocalEngine(self._model).complete(requests, Sampling(size.new_tokens)),
                "model.generate": lambda: self._network.generate(
                    ids, attention_mask=torch.ones_like(ids), max_new_tokens=size.new_tokens, **options
                ),
            }
        )
        tokens = len(requests) * size.new_tokens
        rates = {name: asdict(cost) | {"tokens_per_second": tokens / cost.seconds} for name, cost in costs.items()}
        return rates | {"ok": "probekit" in costs}

    def ig(self) -> dict[str, Any]:
        """On the answer at the end of the long trace."""
        vars(self).pop("_network", None)
        options = {"ig_target": "answer", "ig_steps": 2}
        workload = Workload({"ig": Grid((None,), (None,))}, {"ig": {"target": "answer"}})
        workload.add(PROMPT, self._size.tokens - PROMPT)
        read = lambda store: bool(np.isfinite(store.features("ig")).all())  # noqa: E731
        finite, cost = once(partial(ours, self._model, self._trace, read, signals="ig", **options))
        estimated = workload.needs(self._model, self._size.tokens).working
        return asdict(cost) | {"ok": finite, "estimated_mb": estimated / 1e6}

    def sweep(self) -> dict[str, Any]:
        return large_sweep(*self._size.sweep, layers=1)._asdict()

    @cached_property
    def _model(self) -> Model:
        model = Model(RandomCheckpoint(str(self._folder), None))
        _ = model.backend  # loading is not timed
        return model

    @cached_property
    def _network(self) -> Any:
        network = self._model.checkpoint.load_weights(DTYPE, DEVICE)
        network.set_attn_implementation("sdpa")
        return network

    @cached_property
    def _ids(self) -> list[int]:
        return self._model.tokenizer.encode(("Add 1 to it. " * self._size.tokens + "\\boxed{7}")[-self._size.tokens :])

    @cached_property
    def _trace(self) -> Path:
        prompt, response, decode = self._ids[:PROMPT], self._ids[PROMPT:], self._model.tokenizer.decode
        record = {"question": decode(prompt), "response": decode(response)}
        path = self._folder / "trace.jsonl"
        path.write_text(json.dumps(record | {"prompt_token_ids": prompt, "response_token_ids": response}) + "\n")
        return path


def attempt(step: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A step that fails must not cost the figures of the others."""
    started = time.perf_counter()
    try:
        found = {"ok": True} | step()
    except Exception:
        traceback.print_exc()
        found = {"ok": False, "error": traceback.format_exc()}
    return found | {"step_seconds": time.perf_counter() - started}


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="at a small size, which a CPU can run")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.json"))
    options = parser.parse_args()
    if not (CUDA or options.rehearse):
        parser.error("torch sees no CUDA device. To try the check on a CPU, run `make gpu-check REHEARSE=1`.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    size = REHEARSAL if options.rehearse else QWEN3_8B
    check, steps = Check(size, HOME / "gpu-check"), {}
    figures = {"device": torch.cuda.get_device_name() if CUDA else "cpu", "size": size._asdict(), "steps": steps}
    figures |= {"torch": torch.__version__, "transformers": transformers.__version__}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for step in (check.tests, check.doctor, check.extract, check.generate, check.ig, check.sweep, check.scale):
        print(f"\n{step.__name__}", flush=True)
        steps[step.__name__] = attempt(step)
        options.out.write_text(json.dumps(figures, indent=1))
    failed = [name for name, found in steps.items() if not found["ok"]]
    print(f"\nWrote {options.out}.", f"FAILED: {', '.join(failed)}." if failed else "Every step passed.")
    return not failed


if __name__ == "__main__":
    sys.exit(not main())
