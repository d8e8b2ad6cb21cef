"""What can be checked of the GPU path on any machine. With CUDA, every other test runs on it too."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import walk
from support.families import load_plain, save_family
from support.tiny import CONFIGS, on_cuda, random_traces, write_jsonl

import probekit
from probekit.core.job import execute
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.engines.sampler import draw
from probekit.models.devices import choose_device, without_cudnn_attention
from probekit.models.extraction.capture import Capture
from probekit.models.extraction.job import ExtractionJob
from probekit.models.extraction.options import ExtractOptions
from probekit.models.logits import summarise_logits
from probekit.models.model import Model
from probekit.models.runners.attention import AttentionCall, causal_attention
from probekit.models.runners.cache import KVCache
from probekit.models.runtime.workers import InProcess
from probekit.models.signals.attributions import integrated_gradients
from probekit.models.signals.forward import ForwardPass
from probekit.models.signals.spans import Spans
from probekit.store.layout import Grid


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "gpt2"])
def test_launching_a_batch_reads_no_value_back(model_of, monkeypatch, kind):
    """Tensors on the meta device hold no values, so any read, or any mix with a host tensor, would raise."""
    model = Model(model_of(kind), device="cpu", dtype="bfloat16")
    _ = model.backend
    model.network.to("meta")
    copied = []
    monkeypatch.setattr(ForwardPass, "to_host", lambda _, values: copied.append(values) or values)
    traces = [Spans(model.tokenizer, np.arange(5, 20), np.arange(5, 5 + length), 16) for length in (300, 200)]
    grid = Grid(("last", "mean"), (0, 1, 2))
    Capture(model, {"mlp": grid, "attention": grid, "topk": Grid(("mean",), (None,))}, traces).launch()
    assert {values.device.type for values in copied} == {"meta"}
    assert [len(values) for values in copied[:-1]] == [4] * 6 + [2]  # one row for each trace and pool


def test_collecting_one_batch_behind_changes_nothing(model, tmp_path):
    path = write_jsonl(tmp_path / "t.jsonl", random_traces({9: [12, 17, 30], 20: [33, 5]}))
    stores = []
    for asynchronous in (False, True):
        opened = Model(model)
        opened.asynchronous = asynchronous
        out = tmp_path / f"{asynchronous}.zarr"
        options = ExtractOptions.of({"traces": path, "model": model, "batch_tokens": 40})
        stores.append(execute(ExtractionJob(options, InProcess(opened), out)))
    assert np.array_equal(stores[0].features("mlp", 2), stores[1].features("mlp", 2))


@on_cuda
@pytest.mark.parametrize("kind", sorted(CONFIGS.keys() - {"mixtral", "qwen3_moe"}))
def test_bfloat16_on_cuda_agrees_with_the_cpu(model_of, tmp_path, kind):
    """With experts, rounding sends some tokens to another one, on a CPU too."""
    path = write_jsonl(tmp_path / "t.jsonl", random_traces({9: [12, 170], 20: [700]}))
    cpu, gpu = (
        probekit.extract(path, model=model_of(kind), out=tmp_path / f"{device}.zarr", device=device, dtype=dtype)
        for device, dtype in (("cpu", "float32"), ("cuda", "bfloat16"))
    )
    for feature in (("mlp", 1), ("attention", 1), ("topk",)):
        expected = cpu.features(*feature)
        assert np.linalg.norm(gpu.features(*feature) - expected) < 0.05 * np.linalg.norm(expected)


@on_cuda
@pytest.mark.parametrize(
    "kind", ["qwen3", "qwen3_5", "nemotron_h", "gpt_oss", "gemma4", "olmo3", "deepseek_v3", "smollm3", "llama4_text"]
)
def test_a_family_gives_on_cuda_what_its_own_code_gives_on_a_cpu(tmp_path, kind):
    folder = save_family(tmp_path, kind)
    for check in (walk.check_signals, walk.check_sampling, walk.check_ig):
        check(Model(folder, device="cuda", dtype="float32"), load_plain(folder))


@on_cuda
@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 128), ("bfloat16", 512), ("float32", 128)])
def test_grouped_heads_build_no_whole_matrix(dtype, dim):
    query, key = (torch.randn(1, heads, 8192, dim, device="cuda").to(getattr(torch, dtype)) for heads in (8, 2))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with without_cudnn_attention():
        causal_attention(AttentionCall(0, query, key, key, 0.1, None, None, None))
    assert torch.cuda.max_memory_allocated() - before < 8 * 8192**2 * query.itemsize / 3


@on_cuda
@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize(("heads", "key_heads", "dim"), [(8, 2, 128), (3, 3, 64), (4, 1, 256), (9, 3, 64)])
@pytest.mark.parametrize("lengths", [[5000], [3, 900, 40], [200] * 70 + [1]])
@torch.inference_mode()
def test_a_step_in_bfloat16_sees_each_rows_own_keys(window, heads, key_heads, dim, lengths):
    torch.manual_seed(0)
    rows, longest = len(lengths), max(lengths)
    query = torch.randn(rows, heads, 1, dim, device="cuda").bfloat16()
    key, value = torch.randn(2, rows, key_heads, longest + 1, dim, device="cuda").bfloat16()
    cache = KVCache(torch.tensor(lengths, device="cuda"), 100)
    cache.store(0, slice(None), key[:, :, :-1], value[:, :, :-1])
    cache.advance(1)
    found = cache.attend(
        cache.update(AttentionCall(0, query, key[:, :, -1:], value[:, :, -1:], 0.2, window, None, None))
    )
    for row, length in enumerate(lengths):
        seen = min(length + 1, window or longest + 1)
        keys, values = (each[row, :, -seen:].double().repeat_interleave(heads // key_heads, 0) for each in (key, value))
        expected = (0.2 * query[row].double() @ keys.mT).softmax(-1) @ values
        assert (found[row] - expected).norm() < 0.01 * expected.norm()


@on_cuda
@pytest.mark.parametrize(("length", "past"), [(300, 0), (9001, 0), (9001, 700)])
@torch.inference_mode()
def test_attention_and_its_rows_in_bfloat16_agree_with_float64(length, past):
    torch.manual_seed(0)
    query = torch.randn(2, length - past, 8, 128, device="cuda").bfloat16().transpose(1, 2)
    key, value = torch.randn(2, 2, length, 2, 128, device="cuda").bfloat16().transpose(2, 3)
    call = AttentionCall(0, query, key, value, 0.3, None, None, None)
    columns = torch.tensor([0, 1, 100, length - past - 1], device="cuda")
    scores = 0.3 * query[:, :, columns].double() @ key.double().repeat_interleave(4, 1).mT
    weights = scores.masked_fill(torch.arange(length, device="cuda") > past + columns[:, None], -torch.inf).softmax(-1)
    assert (call.weights(columns.expand(2, -1), length) - weights).abs().max() < 1e-5
    expected = weights @ value.double().repeat_interleave(4, 1)
    assert ((causal_attention(call)[:, :, columns] - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.01


@pytest.mark.parametrize(
    "error",
    [torch.AcceleratorError("an illegal address"), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")],
)
def test_a_fault_of_the_device_does_not_pass_for_a_model_that_cannot_be_packed(model, monkeypatch, error):
    monkeypatch.setattr("probekit.models.runners.packed.PackedRunner.replay", Mock(side_effect=error))
    with pytest.raises(type(error), match=str(error)):
        _ = Model(model).runner


def test_a_banned_token_adds_nothing_to_the_entropy():
    logits = torch.randn(3, 500, generator=torch.Generator().manual_seed(0))
    logits[:, 7::9] = -torch.inf
    values, _ = summarise_logits(logits, torch.zeros(3, dtype=torch.long))
    assert torch.allclose(values[:, -1], torch.distributions.Categorical(logits=logits).entropy(), atol=1e-5)
    logits[1, 3] = torch.nan
    assert summarise_logits(logits, torch.zeros(3, dtype=torch.long))[0][1].isnan().all()


def test_top_p_sorts_far_only_in_the_rows_that_need_it(monkeypatch):
    generator, sizes, topk = torch.Generator().manual_seed(0), [], torch.Tensor.topk
    logits = torch.randn(4, 20_000, generator=generator) * torch.tensor([[9], [3], [9], [0.1]])
    uniforms = torch.rand(4, generator=generator).double()
    monkeypatch.setattr(torch.Tensor, "topk", lambda rows, k: sizes.append((len(rows), k)) or topk(rows, k))
    device = choose_device("auto")
    found = draw(logits.to(device), uniforms.to(device), Sampling(1, top_p=0.9))
    assert sizes == [(4, 256), (2, 8192), (1, 20_000)]
    for row, uniform, token in zip(logits.double().softmax(-1), uniforms, found, strict=True):
        ranked, ids = row.sort(descending=True)
        running = ranked.cumsum(0)
        kept = running[running - ranked < 0.9]
        assert token.item() == ids[(kept <= uniform * kept[-1]).sum()]


@pytest.mark.parametrize(("kind", "packed"), [("qwen3", True), ("mistral", True), ("qwen3", False)])
def test_no_attention_runs_with_cudnn_allowed(model_of, cudnn_allowed, kind, packed):
    model = Model(model_of(kind))
    model.may_pack, model.backward_tokens, prompt, response = packed, 100, np.arange(5, 45), np.arange(600) % 300 + 5
    Capture(model, {"mlp": Grid(("mean",), (2,))}, [Spans(model.tokenizer, prompt, response, 16)]).launch().collect()
    LocalEngine(model).complete([Request((5, 6, 7), 0), Request((5, 6), 1)], Sampling(3))
    integrated_gradients(model, prompt, 3, [(response, np.array([630]))], 1)
    assert set(cudnn_allowed) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("flash", [True, False])
def test_cuda_gets_grouped_heads_only_where_flash_attention_takes_them(monkeypatch, flash):
    """Any other kernel for them builds the whole matrix."""
    attend = Mock(side_effect=lambda query, *_, **__: query)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr("probekit.models.devices.can_use_flash_attention", lambda _: flash)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    query, key = (torch.zeros(1, heads, 20, 512, dtype=torch.bfloat16) for heads in (8, 2))
    causal_attention(AttentionCall(0, query, key, key, 0.1, None, None, None))
    assert (attend.call_args.kwargs["enable_gqa"], attend.call_args.args[1].shape[1]) == (flash, 2 if flash else 8)


def test_a_long_pool_is_summed_in_short_bags(model, monkeypatch):
    """A GPU adds up one bag's rows in turn."""
    longest, bag = [], torch.nn.functional.embedding_bag

    def watched(rows, values, offsets, **options):
        longest.append(np.diff([*offsets.tolist(), len(rows)]).max())
        return bag(rows, values, offsets, **options)

    monkeypatch.setattr(torch.nn.functional, "embedding_bag", watched)
    opened = Model(model)
    traces = [Spans(opened.tokenizer, np.arange(5, 9), np.arange(length) % 300 + 5, 16) for length in (1500, 128, 129)]
    for values in Capture(opened, {"mlp": Grid(("mean", "tokens"), (1,))}, traces).launch().collect():
        assert np.allclose(values["mlp"]["mean"][:, 0], values["mlp"]["tokens"].mean(1, dtype=float), atol=1e-5)
    assert max(longest) <= 128
