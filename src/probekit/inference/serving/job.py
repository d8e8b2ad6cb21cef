"""`serve`: checking the setup, running the server, and draining it."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import uvicorn

from probekit.core.console import say
from probekit.core.errors import ProbekitError
from probekit.core.job import Job
from probekit.core.resources import ResourceEstimate
from probekit.data.prompts import PLACEHOLDER
from probekit.engines.client import KEY_NAME, is_loopback
from probekit.engines.registry import open_engine
from probekit.engines.requests import GenerationConfig
from probekit.inference.monitoring.checks import (
    exit_rule,
    generation_like,
    load_live_probe,
    open_probed_model,
    require_as_trained,
    require_same_weights,
    trained_settings,
)
from probekit.inference.monitoring.observer import ProbeObserver
from probekit.inference.monitoring.options import ProbeSamplingOptions
from probekit.inference.serving.app import make_app
from probekit.inference.serving.connection import Connection
from probekit.inference.serving.options import ServeOptions
from probekit.inference.serving.rules import load_rules, require_calibrated_weights
from probekit.inference.serving.sampler import Sampler
from probekit.inference.serving.service import Service
from probekit.probes.saved import Probe


class ServeJob(Job[None]):
    name = "serve"

    def __init__(self, options: ServeOptions) -> None:
        self._key = (options.api_key or os.environ.get(KEY_NAME, "")).strip() or None
        _require_key_beyond_loopback(options.host.strip("[]"), self._key)
        self._options = options
        self._probe = probe = load_live_probe(
            options.probe, options.transfer, "exit" if options.stop else "two classes"
        )
        self._model = model = open_probed_model(options.loading, probe)
        self._defaults = _defaults(probe, options.sampling)
        for difference in require_as_trained(probe, model, self._defaults):
            say(difference)
        self._defaults.request(model.tokenizer, "?")  # which refuses a prompt that names a column
        self._exit = exit_rule(probe, self._defaults.sampling) if options.stop else None
        self._rules = load_rules(options.thresholds, probe, model)
        observer = ProbeObserver(probe, model.checkpoint, confidences="unused")
        self._engine = open_engine(options, model=model).with_observer(observer)
        self._width = options.batch_size or self._engine.serving_width
        self._socket = _bind(options.host, options.port, self._key)

    def estimate(self) -> ResourceEstimate:
        return self._engine.memory(
            [min(self._model.context_length, 2 * self._defaults.sampling.max_new_tokens)] * self._width
        )

    def run(self) -> None:
        options, checkpoint = self._options, self._model.checkpoint
        weights = self._engine.fingerprint()
        for difference in require_same_weights(self._probe, self._model, weights):
            say(difference)
        require_calibrated_weights(self._rules.values(), weights)
        sampler = Sampler(self._engine, self._width, self._probe)
        service = Service(
            checkpoint=checkpoint,
            context_length=sampler.context_length,
            defaults=self._defaults,
            rules=self._rules,
            exit=self._exit,
            probe=self._probe,
            key=self._key,
            places=self._width + options.max_queue,
            max_request_bytes=options.max_request_bytes,
        )
        settings: dict[str, Any] = {"log_level": "warning", "lifespan": "off", "ws": "none", "http": Connection}
        server = uvicorn.Server(
            uvicorn.Config(make_app(service, sampler), timeout_graceful_shutdown=options.drain_timeout, **settings)
        )

        def drain(*_: object) -> None:
            server.force_exit, server.should_exit = server.should_exit, True

        # In a thread of its own, it needs no event loop here, which in a notebook is taken.
        thread = threading.Thread(target=server.run, args=[[self._socket]])
        host, port, *_ = self._socket.getsockname()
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
        self._engine.unload()


def _defaults(probe: Probe, options: ProbeSamplingOptions) -> GenerationConfig:
    """As for the probe's traces. If their template is not known, messages go to the model as they were sent."""
    generation = generation_like(probe, options, 1)
    if "prompt_template" in trained_settings(probe, options.keywords()):
        return generation
    return replace(generation, template=generation.template or PLACEHOLDER)


def _require_key_beyond_loopback(host: str, key: str | None) -> None:
    if not (key or is_loopback(host)):
        raise ProbekitError(
            f"Anyone who can reach {host} could use this server, since it has no key. "
            f"Set {KEY_NAME} or --api-key, or leave --host out to serve this machine alone."
        )


def _bind(host: str, port: int, key: str | None) -> socket.socket:
    """It does not listen yet, so a client is refused until the model has loaded."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = socket.getaddrinfo(host.strip("[]"), port, bound.family, bound.type)[0][4]
        _require_key_beyond_loopback(str(address[0]), key)  # a name may stand for any address
        bound.bind(address)
    except ProbekitError:
        bound.close()
        raise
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
        for each, before in earlier.items():
            signal.signal(each, before)
