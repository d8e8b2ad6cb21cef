"""Results in brief, for a terminal or a notebook."""

from pathlib import Path
from typing import Any

from probekit.core.display import Table, as_html, as_lines
from probekit.core.errors import ProbekitError
from probekit.core.results import COMPARISON, EVAL, PROBE, SOLVE, TRAIN, page_of
from probekit.reporting.paper_tables import eval_summary, loop_brief
from probekit.reporting.solve_tables import solve_brief
from probekit.reporting.training import train_summary
from probekit.reporting.wording import comparison_summary, probe_summary


class Results(dict[str, Any]):
    """The content of `results.json`. `folder` is where that lies."""

    def __init__(self, record: Any = (), folder: Path | None = None) -> None:
        super().__init__(record)
        self.folder = folder

    def __fspath__(self) -> str:
        if self.folder is None:
            raise ProbekitError("These results have no folder. Give them as a command returned them, or their folder.")
        return str(self.folder)

    def _parts(self) -> list[str | Table]:
        briefs = {PROBE: probe_summary, COMPARISON: comparison_summary, EVAL: eval_summary, TRAIN: train_summary}
        return (briefs | {SOLVE: solve_brief, "loop": loop_brief})[page_of(self)](self)

    def summary(self) -> str:
        """As the command prints it."""
        return "\n".join(as_lines(self._parts()))

    def _repr_html_(self) -> str:
        return as_html(self._parts())

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(self.summary())
