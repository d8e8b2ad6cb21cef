"""What each page opens with: its finding, and the next step. Code in a next step is between backticks."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from probekit.core.results import COMPARISON, EVAL, PROBE, SOLVE, STEER, TARGET, TRAIN, page_of
from probekit.core.stats.results import differences_of, interval_of
from probekit.core.vocabulary import LOOP
from probekit.inference.solving.results import LoopResults, SolveResults, performance_of
from probekit.papers.training.results import TrainResults
from probekit.probes.analysis.results import ComparisonResults, ProbeResults, TargetResults
from probekit.probes.results import SELF_CONSISTENCY, Verdict
from probekit.probes.targets.verdict import target_verdict
from probekit.reports import solving, targets, training, verdicts
from probekit.reports.cross import cross_inversions
from probekit.reports.eval_findings import eval_finding
from probekit.reports.steering import steer_finding
from probekit.reports.wording import Finding, bracketed, counted, listed, number, signed

_MOST_DETAILS = 8
_UNCLEAR = "is not shown to beat the baselines"
_MORE_PROBLEMS = "run it again on more problems, with a larger `--limit`. Finished work is kept."


def _deciding(kinds: Sequence[Verdict]) -> Verdict:
    """Of a set's verdicts by each kind of AUC, the one that speaks least for the probe."""
    ranks = ["worse", "can't tell", "better", "undefined"]
    return min(kinds, key=lambda each: (ranks.index(each["outcome"]), not each.get("tied")))


def _headline(probe: str, by_set: Mapping[str, Sequence[Verdict]]) -> str:
    """It beats every baseline on a set only if it does so by each kind of AUC."""
    unmeasured = any(each["unmeasured"] for kinds in by_set.values() for each in kinds)
    claims: dict[tuple[str, str], list[str]] = {}
    for name, kinds in zip(["held-out problems", *list(by_set)[1:]], by_set.values(), strict=True):
        verdict = _deciding(kinds)
        outcome, rival = verdict["outcome"], verdicts.baseline_name(verdict["best_baseline"] or "")
        if outcome == "undefined":
            continue
        claim = {"better": f"beats every {'measured ' * unmeasured}baseline", "worse": f"loses to {rival}"}.get(outcome)
        claim = claim or (f"ties with {rival}" if verdict.get("tied") else _UNCLEAR)
        differs = {each["outcome"] for each in kinds} - {outcome, "undefined"}
        which = " (by pooled AUC; within problems, the verdict differs)"
        if verdict is not kinds[0]:
            which = " (within problems, the verdict differs from pooled AUC's)"
        claims.setdefault((claim, which if differs else ""), []).append(name)
    if set(claims) <= {(_UNCLEAR, "")}:
        return f"This study can't tell whether the {probe} beats the baselines"
    return f"The {probe} " + "; it ".join(
        f"{claim} on {listed(names, 3)}{how}" for (claim, how), names in claims.items()
    )


def _next_for_probe(by_set: Mapping[str, Sequence[Verdict]], use: str) -> str:
    verdict, *others = map(_deciding, by_set.values())
    own, tests = verdict["outcome"], [each["outcome"] for each in others]
    if own == "worse" and verdict["best_baseline"] == SELF_CONSISTENCY:
        return "use self-consistency where you can afford several samples, and see what the probe adds to it."
    if own == "worse" or verdict.get("tied"):
        return "use the baseline; or extract other signals and pools, and probe again."
    if own != "better":
        return "add problems, and probe again."
    if not tests:
        return "test it on another kind of problem, with `--test`."
    if "worse" in tests:
        return "read its errors on the test sets, and train on data that is more like them."
    return use if set(tests) == {"better"} else "add problems to the test sets, before you rely on it there."


def _cautions(results: ProbeResults | TargetResults) -> list[str]:
    return [caution for each in results["evaluations"] for caution in verdicts.cautions(each)]


def _probe(results: ProbeResults) -> Finding:
    by_set, details, kinds = {}, [], verdicts.auc_names(results)
    for each in results["evaluations"]:
        name, probe = list(verdicts.probes_of(each).items())[-1]
        by_set[each["name"]] = probe["verdict"], probe["within_problem_verdict"]
        parts = [
            f"{kind[0].lower()}{kind[1:]} {bracketed(own)}, "
            f"to the best baseline's {number(best.value)} ({verdict['outcome']})"
            for kind, (verdict, own, best, *_) in zip(kinds, verdicts.against_best(probe), strict=False)
            if verdict["best_baseline"]
        ]
        details.append(f"{each['name']}: {'; '.join(parts) or verdicts.relabelled(results, probe['reason'] or '')}.")
    use = "put it to work with `probekit solve` or `serve`, or test whether it is causal with `probekit steer`."
    use = "apply it to new data with `probekit score`." if results.get("label") else use
    inverted = [*verdicts.inversions(results)[:_MOST_DETAILS], *cross_inversions(results)]
    details = [*verdicts.label_sentences(results), *details[:_MOST_DETAILS], *_cautions(results), *inverted]
    return Finding(_headline(name, by_set), details, _next_for_probe(by_set, use))


