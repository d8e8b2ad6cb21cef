"""A probe and its model, loaded once, for scoring traces in other people's code."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from threading import Lock
from typing import Any

import numpy as np
import torch
from transformers.utils import logging

from probekit.core.console import silenced
from probekit.core.errors import ProbekitError
from probekit.data.memory import MemoryTable
from probekit.data.options import PromptOptions, TraceOptions
from probekit.inference.monitoring.checks import loading_like
from probekit.inference.monitoring.scoring import Scoring, load_scoring_probe, traces_for
from probekit.models.extraction.options import ReplayOptions
from probekit.models.loaded import open_model
from probekit.models.model import Model
from probekit.models.options import ModelOptions
from probekit.models.runtime.workers import InProcess

_GROUPS = (ModelOptions, PromptOptions, ReplayOptions, TraceOptions)
_OPTIONS = {name for group in _GROUPS for name in group.flat_fields()} - {"traces", "limit", "seed", "requests"}


class Scorer:
    """It gives the numbers that `score` would, writes no file, and prints nothing. Threads may share it.

    `probe` is anything that `load_probe` takes. `model` is a name, a folder or a loaded model, and by default the
    probe's own. `options` are those of `score`, such as `device`, `system`, `tools_as_text` and `skip_long`.
    """

    def __init__(self, probe: Any, model: Any = None, *, transfer: bool = False, **options: Any) -> None:
        if unknown := options.keys() - _OPTIONS:
            raise ProbekitError(f"Scorer has no option {min(unknown)!r}. It takes: {', '.join(sorted(_OPTIONS))}.")
        self._options, self._lock = options, Lock()
        with _quietly():
            self.probe = probe = load_scoring_probe(probe, transfer)
            TraceOptions.of(options | {"traces": "none"})  # so that a wrong one shows at once
            own = {name: probe.recipe.get(name) for name in ("model", "revision")}
            loading = ModelOptions.of((own if model is None else {"model": model}) | options)
            self.model = open_model(loading_like(probe, loading))
            self._scoring = Scoring(probe, InProcess(self.model), PromptOptions.of(options), ReplayOptions.of(options))
            self._scoring.check_weights()
        self._checked = _some_weights(self.model) if loading.is_loaded and not transfer else None

    def __call__(self, traces: Any) -> Any:
        """Each trace's score, or NaN if it has none. With a probe of classes, it is [trace, class].

        With one of steps or tokens, it is a list with an array for each trace, which is empty if that has no scores.
        `traces` is a list of dicts or a DataFrame, in any layout that `score` reads: a `question` and a `response`,
        say, or `messages`.
        """
        found, classes = self.details(traces), self.probe.classes
        if head := self.probe.locator:
            return [np.array(each[head.fields[0]] or [], float) for each in found]
        if not classes:
            return np.array([each["score"] for each in found], float)
        rows = [[(each["scores"] or {}).get(name) for name in classes] for each in found]
        return np.array(rows, float).reshape(-1, len(classes))

    def details(self, traces: Any) -> list[dict[str, Any]]:
        """For each trace: the fields that `score` adds, `cut_off`, and whether it lies `far` from the training data."""
        table, scoring = MemoryTable("traces", traces), self._scoring
        if not table.rows:
            return []
        with self._lock, silenced():
            if self._checked is not None and not torch.equal(_some_weights(self.model), self._checked):
                raise ProbekitError(
                    "The loaded model's weights have changed since the probe was checked against them. Leave model "
                    "out, so that the scorer keeps a copy of its own; or pass --transfer if that is the experiment."
                )
            read = list(traces_for(self.probe, TraceOptions.of(self._options | {"traces": (table,)})))
            if len(read) < len(table.rows):
                raise ProbekitError("Some rows are empty, so the scores would not line up with them. Remove those.")
            scan = scoring.scan(read)
            found = dict(scoring.scores(scan, scoring.batches(scan), lambda: read))
        scored = (found.get(trace.id, scoring.unscored) for trace in read)
        return [
            fields | {"cut_off": scan.is_cut_off(trace), "far": far}
            for trace, (fields, far) in zip(read, scored, strict=True)
        ]

    def number_of(self, class_name: str | None) -> Callable[[Mapping[str, Any]], float | None]:
        """From a trace's `details` to one number, for a library that takes no more.

        Of steps or tokens, it is the highest. With a probe of correctness, a trace that was cut off is a failure.
        """
        classes = self.probe.classes
        if class_name not in (classes or [None]):
            remedy = f"Give --class-name one of: {', '.join(classes)}" if classes else "Leave --class-name out"
            raise ProbekitError(f"The probe gives {self.probe.meaning}. {remedy}.")
        if head := self.probe.locator:
            return lambda found: max((each for each in found[head.fields[0]] or () if each is not None), default=None)
        if not self.probe.label:
            return lambda found: 0.0 if found["cut_off"] else found["score"]
        return lambda found: (found["scores"] or {}).get(class_name) if classes else found["score"]

    @property
    def differences(self) -> list[str]:
        """With `transfer`: how its use so far differs from the probe's training."""
        return list(self._scoring.differences)


def _some_weights(model: Model) -> torch.Tensor:
    """A few of each tensor's. An optimiser changes a loaded model's in place, and a fused one leaves no other sign."""
    weights = (each.data.flatten()[:16] for each in model.network.parameters())
    return torch.cat([each.to(model.input_device, torch.float32) for each in weights])


@contextmanager
def _quietly() -> Iterator[None]:
    """Without the bars of downloading and loading, too."""
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with silenced():
            yield
    finally:
        if had_bars:
            logging.enable_progress_bar()
