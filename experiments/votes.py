"""What held-out scores buy: votes, and stopping once a vote is settled, simulated on a study's own samples.

python -m experiments.votes DIR

DIR holds `graded/NAME.jsonl` for each store, and what `probekit probe` wrote. The rules are those of `solve`.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
import numpy as np

from probekit.core.stats.auc import CROSS_VALIDATED
from probekit.core.stats.intervals import Interval, bootstrap_mean, resample
from probekit.data.grading.rules import read_answer
from probekit.data.trace_files import read_traces
from probekit.inference.solving.stopping import THRESHOLDS, StoppingSimulation
from probekit.inference.solving.voting import Sample, Strategy, grouped
from probekit.probes.outputs import read_predictions
from probekit.reports.style import BLUE, GREY, GUIDE, ORANGE, legend_below, panels, settings
from probekit.reports.wording import bracketed

LEADS = THRESHOLDS["settle"]  # under the first, a vote ends only when the remaining samples cannot change it
FEWER_LEADS = LEADS[16::2]


class Voter(NamedTuple):
    name: str
    column: str | None  # of predictions.jsonl
    colour: str
    slack: float  # in accuracy, by which its stopping rule may fall short of the majority of all samples


AGREEMENT = Voter("agreement alone", None, GREY, 0.005)
VOTERS = (
    AGREEMENT,
    Voter("token probabilities and length", "combined_score", ORANGE, 0),
    Voter("stacked probe", "stacked_score", BLUE, 0),
)


@dataclass(frozen=True)
class Problem:
    set: str
    fold: int  # -1 in a test set
    samples: dict[Voter, list[Sample]]


class Outcomes(NamedTuple):
    """The last axis is accuracy and tokens, each a mean over the orders in which the samples might have come."""

    by_count: np.ndarray  # [problem, samples drawn - 1, 2]
    by_lead: np.ndarray  # [problem, threshold, 2]
    by_both: np.ndarray  # [problem, most samples and threshold, 2]


def read_problems(folder: Path) -> Iterator[Problem]:
    """A trace with no score, because it was cut off or has no label, costs its tokens and has nobody's vote.

    A question that is in several sets counts once, with the samples of the first.
    """
    seen = set[str]()
    for store, rows in read_predictions(folder).groupby("store", sort=False):
        scored, by_problem = rows.dropna(subset="stacked_score").set_index("id"), defaultdict(list)
        folds = dict(zip(rows["problem_id"], rows["fold"], strict=True))
        questions = dict(zip(rows["problem_id"], rows["problem"], strict=True))
        for trace in read_traces(folder / "graded" / f"{store}.jsonl"):
            answer = read_answer(trace) if trace.id in scored.index else None
            sample = Sample(answer, None, bool(trace.correct), len(trace.response_token_ids or ()))
            by_problem[trace.problem_id].append((trace.id, sample))
        for problem, named in by_problem.items():
            if not seen.isdisjoint(names := {problem, questions.get(problem, problem)}):
                continue
            seen |= names
            pairs = list(zip(dict(named), grouped([sample for _, sample in named]), strict=True))
            samples = {
                voter: [replace(s, score=scored[voter.column].get(name)) if voter.column else s for name, s in pairs]
                for voter in VOTERS
            }
            yield Problem(rows["set"].iloc[0], folds.get(problem, 0), samples)


def simulate(problems: Sequence[Sequence[Sample]], weighted: bool) -> Outcomes:
    strategy = Strategy("probe-weighted" if weighted else "majority", scored=weighted)
    least = 0 if weighted else 1  # vote; a majority would take a smaller threshold for a probability
    by_count, by_lead, by_both = (list[np.ndarray]() for _ in Outcomes._fields)
    for samples in problems:
        orders = [[*samples[first:], *samples[:first]] for first in range(len(samples))]
        fixed = [[strategy(order[: count + 1]) for count in range(len(order))] for order in orders]
        simulations = [StoppingSimulation(order, strategy) for order in orders]
        settled = [[each.under("settle", max(lead, least)) for lead in LEADS] for each in simulations]
        fewer = [[StoppingSimulation(order[: most + 1], strategy) for most in range(len(order))] for order in orders]
        capped = [[each.under("settle", max(lead, least)) for each in order for lead in FEWER_LEADS] for order in fewer]
        for found, decisions in ((by_count, fixed), (by_lead, settled), (by_both, capped)):
            found.append(np.mean([[(bool(each.right), each.tokens) for each in order] for order in decisions], axis=0))
    return Outcomes(np.array(by_count), np.array(by_lead), np.array(by_both))


def stopped(by_lead: np.ndarray, majority: np.ndarray, folds: np.ndarray, slack: float) -> np.ndarray:
    """[problem, 2], each at the cheapest threshold that matches the majority on the other folds' training problems."""
    found = np.empty((len(folds), 2))
    for fold in np.unique(folds):
        others = (folds != fold) & (folds >= 0)
        accuracy, tokens = by_lead[others].mean(0).T
        matches = accuracy >= majority[others].mean() - slack - 1e-9
        found[folds == fold] = by_lead[folds == fold, np.where(matches, tokens, np.inf).argmin()]
    return found


