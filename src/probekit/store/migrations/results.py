"""Earlier versions of `results.json`."""

from typing import Any

RESULTS_VERSION = 1


def upgraded(results: dict[str, Any]) -> dict[str, Any]:
    return results
