"""probekit against itself: with a shared prefix, on a busy machine, in half precision, and with more answers."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import probekit
from benchmarks import generation
from benchmarks.extraction import ours
from benchmarks.harness import once, race, verdict
from benchmarks.workloads import HOME, SAMPLES, random_model, random_traces, real_model, real_traces
from probekit.data.builtin import builtin_problems
from probekit.data.grading.groups import group_answers
from probekit.data.trace_files import read_traces
from probekit.models.model import Model
from probekit.models.text import encode

_BUSY = "import torch\ntorch.set_num_threads(2)\nx = torch.rand(512, 512)\nprint(flush=True)\nwhile True: x @ x"


def prefix() -> None:
    """The five examples are other built-in questions, each with one of the model's own responses."""
    model, traces = Model(real_model()), list(read_traces(real_traces()))
    pairs = zip(builtin_problems("easy")[-5:], traces[::4], strict=False)
    shots = "".join(f"Question: {problem.question}\nAnswer: {trace.response}\n\n" for problem, trace in pairs)
    ids, path = encode(model.tokenizer, shots), HOME / "five-shot.jsonl"
    longer = (
        replace(t, prompt=shots + (t.prompt or ""), prompt_token_ids=ids + (t.prompt_token_ids or [])) for t in traces
    )
    path.write_bytes(b"".join(trace.to_line() for trace in longer))
    print(f"  {len(traces)} traces, and a prefix of {len(ids)} tokens")
    once(partial(ours, model, real_traces(), layers=0))
    none, five = race({"none": partial(ours, model, real_traces()), "five-shot": partial(ours, model, path)}).values()
    verdict("extract with a five-shot prefix over none", five.seconds / none.seconds, at_most=1.5)
    sample = partial(generation.ours, model, samples=SAMPLES, max_new_tokens=32)
    none, five = race({"generate, none": sample, "generate, five-shot": partial(sample, system=shots)}).values()
    verdict("generate with a five-shot prefix over none, 32 new tokens", five.seconds / none.seconds)


def store() -> None:
    def size(found: Any) -> tuple[int, int]:
        files = (file for file in found.path.rglob("*") if file.is_file())
        sizes = [(file.stat().st_size, file.parent.name == "mlp") for file in files]
        return sum(size for size, _ in sizes), sum(size for size, is_mlp in sizes if is_mlp)

    traces = real_traces()
    whole, half = (once(partial(ours, Model(real_model(), dtype=d), traces, size))[0] for d in ("float32", "bfloat16"))
    verdict("a bfloat16 model's activations over float32 values", half[1] / whole[1], at_most=0.5)
    verdict("the same for the whole store of three signals", half[0] / whole[0])


def busy() -> None:
    shape = {"hidden_size": 1024, "intermediate_size": 384, "num_attention_heads": 1, "num_key_value_heads": 1}
    model, traces = (
        random_model("wide", 2048, num_hidden_layers=28, **shape),
        random_traces("probe", 2048, 4, [8] * 2000),
    )
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        once(partial(probekit.extract, traces, model=model, out=Path(folder, "s.zarr"), signals="mlp", pool="mean"))

        def alone() -> None:
            with tempfile.TemporaryDirectory(dir=folder) as out:
                probekit.probe(Path(folder, "s.zarr"), out=out, device="cpu")

        first = race({"probe alone": alone})["probe alone"]
        with subprocess.Popen([sys.executable, "-c", _BUSY], stdout=subprocess.PIPE) as other:
            try:
                other.stdout.readline()
                (second,) = race({"probe beside a two-thread job": alone}).values()
            finally:
                other.kill()
    verdict("probe beside a two-thread job over alone", second.seconds / first.seconds, at_most=3)


def groups() -> None:
    """Every answer differs, and needs the symbolic verifier. No answer comes twice, so no cache helps."""
    starts = iter(range(2, 10**6, 1000))

    def group(count: int) -> None:
        start = next(starts)
        group_answers([f"\\sqrt{{{n}}} + {n % 7}\\pi" for n in range(start, start + count)])

    group(8)
    few, many = race({f"{count} answers": partial(group, count) for count in (32, 256)}).values()
    verdict("time for eight times the answers", many.seconds / few.seconds, at_most=12)
