"""What a study's report opens with."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from probekit.probes.results import SELF_CONSISTENCY
from probekit.reports.page import MOST_DETAILS, Action, Finding
from probekit.reports.study.controls import other_model_sentences
from probekit.reports.study.metrics import Record, baseline_name, probes_of, relabelled
from probekit.reports.study.verdicts import Contest, cautions, contests, cross_inversions, inversions, label_sentences
from probekit.reports.wording import bracketed, counted, feature_name, listed, number

_UNCLEAR = "is not shown to beat the baselines"
_FEWEST_TRACES, _MISLEADING = 20, 0.25  # on one side of 0.5, and the gap between their mean score and their share
_BySet = Mapping[str, Sequence[Contest]]  # the held-out problems come first


def study_finding(results: Record) -> Finding:
    evaluations = results["evaluations"]
    *_, probe = probes_of(evaluations[0])
    by_set = {each["name"]: contests(results, each, probes_of(each)[probe]) for each in evaluations}
    places = ["held-out problems", *(f"the test set {name}" for name in list(by_set)[1:])]
    misleading = {name: why for name, own in list(by_set.items())[1:] if (why := _misleading(results, own[0].probe))}
    details = [
        *(label_sentences(results) or _task(evaluations[0])),
        *[f"On {place}, {_scores(results, own)}" for place, own in zip(places, by_set.values(), strict=True)][
            :MOST_DETAILS
        ],
        *[f"Its scores mislead on {name}: {why}." for name, why in misleading.items()][:MOST_DETAILS],
        *other_model_sentences(results),
        *(caution for each in evaluations for caution in cautions(each)),
        *inversions(results)[:MOST_DETAILS],
        *cross_inversions(results),
    ]
    if results["selected"]["signal"] == "ig" and results.get("live"):
        live = feature_name(results["live"]["selected"])
        details.append(f"The single probe cannot run live. live-probe reads {live}.")
    headline = _headline(probe, by_set) + (f"; its scores mislead on {listed([*misleading], 3)}" if misleading else "")
    return Finding(headline, details, *_next_step(results, by_set, bool(misleading)))


def _task(held_out: Record) -> list[str]:
    if "right" not in held_out:
        return []
    counts = f"{held_out['right']:,} of {held_out['right'] + held_out['wrong']:,} were"
    return [f"It predicts whether an answer is right: {counts}, on {counted(held_out['problems'], 'problem')}."]


def _scores(results: Record, by_metric: Sequence[Contest]) -> str:
    parts = []
    for each in (each for each in by_metric if each.best):
        rival = f"{number(each.metric.of(each.best).value)} ({baseline_name(each.verdict['best_baseline'] or '')})"
        parts.append(f"{each.metric} is {bracketed(each.score)}, against the best baseline's {rival}")
    main = by_metric[0]
    why = relabelled(results, main.verdict["reason"] or "")
    if not parts:
        return f"it could not be measured: {why}."
    return f"its {'. Its '.join(parts)}." + (f" There is no interval: {why}." if why and not main.score.ci else "")


def _misleading(results: Record, probe: Record) -> str | None:
    """Scores can rank well on a set, and yet be far from the chances that they claim to be."""
    for side, is_high in (("over", True), ("under", False)):
        bins = [row for row in probe.get("calibration") or () if (row["predicted"] > 0.5) == is_high]
        count = sum(row["traces"] for row in bins)
        predicted, right = (np.sum([row["traces"] * row[key] for row in bins]) for key in ("predicted", "observed"))
        if count >= _FEWEST_TRACES and (predicted - right if is_high else right - predicted) > _MISLEADING * count:
            return relabelled(results, f"of {count:,} traces that it scored {side} 0.5, {right:,.0f} were right")
    return None


def _at_chance(by_metric: Sequence[Contest]) -> list[Contest]:
    return [each for each in by_metric if each.score.ci and each.score.sign(about=each.metric.chance or 0) <= 0]


def _no_signal(by_metric: Sequence[Contest]) -> bool:
    return 0 < len(_at_chance(by_metric)) == sum(bool(each.score.ci) for each in by_metric)


def _deciding(by_metric: Sequence[Contest]) -> Contest:
    """Of a set's contests, the one that speaks least for the probe."""
    ranks = ["worse", "can't tell", "better", "undefined"]
    return min(by_metric, key=lambda each: (ranks.index(each.outcome), not each.verdict.get("tied")))


