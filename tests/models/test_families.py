"""Every causal type in transformers, with windows of 16 tokens, beside its own forward pass."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import walk
from support.families import TYPES, WINDOW, load_plain, save_family, small_config
from support.probes import random_probe
from support.sweeps import unless_passed
from support.tiny import make_tokenizer, random_traces, read_jsonl, write_jsonl
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForImageTextToText

import probekit
from probekit import ProbekitError
from probekit.engines.interface import Request
from probekit.inference.monitoring.observer import score_response
from probekit.models.extraction.capture import Capture
from probekit.models.model import Model
from probekit.models.random_weights import RandomCheckpoint
from probekit.models.signals.spans import Spans
from probekit.probes.saved import save_probe
from probekit.store.layout import Grid

# Today's reasoning families, with their runners. Qwen2-MoE's window is in its mask alone, and Granite scales logits.
CURRENT = dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next", "olmo_hybrid", "nemotron_h", "kimi_linear"), "stock")
CURRENT |= dict.fromkeys(("gpt_oss", "gemma4", "olmo3", "ministral3", "mistral3", "mistral4", "deepseek_v3"), "packed")
CURRENT |= dict.fromkeys(("glm4_moe_lite", "seed_oss", "gpt_neox", "qwen2_moe", "granite"), "packed")
SAMPLE = CURRENT | dict.fromkeys(("bloom", "mamba", "llama4_text", "phi3"), "stock")
REFUSED = {
    "cpmant": "not causal",
    "xlnet": "not causal",
    "xlm": "no decoder with a list of blocks",
    "hrm_text": "in cycles",
    "moshi": "the two disagree",
    "prophetnet": "several tokens at once",
    "reformer": "in chunks",
    "diffllama": "attention values",
    "git": "attention values",
}
SWEEP_INPUTS = [
    *(f"src/probekit/models/{name}.py" for name in ("*", "runners/*", "signals/*", "extraction/capture")),
    *(f"src/probekit/engines/{name}.py" for name in ("batch", "sampler", "scheduling", "engine", "kinds/local")),
    *(f"tests/{name}.py" for name in ("models/test_families", "support/families", "support/walk", "support/tiny")),
]


def check(folder, runner=None):
    model, plain = Model(folder, device="cpu"), load_plain(folder)
    model.may_pack &= runner != "stock"
    for each in (walk.check_signals, walk.check_sampling, walk.check_branches, walk.check_ig):
        each(model, plain)
    return model


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda kind: str(root / kind) if (root / kind).exists() else save_family(root / kind, kind)


@pytest.mark.heavy
@pytest.mark.parametrize(("kind", "runner"), SAMPLE.items())
def test_a_family_gives_its_own_values(family, kind, runner):
    assert check(family(kind)).runner.name == runner


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4", "gemma2", "deepseek_v3", "qwen2_moe"])
def test_the_stock_runner_can_stand_in_for_the_packed_one(family, kind):
    runner = check(family(kind), "stock").runner
    assert (runner.name, runner.in_blocks, runner.decoding.rows) == ("stock", True, "padded")


@pytest.mark.parametrize("kind", ["mamba", "mamba2"])
def test_float32_states_meet_a_bfloat16_head(family, kind):
    assert Model(family(kind), dtype="bfloat16").runner.name == "stock"


def test_phi_is_packed_unless_it_has_longrope(tmp_path):
    folder = save_family(tmp_path, "phi3", rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    assert check(folder).runner.name == "packed"


def runs_in_bfloat16(folder):
    try:
        return walk.logits(load_plain(folder, torch.bfloat16), walk.ids(10, 0)).isfinite().all()
    except RuntimeError:
        return False


@pytest.mark.slow
@pytest.mark.parametrize("share", range(2))
def test_no_type_is_silently_wrong(tmp_path, share):
    with unless_passed(Path(__file__).with_name(f"swept-{share}.txt"), SWEEP_INPUTS, ["torch", "transformers"]):
        sweep(TYPES[share::2], tmp_path)


def sweep(kinds, tmp_path):
    outcomes, wrong = {}, {}
    for kind in kinds:
        try:
            walk.logits(load_plain(folder := save_family(tmp_path / kind, kind)), walk.ids(20, 0))
        except Exception:  # transformers itself cannot build or run it this small
            outcomes[kind] = "not built"
            continue
        try:
            model = check(folder)
            whole = model.runner.name == "stock" and not model.runner.in_blocks
            outcomes[kind] = model.runner.name + " with whole matrices" * whole
            listed = model.may_pack and kind != "gemma4_unified"  # its text model passes, but not inside this wrapper
            assert listed == (model.runner.name == "packed"), "it is listed, but fails its trial"
            if runs_in_bfloat16(folder):
                _ = Model(folder, device="cpu", dtype="bfloat16").runner
        except ProbekitError as error:
            outcomes[kind] = "refused"
            if kind not in REFUSED or REFUSED[kind] not in str(error):
                wrong[kind] = error
        except Exception as error:
            wrong[kind] = error
    counts = Counter(outcomes.values())
    print(dict(counts), {kind: each for kind, each in outcomes.items() if each not in ("packed", "stock")})
    assert not wrong
    assert counts["not built"] < 0.1 * len(outcomes)
    assert counts["refused"] <= 0.1 * (len(outcomes) - counts["not built"])


@pytest.mark.parametrize(
    ("kind", "layer", "mixer"),
    [
        ("gpt_oss", 1, "self_attn"),
        ("qwen3_5_moe_text", 0, "linear_attn"),
        ("deepseek_v3", 2, "self_attn"),
        ("gpt_neox", 1, "attention"),
        ("llama4_text", 1, "self_attn"),
        ("nemotron_h", 1, None),
        ("opt", 1, "self_attn"),
        ("mpt", 1, "attn"),
    ],
)
def test_the_mlp_signal_is_what_the_block_adds_besides_its_mixing(family, kind, layer, mixer):
    """This does not take probekit's word for which module is the MLP."""
    model, plain, seen = Model(family(kind)), load_plain(family(kind)), [0]
    if mixer:
        module = plain.get_submodule(f"{model.structure.blocks[layer]}.{mixer}")
        module.register_forward_hook(lambda _, __, out: seen.append((out[0] if isinstance(out, tuple) else out)[0]))
    with torch.no_grad():
        states = plain(torch.arange(10, 30)[None], output_hidden_states=True).hidden_states
    trace = Spans(model.tokenizer, np.arange(10, 11), np.arange(11, 30), 1)
    (values,) = Capture(model, {"mlp": Grid(("tokens",), (layer,))}, [trace]).launch().collect()
    walk.assert_near(values["mlp"]["tokens"][0], (states[layer + 1][0] - states[layer][0] - seen[-1])[1:], "the MLP")


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, _, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.heavy
@pytest.mark.parametrize("runner", ["packed", "stock"])
@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v3", "olmo3"])
def test_no_tensor_grows_with_the_square_of_the_length(family, kind, runner):
    model, ids = Model(family(kind), device="cpu"), walk.ids(3000, 0)
    model.may_pack = runner == "packed"
    layout = model.runner.lay_out([(ids[:9], ids[9:])])
    with torch.no_grad(), Largest() as largest:
        states = model.runner.replay(layout)
    assert 32 * len(ids) <= largest.size < len(ids) ** 2
    walk.assert_near(model.logits(states[:600]), walk.logits(load_plain(family(kind)), ids[:600]), "logits")


