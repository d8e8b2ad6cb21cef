"""`--constrain`: the model replies freely, and its turn is then continued into the form that was asked for."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from probekit.data.thinking import format_of
from probekit.data.traces import Trace
from probekit.engines.chat import CachedChatClient, Turn, turn_seed
from probekit.engines.client import Refused
from probekit.engines.constraints import OutputConstraint, forced
from probekit.engines.engine import Engine
from probekit.engines.interface import Request, Sampling
from probekit.engines.requests import GenerationConfig
from probekit.models.text import chat_messages, decode, encode, render_prompt

Ids = tuple[int, ...]
_Pending = tuple[Turn, Trace]
_ASK_AGAIN = "Now give your {name} alone, as JSON."


def chat_client(engine: Engine, generation: GenerationConfig, path: Path, constrain: bool) -> CachedChatClient:
    return (ConstrainedChatClient if constrain else CachedChatClient)(engine, generation, path)


class ConstrainedChatClient(CachedChatClient):
    """A reply that has its form keeps its text. Any other gains the form at its end, and then counts as finished.

    What is stored is the free reply and each continuation, so runs with and without the constraint share replies.
    """

    def constrain(self, turns: Sequence[Turn], replies: Sequence[Trace]) -> list[Trace]:
        found = list(replies)
        for place in range(max((len(turn.constraints) for turn in turns), default=0)):
            groups: dict[str, list[int]] = defaultdict(list)
            for index, turn in enumerate(turns):
                if place < len(turn.constraints) and self._has_room(found[index], turn.constraints[place]):
                    groups[f"{turn.constraints[place].lead} {turn.constraints[place].options}"].append(index)
            for indices in groups.values():
                pending = [(turns[index], found[index]) for index in indices]
                for index, reply in zip(indices, self._apply(pending[0][0].constraints[place], pending), strict=True):
                    found[index] = reply
        return found

    def _apply(self, constraint: OutputConstraint, pending: Sequence[_Pending]) -> list[Trace]:
        replies, values = [reply for _, reply in pending], dict[int, str]()
        unmet = [index for index, reply in enumerate(replies) if not constraint.is_met(reply)]
        with suppress(Refused):  # by a server that takes no token ids
            if constraint.options:
                for index, shares in enumerate(self._likelihoods(constraint, pending)):
                    if shares:
                        replies[index] = replace(replies[index], extra=replies[index].extra | {"likelihoods": shares})
                        values[index] = f" {constraint.options[max(shares, key=shares.__getitem__)]}"
            else:
                values = dict(zip(unmet, self._written(constraint, [pending[index] for index in unmet]), strict=True))
        if self.engine.is_remote and (left := [each for each in unmet if each not in values]):
            values |= zip(left, self._structured(constraint, [pending[index] for index in left]), strict=True)
        for index in unmet:
            if values.get(index, "").strip():
                replies[index] = self._extended(replies[index], constraint, values[index])
        return replies

    def _likelihoods(self, constraint: OutputConstraint, pending: Sequence[_Pending]) -> list[dict[str, float] | None]:
        """As constrained decoding has them: wherever the options' tokens part, the model's odds among those tokens."""
        tokenizer = self.checkpoint.tokenizer
        lead = len(encode(tokenizer, constraint.lead))
        labels = {spelt: label for label, word in constraint.options.items() for spelt in (word, word.capitalize())}
        options = {word: tuple(encode(tokenizer, f"{constraint.lead} {word}")[lead:]) for word in labels}
        forks = forks_of(tuple(options.values()))
        asked = [
            self._follow_up(turn, reply, constraint, after, candidates=tokens)
            for turn, reply in pending
            for after, tokens in forks.items()
        ]
        drawn = iter(self.draw(asked, Sampling(1)))
        found = [option_shares(options, {after: next(drawn).extra.get("logprobs") for after in forks}) for _ in pending]
        return [
            shares
            and {label: sum(shares[word] for word in labels if labels[word] == label) for label in constraint.options}
            for shares in found
        ]

    def _written(self, constraint: OutputConstraint, pending: Sequence[_Pending]) -> list[str]:
        """An answer is the likeliest one. A passage is sampled like the reply."""
        is_boxed = constraint.is_boxed
        sampling = Sampling(constraint.limit, 0.0) if is_boxed else self.generation.sampling
        sampling = replace(
            sampling, max_new_tokens=self._limit(constraint), stop_at=("\n" if is_boxed else constraint.closing,)
        )
        drawn = self.draw([self._follow_up(turn, reply, constraint) for turn, reply in pending], sampling)
        return [_boxed(each.response) if is_boxed else each.response.partition(constraint.closing)[0] for each in drawn]

    def _structured(self, constraint: OutputConstraint, pending: Sequence[_Pending]) -> list[str]:
        """By the server's structured outputs, in a second turn. They give no likelihoods."""
        words, tokenizer = list(constraint.options.values()), self.checkpoint.tokenizer
        properties = {constraint.name: {"type": "string", **({"enum": words} if words else {})}}
        schema = {
            "type": "object",
            "properties": properties,
            "required": [constraint.name],
            "additionalProperties": False,
        }
        asked, message = [], _ASK_AGAIN.format(name=constraint.name)
        for turn, reply in pending:
            said, system = reply.reply or reply.thinking or "...", self.generation.chat(turn.problem).system
            history = [{"role": "user", "content": turn.message}, {"role": "assistant", "content": said}]
            prompt, messages = (
                render_prompt(tokenizer, message, system, history),
                chat_messages(message, system, history),
            )
            request = Request(tuple(encode(tokenizer, prompt)), 0, messages, schema=json.dumps(schema))
            asked.append((replace(turn, role=f"{constraint.name} of {turn.role}"), prompt, request))

        def value(reply: Trace) -> str:
            with suppress(ValueError, LookupError, TypeError):
                if isinstance(found := json.loads(reply.reply or "")[constraint.name], str) and (
                    found in words or not words
                ):
                    return found if constraint.is_boxed else f" {found}"
            return ""

        return list(
            map(value, self.draw(asked, Sampling(max(constraint.limit, self.generation.sampling.max_new_tokens), 0.0)))
        )

    def _follow_up(
        self, turn: Turn, reply: Trace, constraint: OutputConstraint, after: Ids = (), candidates: Ids = ()
    ) -> tuple[Turn, str, Request]:
        """A reply that fills the context gives up its last tokens."""
        tokenizer = self.checkpoint.tokenizer
        lead = (*encode(tokenizer, _separator(reply) + constraint.lead), *after)
        so_far = (*(reply.prompt_token_ids or ()), *(reply.response_token_ids or ()))
        ids = (*so_far[: self.checkpoint.context - self._limit(constraint) - len(lead)], *lead)
        request = Request(ids, turn_seed(self.generation, turn) + 1, candidates=candidates)
        return replace(turn, role=f"{constraint.name} of {turn.role}"), decode(tokenizer, ids), request

    def _extended(self, reply: Trace, constraint: OutputConstraint, value: str) -> Trace:
        ending, separator = constraint.lead + value + constraint.closing, _separator(reply)
        ids = [*(reply.response_token_ids or ()), *encode(self.checkpoint.tokenizer, separator + ending)]
        response = reply.response + ("\n\n" if reply.reasoning else separator) + ending  # that field closes itself
        extra: dict[str, Any] = (
            {"was_cut_off": reply.cut_off} | reply.extra | {"forced": [*forced(reply), constraint.name]}
        )
        return replace(reply, response=response, response_token_ids=ids, finish_reason="stop", extra=extra)

    def _has_room(self, reply: Trace, constraint: OutputConstraint) -> bool:
        needed = len(reply.prompt_token_ids or ()) + len(constraint.lead) + self._limit(constraint)
        return reply.id not in self.refused and needed < self.checkpoint.context

    def _limit(self, constraint: OutputConstraint) -> int:
        """A passage is no longer than a reply may be."""
        if constraint.options:
            return 1
        return (
            constraint.limit if constraint.is_boxed else min(constraint.limit, self.generation.sampling.max_new_tokens)
        )


