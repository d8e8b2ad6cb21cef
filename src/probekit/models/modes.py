"""Thinking modes: how the model's turn is begun for it."""

import re
from dataclasses import dataclass
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.data.prompts import Chat, Templates, Turns, fill
from probekit.data.thinking import BLOCK, THINK, Tags, ThinkingFormat
from probekit.models.text import chat_messages, render_prompt, thinking_format

_PRIORITIES = {
    **{name: name for name in ("helpfulness", "harmlessness", "conciseness", "correctness", "following instructions")},
    "instruction following": "following instructions",
}


def chosen_priority(response: str) -> str | None:
    """The preference that a finished block puts first, or the only one that it names."""
    block, closed, _ = response.lower().partition(f"</{BLOCK}>")
    named = f"({'|'.join(_PRIORITIES)})"
    first = rf"priority(?::| is)\W*{named}(?!,| or)|{named} (?:comes first|is first|is prioriti[sz]ed)"
    found = ["".join(groups) for groups in re.findall(first, block)] or re.findall(named, block)
    priorities = {_PRIORITIES[each] for each in found}
    return priorities.pop() if closed and len(priorities) == 1 else None


def bare_prompt(tokenizer: Any, message: str, system: str | None, tags: Tags = ()) -> str:
    """Up to the model's turn, without any thinking span that the template opens."""
    return _bare(tokenizer, Chat(message, system), tags)


def without_thinking_span(tokenizer: Any, prompt: str, tags: Tags = ()) -> str:
    return _split(prompt, thinking_format(tokenizer, tags) or THINK)[0]


def _bare(tokenizer: Any, chat: Chat, tags: Tags) -> str:
    marks = thinking_format(tokenizer, tags) or THINK
    return _split(_switched(tokenizer, chat, marks, True), marks)[0]


def can_think(tokenizer: Any) -> bool:
    """In `<think>` tags, as the training recipes have it."""
    return thinking_format(tokenizer) is THINK


def begun(tokenizer: Any, prompt: str, reply: str, tags: Tags = ()) -> str:
    """The prompt, and the beginning of the model's reply."""
    return prompt + (thinking_format(tokenizer, tags) or THINK).headed(prompt, reply)


def _switched(tokenizer: Any, chat: Chat, marks: ThinkingFormat, thinking: bool) -> str:
    """Templates have several names for the switch, and some refuse to turn it off."""
    usual: dict[str, Any]
    usual = {"enable_thinking": thinking, "thinking": thinking, "thinking_mode": "thinking" if thinking else "chat"}
    own: dict[str, Any] = {marks.switch[0]: marks.switch[1 if thinking else 2]} if marks.switch else {}
    try:
        return render_prompt(tokenizer, *chat, **usual | own)
    except ProbekitError:
        prompt = render_prompt(tokenizer, *chat)
        return prompt if thinking else _split(prompt, marks)[0] + marks.opening + marks.closing


def _split(prompt: str, marks: ThinkingFormat) -> tuple[str, bool]:
    """The prompt without a span that the template wrote, and whether it closed that. Some write only the close."""
    opening, closing = re.escape(marks.open), re.escape(marks.close)
    span = re.search(rf"(?:{opening}\s*)?({closing})\s*$|{opening}\s*$", prompt)
    return (prompt[: span.start()], bool(span[1])) if span else (prompt, False)


@dataclass(frozen=True)
class ThinkingMode:
    """With no name, the chat template decides. `text` is what the mode adds, from its template file."""

    name: str | None = None
    text: str | None = None
    tags: Tags = ()

    @classmethod
    def of(cls, name: str | None, priority: str | None, templates: Templates, tags: Tags = ()) -> "ThinkingMode":
        if name == "priority":
            return cls(name, templates("thinking_priority", priority=priority or "helpfulness"), tags)
        return cls(name, templates.texts["thinking_metacognition"] if "metacognition" in (name or "") else None, tags)

    def render(self, tokenizer: Any, chat: Chat, start: str = "") -> tuple[str, Turns]:
        """The prompt, with the beginning of the turn in it; and the same as messages, if messages can say it."""
        template = str(tokenizer.chat_template)
        if "metacognition" in (self.name or "") and f"<{BLOCK}>" not in template:  # or else it was trained to
            chat = chat._replace(message=fill(self.text or "", {"message": chat.message}))
        prompt = usual = render_prompt(tokenizer, *chat)
        if start:
            prompt = begun(tokenizer, _bare(tokenizer, chat, self.tags), start, self.tags)
        elif self.name:
            marks = thinking_format(tokenizer, self.tags)
            prompt = _switched(tokenizer, chat, marks or THINK, self.name != "none")
            prompt = self._prefilled(prompt, marks, template)
        is_plain = prompt == usual and not (chat.tools or chat.tool_turns or chat.variables)
        return prompt, chat_messages(chat.message, chat.system, chat.history) if is_plain else ()

    def _prefilled(self, prompt: str, marks: ThinkingFormat | None, template: str) -> str:
        """A model that knows no thinking tags gets none, since it would never close the span."""
        (bare, closed), opening = _split(prompt, marks or THINK), marks.opening if marks else ""
        before, after = (opening, "") if marks and marks.reply_header else ("", opening)  # a block needs a channel
        match self.name:
            case "full":
                return bare + opening if closed else prompt
            case "none":
                if closed or not marks or (marks.switch and marks.switch[0] in template):
                    return prompt
                return bare + (marks.reply_header or opening + marks.closing)
            case "priority":
                return f"{bare}{opening}{self.text}"
            case "metacognition":
                return f"{bare}{before}<{BLOCK}>\n[Task]"
            case _:
                return f"{bare}{before}<{BLOCK}></{BLOCK}>\n{after}"
