"""The values of some signals, from one forward pass over a batch."""

from collections.abc import Callable, Sequence
from typing import Self

from probekit.core.vocabulary import STEP_MEANS
from probekit.models.model import Model
from probekit.models.runners.base import Cache
from probekit.models.signals.forward import ForwardPass, Pooled
from probekit.models.signals.registry import signal_named
from probekit.models.signals.spans import Spans
from probekit.store.layout import Grid, Grids
from probekit.store.settings import Settings


class Capture:
    """Between `launch` and `collect`, a GPU works while the host is free."""

    def __init__(
        self,
        model: Model,
        grids: Grids,
        traces: Sequence[Spans],
        settings: Settings | None = None,
        prefix: Callable[[], Cache | None] | None = None,
    ) -> None:
        self._forward = forward = ForwardPass(model, traces, prefix)
        self._collectors = {
            name: signal_named(name, settings).capture(forward, _with_step_means(grid)) for name, grid in grids.items()
        }

    def launch(self) -> Self:
        self._forward.launch()
        return self

    def collect(self) -> list[dict[str, Pooled]]:
        """Each trace's values, by signal."""
        self._forward.wait()
        by_signal = [collect() for collect in self._collectors.values()]
        return [dict(zip(self._collectors, values, strict=True)) for values in zip(*by_signal, strict=True)]


def _with_step_means(grid: Grid) -> Grid:
    return Grid((*grid.pools, STEP_MEANS), grid.layers) if "steps" in grid.pools else grid
