"""What a probe of steps or tokens says of each trace of a store."""

from collections.abc import Iterator

from probekit.probes.heads.base import Score
from probekit.probes.heads.parts import Located, PartHead, values_of
from probekit.probes.responses import GeneratedParts
from probekit.probes.saved import Probe
from probekit.store.layout import OFFSETS
from probekit.store.reader import Store


def located_in_store(probe: Probe, store: Store) -> Iterator[tuple[str, Located, bool]]:
    """Each trace's id, the fields that it gets, and whether any of its values lay far from the training data."""
    head = probe.head
    assert isinstance(head, PartHead)
    if head.unit == "step":
        by_trace: dict[str, list[Score]] = {name: [] for name in store.traces["id"]}
        for name, score in zip(store.steps["id"], probe.score_store(store), strict=True):
            by_trace[name].append(score)
        for name, scores in by_trace.items():
            yield name, head.locate(values_of(scores)), any(each.far for each in scores)
        return
    (projection,) = head.projections
    arrays = store.sequences(f"{probe.signal}.tokens", probe.layer), store.sequences(OFFSETS), store.texts()
    for (name, values), (_, offsets), (*_, text) in zip(*arrays, strict=True):
        scores = probe.score_responses(GeneratedParts({projection: projection(values)}, range(len(values))))
        start = store.part_facts.get(name, {}).get("start", 0)
        known = None if start < 0 or (offsets < 0).any() else offsets - start
        yield name, head.locate(values_of(scores), text[start:], known), any(each.far for each in scores)
