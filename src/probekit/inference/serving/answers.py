"""A request's responses as pieces of its choices: as they are drawn, or after a vote."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from probekit.data.grading.rules import read_answer
from probekit.data.traces import Trace
from probekit.engines.interface import Completion, TokenLogprobs
from probekit.inference.monitoring.tracker import FAR
from probekit.inference.serving.prompts import Prompt
from probekit.inference.serving.sampler import Sampler, Update
from probekit.inference.serving.service import ResponseSettings
from probekit.inference.solving.stopping import abstained, is_settled
from probekit.inference.solving.voting import Decision, Sample, Strategy, grouped
from probekit.probes.heads.parts import Located, StepHead

_COMPARING = ThreadPoolExecutor(4)  # apart from the threads that plain requests need
_COMPARE_SECONDS = 20
_REPORTED = ("budget_reached", "stopped_thinking", "discarded_tokens", *Located.__annotations__)  # where it has them


@dataclass(frozen=True)
class Piece:
    """What is new of one choice. Its last piece has a `finish_reason`."""

    index: int
    text: str
    token_ids: list[int]
    findings: dict[str, Any]  # the choice's `probekit` field
    finish_reason: str | None = None
    refusal: str | None = None
    spent: int = 0  # tokens, with those of any samples that were not chosen, and of answers that were discarded
    listed: Mapping[int, TokenLogprobs] = field(default_factory=dict)  # by position, from the prompt's start

    @property
    def is_finished(self) -> bool:
        return bool(self.finish_reason) and not self.findings["cut_off"]


@dataclass
class _Trimmer:
    """A reply's text up to the first stop string. What may turn out to begin one is held back."""

    stops: Sequence[str]
    keeps: bool  # the stop string itself
    shown: str = ""
    _held: str = ""
    _stopped: bool = False

    def add(self, text: str, last: bool) -> str:
        new = self._trimmed(text, last)
        self.shown += new
        return new

    def _trimmed(self, text: str, last: bool) -> str:
        text, self._held = "" if self._stopped else self._held + text, ""
        found = [(text.find(stop), text.find(stop) + len(stop)) for stop in self.stops if stop in text]
        if found:
            self._stopped = True
            return text[: min(found)[self.keeps]]
        sizes = (size for stop in self.stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        end = len(text) - (0 if last else max(sizes, default=0))
        self._held = text[end:]
        return text[:end]


class Answer:
    """`prompts` has one for each response."""

    def __init__(self, sampler: Sampler, settings: ResponseSettings, prompts: list[Prompt], keeps_stop: bool) -> None:
        self._sampler, self._settings, self._prompts, self._keeps_stop = sampler, settings, prompts, keeps_stop

    async def pieces(self, streamed: bool) -> AsyncGenerator[Piece, None]:
        if self._settings.strategy:
            yield await self._chosen(Strategy(self._settings.strategy, scored=True))
            return
        trimmers = [self._trimmer() for _ in self._prompts]
        async with aclosing(self._draw(range(len(trimmers)), streamed)) as updates:
            async for update in updates:
                yield self._piece(update, trimmers[update.sample])

    def _draw(self, samples: Iterable[int], streamed: bool = False) -> AsyncGenerator[Update, None]:
        prompts = [self._prompts[index] for index in samples]
        return self._sampler.sample(prompts, self._settings.generation.sampling, self._settings.cut, streamed)

    def _trimmer(self) -> _Trimmer:
        return _Trimmer(self._settings.generation.sampling.stop_at, self._keeps_stop)

    async def _chosen(self, strategy: Strategy) -> Piece:
        """As `solve` does it: all samples at once, or under `settle` one after another."""
        rule, most = self._settings.rule, self._settings.generation.samples
        pieces, samples = list[Piece](), list[Sample]()
        while True:
            wanted = range(len(pieces), len(pieces) + 1 if rule and rule.name == "settle" else most)
            async with aclosing(self._draw(wanted)) as updates:
                drawn = sorted([each async for each in updates], key=lambda update: update.sample)
            for update in drawn:
                piece, sample = await asyncio.to_thread(self._graded, update)
                pieces.append(piece)
                samples.append(sample)
            voters = await self._grouped(samples)
            decision = strategy(voters)
            if len(pieces) == most or (rule and is_settled(decision, strategy, rule.threshold, most)):
                return self._decided(pieces, voters, decision)

    def _trace(self, sample: int, text: str, ended: Completion) -> Trace:
        prompt, generation = self._prompts[sample], self._settings.generation
        extra = {"sampling": {"prefill": generation.prefill, "thinking_tags": list(generation.mode.tags)}}
        question = prompt.request.question
        return Trace("", "", question, text, prompt=prompt.text, finish_reason=ended.finish_reason, extra=extra)

    def _piece(self, update: Update, trimmer: _Trimmer) -> Piece:
        sample, tokens, ended = update.sample, update.tokens, update.completion
        if ended:  # a response that was cut short may have been read a little further
            tokens = [token for token in tokens if token["position"] < len(ended.token_ids)]
        text = trimmer.add("".join(token["text"] for token in tokens), bool(ended))
        ids = [token["token_id"] for token in tokens]
        if not ended:
            running: dict[str, Any] = {"score": tokens[-1]["score"], "far": tokens[-1]["far"]}
            running |= {name: cell for token in tokens for name, cell in token.items() if name in StepHead.fields}
            if self._sampler.probe.unit == "token":
                running["new_token_scores"] = [token["score"] for token in tokens]
            return Piece(sample, text, ids, running, spent=len(ids), listed=update.listed)
        ids += [] if ended.closing is None else [ended.closing]  # as in vLLM
        shown = self._trace(sample, trimmer.shown, ended)  # a stop string may take the closing tag away
        is_scored = shown.reply is not None or self._sampler.probe.scores_unfinished
        score = ended.extra.get("score") if is_scored else None
        findings = {"score": score, "far": FAR in ended.warnings, "cut_off": shown.cut_off}
        findings |= {"abandoned": True} if ended.extra.get("abandoned") else {}
        findings |= {name: ended.extra[name] for name in _REPORTED if name in ended.extra}
        spent = len(ids) + ended.extra.get("discarded_tokens", 0)
        return Piece(sample, text, ids, findings, ended.finish_reason, spent=spent, listed=update.listed)

    def _graded(self, update: Update) -> tuple[Piece, Sample]:
        """A whole response, and its answer."""
        rule, ended, piece = self._settings.rule, update.completion, self._piece(update, self._trimmer())
        assert ended
        trace = self._trace(0, "".join(token["text"] for token in update.tokens), ended)
        answer = read_answer(trace, rule.grader if rule else "auto") if piece.is_finished else None
        return piece, Sample(answer, None, False, len(ended.token_ids), piece.findings["score"])

    async def _grouped(self, samples: list[Sample]) -> list[Sample]:
        """An answer such as 9^9^9 takes many seconds to compare. In the end, only equal texts count together."""
        if self._settings.rule or self._settings.strategy != "best-of-n":
            with suppress(TimeoutError):
                return await asyncio.wait_for(
                    asyncio.wrap_future(_COMPARING.submit(grouped, samples)), _COMPARE_SECONDS
                )
        answers = [sample.answer for sample in samples]
        return [replace(each, group=answers.index(each.answer) if each.answer else None) for each in samples]

    def _decided(self, pieces: Sequence[Piece], samples: Sequence[Sample], decision: Decision) -> Piece:
        """Where there is no answer to vote on, the best score is given. Outside a rule, `best-of-n` needs no answer."""
        rule = self._settings.rule
        place = next((index for index, sample in enumerate(samples) if sample is decision.chosen), None)
        if place is None or (self._settings.strategy == "best-of-n" and not rule):
            place = max(range(len(pieces)), key=lambda i: (pieces[i].is_finished, samples[i].score or 0))
        group = samples[place].group
        backers = [sample for sample in samples if group is not None and sample.group == group]
        findings = {
            "answer": samples[place].answer,
            "agreement": len(backers) / len(samples),
            "assurance": sum(sample.score or 0 for sample in backers) / len(samples),
            "samples": [
                {"answer": sample.answer, **piece.findings} for sample, piece in zip(samples, pieces, strict=True)
            ],
            "abstained": False,
        } | ({"rule": {"name": rule.name, "threshold": rule.threshold, "risk": rule.risk}} if rule else {})
        spent = sum(piece.spent for piece in pieces)
        piece = replace(pieces[place], index=0, findings=pieces[place].findings | findings, spent=spent)
        if rule and rule.name == "abstain" and abstained(decision, rule.threshold, True).answer is None:
            why = f"No answer reached the calibrated threshold of {rule.threshold:g}."
            withheld = piece.findings | {"answer": None, "abstained": True}
            return replace(piece, text="", token_ids=[], findings=withheld, finish_reason="stop", refusal=why)
        return piece
