"""The generator that starts vLLM and samples on it."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import torch

from probekit.core.console import say
from probekit.core.digests import Identity
from probekit.core.errors import ProbekitError
from probekit.core.resources import ResourceEstimate
from probekit.engines.interface import Completion, OnStep, Request, Sampling
from probekit.engines.options import EngineOptions
from probekit.engines.plugin.messages import Addition, Progress, Setup
from probekit.engines.rows import Finished, Row, Step, complete_batches
from probekit.engines.vllm_process import VllmProcess, find_vllm
from probekit.models.checkpoints import Checkpoint
from probekit.models.devices import choose_device, choose_dtype
from probekit.models.fingerprints import files_digest
from probekit.models.options import ModelOptions
from probekit.models.runtime.workers import device_capacity

_WIDTH = 1024  # rows that vLLM is given at once. It runs as many of them as it has room for
_CHANGE_SAMPLES = ("quantization", "kv-cache-dtype", "hf-overrides")
_names = count()  # so that what is still on its way for an aborted row is never taken for a later one's


class VllmGenerator:
    """vLLM starts when the first response is asked for, and runs until `unload`."""

    is_here = False

    def __init__(self, options: EngineOptions, loading: ModelOptions, batch_size: int | None) -> None:
        if loading.is_loaded:
            raise ProbekitError("vLLM loads the model itself. Give model as a name or a folder, or leave engine out.")
        self._options, self._batch_size = options, batch_size
        self._python, self._version = find_vllm(options.vllm_python)
        self.checkpoint = Checkpoint(loading.model, loading.revision)
        if self.checkpoint.is_adapter:
            raise ProbekitError(f"{loading.model} is a LoRA adapter. For --engine vllm, merge it and give that folder.")
        self._device = choose_device(loading.device)
        self._dtype = str(choose_dtype(loading.dtype, self._device)).removeprefix("torch.")
        self._process: VllmProcess | None = None
        self.reserved_bytes = 0  # the weights of other models that run meanwhile. Twice this is left on the GPU

    def settings(self) -> dict[str, Any]:
        changing = [each for each in self._options.vllm_flags if each[2:].startswith(_CHANGE_SAMPLES)]
        return {"dtype": self._dtype, "engine": " ".join(["vllm", *sorted(changing)])}

    def fingerprint(self) -> Identity[Any]:
        return Identity(self._files, self._files)

    def unload(self) -> None:
        if process := self._process:
            self._process = None
            process.stop()

    def batch_size(self, requests: int) -> int:
        return self._batch_size or _WIDTH

    def memory(self, lengths: Sequence[int]) -> ResourceEstimate:
        """vLLM fits itself to the memory that there is."""
        return ResourceEstimate(device_capacity(torch.device("cpu")))

    def complete(
        self, batches: Iterable[Mapping[str, Request]], sampling: Sampling, on_step: OnStep
    ) -> Iterator[dict[str, Completion]]:
        return complete_batches(lambda: self.scheduler(self.batch_size(0)), batches, sampling, on_step)

    def scheduler(self, width: int) -> "VllmScheduler":
        return VllmScheduler(self.process, self.checkpoint, width)

    @property
    def process(self) -> VllmProcess:
        if not self._process:
            say(f"Starting vLLM {self._version} with {self.checkpoint.name}, in {self._dtype}.")
            self._process = self._start(Setup(self._arguments, 2 * self.reserved_bytes, False))
        return self._process

    def _start(self, setup: Setup, heads: Mapping[str, np.ndarray] | None = None) -> VllmProcess:
        gc.collect()
        torch.cuda.empty_cache()  # of any model that has been unloaded
        return VllmProcess(self._python, setup, heads or {}, self._device)

    @cached_property
    def _files(self) -> str:
        if not (files := self.checkpoint.weight_files):
            raise ProbekitError(f"{self.checkpoint.name} has no safetensors weights, and probekit loads no pickles.")
        return files_digest(files)

    @property
    def _arguments(self) -> list[str]:
        """The user's come last, and so they win. A length of `auto` is the longest that its memory can hold."""
        checkpoint = self.checkpoint
        ours = {"model": checkpoint.location, "revision": checkpoint.revision, "dtype": self._dtype}
        ours |= {"generation-config": "vllm", "load-format": "safetensors", "config-format": "hf"}
        ours |= {"tokenizer-mode": "hf", "max-model-len": "auto"}
        given = {each[2:].partition("=")[0] for each in self._options.vllm_flags}
        flags = [f"--{name}={value}" for name, value in ours.items() if value and name not in given]
        return [*flags, "--language-model-only", *self._options.vllm_flags]


