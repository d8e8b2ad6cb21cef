"""Whether a trace's token ids still spell its text. The text is what was labelled, so where they differ it counts."""

from dataclasses import replace
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.data.traces import Trace
from probekit.data.turns import has_tool_calls, read_turns
from probekit.models.extraction.encoding import Encoded
from probekit.models.text import decode, spellings


def stale_ids(trace: Trace, encoded: Encoded) -> list[str]:
    """The trace's fields of ids that were left when its text was edited, or that another tokenizer made."""
    tokenizer, stale = encoded.spans.tokenizer, []
    if trace.is_plain_text:
        return []
    if trace.response_token_ids and not _response_agrees(trace, encoded):
        stale.append("response_token_ids")
    ids = trace.prompt_token_ids or []
    if ids and trace.prompt and decode(tokenizer, ids) != trace.prompt:
        # Another tool may log the user's message beside the ids of the whole prompt.
        is_stale = _is_sampled_here(trace) or not _quotes(tokenizer, ids, trace.prompt)
        stale += ["prompt_token_ids"] if is_stale else []
    _require_question_in_prompt(trace)
    return stale


def has_unexplained_prompt_ids(trace: Trace, tokenizer: Any) -> bool:
    """Whether no text of the trace shows that this tokenizer made the ids of its prompt."""
    ids = trace.prompt_token_ids
    return bool(ids and not trace.prompt and not _quotes(tokenizer, ids, trace.question))


def without_ids(trace: Trace, names: list[str]) -> Trace:
    changes: dict[str, Any] = dict.fromkeys(names)
    return replace(trace, **changes) if changes else trace


def _response_agrees(trace: Trace, encoded: Encoded) -> bool:
    """Servers and other tools may differ from the ids in spacing and special tokens. Our own sampler never does."""
    tokenizer, ids, text = encoded.spans.tokenizer, encoded.spans.response.tolist(), encoded.text[1]
    spelt = decode(tokenizer, trace.response_token_ids or [])
    if spelt == text or (spelt == trace.response and all(part in spelt for part in _beside_response(trace))):
        return True
    if _is_sampled_here(trace):
        return False
    from_ids, from_text = spellings(tokenizer, ids, text)
    return from_ids == from_text or not text.strip()  # a tool may log the ids alone


def _beside_response(trace: Trace) -> list[str]:
    """What else the model wrote: its reasoning, and the names of the tools that it called."""
    parts = [(trace.reasoning or "").strip()]
    if has_tool_calls(trace.extra.get("tool_calls")):
        (reply,) = read_turns([{"role": "assistant", "tool_calls": trace.extra["tool_calls"]}], f"trace {trace.id}")
        parts += [call["function"]["name"] for call in reply["tool_calls"]]
    return parts


def _require_question_in_prompt(trace: Trace) -> None:
    """`generate` puts the question into the prompt as it is. The roles of `eval` and the loop may reword it."""
    is_generated = _is_sampled_here(trace) and "role" not in trace.extra
    if is_generated and trace.prompt and trace.question.strip() not in trace.prompt:
        raise ProbekitError(
            f"The question of trace {trace.id} is not in the prompt that it was sampled with. Restore the question, "
            "or remove `prompt`, `prompt_token_ids` and `sampling` to replay the response after the new one."
        )


def _is_sampled_here(trace: Trace) -> bool:
    sampling = trace.extra.get("sampling")
    return isinstance(sampling, dict) and bool(sampling.get("weights"))


def _quotes(tokenizer: Any, ids: list[int], text: str) -> bool:
    from_ids, from_text = spellings(tokenizer, ids, text)
    return from_text in from_ids
