"""Find out what a reasoning model knows about its own correctness.

Each command is a function here, with the same options as keywords. Whatever needs torch loads on first use.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from probekit.api.files import export, info, report, templates, verify
from probekit.api.jobs import (
    compare,
    demo,
    doctor,
    extract,
    generate,
    grade,
    monitor,
    probe,
    recalibrate,
    run,
    score,
    serve,
    solve,
    steer,
    train,
)
from probekit.api.jobs import eval as eval
from probekit.core import VERSION
from probekit.core.errors import ProbekitError

__version__ = VERSION
# `eval` is left out, or `from probekit import *` would put it in the place of Python's own.
__all__ = [
    "LinearProbe", "ProbekitError", "Scorer", "compare", "demo", "doctor", "export", "extract", "generate", "grade",
    "info", "inspect_scorer", "load_probe", "monitor", "open_store", "plot", "probe", "recalibrate",
    "register_architecture", "register_signal", "report", "run", "score", "serve", "solve", "steer", "templates",
    "train", "trl_reward", "verify",
]  # fmt: skip
_LAZY = {
    "LinearProbe": "probes.estimator",
    "Scorer": "inference.monitoring.scorer",
    "inspect_scorer": "inference.integrations.inspect_ai",
    "load_probe": "probes.saved",
    "open_store": "store.reader",
    "plot": "reports.report",
    "register_architecture": "models.extensions",
    "register_signal": "models.signals.custom",
    "trl_reward": "inference.integrations.trl",
}

if TYPE_CHECKING:
    from probekit.inference.integrations.inspect_ai import inspect_scorer
    from probekit.inference.integrations.trl import trl_reward
    from probekit.inference.monitoring.scorer import Scorer
    from probekit.models.extensions import register_architecture
    from probekit.models.signals.custom import register_signal
    from probekit.probes.estimator import LinearProbe
    from probekit.probes.saved import load_probe
    from probekit.reports.report import plot
    from probekit.store.reader import open_store
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'probekit' has no attribute {name!r}")
        return resolve_name(f"probekit.{_LAZY[name]}:{name}")


def __dir__() -> list[str]:
    return [*__all__, "eval"]
