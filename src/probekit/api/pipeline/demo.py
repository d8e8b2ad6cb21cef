"""`demo`: a `run` that finds something in a few minutes on a CPU."""

from contextlib import AbstractContextManager

from probekit.api.pipeline.options import DemoOptions, RunOptions
from probekit.api.pipeline.run import RunJob
from probekit.core.console import say
from probekit.data.builtin import builtin_problems
from probekit.data.memory import MemoryTable
from probekit.models.checkpoints import Checkpoint

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SETTINGS = {
    "model": _MODEL,
    "train": "builtin:easy",
    "prompt_template": "{question}",  # a model this small is only confused by an instruction to box its answer
    "limit": 280,
    "samples": 16,
    "system": "",  # shorter than the model's own
    "prefill": "Answer: ",  # answers of a few tokens buy the thousands of traces that a verdict needs
    "stop_at": (".", " ", "\n"),
    "max_new_tokens": 5,
    "signals": ("topk", "mlp"),
    "pool": ("mean", "answer"),
}
_TEST_PROBLEMS, _LAYER_STRIDE = 100, 4
_INTRODUCTION = f"""\
A small model, {_MODEL}, will answer word problems {_SETTINGS["samples"]} times each, with no working.
Each response is a trace. A probe then learns from the model's internal values which traces are right.
It trains on {_SETTINGS["limit"]} easy problems, and is also tested on {_TEST_PROBLEMS} of another kind.
It is judged by AUC, for which 0.5 is chance and 1 is perfect, against baselines that use no such values.
The model is right only about one time in twenty, so expect a warning that most answers are wrong.
This takes about 4 minutes on two cores.
"""


def open_demo(options: DemoOptions) -> AbstractContextManager[RunJob]:
    say(_INTRODUCTION)
    shifted = [{"question": each.question, "answer": each.answer} for each in builtin_problems("shifted")]
    layers = Checkpoint(_MODEL, None).config.num_hidden_layers
    test = MemoryTable("builtin-shifted", shifted[:_TEST_PROBLEMS])
    derived = {"test": test, "layers": range(1, layers, _LAYER_STRIDE)}
    return RunJob.open(RunOptions.of(_SETTINGS | derived | options.keywords()))
