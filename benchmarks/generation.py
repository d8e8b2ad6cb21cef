"""Local generation against batched `model.generate` and llama.cpp, with 8 samples for each problem."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import torch

from benchmarks.harness import CUDA, DEVICE, at_best, once, race, verdict
from benchmarks.workloads import HOME, SAMPLES, peer_model, real_model, token_pairs
from probekit.core.job import complete
from probekit.data.options import SetOptions
from probekit.data.sets import load_problems
from probekit.engines.job import GenerationJob
from probekit.engines.kinds.local import LocalEngine
from probekit.engines.options import SamplingOptions
from probekit.engines.requests import GenerationConfig
from probekit.models.model import Model
from tests.support.llama_cpp import serving, write_gguf

PROBLEMS, LIMIT = (32, 512) if CUDA else (4, 256)


def ours(model: Model, **options: Any) -> list[tuple[list[int], list[int]]]:
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        generation = GenerationConfig.of(SamplingOptions.of(options))
        problems = load_problems("builtin", SetOptions(limit=PROBLEMS), generation.seed)
        job = GenerationJob(LocalEngine(model, None), problems, Path(folder, "t.jsonl"), generation)
        return token_pairs(complete(job))


def transformers_generate(
    network: Any, model: Model, prompts: list[list[int]], size: int, **options: Any
) -> list[list[int]]:
    torch.manual_seed(0)
    responses = []
    for start in range(0, len(prompts), size):
        batch = model.tokenizer.pad(
            {"input_ids": prompts[start : start + size]}, padding_side="left", return_tensors="pt"
        )
        rows = network.generate(**batch.to(DEVICE), eos_token_id=list(model.stop_ids), **options)
        for row in rows[:, batch["input_ids"].shape[1] :].tolist():
            responses.append(row[: next((i for i, token in enumerate(row) if token in model.stop_ids), None)])
    return responses


@contextmanager
def llama_cpp(prompts: list[list[int]]) -> Iterator[Callable[[], int] | None]:
    """A server with float32 weights and a slot for every row, and a call that samples them and counts the tokens."""
    if CUDA or not (program := shutil.which("llama-server")):
        print("  llama.cpp is left out: it is timed on a CPU, if llama-server is on the PATH")
        yield None
        return
    rows, threads = [prompt for prompt in prompts for _ in range(SAMPLES)], str(torch.get_num_threads())
    options = ["--parallel", str(len(rows)), "--ctx-size", str(512 * len(rows)), "--threads", threads]
    with serving(program, write_gguf(real_model(), HOME / "model.gguf", "smollm"), *options) as url:

        def sample(seed: int) -> int:
            body = {"prompt": rows[seed], "n_predict": LIMIT, "seed": seed, "temperature": 1, "samplers": []}
            return httpx2.post(f"{url}/completion", json=body, timeout=None).json()["tokens_predicted"]

        with ThreadPoolExecutor(len(rows)) as pool:
            yield lambda: sum(pool.map(sample, range(len(rows))))


def generate() -> None:
    model, network = Model(real_model()), peer_model(real_model())
    length, share = (4, 0.8) if CUDA else (32, 1)  # bfloat16 tips ties
    greedy = once(partial(ours, model, samples=1, temperature=0, max_new_tokens=length))[0]
    prompts, expected = map(list, zip(*greedy, strict=True))
    found = transformers_generate(network, model, prompts, len(prompts), do_sample=False, max_new_tokens=length)
    if sum(a == b for a, b in zip(found, expected, strict=True)) < share * len(prompts):
        raise SystemExit("Greedy decoding differs from model.generate, so their times mean nothing.")

    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_return_sequences": SAMPLES}
    tokens = {}

    def theirs(size: int) -> None:
        responses = transformers_generate(network, model, prompts, size, max_new_tokens=LIMIT, **sampling)
        tokens["model.generate"] = sum(map(len, responses))

    def mine() -> None:
        tokens["probekit"] = sum(len(response) for _, response in ours(model, samples=SAMPLES, max_new_tokens=LIMIT))

    tuned = at_best("model.generate, in problems", theirs, (PROBLEMS // 2, PROBLEMS))
    with llama_cpp(prompts) as served:
        llama = {"llama.cpp": lambda: tokens.update({"llama.cpp": served()})} if served else {}
        costs = race({"probekit": mine, "model.generate": tuned} | llama)
    rates = {name: tokens[name] / cost.seconds for name, cost in costs.items()}  # the samples differ in length
    print("  response tokens a second:", {name: round(rate) for name, rate in rates.items()})
    verdict("speed over model.generate", rates["probekit"] / rates["model.generate"], at_least=3)
    if llama:
        verdict("speed over llama.cpp", rates["probekit"] / rates["llama.cpp"], at_least=1)
