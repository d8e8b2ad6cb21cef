"""Letting a probe decide which solutions are worth verifying."""

from dataclasses import replace

from probekit.data.problems import Problem
from probekit.data.thinking import full_response
from probekit.data.traces import Trace
from probekit.generation.speaker import Speaker
from probekit.models.model import Model
from probekit.models.text import encode
from probekit.monitoring.replaying import read_whole
from probekit.monitoring.sensor import Sensor
from probekit.probing.saved import Probe


class Trust:
    """A solution is scored as a reply to the plain problem, since that is the kind of trace the probe learnt from."""

    def __init__(self, model: Model, probe: Probe, speaker: Speaker, threshold: float) -> None:
        self._model, self._speaker, self._threshold = model, speaker, threshold
        self._sensor = Sensor(replace(probe, _partial=None))
        self.scores: dict[str, float | None] = {}  # by the solution's id

    def __call__(self, problem: Problem, solution: Trace) -> bool:
        if solution.id not in self.scores:
            self.scores[solution.id] = self._score(problem, solution)
        score = self.scores[solution.id]
        return score is not None and score >= self._threshold

    def _score(self, problem: Problem, solution: Trace) -> float | None:
        model = self._model
        prompt, request = self._speaker.request(self._speaker.plain(problem))
        text = full_response(prompt, solution.response, solution.reasoning)
        tokens = solution.response_token_ids or encode(model.tokenizer, text)
        if len(request.prompt_ids) + len(tokens) > model.context:
            return None
        return read_whole(model, self._sensor, request, tokens, self._sensor.reads_topk).score
