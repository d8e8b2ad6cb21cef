"""Whether a probe beats its baselines, and what to know beside that, in sentences."""

from collections import defaultdict
from dataclasses import dataclass

from probekit.core.stats.intervals import Interval
from probekit.probes.results import COMBINED, FOLDS, NO_RESPONSES, Verdict
from probekit.probes.targets.base import Metric
from probekit.probes.verdict import verdicts_of
from probekit.reports.study.metrics import (
    Record,
    baseline_name,
    chance_of,
    deciding_metrics,
    metrics_of,
    probes_of,
    relabelled,
    target_of,
)
from probekit.reports.wording import bracketed, counted, listed, number, signed

_TOO_MANY = 100_000
_TRUSTED = 0.9
_ANSWERS = {"better": "Yes", "worse": "No", "can't tell": "Can't tell", "undefined": "Undefined"}


@dataclass(frozen=True)
class Contest:
    """One probe against the baselines, on one set and by one metric."""

    metric: Metric
    probe: Record
    verdict: Verdict

    @property
    def outcome(self) -> str:
        return self.verdict["outcome"]

    @property
    def answer(self) -> str:
        """To whether it beats them all."""
        return _ANSWERS[self.outcome]

    @property
    def score(self) -> Interval:
        return self.metric.of(self.probe)

    @property
    def best(self) -> Record:
        """The best baseline. Empty if none was measured."""
        return self.probe["baselines"].get(self.verdict["best_baseline"], {})

    @property
    def losses(self) -> dict[str, Interval]:
        """The difference from each baseline whose interval says that it is better."""
        leads = {name: self.metric.lead(row) for name, row in self.probe["baselines"].items()}
        return {name: lead for name, lead in leads.items() if lead.sign() < 0}

    def in_full(self) -> str:
        best, reason = self.verdict["best_baseline"], self.verdict["reason"]
        if not best:
            return f"The {'AUC' if 'AUC' in self.metric.title else 'metric'} is undefined here: {reason}."
        lost = "; ".join(f"{baseline_name(name)}, by {signed(lead)}" for name, lead in self.losses.items())
        if self.outcome == "better":
            conclusion = "It beats every measured baseline."
        elif self.outcome == "worse":
            conclusion = f"It clearly loses to {lost}."
        elif lost:
            conclusion = f"It loses to {lost}, though among so many baselines that may be chance."
        else:
            conclusion = f"{reason[0].upper()}{reason[1:]}." if reason else ""
        scores = (
            f"It scores {bracketed(self.score)}, and the best baseline, {baseline_name(best)}, "
            f"{number(self.metric.of(self.best).value)}: a difference of {signed(self.metric.lead(self.best))}."
        )
        return " ".join(filter(None, [scores, conclusion, self._more_problems(), self.unmeasured()]))

    def _more_problems(self) -> str:
        more = self.verdict.get("more_problems") or 0
        if more > _TOO_MANY:
            return f"A difference this small would take over {_TOO_MANY:,} more problems to tell."
        return f"About {more:,} more problems would tell, if the difference is as it seems." if more else ""

    def unmeasured(self) -> str:
        by_reason = defaultdict(list)
        for name in self.verdict["unmeasured"]:
            by_reason[self.probe["baselines"][name]["reason"]].append(baseline_name(name))
        by_reason.pop(NO_RESPONSES, None)  # such a baseline does not apply
        return " ".join(f"Not measured, since {reason}: {'; '.join(names)}." for reason, names in by_reason.items())


def contests(results: Record, evaluation: Record, probe: Record) -> list[Contest]:
    """The verdicts are worked out from the stored metrics, since earlier releases left baselines out of theirs."""
    verdicts = verdicts_of(probe, target_of(results), evaluation["problems"]).values()
    return [
        Contest(metric, probe, verdict) for metric, verdict in zip(deciding_metrics(results), verdicts, strict=False)
    ]


def label_sentences(results: Record) -> list[str]:
    label = results.get("label")
    if not label:
        return []
    if "target" not in results:
        meaning = f": a trace is positive if that is {' or '.join(label['positive'])}"
    else:
        meaning = f", with the classes {listed(results['classes'], 8)}" if results["classes"] else ", a number"
    return [f"The label is the column {label['column']!r}{meaning}."]


def cautions(evaluation: Record) -> list[str]:
    """What belongs beside a set's figures: how it differs, and what a figure leaves out."""
    name, traces, found = evaluation["name"], evaluation["traces"], list(evaluation.get("differences", ()))
    unscored = {kind: probe["unscored"] for kind, probe in probes_of(evaluation).items()}
    if len(set(unscored.values())) == 1:
        unscored = {"probe": evaluation["unscored"]}
    for kind, count in unscored.items():
        if 0 < count < traces:
            found.append(f"{name}: the {kind} cannot score {count} of {traces} traces, which its figures omit.")
    scored = traces - evaluation["unscored"]
    partial = defaultdict(list)
    for key, baseline in evaluation["baselines"].items():
        if 0 < baseline.get("traces", scored) < scored:
            partial[baseline["traces"]].append(baseline_name(key))
    return found + [
        f"{name}: only {count} of {scored} traces have {listed(names)}, so the probe is compared with that on those."
        for count, names in partial.items()
    ]


def inversions(results: Record) -> list[str]:
    """A sentence for each set on which a probe's whole interval is below chance."""
    main, found = metrics_of(results)[0], []
    ranks = "" if "target" in results else relabelled(results, ", so it scores wrong traces above right ones")
    for each in results["evaluations"]:
        for name, probe in probes_of(each).items():
            score = main.of(probe)
            if score.sign(about=chance_of(results)) < 0:
                found.append(f"The {name} is inverted on {each['name']}: its {main} is {bracketed(score)}{ranks}.")
                break
    return found


def cross_inversions(results: Record) -> list[str]:
    main = metrics_of(results)[0]
    pairs = [
        f"from {each['train']} to {each['test']} ({each[main.name]:.2f})"
        for each in results.get("cross", ())
        if main.of(each).sign(about=chance_of(results)) < 0
    ]
    return [f"A probe from one store alone is inverted {listed(pairs)}."] if pairs else []


def stack_sentence(results: Record) -> str:
    stack = results["stack"]
    measured = results["evaluations"][0]["baselines"][COMBINED]["auc"] is not None
    cheap, folds = "token probabilities and length" if measured else "length", stack["folds_with_activations"]
    count = sum(member["signal"] != "topk" for member in stack["members"])
    if count:
        sentence = f"The stacked probe adds {counted(count, 'feature')} of activations to {cheap}."
    elif stack["untested"]:
        sentence = f"Activations were not tried, since {stack['untested']}. The stacked probe reads {cheap}."
    else:
        sentence = f"Activations add nothing that this study can detect, so the stacked probe falls back to {cheap}."
    return sentence + ("" if folds == (FOLDS if count else 0) else f" {folds} of the {FOLDS} folds used activations.")


def fallback_sentences(results: Record) -> list[str]:
    """Why the stacked probe may do worse on a test set than the single one."""
    return [
        f"{name} lies far from the training data, so the stacked probe falls back to token probabilities and length "
        f"for {1 - trust:.0%} of a trace's score, on average. The single probe does not fall back."
        for name, trust in results["stack"].get("trust", {}).items()
        if trust < _TRUSTED
    ]
