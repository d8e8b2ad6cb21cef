"""What makes a signature a command: its keywords become checked options, and its job goes through the lifecycle."""

import inspect
from collections.abc import Callable
from dataclasses import Field, dataclass
from functools import wraps
from pkgutil import resolve_name
from typing import Any, TypeVar, get_overloads

from probekit.core.options import Options, option

Function = TypeVar("Function", bound=Callable[..., Any])


class DryRunOptions(Options):
    dry_run: bool = option("check the input, print the disk and memory that the job needs, and stop", False)


@dataclass(frozen=True)
class Command:
    options: type[Options]
    signature: inspect.Signature

    @property
    def fields(self) -> dict[str, Field[Any]]:
        """The option behind each parameter."""
        known = self.options.flat_fields() | DryRunOptions.flat_fields()
        return {name: known[name] for name in self.signature.parameters}


COMMANDS: dict[str, Command] = {}


def command(options: type[Options], job: str | None = None) -> Callable[[Function], Function]:
    """`job` names what opens the job, which is imported late since most need torch. Without one, the body runs.

    A function that takes `dry_run` returns another type with it, so it has two overloads. The last is its signature.
    """

    def decorate(function: Any) -> Any:
        declared = (get_overloads(function) or [function])[-1]
        COMMANDS[function.__name__] = found = Command(options, inspect.signature(declared))

        @wraps(declared)
        def call(*arguments: Any, **keywords: Any) -> Any:
            given = found.signature.bind(*arguments, **keywords).arguments
            checked = options.of(given)
            return _run(job, checked, DryRunOptions.of(given).dry_run) if job else function(**checked.keywords())

        listing = "\n".join(f"    {name}: {item.metadata['help']}" for name, item in found.fields.items())
        call.__doc__ = f"{inspect.getdoc(declared)}\n\nOptions:\n{listing}"
        return call

    return decorate


def _run(opener: str, options: Options, is_dry: bool) -> Any:
    from probekit.core.console import say
    from probekit.core.job import ResultsJob, dry_run, execute

    with resolve_name(f"probekit.{opener}")(options) as job:
        result = dry_run(job) if is_dry else execute(job)
    if is_dry or not isinstance(job, ResultsJob):
        return result
    from probekit.reporting.summary import Results

    if job.reported:
        from probekit.reporting.report import write_report

        say(f"Wrote {write_report(job.out)}")
    return Results(result, job.out)
