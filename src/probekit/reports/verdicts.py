"""Whether a probe beats its baselines, in words."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from probekit.core.stats.intervals import Interval
from probekit.core.stats.results import aucs_of, differences_of
from probekit.core.vocabulary import PLAIN_TEXT
from probekit.probes.analysis.results import ComparisonResults, ProbeResults, TargetResults
from probekit.probes.results import (
    COMBINED,
    FOLDS,
    NO_RESPONSES,
    OWN,
    SELF_CONSISTENCY,
    Assessment,
    Evaluation,
    Verdict,
)
from probekit.probes.verdict import auc_verdicts
from probekit.reports.wording import Parts, Rows, bracketed, feature_name, listed, number, signed

AUC_NAMES = ("Pooled AUC", "Within-problem AUC")  # in the order of an `AucPair`
BASELINE_NAMES = {
    "length": "length",
    "logprob": "mean log-probability",
    "confidence": "token confidence",
    "text": "TF-IDF of the text",
    "question_only": "question alone",
    "shuffled": "shuffled labels",
    "entropy": "mean entropy",
    "min_logprob": "lowest log-probability",
    COMBINED: "probabilities and length combined",
    SELF_CONSISTENCY: "self-consistency",
    "constant": "a constant guess",
    "surface": "surface facts",
    "cut_off": "being cut off",
    "no_answer": "giving no answer",
    "empty_answer": "an empty answer pool",
    "empty_think": "an empty think pool",
    "empty_first": "an empty first pool",
}
SINGLE, STACKED = "single probe", "stacked probe"
_LABEL_TERMS = {"right": "positive", "wrong": "negative", "Right": "Positive", "Wrong": "Negative"}
_LABEL_TERMS |= {"answer": "trace", "answers": "traces"}
_KINDS = ("pooled", "within-problem")
_TOO_MANY = 100_000
ANSWERS = {"better": "Yes", "worse": "No", "can't tell": "Can't tell", "undefined": "Undefined"}


class BestBaseline(NamedTuple):
    """The probe against the best baseline, by one kind of AUC."""

    verdict: Verdict
    probe: Interval
    baseline: Interval
    difference: Interval
    losses: dict[str, Interval]  # the difference from each baseline that is clearly better


def relabelled(results: ProbeResults | ComparisonResults, text: str) -> str:
    """One of our own sentences, in the terms of the user's label if there is one. Names in it stay."""
    if not results.get("label"):
        return text
    kept = "".join(
        f"{re.escape(name)}|" for name in cast(ProbeResults, results).get("stores", ()) if name not in _LABEL_TERMS
    )
    pattern = rf"\b(?:{kept}pool answer|answer pool|giving no answer|([Rr]ight|[Ww]rong|answers?))\b"
    return re.sub(pattern, lambda word: _LABEL_TERMS.get(word[1], word[0]), text)


def baseline_name(key: str) -> str:
    return BASELINE_NAMES.get(key) or f"your {key.removeprefix(OWN)}"


def auc_names(results: ProbeResults) -> tuple[str, ...]:
    """Within-problem AUC applies only if some problem has both outcomes."""
    return AUC_NAMES[: 1 + any(each["mixed_problems"] for each in results["evaluations"])]


def has_replies(results: ProbeResults | TargetResults) -> bool:
    """As opposed to plain texts, or questions alone."""
    stores = results["stores"].values()
    return any(each["response_tokens"] and {PLAIN_TEXT: True} not in each["sampling"] for each in stores)


def measured_baselines(results: ProbeResults | TargetResults) -> list[str]:
    """Those that some set has."""
    evaluations: list[Any] = results["evaluations"]
    metric = "spearman" if results.get("target") == "number" else "auc"
    names = evaluations[0]["baselines"]
    return [name for name in names if any(each["baselines"][name][metric] is not None for each in evaluations)]


def inversions(results: ProbeResults) -> list[str]:
    """A sentence for each set on which a probe's whole interval is below chance."""
    found, ranks = [], relabelled(results, "it scores wrong traces above right ones")
    for each in results["evaluations"]:
        aucs = {name: aucs_of(probe)[0] for name, probe in probes_of(each).items()}
        if name := next((name for name, auc in aucs.items() if auc.sign(about=0.5) < 0), None):
            found.append(f"The {name} is inverted on {each['name']}: with an AUC of {bracketed(aucs[name])}, {ranks}.")
    return found


