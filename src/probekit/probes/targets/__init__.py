"""The kinds of label. Each is a `Target`, and is registered by the `name` that results and probes record."""

from probekit.probes.targets.base import Target
from probekit.probes.targets.binary import Binary
from probekit.probes.targets.classes import Classes
from probekit.probes.targets.number import Number

TARGETS: dict[str, type[Target]] = {
    Binary.name: Binary,
    Number.name: Number,
    Classes.name: Classes,
}
