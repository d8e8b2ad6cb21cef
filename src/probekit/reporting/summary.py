"""What commands return: their results, with views for a terminal, a notebook and pandas."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from probekit.core.display import as_html, as_lines
from probekit.core.errors import ProbekitError
from probekit.core.results import COMPARISON, EVAL, PROBE, SOLVE, TRAIN, page_of
from probekit.core.vocabulary import LOOP
from probekit.reporting.eval_tables import eval_summary
from probekit.reporting.frames import to_frame
from probekit.reporting.probe_tables import comparison_summary, probe_summary
from probekit.reporting.solve_tables import loop_summary, solve_summary
from probekit.reporting.training import train_summary
from probekit.reporting.wording import Parts

_SUMMARIES: dict[str, Callable[[Any], Parts]] = {
    PROBE: probe_summary,
    COMPARISON: comparison_summary,
    SOLVE: solve_summary,
    LOOP: loop_summary,
    EVAL: eval_summary,
    TRAIN: train_summary,
}


class Results(dict[str, Any]):
    """The content of `results.json`. `folder` is where that lies."""

    def __init__(self, record: Any = (), folder: Path | None = None) -> None:
        super().__init__(record)
        self.folder = folder

    def __fspath__(self) -> str:
        if self.folder is None:
            raise ProbekitError("These results have no folder. Give them as a command returned them, or their folder.")
        return str(self.folder)

    def __repr__(self) -> str:
        return f"<Results of {self.get('kind')} in {self.folder}: see .summary() and .to_pandas()>"

    def to_pandas(self, table: str | None = None) -> pd.DataFrame:
        """A row for each `metric`, with its `value` and the `low` and `high` of its 95% interval. NaN is undefined.

        The tables are these, with the default first. `probe`: evaluations, baselines, features. `compare`: selected,
        features. `solve`: strategies, and (but for the loop) rules. `eval`: metrics. `train`: log.
        """
        return to_frame(self, table)

    def summary(self) -> str:
        """As the command prints it."""
        return "\n".join(as_lines(_SUMMARIES[page_of(self)](self)))

    def _repr_html_(self) -> str:
        return as_html(_SUMMARIES[page_of(self)](self))

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(self.summary())
