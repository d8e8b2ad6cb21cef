"""A store's steps, as a table."""

import numpy as np
import pandas as pd

from probekit.core.errors import ProbekitError
from probekit.store.index import Index
from probekit.store.layout import STEP_RULE


def steps_table(index: Index) -> pd.DataFrame:
    require_steps(index)
    return steps_frame(index.traces["id"], [last_tokens for _, last_tokens in index.pieces("steps", None)])


def steps_frame(ids: pd.Series, last_tokens: list[np.ndarray]) -> pd.DataFrame:
    ends = [each + 1 for each in last_tokens]
    counts = list(map(len, ends))
    return pd.DataFrame(
        {
            "id": ids.repeat(counts).reset_index(drop=True),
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
