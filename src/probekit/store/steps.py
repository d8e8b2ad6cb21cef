"""A store's steps, as a table."""

import numpy as np
import pandas as pd

from probekit.core.errors import ProbekitError
from probekit.store.index import Index
from probekit.store.layout import STEP_RULE


def steps_table(index: Index) -> pd.DataFrame:
    require_steps(index)
    ends = [last_tokens + 1 for _, last_tokens in index.pieces("steps", None)]
    counts = list(map(len, ends))
    return pd.DataFrame(
        {
            "id": index.traces["id"].repeat(counts).reset_index(drop=True),
            "step": np.concatenate(list(map(np.arange, counts))),
            "end": np.concatenate(ends, dtype=np.int64),
        }
    )


def require_steps(index: Index) -> None:
    if "steps" not in index.sequences:
        raise ProbekitError(
            f"{index.path} holds no steps. Run `probekit extract` again with --pool steps or --force-answers."
        )
    if STEP_RULE not in index.settings:
        raise ProbekitError(
            f"{index.path} holds only some of each trace's steps, as version 0.1.0 kept them, so they cannot be "
            "numbered. Run `probekit extract` again with --pool steps, or read them with store.sequences('steps')."
        )
