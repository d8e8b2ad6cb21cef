"""The options for the confidence patterns, and those of `compare`."""

from pathlib import Path

from probekit.core.errors import ProbekitError
from probekit.core.options import Options, option, seed_option


class PatternOptions(Options):
    confidence_window: int | None = option(
        "for the patterns of token confidence, the tokens in each of a trace's start, middle and end; by default "
        "thirds",
        None,
        least=1,
    )
    confidence_high: float | None = option(
        "a trace's pattern is high if its start, middle and end all have a token confidence above this; by default "
        "the 2/3 quantile",
        None,
    )
    confidence_low: float | None = option(
        "a trace's pattern is low if all three are below this; by default the 1/3 quantile", None
    )
    confidence_change: float | None = option(
        "a trace's confidence rises or falls if its start and end differ by more than this; by default the median "
        "difference",
        None,
        least=0,
    )

    @property
    def thresholds(self) -> tuple[float | None, float | None, float | None]:
        return self.confidence_high, self.confidence_low, self.confidence_change


class CompareOptions(Options):
    """Set runs on the same problems side by side."""

    folders: tuple[Path, ...] = option(
        "the folders of two or more runs of `probe` or `run`; each is compared with the first", positional=True
    )
    out: Path = option("the folder for the comparison")
    seed: int = seed_option()

    def check(self) -> None:
        if len(self.folders) < 2:
            raise ProbekitError("There is only one run to compare. Give the folders of at least two.")
