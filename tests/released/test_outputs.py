"""The seeded commands write what they wrote when released, and take up the folders that they wrote then."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import probekit
from released.commands import COMMANDS, frozen_files, printed_by

# Another processor rounds differently. Stored signals have 11 bits, and running scores four decimals, so a value may
# move by one step of those.
RELATIVE, ABSOLUTE = 1e-3, 2e-4
# These follow from the last bit of values that the same command computed, or from the clock. `probe`, which reads the
# released stores, holds the first two exactly, and the tests of resuming hold the viewer's digest.
UNSTABLE = {
    "run": r"results\.json/(inputs|stores/[^/]+/bytes)|.*\.zarr/describe/bytes",
    "vote": r"viewer\.json/inputs",
    "grpo": r".*/step_time",
}
# These were corrected: the length baseline can bend, and a verdict has more baselines to beat.
CORRECTED = r"results\.json/\w+/\d+/(\w*verdict|baselines/length)/.*|\.probekit\.json/names"
WIDENED = r".*/(evaluations/0|training_sets|comparisons|in-distribution|activations-train|partial/sets/0)/.*_ci"
STUDIES = ("run", "probe", "compare")  # their intervals were too narrow, and what they print has grown
SEQUENCES = ("topk.tokens", "confidence", "ig.tokens")


def differences(today, released, where):
    """Each place where two values differ: floats beyond rounding, and all else at all. Keys may be added."""
    if type(today) is not type(released):
        yield where, today, released
    elif isinstance(released, dict):
        if [key for key in today if key in released] != list(released):
            yield f"{where} (keys)", list(today), list(released)
        for key in (key for key in released if key in today):
            yield from differences(today[key], released[key], f"{where}/{key}")
    elif released is not None and re.fullmatch(WIDENED, where):
        if today[0] > released[0] + 0.01 or today[1] < released[1] - 0.01:  # it may only have widened
            yield where, today, released
    elif isinstance(released, list) and len(today) == len(released):
        for index, pair in enumerate(zip(today, released, strict=True)):
            yield from differences(*pair, f"{where}/{index}")
    elif isinstance(released, np.ndarray):
        alike = (today.shape, today.dtype) == (released.shape, released.dtype)
        scale = np.nanmax(np.abs(released), initial=0) if released.dtype.kind == "f" else 0
        if not (alike and np.allclose(today, released, rtol=0, atol=RELATIVE * scale, equal_nan=True)):
            yield where, today, released
    elif isinstance(released, float):
        if not math.isclose(today, released, rel_tol=RELATIVE, abs_tol=ABSOLUTE):
            yield where, today, released
    elif today != released:
        yield where, today, released


def assert_same(today, released, unstable=""):
    found = [
        each
        for each in differences(today, released, "")
        if not re.fullmatch(f"{unstable}|{CORRECTED}", each[0][1:] or "/")
    ]
    lines = [f"{where}: {new!r:.300}, released as {old!r:.300}" for where, new, old in found[:20]]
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
        elif name.name == "replies.jsonl":  # a cache by id, which gains each reply as it ends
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
def test_a_command_writes_and_prints_what_it_did(workspace, no_umap, name):
    released = read_folder(Path(name))
    shutil.rmtree(name)
    printed = printed_by(name)
    assert_same(read_folder(Path(name)), released, UNSTABLE.get(name, ""))
    assert name in STUDIES or printed == Path(f"printed/{name}.txt").read_text()


def test_the_monitor_gives_the_same_events(workspace):
    assert_same(json_lines(printed_by("monitor")), json_lines(Path("printed/monitor.txt").read_text()))


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in ("probe", "compare")])
def test_a_dry_run_gives_the_same_estimate(workspace, name):
    shutil.rmtree(name, ignore_errors=True)
    found, released = (
        json.loads(printed_by(name, "--dry-run")),
        json.loads(Path(f"printed/{name}-dry-run.json").read_text()),
    )
    if name in ("sft", "grpo"):  # the release left their activations out
        assert found.pop("memory_bytes") > released.pop("memory_bytes")
    assert found == released
    assert not Path(name).exists()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("run", "[tga]*/**/*"),  # its traces, graded traces and activations; the study gains a stacked probe
        ("vote", "samples/*"),
        ("stop", "samples/*"),
        ("loop", "samples/*"),
        ("eval", "replies.jsonl"),
    ],
)
def test_a_released_folder_is_taken_up_and_not_made_again(workspace, no_umap, name, kept):
    """Training is not here, since its weights are not frozen. It goes by the recipe and digests compared above."""

    def stamps():
        paths = set(Path(name).glob(kept)) & {name / each for each in frozen_files(Path(name))}
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}

    released, before = read_folder(Path(name)), stamps()
    assert printed_by(name) == Path(f"printed/{name}.txt").read_text() or name in STUDIES
    assert before and before.items() <= stamps().items()  # a store gains a table of labels, with the answers
    assert_same(read_folder(Path(name)), released, UNSTABLE.get(name, ""))
