"""The seeded commands write what they should, in a new folder and in one that a release wrote."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import probekit
from probekit.store.results import read_results
from released.commands import COMMANDS, frozen_files, printed_by, unpack

# Another processor rounds differently. Stored signals have 11 bits, and running scores four decimals, so a value may
# move by one step of those.
RELATIVE, ABSOLUTE = 1e-3, 2e-4
# Digests of code or of the last bit of values, sizes, the clock, and versions, which `test_frozen.py` holds.
UNSTABLE = (
    r"/(results|viewer)\.json/inputs|/results\.json/stores/[^/]+/bytes|.*\.zarr/describe/bytes|.*/step_time"
    r"|/records/.*/digest"
    r"|.*/(sampling/probe|grading/identity|grader_identity)|/stages/.*/data\.json/inputs|.*/(format_version|probekit)"
)
SEQUENCES = ("topk.tokens", "confidence", "ig.tokens")


def differences(today, expected, where):
    """Each place where two values differ: floats beyond rounding, and all else at all. Keys may be added."""
    if type(today) is not type(expected):
        yield where, today, expected
    elif isinstance(expected, dict):
        for key in expected.keys() - today.keys():
            yield f"{where}/{key}", "absent", expected[key]
        for key in (key for key in expected if key in today):
            yield from differences(today[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list) and where.endswith("/margins"):  # a sum near zero has the error of its large terms
        yield from differences(np.array(today, float), np.array(expected, float), where)
    elif isinstance(expected, list) and len(today) == len(expected):
        for index, pair in enumerate(zip(today, expected, strict=True)):
            yield from differences(*pair, f"{where}/{index}")
    elif isinstance(expected, np.ndarray):
        alike = (today.shape, today.dtype) == (expected.shape, expected.dtype)
        scale = np.nanmax(np.abs(expected), initial=0) if expected.dtype.kind == "f" else 0
        if not (alike and np.allclose(today, expected, rtol=0, atol=RELATIVE * scale, equal_nan=True)):
            yield where, today, expected
    elif isinstance(expected, float):
        if not math.isclose(today, expected, rel_tol=RELATIVE, abs_tol=ABSOLUTE):
            yield where, today, expected
    elif today != expected:
        yield where, today, expected


def assert_same(today, expected, unrecorded=""):
    found = [each for each in differences(today, expected, "") if not re.fullmatch(UNSTABLE + unrecorded, each[0])]
    lines = [f"{where}: {new!r:.300}, expected {old!r:.300}" for where, new, old in found[:20]]
    assert not found, "\n".join([f"{len(found)} difference(s):", *lines])


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def read_store(path):
    store = probekit.open_store(path)
    described = store.describe()
    return {
        "describe": described,
        "traces": store.traces.to_json(),
        "texts": sorted(store.texts()),
        "features": {
            f"{signal}.{layer}.{pool}": store.features(signal, layer, pool)
            for signal, held in described["signals"].items()
            for layer in held["layers"] or [None]
            for pool in held["pools"] or [None]
            if pool not in ("tokens", "steps")
        },
        **{name: dict(sorted(store.sequences(name))) for name in SEQUENCES},
    }


def read_folder(folder):
    """The content of every file and store, by its name."""
    content = {f"{path.relative_to(folder)}": read_store(path) for path in sorted(folder.rglob("*.zarr"))}
    for name in (name for name in frozen_files(folder) if ".zarr/" not in str(name)):
        if name.suffix == ".safetensors":
            content[str(name)] = dict(sorted(load_file(folder / name).items()))
        elif name.name == "results.json":
            content[str(name)] = read_results(folder)
        elif name.name == "replies.jsonl" or name.parts[0] == "samples":  # by id, which gain each reply as it ends
            content[str(name)] = sorted(json_lines((folder / name).read_text()), key=lambda reply: reply["id"])
        else:
            content[str(name)] = (json_lines if name.suffix == ".jsonl" else json.loads)((folder / name).read_text())
    return content


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.heavy] * (name in ("run", "eval", "probe")))
        for name in COMMANDS
        if name != "monitor"
    ],
)
def test_a_command_writes_what_it_should(workspace, name):
    expected = read_folder(Path(name))
    shutil.rmtree(name)
    printed_by(name)
    assert_same(read_folder(Path(name)), expected)


def test_the_monitor_gives_the_same_events(workspace):
    assert_same(json_lines(printed_by("monitor")), json_lines(Path("printed/monitor.txt").read_text()))


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "compare"])
def test_a_dry_run_gives_the_same_estimate(workspace, name):
    shutil.rmtree(name, ignore_errors=True)
    expected = json.loads(Path(f"printed/{name}-dry-run.json").read_text())
    assert json.loads(printed_by(name, "--dry-run")) == expected
    assert not Path(name).exists()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("run", "[ta]*/**/*"),  # its traces and activations
        ("vote", "samples/*"),
        ("stop", "samples/*"),
        ("loop", "samples/*"),
        ("eval", "replies.jsonl"),
    ],
)
def test_a_released_folder_is_taken_up_and_gives_what_a_new_one_does(workspace, monkeypatch, name, kept):
    """Training is not here, since its weights are not frozen."""

    def samples(path):
        return {row["id"]: row | {"format_version": None} for row in json_lines(path.read_text())}

    def stamps():
        """A sample that was drawn again would record more settings than a released one."""
        paths = set(Path(name).glob(kept)) & {name / each for each in frozen_files(Path(name))}
        paths = {path for path in paths if path.parent.suffix != ".zarr"}  # a store's root gets the new version
        return {p: samples(p) if p.suffix == ".jsonl" else p.stat().st_mtime_ns for p in paths}

    def results():
        content = read_folder(Path(name))
        return {key: content[key] for key in ("results.json", "predictions.jsonl", "solutions.jsonl") if key in content}

    expected = results()
    monkeypatch.chdir(unpack(workspace.with_name("released")))
    before = stamps()
    printed_by(name)
    after = stamps()
    assert before and before == {path: after[path] for path in before}  # a store gains a table of labels
    assert_same(results(), expected, r"|/results\.json/stores/[^/]+/sampling/0/(stop_token_ids|tokenizer|context)")
