"""Short hashes. Stored ids and seeds come from them, so they must never change."""

import hashlib
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

Value = TypeVar("Value")
EARLIER = "earlier "  # begins the name of a setting


def digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="surrogatepass")).hexdigest()[:16]


class Identity(NamedTuple, Generic[Value]):
    """What tells one thing from another, and what did so in earlier releases, whose files must still match."""

    current: Value
    earlier: Value

    def settings(self, name: str) -> dict[str, Value]:
        return {name: self.current} | ({} if self.earlier == self.current else {EARLIER + name: self.earlier})


def same_setting(name: str, there: Mapping[str, Any], here: Mapping[str, Any]) -> bool:
    """Earlier identities are compared only if one side has nothing better."""
    if there.get(name) == here.get(name) or name.startswith(EARLIER):
        return True
    newer = [each for each in (there, here) if EARLIER + name in each]
    return len(newer) == 1 and newer[0][EARLIER + name] in (there.get(name), here.get(name))