def test_a_signal_that_a_layer_lacks_is_left_out_and_named(family, tmp_path, capsys):
    traces = write_jsonl(tmp_path / "t.jsonl", random_traces({6: [9, 20]}))
    store = probekit.extract(traces, model=family("qwen3_5"), out=tmp_path / "s.zarr", signals=["mlp", "attention"])
    assert "no attention signal in layer(s) 0, 2" in capsys.readouterr().err
    assert store.features("attention", 3).shape == (2, 24)
    with pytest.raises(ProbekitError, match="attention"):
        store.features("attention", 0)
    with pytest.raises(ProbekitError, match="no attention signal in any layer"):
        probekit.extract(traces, model=family("mamba"), out=tmp_path / "m.zarr", signals="attention")


def test_a_setting_that_only_some_types_have_is_part_of_the_recipe(family, tmp_path):
    traces, options = write_jsonl(tmp_path / "t.jsonl", random_traces({6: [9]})), {"out": tmp_path / "s.zarr"}
    probekit.extract(traces, model=family("granite"), **options)
    with pytest.raises(ProbekitError, match=r"logits_scaling 4.0 there, 2.0 here"):
        probekit.extract(traces, model=save_family(tmp_path / "other", "granite", logits_scaling=2.0), **options)


def test_a_saved_buffer_is_part_of_the_fingerprint(family):
    edited, saved = Model(family("deepseek_v3")), Model(family("deepseek_v3"))
    edited.network.model.layers[2].mlp.gate.e_score_correction_bias[0] += 1
    assert edited.fingerprint != saved.fingerprint
    assert edited.weight_settings["earlier weights"] == saved.weight_settings["earlier weights"]


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["qwen3_5", "gpt_oss", "nemotron_h", "gemma4", "llama4_text", "bloom"])
def test_every_command_works_and_live_scores_are_the_offline_ones(family, tmp_path, kind):
    folder = family(kind)
    model, options = Model(folder), {"model": folder, "probe": tmp_path / "probe"}
    members = [(name, model.structure.layers_with(name)[-1], "mean") for name in ("attention", "mlp", "residual")]
    save_probe(random_probe(model, "mlp", "mean", members[1][1], members=members), tmp_path / "probe")
    problems = write_jsonl(tmp_path / "p.jsonl", [{"question": "Why" + " so" * n, "answer": "1"} for n in (1, 4)])
    sampling = {"samples": 2, "max_new_tokens": WINDOW + 6, "prompt_template": "{question}"}
    drawn = read_jsonl(probekit.generate(problems, model=folder, out=tmp_path / "t.jsonl", **sampling))
    watched = probekit.monitor(prompts=problems, batch_size=4, **options, **sampling)
    live = [event for event in watched if event["event"] == "trace"]
    assert [each["response_token_ids"] for each in live] == [each["response_token_ids"] for each in drawn]
    if kind != "bloom":  # its attention cannot be observed in the user's own `generate`
        plain, prompt = load_plain(folder), torch.tensor([drawn[0]["prompt_token_ids"]] * 2)
        with probekit.monitor(model=plain, probe=tmp_path / "probe") as own:
            plain.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=WINDOW + 2, do_sample=False)
        live += own.traces
    path = write_jsonl(tmp_path / "live.jsonl", live)
    offline = read_jsonl(probekit.score(path, out=tmp_path / "scored.jsonl", **options))
    assert [each["score"] for each in offline] == pytest.approx([each["score"] for each in live], abs=2e-4)
    assert len({round(each["score"], 3) for each in live}) > 2
    store = probekit.extract(path, model=folder, out=tmp_path / "s.zarr", signals=["mlp", "ig"], ig_steps=2)
    assert np.isfinite(store.features("ig")).all()
    if kind == "qwen3_5":
        probekit.solve(problems, out=tmp_path / "solved", strategy="probe-weighted", **options, **sampling)
        assert len(read_jsonl(tmp_path / "solved/solutions.jsonl")) == 2


