"""The options of `doctor`."""

from probekit.core.errors import ProbekitError
from probekit.core.options import Options, option
from probekit.models.options import ModelOptions


class DoctorOptions(Options):
    """Check that a model's signals and samples are right on this hardware, and time it."""

    loading: ModelOptions
    random_weights: bool = option("use the model's config alone, with random weights", False)
    lengths: tuple[int, ...] | None = option(
        "trace lengths to time; by default 128 512 2048 on CPU, and 1024 4096 16384 on a GPU", None, least=16
    )
    check_tokens: int | None = option(
        "the length of the trace that is checked; by default a little over the model's window", None, least=32
    )

    def check(self) -> None:
        if self.random_weights and self.loading.is_loaded:
            raise ProbekitError("random_weights goes with a model's name or folder. Leave it out.")
