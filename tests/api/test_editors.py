"""What mypy and an editor's completion see of the public functions."""

import re
from pathlib import Path

import jedi
import pytest
from mypy import api

from probekit.api.command import COMMANDS

pytestmark = pytest.mark.heavy
PROGRAM = """\
from pathlib import Path
from typing import assert_type

import probekit
from probekit.inference.monitoring.job import Monitor
from probekit.reports.summary import Results
from probekit.store.reader import Store

traces = assert_type(probekit.generate("builtin", model="m", out="t.jsonl", samples=4), Path)
store = assert_type(probekit.extract(traces, model=Path("m"), layers=[1, -1], signals="mlp"), Store)
results = assert_type(probekit.probe(store, out="study", labels=[{"id": "a", "label": True}]), Results)
probe = probekit.load_probe("study/probe")
assert_type(probekit.monitor(model="m", probe=probe, prompt="Why?"), Monitor)
assert_type(probekit.compare([results, "other"], out="both"), Results)
assert_type(probekit.extract(traces, model="m", dry_run=True), dict[str, int])
probekit.generate("builtin", model="m", out="t.jsonl", sample=4)  # wrong
probekit.generate("builtin", model="m", out="t.jsonl", samples="4")  # wrong
probekit.probe(store)  # wrong
probekit.grade(traces, out="g.jsonl").features  # wrong
probekit.prove  # wrong
"""


def test_mypy_knows_the_keywords_and_what_is_returned(tmp_path):
    (tmp_path / "user.py").write_text(PROGRAM)
    libraries = "torch.*,transformers.*,pandas.*,numpy.*,sklearn.*,scipy.*,matplotlib.*,zarr.*,peft.*,ray.*,nnsight.*"
    libraries += ",datasets.*,accelerate.*,transformer_lens.*,xarray.*,trl.*"  # they take minutes to read
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {Path(__file__).parents[2] / 'src'}\nfollow_imports = silent\n"
        f"ignore_missing_imports = True\n[mypy-{libraries}]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    printed = api.run([str(tmp_path / "user.py"), f"--config-file={tmp_path}/mypy.ini", f"--cache-dir={tmp_path}"])[0]
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"user\.py:(\d+): error", printed))) == wrong, printed


@pytest.mark.parametrize("name", COMMANDS)
def test_completion_offers_every_keyword(name):
    offered = jedi.Script(f"import probekit\nprobekit.{name}(").complete()
    assert {f"{keyword}=" for keyword in COMMANDS[name].fields} <= {each.name for each in offered}
