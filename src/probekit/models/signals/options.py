"""The options that say which signals are read, and how."""

from typing import Any

from probekit.core.errors import ProbekitError
from probekit.core.options import Options, option
from probekit.core.vocabulary import DEFAULT_POOLS, DEFAULT_SIGNALS, SEQUENCE_POOLS, VECTOR_POOLS


class SignalOptions(Options):
    signals: tuple[str, ...] = option(
        "the internal values to store: topk (token probabilities), mlp (each MLP's output), residual (each block's "
        "output), neurons (inside each MLP), attention (statistics of each head), ig (Integrated Gradients, which is "
        "slow), or one that you registered",
        DEFAULT_SIGNALS,
    )
    layers: tuple[int, ...] | None = option(
        "the transformer blocks to read, counted from 0, or from -1 backwards; by default all", None
    )
    pool: tuple[str, ...] = option(
        "the tokens that each signal is averaged over: the response's first few, its last, all of it (mean), the "
        "prompt's last, the final answer, or the thinking. steps keeps each step's mean and last token, and tokens "
        "keeps every token; both take far more disk",
        DEFAULT_POOLS,
        choices=VECTOR_POOLS + SEQUENCE_POOLS,
    )
    first_tokens: int = option("tokens in the pool first", 16, least=1)
    attention_rows: bool = option(
        "with the signal attention, store the raw rows that its statistics come from too", False
    )
    force_answers: bool = option(
        "at each step of the thinking, close it and store the answer that the model then gives; an exit probe learns "
        "from these, with --pool steps",
        False,
    )
    ig_target: str = option(
        "the tokens whose log-probability Integrated Gradients explains: the pool first, or the final answer",
        "first",
        choices=("first", "answer"),
    )
    ig_steps: int = option("points on the path of Integrated Gradients; more are slower and more exact", 32, least=2)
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
