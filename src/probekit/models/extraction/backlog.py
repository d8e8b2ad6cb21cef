"""What a store still lacks of some traces, as the passes that would add it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

from probekit.models.extraction.batching import BatchItem
from probekit.store.health import damaged_parts
from probekit.store.index import Index, holdings_by_id
from probekit.store.layout import Feature, Grids, grids_for

_QUICK_TO_READ = 10**10  # bytes; a job that has stored more, and has work left, checks only the sizes of its files
_Holdings = frozenset[frozenset[Feature]]  # the features of each part that has a trace


class ReplayPass(NamedTuple):
    """One replay of the traces that lack the same features."""

    grids: Grids
    batches: list[list[BatchItem]]

    @property
    def items(self) -> Iterable[BatchItem]:
        return chain.from_iterable(self.batches)


def find_damage(index: Index, digests: Mapping[str, str], wanted: set[Feature]) -> set[str]:
    """The names of the parts that cannot be read, and of the damaged ones that hold any of these traces."""
    parts = [part for part in index.parts if part.rows_of(digests)]
    held = holdings_by_id(parts, digests)
    is_finished = all(wanted <= frozenset().union(*each) for each in {frozenset(held[name]) for name in digests})
    in_full = is_finished or sum(part.nbytes for part in parts) < _QUICK_TO_READ
    return {*index.unreadable_parts, *damaged_parts(parts, in_full)}


def passes_for(
    batches: Sequence[list[BatchItem]], wanted: set[Feature], index: Index | None, damaged: set[str]
) -> list[ReplayPass]:
    """A trace gets what is wanted and what it had in a damaged part, unless a sound part has that."""
    digests = {item.entry.id: item.entry.digest for item in chain(*batches)}
    parts = [*index.parts, *index.lost_parts] if index else []
    held = holdings_by_id((part for part in parts if part.name not in damaged), digests)
    lost = holdings_by_id((part for part in parts if part.name in damaged), digests)

    @cache
    def lacking(held: _Holdings, lost: _Holdings) -> frozenset[Feature]:
        return frozenset(wanted.union(*lost).difference(*held))

    by_features: dict[frozenset[Feature], list[list[BatchItem]]] = defaultdict(list)
    for batch in batches:
        split = defaultdict(list)
        for item in batch:
            name = item.entry.id
            split[lacking(frozenset(held.get(name, ())), frozenset(lost.get(name, ())))].append(item)
        for features, items in split.items():
            by_features[features].append(items)
    return [ReplayPass(grids, alike) for features, alike in by_features.items() for grids in grids_for(features)]
