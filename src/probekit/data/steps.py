"""Where a response's steps end, and an answer that is forced at one. A replay and live generation both ask here."""

import re

from probekit.data.thinking import Tags, ThinkingFormat, ThinkingState, formats

RULE = 2  # of `StepSplitter`, as stores and probes record it. Those that record none have paragraphs alone
LONG_STEP = 96  # tokens
ANSWER_CUE = "The answer is \\boxed"  # after the closing tag. The brace is left to the model: `{-` may be one token
MOST_ANSWER_TOKENS = 32

BLANK_LINE = re.compile(r"\S[ \t\r]*\n[ \t\r]*\n")
# Only the next token could tell a full stop after a digit from a decimal point, so that ends no sentence.
_SENTENCE_END = re.compile(r"""(?:(?:[^\W\d_]{2}|[)\]}$"'*])\.|\S[?\u3002\uff01\uff1f]|\S[ \t\r]*\n)\s*\Z""")
_BRACE = re.compile(r"\\.|[{}]")


class StepSplitter:
    """A step ends at a blank line. In the thinking, a long one also ends with a sentence or a line.

    No later token has a say, so a step's end tells a probe nothing of what is to come.
    """

    def __init__(self, prompt: str, thinking_tags: Tags = (), rule: int | None = RULE) -> None:
        self._span, self._has_sentences = ThinkingState(prompt, formats(thinking_tags)), rule is not None
        self._tokens, self._ending = 0, ""  # of the step so far: its length, and its last characters and white space

    @property
    def thinking(self) -> ThinkingFormat | None:
        """The format of the thinking span, while that is open."""
        return self._span.open

    @property
    def has_begun(self) -> bool:
        """Whether more than white space has come since the last step ended."""
        return bool(self._ending)

    def add(self, piece: str) -> bool:
        """Whether a step ends with the next token, which adds this text."""
        self._span.add(piece)
        self._tokens += 1
        text = self._ending + piece
        ends = [match.end() for match in BLANK_LINE.finditer(text)] if "\n" in piece else []
        if not ends and self._tokens >= LONG_STEP and self._has_sentences and self.thinking:
            ends = [len(text)] if _SENTENCE_END.search(text) else []
        if ends:
            self._tokens, text = 0, text[ends[-1] :]
        written = len(text.rstrip())
        self._ending = text[max(0, written - 3) :] if written else ""
        return bool(ends)


def forced_box(text: str) -> str | None:
    """The braces that the text after `ANSWER_CUE` begins with, and what is in them, if they close on that line."""
    line, depth = text.partition("\n")[0].lstrip(), 0
    for match in _BRACE.finditer(line) if line.startswith("{") else ():
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth:
            return line[: match.end()]
    return None


def answer_is_complete(text: str) -> bool:
    """Whether more text after `ANSWER_CUE` could change nothing."""
    return "\n" in text or text.lstrip()[:1] not in ("", "{") or forced_box(text) is not None
