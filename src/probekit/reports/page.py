"""The one interface through which results of any kind are shown: in a terminal, in pandas, and as a report."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from probekit.core.stats.intervals import Interval, intervals_in
from probekit.reports.wording import Rows, bracketed

MOST_DETAILS = 8  # of one sort, in a finding
Action = Literal["use", "more problems", "more tokens"] | None
Stored = TypeVar("Stored", bound=Mapping[str, Any])
Figures = dict[str, Callable[[], np.ndarray] | None]  # what draws each, by file name; None if there is nothing to draw


class Finding(NamedTuple):
    """What a report opens with."""

    headline: str
    details: list[str]
    next_step: str  # code in it is between backticks
    action: Action = None  # the kind of step that is, where a command can be given for it


class Measurement(NamedTuple):
    """The metrics of one thing, such as a baseline on a set. In a tidy table, each is a row."""

    of: dict[str, object]  # the columns that say which thing
    metrics: dict[str, Interval]


Tables = dict[str, list[Measurement]]  # by name; the first is the default


def measurement(record: Mapping[Any, Any], /, *estimates: str, **of: object) -> Measurement:
    """Every metric that a record stores with an interval, and the named point `estimates`."""
    return Measurement(of, intervals_in(record) | {name: Interval(record[name]) for name in estimates})


class Page(Generic[Stored]):
    """A kind needs only `finding` and `tables`, and a call of `register_page`."""

    template: ClassVar[Path] = Path(__file__).parent / "templates/page.html"  # which any other extends
    helpers: ClassVar[Sequence[ModuleType]] = ()  # that the template uses by name, besides `page` and `results`
    slow_figures: ClassVar[Sequence[str]] = ()  # the report is first written without these

    def __init__(self, results: Stored, folder: Path | None) -> None:
        """Only figures and the template may read the folder."""
        self.results, self.folder = results, folder or Path()

    def finding(self) -> Finding:
        raise NotImplementedError

    def tables(self) -> Tables:
        raise NotImplementedError

    def figures(self) -> Figures:
        return {}

    def main_rows(self) -> Rows:
        """The default table, with a column for each metric."""
        cells = [
            each.of | {name: bracketed(interval) for name, interval in each.metrics.items()}
            for each in next(iter(self.tables().values()))
        ]
        header = list(dict.fromkeys(name for row in cells for name in row))
        return [header, *([row.get(name, "-") for name in header] for row in cells)]
