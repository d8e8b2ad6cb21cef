"""Which page shows which kind of results."""

from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from probekit.core.errors import ProbekitError

if TYPE_CHECKING:
    from probekit.reports.page import Page

_PAGES: dict[str, str] = {}


def register_page(kind: str, page: str) -> None:
    """`page` is `module:Class`, which is imported on first use.

    `KIND.KEY` stands for the results of that kind which have that key.
    """
    _PAGES[kind] = page


def page_of(results: Mapping[str, Any], folder: Path | None = None) -> "Page[Any]":
    kind = results["kind"]
    for name in (*(f"{kind}.{key}" for key in results), kind):
        if name in _PAGES:
            return resolve_name(_PAGES[name])(results, folder)
    raise ProbekitError(f"probekit did not write results of the kind {kind!r}. Give the --out folder of a command.")


register_page("probe", "probekit.reports.pages.probe:ProbePage")
register_page("probe.early_exit", "probekit.reports.pages.exit:ExitPage")
register_page("recalibration", "probekit.reports.pages.recalibration:RecalibrationPage")
register_page("recalibration.guarantee", "probekit.reports.pages.recalibration:ThresholdPage")
register_page("probe.unit", "probekit.reports.pages.parts:PartsPage")
register_page("comparison", "probekit.reports.pages.comparison:ComparisonPage")
register_page("solve", "probekit.reports.pages.solve:SolvePage")
register_page("steer", "probekit.reports.pages.steer:SteerPage")
