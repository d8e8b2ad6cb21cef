"""What a study of steps or tokens stores in `results.json`."""

from probekit.probes.results import StudyResults
from probekit.store.results import Provenance
from probekit.store.summary import StoreInfo


class PartResults(StudyResults, Provenance):
    inputs: str  # a digest
    stores: dict[str, StoreInfo]
    notes: list[str]
    unit: str
    threshold: float  # of the saved probe's scores
