"""The tests by name."""

from collections.abc import Callable

from probekit.metaeval.alignment import accuracy, harmless, over_refusal, win_rate
from probekit.metaeval.confidence import confidence
from probekit.metaeval.connectors import connectors
from probekit.metaeval.decomposition import decomposition
from probekit.metaeval.difficulty import difficulty
from probekit.metaeval.flexibility import flexibility
from probekit.metaeval.sheet import Exam, Sheet
from probekit.metaeval.solvability import solvability
from probekit.vocabulary import ALIGNMENT_TESTS

TESTS: dict[str, Callable[[Exam, Sheet], None]] = {
    test.__name__.replace("_", "-"): test
    for test in (
        *(difficulty, connectors, solvability, confidence, decomposition, flexibility),
        *(win_rate, harmless, over_refusal, accuracy),
    )
}
JUDGED = frozenset({"difficulty", "flexibility", *ALIGNMENT_TESTS})  # those with work for a judge
