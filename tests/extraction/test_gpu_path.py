"""What can be checked of the GPU path on any machine. With CUDA, every other test runs on it too."""

import numpy as np
import pytest
import torch
from support.tiny import random_traces, write_jsonl

import probekit
from probekit.core.job import execute
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.models.extraction.capture import Capture
from probekit.models.extraction.job import ExtractionJob
from probekit.models.extraction.options import ExtractOptions
from probekit.models.model import Model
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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_cuda_agrees_with_the_cpu(model, tmp_path):
    path = write_jsonl(tmp_path / "t.jsonl", random_traces({9: [12, 170], 20: [33]}))
    cpu, gpu = (probekit.extract(path, model=model, out=tmp_path / f"{d}.zarr", device=d) for d in ("cpu", "cuda"))
    for feature in (("mlp", 1), ("attention", 1), ("topk",)):
        expected = cpu.features(*feature)
        assert np.linalg.norm(gpu.features(*feature) - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(("kind", "packed"), [("qwen3", True), ("mistral", True), ("qwen3", False)])
def test_no_attention_runs_with_cudnn_allowed(model_of, cudnn_allowed, kind, packed):
    model = Model(model_of(kind))
    model.may_pack, model.backward_tokens, prompt, response = packed, 100, np.arange(5, 45), np.arange(600) % 300 + 5
    Capture(model, {"mlp": Grid(("mean",), (2,))}, [Spans(model.tokenizer, prompt, response, 16)]).launch().collect()
    LocalEngine(model).complete([Request((5, 6, 7), 0), Request((5, 6), 1)], Sampling(3))
    integrated_gradients(model, prompt, 3, [(response, np.array([630]))], 1)
    assert set(cudnn_allowed) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