def _target(results: TargetResults) -> Finding:
    by_set = {each["name"]: [target_verdict(each, results["target"])] for each in results["evaluations"]}
    sentences = [targets.verdict_sentence(results, each) for each in results["evaluations"][:_MOST_DETAILS]]
    advice = _next_for_probe(by_set, "read its worst errors, to see what it has learnt.")
    details = [targets.label_sentence(results), *sentences, *_cautions(results), *cross_inversions(results)]
    return Finding(_headline("probe", by_set), details, advice)


def _comparison(results: ComparisonResults) -> Finding:
    reference, pairs = results["runs"][0]["name"], results["comparisons"]
    gaps = [
        (each, kind, gap)
        for each in pairs
        for kind, gap in zip(("pooled", "within-problem"), differences_of(each["selected"]), strict=True)
        if gap.value is not None
    ]
    details = [
        f"{each['run']} minus {reference}, on {each['set']}: {signed(gap)} in {kind} AUC." for each, kind, gap in gaps
    ]
    clear = [
        f"{'better' if sign > 0 else 'worse'} in {each['run']} ({each['set']}, {kind})"
        for each, kind, gap in gaps
        if (sign := gap.sign(among=len(gaps)))
    ]
    if not clear:
        advice = "run both on more of the same problems, and compare them again."
        return Finding(f"No run's probe clearly differs from that of {reference}", details[:_MOST_DETAILS], advice)
    advice = "see at which layers the runs differ, and check whether their accuracy changed too."
    return Finding(f"Against {reference}, the probe does {listed(clear, 3)}", details[:_MOST_DETAILS], advice)


def _solve(results: SolveResults) -> Finding:
    details, comparison = solving.totals(results), results["comparison"]
    if not comparison:
        advice = "read `solutions.jsonl`. To compare strategies, give new problems with references, and no `--stop`."
        return Finding(
            f"{results['answered']:,} of {counted(results['problems'], 'problem')} got an answer", details, advice
        )
    last = {each["name"]: performance_of(each["points"][-1]) for each in comparison["strategies"]}
    last.pop("pass@N", None)
    # Each accuracy leaves out its own unjudged answers, so the paired difference must agree.
    ahead = [each for each in last if each == "majority" or (last[each][2].value or 0) > 0]
    name = max(ahead, key=lambda each: (last[each][0].value or 0, each == "majority"))
    accuracy, _, gap = last[name]
    if accuracy.value is None:
        return Finding("No answer could be judged", details, "check the references, or give `--judge`.")
    if name == "majority":
        headline = f"No strategy beat a majority vote, whose accuracy is {bracketed(accuracy)}"
        return Finding(headline, details, "use `--strategy majority`, which needs no probe.")
    clear = gap.sign(among=len(last) - 1) > 0
    lead = f"It leads a majority vote by {signed(gap)}, which {'is clear' if clear else 'may be chance'}."
    use = "sample once, with `--samples 1`." if name == "pass@1" else f"use `--strategy {name}`."
    headline = f"{name} is the most accurate strategy, at {bracketed(accuracy)}"
    return Finding(headline, [lead, *details], use if clear else _MORE_PROBLEMS)


def _loop(results: LoopResults) -> Finding:
    details, rows = solving.totals(results), results["loop"]["rows"]
    if not results["graded"]:
        advice = "read `solutions.jsonl`. To compare the loop with a vote, give new problems with references."
        return Finding(f"The loop answered {results['answered']:,} of {results['problems']:,}", details, advice)
    votes = [row for row in (*results["loop"].get("matched", []), *rows) if row["name"].startswith("majority")]
    cost = rows[0]["tokens"]["value"] or 0
    vote = min(votes, key=lambda row: abs((row["tokens"]["value"] or 0) - cost))
    spent = vote["tokens"]["value"] or 0
    at = "at equal tokens" if abs(spent - cost) <= cost / 10 else f"at {spent:,.0f} tokens to its {cost:,.0f}"
    gap = interval_of(vote["difference"])
    name, accuracy = vote["name"].partition(",")[0], bracketed(interval_of(vote["accuracy"]))
    details.append(f"The {name} scores {accuracy}, which is {signed(gap)} against the {rows[0]['name']}.")
    if gap.sign() > 0:
        return Finding(f"A majority vote beats the loop, {at}", details, "use `--strategy majority`.")
    if gap.sign() < 0:
        advice = "find which of its roles earn their tokens, with `--ablations`."
        return Finding(f"The loop beats a majority vote, {at}", details, advice)
    return Finding(f"This run can't tell the loop from a majority vote, {at}", details, _MORE_PROBLEMS)


def _train(results: TrainResults) -> Finding:
    details = [
        f"In {stage}, {measure} went from {first} to {last}, over {steps} step(s)."
        for stage, _, steps, measure, first, last in training.stage_rows(results)[1:]
    ]
    headline = (
        f"{results['recipe']} tuned {PurePath(results['started_from']).name}; whether it gained is not yet measured"
    )
    advice = "test `model/` beside the untuned model on other problems, with `probekit eval accuracy`."
    return Finding(headline, details[-_MOST_DETAILS:], advice)


_FINDINGS: dict[str, Callable[[Any], Finding]] = {
    PROBE: _probe,
    TARGET: _target,
    COMPARISON: _comparison,
    SOLVE: _solve,
    LOOP: _loop,
    STEER: steer_finding,
    EVAL: eval_finding,
    TRAIN: _train,
}


def finding_of(results: Mapping[str, Any]) -> Finding:
    return _FINDINGS[page_of(results)](results)
