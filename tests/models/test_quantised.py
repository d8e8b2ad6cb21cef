import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import walk
from support.families import load_plain, save_family
from support.tiny import random_traces, write_jsonl
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import probekit
from probekit import ProbekitError
from probekit.models.model import Model
from probekit.models.quantisation import Quantisation, keep_differentiable, weight_bytes
from probekit.models.random_weights import RandomCheckpoint
from probekit.store.migrations.identities import with_earlier
from probekit.store.settings import changed_settings

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def rewritten(source, folder, settings, edit=lambda weights: None):
    shutil.copytree(source, folder)
    config, weights = json.loads((folder / "config.json").read_text()), load_file(Path(source, "model.safetensors"))
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    return str(folder)


def as_fp8(model, tmp_path):
    """The checkpoint, and one that holds the values which it stands for."""

    def edit(weights, packed):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            small = (weights[name] * 64).to(torch.float8_e4m3fn)
            weights[name] = small if packed else small.float() / 64
            if packed:
                weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in small.shape], 1 / 64)

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    return [rewritten(model, tmp_path / str(p), p and settings, lambda w, p=p: edit(w, p)) for p in (True, False)]


def as_mxfp4(_, tmp_path):
    def edit(weights, packed):
        generator = torch.Generator().manual_seed(0)
        for name in sorted(name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))):
            codes = torch.randint(16, weights.pop(name).mT.shape, generator=generator)
            pairs = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).unflatten(2, (-1, 16))
            if packed:
                weights |= {f"{name}_blocks": pairs, f"{name}_scales": torch.full_like(pairs[..., 0], 127 - 4)}
            else:
                weights[name] = (FP4[codes] / 16).mT.contiguous()

    source, settings = save_family(tmp_path / "m", "gpt_oss", intermediate_size=32), {"quant_method": "mxfp4"}
    return [rewritten(source, tmp_path / str(p), p and settings, lambda w, p=p: edit(w, p)) for p in (True, False)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, these run on other kernels")
@pytest.mark.parametrize("quantise", [as_fp8, as_mxfp4])
def test_a_cpu_expands_these_and_gives_the_values_that_they_stand_for(model, tmp_path, quantise):
    packed, expanded = quantise(model, tmp_path)
    opened = Model(packed)
    for check in (walk.check_signals, walk.check_ig):
        check(opened, load_plain(expanded))
    assert opened.weight_bytes == Model(expanded).weight_bytes
    assert opened.weight_settings["earlier weights"] == Model(expanded).fingerprint != opened.fingerprint


def test_the_fingerprint_is_of_the_files_and_a_released_store_still_matches(model, tmp_path, monkeypatch):
    packed, expanded = as_fp8(model, tmp_path)
    first, more = (write_jsonl(tmp_path / f"{n}.jsonl", random_traces({6: [9] * n})) for n in (1, 3))
    old = probekit.extract(first, model=expanded, out=tmp_path / "old.zarr")  # which is what a release recorded
    assert len(probekit.extract(more, model=packed, out=old.path).traces) == 3
    new = probekit.extract(first, model=packed, out=tmp_path / "new.zarr")
    monkeypatch.setattr("probekit.models.model.weight_digests", lambda _: ("other", "hardware"))
    assert Model(packed).fingerprint == new.recipe["weights"]
    assert len(probekit.extract(more, model=packed, out=new.path).traces) == 3
    edited = rewritten(packed, tmp_path / "e", None, lambda w: w["model.layers.0.mlp.up_proj.weight_scale_inv"].mul_(2))
    with pytest.raises(ProbekitError, match=r"weights \w+ there"):
        probekit.extract(more, model=edited, out=new.path)


def test_an_earlier_identity_counts_only_against_a_file_that_has_no_other():
    released, one, other = {"x": "old"}, with_earlier("x", "a", "old"), with_earlier("x", "b", "old")
    assert changed_settings(released, one) == changed_settings(other, released) == []
    assert changed_settings(one, other) == changed_settings({"x": "else"}, one) == ["x"]


@pytest.mark.heavy
@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes_runs_as_it_is(model, tmp_path, bits):
    pytest.importorskip("bitsandbytes")
    folder, settings = tmp_path / "q", BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    options = {"device_map": "cpu", "dtype": torch.float32, "attn_implementation": "eager"}
    AutoModelForCausalLM.from_pretrained(model, quantization_config=settings, **options).save_pretrained(folder)
    for file in Path(model).glob("tokenizer*"):
        shutil.copy(file, folder)
    opened, plain = Model(str(folder), device="cpu"), AutoModelForCausalLM.from_pretrained(folder, **options)
    assert opened.weight_bytes == pytest.approx((folder / "model.safetensors").stat().st_size, rel=0.2)
    assert opened.weight_bytes < 0.7 * Model(model).weight_bytes
    keep_differentiable(plain)  # the other kernel takes no layer this small
    (trace,) = random_traces({6: [30]})
    path, signals = write_jsonl(tmp_path / "t.jsonl", [trace]), ["topk", "ig"]
    store = probekit.extract(path, model=folder, out=tmp_path / "s.zarr", device="cpu", signals=signals, ig_steps=2)
    logprobs = walk.logits(plain, trace["prompt_token_ids"] + trace["response_token_ids"])[5:-1].log_softmax(-1)
    walk.assert_near(store.features("topk", pool="mean")[0, :20], logprobs.topk(20)[0].mean(0), "topk", 1e-2)
    assert np.abs(store.features("ig")).sum() > 0
    assert probekit.doctor(model=folder, device="cpu", lengths=32)["ok"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "awq", "bits": 4}, "quantised with awq.*pip install --upgrade gptqmodel"),
        ({"quant_method": "gptq", "bits": 4}, "quantised with gptq.*pip install --upgrade gptqmodel optimum"),
        ({"quant_method": "homemade"}, "homemade, which transformers cannot load"),
    ],
)
def test_what_is_missing_is_named_before_any_weight_loads(model, tmp_path, settings, cause):
    folder = rewritten(model, tmp_path / "q", settings)
    (tmp_path / "q/model.safetensors").unlink()
    with pytest.raises(ProbekitError, match=cause):
        Model(folder)


