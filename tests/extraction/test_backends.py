"""nnsight and TransformerLens as back ends, and models that the user has loaded in any of the three libraries."""

import copy
import json

import pytest
import torch
from support.families import save_family
from support.stores import assert_same, contents
from support.tiny import CONFIGS, make_tokenizer, random_traces, write_jsonl
from transformers import AutoModelForCausalLM

import probekit
from probekit import ProbekitError

pytestmark = pytest.mark.heavy
TRACES = random_traces({9: [1, 17, 40], 30: [33]})
BACKENDS = ("nnsight", "transformer-lens")


@pytest.fixture
def extract(tmp_path):
    def call(model, name, **options):
        settings = {"signals": ["topk", "mlp", "attention", "residual", "ig"], "ig_steps": 2, "device": "cpu"}
        traces = write_jsonl(tmp_path / "t.jsonl", TRACES)
        return probekit.extract(traces, model=model, out=tmp_path / name, **settings | options)

    return call


def load(library, folder):
    """The user's object, and the torch module in it."""
    network = AutoModelForCausalLM.from_pretrained(folder)
    if library == "nnsight":
        from nnsight import TransformersModel

        wrapped = TransformersModel(folder, task="text-generation", device="cpu", dispatch=True)
        return wrapped, wrapped._module
    if library == "transformer-lens":
        from transformer_lens.model_bridge import TransformerBridge

        bridge = TransformerBridge.boot_transformers(folder, device="cpu")
        return bridge, bridge.original_model
    return network, network


def state(network):
    modules = {
        name: (type(module), module.training, len(module._forward_hooks), len(module._forward_pre_hooks), *vars(module))
        for name, module in network.named_modules()
    }
    weights = {name: (each.requires_grad, each.grad, each.tolist()) for name, each in network.named_parameters()}
    return modules, weights, json.dumps(network.config.to_dict()), network.config._attn_implementation


@pytest.mark.parametrize("kind", CONFIGS)
def test_each_backend_gives_the_values_of_hooks(extract, model_of, kind):
    signals = ["topk", "mlp", "attention", "residual", "ig"] + ["neurons"] * (kind not in ("qwen3_moe", "mixtral"))
    options = {"signals": signals, "pool": ["mean"], "layers": [0, 2]}
    expected = extract(model_of(kind), "hooks", **options)
    for backend in BACKENDS:
        store = extract(model_of(kind), backend, backend=backend, **options)
        assert_same(store, expected, 1e-5)
        assert store.recipe == expected.recipe


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_pass_that_stops_early_still_reads_its_last_layer(extract, model, backend):
    options = {"signals": ["mlp", "residual"], "layers": [1], "batch_tokens": 50}
    assert_same(extract(model, "other", backend=backend, **options), extract(model, "hooks", **options), 1e-5)


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "gpt2"])
@pytest.mark.parametrize("library", ["transformers", *BACKENDS])
def test_a_loaded_model_gives_the_same_store_and_is_left_as_it_was(extract, model_of, library, kind):
    expected = extract(model_of(kind), "named", pool="mean")
    loaded, network = load(library, model_of(kind))
    ids = torch.arange(5, 20)[None]
    logits = network.eval()(ids).logits
    before = state(network.train())
    store = extract(loaded, "loaded", pool="mean")
    assert_same(store, expected, 1e-5)
    assert store.recipe == expected.recipe
    assert state(network) == before
    assert torch.equal(network.eval()(ids).logits, logits)


def test_a_model_that_was_never_saved_takes_a_tokenizer(extract, model):
    config = copy.deepcopy(AutoModelForCausalLM.from_pretrained(model).config)
    config._name_or_path = ""
    network = AutoModelForCausalLM.from_config(config)
    with pytest.raises(ProbekitError, match="tokenizer="):
        extract(network, "s")
    assert len(contents(extract(network, "s", tokenizer=make_tokenizer()))) == len(TRACES)


def test_weights_changed_in_memory_are_not_taken_for_the_saved_ones(extract, model):
    extract(model, "s", signals="mlp")
    network = AutoModelForCausalLM.from_pretrained(model)
    network.model.layers[0].mlp.up_proj.weight.data[0, 0] += 1
    with pytest.raises(ProbekitError, match=r"weights \w+ there"):
        extract(network, "s")


def test_a_model_that_its_weights_do_not_describe_is_refused(extract, model):
    steered = AutoModelForCausalLM.from_pretrained(model)
    steered.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output + 1)
    with pytest.raises(ProbekitError, match="Remove any hooks"):
        extract(steered, "s")
    bridge, _ = load("transformer-lens", model)
    bridge.enable_compatibility_mode(disable_warnings=True)
    with pytest.raises(ProbekitError, match="Compatibility mode"):
        extract(bridge, "s")
    with pytest.raises(ProbekitError, match="Give a name, a folder, or a causal language model"):
        extract(steered.model, "s")
    with pytest.raises(ProbekitError, match="float32 on cpu"):
        extract(steered, "s", dtype="bfloat16")


def test_casting_a_loaded_model_does_not_round_its_rotary_frequencies(extract, model):
    cast = AutoModelForCausalLM.from_pretrained(model).to(torch.bfloat16)
    assert_same(extract(cast, "cast", signals="mlp"), extract(model, "named", signals="mlp", dtype="bfloat16"))


def add_hook(network):
    network.model.layers[1].register_forward_hook(lambda _, __, output: output + 0.02)


def hook_while_generating(network):
    network.model.layers[1].register_forward_hook(lambda _, __, output: output + 0.02 * (output.shape[1] == 1))


def patch_forward(network):
    forward = network.model.layers[1].mlp.forward
    network.model.layers[1].mlp.forward = lambda states: forward(states) + 0.02


def change_a_setting(network):
    network.model.layers[1].self_attn.scaling *= 1.02


@pytest.mark.parametrize("steer", [add_hook, hook_while_generating, patch_forward, change_a_setting])
def test_steering_that_is_as_small_as_rounding_is_refused(extract, model, steer):
    network, ids = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16), torch.arange(8, 24)[None]
    before = network(ids).logits
    steer(network)
    assert (network(ids).logits - before).norm() < 0.05 * before.norm()
    with pytest.raises(ProbekitError, match="Remove any hooks"):
        extract(network, "s")


def test_a_hook_that_only_reads_is_named_and_left_alone(extract, model, capsys):
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    network.model.layers[1].register_forward_hook(lambda *_: None)
    assert_same(extract(network, "loaded", signals="mlp"), extract(model, "named", signals="mlp", dtype="bfloat16"))
    assert capsys.readouterr().err.count("has hooks") == 1


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gpt_oss"])
def test_a_current_family_can_be_loaded_first_or_read_by_nnsight(extract, tmp_path, kind):
    folder, options = save_family(tmp_path / "m", kind), {"signals": ["mlp", "residual", "attention", "topk"]}
    expected = extract(folder, "named", **options)
    assert_same(extract(AutoModelForCausalLM.from_pretrained(folder), "loaded", **options), expected, 1e-5)
    assert_same(extract(folder, "nnsight", backend="nnsight", **options), expected, 1e-5)
