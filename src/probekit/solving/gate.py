"""Letting a probe decide which solutions are worth verifying."""

from dataclasses import replace

from probekit.data.problems import Problem
from probekit.data.thinking import full_response
from probekit.data.traces import Trace
from probekit.generation.chat import CachedChatClient
from probekit.models.model import Model
from probekit.models.text import encode
from probekit.monitoring.projector import ProbeProjector
from probekit.monitoring.replay import read_whole
from probekit.probing.saved import Probe


class ProbeGate:
    """A solution is scored as a reply to the plain problem, since that is the kind of trace the probe learnt from."""

    def __init__(self, model: Model, probe: Probe, client: CachedChatClient, threshold: float) -> None:
        self._model, self._client, self._threshold = model, client, threshold
        self._projector = ProbeProjector(replace(probe, running=None))
        self.scores: dict[str, float | None] = {}  # by the solution's id

    def __call__(self, problem: Problem, solution: Trace) -> bool:
        if solution.id not in self.scores:
            self.scores[solution.id] = self._score(problem, solution)
        score = self.scores[solution.id]
        return score is not None and score >= self._threshold

    def _score(self, problem: Problem, solution: Trace) -> float | None:
        model = self._model
        prompt, request = self._client.request(self._client.plain(problem))
        text = full_response(prompt, solution.response, solution.reasoning)
        tokens = solution.response_token_ids or encode(model.tokenizer, text)
        if len(request.prompt_ids) + len(tokens) > model.context:
            return None
        return read_whole(model, self._projector, request, tokens, self._projector.reads_topk).score
