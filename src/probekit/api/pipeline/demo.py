"""`demo`: a `run` that finds something in a few minutes on a CPU."""

from contextlib import AbstractContextManager

from probekit.api.pipeline.options import DemoOptions, RunOptions
from probekit.api.pipeline.run import RunJob
from probekit.core.console import say
from probekit.data.builtin import builtin_problems
from probekit.data.memory import MemoryTable
from probekit.data.trace_files import read_traces
from probekit.models.checkpoints import Checkpoint

_SHARED = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "train": "builtin:easy",
    "prompt_template": "{question}",  # a model this small is only confused by an instruction to box its answer
}
_SHORT_ANSWERS = {
    "limit": 280,
    "samples": 16,
    "system": "",  # shorter than the model's own
    "prefill": "Answer: ",  # answers of a few tokens buy the thousands of traces that a verdict needs
    "stop_at": (".", " ", "\n"),
    "max_new_tokens": 5,
    "signals": ("topk", "mlp"),
    "pool": ("mean", "answer"),
}
_WORKED_ANSWERS = {"test": "builtin:shifted", "limit": 32, "samples": 4, "max_new_tokens": 112, "temperature": 0.7}
_TEST_PROBLEMS, _LAYER_STRIDE = 100, 4


def open_demo(options: DemoOptions) -> AbstractContextManager[RunJob]:
    earlier = options.out / "traces/builtin-easy.jsonl"
    if earlier.is_file() and earlier.stat().st_size and "prefill" not in next(read_traces(earlier)).extra["sampling"]:
        say(f"{options.out} holds an earlier release's demo, which is resumed. For today's, give a new --out.")
        return RunJob.open(RunOptions.of(_SHARED | _WORKED_ANSWERS | options.keywords()))
    shifted = [{"question": each.question, "answer": each.answer} for each in builtin_problems("shifted")]
    layers = Checkpoint(_SHARED["model"], None).config.num_hidden_layers
    own = {"test": MemoryTable("builtin-shifted", shifted[:_TEST_PROBLEMS]), "layers": range(1, layers, _LAYER_STRIDE)}
    return RunJob.open(RunOptions.of(_SHARED | _SHORT_ANSWERS | own | options.keywords()))
