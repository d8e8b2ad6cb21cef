"""A row of any file, before its columns have been given a meaning."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from probekit.core.errors import ProbekitError


@dataclass(frozen=True)
class Record:
    where: str  # for messages: "problems.csv, line 3"
    cells: dict[str, Any]
    semicolons: bool = False  # spreadsheets write them where the comma is the decimal mark
    path: Path | None = None
    origins: Mapping[str, str] = field(default_factory=dict)  # the file's own name for each cell that was moved
    from_log: bool = False  # its `prompt` is then the very text that a tool gave the model
    warnings: tuple[str, ...] = ()

    def error(self, message: str) -> ProbekitError:
        return ProbekitError(f"{self.where}: {message}")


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
