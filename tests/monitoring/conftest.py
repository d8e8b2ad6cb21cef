from functools import cache

import pytest
from support.probes import random_probe
from support.tiny import make_tokenizer, taught, write_jsonl

import probekit
from probekit.models.model import Model
from probekit.probing.saved import save_probe


@pytest.fixture(scope="session")
def probe_for(tmp_path_factory):
    """The folder of a probe with random weights."""

    @cache
    def make(folder, *arguments, **options):
        out = tmp_path_factory.mktemp("probe")
        save_probe(random_probe(Model(folder, dtype="float32"), *arguments, **options), out)
        return out

    return make


@pytest.fixture(scope="session")
def thinker(model_of, tmp_path_factory):
    """It thinks A, and then answers 1, or else thinks B and answers 2. It can answer from half a thought too."""
    tokenizer = make_tokenizer()
    closing, rows = tokenizer.encode("\n</think>\n\n"), []
    for number, (letter, answer) in enumerate([("A", 1), ("A", 1), ("B", 2)] * 14):
        prompt = tokenizer.encode(f"<|start|>user\nPick {100 + 7 * (number // 3)}<|end|>\n<|start|>assistant\n")
        thought = tokenizer.encode(f"<think>{letter}\n\ncdefg\n\nhijklmnopq")
        reply = tokenizer.encode(f"\\boxed{{{answer}}}<|end|>")
        rows += [(prompt, thought + closing + reply), (prompt + thought[: 2 + number // 3] + closing, reply)]
    return taught(model_of(), tmp_path_factory.mktemp("thinker"), rows, 200)


@pytest.fixture(scope="session")
def picks(tmp_path_factory):
    def write(numbers, answer="1"):
        rows = [{"question": f"Pick {number}", "answer": answer} for number in numbers]
        return str(write_jsonl(tmp_path_factory.mktemp("set") / "picks.jsonl", rows))

    return write


@pytest.fixture(scope="session")
def trained(thinker, picks, tmp_path_factory):
    """The folder that `probe` wrote for the thinker."""
    folder = tmp_path_factory.mktemp("trained")
    sampling = {"samples": 4, "max_new_tokens": 48, "prompt_template": "{question}"}
    traces = probekit.generate(picks(range(100, 140)), model=thinker, out=folder / "t.jsonl", **sampling)
    probekit.grade(traces, out=traces)
    probekit.extract(traces, model=thinker, out=folder / "s.zarr", signals="mlp", layers=1, pool=["mean", "steps"])
    probekit.probe(folder / "s.zarr", out=folder / "study")
    return folder / "study"
