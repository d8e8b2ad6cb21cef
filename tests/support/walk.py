"""Every signal and the sampler, beside a model's own plain forward pass on one trace at a time."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.models.extraction.capture import Capture
from probekit.models.runners.base import Fork
from probekit.models.signals.attributions import integrated_gradients
from probekit.models.signals.spans import Spans
from probekit.store.layout import Grid
from support.families import WINDOW

LAYERED = ("neurons", "mlp", "residual")


def ids(count, seed):
    return np.random.default_rng(seed).integers(10, 390, count)


def assert_near(found, expected, what, tolerance=1e-3):
    found, expected = (np.asarray(each.cpu() if torch.is_tensor(each) else each, float) for each in (found, expected))
    assert found.shape == expected.shape, f"{what}: {found.shape}, not {expected.shape}"
    error = abs(found - expected).max() / (abs(expected).max() or 1)
    assert error < tolerance, f"{what} is off by {error:.2g}"


@torch.no_grad()
def logits(plain, tokens):
    return plain(input_ids=torch.tensor(np.array([tokens])), use_cache=False).logits[0]


@torch.no_grad()
def own_values(plain, structure, tokens):
    """By signal and layer: [token, width] values, or the [head, query, key] matrix."""
    seen = {}

    def keep(key, side, _, inputs, output):
        values = inputs if side == "input" else output
        if key[0] == "attention":
            (values,) = (each[0] for each in values[1:] if torch.is_tensor(each) and each.ndim == 4)
        else:
            values = values[0] if isinstance(values, tuple | list) else values
            values = values.movedim(0, 2) if values.ndim == 4 and values.shape[2] == len(tokens) else values
            values = values.reshape(len(tokens), -1)
        seen[key] = seen.get(key, 0) + values.clone()

    with ExitStack() as handles:
        for signal, points in structure.hook_points.items():
            for layer, point in points.items():
                for module in map(plain.get_submodule(structure.blocks[layer]).get_submodule, point.paths):
                    handles.enter_context(module.register_forward_hook(partial(keep, (signal, layer), point.side)))
        plain(input_ids=torch.tensor(np.array([tokens])), use_cache=False, output_attentions=True)
    return seen


def check_signals(model, plain):
    """Two samples of one prompt and one of another, in one batch. All reach past the window."""
    pairs = [(ids(7, 0), ids(3 * WINDOW, 1)), (ids(7, 0), ids(WINDOW + 9, 2)), (ids(WINDOW + 5, 3), ids(34, 4))]
    traces, structure = [Spans(model.tokenizer, *pair, 16) for pair in pairs], model.structure
    pools = {"attention": "rows"} | dict.fromkeys(LAYERED, "tokens")
    plan = {name: Grid((pool,), tuple(structure.layers_with(name))) for name, pool in pools.items()}
    plan = {name: grid for name, grid in plan.items() if grid.layers}
    plan["topk"] = Grid(("tokens",), (None,))
    for own in model.runner.passes(list(map(len, traces))):
        batch = [traces[index] for index in own]
        for trace, values in zip(batch, Capture(model, plan, batch).launch().collect(), strict=True):
            tokens, start = np.concatenate([trace.prompt, trace.response]), len(trace.prompt)
            logprobs = logits(plain, tokens)[start - 1 : -1].log_softmax(-1)
            chosen = logprobs[np.arange(len(logprobs)), trace.response]
            assert_near(values["topk"]["tokens"][0, :, :21], np.column_stack([logprobs.topk(20)[0], chosen]), "topk")
            expected = own_values(plain, structure, tokens)
            for name in plan.keys() - {"topk"}:
                for layer, found in zip(plan[name].layers, values[name][pools[name]], strict=True):
                    wanted = expected[name, layer]
                    wanted = wanted[:, trace.queries("rows")].flatten(1).T if name == "attention" else wanted[start:]
                    assert_near(found, wanted, f"{name} in layer {layer}")


@torch.inference_mode()
def check_sampling(model, plain):
    prompts = [tuple(ids(count, seed).tolist()) for count, seed in ((5, 0), (5, 0), (WINDOW + 3, 1), (5, 2))]
    # Greedy text soon repeats itself, so the cache is first given random tokens.
    waiting = prompts
    while waiting:
        together = model.runner.sampled_together(waiting)
        rows, waiting = [list(waiting[i]) for i in together], [p for i, p in enumerate(waiting) if i not in together]
        cache, _ = model.runner.prefill(list(map(tuple, rows)), 40)
        for step in range(40):
            for row, token in zip(rows, ids(len(rows), step).tolist(), strict=True):
                row.append(token)
            states = model.runner.extend(cache, torch.tensor([row[-1:] for row in rows]))
            if step in (WINDOW + 1, 39):
                for row, found in zip(rows, model.logits(states[:, 0]), strict=True):
                    assert_near(found, logits(plain, row)[-1], f"the logits at step {step}")
            if step == WINDOW + 1 and len(rows) > 1:
                rows = [rows[place] for place in cache.drop([0])]
    requests = [Request(prompt, 0) for prompt in prompts[1:3]]
    for request, completion in zip(requests, LocalEngine(model).complete(requests, Sampling(14, 0)), strict=True):
        drawn = completion.token_ids + [completion.closing] * (completion.closing is not None)
        own = logits(plain, [*request.prompt_ids, *drawn])[len(request.prompt_ids) - 1 : -1]
        assert_near(own[np.arange(len(drawn)), drawn], own.amax(-1), "the greedy text")


@torch.inference_mode()
def check_branches(model, plain):
    """They leave two traces within the window and past it, and some end before the others."""
    runner, traces = model.runner, [np.concatenate([ids(5, 0), ids(count, count)]) for count in (3 * WINDOW, 9)]
    forks = [Fork(0, 6), Fork(0, 2 * WINDOW + 9), Fork(1, 14)]
    prefix = runner.read_prefix(traces[0][:3])
    branches = runner.branches(traces, forks, prefix)
    if branches.needs_replay:
        runner.replay(runner.lay_out([(trace[:5], trace[5:]) for trace in traces], prefix), branches.keep)
    for group, extend in branches.groups():
        rows = {branch: traces[forks[branch].trace][: forks[branch].length].tolist() for branch in group}
        for step, count in enumerate((5, 1, 1)):
            tokens = {branch: ids(count, branch + 9 * step).tolist() for branch in group if branch >= step}
            for branch, found in zip(tokens, model.logits(extend(tokens)) if tokens else (), strict=True):
                rows[branch] += tokens[branch]
                if step == min(branch, 2):
                    assert_near(found, logits(plain, rows[branch])[-1], f"the logits of branch {branch}")


def check_ig(model, plain):
    prompt, response, steps = ids(WINDOW + 4, 5), ids(3, 6), 2
    tokens, targets = np.concatenate([prompt, response]), len(prompt) + np.arange(len(response))
    (found,) = integrated_gradients(model, prompt, 2, [(response, targets)], steps)
    given = torch.tensor(tokens[:-1])[None]
    blank = torch.cat([given[:, :2], torch.full_like(given[:, 2:], model.tokenizer.encode("\n")[-1])], dim=1)
    tables, expected = list(map(plain.get_submodule, model.structure.embeddings)), 0
    ends = [(table(blank).detach(), table(given).detach()) for table in tables]
    for node, weight in zip(*np.polynomial.legendre.leggauss(steps), strict=True):
        points = [torch.lerp(*pair, float(node + 1) / 2).requires_grad_() for pair in ends]
        with ExitStack() as handles:
            for table, point in zip(tables, points, strict=True):
                handles.enter_context(table.register_forward_hook(lambda *_, point=point: point.clone()))
            value = plain(input_ids=given, use_cache=False).logits[0].log_softmax(-1)[targets - 1, response].sum()
        for gradient, (start, end) in zip(torch.autograd.grad(value, points), ends, strict=True):
            expected += weight / 2 * (gradient * (end - start))[0].sum(-1)
    assert_near(found.tokens, expected, "IG", 5e-3)
