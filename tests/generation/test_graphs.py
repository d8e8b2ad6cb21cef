"""Steps that are replayed as CUDA graphs, beside plain ones. Without a GPU, torch's operators are recorded instead."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from support.families import save_family
from support.tiny import on_cuda, save_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from probekit.models.architectures import PACKED
from probekit.models.model import Model
from probekit.models.runners import graphs


class Operators(TorchDispatchMode):
    """As a graph does, it runs no Python of the model's again, and writes to the same tensors each time."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    recording = staticmethod(nullcontext)

    def makes_host_wait(self, work):
        self.begin()
        work()
        self.end()
        return any(operator.__name__.startswith(("nonzero", "item", "is_nonzero")) for operator, *_ in self.calls)

    def begin(self):
        self.calls = []
        self.__enter__()

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        self.calls.append((operator, arguments, options or {}, result))
        return result

    def end(self):
        self.__exit__(None, None, None)
        calls = self.calls

        def replay():
            for operator, arguments, options, result in calls:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*arguments, **options)), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return replay


@pytest.fixture
def pair(monkeypatch):
    """Two copies of a model, of which the first replays graphs."""

    def make(folder, dtype="float32"):
        recorded, plain = Model(folder, dtype=dtype), Model(folder, dtype=dtype)
        if not torch.cuda.is_available():
            monkeypatch.setattr(graphs, "Recorder", Operators)
            recorded.runner.use_graphs()
        plain.runner._graphs = None
        return recorded, plain

    return make


@torch.inference_mode()
def stepped(model, observe=None):
    """The states of 12 steps, in which rows leave and join, and how often the embedding's Python ran in the last 4."""
    runner, generator, states = model.runner, torch.Generator().manual_seed(0), []
    prompts = [tuple(torch.randint(10, 390, (5 + 3 * row,), generator=generator).tolist()) for row in range(11)]
    cache, rows, calls = runner.prefill(prompts[:9], 12)[0], 9, []
    table = runner.parts.tables[0]
    for step in range(12):
        if step == 3:
            rows = len(cache.drop([0, 2, 3, 7]))
        if step == 6:
            cache, rows = runner.join(cache, runner.prefill(prompts[9:], 6)[0]), rows + 2
        if step == 8:
            table.forward = lambda *given, own=table.forward: calls.append(1) or own(*given)
        states.append(runner.extend(cache, torch.randint(10, 390, (rows, 1), generator=generator), observe)[:, 0])
    del table.forward
    return torch.cat(states).float(), len(calls)


def assert_same(found, expected, tolerance=1e-4):
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert (errors.max() if tolerance < 1e-2 else errors.median()) < tolerance


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "gpt2"])
def test_graphs_give_the_states_of_plain_steps_and_run_none_of_the_models_python(pair, model_of, kind):
    (found, calls), (expected, plain_calls) = map(stepped, pair(model_of(kind)))
    assert_same(found, expected)
    assert (calls, plain_calls) == (0, 4)


@on_cuda
@pytest.mark.parametrize("kind", sorted(PACKED))
def test_every_packed_type_is_replayed_rightly_or_not_at_all(pair, tmp_path, kind):
    try:
        folder = save_family(tmp_path, kind)
    except Exception:
        pytest.skip("this version of transformers cannot build it")
    for dtype, tolerance in (("float32", 1e-4), ("bfloat16", 3e-2)):
        recorded, plain = pair(folder, dtype)
        if recorded.runner.name != "packed":
            pytest.skip("it is not packed with this version of transformers")
        assert_same(stepped(recorded)[0], stepped(plain)[0], tolerance)


def test_hooks_read_and_change_the_real_rows_alone(pair, model):
    results = []
    for each in pair(model):
        seen, weights, blocks = [], [], each.runner.parts.blocks
        blocks[0].mlp.register_forward_hook(lambda _, __, output: output + 1)
        blocks[0].mlp.register_forward_hook(lambda _, __, output, seen=seen: seen.append(output.flatten(0, 1).clone()))
        blocks[1].mlp.down_proj.register_forward_hook(lambda _, x, __, seen=seen: seen.append(x[0][0, :, :32].clone()))
        states, calls = stepped(each, lambda call, weights=weights: weights.append(call.query.flatten(1).clone()))
        results.append((calls, states, torch.cat(seen), torch.cat(weights)))
    (calls, *found), (_, *expected) = results
    assert calls == 0
    for own, plain in zip(found, expected, strict=True):
        assert_same(own, plain)


def test_a_hook_that_comes_or_goes_is_heeded(pair, model):
    results = []
    for each in pair(model):
        block, states = each.runner.parts.blocks[1], [stepped(each)[0]]
        with block.register_forward_hook(lambda _, __, output: output + 1):
            states.append(stepped(each)[0])
        with block.mlp.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]):
            states.append(stepped(each)[0])
        results.append(torch.cat([*states, stepped(each)[0]]))
    assert_same(*results)


def test_a_model_that_reads_values_back_takes_plain_steps(pair, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    (found, calls), (expected, _) = map(stepped, pair(save_model(tmp_path, "llama", rope_parameters=rope)))
    assert_same(found, expected)
    assert calls == 4


def test_unloading_frees_the_graphs_at_once(pair, model):
    recorded, _ = pair(model)
    stepped(recorded)
    recording = weakref.ref(recorded.runner._graphs._recording(8, ()))
    gc.disable()
    try:
        recorded.unload()
        assert recording() is None
    finally:
        gc.enable()


def test_a_batch_is_padded_by_a_quarter_at_most():
    assert all(rows <= graphs.padded_rows(rows) <= max(rows + 7, 1.25 * rows) for rows in range(1, 2000))
    assert len({graphs.padded_rows(rows) for rows in range(1, 513)}) == 20
