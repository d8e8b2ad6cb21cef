"""Earlier versions of `results.json`."""

from typing import Any

RESULTS_VERSION = 2


def upgraded(results: dict[str, Any]) -> dict[str, Any]:
    if results["format_version"] == 1:
        results["format_version"] = 2
        if results["kind"] == "eval":
            _rename_figures(results)
        if "loop" in results:
            _merge_loop_tables(results["loop"])
    return results


def _rename_figures(results: dict[str, Any]) -> None:
    runs = [run for tests in results["models"].values() for run in tests.values()]
    for each in (*runs, *results.get("pairs", ())):
        each["metrics"] = each.pop("figures")


def _merge_loop_tables(loop: dict[str, Any]) -> None:
    """Votes at a loop's exact cost, where there are any, take the place of those that rounded up to whole samples."""
    exact = loop.pop("matched", [])
    if exact:
        loop["rows"] = [row for row in loop["rows"] if not row["name"].endswith(", at equal tokens")] + exact
    for variant in loop["variants"].values():
        if "plans" in variant:
            variant["replies"]["plan"] = variant.pop("plans")
