"""The `viewer.json` of `probe`: its worst errors, and with the model, what the probe sees in them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from probekit.core.console import progress, warn
from probekit.core.errors import ProbekitError
from probekit.core.files import read_if_current, write_json
from probekit.core.vocabulary import PLAIN_TEXT
from probekit.data.grading.answers import answer_lead
from probekit.inference.monitoring.checks import require_same_weights
from probekit.inference.monitoring.explanation import token_scores
from probekit.inference.monitoring.lens import logit_lens
from probekit.models.model import Model
from probekit.models.runtime.workers import Workers
from probekit.models.signals.spans import Spans
from probekit.probes.analysis.examples import worst_errors
from probekit.probes.analysis.results import Example, Lens, TokenScores, Viewer
from probekit.probes.outputs import read_predictions
from probekit.probes.results import as_feature, runs_live
from probekit.probes.saved import Probe, load_probe
from probekit.store.reader import Store
from probekit.store.results import FORMAT_VERSION, LIVE_PROBE, PROBE, VIEWER
from probekit.store.settings import differences

_TOLERANCE = 0.05  # between the end of a curve and the stored score, which may be from another dtype
OpenWorkers = Callable[[], AbstractContextManager[Workers]]


class _Stored(NamedTuple):
    ids: np.ndarray
    prompt_tokens: int
    sampling: Mapping[str, Any]
    question: str


def is_current(folder: Path, results: Mapping[str, Any], has_model: bool) -> bool:
    viewer = read_if_current(folder / VIEWER, inputs=results["inputs"])
    return viewer is not None and bool(viewer["explanation"] or not (has_model and results.get("live")))


def write_viewer(
    folder: Path, results: Mapping[str, Any], stores: Mapping[str, Store], open_workers: OpenWorkers | None
) -> None:
    """The texts are saved first. The study is done by now, so a model that fails costs no more than a warning."""
    examples = worst_errors(read_predictions(folder), stores, results.get("classes", ()))
    viewer: Viewer = {
        "format_version": FORMAT_VERSION,
        "inputs": results["inputs"],
        "examples": examples,
        "explanation": None,
    }
    write_json(folder / VIEWER, viewer, indent=None)
    if not (open_workers and results.get("live")):
        return
    live = PROBE if runs_live(results["selected"]["pool"]) else LIVE_PROBE
    probe = replace(load_probe(folder / live), running=None)
    own = {name: store for name, store in stores.items() if not differences(probe.recipe, store.settings, ["weights"])}
    shown = [each for each in examples if each["store"] in own]
    try:
        with open_workers() as workers:
            tokens, lens = workers.ask(partial(_explain, probe, _stored(shown, own)))
    except (ProbekitError, torch.OutOfMemoryError) as error:
        warn(f"the report's traces are not coloured, and it has no logit lens. {error}")
        return
    expected = {
        name: dict(zip(store.traces["id"], probe.probabilities(store, transfer=True), strict=True))
        for name, store in own.items()
        if probe.features[0] in store.stored
    }
    for example, scores in zip(shown, tokens, strict=True):
        stored = expected.get(example["store"], {}).get(example["id"], np.nan)
        if not abs((scores["scores"][-1] or 0) - stored) <= _TOLERANCE:  # a store does not keep all that sets a span
            scores["scores"] = [None] * len(scores["scores"])
        example["tokens"] = scores
    viewer["explanation"] = {"probe": as_feature(probe.signal, probe.layer, probe.pool), "lens": lens}
    write_json(folder / VIEWER, viewer, indent=None)


def _stored(examples: Sequence[Example], stores: Mapping[str, Store]) -> list[_Stored]:
    found = {}
    for name, store in stores.items():
        prompts, sampling = store.traces.set_index("id")["prompt_tokens"], next(iter(store.sampling), {})
        for trace, ids in store.sequences("token_ids", ids=[each["id"] for each in examples if each["store"] == name]):
            found[name, trace] = (ids, int(prompts[trace]), sampling)
    return [_Stored(*found[each["store"], each["id"]], each["question"]) for each in examples]


def _explain(probe: Probe, traces: Sequence[_Stored], model: Model) -> tuple[list[TokenScores], Lens]:
    require_same_weights(probe, model, model.weight_settings)
    found = []
    with progress("viewer", len(traces), "trace") as bar:
        for ids, prompt, sampling, question in traces:
            lead, tags = answer_lead(sampling.get("prefill") or ""), tuple(sampling.get("thinking_tags", ()))
            spans = Spans(
                model.tokenizer, ids[:prompt], ids[prompt:], probe.recipe["first_tokens"], (), lead, tags, question
            )
            found.append(token_scores(model, probe, spans, whole=probe.pool == "prompt" or PLAIN_TEXT in sampling))
            bar.update()
    return found, logit_lens(model, probe)
