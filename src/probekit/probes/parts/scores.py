"""What a probe of steps or tokens says of each trace of a store."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from probekit.probes.heads.parts import Located, PartHead, values_of
from probekit.probes.saved import Probe
from probekit.store.layout import OFFSETS
from probekit.store.reader import Store


def located_in_store(probe: Probe, store: Store) -> Iterator[tuple[str, Located, bool]]:
    """Each trace's id, the fields that it gets, and whether any of its values lay far from the training data."""
    head = probe.head
    assert isinstance(head, PartHead)
    scores, of_steps = iter(probe.score_store(store)), head.unit == "step"
    counts = Counter(store.steps["id"]) if of_steps else store.traces.set_index("id")["response_tokens"]
    offsets = {} if of_steps else dict(store.sequences(OFFSETS))
    for name, _, text in store.texts():
        own, start = list(islice(scores, counts[name])), store.part_facts.get(name, {}).get("start", 0)
        known = None if of_steps or start < 0 or (offsets[name] < 0).any() else offsets[name] - start
        yield name, head.locate(values_of(own), text[start:], known), any(each.far for each in own)
