"""Telling the user how their records were read, without a line for each record."""

from collections import Counter

from probekit.core.console import say, warn
from probekit.data.columns import Columns
from probekit.data.records import Record


class Notices:
    """Of one pass over some files. A `quiet` pass gives only its summary."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet, self._said = quiet, set[object]()
        self._counts, self._firsts = Counter[str](), dict[str, str]()

    def describe(self, columns: Columns) -> None:
        """Say what each column was read as, at the first record that this holds for."""
        new = [each for each in columns.read_as.items() if each not in self._said]
        if new and not (self._quiet or columns.exact):
            new.sort(key=lambda each: each[0] != "question")
            say(f"From {columns.record.where}, reading " + "; ".join(map(": ".join, new)) + ".")
        self._said.update(new)

    def warn_once(self, record: Record, message: str) -> None:
        if not (self._quiet or message in self._said):
            warn(f"{record.where}: {message}")
        self._said.add(message)

    def count(self, record: Record, message: str) -> None:
        """For the summary. The message has {} where the number of such records goes."""
        self._counts[message] += 1
        self._firsts.setdefault(message, record.where)

    def summarise(self) -> None:
        for message, count in self._counts.items():
            warn(f"{message.format(count)}, the first at {self._firsts[message]}.")
