"""A record of any file, before its columns have been given a meaning."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.data.traces import FORMAT_VERSION

_VERSIONS = [kind(version) for version in range(1, FORMAT_VERSION + 1) for kind in (int, str)]  # text, in a CSV file


@dataclass(frozen=True)
class Record:
    where: str  # for messages: "problems.csv, line 3"
    cells: dict[str, Any]
    path: Path | None = None
    origins: Mapping[str, str] = field(default_factory=dict)  # the file's own name for each cell that was moved
    semicolons: bool = False  # spreadsheets write them where the comma is the decimal mark
    from_log: bool = False  # its `prompt` is then the very text that a tool gave the model
    answer_is_index: bool = False  # a number as its reference is known to count the choices from 0

    @property
    def is_native(self) -> bool:
        """Whether it is a trace that probekit wrote."""
        return self.cells.get("format_version") in _VERSIONS

    def find(self, *names: str, among: Iterable[str] | None = None) -> str | None:
        """The column of the first of these names, in any style."""
        matches = _matches(tuple(self.cells if among is None else among), names)
        if len(matches) > 1:
            raise self.error(f"the columns {matches} could each be the {names[0]}. Rename one.")
        return matches[0] if matches else None

    def error(self, message: str) -> ProbekitError:
        return ProbekitError(f"{self.where}: {message}")

    def missing(self, what: str, remedy: str) -> ProbekitError:
        return self.error(f"no {what}. The columns are: {', '.join(self.cells)}. {remedy}")


@lru_cache(4096)
def _matches(columns: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    for name in names:
        matches = [name] if name in columns else [column for column in columns if fold(column) == fold(name)]
        if matches:
            return matches
    return []


@lru_cache(4096)
def fold(name: str) -> str:
    """A column name without its style: `Problem ID`, `problemId` and `problem_id` are one."""
    return re.sub(r"[\s_-]", "", name).casefold()


def follow(value: Any, path: str) -> Any:
    """What a dotted path such as `choices.0.text` leads to, in any style of name. None if it leads nowhere."""
    for step in path.split("."):
        if isinstance(value, dict):
            value = value[step] if step in value else next((v for k, v in value.items() if fold(k) == fold(step)), None)
        elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value
