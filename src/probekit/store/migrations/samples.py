"""Sampled traces from version 0.1.0, which recorded no stop tokens, context, tokenizer, calibration or server's prompt.

What is missing is taken to be as it is today, unless the trace itself shows otherwise.
"""

from collections.abc import Iterable, Mapping
from typing import Any


def upgraded_settings(record: Mapping[str, Any], today: Mapping[str, Any]) -> dict[str, Any]:
    """The trace's `sampling`, in today's form."""
    stored = {"calibration": today.get("calibration")} | record["sampling"]
    if "stop_token_ids" in stored:
        return stored
    stored |= {name: today[name] for name in ("stop_token_ids", "context", "tokenizer")}
    tokens = record.get("response_token_ids")
    if tokens and "server_model" not in stored:  # a server has stop tokens of its own
        stored["stop_token_ids"] = sorted(set(today["stop_token_ids"]).difference(tokens))
        stored["context"] = max(today["context"], len(record.get("prompt_token_ids") or ()) + len(tokens))
    return stored


def is_old_server_prompt(record: Mapping[str, Any], question: str, messages: Iterable[Mapping[str, Any]]) -> bool:
    """Whether a server rendered these messages into the trace's prompt, as far as its text can show."""
    stored = record["sampling"]
    if "server_model" not in stored or "stop_token_ids" in stored or record["question"] != question:
        return False
    return all(str(message["content"]).strip() in record.get("prompt", "") for message in messages)
