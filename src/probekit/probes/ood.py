"""Names that `inference` still imports."""

from probekit.probes.distance import RANDOM_COLUMNS as SKETCH_COLUMNS
from probekit.probes.distance import fit_random_projection as fit_sketch
from probekit.probes.distance import is_far

__all__ = ["SKETCH_COLUMNS", "fit_sketch", "is_far"]
