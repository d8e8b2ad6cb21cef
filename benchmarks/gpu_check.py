"""Check the GPU path with no network, in under 10 minutes: tests, `doctor`, and timings at Qwen3-8B's shape.

This file needs only the standard library, so that it can first install the wheels that a machine lacks.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
# The most valuable come first, each with the most seconds that it may take.
STEPS = {"agreement": 150, "doctor": 90, "extract": 120, "generate": 90, "ig": 90, "sweep": 90, "tests": 300}
ON_REQUEST = {"scale": 1500}
MOST_SECONDS = 570  # for all the usual steps


def environment(site: str, folder: Path) -> dict[str, str]:
    """Unless probekit is installed, the wheels go into `site`, and the packages that are there are left alone."""
    wheels = sorted(folder.glob("*.whl"))
    if wheels and not all(map(find_spec, ("probekit", "zarr"))):
        flags = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--root-user-action=ignore"]
        subprocess.run([sys.executable, "-m", "pip", "install", *flags, "--target", site, *wheels], check=True)
    paths = [str(ROOT / "src"), site, *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}


def attempt(step: str, rehearse: bool, seconds: float, env: dict[str, str]) -> dict[str, Any]:
    """In a process of its own, so that a fault of the device or a hang costs no other step."""
    started = time.monotonic()
    with tempfile.NamedTemporaryFile("r") as figures:
        command = [sys.executable, "-m", "benchmarks.gpu_steps", step, figures.name, *["--rehearse"] * rehearse]
        process = subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True)
        try:
            status = process.wait(seconds)
            found = {"ok": False, "error": f"exit status {status}"} if status else json.load(figures)
        except subprocess.TimeoutExpired:
            found = {"ok": False, "error": f"stopped after {seconds:.0f} seconds"}
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return found | {"step_seconds": round(time.monotonic() - started, 1)}


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__.splitlines()[0])
    limits = STEPS | ON_REQUEST
    parser.add_argument("--steps", nargs="+", choices=limits, help="only these; `scale` runs only if it is named")
    parser.add_argument("--rehearse", action="store_true", help="at a small size, which a CPU can run")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.json"))
    options, steps = parser.parse_args(), {}
    deadline = time.monotonic() + (float("inf") if options.steps else MOST_SECONDS)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        env = environment(site, ROOT / "runs/wheels")
        for step in ("machine", *(options.steps or STEPS)):
            print(f"\n{step}", flush=True)
            seconds = max(0, min(limits.get(step, 120), deadline - time.monotonic()))
            steps[step] = attempt(step, options.rehearse, seconds, env)
            options.out.write_text(json.dumps(steps, indent=1))
            if not steps["machine"]["ok"]:
                break
    failed = [name for name, found in steps.items() if not found["ok"]]
    print(f"\nWrote {options.out}.", f"FAILED: {', '.join(failed)}." if failed else "Every step passed.")
    return not failed


if __name__ == "__main__":
    sys.exit(not main())
