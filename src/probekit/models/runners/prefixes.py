"""Finding the starts that many prompts share, such as a system prompt or few-shot examples."""

from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

_BLOCK = 16  # tokens
_LEAST_SAVED = 256  # tokens that a prefix must save to be worth a pass and batches of its own
_READ = 2  # tokens at the end of a prompt whose values are read


class Prefix(NamedTuple):
    length: int = 0
    key: int = 0  # equal for equal tokens, within one process


class PrefixFinder:
    """Add every prompt, and then ask for each one's prefix. It keeps one hash for each block of a prompt."""

    def __init__(self) -> None:
        self._chains: dict[int, np.ndarray] = {}

    def add(self, prompt: np.ndarray) -> int:
        """Returns the prompt's key."""
        key = hash(prompt.tobytes())
        if key not in self._chains:
            blocks = prompt[: max(0, len(prompt) - _READ) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)
            chain = accumulate(blocks, lambda before, block: hash((before, block.tobytes())), initial=0)
            self._chains[key] = np.fromiter(chain, np.int64)[1:]
        return key

    def prefix(self, key: int) -> Prefix:
        """The longest start that saves enough over a shorter one."""
        (hashes, counts), chain, found = self._counted, self._chains[key], Prefix()
        sharing = counts[np.searchsorted(hashes, chain)]
        for block in np.flatnonzero(np.diff(sharing, append=0)).tolist():  # after each of these, some prompts part
            if (sharing[block] - 1) * ((block + 1) * _BLOCK - found.length) >= _LEAST_SAVED:
                found = Prefix((block + 1) * _BLOCK, int(chain[block]))
        return found

    @cached_property
    def _counted(self) -> tuple[np.ndarray, np.ndarray]:
        return np.unique(np.concatenate(list(self._chains.values())), return_counts=True)