def _rival(contest: Contest) -> str:
    """The one that it loses to, or else ties with. The best baseline's lead need not be a clear one."""
    if contest.outcome == "worse":
        return min(contest.losses, key=lambda name: contest.losses[name].value or 0)
    return contest.verdict["best_baseline"] or ""


def _headline(probe: str, by_set: _BySet) -> str:
    """It beats every baseline on a set only if it does so by each metric."""
    unmeasured = any(each.verdict["unmeasured"] for by_metric in by_set.values() for each in by_metric)
    claims = defaultdict(list)
    for name, by_metric in zip(["held-out problems", *list(by_set)[1:]], by_set.values(), strict=True):
        contest, caveat = _deciding(by_metric), ""
        at_chance = _at_chance(by_metric)
        if {each.outcome for each in by_metric} - {contest.outcome, "undefined"}:
            caveat = " (within problems, the verdict differs from pooled AUC's)"
            if contest is by_metric[0]:
                caveat = " (by pooled AUC; within problems, the verdict differs)"
        if contest.outcome == "undefined":
            claim = "could not be measured"
        elif contest.outcome == "better":
            claim = "beats every measured baseline" if unmeasured else "beats every baseline"
        elif contest.outcome == "worse":
            claim = f"loses to {baseline_name(_rival(contest))}"
        elif at_chance:
            claim, caveat = (
                "is not clearly better than chance",
                "" if _no_signal(by_metric) else f" (by {at_chance[0].metric})",
            )
        else:
            claim = f"ties with {baseline_name(_rival(contest))}" if contest.verdict.get("tied") else _UNCLEAR
        claims[claim, caveat].append(name)
    if set(claims) <= {(_UNCLEAR, "")}:
        return f"This study can't tell whether the {probe} beats the baselines"
    clauses = (f"{claim} on {listed(names, 3)}{caveat}" for (claim, caveat), names in claims.items())
    return f"The {probe} {'; it '.join(clauses)}"


def _next_step(results: Record, by_set: _BySet, misleads: bool) -> tuple[str, Action]:
    own, *others = map(_deciding, by_set.values())
    held_out, *shifted = by_set.values()
    tests = {each.outcome for each in others}
    if own.outcome == "worse" and _rival(own) == SELF_CONSISTENCY:
        return "use self-consistency where you can afford several samples, and see what the probe adds to it.", None
    if _no_signal(held_out) and own.outcome != "worse":
        return "extract other signals and pools, or add problems, and probe again.", None
    if own.outcome == "worse" or own.verdict.get("tied"):
        return "use the baseline; or extract other signals and pools, and probe again.", None
    if own.outcome != "better":
        return "add problems, and probe again.", "more problems"
    if not tests:
        return "test it on another kind of problem, with `--test`.", "use"
    if "worse" in tests or misleads or any(map(_at_chance, shifted)):
        advice = "use it only on problems like those that trained it. For others, train on data like them"
        mend = "; `probekit recalibrate` needs fewer labels, and mends the scores but not their order"
        return f"{advice}{mend * misleads}.", "use"
    if any(each["excluded"].get("cut_off") and not each.get("traces") for each in results["evaluations"][1:]):
        return "raise `--max-new-tokens`, since a test set has nothing but cut-off responses.", "more tokens"
    if tests != {"better"}:
        return "add problems to the test sets, before you rely on it there.", "more problems"
    if results.get("label"):
        return "apply it to new data with `probekit score`.", "use"
    return "put it to work with `probekit solve` or `serve`, or test whether it is causal with `probekit steer`.", "use"
