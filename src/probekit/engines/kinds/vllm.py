"""Sampling on a vLLM that we start and stop."""

import gc
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from probekit.core.console import say
from probekit.core.errors import ProbekitError
from probekit.engines.engine import EngineSetup, ScheduledEngine
from probekit.engines.interface import Observer
from probekit.engines.plugin.messages import Setup
from probekit.engines.scheduling import Scheduler
from probekit.engines.vllm_observing import ObservingScheduler, VllmHooks
from probekit.engines.vllm_process import VllmProcess, find_vllm
from probekit.engines.vllm_scheduler import VllmScheduler
from probekit.models.devices import choose_device, choose_dtype
from probekit.models.fingerprints import files_digest

_WIDTH = 1024  # sequences that vLLM is given at once. It runs as many of them as it has room for
_CHANGE_SAMPLES = ("quantization", "kv-cache-dtype", "hf-overrides")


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
        self._device = choose_device(loading.device)
        dtype = setup.opened.dtype if setup.opened else choose_dtype(loading.dtype, self._device)
        self._dtype, self._instance = str(dtype).removeprefix("torch."), _Instance()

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
        return VllmProcess(self._python, setup, tensors, self._device)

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
