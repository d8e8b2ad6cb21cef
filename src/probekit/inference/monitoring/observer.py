"""A probe as an engine's observer: completions carry their scores, and a score may cut a response short."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from probekit.core.cache import cache_key
from probekit.core.digests import digest
from probekit.engines.interface import Request, Sampling, SignalProjection
from probekit.engines.projector import Projector
from probekit.engines.replay import replay_response
from probekit.inference.monitoring.checks import require_running_score
from probekit.inference.monitoring.tracker import EarlyStop, ScoreTracker, Token
from probekit.models.checkpoints import Checkpoint
from probekit.models.model import Model
from probekit.probes.saved import Probe
from probekit.store.layout import ANSWER_RULE, Feature
from probekit.store.migrations.identities import with_earlier
from probekit.store.migrations.scores import earlier_probe_digest


class ProbeObserver:
    """With no probe, completions carry only their confidences. `on_token` is given a response's name and each token."""

    def __init__(
        self,
        probe: Probe | None,
        checkpoint: Checkpoint,
        cut: EarlyStop | None = None,
        on_token: Callable[[str, Token], None] | None = None,
        confidences: Literal["unused", "wanted", "required"] = "wanted",
    ) -> None:
        if probe and cut and cut.rule == "abandon":
            require_running_score(probe, f"--stop {cut.rule}")
        self._probe, self._cut, self._checkpoint, self._on_token = probe, cut, checkpoint, on_token
        self.projections, self.settings, self.confidences = projections_of(probe), probe_settings(probe), confidences
        self.reads_prompt_logits = bool(probe and Feature("topk", None, "prompt") in probe.features)
        self.is_live, self.may_stop = bool(on_token), bool(cut)
        if cut and cut.rule == "think":
            self.settings |= {"stop": cut.rule}

    def watch(self, name: str, request: Request, sampling: Sampling) -> ScoreTracker:
        on_token = self._on_token and partial(self._on_token, name)
        return ScoreTracker(self._probe, self._checkpoint, request, on_token, self._cut)


def projections_of(probe: Probe | None) -> list[SignalProjection]:
    projections = probe.projections if probe else []
    return [SignalProjection(each.feature.signal, each.feature.layer, each.centre, each.matrix) for each in projections]


def score_response(model: Model, probe: Probe | None, request: Request, tokens: Sequence[int]) -> ScoreTracker:
    """The scores of a finished response, from one pass over it."""
    tracker, projector = ScoreTracker(probe, model.checkpoint, request), Projector(projections_of(probe))
    tracker.take(tokens, replay_response(model, projector, request.prompt_ids, tokens, projector.reads_topk), True)
    return tracker


def probe_settings(probe: Probe | None) -> dict[str, Any]:
    """What tells the scores of one probe from another's."""
    if probe is None:
        return {"probe": None, "calibration": None}
    reads_answer = any(feature.pool == "answer" for feature in probe.features)
    answer_rules = reads_answer and ANSWER_RULE
    spans = [probe.recipe["first_tokens"], probe.scores_unfinished, answer_rules]
    current = cache_key(probe=probe.fingerprint, spans=spans)
    # A file that holds only the earlier digest was scored on another span of the answer.
    earlier = current if reads_answer else earlier_probe_digest(probe.tensors())
    calibration = probe.running and digest(probe.running.prior, probe.running.calibration.tobytes().hex())
    return with_earlier("probe", current, earlier) | {"calibration": calibration}
