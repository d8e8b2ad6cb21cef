"""From problems to named requests, and from their completions to traces."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from probekit.data.problems import Problem, digest
from probekit.data.prompts import user_message
from probekit.data.traces import Trace
from probekit.errors import ProbekitError
from probekit.generation.interface import Completion, Generator, Request, Sampling
from probekit.models.text import chat_messages, decode, encode, render_prompt


@dataclass(frozen=True)
class Asking:
    """How each problem is put to the model."""

    sampling: Sampling
    samples: int
    seed: int
    system: str | None
    template: str | None


def sample_name(problem: Problem, sample: int) -> str:
    return f"{problem.problem_id}-{sample}"


class Requests:
    def __init__(self, generator: Generator, problems: Sequence[Problem], asking: Asking) -> None:
        self._seed = asking.seed
        self._checkpoint = checkpoint = generator.checkpoint
        self._prompts: dict[str, tuple[str, Request]] = {}
        for problem in problems:
            message = user_message(problem.question, asking.template)
            text = render_prompt(checkpoint.tokenizer, message, asking.system)
            ids = tuple(encode(checkpoint.tokenizer, text))
            if len(ids) >= checkpoint.context:
                raise ProbekitError(
                    f"The problem that begins {problem.question[:60]!r} is too long: {len(ids)} tokens leave no "
                    f"room to answer in the context of {checkpoint.name} ({checkpoint.context}). Remove or shorten it."
                )
            self._prompts[problem.problem_id] = text, Request(ids, 0, chat_messages(message, asking.system))
        self.settings: dict[str, Any] = {
            **asdict(asking.sampling),
            "seed": asking.seed,
            "system": asking.system,
            "prompt_template": asking.template,
            **generator.settings(),
            "config": digest(json.dumps(checkpoint.behaviour, sort_keys=True)),
            "chat_template": digest(str(checkpoint.tokenizer.chat_template)),
        }
        self.wanted = {sample_name(p, sample): (p, sample) for p in problems for sample in range(asking.samples)}

    def __getitem__(self, name: str) -> Request:
        request = self._prompts[self.wanted[name][0].problem_id][1]
        return replace(request, seed=int(digest("sample", self._seed, name), 16))

    def trace(self, name: str, completion: Completion) -> Trace:
        problem, sample = self.wanted[name]
        prompt, request = self._prompts[problem.problem_id]
        tokenizer = self._checkpoint.tokenizer
        settings = {"model": self._checkpoint.name, "revision": self._checkpoint.revision} | self.settings
        warnings = {"warnings": list(completion.warnings)} if completion.warnings else {}
        return Trace(
            id=name,
            problem_id=problem.problem_id,
            question=problem.question,
            response=decode(tokenizer, completion.token_ids) if completion.text is None else completion.text,
            answer=problem.answer,
            prompt=decode(tokenizer, completion.prompt_ids) if completion.prompt_ids else prompt,
            reasoning=completion.reasoning,
            prompt_token_ids=completion.prompt_ids or list(request.prompt_ids),
            response_token_ids=completion.token_ids,
            finish_reason=completion.finish_reason,
            choices=problem.choices,
            extra=problem.extra | {"sample": sample, "sampling": settings, **completion.extra} | warnings,
        )
