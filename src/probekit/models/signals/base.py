"""What every signal is: a way to capture values from a forward pass, and what that takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from probekit.core.vocabulary import VECTOR_POOLS
from probekit.models.backends import Hook
from probekit.models.model import Model
from probekit.models.runners.attention import AttentionRows
from probekit.models.signals.forward import ForwardPass, Pooled
from probekit.models.signals.options import SignalOptions
from probekit.models.signals.plain import PlainPass
from probekit.models.signals.spans import Spans
from probekit.store.layout import Grid
from probekit.store.settings import Settings

Collect = Callable[[], list[Pooled]]  # it gives each trace's values, once the pass has ended


class Lengths(NamedTuple):
    """Of the traces that are to be replayed. Each is a [trace] array."""

    prompt: np.ndarray
    response: np.ndarray
    steps: np.ndarray

    @property
    def total(self) -> np.ndarray:
        return self.prompt + self.response


class Cost(NamedTuple):
    values: int  # the numbers that are stored
    arrays: int  # that hold them, in one part of a store
    working: int = 0  # bytes on the device, if it runs passes of its own
    pinned: int = 0  # bytes that those passes keep on the host


class Signal:
    """A new one needs a `name`, a `width` and `capture`, and a line in `registry.py`."""

    name: str
    is_probed = True  # false for one that an option of its own asks for, and that gives a probe no features
    is_activation = False  # whether it is a vector that the model computes with
    why_absent = "such a block does not run on text"  # from a layer

    # Capturing

    def capture(self, forward: ForwardPass, grid: Grid) -> Collect:
        """Ask the pass, which has not run yet, for what these pools and layers need."""
        raise NotImplementedError

    def width(self, model: Model) -> int | None:
        """The length of one of its vectors, or None if only a pass can tell."""
        raise NotImplementedError

    def layers(self, model: Model) -> Sequence[int | None]:
        """Those that have it. A signal of the whole model has the one layer None."""
        return [None]

    def pools(self, options: SignalOptions) -> Sequence[str | None]:
        """Those that are stored. A signal with just one vector for each trace has the one pool None."""
        return options.pool

    def positions(self, trace: Spans, pool: str | None) -> np.ndarray:
        """The tokens whose values make up a pool. Without any, it is NaN."""
        assert pool
        return trace.positions(pool)

    def check(self, model: Model) -> None:
        """Refuse a model that cannot give it, before the weights load."""

    # Storing

    def settings(self) -> Settings:
        """What a store or a probe records of it, so that values which mean different things are never mixed."""
        return {}

    def using(self, settings: Settings) -> Self:
        """The signal with the options that these settings give it."""
        return self

    def sequences(self, values: Pooled, grid: Grid) -> dict[str, np.ndarray]:
        """By name, the arrays that are stored of one trace beside its vectors."""
        return {
            f"{self.name}.{pool}": (rows if grid.has_layers else rows[0]).copy()
            for pool, rows in values.items()
            if pool not in (None, *VECTOR_POOLS)
        }

    def is_rounded(self, model: Model) -> bool:
        """Whether the store may drop the bits that a half-precision model never had."""
        return self.is_activation and model.dtype_name != "float32"

    def cost(self, model: Model, grid: Grid, lengths: Lengths, batch_tokens: int) -> Cost:
        """One whose width is not known counts as wide as the model."""
        rows = {"steps": 2 * lengths.steps.sum(), "tokens": self.token_rows(lengths).sum()}
        vectors = sum(int(rows.get(pool or "", len(lengths.total))) for pool in grid.pools)
        arrays = len(grid.pools) - len(grid.vector_pools) + bool(grid.vector_pools) + ("steps" in grid.pools)
        return Cost(len(grid.layers) * vectors * (self.width(model) or model.sizes.hidden), arrays)

    def token_rows(self, lengths: Lengths) -> np.ndarray:
        """How many rows each trace has in the `tokens` pool."""
        return lengths.response

    def error(self, sequences: Mapping[str, np.ndarray]) -> float | None:
        """How far one trace's values are off, if they are an approximation."""
        return None

    def report_errors(self, errors: Sequence[float]) -> None:
        """Tell the user of those, at the end of an extraction."""

    # While the model writes. A live signal has layers, and gives its values through `hooks` or `read_latest`. The
    # exception is `topk`, which every engine computes as it samples.

    is_live = False
    reads_attention = False

    def hooks(self, layer: int, read: Callable[[Tensor], None]) -> list[Hook]:
        """They give `read` the [token, width] values of a pass."""
        return []

    def read_latest(self, call: AttentionRows, count: int, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
        """If it `reads_attention`: the [row * token, width] values of each row's last `count` tokens."""
        raise NotImplementedError

    # For `doctor`

    checked_pools: tuple[str, ...] = ()  # those that `beside_plain` is given
    tolerance = 1  # in units of what rounding may do to a forward pass

    def beside_plain(self, values: Pooled, plain: PlainPass) -> tuple[np.ndarray, np.ndarray] | None:
        """What was captured and what the model's plain pass gives, each as [layer, token, column]; if it can tell."""
        return None
