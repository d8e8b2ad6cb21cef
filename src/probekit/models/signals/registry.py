"""The signals, by name."""

from probekit.core.errors import ProbekitError
from probekit.models.extensions import PLUGIN, run_plugin
from probekit.models.signals.activations import Mlp, Neurons, Residual
from probekit.models.signals.attention import Attention
from probekit.models.signals.base import Signal
from probekit.models.signals.forced import ForcedAnswers
from probekit.models.signals.ig import IntegratedGradients
from probekit.models.signals.topk import TopK
from probekit.store.settings import Settings

BUILT_IN: tuple[Signal, ...] = (
    TopK(), Mlp(), Neurons(), Residual(), Attention(), IntegratedGradients(), ForcedAnswers(),
)  # fmt: skip
_SIGNALS = {signal.name: signal for signal in BUILT_IN}


def register(signal: Signal) -> None:
    _SIGNALS[signal.name] = signal


def signal_named(name: str, settings: Settings | None = None) -> Signal:
    """With the options that the settings of a store, a probe or a call give it."""
    run_plugin()
    if name not in _SIGNALS:
        names = ", ".join(name for name, signal in _SIGNALS.items() if signal.is_probed)
        raise ProbekitError(
            f"The signals have no choice {name!r}. Pick from: {names}; "
            f"or register it, in Python or in the file that {PLUGIN} names."
        )
    return _SIGNALS[name].using(settings or {})
