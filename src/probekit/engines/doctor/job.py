"""`doctor`: load a model, check it, and time it."""

import numpy as np

from probekit.core.console import say
from probekit.core.errors import ProbekitError
from probekit.core.job import Job
from probekit.core.resources import ResourceEstimate
from probekit.data.builtin import builtin_problems
from probekit.engines.doctor.checks import run_checks
from probekit.engines.doctor.options import DoctorOptions
from probekit.engines.doctor.results import Diagnosis
from probekit.engines.doctor.timing import measure
from probekit.models.architectures import setting
from probekit.models.loaded import open_model
from probekit.models.model import Model
from probekit.models.random_weights import RandomCheckpoint
from probekit.models.runtime.workers import capacity
from probekit.models.text import thinking_format

_WINDOWS = ("sliding_window", "attention_chunk_size")
_PAST_WINDOW = 64


class DoctorJob(Job[Diagnosis]):
    name = "doctor"

    def __init__(self, options: DoctorOptions) -> None:
        given, self._options = options.loading, options
        if options.random_weights:
            self._model = model = Model(RandomCheckpoint(given.model, given.revision), None, given.device, given.dtype)
        else:
            self._model = model = open_model(given)
        longest = max(*options.lengths or (), options.check_tokens or 0, 0)
        if longest > model.context_length:
            raise ProbekitError(
                f"The context of {model.name} holds {model.context_length} tokens, not {longest}. Give less."
            )
        on_cpu = model.device.type == "cpu"
        usual = (128, 512, 2048) if on_cpu else (1024, 4096, 16384)
        self._lengths = sorted(options.lengths or {min(length, model.context_length) for length in usual})
        # Plain attention takes memory by the square of the length, so a wide window is passed only on request.
        self._window = max(setting(model.config, name) or 0 for name in _WINDOWS)
        reach = self._window if self._window <= (1024 if on_cpu else 4096) else 0
        self._checked = options.check_tokens or min(max(reach + _PAST_WINDOW, 128), model.context_length)

    def estimate(self) -> ResourceEstimate:
        model = self._model
        working = self._lengths[0] * model.sizes.block_bytes
        return ResourceEstimate(capacity(model), 0, working, working, 0 if model.is_loaded else model.weight_bytes)

    def run(self) -> None:
        model, marks = self._model, thinking_format(self._model.tokenizer)
        notes = list(model.runner.notes)
        if self._checked <= self._window < model.context_length:
            notes.append(
                f"The check ends within its window. To pass that, give --check-tokens {self._window + _PAST_WINDOW}."
            )
        say(f"Checking {self._checked} tokens against a plain forward pass.")
        checks, timings = run_checks(model, self._text(self._checked)), []
        for length in self._lengths:
            say(f"Timing {length} tokens.")
            timings.append(measure(model, self._text(length)))
        self._found = Diagnosis(
            model=model.name,
            model_type=model.checkpoint.config.model_type,
            layers=model.layers,
            device=", ".join(map(str, model.devices)),
            dtype=model.dtype_name,
            quantisation=model.quantisation.method if model.quantisation else None,
            random_weights=self._options.random_weights,
            thinking=[marks.open, marks.close] if marks else None,
            runner=model.runner.name,
            notes=notes,
            checked_tokens=self._checked,
            checks=checks,
            timings=timings,
            ok=all(check["ok"] for check in checks),
        )

    def finish(self) -> Diagnosis:
        return self._found

    def _text(self, length: int) -> np.ndarray:
        """Real text, since a trained model magnifies rounding on random tokens."""
        text = "\n\n".join(problem.question for problem in builtin_problems("easy"))
        return np.resize(self._model.tokenizer.encode(text, verbose=False), length) % self._model.config.vocab_size
