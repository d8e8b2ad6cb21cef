"""The options for the confidence patterns, and those of `compare`."""

from pathlib import Path

from probekit.core.errors import ProbekitError
from probekit.core.options import Options, option, seed_option


class PatternOptions(Options):
    confidence_window: int | None = option("tokens in the start, middle and end; by default thirds", None, least=1)
    confidence_high: float | None = option("'high' is above this; by default the top third", None)
    confidence_low: float | None = option("'low' is below this; by default the bottom third", None)
    confidence_change: float | None = option("a rise or fall is larger than this; by default the median", None, least=0)

    @property
    def thresholds(self) -> tuple[float | None, float | None, float | None]:
        return self.confidence_high, self.confidence_low, self.confidence_change


class CompareOptions(Options):
    """Set runs on the same problems side by side."""

    folders: tuple[Path, ...] = option("the runs; each is compared with the first", positional=True)
    out: Path = option("the folder for the comparison")
    seed: int = seed_option()

    def check(self) -> None:
        if len(self.folders) < 2:
            raise ProbekitError("There is only one run to compare. Give the folders of at least two.")
