"""What an adapter does: it knows an outside layout, and gives its records the columns that the reader knows."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from probekit.data.notices import Notices
from probekit.data.options import ColumnOptions
from probekit.data.records import Record


@dataclass(frozen=True)
class ReadSettings:
    """What one pass over some files is for, and the options that the user gave it."""

    as_problems: bool  # or else as traces
    columns: ColumnOptions
    notices: Notices
    response_column: str | None = None
    text_column: str | None = None
    requests: Iterable[Record] | None = None  # those of --requests


class Adapter(ABC):
    """One is made for each pass. The static methods are for a layout whose files differ too, and not just its cells."""

    suffix: ClassVar[str | None] = None  # of a file type of its own, which `read_file` reads

    def __init__(self, settings: ReadSettings) -> None:
        self.settings = settings

    @abstractmethod
    def matches(self, record: Record) -> bool: ...

    @abstractmethod
    def convert(self, record: Record) -> Iterable[Record]:
        """The records to read in its place, which may be none."""

    @staticmethod
    def read_file(path: Path) -> Iterator[Record]:
        raise NotImplementedError

    @staticmethod
    def skips(path: Path) -> bool:
        """Whether this file in a folder is a summary, or the like, that holds no records."""
        return False

    @staticmethod
    def records_in(document: dict[str, Any]) -> list[Any] | None:
        """The records of a JSON file, if it is of this layout."""
        return None

    @staticmethod
    def header_for(first_line: list[str]) -> list[str] | None:
        """The column names of a CSV file or a sheet that has none, if it is of this layout."""
        return None
