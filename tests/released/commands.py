"""The seeded commands whose output is frozen, and how to run them."""

import io
import shlex
import shutil
import tarfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from probekit.cli.main import main

FROZEN = Path(__file__).parents[1] / "frozen/released"
# Archives, since the stores alone are hundreds of small files.
RELEASED, EXPECTED = FROZEN / "outputs.tar.xz", Path(__file__).with_name("expected.tar.xz")

_MODEL = "--model model --device cpu"
_SAMPLING = f"{_MODEL} --max-new-tokens 40 --seed 3"
_TRAINING = f"{_SAMPLING} --limit 8 --max-steps 2 --step-problems 2 --learning-rate 1e-4 --micro-batch 8 --samples 4"

# Each writes the folder of its name, and may read those of the commands above it.
COMMANDS = {
    "run": f"run --train train.jsonl --test test.jsonl {_SAMPLING} --samples 4 --temperature 0.9 --top-p 0.98"
    " --signals topk mlp attention ig --pool first mean --first-tokens 4 --ig-steps 2 --out run",
    "probe": "probe run/activations/train.zarr --test run/activations/test.zarr --signals mlp --layers -1"
    " --select pooled --cut-off wrong --seed 3 --device cpu --out probe",
    "number": "probe run/activations/train.zarr --signals mlp --label-column level --device cpu --out number",
    "classes": "probe run/activations/train.zarr --signals mlp --label-column subject --device cpu --out classes",
    "compare": "compare run probe --out compare",
    "score": f"score run/graded/test.jsonl {_MODEL} --probe run/probe --out score/scored.jsonl",
    "stacked": f"score run/graded/test.jsonl {_MODEL} --probe run/stacked-probe --out stacked/scored.jsonl",
    "steer": f"steer new.jsonl {_MODEL} --probe probe/probe --strengths -2 2 --limit 12 --out steer",
    "monitor": f"monitor --prompts new.jsonl --limit 2 {_MODEL} --probe run/probe --json",
    "vote": f"solve new.jsonl {_MODEL} --probe run/probe --strategy probe-weighted --samples 4 --limit 24"
    " --risk 0.3 --delta 0.3 --ig-steps 2 --out vote",
    "stop": f"solve test.jsonl {_MODEL} --probe run/probe --samples 4 --stop abandon --risk 0.3 --delta 0.3"
    " --calibration new.jsonl --limit 20 --view 0 --out stop",
    "loop": f"solve test.jsonl {_SAMPLING} --strategy loop --limit 6 --samples 3 --passes 2 --failures 2"
    " --ablations no-planning --out loop",
    "eval": f"eval all train.jsonl {_SAMPLING} --samples 1 --out eval",
    "sft": f"train sft train.jsonl {_TRAINING} --out sft",
    "grpo": f"train grpo train.jsonl {_TRAINING} --out grpo",
}


def unpack(folder, outputs=RELEASED):
    """Fill a working folder with the model and the problem sets, and with what the commands wrote."""
    shutil.copytree(FROZEN / "inputs", folder, dirs_exist_ok=True)
    if outputs:
        with tarfile.open(outputs) as archive:
            archive.extractall(folder, filter="data")
    return folder


def call(arguments):
    """The exit status, the output and the messages of `probekit` with these arguments."""
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as messages:
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue(), messages.getvalue()


def printed_by(name, *more):
    """Run one of the commands in the working folder."""
    status, output, messages = call([*shlex.split(COMMANDS[name]), *more])
    assert status == 0, messages
    return output


def frozen_files(folder):
    """The files of an output folder that are worth keeping: all but drawings, cards, weights and hidden files."""
    left_out = {"figures", "report.html", "README.md", "model", "checkpoints"}
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in names if left_out.isdisjoint(name.parts) and name.name[0] != ".")
