"""The page of `eval`, and what each test found, in a sentence."""

import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from probekit.core.stats.intervals import Interval
from probekit.papers.evals import registry, tables
from probekit.papers.evals.figures import plot_accuracy_and_tokens, plot_profile
from probekit.papers.evals.results import CONSTRAINED, EvalResults, EvalRun
from probekit.papers.evals.tables import runs_of, short_names, tests_of
from probekit.reports.confidence import confidence_figures
from probekit.reports.page import Figures, Finding, Page, Tables, measurement
from probekit.reports.wording import counted, listed, metric_cell

_READABLE = 0.9  # of the replies


def _sentences(test: str, run: EvalRun) -> tuple[str, str]:
    """What the model does, and the metrics behind that."""
    metrics, claim = run["metrics"], registry.TESTS[test].finding
    main = metrics.get(next(iter(run["headline"]), "") if isinstance(claim, str) else claim.metric)
    if run["reason"] or not main or main["value"] is None:
        return f"could not be scored on {test}", run["reason"] or ""
    if isinstance(claim, str):
        return claim.format(metric_cell(main, with_count=False)), ""
    level, behind = claim.level, f"{main['label']}: {metric_cell(main, with_count=False)}"
    if level is None:
        level = 1 / sum(map(any, run["confusion"]["counts"]))
        behind += f", against {level:.2f} for a constant guess"
    is_constant = claim.level is None and math.isclose(main["value"], level)  # which leaves no spread for an interval
    if main["ci"] is None and not is_constant:
        return f"was given too few problems of {test} to tell", behind
    return claim.sentence.format(claim.words[Interval.read(main).sign(about=level) + 1]), behind


def _most_accurate(results: EvalResults) -> str | None:
    """By the paired differences, and only if every model has one with every other."""
    pairs, runs = results.get("pairs", []), runs_of(results, "accuracy")
    if not pairs or len(pairs) < math.comb(len(runs), 2) or all(run["reason"] for run in runs.values()):
        return None
    names, leads = short_names(results), defaultdict(list)
    for pair in pairs:
        gap = Interval.read(pair["metrics"]["accuracy"])
        for name, side in ((pair["model"], 1), (pair["minus"], -1)):
            leads[names[name]].append((side * (gap.value or 0), side * gap.sign(among=len(pairs))))
    best = max(sorted(leads), key=lambda name: min(leads[name]))
    how = "and clearly" if all(sign > 0 for _, sign in leads[best]) else "though not clearly"
    accuracy = metric_cell(runs[best]["metrics"]["accuracy"], with_count=False)
    if tied := [name for name in sorted(leads) if name != best and min(leads[name])[0] == min(leads[best])[0] == 0]:
        return f"{listed([best, *tied])} tie as the most accurate, at {accuracy}"
    return f"{best} is the most accurate, at {accuracy}, {how} ahead of the rest"


class EvalPage(Page[EvalResults]):
    template = Path(__file__).with_name("eval.html")
    helpers = (registry, tables)

    def finding(self) -> Finding:
        runs = [(test, *each) for test in tests_of(self.results) for each in runs_of(self.results, test).items()]
        said = [(model, *_sentences(test, run)) for test, model, run in runs]
        details = [f"{model} {claim}." + (behind and f" {behind.rstrip('.')}.") for model, claim, behind in said]
        model, claim, behind = said[0]
        more = f", with {counted(len(said) - 1, 'more finding')}" if said[1:] else ""
        if not (headline := _most_accurate(self.results)):
            headline = f"{model} {claim}{more}"
            details[:1] = [f"{behind.rstrip('.')}."] if behind else []
        counts: list[Any] = [each for *_, run in runs for each in run["replies"].values()]
        unread = [each for each in counts if each["parsed"] < _READABLE * each["replies"]]
        if unread:
            total, parsed, cut_off = (
                sum(each.get(key, 0) for each in counts) for key in ("replies", "parsed", "cut_off")
            )
            details.append(f"Of {total:,} replies, {total - parsed:,} could not be read, and {cut_off:,} were cut off.")
            if all(CONSTRAINED in model for model in self.results["models"]):
                advice = "try another `--judge`, or reword the prompt with `--templates`."
                return Finding(headline, details, advice)
            if 2 * cut_off >= total - parsed:
                return Finding(headline, details, "raise `--max-new-tokens`, or add `--constrain`.", "more tokens")
            return Finding(headline, details, "add `--constrain`, so that more replies can be read.")
        if len(self.results["models"]) > 1:
            return Finding(headline, details, "narrow the intervals with a larger `--limit`.", "more problems")
        advice = "add another model, with `--model` and the same `--out`, to see the two side by side."
        return Finding(headline, details, advice)

    def tables(self) -> Tables:
        metrics = [
            measurement(run["metrics"], model=model, test=test)
            for model, runs in self.results["models"].items()
            for test, run in runs.items()
        ]
        return {"metrics": metrics}

    def figures(self) -> Figures:
        results = self.results
        runs = {name: run["confidence"] for name, run in runs_of(results, "confidence").items() if "confidence" in run}
        by_tokens = partial(plot_accuracy_and_tokens, results)
        return {
            "profile": partial(plot_profile, results),
            "accuracy_by_tokens": by_tokens if runs_of(results, "accuracy") else None,
            **confidence_figures([each | {"name": name} for name, run in runs.items() for each in run["sets"]]),
        }
