"""A probe as a reward function for TRL's trainers."""

from collections.abc import Callable, Sequence
from typing import Any

from probekit.data.columns import is_chat
from probekit.inference.monitoring.scorer import Scorer
from probekit.models.model import Model
from probekit.models.text import decode, response_end, spellings


def trl_reward(
    probe: Any, model: Any = None, *, class_name: str | None = None, **options: Any
) -> Callable[..., list[float | None]]:
    """For `reward_funcs`: each completion's score, or None if it has none. The arguments are those of `Scorer`.

    The probe reads a copy of its own model, which training does not change. With a probe of correctness, a completion
    that was cut off gets 0. With a probe of classes, the reward is the probability of `class_name`.
    """
    scorer = Scorer(probe, model, **{"skip_long": True} | options)
    number = scorer.number_of(class_name)

    def probe_reward(
        prompts: Sequence[Any], completions: Sequence[Any], completion_ids: Any = None, **columns: Any
    ) -> list[float | None]:
        absent = [None] * len(prompts)
        given = zip(prompts, completions, completion_ids or absent, columns.get("tools") or absent, strict=True)
        found = scorer.details(
            {"prompt": prompt, "tools": tools, **_response(scorer.model, completion, ids)}
            for prompt, completion, ids, tools in given
        )
        return list(map(number, found))

    return probe_reward


def _response(model: Model, completion: Any, ids: list[int] | None) -> dict[str, Any]:
    """TRL's text lacks special tokens, which thinking tags may be. So the ids count, if they are this tokenizer's."""
    turns = completion if is_chat(completion) else [{"content": completion}]
    if ids and len(turns) == 1 and max(ids) < model.config.vocab_size:
        from_ids, from_text = spellings(model.tokenizer, ids, turns[0].get("content") or "")
        if from_text in from_ids:
            end = response_end(model.tokenizer, model.stop_ids, ids)
            ending = "stop" if end < len(ids) else "length"
            text = decode(model.tokenizer, ids[:end])
            return {"response": text, "response_token_ids": ids[:end], "finish_reason": ending}
    return {"response": completion}
