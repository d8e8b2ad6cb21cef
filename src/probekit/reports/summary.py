"""What commands return: their results, with views for a terminal, a notebook and pandas."""

from pathlib import Path
from typing import Any

import pandas as pd

from probekit.core.display import as_html
from probekit.core.errors import ProbekitError
from probekit.core.spelling import spelled
from probekit.reports.registry import page_of

_NUMBERS = ("value", "low", "high")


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

        The tables are these, with the default first. `probe`: evaluations, baselines, features, cross, and (with
        two classes) stacked; with `early_exit`, rules and steps.
        `compare`: selected, features. `solve`: strategies, and (but for the loop) rules.
        `steer`: effects. `eval`: metrics. `train`: log. `recalibrate`: scores, or thresholds and recalibrations.
        """
        tables = page_of(self).tables()
        table = table or next(iter(tables))
        if table not in tables:
            raise ProbekitError(f"These results have no table {table!r}. They have: {', '.join(tables)}.")
        rows = [
            {**keys, "metric": name, **dict(zip(_NUMBERS, interval.numbers(), strict=True))}
            for keys, metrics in tables[table]
            for name, interval in metrics.items()
        ]
        return pd.DataFrame(rows, columns=None if rows else ["metric", *_NUMBERS])

    def summary(self) -> str:
        """The finding and what to do next, as the command prints them."""
        return "\n".join(finding_lines(self))

    def _repr_html_(self) -> str:
        return as_html([*self.summary().splitlines(), page_of(self).main_rows()])

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(self.summary())


def finding_lines(results: Results) -> list[str]:
    """The last says what to do next."""
    headline, details, next_step, _ = page_of(results).finding()
    return [f"{headline}.", *map(spelled, [*details, f"Next: {next_step}"])]