def probes_of(evaluation: Evaluation) -> dict[str, Assessment]:
    """Results from before the stacked probe have only the single one.

    Earlier results left self-consistency out of their verdicts, so where it was measured they are worked out again.
    """
    probes: dict[str, Assessment] = {SINGLE: evaluation}
    probes |= {STACKED: evaluation["stacked"]} if "stacked" in evaluation else {}
    for name, probe in probes.items():
        if SELF_CONSISTENCY in probe["baselines"] and probe["baselines"][SELF_CONSISTENCY]["auc"] is not None:
            pooled, within = auc_verdicts(aucs_of(probe), probe["baselines"], evaluation["problems"])
            probes[name] = {**probe, "verdict": pooled, "within_problem_verdict": within}
    return probes


def cautions(evaluation: Mapping[str, Any]) -> list[str]:
    """What belongs beside a set's figures, for any kind of label: how it differs, and what a figure leaves out."""
    name, traces, found = evaluation["name"], evaluation["traces"], list(evaluation.get("differences", ()))
    probes = {"probe": evaluation}
    if evaluation.get("stacked", evaluation)["unscored"] != evaluation["unscored"]:
        probes = {SINGLE: evaluation, STACKED: evaluation["stacked"]}
    for kind, probe in probes.items():
        if 0 < probe["unscored"] < traces:
            found.append(
                f"{name}: the {kind} cannot score {probe['unscored']} of {traces} traces, which its figures omit."
            )
    scored = traces - evaluation["unscored"]
    partial = defaultdict(list)
    for key, baseline in evaluation["baselines"].items():
        if 0 < baseline.get("traces", scored) < scored:
            partial[baseline["traces"]].append(baseline_name(key))
    return found + [
        f"{name}: only {count} of {scored} traces have {listed(names)}, so the probe is compared with that on those."
        for count, names in partial.items()
    ]


def against_best(probe: Assessment) -> list[BestBaseline]:
    """Pooled, and within problems."""
    found = []
    for kind, verdict in enumerate((probe["verdict"], probe["within_problem_verdict"])):
        best = probe["baselines"].get(verdict["best_baseline"] or "")
        baseline = (aucs_of(best)[kind], differences_of(best)[kind]) if best else (Interval(), Interval())
        gaps = {name: differences_of(row)[kind] for name, row in probe["baselines"].items()}
        losses = {name: gap for name, gap in gaps.items() if gap.ci and gap.ci[1] < 0}
        found.append(BestBaseline(verdict, aucs_of(probe)[kind], *baseline, losses))
    return found


def sentences(assessment: Assessment, kinds: Sequence[str] = AUC_NAMES) -> Iterator[tuple[str, str, str]]:
    """Each kind of AUC, and whether the probe beats the baselines: in a word, and then in a few sentences."""
    for kind, (verdict, probe, baseline, gap, losses) in zip(kinds, against_best(assessment), strict=False):
        outcome, best = verdict["outcome"], verdict["best_baseline"]
        why = f"The AUC is undefined here: {verdict['reason']}."
        if best:
            lost = "; ".join(f"{baseline_name(name)}, by {signed(each)}" for name, each in losses.items())
            ending = (
                "it beats every measured baseline" if outcome == "better" else verdict["reason"] or "it loses to it"
            )
            if lost and outcome == "worse":
                ending = f"it clearly loses to {lost}"
            elif lost:
                ending = f"it loses to {lost}, though among so many baselines that may be chance"
            why = (
                f"It scores {bracketed(probe)}, and the best baseline, {baseline_name(best)}, "
                f"{number(baseline.value)}: a difference of {signed(gap)}. "
                f"{ending[0].upper()}{ending[1:]}. {more_problems(verdict)} {_unmeasured(assessment, verdict)}"
            )
        yield kind, ANSWERS[outcome], " ".join(why.split())
        if assessment["auc"] is None:  # the same reason holds within problems
            return


def more_problems(verdict: Verdict) -> str:
    if not (more := verdict.get("more_problems")):
        return ""
    if more > _TOO_MANY:
        return f"A difference this small would take over {_TOO_MANY:,} more problems to tell."
    return f"About {more:,} more problems would tell, if the difference is as it seems."


def _unmeasured(probe: Assessment, verdict: Verdict) -> str:
    by_reason = defaultdict(list)
    for name in verdict["unmeasured"]:
        if (reason := probe["baselines"][name]["reason"]) != NO_RESPONSES:  # such a baseline does not apply
            by_reason[reason].append(baseline_name(name))
    return " ".join(f"Not measured, since {reason}: {'; '.join(names)}." for reason, names in by_reason.items())


