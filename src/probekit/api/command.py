"""What makes a function a command: its options give its signature, and its job goes through the lifecycle."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, Field
from functools import partial, wraps
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, TypeVar

from probekit.core.errors import ProbekitError
from probekit.core.options import Address, Options, described, flag, option, value_types
from probekit.core.spelling import spelled
from probekit.data.memory import MemoryTable

Function = TypeVar("Function", bound=Callable[..., Any])
# What an option accepts from Python, by its name or else by its type. The aliases are in `types.py`.
_ACCEPTS = {"probe": "ProbeArg", "labels": "LabelsArg", "grader": "GraderArg", "on_event": "Callable[[Any], object]"}
_ACCEPTS |= dict.fromkeys(("judge", "teacher", "reward_model"), "PathArg")
_ALIASES = {MemoryTable: "TableArg", Address: "StoreArg", Path: "PathArg"}


class DryRunOptions(Options):
    dry_run: bool = option("check the input, print the disk and memory that the job needs, and stop", False)


class ConfigOptions(Options):
    config: Path | None = option(
        "a JSON or TOML file of options, like a run's config.json, whose names are spelt with - or _. An option given "
        "beside it wins, and in a shell --no-NAME turns a switch off",
        None,
    )


class Command(NamedTuple):
    options: type[Options]
    fields: dict[str, Field[Any]]  # the option behind each parameter


COMMANDS: dict[str, Command] = {}


def command(
    options: type[Options], job: str | None = None, dry_run: bool = True, without: tuple[str, ...] = ()
) -> Callable[[Function], Function]:
    """`job` names what opens the job, which is imported late since most need torch. Without one, the body runs."""
    fields = options.flat_fields() | (DryRunOptions.flat_fields() if job and dry_run else {})
    fields = {name: item for name, item in fields.items() if name not in without}
    stored = {name: item for name, item in fields.items() if name != "dry_run"}
    fields |= ConfigOptions.flat_fields() if job else {}
    parameters = sorted(map(_parameter, fields.values()), key=partial(_rank, options))

    def decorate(function: Any) -> Any:
        COMMANDS[function.__name__] = Command(options, {each.name: fields[each.name] for each in parameters})
        signature = inspect.signature(function).replace(parameters=parameters)

        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            name, given = function.__name__, signature.bind_partial(*arguments, **keywords).arguments
            if path := ConfigOptions.of(given).config:
                from probekit.api.config import read_config

                given = read_config(path, name, stored, given)
                if lacking := [
                    flag(item) for key, item in stored.items() if item.default is MISSING and key not in given
                ]:
                    raise ProbekitError(f"{path} lacks {', '.join(lacking)}. Add each to it, or give each beside it.")
            checked = options.of(signature.bind(**given).arguments)
            if not job:
                return function(**checked.keywords())
            saved = {key: value for key, value in checked.keywords().items() if key in stored}
            return _run(job, checked, DryRunOptions.of(given).dry_run, name, saved)

        listing = "\n".join(f"    {each.name}: {spelled(described(fields[each.name]))}" for each in parameters)
        call.__doc__ = f"{inspect.getdoc(function)}\n\nOptions:\n{listing}"
        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return decorate


def _rank(options: type[Options], parameter: inspect.Parameter) -> tuple[int, bool, bool]:
    """Required options come first, then the command's own, then those of the groups that it shares with others."""
    is_optional = parameter.default is not parameter.empty
    return parameter.kind, is_optional, is_optional and parameter.name not in options.__dataclass_fields__


def _parameter(item: Field[Any]) -> inspect.Parameter:
    kinds, several = value_types(item)
    one = _ACCEPTS.get(item.name) or _ALIASES.get(kinds[-1], kinds[0].__name__)
    if item.name == "model":
        one = "ModelArg" if Any in kinds else "PathArg"
    return inspect.Parameter(
        item.name,
        inspect.Parameter.POSITIONAL_OR_KEYWORD if item.metadata["positional"] else inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if item.default is MISSING else item.default,
        annotation=" | ".join([one, *[f"Iterable[{one}]"] * several, *["None"] * (item.default is None)]),
    )


def _run(opener: str, options: Options, is_dry: bool, name: str, saved: dict[str, Any]) -> Any:
    from probekit.core.job import dry_run, execute
    from probekit.store.results import EXIT_PROBE, ResultsJob

    with resolve_name(f"probekit.{opener}")(options) as job:
        result = dry_run(job) if is_dry else execute(job)
    if is_dry or not isinstance(job, ResultsJob):
        return result
    from probekit.api.cards import write_cards
    from probekit.api.config import save_config
    from probekit.reports.summary import Results

    save_config(job.out, name, saved)
    written = [EXIT_PROBE] if saved.get("early_exit") else job.outputs
    write_cards(Results(result, job.out), [each for each in job.out.glob("*probe") if each.name in written])
    if job.reported:
        from probekit.reports.report import write_report

        write_report(job.out, getattr(options, "skip_embeddings", False))
    return Results(result, job.out)
