"""The `probekit` program."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import MISSING, Field
from difflib import get_close_matches
from typing import Any, NoReturn

import probekit
from probekit.api.command import COMMANDS
from probekit.cli.usual import USUAL
from probekit.core.errors import ProbekitError
from probekit.core.options import described, flag, value_types
from probekit.core.spelling import shell_spelling


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


@shell_spelling()
def main(argv: Sequence[str] | None = None) -> int:
    values = _parse(sys.argv[1:] if argv is None else argv)
    name, as_json = values.pop("command"), values.pop("json", False)
    from probekit.cli.endings import ending  # after parsing, to keep --help quick
    from probekit.cli.output import print_events, summarise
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
    sys.stdout.flush()
    for line in () if as_json else ending(name, values, result):
        say(line)
    return 2 if name in ("verify", "doctor") and not result["ok"] else 0


def program() -> NoReturn:
    """Schedulers send SIGTERM before they kill, which is a chance to save pending work as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())


def _parse(words: Sequence[str]) -> dict[str, Any]:
    flags = {word.partition("=")[0] for word in words}
    parser = _parser("--config" in flags, brief="--help-all" not in flags)
    values, unknown = parser.parse_known_args(words)
    if unknown:
        known = map(flag, COMMANDS[values.command].fields.values())
        near = "".join(f"Did you mean {each}? " for each in get_close_matches(unknown[0], list(known), 1, 0.8))
        advice = f"{near}See `probekit {values.command} --help-all`."
        parser.exit(2, f"error: unrecognized arguments: {' '.join(unknown)}. {advice}\n")
    return vars(values)


def _parser(has_config: bool = False, brief: bool = False) -> argparse.ArgumentParser:
    """With a config, nothing is required here."""
    parser = _Parser(
        prog="probekit",
        description="Find out what a reasoning model knows about its own correctness.",
        epilog="Begin with `probekit demo`. `probekit COMMAND --help` shows a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"probekit {probekit.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, usual in USUAL.items():
        text = COMMANDS[name].options.__doc__
        items = [item for item in COMMANDS[name].fields.values() if value_types(item)[0] != [Any]]
        rare = [item for item in items if item.default is not MISSING and item.name not in usual.split()]
        usage = " ".join(["%(prog)s", *(_usage(item) for item in items if item.default is MISSING), "[options]"])
        epilog = f"`probekit {name} --help-all` shows {len(rare)} more." if brief and rare else None
        # An abbreviation that works today would break when a later option shares its prefix.
        command = commands.add_parser(name, help=text, description=text, usage=usage, epilog=epilog, allow_abbrev=False)
        command.add_argument("--help-all", action="help", help="show every option")
        others = command.add_argument_group(None if brief else "further options")
        for item in items:
            settings = _settings(item) | (_optional(item) if has_config else {})
            if brief and item in rare:
                settings["help"] = argparse.SUPPRESS
            (others if item in rare else command).add_argument(flag(item), **settings)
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
    settings: dict[str, Any] = {"default": argparse.SUPPRESS, "help": described(item).replace("%", "%%")}
    if kind is bool:
        return settings | {"action": "store_true"}
    if several:
        settings |= {"nargs": "+", "action": "extend"}
    if not item.metadata["positional"]:
        settings |= {"required": item.default is MISSING, "metavar": {int: "N", float: "X"}.get(kind)}
    return settings | {"type": kind if kind in (int, float) else str}


def _usage(item: Field[Any]) -> str:
    value = item.name.upper() + "..." * value_types(item)[1]
    return value if item.metadata["positional"] else f"{flag(item)} {value}"


def _optional(item: Field[Any]) -> dict[str, Any]:
    return {"nargs": "*" if value_types(item)[1] else "?"} if item.metadata["positional"] else {"required": False}
