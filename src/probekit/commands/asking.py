"""From a command's options to how, and where, a model is asked."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from probekit.commands.options.groups import WithDrawing, WithLoop, WithServer
from probekit.core.errors import ProbekitError
from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.generation.client import HttpClient
from probekit.generation.interface import Generator, Sampling
from probekit.generation.modes import ThinkingMode
from probekit.generation.requests import GenerationConfig, Requests
from probekit.generation.server import ServerGenerator
from probekit.models.checkpoints import Checkpoint
from probekit.runtime.budget import check_resources
from probekit.solving.loop import LoopConfig

_TOKEN_BYTES = 24  # a reply's token, and its share of the prompt: their ids and text


def asking_of(options: WithDrawing) -> GenerationConfig:
    sampling = Sampling(options.max_new_tokens, options.temperature, options.top_p, options.top_k)
    mode = ThinkingMode.of(options.thinking, options.priority, Templates(options.templates))
    return GenerationConfig(sampling, options.samples, options.seed, options.system, options.prompt_template, mode)


def server_generator(
    options: WithServer, model: str | Checkpoint, kind: type[ServerGenerator] = ServerGenerator
) -> ServerGenerator:
    client = HttpClient(options.server or "", options.retries, options.timeout)
    try:
        checkpoint = Checkpoint(model, getattr(options, "revision", None)) if isinstance(model, str) else model
    except ProbekitError as error:
        raise ProbekitError(
            f"{error} With --server, only its config and tokenizer are read; --server-model names it on the server."
        ) from None
    return kind(checkpoint, client, options.server_model, getattr(options, "batch_size", None))


def loop_rules(options: WithLoop, templates: Templates, generation: GenerationConfig, grader: str) -> LoopConfig:
    budget = options.token_budget or 32 * generation.sampling.max_new_tokens
    return LoopConfig(templates, budget, options.passes, options.failures, grader, generation.template)


def admit_asking(
    job: str,
    generators: Sequence[Generator],
    problems: Sequence[Problem],
    generation: GenerationConfig,
    replies: int,
    out: Path,
) -> dict[str, int]:
    """Check that each problem fits each model, and that the models fit in memory together."""
    needs = []
    for generator in generators:
        requests, context = Requests(generator, problems, generation), generator.checkpoint.context
        longest = max(len(requests[name].prompt_ids) for name in requests.wanted) + generation.sampling.max_new_tokens
        needs.append(generator.memory([min(longest, context)] * len(requests.wanted)))
    largest, capacity = max(needs, key=lambda need: need[0].working)
    disk = replies * (2000 + _TOKEN_BYTES * min(generation.sampling.max_new_tokens, context))
    weights = sum(estimate.weights for estimate, _ in needs)
    return check_resources(job, replace(largest, weights=weights, disk=disk, disk_is_a_limit=True), out, capacity)
