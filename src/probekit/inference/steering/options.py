"""The options of `steer`."""

from pathlib import Path
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.core.options import option, same_as
from probekit.engines.options import SamplingOptions
from probekit.inference.monitoring.options import transfer_option
from probekit.inference.options import ProblemOptions
from probekit.probes.options import PROBE_HELP


class SteerOptions(ProblemOptions):
    """Add or ablate a probe's direction while sampling, and measure what that changes."""

    probe: Path | Any = option(PROBE_HELP)
    strengths: tuple[float, ...] = option(
        "how much of the direction to add, as multiples of the length of the probe's mean activation; a negative one "
        "subtracts it, and 0 is plain sampling",
        (-4.0, -1.0, 1.0, 4.0),
    )
    ablate: tuple[float, ...] = option(
        "shares of the direction to remove, from 0 (none) to 1, at which the probe reads the same in every token",
        (1.0,),
        least=0,
    )
    class_name: str | None = option("with a probe of several classes, the one whose direction is used", None)
    controls: int = option("random directions to compare with; each problem gets one of them", 8, least=1)
    transfer: bool = transfer_option()
    samples: int = option("responses for each problem, under each intervention", 1, least=1)
    batch_size: int | None = same_as(SamplingOptions, "batch_size")

    def check(self) -> None:
        self.grading.check_constrain()
        if max(self.ablate) > 1:
            raise ProbekitError(f"--ablate takes shares from 0 to 1, not {max(self.ablate):g}.")
