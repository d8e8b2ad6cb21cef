"""Earlier versions of `probe.json`. All are of two classes, and their tensors need no change.

Version 1 is a linear probe. Version 2 adds `stack`, and version 3 its `absent`.
"""

from typing import Any

PROBE_VERSION = 4


def upgraded(described: dict[str, Any]) -> dict[str, Any]:
    if described["format_version"] == PROBE_VERSION:
        return described
    described = described | {"kind": "linear", "target": "binary", "classes": []}
    if "stack" in described:
        absent = [0.0] * len(described["stack"]["members"])  # in version 2, an empty span counts as 0
        described |= {"kind": "stacked", "stack": {"absent": absent} | described["stack"]}
    return described
