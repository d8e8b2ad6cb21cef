"""`serve`: checking the setup, running the server, and draining it."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from probekit.core.console import say, warn
from probekit.core.errors import ProbekitError, missing_extra
from probekit.core.job import Job
from probekit.core.resources import ResourceEstimate
from probekit.data.prompts import PLACEHOLDER
from probekit.generation.client import KEY_NAME, is_loopback
from probekit.generation.requests import GenerationConfig
from probekit.monitoring.checks import generation_like, load_live_probe, open_probed_model
from probekit.monitoring.generator import MonitoredGenerator
from probekit.monitoring.options import ProbeSamplingOptions
from probekit.monitoring.vllm import ProbedVllm
from probekit.probing.saved import Probe
from probekit.serving.options import ServeOptions
from probekit.serving.rules import load_rules

_SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k", "thinking_tags")
_PROMPTING = ("system", "prompt_template", "prefill", "stop_at", "thinking")


class ServeJob(Job[None]):
    name = "serve"

    def __init__(self, options: ServeOptions) -> None:
        if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
            raise missing_extra("serve", "serve")
        self._options, self._probe = options, load_live_probe(options.probe, of_correctness=False)
        self._model = open_probed_model(options.loading, self._probe)
        self._defaults, self._rules = (
            _defaults(self._probe, options.sampling),
            load_rules(options.thresholds, self._probe),
        )
        self._width, vllm = options.batch_size or (256 if options.vllm.enabled else 32), None
        if options.vllm.enabled:
            vllm = ProbedVllm(options.vllm, options.loading, self._width, self._model, self._probe, confidences=False)
        self._generator = MonitoredGenerator(self._model, self._probe, self._width, external=vllm)
        self._key = (options.api_key or os.environ.get(KEY_NAME, "")).strip() or None
        self._socket = _bind(options.host, options.port)
        if not (self._key or is_loopback(self._socket.getsockname()[0])):
            warn(f"anyone who can reach {options.host} can use this server. Set {KEY_NAME} to ask for a key.")

    def estimate(self) -> ResourceEstimate:
        return self._generator.memory(
            [min(self._model.context, 2 * self._defaults.sampling.max_new_tokens)] * self._width
        )

    def run(self) -> None:
        import uvicorn

        from probekit.serving.app import Service, make_app
        from probekit.serving.sampler import Sampler

        options, checkpoint = self._options, self._model.checkpoint
        self._generator.fingerprint()  # which refuses other weights than the probe's
        schedule = partial(self._generator.scheduler, self._width, interactive=True)
        sampler, places = Sampler(schedule, self._width, self._model, self._probe), self._width + options.max_queue
        service = Service(
            checkpoint, self._defaults, self._rules, self._probe.label, self._key, places, options.max_request_bytes
        )
        settings: dict[str, Any] = {"log_level": "warning", "lifespan": "off", "ws": "none"}
        server = uvicorn.Server(
            uvicorn.Config(make_app(service, sampler), timeout_graceful_shutdown=options.drain_timeout, **settings)
        )

        def drain(*_: object) -> None:
            server.force_exit, server.should_exit = server.should_exit, True

        # In a thread of its own, it needs no event loop here, which in a notebook is taken.
        thread, (host, port, *_) = (
            threading.Thread(target=server.run, args=[[self._socket]]),
            self._socket.getsockname(),
        )
        with _on_signals(drain):
            self._socket.listen()
            thread.start()
            say(f"Serving {checkpoint.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
            while thread.is_alive() and not (server.should_exit or sampler.failure):
                thread.join(0.1)
            server.should_exit = True
            say("Stopping, once the running requests have ended. A second signal stops at once.")
            thread.join()
        sampler.stop()
        if sampler.failure:
            raise sampler.failure

    def close(self) -> None:
        self._socket.close()
        self._generator.unload()


def _defaults(probe: Probe, options: ProbeSamplingOptions) -> GenerationConfig:
    """Sampling is as for the probe's traces. Messages go to the model as they were sent, unless the user says so."""
    given, trained = options.keywords(), next(iter(probe.sampling), {})
    trained = trained | {"prompt_template": trained.get("prompt_template", PLACEHOLDER) or "the default"}
    unused = [name for name in _PROMPTING if trained.get(name) not in (None, PLACEHOLDER) and given[name] is None]
    if unused:
        warn(
            f"the probe's traces had {', '.join(f'{name} {trained[name]!r}' for name in unused)}, and messages are "
            "sent as they come. For scores that mean the same, give "
            f"{', '.join('--' + name.replace('_', '-') for name in unused)}, or have clients ask in that way."
        )
    sampling = [{name: each[name] for name in _SAMPLING if name in each} for each in probe.sampling]
    generation = generation_like(replace(probe, sampling=sampling), options, 1)
    return replace(generation, template=generation.template or PLACEHOLDER)


def _bind(host: str, port: int) -> socket.socket:
    """It does not listen yet, so a client is refused until the model has loaded."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound.bind((host.strip("[]"), port))
    except OSError as error:
        bound.close()
        raise ProbekitError(f"Cannot listen on {host}, port {port}: {error}. Give another --host or --port.") from None
    return bound


@contextmanager
def _on_signals(handler: Callable[..., None]) -> Iterator[None]:
    """Only the main thread can handle signals."""
    handled = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {each: signal.signal(each, handler) for each in handled}
    try:
        yield
    finally:
        for each, own in earlier.items():
            signal.signal(each, own)
