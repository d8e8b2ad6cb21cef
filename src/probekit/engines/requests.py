"""From problems to named requests, and from their completions to traces."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.data.columns import is_chat
from probekit.data.grading.answers import answer_lead
from probekit.data.problems import Problem
from probekit.data.prompts import PLACEHOLDER, Chat, Templates, chat_for, fill_columns
from probekit.data.thinking import BLOCK
from probekit.data.traces import Trace
from probekit.engines.engine import Engine
from probekit.engines.interface import Completion, Request, Sampling
from probekit.engines.options import ReplyOptions, SamplingOptions
from probekit.models.checkpoints import Checkpoint
from probekit.models.fingerprints import chat_template_setting
from probekit.models.modes import ThinkingMode, begun, chosen_priority
from probekit.models.text import decode, encode, thinking_format
from probekit.store.migrations.samples import is_old_server_prompt, upgraded_settings
from probekit.store.settings import differences

# These are recorded only if given, so that earlier files resume.
OPTIONAL_SETTINGS = ("prefill", "stop_at", "thinking_tags", "thinking_budget")
_MOST_EXPLAINED = 10


@dataclass(frozen=True)
class GenerationConfig:
    """How each problem is put to the model."""

    sampling: Sampling
    samples: int
    seed: int
    system: str | None
    template: str | None
    mode: ThinkingMode = ThinkingMode()
    prefill: str = ""

    @classmethod
    def of(cls, options: SamplingOptions, reply: ReplyOptions = ReplyOptions()) -> Self:
        stops = tuple(text.replace(r"\n", "\n") for text in reply.stop_at or ())  # the real one is hard to type
        given, tags = options.mode, options.mode.marks.thinking_tags or ()
        sampling = Sampling(
            options.max_new_tokens, options.temperature, options.top_p, options.top_k, stops, given.thinking_budget
        )
        mode = ThinkingMode.of(given.thinking, given.priority, Templates(given.templates), tags)
        system, template = options.prompting.system, options.prompting.prompt_template
        return cls(sampling, options.samples, options.seed, system, template, mode, reply.prefill or "")

    def chat(self, problem: Problem, open_ended: bool = False) -> Chat:
        """What the model is given. An `open_ended` problem is by default asked for no boxed answer."""
        if is_chat(problem.extra.get("history")) or problem.extra.get("tool_turns"):
            raise ProbekitError(
                f"The problem that begins {problem.question[:60]!r} ends a longer chat, and probekit samples "
                "replies to single messages. Put what it needs into one message, or sample elsewhere and `extract`."
            )
        template = self.template or (PLACEHOLDER if open_ended else None)
        return chat_for(problem.question, problem.extra, self.system, template)

    def request(self, tokenizer: Any, problem: Problem | str, **parts: Any) -> tuple[str, Request]:
        """The rendered prompt too. A prefill is part of that, since a response holds only what was drawn.

        `parts` are further fields of its `Chat`.
        """
        if self.sampling.thinking_budget and not thinking_format(tokenizer, self.mode.tags):
            raise ProbekitError(
                "--thinking-budget needs a model that thinks, and this one has no thinking tags that probekit knows. "
                "Name them with --thinking-tags, or leave the budget out."
            )
        problem = Problem("", problem, None) if isinstance(problem, str) else problem
        chat = self.chat(problem)
        text, request = mode_request(self.mode, tokenizer, chat._replace(**parts))
        request = replace(request, question=problem.question, choices=problem.choices)
        if not self.prefill:
            return text, request
        text = begun(tokenizer, text, fill_columns(self.prefill, problem.question, problem.extra), self.mode.tags)
        ids = tuple(encode(tokenizer, text))
        return text, replace(request, prompt_ids=ids, messages=(), lead=answer_lead(self.prefill))


def mode_request(mode: ThinkingMode, tokenizer: Any, chat: Chat, start: str = "") -> tuple[str, Request]:
    prompt, messages = mode.render(tokenizer, chat, start)
    return prompt, Request(tuple(encode(tokenizer, prompt)), 0, messages, thinking_tags=mode.tags)


def sample_name(problem: Problem, sample: int) -> str:
    return f"{problem.problem_id}-{sample}"


def name_refusals(refused: Sequence[tuple[Problem, str]]) -> str:
    """From each refused request's problem, and the reason."""
    reasons = {problem.problem_id: f"{problem.question[:60]!r}: {why}" for problem, why in refused}
    names = list(reasons)
    lines = [f"  {name} {reasons[name]}" for name in names[:_MOST_EXPLAINED]]
    lines += [f"  and {' '.join(names[_MOST_EXPLAINED:])}"] if names[_MOST_EXPLAINED:] else []
    count = f"{len(refused)} request(s), for {len(names)} problem(s), were refused."
    return "\n".join([f"{count} Run the command again to try them again, or remove these problems:", *lines])


