"""`probe`: stores to results and a trained probe."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, is_classifier

import probekit
from probekit.analysis.confidence import Thresholds, analyse_confidence
from probekit.analysis.separability import analyse_geometry
from probekit.commands.options import ProbeOptions
from probekit.commands.options.groups import WithProbing
from probekit.commands.schema import command
from probekit.core.console import say, warn
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.results import LIVE_PROBE, PROBE, earlier_results, writing_results
from probekit.data.labels import OwnLabels, read_labels
from probekit.data.sets import set_names
from probekit.models.devices import choose_device
from probekit.probing.dataset import IN_DISTRIBUTION, TraceSet, assemble, require_both_classes
from probekit.probing.estimate import estimate_study
from probekit.probing.features import choose_features
from probekit.probing.learners import Learner
from probekit.probing.outputs import is_whole, write_probe_results
from probekit.probing.partial import study_partial
from probekit.probing.saved import Probe, check_compatible
from probekit.probing.study import Study, run_study
from probekit.reporting.summary import Results
from probekit.runtime.budget import Capacity, check_resources
from probekit.store.layout import Feature
from probekit.store.reader import Store


@command(ProbeOptions)
def probe(options: ProbeOptions) -> dict[str, Any]:
    """Train a probe on each signal, layer and pool, choose one, and test it against the baselines.

    Writes `results.json`, `probe/` and `live-probe/` in `out`, and returns the results. A dry run returns its estimate.
    """
    earlier, device = earlier_results(options.out, PROBE), choose_device(options.device)
    if options.classifier is not None and not (
        isinstance(options.classifier, BaseEstimator) and is_classifier(options.classifier)
    ):
        raise ProbekitError(
            "classifier takes an instance of a scikit-learn classifier, such as RandomForestClassifier()."
        )
    paths = [*options.stores, *options.test]
    names = set_names([IN_DISTRIBUTION, *map(str, paths)])[1:]
    stores = list(zip(names, map(Store, paths), strict=True))
    first = stores[0][1]
    for _, store in stores[1:]:
        check_compatible(first.settings, first.path, store, options.transfer)
    roles = dict(stores[: len(options.stores)]), dict(stores[len(options.stores) :])
    own = own_labels(options)
    train, tests = assemble(*roles, options.cut_off, own)
    features = choose_features(list(train.stores.values()), options.signals, options.layers, options.pool)
    require_both_classes(train)

    unrecorded = ("stores", "test", "out", "device", "dry_run", "labels", "label_column", "positive", "classifier")
    settings = {name: value for name, value in vars(options).items() if name not in unrecorded}
    settings |= {"labels": digest(own)} if own else {}
    settings |= {} if options.classifier is None else {"classifier": " ".join(repr(options.classifier).split())}
    contents = [(name, store.traces.to_json(), store.describe()) for name, store in stores]
    inputs = digest(probekit.__version__, len(options.stores), json.dumps([settings, contents]))
    if earlier and earlier["inputs"] == inputs and is_whole(options.out, earlier) and not options.dry_run:
        say(f"{options.out} already holds these results.")
        return Results(earlier, options.out)

    needs = check_resources("probe", estimate_study(train, tests, features), options.out, Capacity.of([device]))
    if options.dry_run:
        return needs

    notes = _notes(train, tests) + _own_notes(own, [train, *tests], settings.get("classifier"))
    for note in notes:
        warn(note)
    thresholds = Thresholds(options.confidence_high, options.confidence_low, options.confidence_change)
    confidence: dict[str, Any] = {"reason": "its patterns are judged against correctness", "sets": []}
    if not own:
        confidence = analyse_confidence([train, *tests], options.confidence_window, thresholds, options.seed)
    study = run_study(
        train, tests, features, options.select, options.seed, Learner(device, options.classifier, options.seed)
    )
    probes, live = _for_live_use(study, *assemble(*roles, "wrong", own), options.seed, device)
    geometry, points = analyse_geometry(train, features, Feature(**study.figures["selected"]), options.seed)
    figures = {
        "probekit": probekit.__version__,
        "inputs": inputs,
        "model": first.recipe["model"],
        "options": settings,
        "stores": {name: store.describe() for name, store in stores},
        "notes": notes,
        **study.figures,
        "live": live,
        "confidence": confidence,
        "geometry": geometry,
    }
    with writing_results(options.out, PROBE):
        arrays = {"margins": study.margins} | points
        return Results(write_probe_results(options.out, figures, probes, study.predictions, arrays), options.out)


def own_labels(options: WithProbing) -> OwnLabels | None:
    return read_labels(options.labels, options.label_column or "label", options.positive) if options.labels else None


def _for_live_use(
    study: Study, train: TraceSet, tests: list[TraceSet], seed: int, device: torch.device
) -> tuple[dict[str, Probe], dict[str, Any] | None]:
    """The probes to save, by folder, and the figures of the one that can run live."""
    if study.probe is None:
        return {}, None
    problems = np.array([int(key, 16) for key in train.table["question"].unique()], dtype=np.uint64)
    chosen = replace(study.probe, problem_keys=problems)
    if (live := study.live_probe) is None:
        return {"probe": chosen}, None
    feature = Feature(live.signal, live.layer, live.pool)
    partial, figures = study_partial(feature, train, tests, seed, device)
    live = replace(live, problem_keys=problems, running=partial)
    probes = {"probe": chosen if chosen.signal == "ig" else live, LIVE_PROBE: live}
    return probes, {"selected": feature._asdict(), "partial": figures}


def _own_notes(own: OwnLabels | None, sets: list[TraceSet], classifier: str | None) -> list[str]:
    notes = [f"{classifier} stands in for the probe. It cannot be saved without a pickle, so there is no probe folder."]
    notes = notes if classifier else []
    if own:
        every = pd.concat([frame for traces in sets for frame in (traces.table, traces.excluded)])
        if unlabelled := int(every["correct"].isna().sum()):
            notes.append(f"{unlabelled} of {len(every)} traces have no {own.column}, and are left out.")
        if strays := len(own.values.keys() - set(every[own.key])):
            notes.append(f"{strays} label(s) match no trace in the stores.")
    return notes


def _notes(train: TraceSet, tests: list[TraceSet]) -> list[str]:
    """What a reader of the numbers should know about the data."""
    notes = []
    if shared := train.excluded["problem"][train.excluded["exclusion"] == "in_test_set"].nunique():
        notes.append(
            f"{shared} problem(s) occur in both the training and the test sets, and were left out of training."
        )
    for traces in (train, *tests):
        for name, store in traces.stores.items():
            if pending := store.pending_traces:
                notes.append(f"{name}: extraction is unfinished, so {pending} of its traces are not here yet.")
        cut_off, total = traces.counts()["excluded"]["cut_off"], len(traces) + len(traces.excluded)
        if cut_off > total / 10:
            notes.append(f"{traces.name}: {cut_off} of {total} traces were cut off, and are left out.")
    recipes = [store.recipe for traces in (train, *tests) for store in traces.stores.values()]
    if len({recipe["weights"] for recipe in recipes}) > 1:
        notes.append(f"The stores come from different models: {', '.join(dict.fromkeys(r['model'] for r in recipes))}.")
    elif any(recipe.get("config") != recipes[0].get("config") for recipe in recipes):
        notes.append("The stores come from the same weights under different configs.")
    if len(dtypes := sorted({recipe["dtype"] for recipe in recipes})) > 1:
        notes.append(f"The stores were extracted in different dtypes: {', '.join(dtypes)}.")
    return notes
