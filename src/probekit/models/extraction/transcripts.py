"""Where the assistant's turns lie in a rendered chat.

Few templates mark them, and many write a turn in another way once others follow it. So a turn's bounds are found from
where two renderings begin to differ.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from os.path import commonprefix
from typing import Any

from probekit.data.prompts import Turns
from probekit.models.text import TemplateRefusal, render_unchecked

_MARK = "probekitmark"


def turn_ranges(
    tokenizer: Any, turns: Turns, tools: Turns, chosen: Sequence[int], prompt: str
) -> list[tuple[int, int]] | None:
    """The characters of the chosen turns in the chat's `prompt`, each with what closes it. None if that is unclear.

    A turn begins where the model would begin to write it.
    """
    render = partial(render_unchecked, tokenizer, tools=tools)
    whole = render(turns)

    def differs_at(index: int, other: Mapping[str, Any]) -> int:
        return _shared(whole, render([*turns[:index], other, *turns[index + 1 :]]))

    def end_of(count: int, replied: bool) -> int:
        """Where the rendering of the first turns ends in the whole one."""
        part = render(turns[:count], replied=replied)
        if whole.startswith(part):
            return len(part)
        marked = _marked(turns[count - 1])
        closing = part[_shared(part, render([*turns[: count - 1], marked], replied=replied)) :]
        start = differs_at(count - 1, marked)
        return start + len(re.sub(r"<[^<>]*\Z", "", closing[: _shared(closing, whole[start:])]))  # less half a tag

    def range_of(index: int) -> tuple[int, int]:
        turn = turns[index]
        if turn.get("tool_calls") or any(each["role"] == "user" for each in turns[:index]):
            return end_of(index, False), end_of(index + 1, True)
        # A greeting. Many templates refuse the turns up to it, among which none is a user's.
        return differs_at(index, {**turn, "content": f"\ue000{turn['content']}"}), differs_at(index, _marked(turn))

    try:
        ranges = list(map(range_of, chosen))
    except (TemplateRefusal, LookupError, ValueError):  # the last two for no turns at all
        return None
    bounds = [0, *chain.from_iterable(ranges), len(prompt)]
    has_calls = (
        call["function"]["name"] in prompt[start:end]
        for index, (start, end) in zip(chosen, ranges, strict=True)
        for call in turns[index].get("tool_calls", ())
    )
    return ranges if whole.startswith(prompt) and bounds == sorted(bounds) and all(has_calls) else None


def _shared(*texts: str) -> int:
    return len(commonprefix(texts))  # noqa: RUF071


def _marked(turn: Mapping[str, Any]) -> dict[str, Any]:
    """With something more at its very end."""
    if not turn.get("tool_calls"):
        return {**turn, "content": turn["content"] + _MARK}
    *earlier, last = turn["tool_calls"]
    given = last["function"]["arguments"]
    arguments = given + _MARK if isinstance(given, str) else given | {f"zz{_MARK}": _MARK}  # last, even if sorted
    return {**turn, "tool_calls": [*earlier, last | {"function": last["function"] | {"arguments": arguments}}]}
