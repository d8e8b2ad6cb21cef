"""Record what the seeded commands write as `expected.tar.xz`, and, for a release, the interface in a file:

PYTHONPATH=tests python -m released.record [INTERFACE.json]
"""

import io
import json
import re
import sys
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from support.drawing import NO_UMAP

import probekit
from probekit.cli.main import _parser
from released.commands import COMMANDS, EXPECTED, frozen_files, printed_by, unpack
from released.interface import allowed_values, members, parameters, public_objects


def record_outputs(path):
    printed = Path("printed")
    printed.mkdir()
    for name in COMMANDS:
        if name != "compare":
            (printed / f"{name}-dry-run.json").write_text(printed_by(name, "--dry-run"))
        output = printed_by(name)
        if name == "monitor":
            (printed / "monitor.txt").write_text(output)
    with tarfile.open(path, "w:xz") as archive:
        for folder in map(Path, [*COMMANDS, printed]):
            for name in frozen_files(folder):
                entry = tarfile.TarInfo(str(folder / name))  # with no owner and no time
                entry.size = (folder / name).stat().st_size
                archive.addfile(entry, io.BytesIO((folder / name).read_bytes()))


def describe_flags(command, parser):
    flags = {}
    for action in parser._actions[2:]:  # after --help and --help-all
        flag = {"type": action.type.__name__ if action.type else "bool", "required": action.required}
        flag |= {"several": action.nargs == "+"}
        if listed := re.search(r"\[(\S+(?: \| \S+)+)\]", action.help):
            flag["choices"] = listed[1].split(" | ")
        flags[(action.option_strings or [action.dest])[0]] = flag
    for name, flag in flags.items():
        if flag["type"] in ("int", "float"):
            flag |= allowed_values(command, flags, name)
    return flags


def describe_interface():
    commands = _parser()._subparsers._group_actions[0].choices
    functions = {name: getattr(probekit, name) for name in dir(probekit) if name != "ProbekitError"}
    return {
        "names": {"dir": dir(probekit), "__all__": probekit.__all__},
        "functions": {name: parameters(function) for name, function in functions.items()},
        "classes": {name: members(instance) for name, instance in public_objects().items()},
        "commands": {name: describe_flags(name, parser) for name, parser in commands.items()},
    }


def as_json(value, depth=3, indent="\n"):
    """With a line for each parameter, member or flag."""
    if not (depth and isinstance(value, dict) and value):
        return json.dumps(value)
    lines = (f'{indent} "{key}": {as_json(each, depth - 1, indent + " ")}' for key, each in value.items())
    return "{" + ",".join(lines) + indent + "}"


def main(interface):
    with TemporaryDirectory() as folder, chdir(unpack(folder, outputs=None)), mock.patch(*NO_UMAP):
        record_outputs(EXPECTED)
        if interface:
            interface.write_text(as_json(describe_interface()) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute() if sys.argv[1:] else None)