def measured(own: np.ndarray, majority: np.ndarray, agreement: np.ndarray, widening: float) -> dict[str, Interval]:
    """Each array is [problem, 2]: this rule, the majority of all samples, and stopping on agreement alone."""
    counts = resample(len(own), seed=0)

    def share_of(other: np.ndarray) -> Interval:
        draws = own[:, 1] @ counts / (other[:, 1] @ counts)
        return Interval.from_draws(own[:, 1].sum() / other[:, 1].sum(), draws)

    return {
        "accuracy": bootstrap_mean(own[:, 0], counts),
        "minus majority": bootstrap_mean(own[:, 0] - majority[:, 0], counts).widened(widening, lowest=-1),
        "tokens over majority": share_of(majority),
        "tokens over agreement": share_of(agreement),
    }


def main(folder: Path) -> None:
    problems = list(read_problems(folder))
    sets, folds = np.array([each.set for each in problems]), np.array([each.fold for each in problems])
    folds[sets != sets[0]] = -1
    outcomes = {voter: simulate([each.samples[voter] for each in problems], bool(voter.column)) for voter in VOTERS}
    majority = outcomes[AGREEMENT].by_count[:, -1]
    stops = {voter: stopped(each.by_lead, majority[:, 0], folds, voter.slack) for voter, each in outcomes.items()}
    capped = {voter: stopped(each.by_both, majority[:, 0], folds, voter.slack) for voter, each in outcomes.items()}
    names, rows = list(dict.fromkeys(sets.tolist())), []
    axes = panels(1, len(names), 4.2, 3.3)
    for name, panel in zip(names, axes[0], strict=True):
        own = sets == name
        single = outcomes[AGREEMENT].by_count[own, 0, 0].mean()
        print(f"\n{name}: {own.sum()} problems; one sample is right in {single:.3f}")
        for voter, (by_count, by_lead, _) in outcomes.items():
            widening = CROSS_VALIDATED if voter.column and name == names[0] else 1
            for rule, values in (("vote", by_count[:, -1]), ("settle", stops[voter]), ("capped", capped[voter])):
                found = measured(values[own], majority[own], stops[AGREEMENT][own], widening)
                numbers = {measure: interval.numbers().tolist() for measure, interval in found.items()}
                rows.append({"set": name, "rule": rule, "by": voter.name} | numbers)
                cells = (f"{measure} {bracketed(interval, '.3f')}" for measure, interval in found.items())
                print(f"  {rule} by {voter.name}: {'; '.join(cells)}")
            panel.plot(*by_lead[own].mean(0).T[::-1], color=voter.colour, label=voter.name)
            panel.plot(*by_count[own].mean(0).T[::-1], ".:", color=voter.colour, linewidth=0.8)
            panel.plot(*stops[voter][own].mean(0)[::-1], "o", color=voter.colour, markersize=7)
            if voter.column:
                panel.plot(*capped[voter][own].mean(0)[::-1], "D", color=voter.colour, markersize=6)
        panel.axhline(majority[own, 0].mean(), **GUIDE | {"linestyle": "--"}, label="majority of all samples")
        panel.set(title=f"{name} ({own.sum()} problems)", xlabel="tokens sampled for a problem", xlim=(0, None))
    axes[0, 0].set_ylabel("accuracy")
    axes[0, 0].plot([], [], color="black", label="stop once the vote is settled")
    axes[0, 0].plot([], [], ".:", color="black", linewidth=0.8, label="a fixed number of samples")
    axes[0, 0].plot([], [], "o", color="black", label="threshold chosen on other problems")
    axes[0, 0].plot([], [], "D", color="black", label="the same, with fewer samples allowed")
    legend_below(axes, columns=3)
    axes[0, 0].figure.savefig(folder / "votes.png", dpi=150)
    (folder / "votes.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    with mpl.rc_context(settings()):
        main(Path(sys.argv[1]))
