"""The options of `serve`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from probekit.core.errors import ProbekitError, missing_extra
from probekit.core.options import Options, option
from probekit.engines.options import EngineOptions
from probekit.inference.monitoring.options import ProbeSamplingOptions, stop_option, transfer_option
from probekit.models.options import ModelOptions
from probekit.probes.options import PROBE_HELP


class ServeOptions(Options):
    """Answer OpenAI-style chat requests, with a probe's score on every response."""

    probe: Path | Any = option(PROBE_HELP)
    transfer: bool = transfer_option()
    stop: str | None = stop_option()
    host: str = option("the address to listen on; one that other machines can reach needs a key", "127.0.0.1")
    port: int = option("the port to listen on; 0 takes any that is free", 8000, least=0)
    api_key: str | None = option(
        "the key that clients must send; by default PROBEKIT_API_KEY, which is safer, since other users can see a "
        "command line",
        None,
    )
    thresholds: tuple[Path, ...] = option("folders of `solve --risk`, whose stopping rules a request may ask for", ())
    batch_size: int | None = option("responses sampled at once; by default 32, or 256 on vLLM", None, least=1)
    max_queue: int = option("responses that may wait for a place; a request beyond that gets status 429", 256, least=0)
    max_request_bytes: int = option("the largest body of a request; a larger one gets status 413", 2**21, least=1)
    drain_timeout: int = option(
        "seconds for which running requests may go on after SIGTERM; then they get status 503", 600, least=0
    )
    loading: ModelOptions
    sampling: ProbeSamplingOptions
    vllm: EngineOptions

    def check(self) -> None:
        if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
            raise missing_extra("serve", "serve")
        if self.port > 65535:
            raise ProbekitError(f"--port must be at most 65535, not {self.port}.")
        if self.api_key is not None and not self.api_key.strip():
            raise ProbekitError("--api-key is empty. Give a key, or leave the option out.")
        if not self.host.strip():
            raise ProbekitError("--host is empty. Give 127.0.0.1 for this machine alone, or 0.0.0.0 for all.")
