"""Find out what a reasoning model knows about its own correctness.

Each command is a function here, with the same options as keywords. Names load on first use, because most of
them need torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from probekit.core.errors import ProbekitError

if TYPE_CHECKING:
    from probekit.commands.compare import compare
    from probekit.commands.demo import demo
    from probekit.commands.eval import eval as eval
    from probekit.commands.export import export
    from probekit.commands.extract import extract
    from probekit.commands.generate import generate
    from probekit.commands.grade import grade
    from probekit.commands.info import info
    from probekit.commands.monitor import monitor
    from probekit.commands.plot import plot
    from probekit.commands.probe import probe
    from probekit.commands.report import report
    from probekit.commands.run import run
    from probekit.commands.score import score
    from probekit.commands.solve import solve
    from probekit.commands.templates import templates
    from probekit.commands.train import train
    from probekit.commands.verify import verify
    from probekit.models.extensions import register_architecture, register_signal
    from probekit.probing.estimator import LinearProbe
    from probekit.probing.saved import load_probe
    from probekit.store.reader import open_store

__version__ = "0.1.0"
__all__ = [
    "LinearProbe",
    "ProbekitError",
    "compare",
    "demo",
    "export",
    "extract",
    "generate",
    "grade",
    "info",
    "load_probe",
    "monitor",
    "open_store",
    "plot",
    "probe",
    "register_architecture",
    "register_signal",
    "report",
    "run",
    "score",
    "solve",
    "templates",
    "train",
    "verify",
]
_NAMES = [*__all__, "eval"]  # which `from probekit import *` must not put in the place of Python's own

_HOMES = {
    "LinearProbe": "probing.estimator",
    "register_architecture": "models.extensions",
    "register_signal": "models.extensions",
    "load_probe": "probing.saved",
    "open_store": "store.reader",
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module 'probekit' has no attribute {name!r}")
    return getattr(import_module(f"probekit.{_HOMES.get(name, f'commands.{name}')}"), name)


def __dir__() -> list[str]:
    return _NAMES
