"""A label that is a number."""

from probekit.probes.targets.base import Target


class Number(Target):
    name, gives_probabilities = "number", False
