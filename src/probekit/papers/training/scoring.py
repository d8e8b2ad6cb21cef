"""What a reply is worth: by its reference, a reward model or a judge. Paper 2, §3.3 and appendix E."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.data.grading.accuracy import are_right
from probekit.data.grading.grader import Grader
from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.thinking import BLOCK
from probekit.data.traces import Trace
from probekit.data.verdicts import LabelParser, read_tagged
from probekit.engines.chat import CachedChatClient, Turn, final_text
from probekit.engines.constraints import verdict_constraint
from probekit.models.checkpoints import Checkpoint, Source
from probekit.models.devices import choose_device, choose_dtype, without_cudnn_attention
from probekit.models.fingerprints import files_digest
from probekit.models.options import ModelOptions
from probekit.models.text import encode, render_chat
from probekit.papers.training.rewards import Reward, combined_reward

_DIGITS = LabelParser("score", {digit: digit for digit in "12345"}, out_of="5")


class RewardModel:
    """A sequence classifier with one output."""

    def __init__(self, name: str, loading: ModelOptions) -> None:
        self._checkpoint, self._device = Checkpoint(name, None), choose_device(loading.device)
        self._dtype, config = choose_dtype(loading.dtype, self._device), self._checkpoint.config
        if config.num_labels != 1 or not any("SequenceClassification" in each for each in config.architectures or ()):
            raise ProbekitError(f"{name} is no sequence classifier with one output. Give such a --reward-model.")

    @cached_property
    def _network(self) -> Any:
        options = {"dtype": self._dtype, "device_map": self._device, "use_safetensors": True, "use_kernels": False}
        return Source(self._checkpoint.name).load(AutoModelForSequenceClassification, **options).eval()

    @property
    def weight_bytes(self) -> int:
        with torch.device("meta"):
            skeleton = AutoModelForSequenceClassification.from_config(self._checkpoint.config)
        return skeleton.num_parameters() * self._dtype.itemsize

    def fingerprint(self) -> str:
        checkpoint = self._checkpoint
        return digest(files_digest(checkpoint.weight_files), checkpoint.tokenizer.chat_template)

    def unload(self) -> None:
        vars(self).pop("_network", None)

    @torch.inference_mode()
    def __call__(self, question: str, reply: str) -> float | None:
        """None if the two do not fit in its context."""
        tokenizer = self._checkpoint.tokenizer
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            ids = encode(tokenizer, render_chat(tokenizer, messages, replied=True))
        else:
            ids = tokenizer.encode(question, reply, verbose=False)
        if len(ids) > self._checkpoint.context_length:
            return None
        with without_cudnn_attention():
            return float(self._network(torch.tensor([ids], device=self._device)).logits[0, 0])


@dataclass(frozen=True)
class Scorer:
    """A problem with a reference is scored by that. What cannot be scored gets the lowest score."""

    templates: Templates
    grader: Grader
    judge: CachedChatClient | None = None
    reward_model: RewardModel | None = None
    fine_weight: float = 0.0

    def __call__(self, problems: Sequence[Problem], replies: Sequence[Trace]) -> list[Reward]:
        pairs = list(zip(problems, replies, strict=True))
        scores = iter(self._open_ended([pair for pair in pairs if not pair[0].answer]))
        answers = [
            Reward(float(bool(right)), right is not None) if problem.answer else next(scores)
            for problem, right in zip(problems, are_right(replies, self.grader), strict=True)
        ]
        if not self.fine_weight:
            return answers
        blocks, thoughts = self._judged("score_metacognition", pairs), self._judged("score_thinking", pairs)
        return [
            Reward(
                combined_reward(answer.value, [notes or 1, thinking or 1], self.fine_weight),
                bool(answer.scored and notes and thinking),
            )
            for answer, notes, thinking in zip(answers, blocks, thoughts, strict=True)
        ]

    def _open_ended(self, pairs: Sequence[tuple[Problem, Trace]]) -> list[Reward]:
        if not self.reward_model:
            return [Reward(float(score or 1), score is not None) for score in self._judged("score_answer", pairs)]
        scores = [self.reward_model(problem.question, reply.reply or "") for problem, reply in pairs]
        lowest = min((score for score in scores if score is not None), default=0.0)  # its scale has no end
        return [Reward(lowest, False) if score is None else Reward(score) for score in scores]

    def _judged(self, template: str, pairs: Sequence[tuple[Problem, Trace]]) -> list[int | None]:
        if not self.judge:
            return [None] * len(pairs)
        turns = []
        for problem, reply in pairs:
            begun = (reply.prompt or "")[-30:]  # a thinking mode may have opened the block
            notes = read_tagged(begun + reply.response, BLOCK)
            parts = {"reply": reply.reply, "block": notes, "thinking": reply.thinking}
            values = {name: text or "(none)" for name, text in parts.items()}
            message = self.templates(template, question=problem.question, **values)
            turns.append(Turn(replace(problem, extra={}), template, message))  # without its system message or tools
        digits = (_DIGITS.read(final_text(verdict)) for verdict in self.judge.ask(turns, verdict_constraint(_DIGITS)))
        return [int(digit) if digit else None for digit in digits]
