"""The `probekit` program."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import MISSING, Field
from typing import Any, NoReturn

import probekit
from probekit.api.command import COMMANDS
from probekit.core.errors import ProbekitError
from probekit.core.options import flag, value_types

_ORDER = (
    *("demo", "run", "generate", "grade", "extract", "info", "verify", "export", "probe", "report", "compare"),
    *("recalibrate", "monitor", "score", "solve", "steer", "serve", "eval", "train", "templates", "doctor"),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    has_config = any(word.partition("=")[0] == "--config" for word in (sys.argv[1:] if argv is None else argv))
    values = vars(_parser(has_config).parse_args(argv))
    name, as_json = values.pop("command"), values.pop("json", False)
    from probekit.cli.output import (
        print_events,  # after parsing, to keep --help quick
        summarise,
    )
    from probekit.core.console import say

    try:
        if name == "monitor" and values.get("batch_size", 1) > 1 and not as_json:
            raise ProbekitError("A batch's responses would be printed through one another. Add --json.")
        result = getattr(probekit, name)(**values)
        if name == "monitor" and not values.get("dry_run"):
            print_events(result, as_json)
            return 0
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ProbekitError, OSError) as error:
        advice = "" if isinstance(error, ProbekitError) else ". Mend that and run the command again."
        say(f"error: {error}{advice}")
        return 2
    except KeyboardInterrupt:
        resumes = name not in ("monitor", "serve")
        say("Interrupted." + " Finished work is kept: run the same command to resume." * resumes)
        return 130
    if result is None:  # `serve`
        return 0
    if name == "train" and os.environ.get("RANK", "0") != "0":  # one of several processes prints for all
        return 0
    if values.get("dry_run"):
        say("Dry run: nothing was written.")
        as_json = True
    sys.stdout.write((json.dumps(result, indent=1) if as_json else summarise(name, result)) + "\n")
    return 2 if name in ("verify", "doctor") and not result["ok"] else 0


def program() -> NoReturn:
    """Schedulers send SIGTERM before they kill, which is a chance to save pending work as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())


def _parser(has_config: bool = False) -> argparse.ArgumentParser:
    """With a config, nothing is required here."""
    parser = _Parser(prog="probekit", description="Find out what a reasoning model knows about its own correctness.")
    parser.add_argument("--version", action="version", version=f"probekit {probekit.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in _ORDER:
        # An abbreviation that works today would break when a later option shares its prefix.
        text = COMMANDS[name].options.__doc__
        command = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        for item in COMMANDS[name].fields.values():
            if value_types(item)[0] != [Any]:
                command.add_argument(flag(item), **_settings(item) | (_optional(item) if has_config else {}))
            if value_types(item)[0] == [bool]:  # to overrule a config
                off = flag(item).replace("--", "--no-", 1)
                hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
                command.add_argument(off, dest=item.name, action="store_false", **hidden)
        if name in ("info", "verify", "monitor", "doctor"):
            command.add_argument(
                "--json", action="store_true", help="print JSON lines" if name == "monitor" else "print JSON"
            )
    return parser


def _settings(item: Field[Any]) -> dict[str, Any]:
    (kind, *_), several = value_types(item)
    text, choices = item.metadata["help"], item.metadata["choices"]
    settings: dict[str, Any] = {"default": argparse.SUPPRESS}
    if kind is bool:
        return settings | {"action": "store_true", "help": text}
    if choices:
        text += f" [{' | '.join(choices)}]"
    if item.default not in (MISSING, None, ()):
        text += f" (default: {' '.join(map(str, item.default)) if several else item.default})"
    if several:
        settings |= {"nargs": "+", "action": "extend"}
    if not item.metadata["positional"]:
        settings |= {"required": item.default is MISSING, "metavar": {int: "N", float: "X"}.get(kind)}
    return settings | {"type": kind if kind in (int, float) else str, "help": text}


def _optional(item: Field[Any]) -> dict[str, Any]:
    return {"nargs": "*" if value_types(item)[1] else "?"} if item.metadata["positional"] else {"required": False}
