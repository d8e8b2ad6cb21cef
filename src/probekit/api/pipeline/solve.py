"""`solve` is one of two jobs, by its strategy."""

from contextlib import AbstractContextManager

from probekit.core.vocabulary import LOOP
from probekit.inference.solving.job import SolveJob, VoteJob
from probekit.papers.loop.job import LoopJob
from probekit.papers.loop.options import SolveOrLoopOptions


def open_solve(options: SolveOrLoopOptions) -> AbstractContextManager[SolveJob]:
    return (LoopJob if options.strategy == LOOP else VoteJob).open(options)
