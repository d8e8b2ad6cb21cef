"""Sampling on a vLLM that we start and stop."""

import gc
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from probekit.core.console import say
from probekit.core.errors import ProbekitError
from probekit.engines.engine import EngineSetup, ScheduledEngine
from probekit.engines.interface import Observer
from probekit.engines.options import EngineOptions
from probekit.engines.plugin.messages import Setup
from probekit.engines.scheduling import Scheduler
from probekit.engines.vllm_observing import ObservingScheduler, VllmHooks
from probekit.engines.vllm_process import VllmProcess, find_vllm, gpu_generations
from probekit.engines.vllm_scheduler import VllmScheduler
from probekit.models.devices import choose_device
from probekit.models.fingerprints import files_digest
from probekit.models.options import ModelOptions

_WIDTH = 1024  # sequences that vLLM is given at once. It runs as many of them as it has room for
_CHANGE_SAMPLES = ("quantization", "kv-cache-dtype", "hf-overrides")
_AMPERE = 8  # the first GPUs with bfloat16. Before them it is float32, as float16 overflows in some models


def with_vllm_dtype(loading: ModelOptions, choice: EngineOptions) -> ModelOptions:
    """With vLLM, `auto` is the dtype that suits its device, which our own torch may not see."""
    if not choice.enabled or loading.dtype != "auto" or loading.is_loaded:
        return loading
    python, _ = find_vllm(choice.vllm_python)
    generations, gpu = gpu_generations(python), _gpu(loading.device, python)
    return replace(loading, dtype="bfloat16" if generations and generations[gpu or 0] >= _AMPERE else "float32")


def _gpu(device: str, python: Path) -> int | None:
    """The one that `--device` names, if any."""
    named = re.fullmatch(r"cuda(?::(\d+))?", device)
    if not named:
        choose_device(device)  # for its check
    elif int(named[1] or 0) >= (count := len(gpu_generations(python))):
        raise ProbekitError(f"--device {device} is not available: vLLM's torch sees {count} GPUs. Use --device auto.")
    return int(named[1]) if named and named[1] else None


@dataclass
class _Instance:
    """What an engine shares with its observed copies, so that vLLM starts once for all of them."""

    process: VllmProcess | None = None
    hooks: VllmHooks | None = None  # that it has, or will start with
    reserved_bytes: int = 0  # twice this is left free on the GPU


class VllmEngine(ScheduledEngine):
    """vLLM starts when the first response is asked for, and runs until `unload`. It fits itself to the memory."""

    fills_memory = True
    serving_width = 256

    def __init__(self, setup: EngineSetup) -> None:
        loading = setup.loading
        if loading.is_loaded:
            raise ProbekitError("vLLM loads the model itself. Give model as a name or a folder, or leave engine out.")
        self._python, self._version = find_vllm(setup.choice.vllm_python)
        super().__init__(setup)
        if self.checkpoint.is_adapter:
            raise ProbekitError(f"{loading.model} is a LoRA adapter. For --engine vllm, merge it and give that folder.")
        self._gpu, self._instance = _gpu(loading.device, self._python), _Instance()
        self._dtype = setup.opened.dtype_name if setup.opened else with_vllm_dtype(loading, setup.choice).dtype

    def with_observer(self, observer: Observer) -> Self:
        self._hooks_for(observer)
        return super().with_observer(observer)

    def fingerprint(self) -> dict[str, Any]:
        if self.observer and self.observer.projections:
            return self._hooks_for(self.observer).reference.weights
        return {"weights": self._files}

    def context_limit(self) -> int:
        return self.scheduler(1).context_length

    def reserve(self, weight_bytes: int) -> None:
        if torch.cuda.is_available() and self.setup.loading.device != "cpu":  # those models run on our own torch
            self._instance.reserved_bytes = weight_bytes

    def unload(self) -> None:
        process, self._instance.process = self._instance.process, None
        if process:
            process.stop()

    def _settings(self) -> dict[str, Any]:
        changing = [each for each in self.setup.choice.vllm_flags if each[2:].startswith(_CHANGE_SAMPLES)]
        return {"dtype": self._dtype, "engine": " ".join(["vllm", *sorted(changing)])}

    def _scheduler(self, observer: Observer | None, width: int | None, interactive: bool = False) -> Scheduler:
        if observer is None:
            return VllmScheduler(self._running(), self.checkpoint, width or _WIDTH)
        hooks = self._hooks_for(observer)
        return ObservingScheduler(self._running(), width or _WIDTH, hooks)

    def _hooks_for(self, observer: Observer) -> VllmHooks:
        """vLLM takes hooks only as it starts, so other ones stop it."""
        instance = self._instance
        if not (instance.hooks and instance.hooks.serve(observer)):
            self.unload()
            instance.hooks = VllmHooks(self.model, observer)
        return instance.hooks

    def _running(self) -> VllmProcess:
        instance = self._instance
        if not instance.process:
            say(f"Starting vLLM {self._version} with {self.checkpoint.name}, in {self._dtype}.")
            setup = Setup(self._arguments, 2 * instance.reserved_bytes)
            instance.process = instance.hooks.start(self._launch, setup) if instance.hooks else self._launch(setup, {})
        return instance.process

    def _launch(self, setup: Setup, tensors: dict[str, np.ndarray]) -> VllmProcess:
        gc.collect()
        torch.cuda.empty_cache()  # of any model that has been unloaded
        return VllmProcess(self._python, setup, tensors, self._gpu)

    @cached_property
    def _files(self) -> str:
        files = self.checkpoint.weight_files
        if not files:
            raise ProbekitError(f"{self.checkpoint.name} has no safetensors weights, and probekit loads no pickles.")
        return files_digest(files)

    @property
    def _arguments(self) -> list[str]:
        """The user's come last, and so they win. A length of `auto` is the longest that its memory can hold."""
        checkpoint = self.checkpoint
        ours = {"model": checkpoint.location, "revision": checkpoint.revision, "dtype": self._dtype}
        ours |= {"generation-config": "vllm", "load-format": "safetensors", "config-format": "hf"}
        ours |= {"tokenizer-mode": "hf", "max-model-len": "auto"}
        given = {each[2:].partition("=")[0] for each in self.setup.choice.vllm_flags}
        flags = [f"--{name}={value}" for name, value in ours.items() if value and name not in given]
        return [*flags, "--language-model-only", *self.setup.choice.vllm_flags]
