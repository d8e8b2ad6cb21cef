"""On a CPU, weights that were saved in 16 bits stay so, and products are computed in float32."""

import gc
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.tiny import CONFIGS, make_tokenizer, random_traces, write_jsonl
from transformers import AutoModelForCausalLM

import probekit
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.models import cpu, half_weights
from probekit.models.architectures import DESCRIBED
from probekit.models.model import Model

IDS = torch.arange(10, 50)[None]


@pytest.fixture
def halved(model_of, tmp_path, monkeypatch):
    """Saves a model in 16 bits. Any model then counts as large, and each of its matrices takes several slices."""
    monkeypatch.setattr(half_weights, "_MEMORY_SHARE", 0)
    monkeypatch.setattr(cpu, "_SLICE", 64)
    monkeypatch.setattr(cpu, "_SLICE_BY_ROW", 1)
    monkeypatch.setattr(cpu, "_PACKED_SLICE", 2048)

    def save(kind="qwen3", dtype=torch.bfloat16, **options):
        AutoModelForCausalLM.from_pretrained(model_of(kind, **options), dtype=dtype).save_pretrained(tmp_path / "m")
        make_tokenizer().save_pretrained(tmp_path / "m")
        return str(tmp_path / "m")

    return save


def held(model):
    return sum(weight.nbytes for weight in model.network.parameters())


