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
    loop["rows"] += loop.pop("matched", [])
    for variant in loop["variants"].values():
        if "plans" in variant:
            variant["replies"]["plan"] = variant.pop("plans")
