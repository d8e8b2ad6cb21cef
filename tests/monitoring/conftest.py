from functools import cache

import numpy as np
import pytest
import torch
from support.tiny import make_tokenizer, write_jsonl
from transformers import AutoModelForCausalLM

import probekit
from probekit.models.model import Model
from probekit.probing.saved import PartialProbe, Probe, save_probe

WIDTHS = {"topk": 22, "attention": 24, "neurons": 48, "ig": 32}


@pytest.fixture(scope="session")
def probe_for(tmp_path_factory):
    """The folder of a probe with random weights. `partial` is `steps`, `mean` or None."""

    @cache
    def make(folder, signal="mlp", pool="mean", layer=1, partial="mean", reach=0.0):
        model, generator = Model(folder, dtype="float32"), np.random.default_rng(0)

        def arrays(name):
            width = WIDTHS.get(name, 32)
            centre, weight = generator.normal(size=(2, width)).astype(np.float32)
            sketch = (reach * generator.normal(size=(width, 32))).astype(np.float32)
            return centre - 4 * (name == "topk"), 0.1 * weight, sketch

        layer, (centre, weight, sketch) = None if signal in ("topk", "ig") else layer, arrays(signal)
        source = (signal, layer) if partial == "steps" else ("topk", None)
        head = partial and PartialProbe(*source, partial, 0.3, 30, *arrays(source[0]), np.array([1, 0.5, -1, 0.3, 0.2]))
        recipe = {
            "model": folder, "layers": 3, "dtype": "float32", "first_tokens": 16, "config": model.checkpoint.behaviour,
            "weights": model.fingerprint, "tokenizer": model.tokenizer_fingerprint,
        } | ({"ig": {"target": "first", "steps": 2}} if signal == "ig" else {})  # fmt: skip
        out = tmp_path_factory.mktemp("probe")
        save_probe(Probe(signal, layer, pool, centre, weight, 0.1, recipe, [], sketch, None, head), out)
        return out

    return make


@pytest.fixture(scope="session")
def thinker(model_of, tmp_path_factory):
    """It thinks A, and then answers 1, or else thinks B and answers 2. It can answer from half a thought too."""
    tokenizer, network = make_tokenizer(), AutoModelForCausalLM.from_pretrained(model_of())
    closing, rows = tokenizer.encode("\n</think>\n\n"), []
    for number, (letter, answer) in enumerate([("A", 1), ("A", 1), ("B", 2)] * 14):
        prompt = tokenizer.encode(f"<|start|>user\nPick {100 + 7 * (number // 3)}<|end|>\n<|start|>assistant\n")
        thought = tokenizer.encode(f"<think>{letter}\n\ncdefg\n\nhijklmnopq")
        reply = tokenizer.encode(f"\\boxed{{{answer}}}<|end|>")
        rows.append((prompt + thought + closing + reply, [-100] * len(prompt) + thought + closing + reply))
        given = prompt + thought[: 2 + number // 3] + closing
        rows.append((given + reply, [-100] * len(given) + reply))
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(row[side]) for row in rows], True, padding)
        for side, padding in enumerate((0, -100))
    )
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(200):
        optimiser.zero_grad()
        network(ids, labels=labels).loss.backward()
        optimiser.step()
    folder = tmp_path_factory.mktemp("thinker")
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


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
