"""Which of the features that were asked for a model has."""

from collections.abc import Sequence
from itertools import product

from probekit.core.console import warn
from probekit.core.errors import ProbekitError
from probekit.models.architectures import rope_switch
from probekit.models.model import Model
from probekit.models.signals.options import SignalOptions
from probekit.models.signals.registry import signal_named
from probekit.store.layout import FORCED, Feature, resolve_layers


def wanted_features(model: Model, options: SignalOptions) -> set[Feature]:
    """A signal that a layer lacks is left out."""
    asked, wanted = {None, *_layers(model, options)}, set()
    for signal in map(signal_named, options.signals):
        signal.check(model)
        layers = asked.intersection(signal.layers(model))
        wanted |= {Feature(signal.name, *cell) for cell in product(layers, signal.pools(options))}
    if not wanted:
        raise ProbekitError(
            f"{model.name} has {'; and '.join(_gaps(model, options))}. Use other --signals or --layers."
        )
    return wanted | {FORCED} if options.force_answers else wanted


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


def check_thinking(options: SignalOptions, thinking: int, traces: int) -> None:
    if options.force_answers and not thinking:
        raise ProbekitError(
            "--force-answers closes the thinking, and none of these traces has any. Use a model that thinks, name its "
            "tags with --thinking-tags, or leave the option out."
        )
    if options.force_answers and thinking < traces:
        warn(f"{traces - thinking} of {traces} traces have no thinking, and so get no forced answers.")


def _layers(model: Model, options: SignalOptions) -> list[int]:
    return resolve_layers(options.layers or range(model.layers), model.layers, model.name)


def _gaps(model: Model, options: SignalOptions) -> list[str]:
    asked, gaps = set(_layers(model, options)), []
    for signal in map(signal_named, sorted(set(options.signals))):
        held = signal.layers(model)
        lacking = sorted(asked.difference(held))
        if lacking and None not in held:
            where = "any layer" if len(lacking) == model.layers else f"layer(s) {', '.join(map(str, lacking))}"
            gaps.append(f"no {signal.name} signal in {where} ({signal.why_absent})")
    return gaps