@cache
def forks_of(options: tuple[Ids, ...]) -> dict[Ids, Ids]:
    """By each start that several options share, the tokens with which they go on, if those differ."""
    following: dict[Ids, set[int]] = defaultdict(set)
    for ids in options:
        for place, token in enumerate(ids):
            following[ids[:place]].add(token)
    return {start: tuple(sorted(tokens)) for start, tokens in following.items() if len(tokens) > 1}


def option_shares(
    options: Mapping[str, Ids], logprobs: Mapping[Ids, Sequence[float | None] | None]
) -> dict[str, float] | None:
    """From the log-probabilities at each fork. A token that a server does not list counts as impossible."""
    shares = dict.fromkeys(options, 1.0)
    for start, tokens in forks_of(tuple(options.values())).items():
        values = np.array(logprobs[start] or [None] * len(tokens), dtype=float)
        odds = np.zeros(len(tokens)) if np.isnan(values).all() else np.nan_to_num(np.exp(values - np.nanmax(values)))
        for label, ids in options.items():
            if ids[: len(start)] == start and len(ids) > len(start):
                shares[label] *= float(odds[tokens.index(ids[len(start)])] / max(odds.sum(), 1))
    total = sum(shares.values())
    return {label: share / total for label, share in shares.items()} if total else None


def _separator(reply: Trace) -> str:
    """It closes a thinking span that was cut off."""
    if reply.reply is None:
        return format_of(reply.prompt or "", reply.response, reply.thinking_tags).closing
    return "\n\n"


def _boxed(text: str) -> str:
    """What lies in a box that was opened before this text. Braces that it leaves open are closed."""
    depth = 0
    for place, character in enumerate(line := text.partition("\n")[0]):
        if (depth := depth + (character == "{") - (character == "}")) < 0:
            return line[:place]
    return line + "}" * depth
