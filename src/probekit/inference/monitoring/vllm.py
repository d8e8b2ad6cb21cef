"""The probe inside vLLM, which sends a reading with every token."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from probekit.core.digests import Identity
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import CHOSEN_COLUMN, TOP_K
from probekit.engines.interface import Request, Sampling
from probekit.engines.options import EngineOptions
from probekit.engines.plugin.messages import HeadSite, Progress, Setup
from probekit.engines.rows import Row, Scheduler, Step
from probekit.engines.vllm import VllmGenerator, VllmScheduler
from probekit.engines.vllm_process import VllmProcess
from probekit.inference.monitoring.checks import loading_like, require_same_weights
from probekit.inference.monitoring.projector import CONFIDENCE, ProbeProjector
from probekit.inference.monitoring.replay import Replay
from probekit.models.checkpoints import Checkpoint
from probekit.models.model import Model
from probekit.models.options import ModelOptions
from probekit.models.text import encode, render_prompt
from probekit.probes.saved import Probe, features_of
from probekit.store.layout import Feature

_READABLE = ("topk", "mlp", "residual", "neurons")
_SUMMARY = TOP_K + 2
_TRIAL = "A farmer packs 48 eggs into boxes of six, and sells five boxes. How many are left? Explain each step."
_TRIALS, _TRIAL_TOKENS = 8, 3
_MOST_ERROR = 0.3  # of a column's spread. Rounding gives a few hundredths, and another module's values about 1


class ProbedVllm(VllmGenerator):
    """Our own copy of the model reads a few trial tokens, and is unloaded before vLLM starts. vLLM must then agree.

    Without `confidences`, the top-k values are worked out only if the probe reads them.
    """

    def __init__(
        self,
        options: EngineOptions,
        loading: ModelOptions,
        batch_size: int | None,
        model: Model,
        probe: Probe | None,
        confidences: bool = True,
    ) -> None:
        self._model, self._projector = model, ProbeProjector(probe)
        if unreadable := sorted({head.site[0] for head in self._projector.heads}.difference(_READABLE)):
            raise ProbekitError(
                f"The probe reads {unreadable[0]}, which vLLM does not show. Train one without it, as with "
                "`probekit probe STORES --signals topk mlp --out DIR`, or leave --engine out."
            )
        super().__init__(options, loading_like(probe, loading), batch_size)
        self.trial_error: float | None = None  # the largest, as a share of its column's spread
        self._summarises = confidences or self._projector.reads_topk

    def fingerprint(self) -> Identity[Any]:
        return self._reference[0] if self._projector.probe else super().fingerprint()

    def watching(self, width: int, process: VllmProcess | None = None) -> "WatchingScheduler":
        """A scheduler for watched rows."""
        return WatchingScheduler(process or self.process, self.checkpoint, width, self._projector, self._summarises)

    def _start(self, setup: Setup, _: Mapping[str, np.ndarray] | None = None) -> VllmProcess:
        sites, tensors = list[HeadSite](), dict[str, np.ndarray]()
        for (signal, layer), centre, matrix in self._projector.heads:
            if layer is not None:
                tensors |= {f"{len(sites)}.centre": centre, f"{len(sites)}.matrix": matrix}
                site = self._model.structure.sites[signal][layer]
                sites.append(HeadSite(layer, list(site.paths), site.side))
        expected = self._reference[1] if self._projector.probe else {}
        setup = setup._replace(watched=True, summarises=self._summarises, layers=self._model.layers, heads=tuple(sites))
        process = super()._start(setup, tensors)
        try:
            if expected:
                self._require_agreement(process, expected)
        except BaseException:
            process.stop()
            raise
        return process

    @cached_property
    def _reference(self) -> tuple[Identity[str], dict[Request, np.ndarray]]:
        """The weights' fingerprint, and the readings of each trial. A trial repeats one token after its prompt."""
        model, trials = self._model, {}
        assert self._projector.probe
        require_same_weights(self._projector.probe, model, model.identity)
        start = encode(model.tokenizer, render_prompt(model.tokenizer, "What is left?", None))
        words = [token for token in encode(model.tokenizer, _TRIAL) if token not in model.stop_ids]
        for count in np.linspace(0, len(words) - 1, _TRIALS).astype(int).tolist():
            request, replay = (
                Request((*start, *words[:count]), 0, forced=words[count]),
                Replay(model, self._projector, True),
            )
            trials[request] = np.concatenate(
                [replay.start(request.prompt_ids), replay.feed([words[count]] * _TRIAL_TOKENS)]
            )
        del replay
        model.unload()
        return model.identity, trials

    def _require_agreement(self, process: VllmProcess, expected: Mapping[Request, np.ndarray]) -> None:
        """A GPU runs prompts, later tokens and a mixture in different ways, so each must agree by itself."""
        wanted, scheduler = np.stack(list(expected.values())), self.watching(len(expected), process)
        if scheduler.context < max(len(each.prompt_ids) for each in expected) + _TRIAL_TOKENS:
            raise ProbekitError(
                f"vLLM's context is only {process.context} tokens. Raise max-model-len in --vllm-options."
            )
        found = np.stack([_trial_readings(scheduler, list(expected), at_once) for at_once in (len(expected), 1)])
        from_topk = np.isnan(
            self._projector.assemble(np.zeros_like(wanted[0]), np.full((wanted.shape[1], _SUMMARY), np.nan))[0]
        )
        errors = np.median(abs(found - wanted), 1)  # [round, step, column]; rounding may send a token to another expert
        errors[:, 0, from_topk] = 0  # a prompt's last token was not drawn
        if not self._summarises:
            errors[..., CONFIDENCE] = 0
        spreads = abs(wanted - np.median(wanted, (0, 1))).mean((0, 1))
        self.trial_error = float(np.max(errors / spreads.clip(min=1e-12)))
        if not self.trial_error <= _MOST_ERROR:
            raise ProbekitError(
                f"On trial tokens, the probe reads other values inside vLLM than in {self._model.name} itself: they "
                f"differ by {self.trial_error:.0%} of their spread. Try --vllm-options enforce-eager, with no "
                "quantisation or parallelism; or leave --engine out."
            )


