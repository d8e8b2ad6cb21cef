"""One job's share of the work, when an array of jobs runs the same command."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from probekit.core.errors import ProbekitError


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str | None) -> "Shard":
        """Shard N is shard 0, so an array may count from 0 or from 1."""
        match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text or "0/1")
        index, count = map(int, match.groups()) if match else (0, 0)
        if not count or index > count:
            raise ProbekitError(f"--shard takes I/N, with I from 0 to N-1 or from 1 to N, such as 0/8. Not {text}.")
        return cls(index % count, count)

    def share(self, problem_ids: Iterable[str]) -> set[str]:
        """Problems are dealt out in turn, each with all its traces."""
        return set(list(dict.fromkeys(problem_ids))[self.index :: self.count])