class Requests:
    def __init__(self, engine: Engine, problems: Sequence[Problem], generation: GenerationConfig) -> None:
        if generation.sampling.thinking_budget and engine.is_remote:
            raise ProbekitError(
                "A thinking budget, your own or that of the probe's traces, cannot be kept on a server. Leave --server "
                "out, to use our own sampler or --engine vllm; or sample there with no budget, and use `score`."
            )
        self._seed = generation.seed
        self._checkpoint = checkpoint = engine.checkpoint
        self._prompts: dict[str, tuple[str, Request]] = {}
        for problem in problems:
            text, request = generation.request(checkpoint.tokenizer, problem)
            ids = request.prompt_ids
            if len(ids) >= checkpoint.context_length:
                raise ProbekitError(
                    f"The problem that begins {problem.question[:60]!r} is too long: {len(ids)} tokens leave no "
                    f"room to answer in the context of {checkpoint.name} ({checkpoint.context_length}). "
                    "Remove or shorten it."
                )
            self._prompts[problem.problem_id] = text, request
        self.settings = sampling_settings(engine, generation)
        self.wanted = {sample_name(p, sample): (p, sample) for p in problems for sample in range(generation.samples)}

    def __getitem__(self, name: str) -> Request:
        request = self._prompts[self.wanted[name][0].problem_id][1]
        return replace(request, seed=int(digest("sample", self._seed, name), 16))

    def prompt_tokens(self, name: str) -> int:
        return len(self._prompts[self.wanted[name][0].problem_id][1].prompt_ids)

    def trace(self, name: str, completion: Completion) -> Trace:
        problem, sample = self.wanted[name]
        prompt, request = self._prompts[problem.problem_id]
        if completion.prompt_ids not in (None, list(request.prompt_ids)):  # so the ids do not show what was asked for
            completion = replace(completion, extra={**completion.extra, "prompt_digest": digest(*request.prompt_ids)})
        return to_trace(name, problem, prompt, request, completion, self._checkpoint, self.settings, sample=sample)

    def has_prompt(self, record: Mapping[str, Any]) -> bool:
        """Whether a stored trace was drawn for the very prompt that its problem has now."""
        _, request = self._prompts[self.wanted[record["id"]][0].problem_id]
        if "prompt_digest" in record:
            return record["prompt_digest"] == digest(*request.prompt_ids)
        is_same = record.get("prompt_token_ids") == list(request.prompt_ids)
        return is_same or is_old_server_prompt(record, request.question, request.messages)


def sampling_settings(engine: Engine, generation: GenerationConfig) -> dict[str, Any]:
    """All that decides the samples, but for the weights."""
    checkpoint, sampling = engine.checkpoint, generation.sampling
    optional = generation.prefill, list(sampling.stop_at), list(generation.mode.tags), sampling.thinking_budget
    return {
        **{name: value for name, value in asdict(sampling).items() if name not in OPTIONAL_SETTINGS},
        **{name: value for name, value in zip(OPTIONAL_SETTINGS, optional, strict=True) if value},
        "seed": generation.seed,
        "system": generation.system,
        "prompt_template": generation.template,
        "thinking": generation.mode.name,
        "thinking_text": generation.mode.text,
        **engine.settings(),
        **{name: digest(json.dumps(config, sort_keys=True)) for name, config in checkpoint.config_settings.items()},
        **chat_template_setting(checkpoint.tokenizer),
    }


def checkpoint_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """What decides where a response ends, and how it is spelt."""
    return {
        "stop_token_ids": sorted(checkpoint.stop_ids),
        "context": checkpoint.context_length,
        "tokenizer": checkpoint.vocabulary_digest,
    }


def changed_since(record: Mapping[str, Any], settings: Mapping[str, Any], also: Iterable[str] = ()) -> str:
    """How a trace's settings differ from these, for a message. Those in `also` count if only the trace has them."""
    return differences(upgraded_settings(record, settings), settings, [*settings, *also])


def to_trace(
    name: str,
    problem: Problem,
    prompt: str,
    request: Request,
    completion: Completion,
    checkpoint: Checkpoint,
    settings: Mapping[str, Any],
    **fields: Any,
) -> Trace:
    tokenizer = checkpoint.tokenizer
    sampling = {"model": checkpoint.name, "revision": checkpoint.revision, **settings}
    response = decode(tokenizer, completion.token_ids) if completion.text is None else completion.text
    if settings["thinking"] == "metacognition" and f"<{BLOCK}>" in prompt[-40:]:
        fields["chosen_priority"] = chosen_priority(f"{completion.reasoning or ''}{response}")
    return Trace(
        id=name,
        problem_id=problem.problem_id,
        question=problem.question,
        response=response,
        answer=problem.answer,
        prompt=decode(tokenizer, completion.prompt_ids) if completion.prompt_ids else prompt,
        reasoning=completion.reasoning,
        prompt_token_ids=completion.prompt_ids or list(request.prompt_ids),
        response_token_ids=completion.token_ids,
        finish_reason=completion.finish_reason,
        choices=problem.choices,
        extra=problem.extra | fields | {"sampling": sampling} | completion.fields,
    )
