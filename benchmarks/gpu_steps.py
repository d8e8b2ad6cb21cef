"""The steps of `gpu_check`, on a random model of Qwen3-8B's shape."""

import json
import os
import subprocess
import sys
from collections import deque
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
from benchmarks.harness import CUDA, DEVICE, DTYPE, Cost, once, race, require_equal, verdict
from benchmarks.sweep import large_sweep
from benchmarks.workloads import HOME, SAMPLES, token_pairs
from probekit.engines.interface import Request, Sampling, SignalProjection
from probekit.engines.kinds.local import LocalEngine, LocalScheduler
from probekit.engines.projector import Projector
from probekit.engines.scheduling import Recorder, SequenceState
from probekit.models.devices import without_cudnn_attention
from probekit.models.extraction.estimate import Workload
from probekit.models.model import Model
from probekit.models.random_weights import RandomCheckpoint
from probekit.store.layout import Grid

AGREEMENT = ("tests/extraction/test_gpu_path.py", "tests/serving/test_plugin.py")
# Every test runs on the GPU where there is one. These are the ones whose values depend on it.
TESTS = (
    *(f"tests/extraction/test_{name}.py" for name in ("signals", "prefixes", "ig", "job", "forced")),
    *(f"tests/generation/test_{name}.py" for name in ("generate", "batching")),
    *(f"tests/probing/test_{name}.py" for name in ("solver", "sweep")),
    "tests/commands/test_doctor.py",
    "tests/monitoring",
    "tests/steering",
)
SCALE_TESTS = ("tests/training/test_scale.py", "tests/serving/test_vllm.py")
PROMPT = 128


class Size(NamedTuple):
    layers: int
    hidden: int
    heads: int
    vocabulary: int
    tokens: int
    traces: int
    problems: int
    new_tokens: int
    sweep: tuple[int, int]


