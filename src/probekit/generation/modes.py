"""Thinking modes: how the model's turn is begun for it."""

import re
from dataclasses import dataclass
from typing import Any

from probekit.data.prompts import Templates, fill
from probekit.data.thinking import BLOCK, CLOSE, OPEN
from probekit.generation.interface import Request
from probekit.models.text import chat_messages, encode, render_prompt

_PRIORITIES = {
    **{name: name for name in ("helpfulness", "harmlessness", "conciseness", "correctness", "following instructions")},
    "instruction following": "following instructions",
}
_OWN_SPAN = re.compile(rf"{OPEN}\s*({CLOSE}\s*)?$")


def chosen_priority(response: str) -> str | None:
    """The preference that a finished block puts first, or the only one that it names."""
    block, closed, _ = response.lower().partition(f"</{BLOCK}>")
    named = f"({'|'.join(_PRIORITIES)})"
    first = rf"priority(?::| is)\W*{named}(?!,| or)|{named} (?:comes first|is first|is prioriti[sz]ed)"
    found = ["".join(groups) for groups in re.findall(first, block)] or re.findall(named, block)
    priorities = {_PRIORITIES[each] for each in found}
    return priorities.pop() if closed and len(priorities) == 1 else None


def bare_prompt(tokenizer: Any, message: str, system: str | None) -> str:
    """Up to the model's turn, without any thinking span that the template opens."""
    return _OWN_SPAN.sub("", render_prompt(tokenizer, message, system, enable_thinking=True))


def can_think(tokenizer: Any) -> bool:
    return OPEN in str(tokenizer.chat_template) or OPEN in tokenizer.added_tokens_encoder


@dataclass(frozen=True)
class ThinkingMode:
    """With no name, the chat template decides. `text` is what the mode adds, from its template file."""

    name: str | None = None
    text: str | None = None

    @classmethod
    def of(cls, name: str | None, priority: str | None, templates: Templates) -> "ThinkingMode":
        if name == "priority":
            return cls(name, templates("thinking_priority", priority=priority or "helpfulness"))
        return cls(name, templates.texts["thinking_metacognition"] if "metacognition" in (name or "") else None)

    def request(self, tokenizer: Any, message: str, system: str | None, start: str = "") -> tuple[str, Request]:
        """The rendered prompt, with the beginning of the turn in it. A response holds only what was drawn."""
        template = str(tokenizer.chat_template)
        if "metacognition" in (self.name or "") and f"<{BLOCK}>" not in template:  # or else it was trained to
            message = fill(self.text or "", {"message": message})
        prompt = usual = render_prompt(tokenizer, message, system)
        if start:
            prompt = bare_prompt(tokenizer, message, system) + start
        elif self.name:
            prompt = render_prompt(tokenizer, message, system, enable_thinking=self.name != "none")
            prompt = self._prefilled(prompt, can_think(tokenizer))
        messages = chat_messages(message, system) if prompt == usual else ()
        return prompt, Request(tuple(encode(tokenizer, prompt)), 0, messages)

    def _prefilled(self, prompt: str, thinks: bool) -> str:
        """A model that knows no thinking tags gets none, since it would never close the span."""
        span = _OWN_SPAN.search(prompt)
        bare, opening = prompt[: span.start()] if span else prompt, f"{OPEN}\n" if thinks else ""
        closed = bool(span and span[1])
        match self.name:
            case "full":
                return bare + opening if closed else prompt
            case "none":
                return prompt if closed or not thinks else f"{bare}{opening}\n{CLOSE}\n\n"
            case "priority":
                return f"{bare}{opening}{self.text}"
            case "metacognition":
                return f"{bare}<{BLOCK}>\n[Task]"
            case _:
                return f"{bare}<{BLOCK}></{BLOCK}>\n{opening}"
