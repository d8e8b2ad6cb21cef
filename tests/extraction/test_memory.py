"""What extraction holds in memory, and what it says that it will."""

import gc

import numpy as np
import pytest
import torch
from support.memory import QWEN3_32B, TensorMemory, meta_model

from probekit.models import model as model_module
from probekit.models.extraction.capture import Capture
from probekit.models.extraction.estimate import Workload
from probekit.models.model import Model
from probekit.models.signals import attributions
from probekit.models.signals.forward import ForwardPass
from probekit.models.signals.spans import Spans
from probekit.store.layout import Grid

PROMPT = np.arange(5, 205)


def answers(length, count=1, prompt=PROMPT):
    response = np.random.default_rng(0).integers(5, 400, length)
    return [(response, len(prompt) + np.arange(length - 2, length))] * count


@pytest.mark.parametrize(("count", "packed"), [(1, True), (2, True), (1, False)])
def test_ig_holds_nothing_after_a_trace(model, count, packed):
    opened = Model(model, dtype="float32")
    opened.may_pack, opened.backward_tokens = packed, 100
    attributions.integrated_gradients(opened, PROMPT[:9], 3, answers(5, prompt=PROMPT[:9]), 1)
    with TensorMemory() as memory:
        attributions.integrated_gradients(opened, PROMPT, 3, answers(100, count), 2)
    gc.collect()
    assert memory.alive < 0.01 * memory.peak


def test_ig_remembers_that_memory_ran_out(model, monkeypatch):
    opened, failures, score = Model(model, dtype="float32"), [], attributions._Path.score

    def limited(path, points, differentiate):
        if differentiate and len(points) > 1:
            failures.append(len(points))
            raise torch.OutOfMemoryError
        return score(path, points, differentiate)

    monkeypatch.setattr(attributions._Path, "score", limited)
    attributions.integrated_gradients(opened, PROMPT, 3, answers(5), 4)
    first = len(failures)
    attributions.integrated_gradients(opened, PROMPT, 3, answers(5), 4)
    assert len(failures) == first > 0


def backward_peak(model, length):
    path = attributions._SharedPath(model, PROMPT, 3, answers(length))
    with TensorMemory() as memory, attributions._recomputing(model, path.tokens_read):
        path.score(torch.tensor([0.5]), True)
    return memory.peak


def test_ig_keeps_no_masks_so_its_memory_grows_with_the_length(model_of):
    model = Model(model_of("gemma2"), dtype="float32")
    assert backward_peak(model, 1700) < 2.3 * backward_peak(model, 750)


@pytest.mark.heavy
def test_ig_on_a_16k_answer_of_qwen3_32b_is_as_estimated_and_fits_80_gb(tmp_path, monkeypatch):
    model = meta_model(tmp_path, monkeypatch, **QWEN3_32B)
    workload = Workload({"ig": Grid((None,), (None,))}, {"ig": {"target": "answer"}})
    workload.add(len(PROMPT), 16384)
    with monkeypatch.context() as patch:
        patch.setattr(attributions, "offloads", lambda *_: False)  # the meta device has nothing to copy to the host
        peak = backward_peak(model, 16384)
    assert peak <= workload.needs(model, 1).working <= 1.25 * peak

    monkeypatch.setattr(model_module, "total_memory", lambda _: 80 * 2**30)
    model.asynchronous = True
    on_host = attributions.input_bytes(model, 16584)
    assert workload.needs(model, 1).pinned >= on_host
    assert peak - on_host <= workload.needs(model, 1).working <= 78 * 2**30 - model.weight_bytes


@pytest.mark.heavy
def test_three_signals_on_a_16k_trace_of_qwen3_32b_are_as_estimated(tmp_path, monkeypatch):
    model = meta_model(tmp_path, monkeypatch, **QWEN3_32B)
    model.asynchronous = True
    grid = Grid(("last", "mean"), tuple(range(64)))
    workload = Workload({"mlp": grid, "attention": grid, "topk": Grid(("mean",), (None,))}, {})
    workload.add(len(PROMPT), 16384)
    monkeypatch.setattr(ForwardPass, "to_host", lambda _, values: values)
    model.weight_settings = None  # it has no weights to read
    with TensorMemory() as memory:
        Capture(model, workload.grids, [Spans(model.tokenizer, PROMPT, np.full(16384, 7), 16)]).launch()
    assert memory.peak <= workload.needs(model, 1).working <= 2 * memory.peak
