"""`generate`: problems to traces."""

from pathlib import Path

from probekit.commands.model import open_model
from probekit.commands.options import GenerateOptions
from probekit.commands.schema import command
from probekit.data.problems import Problem
from probekit.data.sets import load_problems
from probekit.generation.interface import Sampling
from probekit.generation.job import Job
from probekit.models.budget import admit
from probekit.models.model import Model


@command(GenerateOptions)
def generate(options: GenerateOptions) -> Path | dict[str, int]:
    """Sample responses to a set of problems into a JSONL file, and return its path.

    Running it again resumes it, or adds samples and problems. A dry run returns its estimate.
    """
    problems, model = read_problems(options), open_model(options)
    job = generation_job(options, problems, model)
    needs = admit("generate", job.estimate(options.batch_size), options.out, model.devices)
    if options.dry_run:
        return needs
    job.run(options.batch_size)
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
