"""`generate`: problems to traces."""

from pathlib import Path

from probekit.commands.asking import asking_of, server_generator
from probekit.commands.model import open_workers
from probekit.commands.options import EvalOptions, GenerateOptions
from probekit.commands.schema import command
from probekit.data.problems import Problem
from probekit.data.sets import load_problems
from probekit.data.shards import Shard
from probekit.generation.interface import Generator
from probekit.generation.job import GenerationJob
from probekit.generation.pool import PoolGenerator
from probekit.runtime.budget import check_resources


@command(GenerateOptions)
def generate(options: GenerateOptions) -> Path | dict[str, int]:
    """Sample responses to a set of problems into a JSONL file, and return its path.

    Running it again resumes it, or adds samples and problems. A dry run returns its estimate.
    """
    problems = read_problems(options)
    if options.server:
        return _generate(options, problems, server_generator(options, options.model))
    with open_workers(options) as workers:
        return _generate(options, problems, PoolGenerator(workers, options.batch_size), workers.count)


def _generate(
    options: GenerateOptions, problems: list[Problem], generator: Generator, workers: int = 1
) -> Path | dict[str, int]:
    job = generation_job(options, problems, generator)
    estimate, capacity = job.estimate()
    needs = check_resources("generate", estimate, options.out, capacity, workers)
    if options.dry_run:
        return needs
    job.run()
    return options.out


def read_problems(options: GenerateOptions | EvalOptions) -> list[Problem]:
    return load_problems(
        options.problems,
        limit=options.limit,
        seed=options.seed,
        question_column=options.question_column,
        answer_column=options.answer_column,
    )


def generation_job(options: GenerateOptions, problems: list[Problem], generator: Generator) -> GenerationJob:
    return GenerationJob(generator, problems, options.out, asking_of(options), Shard.parse(options.shard))
