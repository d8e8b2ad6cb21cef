"""Prints `jobs.pyi`, since editors and type checkers cannot see a signature that is made at import."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from probekit.api import jobs
from probekit.api.command import COMMANDS

_HEADER = """# Generated from the options by `make stub`. Do not edit.
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, overload

from probekit.api.types import GraderArg, LabelsArg, ModelArg, Needs, PathArg, ProbeArg, StoreArg, TableArg
from probekit.engines.doctor.results import Diagnosis
from probekit.inference.monitoring.job import Monitor
from probekit.reports.summary import Results
from probekit.store.reader import Store
"""


def declarations(function: Callable[..., Any]) -> Iterator[str]:
    """A dry run returns another type, and with a config nothing is required, so each has an overload of its own."""
    name, signature = function.__name__, inspect.signature(function)
    positional, keywords = list[str](), list[str]()
    for each in signature.parameters.values():
        shown = repr(each.default) if isinstance(each.default, int | float | str | tuple | None) else "..."
        text = f"{each.name}: {each.annotation}" + ("" if each.default is each.empty else f" = {shown}")
        (keywords if each.kind is each.KEYWORD_ONLY else positional).append(text + ",")
    if "dry_run" in signature.parameters:
        yield f"@overload\ndef {name}({''.join(positional)} *, dry_run: Literal[True], **options: Any) -> Needs: ..."
    yield f"@overload\ndef {name}(*, config: PathArg, **options: Any) -> {signature.return_annotation}: ..."
    yield "@overload"
    yield f"def {name}({''.join(positional)} *, {''.join(keywords)}) -> {signature.return_annotation}:"
    yield f'    """{inspect.getdoc(inspect.unwrap(function))}"""'


if __name__ == "__main__":
    print(
        _HEADER, *(line for name in COMMANDS if name in vars(jobs) for line in declarations(vars(jobs)[name])), sep="\n"
    )
