"""The `viewer.json` of `probe`: its worst errors, and with the model, what the probe sees in them."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import accumulate, chain, islice, zip_longest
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
from probekit.models.signals.spans import Spans, Transcript
from probekit.probes.analysis.examples import worst_errors
from probekit.probes.analysis.results import Example, Lens, TokenScores, Viewer
from probekit.probes.outputs import read_predictions
from probekit.probes.results import as_feature, runs_live
from probekit.probes.saved import Probe, load_probe
from probekit.store.reader import Store
from probekit.store.results import FORMAT_VERSION, LIVE_PROBE, PROBE, STACKED_PROBE, VIEWER, fold_probe
from probekit.store.settings import differences

_TOLERANCE = 0.05  # between the end of a curve and the stored score, which may be from another dtype
_MOST_REPLAYED = 50_000  # tokens. With long traces, colouring every error would cost as much as the study
OpenWorkers = Callable[[], AbstractContextManager[Workers]]


class _Stored(NamedTuple):
    ids: np.ndarray
    turns: Sequence[Any]  # of a transcript
    prompt_tokens: int  # before its response, or its first turn
    sampling: Mapping[str, Any]
    question: str
    probes: list[Probe]  # that list it among their errors


def is_current(folder: Path, results: Mapping[str, Any], has_model: bool) -> bool:
    viewer = read_if_current(folder / VIEWER, inputs=results["inputs"])
    return viewer is not None and bool(viewer["explanation"] or not (has_model and results.get("live")))


def write_viewer(
    folder: Path, results: Mapping[str, Any], stores: Mapping[str, Store], open_workers: OpenWorkers | None
) -> None:
    """The texts are saved first. The study is done by now, so a model that fails costs no more than a warning."""
    predictions = read_predictions(folder)
    listed = {PROBE: worst_errors(predictions, stores, results.get("classes", ()))}
    viewer: Viewer = {
        "format_version": FORMAT_VERSION,
        "inputs": results["inputs"],
        "examples": listed[PROBE],
        "explanation": None,
    }
    if "stacked_score" in predictions:
        stacked = worst_errors(predictions.assign(score=predictions["stacked_score"]), stores)
        viewer["stacked_examples"] = listed[STACKED_PROBE] = stacked
    write_json(folder / VIEWER, viewer, indent=None)
    if not (open_workers and results.get("live")):
        return
    probe_in = cache(lambda name: load_probe(folder / name))
    live = probe_in(PROBE if runs_live(results["selected"]["pool"]) else LIVE_PROBE)
    own = {name: store for name, store in stores.items() if not differences(live.recipe, store.settings, ["weights"])}
    shown = defaultdict[tuple[str, str], list[tuple[Example, Probe]]](list)  # by store and id: each is replayed once
    for name, each in _in_turn(listed):
        probe = probe_in(fold_probe(name, each["fold"]))
        if each["store"] in own and runs_live(probe.pool):
            shown[each["store"], each["id"]].append((each, probe))
    traces = _stored(shown, own)
    traces = traces[: max(1, bisect_right([*accumulate(len(each.ids) for each in traces)], _MOST_REPLAYED))]
    try:
        with open_workers() as workers:
            tokens, lens = workers.ask(partial(_explain, live, traces))
    except (ProbekitError, torch.OutOfMemoryError) as error:
        warn(f"the report's traces are not coloured, and it has no logit lens. {error}")
        return
    for (example, _), scores in zip(chain(*islice(shown.values(), len(traces))), tokens, strict=True):
        if abs((scores["scores"][-1] or 0) - example["score"]) <= _TOLERANCE:  # a store lacks some of what sets a span
            example["tokens"] = scores
    viewer["explanation"] = {"probe": as_feature(live.signal, live.layer, live.pool), "lens": lens, "held_out": True}
    write_json(folder / VIEWER, viewer, indent=None)


def _in_turn(listed: Mapping[str, Sequence[Example]]) -> list[tuple[str, Example]]:
    """Each probe's worst error of each kind, then their next, and so on."""
    kinds = defaultdict[tuple[str, str], list[tuple[str, Example]]](list)
    for name, examples in listed.items():
        for each in examples:
            kinds[name, each["error"]].append((name, each))
    return list(filter(None, chain(*zip_longest(*kinds.values()))))


def _stored(
    shown: Mapping[tuple[str, str], Sequence[tuple[Example, Probe]]], stores: Mapping[str, Store]
) -> list[_Stored]:
    found = {}
    for name, store in stores.items():
        prompts, sampling = store.traces.set_index("id")["prompt_tokens"], next(iter(store.sampling), {})
        for trace, ids in store.sequences("token_ids", ids=[trace for own, trace in shown if own == name]):
            turns = store.turns.get(trace, [])
            found[name, trace] = (ids, turns, turns[0][0] if turns else int(prompts[trace]), sampling)
    return [_Stored(*found[key], own[0][0]["question"], [probe for _, probe in own]) for key, own in shown.items()]


def _explain(probe: Probe, traces: Sequence[_Stored], model: Model) -> tuple[list[TokenScores], Lens]:
    require_same_weights(probe, model, model.weight_settings)
    found = list[TokenScores]()
    with progress("viewer", len(traces), "trace") as bar:
        for ids, turns, prompt, sampling, question, probes in traces:
            lead, tags = answer_lead(sampling.get("prefill") or ""), tuple(sampling.get("thinking_tags", ()))
            kind, first = Transcript if turns else Spans, probe.recipe["first_tokens"]
            spans = kind(model.tokenizer, ids[:prompt], ids[prompt:], first, (), lead, tags, question, turns=turns)
            whole = PLAIN_TEXT in sampling or any(each.pool == "prompt" for each in probes)
            found += token_scores(model, probes, spans, whole)
            bar.update()
    return found, logit_lens(model, probe)
