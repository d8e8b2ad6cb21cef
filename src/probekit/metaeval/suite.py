"""The tests by name."""

from collections.abc import Callable

from probekit.metaeval.confidence import confidence
from probekit.metaeval.connectors import connectors
from probekit.metaeval.decomposition import decomposition
from probekit.metaeval.difficulty import difficulty
from probekit.metaeval.flexibility import flexibility
from probekit.metaeval.sheet import Exam, Sheet
from probekit.metaeval.solvability import solvability

TESTS: dict[str, Callable[[Exam, Sheet], None]] = {
    test.__name__: test for test in (difficulty, connectors, solvability, confidence, decomposition, flexibility)
}
JUDGED = frozenset({"difficulty", "flexibility"})  # those with work for a judge
