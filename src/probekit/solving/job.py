"""`solve`: problems to answers, by a vote or by the loop."""

from contextlib import AbstractContextManager

from probekit.core.vocabulary import LOOP
from probekit.solving.base_job import SolveJob
from probekit.solving.loop_job import LoopJob
from probekit.solving.options import SolveOptions
from probekit.solving.vote_job import VoteJob


def open_solve(options: SolveOptions) -> AbstractContextManager[SolveJob]:
    return (LoopJob if options.strategy == LOOP else VoteJob).open(options)
