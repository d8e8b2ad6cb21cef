"""Opening the engine that some options describe."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Literal

from probekit.core.options import Options
from probekit.engines.client import KEY_NAME, same_server
from probekit.engines.engine import Engine, EngineSetup
from probekit.engines.kinds.ray import RayEngine
from probekit.engines.kinds.server import ServerEngine
from probekit.engines.options import ENGINES, EngineOptions, ServerOptions
from probekit.models.model import Model
from probekit.models.options import ModelOptions
from probekit.models.runtime.options import RayOptions
from probekit.models.runtime.workers import Workers


def open_engine(
    options: Options, loading: ModelOptions | None = None, model: Model | None = None, workers: Workers | None = None
) -> Engine:
    """From a command's options, whichever of the groups it has. It loads no weights.

    `loading` takes the place of the options' own. A `model` or `workers` that the job has opened are shared.
    """
    given = options.keywords()
    groups = EngineOptions.of(given), ServerOptions.of(given), RayOptions.of(given)
    model = workers.model if workers else model
    return _open(EngineSetup(loading or ModelOptions.of(given), given.get("batch_size"), *groups, model, workers))


def open_second_engine(
    names: tuple[str | None, str | None, str | None],
    first: ModelOptions,
    batch_size: int | None,
    remote: ServerOptions = ServerOptions(),
    role: Literal["judge", "teacher"] = "judge",
) -> Engine | None:
    """A judge or a teacher, from its name, its server and its name there. Other settings are the first model's."""
    name, server, served = names
    if not name:
        return None
    loading = ModelOptions(model=name, device=first.device, dtype=first.dtype)
    if not server:
        return _open(EngineSetup(loading, batch_size))
    key_names = [f"PROBEKIT_{role.upper()}_API_KEY"]
    if remote.server and same_server(server, remote.server):
        key_names.append(KEY_NAME)
    return _open(EngineSetup(loading, remote=replace(remote, server=server, server_model=served), key_names=key_names))


def _open(setup: EngineSetup) -> Engine:
    if setup.remote.server:
        return ServerEngine(setup)
    if setup.ray.enabled and setup.choice.engine == "local":
        return RayEngine(setup)
    return resolve_name(ENGINES[setup.choice.engine])(setup)
