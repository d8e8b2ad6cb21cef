"""The options that say which signals are read, and how."""

from typing import Any

from probekit.core.errors import ProbekitError
from probekit.core.options import Options, option
from probekit.core.vocabulary import DEFAULT_POOLS, DEFAULT_SIGNALS, SEQUENCE_POOLS, SIGNALS, VECTOR_POOLS


class SignalOptions(Options):
    signals: tuple[str, ...] = option(f"signals to store: {', '.join(SIGNALS)}, or your own", DEFAULT_SIGNALS)
    layers: tuple[int, ...] | None = option("blocks, from 0, or from -1 backwards; by default all", None)
    pool: tuple[str, ...] = option("spans of tokens to pool over", DEFAULT_POOLS, choices=VECTOR_POOLS + SEQUENCE_POOLS)
    first_tokens: int = option("tokens in the `first` span", 16, least=1)
    attention_rows: bool = option("store raw attention rows too", False)
    force_answers: bool = option("at each step of the thinking, close it and store the model's answer", False)
    ig_target: str = option("the span whose log-probability IG explains", "first", choices=("first", "answer"))
    ig_steps: int = option("points on IG's path", 32, least=2)
    backend: str | None = option(
        "the library that reads the activations; by default hooks",
        None,
        choices=("hooks", "nnsight", "transformer-lens"),
    )

    def check(self) -> None:
        if self.attention_rows and "attention" not in self.signals:
            raise ProbekitError("--attention-rows needs the attention signal. Add it to --signals.")

    @property
    def settings(self) -> dict[str, Any]:
        """The options that belong to one signal, as a store records them."""
        return {"ig": {"target": self.ig_target, "steps": self.ig_steps}}
