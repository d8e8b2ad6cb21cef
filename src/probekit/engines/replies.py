"""From a server's reply to a completion, with a warning for whatever may not be exact."""

from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import TOP_K
from probekit.data.thinking import full_response
from probekit.engines.client import Filtered
from probekit.engines.interface import Completion, Request
from probekit.models.checkpoints import Checkpoint
from probekit.models.text import decode, encode, spellings, thinking_format

RETOKENISED = "the server gave no token ids, so the text was tokenised again and its ids may differ from those drawn"
OTHER_PROMPT = "the server rendered the prompt to another length than the model's own chat template does"


def read_reply(
    checkpoint: Checkpoint, request: Request, chat: bool, warnings: tuple[str, ...], reply: Any
) -> Completion:
    """A reply of the wrong shape raises one of Python's own errors."""
    tokenizer, choice = checkpoint.tokenizer, reply["choices"][0]
    finish = _finish_reason(choice)
    if not finish:
        raise ValueError("the response has no finish_reason")
    if request.candidates:
        return Completion([], finish, extra={"logprobs": _candidate_logprobs(checkpoint, request.candidates, choice)})
    message = choice["message"] if chat else {"content": choice["text"]}
    text, reasoning = message.get("content") or "", message.get("reasoning") or message.get("reasoning_content")
    if not isinstance(text, str) or not isinstance(reasoning or "", str):
        raise TypeError("the response is not text")

    prompt_ids = _ids(checkpoint, reply.get("prompt_token_ids")) if chat else None
    usage = reply.get("usage") or {}
    if chat and not prompt_ids and usage.get("prompt_tokens") not in (None, 0, len(request.prompt_ids)):
        warnings += (OTHER_PROMPT,)
    ids = _ids(checkpoint, choice.get("token_ids") or _ids_in_logprobs(choice, usage))
    exact = ids is not None
    if ids is not None:
        _require_same_text(checkpoint, ids, text, reasoning or "")
    else:
        prompt = decode(tokenizer, prompt_ids or request.prompt_ids)
        ids = encode(
            tokenizer, full_response(prompt, text, reasoning, request.thinking_tags, thinking_format(tokenizer))
        )
        warnings += (RETOKENISED,)
    if finish == "stop" and ids and ids[-1] in checkpoint.stop_ids:
        text, ids = text.removesuffix(decode(tokenizer, ids[-1:])), ids[:-1]
    return Completion(ids, finish, None if exact and not reasoning else text, reasoning or None, prompt_ids, warnings)


class StreamChunk(NamedTuple):
    """Part of a streamed response."""

    token_ids: list[int]  # without an end-of-sequence token
    confidences: list[float]  # NaN where the server gives too few probabilities
    text: str
    exact: bool  # whether the ids are the server's own
    finish_reason: Literal["stop", "length"] | None
    spread: float = 0.0  # between the highest and the lowest of the first token's top log-probabilities
    attempt: int = 0  # a stream that broke off goes on in another


def read_chunk(checkpoint: Checkpoint, event: Any) -> StreamChunk:
    if "error" in event:
        raise ValueError(event["error"])
    choice = (event["choices"] or [{}])[0]
    finish = _finish_reason(choice)
    text, logprobs = choice.get("text") or "", choice.get("logprobs") or {}
    listed = logprobs.get("content") or []  # llama.cpp's form
    ids = _ids(checkpoint, choice.get("token_ids")) or _listed_ids(checkpoint, listed, text)
    exact = ids is not None or not text
    ids = encode(checkpoint.tokenizer, text) if ids is None else ids
    tops = [[each["logprob"] for each in entry.get("top_logprobs") or ()] for entry in listed]
    tops = tops or [list((each or {}).values()) for each in logprobs.get("top_logprobs") or ()]
    confidences = [
        -sum(sorted(top)[-TOP_K:]) / TOP_K if len(top) >= TOP_K and None not in top else float("nan")
        for top in (tops if len(tops) == len(ids) else [[]] * len(ids))
    ]
    count = len(ids) - bool(ids and ids[-1] in checkpoint.stop_ids)
    first = [value for top in tops[:1] for value in top if value is not None]
    spread = max(first) - min(first) if first else 0.0
    return StreamChunk(ids[:count], confidences[:count], text if count else "", exact, finish, spread)


def join_chunks(checkpoint: Checkpoint, chunks: list[StreamChunk]) -> Completion:
    ids = [token for chunk in chunks for token in chunk.token_ids]
    attempts = groupby(chunks, attrgetter("attempt"))  # a server holds text back, which a broken stream loses
    _require_same_text(checkpoint, ids, *("".join(chunk.text for chunk in own) for _, own in attempts))
    finish = next(chunk.finish_reason for chunk in chunks if chunk.finish_reason)
    return Completion(ids, finish, warnings=() if all(chunk.exact for chunk in chunks) else (RETOKENISED,))


def _listed_ids(checkpoint: Checkpoint, listed: list[Any], text: str) -> list[int] | None:
    """Those in a chunk's log-probabilities, if they are all there."""
    ids = _ids(checkpoint, [entry["id"] for entry in listed if "id" in entry])
    is_whole = ids and (ids[-1] in checkpoint.stop_ids or decode(checkpoint.tokenizer, ids).strip() == text.strip())
    return ids if is_whole else None


def _candidate_logprobs(checkpoint: Checkpoint, candidates: tuple[int, ...], choice: Any) -> list[float | None]:
    """None for a token that is not among the top ones. llama.cpp lists ids, vLLM spells them, and SGLang gives text."""
    logprobs = choice.get("logprobs") or {}
    top = {each.get("id"): each["logprob"] for entry in logprobs.get("content") or () for each in entry["top_logprobs"]}
    top |= next(iter(logprobs.get("top_logprobs") or ()), None) or {}
    names = ((token, f"token_id:{token}", decode(checkpoint.tokenizer, [token])) for token in candidates)
    return [next((top[name] for name in own if name in top), None) for own in names]


def _finish_reason(choice: Any) -> Literal["stop", "length"] | None:
    finish = choice.get("finish_reason")
    if finish == "content_filter":
        raise Filtered("The server's content filter withheld the response.")
    if finish not in (None, "stop", "length"):
        raise ValueError(f"the response ended with {finish!r}")
    return finish


def _ids_in_logprobs(choice: Any, usage: Any) -> list[Any] | None:
    """llama.cpp leaves out the tokens that hold only the start of a character, which shows in the count."""
    ids = [entry.get("id") for entry in (choice.get("logprobs") or {}).get("content") or ()]
    return ids if len(ids) == usage.get("completion_tokens") and None not in ids else None


def _ids(checkpoint: Checkpoint, ids: Any) -> list[int] | None:
    if not ids:
        return None
    if set(map(type, ids)) != {int}:
        raise TypeError("the token ids are not whole numbers")
    if min(ids) < 0 or max(ids) >= checkpoint.config.get_text_config().vocab_size:
        raise _other_tokenizer(checkpoint)
    return list(ids)


def _require_same_text(checkpoint: Checkpoint, ids: list[int], *texts: str) -> None:
    spelt, *written = spellings(checkpoint.tokenizer, ids, *texts)
    if not all(each in spelt for each in written):
        raise _other_tokenizer(checkpoint)


def _other_tokenizer(checkpoint: Checkpoint) -> ProbekitError:
    return ProbekitError(
        f"The server's token ids do not spell its text in the vocabulary of {checkpoint.name}. "
        "Give the model that the server runs as --model."
    )
