from functools import partial

import numpy as np
import pytest
import torch
from support import reference
from support.tiny import CONFIGS, make_tokenizer, random_traces, read_jsonl, save_model, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.cli.main import main
from probekit.models.model import Model
from probekit.models.signals.base import Signal
from probekit.models.signals.custom import CustomSignal
from probekit.models.signals.forward import Pooler
from probekit.models.signals.function_digests import deep_digest
from probekit.models.signals.registry import BUILT_IN, register
from probekit.models.text import encode, render_prompt

SIZES = CONFIGS["llama"]


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    monkeypatch.setattr("probekit.models.signals.registry._SIGNALS", {signal.name: signal for signal in BUILT_IN})
    monkeypatch.setattr("probekit.models.extensions._ARCHITECTURES", {})


@pytest.fixture
def traces(tmp_path):
    """Their prompts are chats, as the monitor's are."""
    tokenizer, rows = make_tokenizer(), random_traces({length: [12, 17] for length in range(4, 14)})
    for row in rows:
        row["prompt_token_ids"] = encode(tokenizer, render_prompt(tokenizer, row["question"], None))
    return write_jsonl(tmp_path / "t.jsonl", rows)


def plain_mean(model, trace, path, transform=lambda rows: rows):
    network, seen = reference.load(model), []
    network.get_submodule(path).register_forward_hook(
        lambda _, __, out: seen.append(out[0] if isinstance(out, tuple) else out)
    )
    with torch.no_grad():
        network(torch.tensor([trace["prompt_token_ids"] + trace["response_token_ids"]]))
    return transform(seen[0][0, len(trace["prompt_token_ids"]) :]).mean(0).numpy()


def definition(transform):
    return CustomSignal("mine", "", transform).settings()["signal mine"]


class LastState(Signal):
    """A signal with its own computation, and no layers."""

    name = "last_state"

    def width(self, model):
        return model.sizes.hidden

    def capture(self, forward, grid):
        traces = zip(forward.traces, forward.layout.slots, strict=True)
        pooler = Pooler(forward, self.name, [{p: slots[t.positions(p)] for p in grid.pools} for t, slots in traces])
        forward.on_states.append(pooler.add)
        return pooler.collect


def test_a_new_kind_of_signal_is_one_class_and_one_line(model, traces, tmp_path):
    register(LastState())
    options = {"model": model, "out": tmp_path / "s.zarr", "signals": "last_state", "pool": ["mean", "tokens"]}
    announced = probekit.extract(traces, dry_run=True, **options)["disk_bytes"]
    store = probekit.extract(traces, **options)
    assert sum(file.stat().st_size for file in store.path.rglob("*") if file.is_file()) == pytest.approx(announced, 0.2)
    expected = plain_mean(model, read_jsonl(traces)[3], "model.norm")
    assert store.features("last_state")[3] == pytest.approx(expected, abs=1e-3)
    assert dict(store.sequences("last_state.tokens"))["t3"].mean(0) == pytest.approx(expected, abs=1e-3)
    assert probekit.probe(store, out=tmp_path / "run")["selected"]["signal"] == "last_state"
    scored = read_jsonl(probekit.score(traces, model=model, probe=tmp_path / "run/probe", out=tmp_path / "s.jsonl"))
    offline = probekit.load_probe(tmp_path / "run/probe").probabilities(store)
    assert [trace["score"] for trace in scored] == pytest.approx(offline, abs=1e-4)


def test_a_signal_is_stored_probed_and_monitored(model, traces, tmp_path, monkeypatch):
    probekit.register_signal("size", module="self_attn", transform=lambda rows: rows.abs_()[:, :5])
    options = {"model": model, "dtype": "float32"}
    store = probekit.extract(
        traces, out=tmp_path / "s.zarr", signals=["size", "mlp"], pool=["mean", "steps"], **options
    )
    row, trace = list(store.traces["id"]).index("t3"), read_jsonl(traces)[3]
    expected = plain_mean(model, trace, "model.layers.1.self_attn", lambda rows: rows.abs()[:, :5])
    assert store.features("size", 1)[row] == pytest.approx(expected, abs=1e-4)
    assert store.features("mlp", 2)[row] == pytest.approx(plain_mean(model, trace, "model.layers.2.mlp"), abs=1e-3)
    with monkeypatch.context() as unregistered:
        unregistered.setattr("probekit.models.signals.registry._SIGNALS", {signal.name: signal for signal in BUILT_IN})
        results = probekit.probe(store.path, out=tmp_path, signals="size")
        assert "size" in probekit.plot(results, "auc_by_layer")[0].get_title()
    *_, live = probekit.monitor(probe=tmp_path / "probe", prompt="Why?", max_new_tokens=9, **options)
    path = write_jsonl(tmp_path / "live.jsonl", [live])
    (offline,) = read_jsonl(probekit.score(path, probe=tmp_path / "probe", out=path, **options))
    assert live["score"] == pytest.approx(offline["score"], abs=1e-4)
    probekit.register_signal("size", module="self_attn", transform=lambda rows: rows[:, :5])
    with pytest.raises(ProbekitError, match="signal size"):
        probekit.extract(traces, out=store.path, signals="size", **options)
    with pytest.raises(ProbekitError, match="another definition"):
        probekit.monitor(probe=tmp_path / "probe", prompt="Why?", **options)


