import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_rehearsal_passes_every_step_and_writes_its_figures(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--out", tmp_path / "figures.json"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    steps = json.loads((tmp_path / "figures.json").read_text())
    assert list(steps) == ["machine", "agreement", "doctor", "extract", "generate", "ig", "sweep", "tests"]
    assert steps["generate"]["probekit"]["tokens_per_second"] > 0
    assert "1 passed" in steps["tests"]["summary"]
