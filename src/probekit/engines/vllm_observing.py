"""An observer's projections inside vLLM, which sends the projected values with every token."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import CHOSEN_COLUMN, TOP_K
from probekit.engines.interface import CONFIDENCE, Observer, Request, Sampling, Step
from probekit.engines.plugin.messages import ProjectionHook, Setup
from probekit.engines.projector import Projector
from probekit.engines.replay import replay_response
from probekit.engines.scheduling import Recorder, SequenceState
from probekit.engines.vllm_process import VllmProcess
from probekit.engines.vllm_scheduler import News, VllmScheduler
from probekit.models.model import Model
from probekit.models.text import encode, render_prompt

_READABLE = ("topk", "mlp", "residual", "neurons")
_TOPK_COLUMNS = TOP_K + 2
_CHECK_TEXT = "A farmer packs 48 eggs into boxes of six, and sells five boxes. How many are left? Explain each step."
_CHECKS, _CHECK_TOKENS = 8, 3
_MOST_ERROR = 0.3  # of a column's spread. Rounding gives a few hundredths, and another module's values about 1
_PRELUDE = "\0prelude"  # no request has this name


class Reference(NamedTuple):
    """What our own copy of the model shows."""

    weights: dict[str, Any]
    projected: dict[Request, np.ndarray]  # each of these requests repeats one token after its prompt


class VllmHooks:
    """Our own copy of the model reads a few tokens, and is unloaded before vLLM starts. vLLM must then agree."""

    def __init__(self, model: Model, observer: Observer) -> None:
        unreadable = sorted({each.signal for each in observer.projections}.difference(_READABLE))
        if unreadable:
            raise ProbekitError(
                f"The probe reads {unreadable[0]}, which vLLM does not show. Train one without it, as with "
                "`probekit probe STORES --signals topk mlp --out DIR`, or leave --engine out."
            )
        self.model, self.observer, self.projector = model, observer, Projector(observer.projections)
        self.gives_topk = observer.confidences != "unused" or self.projector.reads_topk

    def serve(self, observer: Observer) -> bool:
        """Whether they give another observer all that it reads."""
        return (observer.settings, observer.confidences) == (self.observer.settings, self.observer.confidences)

    def start(self, launch: Callable[[Setup, dict[str, np.ndarray]], VllmProcess], setup: Setup) -> VllmProcess:
        hooks, tensors = list[ProjectionHook](), dict[str, np.ndarray]()
        for signal, layer, centre, matrix in self.projector.projections:
            if layer is not None:
                tensors |= {f"{len(hooks)}.centre": centre, f"{len(hooks)}.matrix": matrix}
                site = self.model.structure.hook_points[signal][layer]
                hooks.append(ProjectionHook(layer, list(site.paths), site.side))
        expected = self.reference.projected if self.projector.projections else {}
        setup = setup._replace(observed=True, gives_topk=self.gives_topk, layers=self.model.layers, hooks=tuple(hooks))
        process = launch(setup, tensors)
        try:
            if expected:
                self._require_agreement(process, expected)
        except BaseException:
            process.stop()
            raise
        return process

    @cached_property
    def reference(self) -> Reference:
        model, projected = self.model, {}
        weights = model.weight_settings
        start = encode(model.tokenizer, render_prompt(model.tokenizer, "What is left?", None))
        words = [token for token in encode(model.tokenizer, _CHECK_TEXT) if token not in model.stop_ids]
        for count in np.linspace(0, len(words) - 1, _CHECKS).astype(int).tolist():
            request = Request((*start, *words[:count]), 0, forced=words[count])
            response = [words[count]] * _CHECK_TOKENS
            projected[request] = replay_response(model, self.projector, request.prompt_ids, response, all_layers=True)
        model.unload()
        return Reference(weights, projected)

    def _require_agreement(self, process: VllmProcess, expected: dict[Request, np.ndarray]) -> None:
        """A GPU runs prompts, later tokens and a mixture in different ways, so each must agree by itself."""
        wanted, scheduler = np.stack(list(expected.values())), ObservingScheduler(process, len(expected), self)
        if scheduler.context_length < max(len(each.prompt_ids) for each in expected) + _CHECK_TOKENS:
            raise ProbekitError(
                f"vLLM's context is only {process.context_length} tokens. Raise max-model-len in --vllm-options."
            )
        found = np.stack([_recorded(scheduler, list(expected), at_once) for at_once in (len(expected), 1)])
        unknown_topk = np.full((wanted.shape[1], _TOPK_COLUMNS), np.nan)
        from_topk = np.isnan(self.projector.assemble(np.zeros_like(wanted[0]), unknown_topk)[0])
        errors = np.median(abs(found - wanted), 1)  # [round, step, column]; rounding may send a token to another expert
        errors[:, 0, from_topk] = 0  # a prompt's last token was not drawn
        if not self.gives_topk:
            errors[..., CONFIDENCE] = 0
        spreads = abs(wanted - np.median(wanted, (0, 1))).mean((0, 1))
        error = float(np.max(errors / spreads.clip(min=1e-12)))
        if not error <= _MOST_ERROR:
            raise ProbekitError(
                f"On trial tokens, the probe reads other values inside vLLM than in {self.model.name} itself: they "
                f"differ by {error:.0%} of their spread. Try --vllm-options enforce-eager, with no "
                "quantisation or parallelism; or leave --engine out."
            )


def _recorded(scheduler: VllmScheduler, requests: list[Request], at_once: int) -> np.ndarray:
    """[request, step, column], where `at_once` requests begin at each step."""
    recorders, sampling = [Recorder() for _ in requests], Sampling(_CHECK_TOKENS)
    waiting = zip(requests, recorders, strict=True)
    while True:
        for request, recorder in islice(waiting, at_once):
            scheduler.add(SequenceState("", request, sampling, scheduler.context_length, recorder))
        if scheduler.is_idle:
            return np.array([each.projected for each in recorders])
        scheduler.step()


class ObservingScheduler(VllmScheduler):
    """A token's top-k values are those of the step that drew it, and its other values come with the next step.

    So the top-k values of a prompt's last token take a request of their own, a prelude, whose cache is then reused.
    """

    def __init__(self, process: VllmProcess, width: int, hooks: VllmHooks) -> None:
        super().__init__(process, hooks.model.checkpoint, width)
        self.context_length -= 1  # the step that reads the last token draws one more
        self._hooks, self._projector = hooks, hooks.projector
        self._topk: dict[SequenceState, np.ndarray] = {}  # [token, column], up to each one's latest token
        self._preludes: dict[SequenceState, SequenceState] = {}  # by the sequence that each one comes before
        self._sequels: dict[SequenceState, SequenceState] = {}  # the reverse

    def abort(self, sequence: SequenceState) -> None:
        if sequence in self._preludes:
            self.abort(self._preludes.pop(sequence))
        self._sequels.pop(sequence, None)
        self._topk.pop(sequence, None)
        super().abort(sequence)

    def step(self) -> Step:
        step = super().step()
        step.finished.pop(_PRELUDE, None)
        return step

    def _submit(self, sequence: SequenceState, _: bool = False) -> None:
        if sequence.tokens or not self._hooks.observer.reads_prompt_logits:
            super()._submit(sequence, self._projector.reads_topk)
            return
        *before, last = sequence.request.prompt_ids
        request = replace(sequence.request, prompt_ids=tuple(before), forced=last, limit=1, top_logprobs=None)
        prelude = SequenceState(_PRELUDE, request, Sampling(1), self.context_length)
        self._preludes[sequence], self._sequels[prelude] = prelude, sequence
        super()._submit(prelude, True)

    def _advance(self, sequence: SequenceState, news: News) -> int:
        before = len(sequence.tokens)
        drawn = super()._advance(sequence, news)
        if sequence.is_overrun and sequence in self._topk:
            self._topk[sequence] = self._topk[sequence][: 1 + max(0, len(sequence.tokens) - before)]
        if sequence in self._sequels:
            sequel = self._sequels.pop(sequence)
            self._topk[sequel] = self._topk[self._preludes.pop(sequel)]
            super()._submit(sequel, True)
        return drawn

    def _projected(self, sequence: SequenceState, news: News) -> np.ndarray:
        values = np.concatenate([lines for _, lines in news])
        if not self._hooks.gives_topk:
            return self._projector.assemble(values, None)
        latest = self._topk.get(sequence, np.zeros((1, _TOPK_COLUMNS), np.float32))[-1]
        topk = np.vstack([latest, values[:, -_TOPK_COLUMNS:]])
        if self._projector.reads_topk:
            topk[1:, CHOSEN_COLUMN] = [logprob for progress, _ in news for logprob in progress.logprobs]
        self._topk[sequence] = topk
        return self._projector.assemble(values[:, :-_TOPK_COLUMNS], topk[:-1])
