"""The forms of response that the recipes teach, and the chat template that lets a model begin them."""

import copy
import json
import re
from typing import Any, TypedDict

from probekit.core.errors import ProbekitError
from probekit.data.thinking import BLOCK, CLOSE, OPEN
from probekit.data.traces import Trace
from probekit.data.verdicts import read_tagged
from probekit.models.modes import bare_prompt
from probekit.models.text import render_prompt
from probekit.papers.ratings import LEVELS

_DIRECTIVE = re.compile(r"\s*<difficulty>([^<]*)</difficulty>\s*<plan>(.*?)</plan>", re.S)
_NOTE_LABEL = re.compile(r"\[(Task|Self|Person|Strategy)([\]:])", re.I)  # "[Task] ..." or "[Task: ...]"
TokenRow = dict[str, list[int]]  # what a trainer takes: token ids and masks


class Example(TypedDict):
    problem_id: str
    message: str
    completion: str  # the whole of the model's turn
    labelled_by: str | None  # the model that wrote or chose any part of it, if that is another


def reply_of(trace: Trace) -> str:
    return (trace.reply or "").strip()


def directive(level: str | None, plan: str | None) -> str:
    return (f"<difficulty> {level} </difficulty>\n" if level else "") + (f"<plan>\n{plan}\n</plan>\n" if plan else "")


def read_directive(text: str) -> tuple[str, str] | None:
    """The level and the plan, if the text begins with both."""
    match = _DIRECTIVE.match(text)
    level, plan = (match[1].strip().lower(), match[2].strip()) if match else ("", "")
    return (level, plan) if level in LEVELS and plan else None


def block(notes: str) -> str:
    return f"<{BLOCK}>\n{notes}\n</{BLOCK}>\n"


def read_notes(text: str) -> str | None:
    """A block's three parts, each on its own line. None unless all three say something."""
    pieces, parts = _NOTE_LABEL.split(read_tagged(text, BLOCK) or text), dict[str, str]()
    for label, mark, said in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        inside = said.rpartition("]")[0] if mark == ":" else said
        if words := inside.strip("*: \n-").split():
            parts.setdefault(label.lower().replace("person", "self"), " ".join(words))
    return "[Task] {task}\n[Self] {self}\n[Strategy] {strategy}".format(**parts) if len(parts) == 3 else None


def holds_notes(text: str) -> bool:
    return bool(_NOTE_LABEL.search(text)) or f"{BLOCK}>" in text


def thought(thinking: str, reply: str) -> str:
    return f"{OPEN}\n{thinking}\n{CLOSE}\n\n{reply}"


def final_line(answer: str) -> str:
    return f"The answer is \\boxed{{{answer}}}."


def tokenizer_for_tags(tokenizer: Any, *tags: str) -> Any:
    """A copy for a model that writes these tags itself, so that its template must open no thinking span for it.

    The template names the tags in a comment, by which the thinking modes know of them.
    """
    tokenizer = copy.deepcopy(tokenizer)
    if not tokenizer.chat_template:
        return tokenizer
    template, bare = tokenizer.get_chat_template(), bare_prompt(tokenizer, "?", None)
    usual = render_prompt(tokenizer, "?", None)
    opening = usual.removeprefix(bare)
    if opening:
        ending = (
            f"whole[:-{len(opening)}] if add_generation_prompt and whole.endswith({json.dumps(opening)}) else whole"
        )
        template = "{% set whole %}" + template.removesuffix("\n") + "{% endset %}{{ " + ending + " }}"
    named = " ".join(f"<{tag}>" for tag in tags)
    tokenizer.chat_template = template.removesuffix("\n") + ("" if named in template else f"{{# Written: {named} #}}")
    if render_prompt(tokenizer, "?", None) != bare:
        raise ProbekitError("The model's chat template cannot be made to leave the thinking span shut. Simplify it.")
    return tokenizer
