"""`--constrain`: the model replies freely, and its turn is then continued into the form that was asked for."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np

from probekit.data.thinking import format_of
from probekit.data.traces import Trace
from probekit.engines.chat import CachedChatClient, Turn, TurnRequest, turn_seed
from probekit.engines.client import Refused
from probekit.engines.constraints import OutputConstraint, forced
from probekit.engines.engine import Engine
from probekit.engines.interface import Request, Sampling
from probekit.engines.requests import GenerationConfig
from probekit.models.text import chat_messages, decode, encode, locate_tokens, render_prompt

Ids = tuple[int, ...]
_Pending = Mapping[int, tuple[Turn, Trace]]  # by their place among all the replies
_LONG_ANSWER = 256  # tokens, for the few answers that the constraint's own limit cuts short, such as a matrix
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
                if place < len(turn.constraints):
                    groups[f"{turn.constraints[place].lead} {turn.constraints[place].options}"].append(index)
            for indices in groups.values():
                continuation = _Continuation(self, turns[indices[0]].constraints[place])
                pending = {index: (turns[index], found[index]) for index in indices if continuation.fits(found[index])}
                for index, reply in continuation.apply(pending).items():
                    found[index] = reply
        return found


class _Continuation:
    """Taking replies on until they meet one constraint."""

    def __init__(self, client: CachedChatClient, constraint: OutputConstraint) -> None:
        self._client, self._constraint, self._sampling = client, constraint, client.generation.sampling
        self._tokenizer, self._context_length = client.checkpoint.tokenizer, client.checkpoint.context_length
        self._limit = 1 if constraint.options else constraint.limit
        if not constraint.is_boxed:  # a passage is no longer than a reply may be
            self._limit = min(self._limit, self._sampling.max_new_tokens)

    def fits(self, reply: Trace) -> bool:
        needed = len(reply.prompt_token_ids or ()) + len(self._constraint.lead) + self._limit
        return reply.id not in self._client.refused and needed < self._context_length

    def apply(self, pending: _Pending) -> dict[int, Trace]:
        constraint, values = self._constraint, dict[int, str]()
        replies = {index: reply for index, (_, reply) in pending.items()}
        unmet = {index: pending[index] for index in pending if not constraint.is_met(replies[index])}
        with suppress(Refused):  # by a server that takes no token ids
            if constraint.options:
                for index, shares in self._likelihoods(pending if constraint.statement else unmet).items():
                    replies[index] = replace(replies[index], extra=replies[index].extra | {"likelihoods": shares})
                    values[index] = f" {constraint.options[max(shares, key=shares.__getitem__)]}"
            else:
                values = self._written(unmet)
        if self._client.engine.is_remote:
            values |= self._structured({index: unmet[index] for index in unmet if index not in values})
        for index in unmet:
            if values.get(index, "").strip():
                replies[index] = self._extended(replies[index], values[index])
        return replies

    def _likelihoods(self, pending: _Pending) -> dict[int, dict[str, float]]:
        """As constrained decoding has them: wherever the options' tokens part, the model's odds among those tokens."""
        lead, words = self._constraint.lead, self._constraint.options
        start = len(encode(self._tokenizer, lead))
        counted = {word: label for label, word in words.items()} | dict(self._constraint.synonyms)
        labels = {spelt: label for word, label in counted.items() for spelt in (word, word.capitalize())}
        options = {word: tuple(encode(self._tokenizer, f"{lead} {word}")[start:]) for word in labels}
        forks, found = forks_of(tuple(options.values())), {}
        leads = [(turn, self._lead_in(reply)) for turn, reply in pending.values()]
        requests = [self._follow_up(*pair, *fork) for pair in leads for fork in forks.items()]
        drawn = iter(self._client.draw(requests, Sampling(1)))
        for index in pending:
            logprobs = {after: next(drawn).extra.get("logprobs") for after in forks}
            shares = option_shares(options, logprobs)
            if shares and _probability(tuple(options.values()), logprobs) >= self._constraint.least:
                found[index] = {label: sum(shares[w] for w in labels if labels[w] == label) for label in words}
        return found

    def _written(self, pending: _Pending) -> dict[int, str]:
        """An answer is the likeliest one. A passage is sampled like the reply."""
        requests = [self._follow_up(turn, self._lead_in(reply)) for turn, reply in pending.values()]
        if self._constraint.is_boxed:
            texts = self._answers(requests)
        else:
            closing = self._constraint.closing
            sampling = replace(self._sampling, max_new_tokens=self._limit, stop_at=(closing,))
            texts = [each.response.partition(closing)[0] for each in self._client.draw(requests, sampling)]
        return dict(zip(pending, texts, strict=True))

    def _answers(self, requests: Sequence[TurnRequest]) -> list[str]:
        """One whose box is still open at the limit is written again with more room. That counts only if it closes."""
        drawn = self._client.draw(requests, Sampling(self._limit, 0.0, stop_at=("\n",)))
        texts, limit = [each.response for each in drawn], min(_LONG_ANSWER, self._sampling.max_new_tokens)
        longer = {
            place: asked._replace(request=replace(asked.request, limit=limit))
            for place, (asked, reply) in enumerate(zip(requests, drawn, strict=True))
            if limit > self._limit and reply.finish_reason == "length" and _box_end(reply.response) is None
        }
        again = self._client.draw(list(longer.values()), Sampling(limit, 0.0, stop_at=("\n",)))
        for place, reply in zip(longer, again, strict=True):
            if _box_end(reply.response) is not None:
                texts[place] = reply.response
        return list(map(_boxed, texts))

    def _structured(self, pending: _Pending) -> dict[int, str]:
        """By the server's structured outputs, in a second turn. They give no likelihoods."""
        name, words = self._constraint.name, list(self._constraint.options.values())
        properties = {name: {"type": "string", **({"enum": words} if words else {})}}
        schema = {"type": "object", "properties": properties, "required": [name], "additionalProperties": False}

        def second_turn(turn: Turn, reply: Trace) -> TurnRequest:
            said, system = reply.reply or reply.thinking or "...", self._client.generation.chat(turn.problem).system
            history = [{"role": "user", "content": turn.message}, {"role": "assistant", "content": said}]
            chat = _ASK_AGAIN.format(name=name), system, history
            prompt = render_prompt(self._tokenizer, *chat)
            ids = tuple(encode(self._tokenizer, prompt))
            return self._after(turn, prompt, Request(ids, 0, chat_messages(*chat), schema=json.dumps(schema)))

        def value(reply: Trace) -> str:
            with suppress(ValueError, LookupError, TypeError):
                found = json.loads(reply.reply or "")[name]
                if isinstance(found, str) and (found in words or not words):
                    return found if self._constraint.is_boxed else f" {found}"
            return ""

        sampling = Sampling(max(self._constraint.limit, self._sampling.max_new_tokens), 0.0)
        drawn = self._client.draw([second_turn(*pair) for pair in pending.values()], sampling)
        return dict(zip(pending, map(value, drawn), strict=True))

    def _lead_in(self, reply: Trace) -> tuple[Ids, Ids]:
        """The tokens so far, and those of the lead."""
        said, separator = self._before_label(reply)
        lead = encode(self._tokenizer, separator + self._constraint.lead)
        return (*(reply.prompt_token_ids or ()), *said), tuple(lead)

    def _follow_up(self, turn: Turn, lead_in: tuple[Ids, Ids], after: Ids = (), candidates: Ids = ()) -> TurnRequest:
        """A reply that fills the context gives up its last tokens."""
        so_far, lead = lead_in
        lead += after
        ids = (*so_far[: self._context_length - self._limit - len(lead)], *lead)
        request = Request(ids, turn_seed(self._client.generation, turn) + 1, candidates=candidates)
        return self._after(turn, decode(self._tokenizer, ids), request)

    def _before_label(self, reply: Trace) -> tuple[list[int], str]:
        """The tokens that the lead follows, and the text between. After its own label, a model would only repeat it."""
        ids, statement = list(reply.response_token_ids or ()), self._constraint.statement
        if statement and self._constraint.is_met(reply):
            text, ranges = locate_tokens(self._tokenizer, ids)
            start = text.rfind(statement(reply.reply or "").strip())
            if start >= 0:  # a server's tokens need not spell its text
                kept = int((ranges[:, 1] <= start).sum())
                return ids[:kept], text[ranges[kept, 0] : start]
        return ids, _separator(reply)

    def _after(self, turn: Turn, prompt: str, request: Request) -> TurnRequest:
        return TurnRequest(replace(turn, role=f"{self._constraint.name} of {turn.role}"), prompt, request)

    def _extended(self, reply: Trace, value: str) -> Trace:
        constraint, separator = self._constraint, _separator(reply)
        ending = constraint.lead + value + constraint.closing
        ids = [*(reply.response_token_ids or ()), *encode(self._tokenizer, separator + ending)]
        response = reply.response + ("\n\n" if reply.reasoning else separator) + ending  # that field closes itself
        extra = {"was_cut_off": reply.cut_off, **reply.extra, "forced": [*forced(reply), constraint.name]}
        return replace(reply, response=response, response_token_ids=ids, finish_reason="stop", extra=extra)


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


