"""`generate`: problems to traces."""

from pathlib import Path

from probekit.commands.model import open_workers
from probekit.commands.options import GenerateOptions
from probekit.commands.schema import command
from probekit.data.problems import Problem
from probekit.data.sets import load_problems
from probekit.data.shards import Shard
from probekit.errors import ProbekitError
from probekit.generation.client import Client
from probekit.generation.interface import Generator, Sampling
from probekit.generation.job import Job
from probekit.generation.pool import PoolGenerator
from probekit.generation.requests import Asking
from probekit.generation.server import ServerGenerator
from probekit.models.budget import admit
from probekit.models.checkpoints import Checkpoint


@command(GenerateOptions)
def generate(options: GenerateOptions) -> Path | dict[str, int]:
    """Sample responses to a set of problems into a JSONL file, and return its path.

    Running it again resumes it, or adds samples and problems. A dry run returns its estimate.
    """
    problems = read_problems(options)
    if options.server:
        return _generate(options, problems, server_generator(options))
    with open_workers(options) as workers:
        return _generate(options, problems, PoolGenerator(workers, options.batch_size), workers.count)


def _generate(
    options: GenerateOptions, problems: list[Problem], generator: Generator, workers: int = 1
) -> Path | dict[str, int]:
    job = generation_job(options, problems, generator)
    estimate, capacity = job.estimate()
    needs = admit("generate", estimate, options.out, capacity, workers)
    if options.dry_run:
        return needs
    job.run()
    return options.out


def server_generator(options: GenerateOptions) -> ServerGenerator:
    client = Client(options.server or "", options.retries, options.timeout)
    try:
        checkpoint = Checkpoint(options.model, options.revision)
    except ProbekitError as error:
        raise ProbekitError(
            f"{error} With --server, only its config and tokenizer are read; --server-model names it on the server."
        ) from None
    return ServerGenerator(checkpoint, client, options.server_model, options.batch_size)


def read_problems(options: GenerateOptions) -> list[Problem]:
    return load_problems(
        options.problems,
        limit=options.limit,
        seed=options.seed,
        question_column=options.question_column,
        answer_column=options.answer_column,
    )


def generation_job(options: GenerateOptions, problems: list[Problem], generator: Generator) -> Job:
    sampling = Sampling(options.max_new_tokens, options.temperature, options.top_p, options.top_k)
    asking = Asking(sampling, options.samples, options.seed, options.system, options.prompt_template)
    return Job(generator, problems, options.out, asking, Shard.parse(options.shard))
