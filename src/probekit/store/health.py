"""Finding the damage in a store, and clearing it away once it is repaired."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

from probekit.core.console import progress, say, warn
from probekit.store.groups import PARTS, Damage, discard
from probekit.store.index import Index, holdings_by_id
from probekit.store.location import Location
from probekit.store.parts import Part


class DamagedFile(TypedDict):
    path: str
    problem: str
    traces: list[str]


class StoreHealth(TypedDict):
    store: str
    ok: bool
    traces: int
    pending_traces: int
    parts: int
    unfinished_parts: list[str]
    damage: list[DamagedFile]


def damaged_parts(parts: Sequence[Part], in_full: bool = True) -> dict[str, list[Damage]]:
    found = {}
    with ThreadPoolExecutor(8) as threads, progress("verify", len(parts), "part", quiet=not parts) as bar:
        for part, damage in zip(parts, threads.map(lambda part: part.damage(in_full), parts), strict=True):
            if damage:
                found[part.name] = damage
            bar.update()
    return found


def verify_store(root: Location) -> StoreHealth:
    index = Index(root)
    by_part = damaged_parts(index.used_parts)
    lost = {index.unreadable_parts[part.name]: part.traces["id"] for part in index.lost_parts}
    listed = [(damage, lost.get(damage, [])) for damage in index.damage]
    listed += [(damage, part.traces["id"]) for part in index.parts for damage in by_part.get(part.name, ())]
    return {
        "store": str(root),
        "ok": not listed,
        "traces": len(index.traces),
        "pending_traces": index.pending,
        "parts": len(index.parts),
        "unfinished_parts": [f"{PARTS}/{name}" for name in index.unfinished_parts],
        "damage": [{"path": damage.path, "problem": damage.problem, "traces": ids} for damage, ids in listed],
    }


def clear_damage(root: Location, damaged: set[str]) -> None:
    """Remove each damaged part whose values others now hold. The rest stay, and stay an error to read."""
    index = Index(root)
    held = holdings_by_id((part for part in index.parts if part.name not in damaged), index.digests)
    kept = {
        part.name
        for part in (*index.parts, *index.lost_parts)
        if part.name in damaged
        and any(part.features.difference(*held[name]) for name in holdings_by_id([part], index.digests))
    }
    for name in sorted(damaged - kept):
        discard(root, f"{PARTS}/{name}")
        say(f"Removed the damaged {PARTS}/{name}.")
    if kept:
        warn(
            f"{len(kept)} damaged part(s) of {root}, such as {PARTS}/{min(kept)}, hold traces that this job does "
            "not have. Run `probekit extract` on the files that they came from."
        )
