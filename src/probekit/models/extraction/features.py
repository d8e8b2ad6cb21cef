"""Which of the features that were asked for a model has."""

from collections.abc import Sequence
from itertools import product

from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import UNLAYERED
from probekit.models.architectures import rope_switch
from probekit.models.extensions import definitions
from probekit.models.extraction.options import SignalOptions
from probekit.models.model import Model
from probekit.store.layout import Feature, resolve_layers

_WHY = {
    "attention": "a recurrent layer has no rows over tokens, and a store holds one number of heads",
    "mlp": "not every block has one MLP",
    "neurons": "a mixture of experts has no one set of neurons, and a store holds one width",
}


def wanted_features(model: Model, options: SignalOptions) -> set[Feature]:
    """A signal that a layer lacks is left out."""
    signals, layers = set(options.signals), _layers(model, options)
    definitions(signals)
    if "ig" in signals and model.quantisation and not model.quantisation.has_gradients:
        raise ProbekitError(
            f"{model.name} runs on {model.quantisation.method} kernels, through which no gradient is known to be "
            "right. Leave ig out of --signals."
        )
    wanted = set()
    for signal in signals.difference(UNLAYERED):
        pools = [*options.pool, *["rows"] * (signal == "attention" and options.attention_rows)]
        held = set(layers).intersection(model.structure.layers_with(signal))
        wanted |= {Feature(signal, *cell) for cell in product(held, pools)}
    if "topk" in signals:
        wanted |= {Feature("topk", None, pool) for pool in (*options.pool, "tokens")}
    if "ig" in signals:
        wanted.add(Feature("ig", None, None))
    if not wanted:
        raise ProbekitError(
            f"{model.name} has {'; and '.join(_gaps(model, options))}. Use other --signals or --layers."
        )
    return wanted


def check_gaps(model: Model, options: SignalOptions, lengths: Sequence[int]) -> None:
    for gap in _gaps(model, options):
        warn(f"{model.name} has {gap}. That is left out.")
    switch = rope_switch(model.config)
    cause = (
        f"{model.name} uses LongRoPE, so in a trace of over {switch} tokens every token has other values than it had "
        "when it was drawn. A probe can tell such a trace's length from its first tokens."
    )
    if min(lengths) <= switch < max(lengths) and not {"first", "prompt"}.isdisjoint(options.pool):
        raise ProbekitError(f"{cause} Give --pool without first and prompt, or leave the longer traces out.")
    if max(lengths) > switch:
        warn(cause)


def _layers(model: Model, options: SignalOptions) -> list[int]:
    return resolve_layers(options.layers or range(model.layers), model.layers, model.name)


def _gaps(model: Model, options: SignalOptions) -> list[str]:
    layers, gaps = _layers(model, options), []
    for signal in sorted(set(options.signals).difference(UNLAYERED)):
        if lacking := sorted(set(layers).difference(model.structure.layers_with(signal))):
            where = "any layer" if len(lacking) == model.layers else f"layer(s) {', '.join(map(str, lacking))}"
            gaps.append(f"no {signal} signal in {where} ({_WHY.get(signal, 'such a block does not run on text')})")
    return gaps