@pytest.mark.heavy
@pytest.mark.parametrize("scheme", ["W4A16", "W8A8"])
def test_compressed_tensors_has_gradients_unless_it_rounds_activations(model, tmp_path, scheme):
    library, compressors = (pytest.importorskip(f"compressed_tensors.{n}") for n in ("quantization", "compressors"))
    network, preset = load_plain(model), library.preset_name_to_scheme(scheme, ["Linear"])
    preset.weights.group_size = preset.weights.group_size and 16
    library.apply_quantization_config(
        network, library.QuantizationConfig(config_groups={"all": preset}, ignore=["lm_head"])
    )
    for name, weight in network.named_parameters():
        if name.endswith(("_scale", "_zero_point")):
            weight.data.fill_(0.05 * name.endswith("_scale"))
    compressor = compressors.ModelCompressor.from_pretrained_model(network)
    compressor.compress_model(network)
    shutil.copytree(model, folder := tmp_path / "q")
    network.save_pretrained(folder)
    compressor.update_config(folder)
    assert probekit.doctor(model=folder, device="cpu", lengths=32)["ok"]
    assert Model(str(folder)).quantisation.has_gradients == (scheme == "W4A16")


def test_a_32b_model_in_four_bits_is_sized_as_such(tmp_path):
    sizes = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64}
    sizes |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "model_type": "qwen3"}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    opened = Model(RandomCheckpoint(str(tmp_path), None), dtype="bfloat16")
    small = weight_bytes(opened.checkpoint.skeleton(), opened.structure, torch.bfloat16, Quantisation("awq", 4))
    matrices = 64 * 5120 * (3 * 25600 + 2 * 128 * (64 + 8))
    assert opened.weight_bytes == pytest.approx(65.5e9, rel=0.01)
    assert small == pytest.approx(matrices * 4.5 / 8 + 2 * 2 * 151936 * 5120, rel=0.001)
