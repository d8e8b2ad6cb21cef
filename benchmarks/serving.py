"""What the probe costs inside vLLM, and the endpoint's throughput and latency beside `vllm serve`."""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx2
import numpy as np
import openai
import psutil

from benchmarks.harness import CUDA, RUNS, verdict
from benchmarks.monitoring import random_probe
from benchmarks.workloads import HOME, real_model
from probekit.data.builtin import builtin_problems
from probekit.engines.engine import Engine, EngineSetup
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.vllm import VllmEngine
from probekit.engines.options import EngineOptions
from probekit.engines.vllm_process import find_vllm
from probekit.inference.monitoring.observer import ProbeObserver
from probekit.models.model import Model
from probekit.models.options import ModelOptions
from probekit.models.text import encode, render_prompt
from probekit.probes.heads.linear import LinearHead
from probekit.probes.heads.stacked import Member, StackedHead
from probekit.probes.saved import Probe, save_probe
from probekit.store.layout import Feature

CLIENTS, TOKENS, ROUNDS = (256, 1024, 5) if CUDA else (32, 64, 9)
SIDE_BY_SIDE = 5  # rounds that measure processor time
FLAGS = [] if CUDA else ["enforce-eager"]
ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
ENVIRONMENT |= {} if CUDA else {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
SHARE = 0.25  # of a GPU, for each of the engines that take turns on it
QUESTIONS = [f"Write a long story about this. {each.question}" for each in builtin_problems("easy")[:CLIENTS]]


def stacked(probe: Probe, model: Model) -> Probe:
    """With the token probabilities and 15 members, as many as the study's."""
    layers = np.linspace(0, model.layers - 1, 15).astype(int).tolist()
    single = probe.head
    assert isinstance(single, LinearHead)
    members = tuple(Member(Feature("mlp", layer, "mean"), single.centre, single.weight) for layer in layers)
    return replace(probe, head=StackedHead(single, members, True, np.log([2, 50]), np.full(23, 0.01), 0.0))


def plugin() -> None:
    """Rounds are short and interleaved, and each ratio is of one round's times, since the machine's speed drifts."""
    os.environ.update(ENVIRONMENT)
    model, (python, version) = Model(real_model()), find_vllm(None)
    prompts = [encode(model.tokenizer, render_prompt(model.tokenizer, each, None)) for each in QUESTIONS]
    options = EngineOptions(engine="vllm", vllm_options=(*FLAGS, f"gpu-memory-utilization={SHARE}"))
    own = {"model": model.name, "dtype": model.dtype_name, "enforce_eager": not CUDA, "gpu_memory_utilization": SHARE}
    print(f"  vLLM {version}, {CLIENTS} responses of {TOKENS} tokens, {ROUNDS} rounds")
    with ExitStack() as running:
        command = [python, "-P", Path(__file__).with_name("plain_vllm.py"), json.dumps(own)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        alone = running.enter_context(subprocess.Popen(command, text=True, **pipes))

        def plain() -> int:
            print(json.dumps([prompts, TOKENS]), file=alone.stdin, flush=True)
            return int(alone.stdout.readline())

        def scored(engine: Engine) -> int:
            requests = [Request(tuple(prompt), seed) for seed, prompt in enumerate(prompts)]
            return sum(len(each.extra["scores"]) for each in engine.complete(requests, Sampling(TOKENS)))

        contenders: dict[str, Callable[[], int]] = {"vLLM alone": plain}
        single, engines = random_probe(model, steps=True), dict[str, VllmEngine]()
        for name, probe in (("a probe", single), ("a stacked probe", stacked(single, model))):
            engine = VllmEngine(EngineSetup(ModelOptions(model=model.name), choice=options, opened=model))
            engine.checkpoint.stop_ids = frozenset()  # so that every response has the same length
            engines[name] = running.enter_context(engine)
            contenders[name] = partial(
                scored, engine.with_observer(ProbeObserver(probe, model.checkpoint, confidences="unused"))
            )
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for turn in range(ROUNDS + 1):
            for name in np.roll(list(contenders), turn):
                start = time.perf_counter()
                rates[name].append(contenders[name]() / (time.perf_counter() - start))
        if not CUDA and sys.platform == "linux":
            started = {name: engine._running()._process.pid for name, engine in engines.items()}
            _processor_time(contenders, {"vLLM alone": alone.pid} | started)
    for name, own_rates in rates.items():
        print(f"  {name:<20} {statistics.median(own_rates[1:]):8.1f} tokens/s")  # the first round warms up
    for name in list(rates)[1:]:
        low, middle, high = np.quantile(np.divide(rates[name], rates["vLLM alone"])[1:], [0.25, 0.5, 0.75])
        verdict(f"throughput with {name} over vLLM's own (quartiles {low:.3f} to {high:.3f})", middle, at_least=0.95)


def _processor_time(contenders: Mapping[str, Callable[[], int]], pids: Mapping[str, int]) -> None:
    """All of them run at once on one core, so that other jobs on the machine slow each alike."""
    processes, core = {name: psutil.Process(pid) for name, pid in pids.items()}, min(os.sched_getaffinity(0))
    for thread in (thread for process in processes.values() for thread in process.threads()):
        os.sched_setaffinity(thread.id, {core})

    def spent(name: str) -> tuple[float, float]:
        """Seconds in vLLM's process, and in ours."""
        theirs, ours = sum(processes[name].cpu_times()[:2]), time.thread_time()
        contenders[name]()
        return sum(processes[name].cpu_times()[:2]) - theirs, time.thread_time() - ours

    with ThreadPoolExecutor(len(contenders)) as threads:
        seconds = np.array([list(threads.map(spent, contenders)) for _ in range(SIDE_BY_SIDE)])
    for place, name in enumerate(list(contenders)[1:], 1):
        ratios, ours = seconds[:, place].sum(1) / seconds[:, 0, 0], np.median(seconds[:, place, 1] / seconds[:, 0, 0])
        spread = f"{ratios.min():.3f} to {ratios.max():.3f}; {ours:.3f} of it in our own process"
        verdict(f"processor time with {name} over vLLM's own ({spread})", np.median(ratios), at_most=1.05)


def serve() -> None:
    os.environ.update(ENVIRONMENT)
    model, (python, _) = Model(real_model()), find_vllm(None)
    with tempfile.TemporaryDirectory(dir=HOME) as folder, ExitStack() as running:
        save_probe(random_probe(model, steps=True), Path(folder))
        model.unload()
        ours = [sys.executable, "-m", "probekit", "serve", "--model", model.name, "--probe", folder]
        flags = [*FLAGS, f"gpu-memory-utilization={SHARE}"]
        theirs = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", model.name]
        theirs += ["--dtype", model.dtype_name, "--generation-config", "vllm"]
        commands = {
            "vllm serve, with no probe": [*theirs, "--host", "127.0.0.1", *(f"--{flag}" for flag in flags)],
            "serve --engine vllm": [*ours, "--engine", "vllm", "--vllm-options", *flags],
            "serve": [*ours, "--batch-size", str(CLIENTS)],
        }
        clients = {name: running.enter_context(_server(command)) for name, command in commands.items()}
        for client in clients.values():
            _load(client, model.name, 2)  # to warm up
        for count in (1, CLIENTS):
            runs = [{name: _load(client, model.name, count) for name, client in clients.items()} for _ in range(RUNS)]
            for name in clients:
                rate, first, slowest, gap = np.median([run[name] for run in runs], axis=0)
                print(
                    f"  {count:>3} client(s), {name:<26} {rate:7.1f} tokens/s; first token {first:.2f} s "
                    f"(95%: {slowest:.2f} s); then {1000 * gap:.0f} ms a token",
                    flush=True,
                )


@contextmanager
def _server(command: list[object]) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command), "--port", str(port)], **quiet) as process:
        try:
            while process.poll() is None:
                with suppress(httpx2.TransportError):
                    httpx2.get(f"http://127.0.0.1:{port}/health")
                    break
                time.sleep(1)
            if process.poll() is not None:
                raise SystemExit(f"This did not start: {process.args}")
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        finally:
            process.terminate()


def _load(client: openai.OpenAI, model: str, clients: int) -> tuple[float, float, float, float]:
    """Each client streams two replies. Tokens a second; the median and 95% wait for the first; the time for others."""

    def ask(question: str) -> tuple[int, float, float]:
        start, times, messages = time.perf_counter(), [], [{"role": "user", "content": question}]
        options = {"max_tokens": TOKENS // 2, "temperature": 0.7, "extra_body": {"return_token_ids": True}}
        for chunk in client.chat.completions.create(model=model, messages=messages, stream=True, **options):
            times += [time.perf_counter()] * len(getattr(chunk.choices[0], "token_ids", None) or ())
        return len(times), times[0] - start, (times[-1] - times[0]) / max(1, len(times) - 1)

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        tokens, firsts, gaps = zip(*threads.map(ask, QUESTIONS[:clients] * 2), strict=True)
    return sum(tokens) / (time.perf_counter() - start), *np.quantile(firsts, [0.5, 0.95]), np.median(gaps)