QWEN3_8B = Size(36, 4096, 32, 151_936, 16_384, 4, 8, 128, (50_000, 4096))
REHEARSAL = Size(2, 64, 4, 512, 640, 2, 2, 8, (400, 32))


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

    def machine(self) -> dict[str, Any]:
        device = torch.cuda.get_device_name() if CUDA else "cpu"
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        return {"device": device, **versions, "size": self._size._asdict()}

    def agreement(self) -> dict[str, Any]:
        """With the CPU and with float64, in bfloat16 too."""
        return self._pytest(AGREEMENT, "one_batch_behind")

    def tests(self) -> dict[str, Any]:
        return self._pytest(TESTS, "one_class_or_no_rows")

    def scale(self) -> dict[str, Any]:
        """FSDP, which takes two GPUs, and all that takes vLLM. Those that cannot run here are counted as skipped."""
        return self._pytest([*SCALE_TESTS, "-m", "slow", "-n", "0"], "vllm")

    def _pytest(self, arguments: Any, rehearsed: str) -> dict[str, Any]:
        """A rehearsal collects them all, and runs those whose names hold `rehearsed`."""
        share = ["-k", rehearsed] if self._size == REHEARSAL else ["-n", "logical", "--maxprocesses", "14"]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *share, *arguments]
        env, line = os.environ | {"OMP_NUM_THREADS": "1"}, ""
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=env, text=True) as process:
            for line in process.stdout or ():
                print(line, end="")
        return {"ok": process.returncode == 0, "summary": line.strip()}

    def doctor(self) -> dict[str, Any]:
        lengths = [self._size.tokens // 16, self._size.tokens]
        return dict(probekit.doctor(model=self._folder, random_weights=True, lengths=lengths))

    def extract(self) -> dict[str, Any]:
        """The peers' network is as transformers builds it, with torch's own choice of attention kernel."""
        traces, last = self._traces(self._size.traces), self._size.layers - 1
        pairs, hooks = token_pairs(traces), peers.hooks_on(self._network, sliced=True)
        read = lambda store: (store.features("mlp", last), store.features("topk")[:, :20])  # noqa: E731
        (mlp, topk), expected = once(partial(ours, self._model, traces, read))[0], hooks(pairs, 1)
        require_equal("plain hooks' mlp", expected["mlp"][last], mlp)
        require_equal("plain hooks' topk", expected["topk"], topk)
        costs = race(
            {
                "probekit": partial(ours, self._model, traces),
                "probekit, topk + mlp": partial(ours, self._model, traces, signals=("topk", "mlp")),
                "bare forward pass": partial(peers.bare_forward(self._network), pairs, 1),
                "plain hooks, topk + mlp": partial(hooks, pairs, 1),
            }
        )
        ratio = costs["probekit"].seconds / costs["bare forward pass"].seconds
        verdict("three signals over a bare forward pass", ratio, at_most=1.1)
        return _rates(costs, len(pairs) * self._size.tokens)

    @without_cudnn_attention()  # or the peer would build a plan for every token
    def generate(self) -> dict[str, Any]:
        """Nothing ends a response, so all draw the same number of tokens."""
        size, model, draw = self._size, self._model, np.random.default_rng(0)
        prompts = draw.integers(256, size=(size.problems, PROMPT)).repeat(SAMPLES, axis=0)
        requests = [Request(tuple(prompt), seed) for seed, prompt in enumerate(prompts.tolist())]
        ids, options = torch.tensor(prompts, device=DEVICE), {"do_sample": True, "top_k": 0, "pad_token_id": 0}
        sampling, weights = Sampling(size.new_tokens), draw.normal(size=(size.hidden, 1))
        probe = Projector([SignalProjection("mlp", size.layers // 2, np.zeros(size.hidden), weights)])

        def watched() -> None:
            rows = (SequenceState(str(each.seed), each, sampling, size.tokens, Recorder()) for each in requests)
            deque(LocalScheduler(model, model.batch_rows, partial(probe.step, model)).run(rows), maxlen=0)

        plain = partial(LocalEngine(model).complete, requests, sampling)
        first = once(plain)[1]
        costs = race(
            {
                "probekit": plain,
                "probekit, with a probe": watched,
                "model.generate": lambda: self._network.generate(
                    ids, attention_mask=torch.ones_like(ids), max_new_tokens=size.new_tokens, **options
                ),
            }
        )
        verdict("speed over model.generate", costs["model.generate"].seconds / costs["probekit"].seconds, at_least=3)
        return _rates(costs | {"probekit, first call": first}, len(requests) * size.new_tokens)

    def ig(self) -> dict[str, Any]:
        """On the answer at the end of the long trace."""
        options = {"ig_target": "answer", "ig_steps": 2}
        workload = Workload({"ig": Grid((None,), (None,))}, {"ig": {"target": "answer"}})
        workload.add(PROMPT, self._size.tokens - PROMPT)
        read = lambda store: bool(np.isfinite(store.features("ig")).all())  # noqa: E731
        finite, cost = once(partial(ours, self._model, self._traces(1), read, signals="ig", **options))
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

    def _traces(self, count: int) -> Path:
        tokenizer, length, path = self._model.tokenizer, self._size.tokens, self._folder / "traces.jsonl"
        with path.open("w") as file:
            for number in range(count):
                ids = tokenizer.encode((f"Add {number} to it. " * length + "\\boxed{7}")[-length:])
                prompt, response = ids[:PROMPT], ids[PROMPT:]
                record = {"question": tokenizer.decode(prompt), "response": tokenizer.decode(response)}
                file.write(json.dumps(record | {"prompt_token_ids": prompt, "response_token_ids": response}) + "\n")
        return path


def _rates(costs: dict[str, Cost], tokens: int) -> dict[str, Any]:
    return {name: asdict(cost) | {"tokens_per_second": tokens / cost.seconds} for name, cost in costs.items()}


if __name__ == "__main__":
    step, out, *rehearse = sys.argv[1:]
    if not (CUDA or rehearse):
        sys.exit("torch sees no CUDA device. To try the check on a CPU, add --rehearse.")
    check = Check(REHEARSAL if rehearse else QWEN3_8B, HOME / "gpu-check")
    Path(out).write_text(json.dumps({"ok": True} | getattr(check, step)()))