class VllmScheduler:
    """vLLM does the batching. This holds the rows, and ends those that reach a stop string or are cut off."""

    def __init__(self, process: VllmProcess, checkpoint: Checkpoint, width: int) -> None:
        self._process, self._checkpoint, self._width = process, checkpoint, width
        self.context = process.context
        self._rows: dict[int, Row] = {}  # by the name that vLLM knows
        self._names: dict[Row, int] = {}
        self._refused = Finished()
        self.cached_tokens = self.preemptions = 0  # of the rows that vLLM finished

    @property
    def is_idle(self) -> bool:
        return not (self._rows or self._refused)

    @property
    def wanted(self) -> int:
        return max(0, self._width - len(self._rows))

    def add(self, row: Row) -> None:
        if why := row.request.too_long(self.context):
            self._refused[row.index] = Completion.refused(why)
        else:
            self._submit(row)

    def abort(self, row: Row) -> None:
        if (name := self._forget(row)) is not None:
            self._process.send({"abort": name})

    def step(self) -> Step:
        """All that has come since the last one is taken together, so a slow reader has less to do for each token."""
        if refused := self._refused:
            self._refused = {}
            return Step(0, refused)
        news: dict[int, list[tuple[Progress, np.ndarray]]] = defaultdict(list)
        while self._rows and (not news or self._process.has_more):
            content, values = self._process.receive()
            progress, start = [Progress(*each) for each in content["progress"]], 0
            lines = values.reshape(max(1, sum(len(each.tokens) for each in progress)), -1)
            for each in progress:
                news[each.row].append((each, lines[start : start + len(each.tokens)]))
                start += len(each.tokens)
        drawn, finished = 0, Finished()
        for name, own in news.items():
            if row := self._rows.get(name):
                steps = [each for each, _ in own]
                tokens = [token for each in steps for token in each.tokens]
                if row.request.candidates and not row.tokens:
                    row.logprobs = steps[0].logprobs
                row.accept(tokens, self._readings(row, steps, [lines for _, lines in own]), self._checkpoint)
                drawn += len(tokens)
                if steps[-1].finished:
                    self._forget(row)
                    self.cached_tokens += steps[-1].cached_tokens
                    self.preemptions += steps[-1].preemptions
                    if not row.completion:
                        raise ProbekitError("vLLM ended a response before its limit. Check --vllm-options.")
                if row.completion:
                    self.abort(row)
                    finished[row.index] = row.completion.within(self.context, row.request, self._checkpoint)
        return Step(drawn, finished)

    def require_running(self) -> None:
        self._process.require_running()

    def _submit(self, row: Row, with_logprobs: bool = False) -> None:
        name, sampling, forced = next(_names), row.sampling, row.request.forced
        self._rows[name], self._names[row] = row, name
        stop_ids = sorted(self._checkpoint.stop_ids) if forced is None else []
        settings = sampling.temperature, sampling.top_p, sampling.top_k, row.request.seed % 2**63
        self._process.send(
            {
                "add": Addition(
                    name,
                    list(row.ids),
                    row.steps_left,
                    *settings,
                    stop_ids,
                    with_logprobs,
                    forced,
                    list(row.request.candidates),
                )
            }
        )

    def _forget(self, row: Row) -> int | None:
        if (name := self._names.pop(row, None)) is not None:
            del self._rows[name]
        return name

    def _readings(self, row: Row, steps: list[Progress], lines: list[np.ndarray]) -> np.ndarray:
        return np.empty(0)