def _with_answer(gap: Interval) -> tuple[str, str]:
    low, high = gap.ci or (0, 0)
    return signed(gap), "-" if gap.value is None else "yes" if low > 0 else "no" if high < 0 else "can't tell"


def stack_sentence(results: ProbeResults) -> str:
    stack = results["stack"]
    measured = results["evaluations"][0]["baselines"][COMBINED]["auc"] is not None
    cheap, folds = "token probabilities and length" if measured else "length", stack["folds_with_activations"]
    if count := sum(member["signal"] != "topk" for member in stack["members"]):
        sentence = f"The stacked probe adds {count} feature(s) of activations to {cheap}."
    elif stack["untested"]:
        sentence = f"Activations were not tried, since {stack['untested']}. The stacked probe reads {cheap}."
    else:
        sentence = f"Activations add nothing that this study can detect, so the stacked probe falls back to {cheap}."
    return sentence + ("" if folds == (FOLDS if count else 0) else f" {folds} of the {FOLDS} folds used activations.")


def leads_rows(results: ProbeResults) -> Rows:
    """What activations add to the cheap features, and what the stacked probe adds to self-consistency."""
    rows: Rows = [
        ["set", "AUC", "stacked minus combined", "beats it?", "self-consistency", "gain from stacked", "adds?"]
    ]
    kinds, measured = _KINDS[: len(auc_names(results))], measured_baselines(results)
    for each in results["evaluations"]:
        stacked = each["stacked"]
        gaps, gains = differences_of(stacked["baselines"][COMBINED]), differences_of(stacked["with_self_consistency"])
        alone = aucs_of(stacked["baselines"][SELF_CONSISTENCY])
        for kind, gap, own, gain in zip(kinds, gaps, alone, gains, strict=False):
            rows.append([each["name"], kind, *_with_answer(gap), number(own.value), *_with_answer(gain)])
    if SELF_CONSISTENCY in measured:
        return rows
    return [row[:4] for row in rows] if COMBINED in measured else []


def label_sentences(results: ProbeResults) -> list[str]:
    if not (label := results.get("label")):
        return []
    positive = " or ".join(label["positive"])
    return [f"The label is the column {label['column']!r}: a trace is positive if that is {positive}."]


def probe_summary(results: ProbeResults) -> Parts:
    selected = f"Selected: {feature_name(results['selected'])} (by {results['selection']['criterion']} AUC)"
    parts: Parts = [*label_sentences(results), selected, _verdict_rows(results, SINGLE)]
    if "stack" in results:
        parts += ["", stack_sentence(results), _verdict_rows(results, STACKED)]
    parts += [caution for each in results["evaluations"] for caution in cautions(each)]
    if "stack" in results and (leads := leads_rows(results)):
        parts += ["", leads]
    remarks = []
    for each in results["evaluations"]:
        if reason := each["reason"] or (auc_names(results)[1:] and each["within_problem_reason"]):
            remarks.append(f"{each['name']}: {reason}.")
        if unmeasured := _unmeasured(each, each["verdict"]):
            remarks.append(f"{each['name']}: {unmeasured}")
    if results["selected"]["signal"] == "ig" and (live := results.get("live")):
        remarks.append(f"This probe cannot run live. live-probe reads {feature_name(live['selected'])}.")
    return [*parts, *(relabelled(results, remark) for remark in remarks), *inversions(results)]


def marked_name(evaluation: Mapping[str, Any]) -> str:
    """A set that was made otherwise says so wherever its figure stands."""
    return evaluation["name"] + " (made otherwise)" * bool(evaluation.get("differences"))


def _verdict_rows(results: ProbeResults, probe: str) -> Rows:
    rows: Rows = [["set", "traces", "AUC", probe, "best baseline", "beats them all?"]]
    for each in results["evaluations"]:
        assessment = probes_of(each)[probe]
        leads = [marked_name(each), str(each["traces"] - assessment["unscored"]), _KINDS[0]], ["", "", _KINDS[1]]
        compared = against_best(assessment)[: len(auc_names(results))]
        for lead, (verdict, own, baseline, _, losses) in zip(leads, compared, strict=False):
            best = verdict["best_baseline"] and f"{number(baseline.value)} {verdict['best_baseline']}"
            answer, more = ANSWERS[verdict["outcome"]].lower(), verdict.get("more_problems") or 0
            answer += f": loses to {', '.join(losses)}" if losses else ""
            answer += f": ties with {verdict['best_baseline']}" if verdict.get("tied") else ""
            answer += f": needs about {more:,} more problems" if 0 < more <= _TOO_MANY else ""
            rows.append([*lead, bracketed(own), best or "-", answer])
    return rows
