"""`extract`: traces to a store of signals."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

from probekit.commands.given import read_given_traces
from probekit.commands.model import open_workers
from probekit.commands.options import ExtractOptions
from probekit.commands.schema import command
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import UNLAYERED
from probekit.data.sets import set_names
from probekit.data.shards import Shard
from probekit.extraction.encoding import Encoder
from probekit.extraction.job import ExtractionJob
from probekit.extraction.replay import IgSettings
from probekit.models.extensions import definitions
from probekit.models.model import Model
from probekit.runtime.budget import capacity, check_resources
from probekit.runtime.workers import Workers
from probekit.store.layout import Feature, resolve_layers
from probekit.store.location import Location, locate
from probekit.store.reader import Store


@command(ExtractOptions)
def extract(options: ExtractOptions) -> Store | dict[str, int]:
    """Replay traces through a model, add its signals to a Zarr store, and return the store.

    Running it again resumes it, mends damage, or adds traces, signals, layers and pools. A dry run returns its
    estimate.
    """
    next(read_given_traces(options))  # a missing or unreadable file shows before the model is looked up
    root = locate(options.out or Path("activations", f"{set_names([str(options.traces)])[0]}.zarr"))
    with open_workers(options, options.backend, options.tokenizer) as workers:
        return extract_with(workers, options, root)


def extract_with(
    workers: Workers, options: ExtractOptions, root: Location, check: Callable[[], None] | None = None
) -> Store | dict[str, int]:
    """`check` runs once the input has passed, so it may load the weights."""
    job = ExtractionJob(
        lambda: read_given_traces(options),
        root,
        workers,
        partial(
            Encoder, first_tokens=options.first_tokens, system=options.system, prompt_template=options.prompt_template
        ),
        wanted_features(workers.model, options),
        IgSettings(options.ig_target, options.ig_steps),
        batch_tokens=options.batch_tokens,
        skip_long=options.skip_long,
        shard=Shard.parse(options.shard),
    )
    needs = check_resources("extract", job.estimate(), root, workers.ask(capacity), workers.count)
    if options.dry_run:
        return needs
    if check:
        check()
    job.run()
    return Store(root)


def wanted_features(model: Model, options: ExtractOptions) -> set[Feature]:
    signals = set(options.signals)
    if "neurons" in signals and model.architecture.down_projection is None:
        raise ProbekitError(f"{model.name} is a mixture of experts, with no one set of neurons. Use --signals mlp.")
    definitions(signals)
    layers = resolve_layers(options.layers or range(model.layers), model.layers, model.name)
    wanted = {Feature(*cell) for cell in product(signals.difference(UNLAYERED), layers, options.pool)}
    if "topk" in signals:
        wanted |= {Feature("topk", None, pool) for pool in (*options.pool, "tokens")}
    if "ig" in signals:
        wanted.add(Feature("ig", None, None))
    if options.attention_rows:
        wanted |= {Feature("attention", layer, "rows") for layer in layers}
    return wanted