def _probability(options: tuple[Ids, ...], logprobs: Mapping[Ids, Sequence[float | None] | None]) -> float:
    """That the model would say any option by itself. Tokens at which no options part are taken as certain."""
    totals = dict.fromkeys(options, 0.0)
    for start, tokens in forks_of(options).items():
        listed = dict(zip(tokens, logprobs[start] or (), strict=False))
        for ids in totals:
            if ids[: len(start)] == start and len(ids) > len(start):
                logprob = listed.get(ids[len(start)])
                totals[ids] += -np.inf if logprob is None else logprob
    return float(np.exp(list(totals.values())).sum())


def _separator(reply: Trace) -> str:
    """It closes a thinking span that was cut off."""
    if reply.reply is None:
        return format_of(reply.prompt or "", reply.response, reply.thinking_tags).closing
    return "\n\n"


def _boxed(text: str) -> str:
    """What lies in a box that was opened before this text. Braces that it leaves open are closed."""
    line = text.partition("\n")[0][: _box_end(text)]
    return line + "}" * (line.count("{") - line.count("}"))


def _box_end(text: str) -> int | None:
    """Where its first line closes that box."""
    depths = accumulate((character == "{") - (character == "}") for character in text.partition("\n")[0])
    return next((place for place, depth in enumerate(depths) if depth < 0), None)
