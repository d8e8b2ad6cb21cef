"""What a probe asks an engine to project, and where each part lies in a token's projected values."""

import numpy as np

from probekit.core.vocabulary import CHOSEN_COLUMN, ENTROPY_COLUMN, TOP_K
from probekit.engines.interface import CONFIDENCE, SignalProjection
from probekit.probes.ood import SKETCH_COLUMNS
from probekit.probes.saved import Probe
from probekit.probes.stack import Stack

# After the confidence comes each probe's margin followed by its sketch. A stack adds the token's log-probability and
# entropy, and its members' margins.
WHOLE = slice(1, 2 + SKETCH_COLUMNS)
PARTIAL = slice(WHOLE.stop, WHOLE.stop + 1 + SKETCH_COLUMNS)


def projections_of(probe: Probe | None) -> list[SignalProjection]:
    if probe is None:
        return []
    sketch = np.zeros((len(probe.weight), SKETCH_COLUMNS)) if probe.sketch is None else probe.sketch
    found = [SignalProjection(probe.signal, probe.layer, probe.centre, np.column_stack([probe.weight, sketch]))]
    if running := probe.running:
        matrix = np.column_stack([running.weight, running.sketch])
        found.append(SignalProjection(running.signal, running.layer, running.centre, matrix))
    if stack := probe.stack:
        if stack.reads_tokens:
            chosen = np.eye(TOP_K + 2)[:, [CHOSEN_COLUMN, ENTROPY_COLUMN]]
            found.append(SignalProjection("topk", None, np.zeros(TOP_K + 2), chosen))
        found += [SignalProjection(*each.feature[:2], each.centre, each.weight[:, None]) for each in stack.members]
    return found


def stack_readings(readings: np.ndarray, stack: Stack) -> tuple[np.ndarray, np.ndarray]:
    """The [token, 3] `token_values`, which mean nothing unless it reads them, and the [token, member] margins."""
    start = readings.shape[1] - len(stack.members)
    return readings[:, [CONFIDENCE, start - 2, start - 1]], readings[:, start:]
