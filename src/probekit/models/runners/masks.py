"""A model's own attention masks, built a few rows at a time instead of as a [token, token] tensor."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

_FARTHEST = 2**20  # positions at which a mask is looked at


@dataclass(eq=False)
class LazyMask:
    """It stands where the model expects its mask, and holds the arguments from which transformers would build it."""

    arguments: dict[str, Any]
    _latest: dict[tuple[int, int, int], Tensor] = field(default_factory=dict)

    def __getitem__(self, index: tuple[slice, ...]) -> "LazyMask":
        """Gemma 4 takes the rows whose logits are wanted, which here are all of them."""
        if any(each not in (slice(None), slice(0, None)) for each in index):
            raise TypeError("only the whole of this mask can be taken")
        return self

    @property
    def is_plainly_causal(self) -> bool:
        """Whether a fused kernel needs no mask at all."""
        given, keys = self.arguments, self.arguments["kv_length"]
        unpadded = given.get("allow_is_causal_skip", True) and given.get("attention_mask") is None
        return bool(unpadded and given["q_length"] in (1, keys) and keys < (given.get("local_size") or keys + 1))

    def first_key(self, key: int) -> int:
        """No key before this is visible to the query whose own key is given, nor to a later one."""
        reach = None if self.arguments.get("use_vmap") else self.arguments.get("local_size")
        return max(0, key - reach + 1) if reach else 0

    def block(self, queries: slice, keys: slice) -> Tensor:
        """[row, 1, query, key]. The latest is kept, since in sampling every layer asks for the same."""
        name = queries.start, keys.start, keys.stop
        if name not in self._latest:
            self._latest = {name: self._built(queries, keys)}
        return self._latest[name]

    def rows(self, columns: Tensor, keys: int) -> Tensor:
        """[row, 1, query, key] for these [row, query] queries, and the first keys."""
        given, function = self.arguments, self.arguments["mask_function"]
        offset, columns = given["q_offset"], columns.to(given["device"])

        def at_columns(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return function(row, head, columns[row, query - offset] + offset, key)

        return self._built(slice(0, columns.shape[1]), slice(0, keys), mask_function=at_columns)

    def window(self, context_length: int) -> int | None:
        """How many keys a late query sees, or None for all. It raises ValueError unless that describes the mask."""
        length = min(context_length, _FARTHEST)
        keys = torch.arange(length, device=self.arguments["device"])

        def seen_by(query: int) -> Tensor:
            return self._built(slice(query, query + 1), slice(0, length), batch_size=1, attention_mask=None).flatten()

        size = int(seen_by(length - 1).sum())
        for query in {0, 1, size - 1, size, size + 1, length // 2 + 1, length - 2, length - 1}:
            if query < length and not torch.equal(seen_by(query), (keys <= query) & (keys > query - size)):
                raise ValueError("its mask is neither causal nor a sliding window")
        return size if size < length else None

    def _built(self, queries: slice, keys: slice, **changes: Any) -> Any:
        given = self.arguments
        changes |= {"q_length": queries.stop - queries.start, "q_offset": given["q_offset"] + queries.start}
        changes |= {"kv_length": keys.stop - keys.start, "kv_offset": given["kv_offset"] + keys.start}
        changes |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return sdpa_mask(**given | changes)