@pytest.mark.parametrize(
    ("definition", "cause"),
    [({"module": "attn"}, "A block has: self_attn"), ({"transform": lambda rows: rows.mean(0)}, "a row for each")],
)
def test_a_faulty_signal_says_why(model, traces, tmp_path, definition, cause):
    probekit.register_signal("mine", **definition)
    with pytest.raises(ProbekitError, match=cause):
        probekit.extract(traces, model=model, out=tmp_path / "s.zarr", signals="mine")


def test_a_registered_path_replaces_the_one_that_was_found(traces, tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIGS, "gpt_neox", {name: size for name, size in SIZES.items() if "key_value" not in name})
    model, plugin = save_model(tmp_path / "neox", "gpt_neox"), tmp_path / "mine.py"
    arguments = ["extract", str(traces), "--model", model, "--out", str(tmp_path / "s.zarr"), "--dtype", "float32"]
    plugin.write_text(
        'import probekit\nprobekit.register_architecture("gpt_neox", mlp="attention", down_projection=None)'
    )
    monkeypatch.setenv("PROBEKIT_PLUGIN", str(plugin))
    assert main(arguments) == 0
    store = probekit.open_store(tmp_path / "s.zarr")
    found = store.features("mlp", 2)[list(store.traces["id"]).index("t3")]
    assert np.allclose(found, plain_mean(model, read_jsonl(traces)[3], "gpt_neox.layers.2.attention"), atol=1e-3)


def test_a_registered_path_that_does_not_exist_is_named(model):
    probekit.register_architecture("qwen3", mlp="ffn")
    with pytest.raises(ProbekitError, match="no attribute `ffn`"):
        Model(model)


def test_two_modules_with_other_weights_are_two_signals(model, traces, tmp_path):
    def autoencoder(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(32, 5)), torch.nn.ReLU())

    class Holder:
        def __init__(self, module):
            self.parts = {"encoder": [module]}

        def encode(self, rows):
            return self.parts["encoder"][0](rows)

    forms = [
        lambda module: module,
        lambda module: module.forward,
        lambda module: lambda rows: module(rows),
        lambda module: lambda rows, *, own=module: own(rows),
        lambda module: Holder(module).encode,
        lambda module: torch.no_grad()(lambda rows: module(rows)),
        lambda module: eval("lambda rows: torch.stack(list(sae(row) for row in rows))", {"sae": module}),
        lambda module: partial(Holder.encode, Holder(module)),
        lambda module: module[0][0].weight.detach()[0].mul,
    ]
    for form in forms:
        first, again, other = (definition(form(autoencoder(seed))) for seed in (0, 0, 1))
        assert first == again != other
    options = {"model": model, "out": tmp_path / "s.zarr", "signals": "sae", "layers": 1, "device": "cpu"}
    probekit.register_signal("sae", transform=autoencoder(0))
    probekit.extract(traces, **options)
    probekit.register_signal("sae", transform=autoencoder(1))
    with pytest.raises(ProbekitError, match="signal sae"):
        probekit.extract(traces, **options)


def test_what_a_transform_holds_on_to_is_part_of_its_definition():
    def first(count):
        return lambda rows: rows[:, :count]

    def along(direction):
        return lambda rows: rows @ direction

    transforms = [*map(first, (1, 2, 1)), *(partial(torch.mul, other=n) for n in (1, 2)), *map(along, torch.eye(2))]
    assert len(set(map(definition, transforms))) == 6


@pytest.mark.heavy
@pytest.mark.parametrize("workers", [None, 1])
def test_a_signal_is_refused_with_another_backend(model, traces, tmp_path, workers):
    """nnsight would read the module, and leave out the transform."""
    pytest.importorskip("ray")
    pytest.importorskip("nnsight")
    probekit.register_signal("mine", transform=lambda rows: rows.abs())
    with pytest.raises(ProbekitError, match="Leave --backend out"):
        probekit.extract(traces, model=model, out=tmp_path / "s", signals="mine", backend="nnsight", workers=workers)


def test_a_transform_with_no_source_is_known_by_its_code():
    sources = ("lambda x: x.norm(dim=1)", "lambda x: x.norm(dim=0)", "lambda x: x.amax(dim=1)")
    first, second = ([deep_digest(eval(source)) for source in sources] for _ in range(2))
    assert first == second and len(set(first)) == 3