@pytest.mark.parametrize("kind", ["qwen3_5_text", "llama4_text"])
def test_a_stream_is_followed_through_the_models_own_cache(family, kind):
    model = Model(family(kind))
    probe, prompt, response = random_probe(model, "mlp", "mean", 1, "steps"), walk.ids(9, 0), walk.ids(20, 1)
    tracker = score_response(model, probe, Request(tuple(prompt.tolist()), 0), response.tolist())
    values = walk.own_values(load_plain(family(kind)), model.structure, [*prompt, *response])["mlp", 1]
    assert tracker.score == pytest.approx(probe.predict_proba(values[9:].mean(0)[None].numpy())[0, 1], abs=1e-4)


@pytest.mark.heavy
def test_the_class_that_also_reads_images_may_be_loaded_or_adapted(family, tmp_path):
    peft = pytest.importorskip("peft")
    AutoModelForImageTextToText.from_config(small_config("qwen3_5")).save_pretrained(tmp_path / "m")
    make_tokenizer().save_pretrained(tmp_path / "m")
    whole = AutoModelForImageTextToText.from_pretrained(tmp_path / "m")
    traces = write_jsonl(tmp_path / "t.jsonl", random_traces({6: [9]}))

    def read(model, name):
        return probekit.extract(traces, model=model, out=tmp_path / f"{name}.zarr", signals="mlp", device="cpu")

    by_name = read(tmp_path / "m", "named")
    assert read(whole, "loaded").recipe["weights"] == by_name.recipe["weights"]
    adapted = peft.get_peft_model(whole, peft.LoraConfig(target_modules=["down_proj", "qkv"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    found, merged = read(tmp_path / "adapter", "adapted"), read(adapted.merge_and_unload(), "merged")
    assert found.recipe["weights"] == merged.recipe["weights"] != by_name.recipe["weights"]
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name.replace("layers.2", "layers.9"): each for name, each in load_file(file).items()}, file)
    with pytest.raises(ProbekitError, match="does not fit"):
        read(tmp_path / "adapter", "misplaced")


def test_a_recurrent_state_counts_as_memory(tmp_path):
    AutoConfig.for_model("qwen3_5_text").save_pretrained(tmp_path)
    sizes = Model(RandomCheckpoint(str(tmp_path), None), dtype="bfloat16").sizes
    assert sizes.state_tokens * sizes.cache_bytes == pytest.approx(24 * 32 * 128 * 128 * 4, rel=0.01)


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(ProbekitError, match="not causal"):
        _ = Model(save_family(tmp_path, "bert", is_decoder=False)).runner