def _trial_readings(scheduler: Scheduler, requests: list[Request], at_once: int) -> np.ndarray:
    """[trial, step, column], where `at_once` trials begin at each step."""
    seen: list[list[np.ndarray]] = [[] for _ in requests]

    def take(index: int, _: object, readings: np.ndarray, __: object) -> None:
        seen[index].extend(readings)

    rows = (
        Row.of(i, each, Sampling(_TRIAL_TOKENS), scheduler.context, partial(take, i)) for i, each in enumerate(requests)
    )
    while (joining := list(islice(rows, at_once))) or not scheduler.is_idle:
        for row in joining:
            scheduler.add(row)
        scheduler.step()
    return np.array(seen)


class WatchingScheduler(VllmScheduler):
    """A token's top-k values are those of the step that drew it, and its other values come with the next step."""

    def __init__(
        self, process: VllmProcess, checkpoint: Checkpoint, width: int, projector: ProbeProjector, summarises: bool
    ) -> None:
        super().__init__(process, checkpoint, width)
        self.context -= 1  # the step that reads the last token draws one more
        self._projector, self._summarises = projector, summarises
        self._reads_prompt = projector.probe and Feature("topk", None, "prompt") in features_of(projector.probe)
        self._summaries: dict[Row, np.ndarray] = {}  # of each row's latest token
        self._preludes: dict[Row, Row] = {}  # by the row that each one comes before

    def abort(self, row: Row) -> None:
        if prelude := self._preludes.pop(row, None):
            self.abort(prelude)
        self._summaries.pop(row, None)
        super().abort(row)

    def step(self) -> Step:
        drawn, finished = super().step()
        return Step(drawn, {index: completion for index, completion in finished.items() if index >= 0})

    def _submit(self, row: Row, _: bool = False) -> None:
        """The top-k values of a prompt's last token take a request of their own, whose cache the row then reuses."""
        if not self._reads_prompt:
            return super()._submit(row, self._projector.reads_topk)
        *before, last = row.request.prompt_ids

        def begin(*_: object) -> None:
            self._summaries[row] = self._summaries[self._preludes.pop(row)]
            VllmScheduler._submit(self, row, True)

        self._preludes[row] = Row(
            -1, replace(row.request, prompt_ids=tuple(before), forced=last), row.sampling, 0, [], begin
        )
        return super()._submit(self._preludes[row], True)

    def _readings(self, row: Row, steps: list[Progress], lines: list[np.ndarray]) -> np.ndarray:
        values = np.concatenate(lines)
        if not self._summarises:
            return self._projector.assemble(values, None)
        summaries = np.vstack([self._summaries.get(row, np.zeros(_SUMMARY, np.float32)), values[:, -_SUMMARY:]])
        if self._projector.reads_topk:
            summaries[1:, CHOSEN_COLUMN] = [logprob for each in steps for logprob in each.logprobs]
        self._summaries[row] = summaries[-1]
        return self._projector.assemble(values[:, :-_SUMMARY], summaries[:-1])
