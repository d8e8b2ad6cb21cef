"""Whether a stored sample is the one that would be drawn today, beyond what its sampling options say."""

from collections.abc import Iterable, Mapping
from typing import Any

from probekit.core.digests import digest
from probekit.engines.interface import Completion, Request
from probekit.models.checkpoints import Checkpoint
from probekit.store.migrations.samples import is_old_server_prompt, upgraded_settings
from probekit.store.settings import differences


def checkpoint_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """What decides where a response ends, and how it is spelt."""
    return {
        "stop_token_ids": sorted(checkpoint.stop_ids),
        "context": checkpoint.context_length,
        "tokenizer": checkpoint.vocabulary_digest,
    }


def changes(record: Mapping[str, Any], settings: Mapping[str, Any], also: Iterable[str] = ()) -> str:
    """How a trace's settings differ from these, for a message. Those in `also` count if only the trace has them."""
    return differences(upgraded_settings(record, settings), settings, [*settings, *also])


def prompt_fields(request: Request, completion: Completion) -> dict[str, str]:
    """If a server rendered the prompt its own way, the trace's ids do not show what was asked for."""
    is_own = completion.prompt_ids in (None, list(request.prompt_ids))
    return {} if is_own else {"prompt_digest": digest(*request.prompt_ids)}


def has_prompt(record: Mapping[str, Any], request: Request) -> bool:
    if "prompt_digest" in record:
        return record["prompt_digest"] == digest(*request.prompt_ids)
    is_same = record.get("prompt_token_ids") == list(request.prompt_ids)
    return is_same or is_old_server_prompt(record, request.question, request.messages)
