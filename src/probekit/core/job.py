"""The life of every job: estimate it, lock its output, see whether it is finished, run it, and give its result."""

from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, ClassVar, Generic, Self, TypeVar

from probekit.core.console import say
from probekit.core.resources import ResourceEstimate, check_resources

Result = TypeVar("Result")


class Job(Generic[Result]):
    """Making a job checks its input. That loads no weights, and writes nothing."""

    name: ClassVar[str]  # of its command
    out: Any = None

    @classmethod
    def open(cls, options: Any) -> AbstractContextManager[Self]:
        """The job that a command's options describe, for as long as any workers that it needs are up."""
        return closing(cls(options))  # type: ignore[call-arg]

    def estimate(self) -> ResourceEstimate | None:
        """What it will need. None for a job that is small at any size."""
        return None

    def lock(self) -> AbstractContextManager[object]:
        return nullcontext()

    def prepare(self) -> None:
        """The checks that need the lock or the weights, such as that an earlier call used the same model."""

    def finished(self) -> str | None:
        """What `out` already holds, in a few words, if an earlier call left nothing to do."""
        return None

    def run(self) -> None:
        raise NotImplementedError

    def finish(self) -> Result:
        """Tidy up and give the result, whether or not there was anything to do."""
        return self.out

    def close(self) -> None:
        """Stop any process that it started, however it ended."""


def complete(job: Job[Result]) -> Result:
    """Do a job whose needs have been checked."""
    with job.lock():
        job.prepare()
        if held := job.finished():
            say(f"{job.out} already holds {held}.")
        else:
            job.run()
        return job.finish()


def execute(job: Job[Result]) -> Result:
    estimate = job.estimate()
    if estimate and (estimate.weights or not job.finished()):  # a finished job still loads its model, to check it
        check_resources(job.name, estimate, job.out)
    return complete(job)


def dry_run(job: Job[Any]) -> dict[str, int]:
    estimate = job.estimate()
    return check_resources(job.name, estimate, job.out) if estimate else {}
