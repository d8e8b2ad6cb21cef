"""Probes with random weights, for a given model."""

from dataclasses import replace

import numpy as np

from probekit.data.steps import RULE
from probekit.probes.heads.attention import AttentionHead
from probekit.probes.heads.base import Projection
from probekit.probes.heads.exit import ExitHead, Guarantee
from probekit.probes.heads.linear import LinearHead
from probekit.probes.heads.stacked import Fallback, Member, StackedHead
from probekit.probes.running import RunningProbe
from probekit.probes.saved import Probe
from probekit.probes.targets import TARGETS
from probekit.store.layout import Feature

MEMBERS = (
    ("topk", None, "last"), ("mlp", 0, "first"), ("mlp", 2, "mean"), ("mlp", 2, "answer"), ("residual", 1, "prompt"),
    ("attention", 0, "mean"), ("attention", 2, "last"),
)  # fmt: skip


def random_probe(model, signal="mlp", pool="mean", layer=1, partial="mean", members=None, target="binary"):
    """`partial` is `steps`, `mean` or None. With `members`, each a signal, layer and pool, it is a stacked probe.

    With a `target` of `number` it predicts `level`, and with `classes` one of three `topic`s.
    """
    generator, sizes = np.random.default_rng(0), model.sizes
    widths = {"topk": 22, "attention": 6 * sizes.heads, "neurons": sizes.neurons, "ig": 32}

    def arrays(name):
        width = widths.get(name, sizes.hidden)
        centre, weight = generator.normal(size=(2, width)).astype(np.float32)
        return centre - 4 * (name == "topk"), 3.2 * weight / width, np.zeros((width, 32), np.float32)

    layer, (centre, weight, random_projection) = None if signal in ("topk", "ig") else layer, arrays(signal)
    source = (signal, layer) if partial == "steps" else ("topk", None)
    running = partial and RunningProbe(*source, partial, 0.3, *arrays(source[0]), np.repeat([0.4, -0.1], 5))
    recipe = {
        "model": model.name, "layers": model.layers, "dtype": "float32", "first_tokens": 16,
        "config": model.checkpoint.config_settings["config"], "weights": model.fingerprint,
        "tokenizer": model.tokenizer_fingerprint,
    } | ({"ig": {"target": "first", "steps": 2}} if signal == "ig" else {})  # fmt: skip
    head = LinearHead(Feature(signal, layer, pool), centre, weight, np.array([0.1]), random_projection)
    if target != "binary":
        classes = ("algebra", "geometry", "logic") if target == "classes" else ()
        weights = np.stack([arrays(signal)[1] for _ in classes or "1"])
        head = replace(head, weight=weights, bias=generator.normal(size=len(weights)))
        label = {"column": "topic" if classes else "level", "positive": [], "kind": target}
        return Probe(head, recipe | {"label": label}, [], TARGETS[target], classes)
    if members:
        head = StackedHead(
            head,
            tuple(Member(Feature(*each), *arrays(each[0])[:2]) for each in members),
            True,
            np.log([2, 10, 50]),
            np.append(generator.normal(0, 0.05, 7), generator.uniform(0.2, 0.6, 2 + len(members))),
            -0.5,
        )
    return Probe(head, recipe, [], running=running)


def attention_probe(model, stacked=False):
    """A `stacked` one has it as its member, and is always part of the way to its fallback."""
    probe, generator = random_probe(model, partial=None, members=[("topk", None, "last")]), np.random.default_rng(1)
    feature, centre = Feature("mlp", 1, "tokens"), probe.head.single.centre
    weight = 6 * generator.normal(size=(4, len(centre))).astype(np.float32) / len(centre)
    head = AttentionHead(feature, centre, weight, np.array([0.1]), window=3)
    if stacked:
        cheap = replace(probe.head, single=head)
        fallback = Fallback(Projection(feature, 0 * centre, np.eye(len(centre), 32), of_whole=True), -1.0)
        member = Member(feature, centre, weight, None, 3, 0.2)
        head = replace(cheap, members=(member,), cheap=cheap, fallback=fallback)
    return replace(probe, head=head)


def exit_probe(model, threshold, signal="mlp", pool="step_mean", combination=None):
    probe = random_probe(model, signal, pool, partial=None)
    head = ExitHead.of(probe.head, Guarantee(threshold, 0.05, 0.1, "changed", 0, 45), combination)
    label = {"column": "settled", "positive": ["true"]}
    return replace(probe, head=head, recipe=probe.recipe | {"label": label, "step_rule": RULE})


def with_head(probe, **changes):
    """The probe with other fields in its head, such as `weight`, `feature` or `members`."""
    return replace(probe, head=replace(probe.head, **changes))
