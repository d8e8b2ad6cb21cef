"""The workers that hold the model which a command's options name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from probekit.commands.cluster import on_ray
from probekit.commands.options.groups import WorkerOptions
from probekit.models.loaded import from_loaded_model
from probekit.models.model import Model
from probekit.runtime.workers import InProcess, Workers


@contextmanager
def open_workers(options: WorkerOptions, backend: str | None = None, tokenizer: Any = None) -> Iterator[Workers]:
    if options.on_ray:
        with on_ray(options, backend) as cluster:
            yield cluster
    elif isinstance(options.model, str):
        yield InProcess(Model(options.model, options.revision, options.device, options.dtype, backend))
    else:
        yield InProcess(from_loaded_model(options.model, tokenizer, options.device, options.dtype, backend))
