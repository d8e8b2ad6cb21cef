"""The stacked probe after a shift: with its fallback, without it, and recalibrated on a few new problems.

python -m experiments.shift RUN...

Each run is a folder of `probekit demo`. Besides the demo's own shift, probes train on two or three of the five easy
wordings, and are tested on the shifted set and on the other easy wordings.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import logit

from probekit.probes.crossfit import FINAL
from probekit.probes.dataset import TraceSet, assemble
from probekit.probes.learners import Learner
from probekit.probes.recalibration import fit_rescaling
from probekit.probes.responses import StoredResponses
from probekit.probes.setup import choose_features
from probekit.probes.stacking import Stacker
from probekit.probes.sweep import Selection, fit_candidate
from probekit.probes.targets.binary import Binary
from probekit.store.reader import Store

WORDINGS = {"all": "", "sums": "buys|do they have", "differences": "gives away|lost", "mixed": "buys|lost|boxes"}
_NEW_PROBLEMS = 20


def sets_of(run: Path, wordings: str) -> list[TraceSet]:
    easy, shifted = ({name: Store(run / f"activations/builtin-{name}.zarr")} for name in ("easy", "shifted"))
    train, tests = assemble(easy, shifted, "exclude")
    kept = train.table["id"].isin([i for i, question in easy["easy"].texts(False) if re.search(wordings, question)])
    kept, rest = (replace(train, table=train.table[rows].reset_index(drop=True)) for rows in (kept, ~kept))
    return [kept, *tests, *([replace(rest, name="other wordings")] if len(rest) else [])]


def recalibrated(log_odds: np.ndarray, traces: TraceSet) -> np.ndarray:
    """Each block of problems is scored by a recalibration on the next block alone."""
    blocks = np.unique(traces.problems, return_inverse=True)[1] % (len(set(traces.problems)) // _NEW_PROBLEMS)
    found = np.empty(len(traces))
    for block in np.unique(blocks):
        new = (blocks == (block + 1) % (blocks.max() + 1)) & ~np.isnan(log_odds)
        slope, intercept = fit_rescaling(log_odds[new], traces.labels[new], traces.problems[new])
        found[blocks == block] = slope * log_odds[blocks == block] + intercept
    return found


def measurements(sets: list[TraceSet]) -> Iterator[dict[str, object]]:
    target = Binary(sets[0].labels, sets[0].problems, Learner(torch.device("cpu")))
    stacker, best = Stacker(sets, target), Selection(target)
    for feature in choose_features(sets[0].stores.values(), None, None, None):
        candidate = fit_candidate(feature, sets, target)
        stacker.offer(candidate)
        best.offer(candidate)
    stacker.fit()
    plain = replace(stacker.head(target.final_model(best.fits[FINAL]).head(best.final.feature)), fallback=None)
    for traces, stacked, combined in zip(sets[1:], stacker.stacked[1:], stacker.combined[1:], strict=True):
        (store,) = traces.stores.values()
        found = {
            "combined": logit(combined.scores),
            "without fallback": plain.outputs(StoredResponses(store))[0, traces.table["row"]],
            "stacked": stacked.values,
            "recalibrated": recalibrated(stacked.values, traces),
        }
        scored = ~np.isnan(sum(found.values(), np.zeros(len(traces))))
        own = traces.without(~scored, "unscored")
        for name, log_odds in found.items():
            values, labels = log_odds[scored], own.labels
            pooled, within = own.outcomes().mean_aucs(values)
            loss = np.mean(np.logaddexp(0, values) - labels * values)
            sure = {"over 0.5": (values > 0).sum(), "of those, right": labels[values > 0].sum()}
            yield {"test": traces.name, "scores": name, "AUC": pooled, "within": within, "log loss": loss} | sure


def main(runs: list[Path]) -> None:
    table = pd.DataFrame(
        {"run": run.name, "training": name} | row
        for run in runs
        for name, wordings in WORDINGS.items()
        for row in measurements(sets_of(run, wordings))
    )
    by_shift = table.groupby([table["training"].eq("all").rename("the demo's shift"), "scores"], sort=False)
    summary = {"AUC": "mean", "within": "mean", "log loss": "mean", "over 0.5": "sum", "of those, right": "sum"}
    sys.stdout.write(f"{table.round(3).to_string(index=False)}\n\n{by_shift.agg(summary).round(3).to_string()}\n")


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
