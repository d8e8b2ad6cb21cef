"""A model as the grader."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from probekit.core.digests import digest
from probekit.data.grading.grader import MODEL_LABELLED, Grader, Verdict
from probekit.data.grading.rules import read_answer
from probekit.data.problems import Problem
from probekit.data.prompts import PLACEHOLDER, Templates
from probekit.data.references import final_reference, is_missing
from probekit.data.traces import Trace
from probekit.data.verdicts import LabelParser
from probekit.engines.chat import Turn, TurnRequest, final_text
from probekit.engines.constrained import chat_client
from probekit.engines.constraints import likelihoods, verdict_constraint
from probekit.engines.engine import Engine
from probekit.engines.interface import Sampling
from probekit.engines.requests import GenerationConfig
from probekit.models.modes import ThinkingMode
from probekit.models.text import chat_messages

_VERDICT = LabelParser("verdict", {"yes": "yes", "correct": "yes", "no": "no", "incorrect": "no"})
_CONSTRAINT = verdict_constraint(_VERDICT, always_likelihoods=True)
_GREEDY = GenerationConfig(Sampling(2048, 0.0, 1.0), 1, 0, None, None, ThinkingMode("none"))  # greedy thinking loops
_VERDICT_LINES = ("Verdict: yes\n", "Verdict: no\n")  # an explanation after one would be most of the work
_MOST_ACCEPTED = 20


class JudgeGrader(Grader):
    """It sees the reply without its thinking. Its own replies are kept in `path`, so none is asked for twice."""

    batch_size = 256

    def __init__(self, engine: Engine, templates: Templates, path: Path, constrain: bool) -> None:
        self.engine, self._templates, self.name = engine, templates, engine.checkpoint.name
        stops = () if engine.is_remote else _VERDICT_LINES  # some servers drop the string that stopped them
        self._client = chat_client(
            engine, replace(_GREEDY, sampling=replace(_GREEDY.sampling, stop_at=stops)), path, constrain
        )
        self._constrained = ["constrained", _CONSTRAINT.least] if constrain else []

    @cached_property
    def identity(self) -> str:  # type: ignore[override]
        return digest(
            self.name, self.engine.fingerprint()["weights"], self._templates.texts["judge_answer"], *self._constrained
        )

    @property
    def notes(self) -> list[str]:
        return [f"The labels are {MODEL_LABELLED}{self.name}."]

    def answer(self, trace: Trace) -> str | None:
        return read_answer(trace)

    def verdicts(self, finished: Sequence[Trace]) -> list[Verdict]:
        turns = [self._turn(trace) for trace in finished if not is_missing(trace.answer)]
        drawn = self._client.draw(list(map(self._request, turns)), self._client.generation.sampling)
        replies = iter(self._client.constrain(turns, drawn))
        return [
            Verdict(None, "no reference answer", self.answer(trace))
            if is_missing(trace.answer)
            else self._verdict(trace, next(replies))
            for trace in finished
        ]

    def weight_bytes(self) -> int:
        return self.engine.memory([]).weights

    def unload(self) -> None:
        self.engine.unload()

    def _turn(self, trace: Trace) -> Turn:
        accepted = "\n".join(map(final_reference, trace.accepted[:_MOST_ACCEPTED]))
        reply = (trace.prefill.replace(PLACEHOLDER, trace.question) + (trace.reply or "")).strip() or "(none)"
        message = self._templates("judge_answer", question=trace.question, accepted=accepted, reply=reply)
        return Turn(Problem(trace.problem_id, trace.question, None), "judge", message, constraints=(_CONSTRAINT,))

    def _request(self, turn: Turn) -> TurnRequest:
        """A server that takes only messages gets those, and decides for itself whether the model thinks."""
        prompt, request = self._client.request(turn)
        return TurnRequest(turn, prompt, replace(request, messages=chat_messages(turn.message, None)))

    def _verdict(self, trace: Trace, reply: Trace) -> Verdict:
        verdict = _VERDICT.read(final_text(reply))
        outcome = {"yes": "right", "no": "wrong", None: "no verdict could be read"}[verdict]
        fields: dict[str, object] = {"labelled_by": self.name, "judge_reply": reply.response}
        if shares := likelihoods(reply):
            fields["judge_probability"] = shares["yes"]
        reason = f"{MODEL_LABELLED}{self.name}: {outcome}"
        return Verdict(verdict == "yes" if verdict else None, reason, self.answer(trace), fields)
