"""Whether a stored sample is the one that would be drawn today, beyond what its sampling options say."""

from collections.abc import Mapping
from typing import Any

from probekit.core.digests import digest
from probekit.engines.interface import Completion, Request
from probekit.models.checkpoints import Checkpoint
from probekit.store.settings import differences

CHECKPOINT_SETTINGS = ("stop_token_ids", "context", "tokenizer")


def checkpoint_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """What decides where a response ends, and how it is spelt."""
    values = sorted(checkpoint.stop_ids), checkpoint.context, checkpoint.vocabulary_digest
    return dict(zip(CHECKPOINT_SETTINGS, values, strict=True))


def checkpoint_changes(record: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """For a message; empty if there are none. A trace that does not record these is judged by its tokens."""
    stored, tokens = record["sampling"], record.get("response_token_ids") or []
    if "stop_token_ids" in stored:
        return differences(stored, settings, CHECKPOINT_SETTINGS)
    if "server_model" in stored:  # a server has stop tokens of its own
        return ""
    if passed := set(tokens).intersection(settings["stop_token_ids"]):
        return f"it goes on after {min(passed)}, which is in stop_token_ids here"
    if tokens and len(record.get("prompt_token_ids") or ()) + len(tokens) > settings["context"]:
        return f"it is longer than the context of {settings['context']} here"
    return ""


def prompt_fields(request: Request, completion: Completion) -> dict[str, str]:
    """If a server rendered the prompt its own way, the trace's ids do not show what was asked for."""
    is_own = completion.prompt_ids in (None, list(request.prompt_ids))
    return {} if is_own else {"prompt_digest": digest(*request.prompt_ids)}


def has_prompt(record: Mapping[str, Any], request: Request) -> bool:
    if "prompt_digest" in record:
        return record["prompt_digest"] == digest(*request.prompt_ids)
    if record.get("prompt_token_ids") == list(request.prompt_ids):
        return True
    stored = record["sampling"]
    if "server_model" not in stored or "stop_token_ids" in stored or record["question"] != request.question:
        return False
    return all(str(message["content"]).strip() in record.get("prompt", "") for message in request.messages)
