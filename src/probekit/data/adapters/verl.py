"""The generations that verl logs, whose prompts have lost their special tokens."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from probekit.data.adapters.logs import LogAdapter, label_of
from probekit.data.records import Record
from probekit.data.thinking import find_thinking

_KEYS = {"input", "output", "gts", "score"}
_ORIGINS = {"question": "input", "answer": "gts", "response": "output"}
# What a chat template leaves once its special tokens are stripped. Only some begin a line with each role.
_TURNS = r"user\n+(?P<user>.*?)\n?(?:assistant|model)\n+(?P<lead>(?:</?\w+>\s*)*)"
_STRIPPED_CHATS = [re.compile(rf"(?:system\n+(?P<system>.*?){gap})?{_TURNS}", re.S) for gap in ("\n", "")]
# What the templates of Llama 3 and SmolLM3 write before a system message, and would write again.
_DATED_HEADER = re.compile(
    r"\A(?:## Metadata\s+)?(?:[\w ]+: .*\n)*?Today(?:'s)? Date: .*\n*(?:Reasoning Mode: (\S+)\s*)?(?:## Custom \w+\s*)?"
)


class Verl(LogAdapter):
    tool = "verl"

    def matches(self, record: Record) -> bool:
        return record.cells.keys() >= _KEYS

    def problem(self, record: Record) -> Record:
        cells, chat = record.cells, _stripped_chat(record.cells["input"])
        problem = {"question": cells["input"], "answer": cells["gts"]}
        if chat:
            problem |= {"question": chat["user"], "system": without_dated_header(chat["system"])}
        return replace(record, cells=problem, origins=_ORIGINS | {"correct": "acc" if "acc" in cells else "score"})

    def samples(self, record: Record) -> Iterable[dict[str, Any]]:
        sample = {name: cell for name, cell in record.cells.items() if name not in _KEYS}
        text, response, score = (record.cells[name] for name in ("input", "output", "score"))
        # A reward between the two ends, such as 0.1 for the right format, is no label.
        label = label_of(sample.get("acc", 0 if score == -1 else score))
        sample |= {"response": response, "correct": label, "reward": score}
        sample["stripped_prompt"] = text  # a replay puts the special tokens back, by the model's own template
        if chat := _stripped_chat(text):
            sample["sent_message"] = chat["user"]
            thinking = find_thinking(chat["lead"], response)
            if thinking and not thinking.closed:
                sample["finish_reason"] = "length"
        return [sample]


def _stripped_chat(text: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(text) for pattern in _STRIPPED_CHATS)), None)


def without_dated_header(system: str | None) -> str | None:
    """The system message in a template's system turn. SmolLM3 takes its switch from that message."""
    return _DATED_HEADER.sub(lambda header: "/no_think " * (header[1] == "/no_think"), system or "").strip() or None
