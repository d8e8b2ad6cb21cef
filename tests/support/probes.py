"""Probes with random weights, for a given model."""

import numpy as np

from probekit.probes.saved import PartialProbe, Probe
from probekit.probes.stack import Member, Stack
from probekit.store.layout import Feature

MEMBERS = (
    ("topk", None, "last"), ("mlp", 0, "first"), ("mlp", 2, "mean"), ("mlp", 2, "answer"), ("residual", 1, "prompt"),
    ("attention", 0, "mean"), ("attention", 2, "last"),
)  # fmt: skip


def random_probe(model, signal="mlp", pool="mean", layer=1, partial="mean", members=None):
    """`partial` is `steps`, `mean` or None. With `members`, each a signal, layer and pool, it is a stacked probe."""
    generator, sizes = np.random.default_rng(0), model.sizes
    widths = {"topk": 22, "attention": 6 * sizes.heads, "neurons": sizes.neurons, "ig": 32}

    def arrays(name):
        width = widths.get(name, sizes.hidden)
        centre, weight = generator.normal(size=(2, width)).astype(np.float32)
        return centre - 4 * (name == "topk"), 3.2 * weight / width, np.zeros((width, 32), np.float32)

    layer, (centre, weight, sketch) = None if signal in ("topk", "ig") else layer, arrays(signal)
    source = (signal, layer) if partial == "steps" else ("topk", None)
    head = partial and PartialProbe(*source, partial, 0.3, *arrays(source[0]), np.repeat([0.4, -0.1], 5))
    recipe = {
        "model": model.name, "layers": model.layers, "dtype": "float32", "first_tokens": 16,
        "config": model.checkpoint.behaviour.current, "weights": model.fingerprint,
        "tokenizer": model.tokenizer_fingerprint,
    } | ({"ig": {"target": "first", "steps": 2}} if signal == "ig" else {})  # fmt: skip
    stack = members and Stack(
        tuple(Member(Feature(*each), *arrays(each[0])[:2]) for each in members),
        True,
        np.log([2, 10, 50]),
        np.append(generator.normal(0, 0.05, 7), generator.uniform(0.2, 0.6, 2 + len(members))),
        -0.5,
    )
    return Probe(signal, layer, pool, centre, weight, 0.1, recipe, [], sketch, None, head, stack)
