"""The kinds of label. Each is a `Target`, and is registered by the `name` that results and probes record."""

from probekit.data.labels import LabelColumn
from probekit.probes.targets.base import Target
from probekit.probes.targets.binary import Binary
from probekit.probes.targets.classes import Classes
from probekit.probes.targets.number import Number

TARGETS: dict[str, type[Target]] = {
    Binary.name: Binary,
    Number.name: Number,
    Classes.name: Classes,
}


def target_for(labels: LabelColumn | None) -> type[Target]:
    """The last registered one that accepts them. Without labels, the target is correctness."""
    return Binary if labels is None else next(each for each in reversed(TARGETS.values()) if each.accepts(labels))
