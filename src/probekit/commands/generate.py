"""`generate`: problems to traces."""

from pathlib import Path

from probekit.commands.model import open_model
from probekit.commands.options import GenerateOptions
from probekit.commands.schema import command
from probekit.data.problems import Problem
from probekit.data.sets import load_problems
from probekit.generation.interface import Sampling
from probekit.generation.job import Job
from probekit.models.model import Model


@command(GenerateOptions)
def generate(options: GenerateOptions) -> Path:
    """Sample responses to a set of problems into a JSONL file, and return its path.

    Running it again resumes it, or adds samples and problems.
    """
    problems = read_problems(options)
    generation_job(options, problems, open_model(options)).run(options.batch_size)
    return options.out


def read_problems(options: GenerateOptions) -> list[Problem]:
    return load_problems(
        options.problems,
        limit=options.limit,
        seed=options.seed,
        question_column=options.question_column,
        answer_column=options.answer_column,
    )


def generation_job(options: GenerateOptions, problems: list[Problem], model: Model) -> Job:
    return Job(
        model,
        problems,
        options.out,
        Sampling(options.max_new_tokens, options.temperature, options.top_p, options.top_k),
        samples=options.samples,
        seed=options.seed,
        system=options.system,
        template=options.prompt_template,
    )
