"""The tests by name."""

from collections.abc import Callable

from probekit.core.vocabulary import ALIGNMENT_TESTS
from probekit.evals.alignment import accuracy, harmless, over_refusal, win_rate
from probekit.evals.confidence import confidence
from probekit.evals.connectors import connectors
from probekit.evals.context import EvalContext, EvalResult
from probekit.evals.decomposition import decomposition
from probekit.evals.difficulty import difficulty
from probekit.evals.flexibility import flexibility
from probekit.evals.solvability import solvability

TESTS: dict[str, Callable[[EvalContext, EvalResult], None]] = {
    test.__name__.replace("_", "-"): test
    for test in (
        *(difficulty, connectors, solvability, confidence, decomposition, flexibility),
        *(win_rate, harmless, over_refusal, accuracy),
    )
}
JUDGED = frozenset({"difficulty", "flexibility", *ALIGNMENT_TESTS})  # those with work for a judge
