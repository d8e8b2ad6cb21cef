"""A second model, such as a judge, that works beside the first."""

from probekit.commands.asking import server_generator
from probekit.commands.options.groups import ModelOptions, WithServer
from probekit.generation.interface import Generator
from probekit.generation.pool import PoolGenerator
from probekit.models.model import Model
from probekit.runtime.workers import InProcess


def second_generator(options: ModelOptions, role: str, device: str) -> Generator | None:
    """From the options `role`, `role_server` and `role_server_model`."""
    name, server, served = (getattr(options, role + end) for end in ("", "_server", "_server_model"))
    if not name:
        return None
    if server:
        return server_generator(options.for_stage(WithServer, server=server, server_model=served), name)
    return PoolGenerator(InProcess(Model(name, None, device, options.dtype)), getattr(options, "batch_size", None))
