"""What a reader of a study's numbers should know about its data."""

import pandas as pd

from probekit.data.labels import OwnLabels
from probekit.probing.dataset import TraceSet


def label_notes(own: OwnLabels | None, sets: list[TraceSet], classifier: str | None) -> list[str]:
    notes = [f"{classifier} stands in for the probe. It cannot be saved without a pickle, so there is no probe folder."]
    notes = notes if classifier else []
    if own:
        every = pd.concat([frame for traces in sets for frame in (traces.table, traces.excluded)])
        if unlabelled := int(every["correct"].isna().sum()):
            notes.append(f"{unlabelled} of {len(every)} traces have no {own.column}, and are left out.")
        if strays := len(own.values.keys() - set(every[own.key])):
            notes.append(f"{strays} label(s) match no trace in the stores.")
    return notes


def data_notes(train: TraceSet, tests: list[TraceSet]) -> list[str]:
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
