"""What other probes and risks would have saved. They were chosen after seeing the study's result.

python -m experiments.early_exit.alternatives OUT

Each reads the signal and layer of the kept probe, on the study's own split, and is calibrated as that probe was.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import probekit
from experiments.early_exit.analyse import study_setup
from experiments.early_exit.sample import STUDY, Protocol
from probekit.api.pipeline.exit import steps_of
from probekit.core.files import write_bytes
from probekit.core.stats.intervals import stored
from probekit.probes.exits.calibration import Calibration, effects, halves, replayed
from probekit.probes.exits.rules import PROBABILITIES, Rule, forced_confidence, probe_rule
from probekit.probes.responses import STEP_POOLS
from probekit.probes.saved import Probe
from probekit.probes.setup import StudySetup
from probekit.probes.steps import StepSet, fitted
from probekit.probes.targets.binary import Binary
from probekit.store.results import EXIT_PROBE

ALTERNATIVES, RISKS = "alternatives.csv", (0.05, 0.1, 0.15)


def compare(protocol: Protocol, folder: Path, out: Path, risks: Sequence[float] = RISKS) -> pd.DataFrame:
    setup, probe = study_setup(protocol, out), probekit.load_probe(folder / EXIT_PROBE)
    assert probe.guarantee
    seed = setup.learner.seed
    train, held_out = halves(setup.train, seed)
    rows = []
    for name, rule in _rules(setup, steps_of(train), steps_of(held_out), probe):
        outcomes = replayed(rule, held_out, "lost")
        for risk in risks:
            own = Calibration(outcomes.losses, risk, probe.guarantee.delta)
            found = effects(outcomes, own.without_each(), own.resampled(seed + 1), seed)
            shown = {"saved": found["saved"], "accuracy_change": found["accuracy_change"]}
            rows.append({"rule": name, "risk": risk} | stored(**shown))
    table = pd.DataFrame(rows)
    write_bytes(folder / ALTERNATIVES, table.to_csv(index=False).encode())
    return table


def _rules(setup: StudySetup, train: StepSet, held_out: StepSet, probe: Probe) -> Iterator[tuple[str, Rule]]:
    def trained(steps: StepSet, labels: np.ndarray, columns: Sequence[np.ndarray]) -> Rule:
        scores = fitted(Binary(labels, steps.problems, setup.learner, "pooled"), columns)[1].scores
        return Rule(held_out.table, scores, PROBABILITIES)

    sets, table, feature = (train, held_out), train.table, probe.features[0]
    own = [each.features(feature) for each in sets]
    alone = trained(train, train.labels, own)
    yield "the probe", alone
    yield "the probe with the forced confidence", probe_rule(held_out, alone.scores, probe.combination)
    yield "forced confidence", Rule(held_out.table, forced_confidence(held_out), PROBABILITIES, True)
    yield "an oracle of settled steps", Rule(held_out.table, held_out.labels.astype(float), np.ones(1))

    both = [np.hstack([each.features(feature._replace(pool=pool)) for pool in STEP_POOLS]) for each in sets]
    yield "the step's mean and last token", trained(train, train.labels, both)
    so_far = [np.hstack([values, each.running_mean(values)]) for values, each in zip(own, sets, strict=True)]
    yield "with the mean of the steps so far", trained(train, train.labels, so_far)
    for column in ("agrees", "forced_correct"):
        yield f"trained on {column}", trained(train, table[column].to_numpy(bool, na_value=False), own)
    fewer = np.isin(train.problems, np.unique(train.problems)[::2])
    half = replace(train, table=table[fewer])
    yield "trained on half the problems", trained(half, half.labels, [own[0][fewer], own[1]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder that the traces were replayed in")
    print(compare(STUDY, Path(__file__).parent, parser.parse_args().out).to_string(index=False))
