"""`extract`: traces to a store of signals."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from probekit.commands.model import open_model
from probekit.commands.options import ExtractOptions
from probekit.commands.schema import command
from probekit.data.sets import set_names
from probekit.data.traces import Trace, read_traces
from probekit.errors import ProbekitError
from probekit.extraction.encoding import Encoder
from probekit.extraction.job import Job
from probekit.extraction.replay import IgSettings
from probekit.models.budget import admit
from probekit.models.model import Model
from probekit.store.layout import Feature, resolve_layers
from probekit.store.reader import Store
from probekit.vocabulary import LAYERED_SIGNALS


@command(ExtractOptions)
def extract(options: ExtractOptions) -> Store | dict[str, int]:
    """Replay traces through a model, add its signals to a Zarr store, and return the store.

    Running it again resumes it, or adds traces, signals, layers and pools. A dry run returns its estimate.
    """
    next(_read(options))  # a missing or unreadable file shows before the model is looked up
    return extract_with(open_model(options), options)


def extract_with(model: Model, options: ExtractOptions) -> Store | dict[str, int]:
    out = options.out or Path("activations", f"{set_names([str(options.traces)])[0]}.zarr")
    job = Job(
        lambda: _read(options),
        out,
        Encoder(model, options.first_tokens, options.system, options.prompt_template),
        wanted_features(model, options),
        IgSettings(options.ig_target, options.ig_steps),
        options.skip_long,
    )
    batch_tokens = options.batch_tokens or model.batch_tokens
    needs = admit("extract", job.estimate(batch_tokens), out, model.devices, model.is_loaded)
    if options.dry_run:
        return needs
    job.run(batch_tokens)
    return Store(out)


def wanted_features(model: Model, options: ExtractOptions) -> set[Feature]:
    signals = set(options.signals)
    if "neurons" in signals and model.architecture.down_projection is None:
        raise ProbekitError(f"{model.name} is a mixture of experts, with no one set of neurons. Use --signals mlp.")
    layers = resolve_layers(options.layers or range(model.layers), model.layers, model.name)
    wanted = {Feature(*cell) for cell in product(signals.intersection(LAYERED_SIGNALS), layers, options.pool)}
    if "topk" in signals:
        wanted |= {Feature("topk", None, pool) for pool in (*options.pool, "tokens")}
    if "ig" in signals:
        wanted.add(Feature("ig", None, None))
    if options.attention_rows:
        wanted |= {Feature("attention", layer, "rows") for layer in layers}
    return wanted


def _read(options: ExtractOptions) -> Iterator[Trace]:
    return read_traces(
        options.traces,
        limit=options.limit,
        seed=options.seed,
        question_column=options.question_column,
        answer_column=options.answer_column,
    )
