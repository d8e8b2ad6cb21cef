"""`--config`: a command's options in a file, which every folder of results gets too."""

import json
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import Field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from probekit.core import VERSION
from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.core.files import check_version, write_json
from probekit.data.records import fold
from probekit.data.text import read_text

FORMAT_VERSION = 1
_NAME = "config.json"
_UNSAVED = "unsaved"  # the options that were objects in memory, or held a key
_KEY = re.compile(r"-*(api.key|hf.token)=")  # among vLLM's options


def read_config(path: Path, command: str, fields: Mapping[str, Field[Any]], given: Mapping[str, Any]) -> dict[str, Any]:
    """The file's options, under those that were `given`. Names may be spelt as flags or as keywords."""
    stored = _parsed(path)
    check_version({"format_version": stored.pop("format_version", 1)}, FORMAT_VERSION, path)
    if (owner := stored.pop("command", command)) != command:
        raise ProbekitError(f"{path} holds the options of `probekit {owner}`. Give it to that command.")
    if lacking := [name for name in stored.pop(_UNSAVED, ()) if name not in given]:
        raise ProbekitError(f"{path} could not save {', '.join(lacking)}. Give each again, beside the config.")
    names, found = {fold(name): name for name in fields}, {}
    for key, value in stored.items():
        if (name := names.get(fold(key))) in found:
            raise ProbekitError(f"{path} gives {name} twice. Keep one.")
        if name:
            found[name] = value
        elif key != "probekit":
            near = "".join(f"Did you mean {each}? " for each in get_close_matches(key, fields, 1))
            raise ProbekitError(f"{path}: {command} has no option {key!r}. {near}See `probekit {command} --help-all`.")
    return {name: value for name, value in found.items() if value is not None} | dict(given)


def _parsed(path: Path) -> dict[str, Any]:
    if not (parse := {".json": json.loads, ".toml": tomllib.loads}.get(path.suffix.lower())):
        raise ProbekitError(f"--config takes a .json or a .toml file, such as DIR/{_NAME}, and not {path}.")
    text = read_text(path)
    try:
        stored = parse(text)
    except (ValueError, RecursionError) as error:
        raise ProbekitError(f"{path} is not valid {path.suffix[1:].upper()} ({error}). Mend it.") from None
    if not isinstance(stored, dict):
        raise ProbekitError(f"{path} must give each option's name and value, as a run's {_NAME} does.")
    return stored


def save_config(folder: Path, command: str, options: Mapping[str, Any]) -> None:
    """Defaults are saved too. A file of this name that probekit did not write is the user's, and stays."""
    saved = {name: value for name, value in options.items() if _is_plain(value)}
    header = {"format_version": FORMAT_VERSION, "probekit": VERSION, "command": command}
    unsaved = {_UNSAVED: list(names)} if (names := [name for name in options if name not in saved]) else {}
    config, path, earlier = json.loads(json.dumps(header | unsaved | saved, default=str)), folder / _NAME, {}
    with suppress(ProbekitError):
        earlier = _parsed(path)
    if path.exists() and not earlier.keys() >= header.keys():
        warn(f"{path} is not probekit's own, so the options of this run are not saved there.")
    elif config != earlier:
        write_json(path, config)


def saved_options(folder: Path) -> dict[str, Any]:
    """Empty unless the folder's config is ours, and enough to run its command again."""
    with suppress(ProbekitError):
        if "probekit" in (saved := _parsed(folder / _NAME)) and _UNSAVED not in saved:
            return saved
    return {}


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | Path | None) and not (isinstance(value, str) and _KEY.match(value))
