"""The probe's gate: which of the loop's solutions need no verifying."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from probekit.core.cache import Cache, cache_key, code_digest
from probekit.data.grading.accuracy import are_right
from probekit.data.grading.grader import Grader
from probekit.data.problems import Problem
from probekit.data.thinking import full_response
from probekit.data.traces import Trace
from probekit.engines.chat import CachedChatClient
from probekit.inference.monitoring.observer import score_response
from probekit.inference.monitoring.score import SCORING_CODE
from probekit.inference.solving.results import Threshold
from probekit.inference.solving.stopping import choose_threshold
from probekit.models.model import Model
from probekit.models.text import encode, thinking_format
from probekit.papers.loop.dialogue import Attempt
from probekit.probes.saved import Probe

LIKE = "abstain"  # the rule with the same risk: that an accepted answer is wrong


class ProbeGate:
    """A solution is scored as a reply to the plain problem, since that is the kind of trace the probe learnt from."""

    def __init__(self, model: Model, probe: Probe, client: CachedChatClient, threshold: float, cache: Cache) -> None:
        self._model, self._client, self._cache = model, client, cache
        self._threshold: float | None = threshold  # None trusts nothing
        self._probe = replace(probe, running=None)
        self.scores: dict[str, float | None] = {}  # by the solution's id

    def __call__(self, problem: Problem, solution: Trace) -> bool:
        return self._reaches(problem, solution, self._threshold)

    def calibrate(self, attempts: Sequence[Attempt], grader: Grader, risk: float, delta: float) -> Threshold:
        """Take the threshold that keeps to the risk, from attempts with no gate on held-out problems.

        With a gate, an attempt is the same up to the first solution that it trusts. One that cannot be judged is wrong.
        """
        every = [solution for attempt in attempts for solution in attempt.solutions]
        is_right = {each.id: right for each, right in zip(every, are_right(every, grader), strict=True)}

        def losses_at(threshold: float) -> tuple[int, int]:
            reaching = ([s for s in each.solutions if self._reaches(each.problem, s, threshold)] for each in attempts)
            trusted = [solutions[0] for solutions in reaching if solutions]
            return sum(not is_right[solution.id] for solution in trusted), len(trusted)

        chosen = choose_threshold(LIKE, losses_at, risk, delta)
        self._threshold = chosen["value"]
        return chosen

    def score(self, problem: Problem, solution: Trace) -> float | None:
        if solution.id not in self.scores:
            self.scores[solution.id] = self._score(problem, solution)
        return self.scores[solution.id]

    def best(self, attempt: Attempt, grader: Grader) -> Attempt:
        """The same attempt, had its best-scored solution stood in place of its latest."""
        best = max(attempt.solutions, key=lambda each: self.score(attempt.problem, each) or 0, default=None)
        return replace(attempt, solution=best, answer=grader.answer(best) if best else None)

    def _reaches(self, problem: Problem, solution: Trace, threshold: float | None) -> bool:
        score = self.score(problem, solution)
        return score is not None and threshold is not None and score >= threshold

    def _score(self, problem: Problem, solution: Trace) -> float | None:
        model = self._model
        prompt, request = self._client.request(self._client.plain(problem))
        text = full_response(
            prompt, solution.response, solution.reasoning, request.thinking_tags, thinking_format(model.tokenizer)
        )
        tokens = solution.response_token_ids or encode(model.tokenizer, text)
        if len(request.prompt_ids) + len(tokens) > model.context_length:
            return None
        request = replace(request, question=problem.question)
        key = cache_key(scored_by=self._scorer, request=request, tokens=tokens)
        if self._cache.get_bytes(key) is None:
            self._cache.put(key, score_response(model, self._probe, request, tokens).score)
        score: float | None = self._cache.get(key)
        return score

    @cached_property
    def _scorer(self) -> str:
        model = [self._model.identity, self._model.tokenizer_fingerprint, self._model.checkpoint.stop_ids]
        return cache_key(
            code=code_digest(*SCORING_CODE, "engines"), model=model, probe=[self._probe.fingerprint, self._probe.recipe]
        )
