import gc
import os
from functools import cache
from pathlib import Path

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from support.drawing import NO_UMAP
from support.tiny import make_tokenizer, save_model, taught

os.environ["PIP_NO_INDEX"] = "1"  # TransformerLens installs packages unasked
os.environ["USE_HUB_KERNELS"] = "0"  # the references are plain, and need no network
os.environ["NUMBA_OPT"] = "0"  # on these few points, UMAP takes far longer to optimise than to run
os.environ["NUMBA_NUM_THREADS"] = "1"  # or it gives torch a thread for every core too, and those fight the other tests
os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parent / "__pycache__/numba")  # so real runs never get that code


def pytest_collection_finish():
    """The libraries are imported by now. Scanning their objects would be most of the work of each `gc.collect()`."""
    gc.freeze()


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a tiny model of some kind, made once."""
    return cache(lambda kind="qwen3", **options: save_model(tmp_path_factory.mktemp(kind), kind, **options))


@pytest.fixture
def model(model_of):
    return model_of()


@pytest.fixture(scope="session")
def real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    weights = try_to_load_from_cache(name, "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip(f"{name} is not in the local cache; `make demo` puts it there")
    return weights.removesuffix("model.safetensors")


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if a model's weights are loaded."""

    def refuse(*_):
        pytest.fail("the weights were loaded")

    return lambda: monkeypatch.setattr("probekit.models.checkpoints.Checkpoint.load_weights", refuse)


@pytest.fixture
def no_umap(monkeypatch):
    """UMAP takes over a minute to compile in each process, so only `make slow` uses the real one."""
    monkeypatch.setattr(*NO_UMAP)


@pytest.fixture
def cudnn_allowed(monkeypatch):
    """For each call of torch's attention, whether it might have chosen cuDNN's kernel."""
    calls, attend = [], torch.nn.functional.scaled_dot_product_attention

    def watched(*arguments, **options):
        calls.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    return calls


@pytest.fixture(scope="session")
def guesser(model_of, tmp_path_factory):
    """A model trained to answer 1 or 2 at random, and then stop."""
    texts = [
        f"<|start|>user\nPick {n}<|end|>\n<|start|>assistant\n\\boxed{{{k}}}<|end|>"
        for n in range(10, 90, 9)
        for k in (1, 2)
    ]
    rows = [([], ids) for ids in make_tokenizer()(texts)["input_ids"]]
    return Path(taught(model_of(), tmp_path_factory.mktemp("guesser"), rows, 120))
