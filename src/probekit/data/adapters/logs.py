"""What the logs of evaluation and training tools share: a record is a problem, with the model's responses to it."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

from probekit.core.errors import ProbekitError
from probekit.data.adapters.base import Adapter
from probekit.data.chats import chat_parts
from probekit.data.records import Record

LIKELIHOODS = (
    "this task ranks its choices by likelihood, so the log holds no generated text. Run a task that generates, "
    "or give this file to `probekit generate` as a set."
)


class LogAdapter(Adapter):
    tool: ClassVar[str]

    @abstractmethod
    def problem(self, record: Record) -> Record:
        """All that a set takes from the record, and where each part came from."""

    @abstractmethod
    def samples(self, record: Record) -> Iterable[dict[str, Any]]:
        """The further cells of each response."""

    def convert(self, record: Record) -> Iterable[Record]:
        try:
            problem = replace(self.problem(record), semicolons=False, from_log=True)
            samples = [{}] if self.settings.as_problems else list(self.samples(record))
        except ProbekitError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise record.error(
                f"this looks like a record of {self.tool}'s, but a part is missing or has another form "
                f"({error!r:.60}). Give the file as the tool wrote it."
            ) from None
        if not samples:
            self.settings.notices.count(record, "left out {} sample(s) that failed or have no output")
        return [replace(problem, cells=problem.cells | sample) for sample in samples]


def label_of(score: Any) -> bool | None:
    return bool(score) if isinstance(score, int | float) and score in (0, 1) else None


def chat_cells(record: Record, chat: list[Any], last_turn: str = "sent_message") -> dict[str, Any]:
    """The cells of a chat that was sent to a model. `last_turn` is the column for the user's last turn."""
    parts = chat_parts(record, chat, "the chat")
    around = {name: parts[name] for name in ("system", "history", "tool_turns") if name in parts}
    return {last_turn: parts["question"]} | around
