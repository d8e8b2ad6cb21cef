"""What a study of steps or tokens stores in `results.json`."""

from probekit.probes.results import StudyResults
from probekit.store.results import Provenance

UNIT = "unit"  # the key by which these results are told from those of whole traces


class PartResults(StudyResults, Provenance):
    inputs: str  # a digest
    notes: list[str]
    unit: str
    threshold: float  # of the saved probe's scores
