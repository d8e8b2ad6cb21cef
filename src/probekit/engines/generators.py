"""The generator that some options describe, and what a job of many turns on it needs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from probekit.core.errors import ProbekitError
from probekit.core.resources import ResourceEstimate
from probekit.data.problems import Problem
from probekit.engines.client import KEY_NAME, HttpClient, same_server
from probekit.engines.interface import Generator
from probekit.engines.options import EngineOptions, ServerOptions
from probekit.engines.pool import PoolGenerator
from probekit.engines.requests import GenerationConfig, Requests
from probekit.engines.server import ServerGenerator
from probekit.engines.vllm import VllmGenerator
from probekit.models.checkpoints import Checkpoint
from probekit.models.loaded import open_model
from probekit.models.model import Model
from probekit.models.options import ModelOptions
from probekit.models.runtime.workers import InProcess

_TOKEN_BYTES = 24  # a reply's token, and its share of the prompt: their ids and text


def local_generator(model: Model, batch_size: int | None) -> PoolGenerator:
    return PoolGenerator(InProcess(model), batch_size)


def server_generator(
    remote: ServerOptions,
    loading: ModelOptions,
    batch_size: int | None,
    kind: type[ServerGenerator] = ServerGenerator,
    key_names: Sequence[str] = (KEY_NAME,),
) -> ServerGenerator:
    client = HttpClient(remote.server or "", remote.retries, remote.timeout, key_names)
    if loading.is_loaded:
        return kind(open_model(loading).checkpoint, client, remote.server_model, batch_size)
    try:
        return kind(Checkpoint(loading.model, loading.revision), client, remote.server_model, batch_size)
    except ProbekitError as error:
        raise ProbekitError(
            f"{error} With --server, only its config and tokenizer are read; --server-model names it on the server."
        ) from None


def external_generator(
    remote: ServerOptions, vllm: EngineOptions, loading: ModelOptions, batch_size: int | None
) -> ServerGenerator | VllmGenerator | None:
    """The one that the options name, unless that is our own sampler."""
    if vllm.enabled:
        return VllmGenerator(vllm, loading, batch_size)
    return server_generator(remote, loading, batch_size) if remote.server else None


def second_generator(
    names: tuple[str | None, str | None, str | None],
    first: ModelOptions,
    batch_size: int | None,
    remote: ServerOptions = ServerOptions(),
    role: Literal["judge", "teacher"] = "judge",
) -> Generator | None:
    """A judge or a teacher, from its name, its server and its name there. Other settings are the first model's."""
    name, server, served = names
    if not name:
        return None
    loading = ModelOptions(model=name, device=first.device, dtype=first.dtype)
    if server:
        key_names = [f"PROBEKIT_{role.upper()}_API_KEY"]
        if remote.server and same_server(server, remote.server):
            key_names.append(KEY_NAME)
        return server_generator(replace(remote, server=server, server_model=served), loading, None, key_names=key_names)
    return local_generator(open_model(loading), batch_size)


def estimate_replies(
    generators: Iterable[Generator], problems: Sequence[Problem], generation: GenerationConfig, replies: int
) -> ResourceEstimate:
    """With all these models in memory together. It refuses a problem that one of them has no room for."""
    needs, limit = [], generation.sampling.max_new_tokens
    for generator in generators:
        requests, context = Requests(generator, problems, generation), generator.checkpoint.context
        longest = max(map(requests.prompt_tokens, requests.wanted)) + limit
        needs.append(generator.memory([min(longest, context)] * len(requests.wanted)))
    return replace(
        max(needs, key=lambda need: need.working),
        weights=sum(need.weights for need in needs),
        disk=replies * (2000 + _TOKEN_BYTES * min(limit, context)),
        disk_is_a_limit=True,
    )
