"""Reading a label or a tagged passage from a model's reply. What is unclear gives None, and never a guess."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

_MARKUP = re.compile(r"\\(?:text|math)[a-z]*|[*`\"'$#\[\]()]")
_ENDS = r"(?=[ \t]*(?:[.:;!]|- |$))"


@dataclass(frozen=True)
class LabelParser:
    key: str  # that the prompt asks for before the label, as in "Verdict:"
    words: Mapping[str, str]  # the label of each lower-case word or phrase
    out_of: str = ""  # the top of a scale, as in "4/5"

    def read(self, reply: str | None) -> str | None:
        """The last word after the key wins, then the last boxed one, then one that opens the first or last line."""
        text = _MARKUP.sub("", (reply or "").lower()).replace("_", " ").strip()
        text = re.sub(rf"<({self.key})>([^<]*)</\1>", r"\n\1: \2\n", text)
        if self.out_of:  # a mark on another scale is no label
            text = re.sub(
                r"(?<![\d/])(\d) ?(?:/|out of) ?(\d+)(?![\d/])", lambda mark: mark[1] * (mark[2] == self.out_of), text
            )
        words = "|".join(sorted(map(re.escape, self.words), key=len, reverse=True))
        # Not one of a list, as when the prompt's "easy, medium or hard" is repeated.
        word = rf"({words})(?![\w-]|\.\d)(?![ \t]*(?:[,/|][ \t]*|or |, or |to )(?:{words})\b)"
        for marked in (
            rf"\b{self.key}(?: [a-z]+)?[ \t]*:\s*(?:an? )?{word}",
            rf"\b{self.key} is {word}(?:{_ENDS}|,| because\b)",
            rf"\\boxed[{{\s]+{word}",
        ):
            if found := list(re.finditer(marked, text, re.MULTILINE)):
                echoed = re.match(r"[ \t]*if\b", text[found[-1].end() :])
                return None if echoed else self.words[found[-1][1]]
        opening = re.compile(rf"^[ \t>-]*{word}(?:{_ENDS}|(?<=yes),|(?<=no),)", re.MULTILINE)
        labels = {self.words[each] for each in opening.findall(text)}
        outermost = opening.match(text) or opening.match(text.rpartition("\n")[2])
        return labels.pop() if outermost and len(labels) == 1 else None

    def statement(self, reply: str) -> str:
        """The end of a reply that has a label: from its key on, or else from the first line that gives it."""
        label = self.read(reply)
        for key in reversed(list(re.finditer(rf"[*#<]*\b{self.key}(?: [a-z]+)?\** *(?::|>| is\b)", reply, re.I))):
            if self.read(reply[key.start() :]) == label:
                return reply[key.start() :]
        lines = reply.splitlines(True)
        return next("".join(lines[at:]) for at in range(len(lines)) if self.read("".join(lines[: at + 1])) == label)


def read_tagged(reply: str | None, tag: str) -> str | None:
    """The text between the last pair of these tags, unless that only repeats "between <tag> and </tag>"."""
    before, closed, _ = (reply or "").rpartition(f"</{tag}>")
    _, opened, inside = before.rpartition(f"<{tag}>")
    return inside.strip() if opened and closed and inside.strip() not in ("", "and") else None