def assert_float32_logits(model, folder):
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")(IDS)
    _, states = model.runner.prefill([tuple(IDS[0].tolist())], 1)
    torch.testing.assert_close(model.logits(states), expected.logits[:, -1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", sorted({*DESCRIBED, "gemma3"}))
@torch.inference_mode()
def test_every_type_gives_the_logits_of_float32_weights(halved, kind):
    assert kind in CONFIGS
    folder = halved(kind, torch.float16 if kind == "llama" else torch.bfloat16)
    model = Model(folder, device="cpu")
    assert_float32_logits(model, folder)
    assert model.weight_bytes == held(model) < 4 * model.network.num_parameters()


@pytest.mark.parametrize("onednn", [True, False])
def test_samples_signals_and_identity_are_those_of_float32_weights(halved, tmp_path, monkeypatch, onednn):
    folder, found = halved("qwen2", tie_word_embeddings=True), []
    traces = write_jsonl(tmp_path / "t.jsonl", random_traces({9: [12, 20]}))
    monkeypatch.setattr(cpu, "_AVAILABLE", cpu._AVAILABLE and onednn)
    for share in (0, 1):
        monkeypatch.setattr(half_weights, "_MEMORY_SHARE", share)
        model = Model(folder, device="cpu")
        options = {"signals": ["topk", "mlp", "ig"], "pool": "mean", "ig_steps": 2, "device": "cpu"}
        store = probekit.extract(traces, model=folder, out=tmp_path / f"{share}.zarr", **options)
        values = [store.features("topk", None, "mean"), store.features("mlp", 2, "mean"), store.features("ig")]
        drawn = LocalEngine(model).complete([Request((7, 8, 9), seed) for seed in range(3)], Sampling(12))
        found.append((held(model), np.hstack(values), (drawn, store.settings)))
    (small, ours, same), (large, expected, reference) = found
    assert small < 0.52 * large and same == reference
    np.testing.assert_allclose(ours, expected, rtol=2e-3, atol=1e-4)


@torch.inference_mode()
def test_weights_that_would_be_rounded_are_held_in_float32(halved):
    folder = halved()
    assert Model(folder, device="cpu", is_updated=True).network.dtype == torch.float32
    tensors = load_file(f"{folder}/model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"].float() + 0.003
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    assert_float32_logits(Model(folder, device="cpu"), folder)


@pytest.mark.parametrize("dtype, size", [(torch.bfloat16, 1e-9), (torch.bfloat16, 1e7), (torch.float16, 1e-2)])
def test_weights_of_any_size_come_through_exactly(dtype, size):
    torch.manual_seed(0)
    layer = torch.nn.Linear(70, 33, bias=False).requires_grad_(False)
    layer.weight.data = (size * (1 + torch.rand(33, 70)) * 2.0 ** -torch.randint(30, (33, 70))).to(dtype)
    cpu.use_onednn(layer, True)
    assert torch.equal(layer(torch.eye(70)), layer.weight.float().T)
    assert [layer(torch.ones(*shape, 70)).shape[:-1] for shape in ((), (0,), (2, 3))] == [(), (0,), (2, 3)]


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_weight_that_is_not_finite_shows_in_the_product(value):
    layer = torch.nn.Linear(8, 4).bfloat16().requires_grad_(False)
    layer.weight[1, 2] = value
    cpu.use_onednn(layer, True)
    assert not layer(torch.ones(2, 8))[:, 1].isfinite().any()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_weights_stay_mapped_from_their_file_so_a_packed_copy_adds_no_memory(halved):
    network = Model(halved(), device="cpu").network
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines if line.endswith(".safetensors")]
    matrices = [weight.data_ptr() for weight in network.parameters() if weight.dtype == torch.bfloat16]
    assert matrices and all(any(start <= place < end for start, end in spans) for place in matrices)


def test_the_packed_copy_goes_with_its_command_and_does_not_wait_for_the_collector(halved, tmp_path, request):
    folder, traces = halved(), write_jsonl(tmp_path / "t.jsonl", random_traces({9: [12]}))
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    probekit.extract(traces, model=folder, out=tmp_path / "s.zarr", device="cpu", dtype="float32")
    probekit.generate([{"question": "1+1", "answer": "2"}], model=folder, out=tmp_path / "g.jsonl", max_new_tokens=2)
    assert not [each for each in gc.get_objects() if type(each) is cpu._PackedLinear]


@pytest.mark.parametrize("emulated", [True, False])
def test_a_large_model_in_bfloat16_is_packed_too_and_gives_the_values_of_a_small_one(
    halved, tmp_path, monkeypatch, emulated
):
    monkeypatch.setattr(cpu, "_EMULATED", cpu._EMULATED + (torch.bfloat16,) * emulated)
    folder, found = halved("qwen2", tie_word_embeddings=True), []
    traces = write_jsonl(tmp_path / "t.jsonl", random_traces({9: [12, 20]}))
    for share, dtype in ((0, "bfloat16"), (1, "bfloat16"), (1, "float32")):
        monkeypatch.setattr(half_weights, "_MEMORY_SHARE", share)
        head = Model(folder, device="cpu", dtype=dtype).network.lm_head
        assert isinstance(head.forward, cpu._PackedLinear) == (not share and cpu._AVAILABLE and cpu._HAS_FBGEMM)
        options = {"signals": ["mlp", "ig"], "pool": "mean", "ig_steps": 2, "device": "cpu", "dtype": dtype}
        store = probekit.extract(traces, model=folder, out=tmp_path / f"{share}{dtype}.zarr", **options)
        found.append((store.features("mlp", 2, "mean"), store.features("ig")))
    for packed, plain, exact in zip(*found, strict=True):
        assert np.linalg.norm(packed - exact) < 2 * np.linalg.norm(plain - exact) < 0.5 * np.linalg.norm(exact)


def test_weights_that_loading_converts_are_not_packed_since_no_file_holds_them(halved):
    folder = halved()
    assert not isinstance(Model(folder, device="cpu", dtype="float16").network.lm_head.forward, cpu._PackedLinear)
    tensors = load_file(f"{folder}/model.safetensors")
    save_file({name: each.float() for name, each in tensors.items()}, f"{folder}/model.safetensors", {"format": "pt"})
    assert not isinstance(Model(folder, device="cpu", dtype="bfloat16").network.lm_head.forward, cpu._PackedLinear)


def test_without_onednn_a_large_model_in_bfloat16_keeps_torchs_own_product(halved, monkeypatch):
    monkeypatch.setattr(cpu, "_AVAILABLE", False)
    assert "forward" not in vars(Model(halved(), device="cpu", dtype="bfloat16").network.lm_head)


@pytest.mark.parametrize("packed, emulated", [(True, True), (True, False), (False, True)])
def test_a_bfloat16_product_is_the_exact_one_rounded_once(monkeypatch, packed, emulated):
    monkeypatch.setattr(cpu, "_EMULATED", cpu._EMULATED + (torch.bfloat16,) * emulated)
    monkeypatch.setattr(cpu, "_HAS_FBGEMM", cpu._HAS_FBGEMM and packed)
    monkeypatch.setattr(cpu, "_SLICE", 64)
    monkeypatch.setattr(cpu, "_SLICE_BY_ROW", 1)
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(96, 200).bfloat16().requires_grad_(False), torch.randn(2, 96).bfloat16()
    exact = torch.nn.functional.linear(inputs.double(), layer.weight.double(), layer.bias.double())
    cpu.use_onednn(layer, True)
    torch.testing.assert_close(layer(inputs), exact.bfloat16(), rtol=2**-7, atol=1e-5)
