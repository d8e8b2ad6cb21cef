"""What a study's report opens with."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from probekit.probes.results import SELF_CONSISTENCY
from probekit.reports.page import MOST_DETAILS, Finding
from probekit.reports.study.metrics import Record, baseline_name, probes_of, relabelled
from probekit.reports.study.verdicts import Contest, cautions, contests, cross_inversions, inversions, label_sentences
from probekit.reports.wording import bracketed, listed, number

_UNCLEAR = "is not shown to beat the baselines"
_BySet = Mapping[str, Sequence[Contest]]  # the held-out problems come first


def study_finding(results: Record) -> Finding:
    evaluations = results["evaluations"]
    *_, probe = probes_of(evaluations[0])
    by_set = {each["name"]: contests(results, each, probes_of(each)[probe]) for each in evaluations}
    details = [
        *label_sentences(results),
        *[f"{name}: {relabelled(results, _scores(own))}." for name, own in by_set.items()][:MOST_DETAILS],
        *(caution for each in evaluations for caution in cautions(each)),
        *inversions(results)[:MOST_DETAILS],
        *cross_inversions(results),
    ]
    return Finding(_headline(probe, by_set), details, _next_step(results, by_set))


def _scores(by_metric: Sequence[Contest]) -> str:
    parts = [
        f"{each.metric} {bracketed(each.score)}, "
        f"to the best baseline's {number(each.metric.of(each.best).value)} ({each.outcome})"
        for each in by_metric
        if each.best
    ]
    return "; ".join(parts) or f"undefined, since {by_metric[0].verdict['reason']}"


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
        if contest.outcome == "undefined":
            continue
        if contest.outcome == "better":
            claim = "beats every measured baseline" if unmeasured else "beats every baseline"
        elif contest.outcome == "worse":
            claim = f"loses to {baseline_name(_rival(contest))}"
        else:
            claim = f"ties with {baseline_name(_rival(contest))}" if contest.verdict.get("tied") else _UNCLEAR
        if {each.outcome for each in by_metric} - {contest.outcome, "undefined"}:
            caveat = " (within problems, the verdict differs from pooled AUC's)"
            if contest is by_metric[0]:
                caveat = " (by pooled AUC; within problems, the verdict differs)"
        claims[claim, caveat].append(name)
    if set(claims) <= {(_UNCLEAR, "")}:
        return f"This study can't tell whether the {probe} beats the baselines"
    clauses = (f"{claim} on {listed(names, 3)}{caveat}" for (claim, caveat), names in claims.items())
    return f"The {probe} {'; it '.join(clauses)}"


def _next_step(results: Record, by_set: _BySet) -> str:
    own, *others = map(_deciding, by_set.values())
    tests = {each.outcome for each in others}
    if own.outcome == "worse" and _rival(own) == SELF_CONSISTENCY:
        return "use self-consistency where you can afford several samples, and see what the probe adds to it."
    if own.outcome == "worse" or own.verdict.get("tied"):
        return "use the baseline; or extract other signals and pools, and probe again."
    if own.outcome != "better":
        return "add problems, and probe again."
    if not tests:
        return "test it on another kind of problem, with `--test`."
    if "worse" in tests:
        return "read its errors on the test sets, and train on data that is more like them."
    if tests != {"better"}:
        return "add problems to the test sets, before you rely on it there."
    if results.get("label"):
        return "apply it to new data with `probekit score`."
    return "put it to work with `probekit solve` or `serve`, or test whether it is causal with `probekit steer`."
