"""`score`: traces to traces with a probe's probability of being right."""

import hashlib
import math
import shutil
from contextlib import ExitStack
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from probekit.commands.extract import extract_with
from probekit.commands.given import read_given_traces, require_replaceable
from probekit.commands.model import open_workers
from probekit.commands.options import ExtractOptions, ScoreOptions
from probekit.commands.schema import command
from probekit.core.console import say, warn
from probekit.core.digests import digest
from probekit.core.files import exclusive, replacing
from probekit.monitoring.checks import require_same_setup, require_same_weights
from probekit.probing.ood import is_far
from probekit.probing.saved import Probe, load_probe
from probekit.store.reader import Store


@command(ScoreOptions)
def score(options: ScoreOptions) -> Path | dict[str, int]:
    """Add `score`, the probability of being right, to each trace. Returns the new file's path.

    The probe's one feature goes into a hidden store beside `out`, from which a second call resumes. A dry run
    returns its estimate.
    """
    probe, out = load_probe(options.probe), options.out
    require_replaceable(options, out, "score", "scored_by")
    extraction = _extraction(options, probe)
    next(read_given_traces(extraction))
    with open_workers(options) as workers, ExitStack() as held:
        require_same_setup(probe, workers.model)
        with options.traces.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        scratch = out.with_name(f".{out.name}.{digest(content, extraction)}.zarr")

        def check() -> None:
            held.enter_context(exclusive(out))
            require_same_weights(probe, workers.model, workers.ask(attrgetter("fingerprint")))

        store = extract_with(workers, extraction, scratch, check)
        if isinstance(store, dict):
            return store
        _write(extraction, probe, store, out)
        shutil.rmtree(scratch)
    return out


def _extraction(options: ScoreOptions, probe: Probe) -> ExtractOptions:
    """Prompts are rendered as `extract` rendered those of the probe's traces, unless the user says otherwise."""
    rendering = next((each for each in probe.sampling if each.keys() == {"system", "prompt_template"}), {})
    return options.for_stage(
        ExtractOptions,
        **{name: value for name, value in rendering.items() if getattr(options, name) is None},
        out=None,
        signals=probe.signal,
        layers=probe.layer,
        pool=probe.pool or "mean",
        first_tokens=probe.recipe["first_tokens"],
        **{f"ig_{name}": value for name, value in probe.recipe.get("ig", {}).items()},
    )


def _write(extraction: ExtractOptions, probe: Probe, store: Store, out: Path) -> None:
    features = store.features(probe.signal, probe.layer, probe.pool)
    scores = dict(zip(store.traces["id"], probe.predict_proba(features)[:, 1].tolist(), strict=True))
    scored_by: dict[str, object] = {"signal": probe.signal, "layer": probe.layer, "pool": probe.pool}
    scored_by |= {"label": probe.label} if probe.label else {}
    missing = 0
    with replacing(out) as file:
        for trace in read_given_traces(extraction):
            extra, value = trace.extra, scores.get(trace.id, math.nan)
            if "score" in extra and "scored_by" not in extra:
                extra = {"source_score": extra["score"]} | extra
            missing += math.isnan(value)
            added = {"score": None if math.isnan(value) else value, "scored_by": scored_by}
            file.write(replace(trace, extra=extra | added).to_line())
    if missing:
        warn(f"{missing} trace(s) have no score, since the probe's span is empty in them or they were too long.")
    if probe.sketch is not None and (far := int(is_far((features - probe.centre) @ probe.sketch).sum())):
        warn(f"in {far} of {len(features)} traces, the model's values lie far from the probe's training data.")
    if cut_off := int(store.traces["cut_off"].sum()):
        say(f"{cut_off} trace(s) were cut off. Their scores are those of the text so far.")
