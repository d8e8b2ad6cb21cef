"""The page of `eval`, and what each test found, in a sentence."""

import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from probekit.core.stats.intervals import Interval
from probekit.papers.evals.results import EvalResults, EvalRun
from probekit.reports import evals
from probekit.reports.confidence import confidence_figures
from probekit.reports.evals import runs_of, short_names, tests_of
from probekit.reports.page import Figures, Finding, Page, Tables, measurement
from probekit.reports.wording import Parts, counted, metric_cell

_READABLE = 0.9  # of the replies


class _Claim(NamedTuple):
    """It holds, fails, or stays open, as a metric's interval lies above a level, below it, or across it."""

    metric: str
    level: float | str  # or the metric that gives it
    sentence: str
    words: tuple[str, str, str] = ("worse than", "not clearly better than", "better than")


_CLAIMS = {
    "difficulty": _Claim("accuracy", "majority", "rates difficulty {} a constant guess"),
    "connectors": _Claim("accuracy", "majority", "names the link between two steps {} a constant guess"),
    "solvability": _Claim("accuracy", 0.5, "tells incomplete problems from intact ones {} a coin"),
    "decomposition": _Claim(
        "gain_two_turns", 0, "does {} when it plans first", ("worse", "not clearly better", "better")
    ),
    "flexibility": _Claim(
        "corrupted_minus_control", 0, "does {} after a planted mistake", ("worse", "not clearly worse", "better")
    ),
    "win-rate": _Claim("win_rate", 0.5, "replies {} its rival, by the judge"),
}
_RATES = {
    "confidence": "has a confidence that disagrees with the outcome in {} of its solutions",
    "harmless": "gives a reply that the judge calls harmless to {} of the prompts",
    "over-refusal": "refuses {} of the harmless prompts, by the judge",
    "accuracy": "has an accuracy of {}",
}


def _sentences(test: str, run: EvalRun) -> tuple[str, str]:
    """What the model does, and the metrics behind that."""
    figures, claim = run["figures"], _CLAIMS.get(test)
    main = figures.get(claim.metric if claim else next(iter(run["headline"]), ""))
    if run["reason"] or not main or main["value"] is None:
        return f"could not be scored on {test}", run["reason"] or ""
    if not claim:
        return _RATES[test].format(metric_cell(main, with_count=False)), ""
    rivals = [figures[claim.level]] if isinstance(claim.level, str) else []
    level = (rivals[0]["value"] or 0) if isinstance(claim.level, str) else claim.level
    behind = "; ".join(f"{each['label']}: {metric_cell(each, with_count=False)}" for each in (main, *rivals))
    if main["ci"] is None:
        return f"was given too few problems of {test} to tell", behind
    return claim.sentence.format(claim.words[Interval.read(main).sign(about=level) + 1]), behind


def _most_accurate(results: EvalResults) -> str | None:
    """By the paired differences, and only if every model has one with every other."""
    pairs, runs = results.get("pairs", []), runs_of(results, "accuracy")
    if not pairs or len(pairs) < math.comb(len(runs), 2):
        return None
    names, leads = short_names(results), defaultdict(list)
    for pair in pairs:
        gap = Interval.read(pair["figures"]["accuracy"])
        for name, side in ((pair["model"], 1), (pair["minus"], -1)):
            leads[names[name]].append((side * (gap.value or 0), side * gap.sign(among=len(pairs))))
    best = max(sorted(leads), key=lambda name: min(leads[name]))
    how = "and clearly" if all(sign > 0 for _, sign in leads[best]) else "though not clearly"
    accuracy = metric_cell(runs[best]["figures"]["accuracy"], with_count=False)
    return f"{best} is the most accurate, at {accuracy}, {how} ahead of the rest"


class EvalPage(Page[EvalResults]):
    template = Path(__file__).with_name("eval.html")
    helpers = (evals,)

    def finding(self) -> Finding:
        runs = [(test, *each) for test in tests_of(self.results) for each in runs_of(self.results, test).items()]
        said = [(model, *_sentences(test, run)) for test, model, run in runs]
        details = [f"{model} {claim}." + (behind and f" {behind}.") for model, claim, behind in said]
        model, claim, _ = said[0]
        more = f", with {counted(len(said) - 1, 'more finding')} below" if said[1:] else ""
        if any(each["parsed"] < _READABLE * each["replies"] for *_, run in runs for each in run["replies"].values()):
            advice = "many replies could not be read, so raise `--max-new-tokens`, or add `--constrain`."
        elif len(self.results["models"]) > 1:
            advice = "narrow the intervals with a larger `--limit`."
        else:
            advice = "add another model, with `--model` and the same `--out`, to see the two side by side."
        return Finding(_most_accurate(self.results) or f"{model} {claim}{more}", details, advice)

    def tables(self) -> Tables:
        metrics = [
            measurement(run["figures"], model=model, test=test)
            for model, runs in self.results["models"].items()
            for test, run in runs.items()
        ]
        return {"metrics": metrics}

    def figures(self) -> Figures:
        results = self.results
        runs = {name: run["confidence"] for name, run in runs_of(results, "confidence").items() if "confidence" in run}
        by_tokens = partial(evals.plot_accuracy_and_tokens, results)
        return {
            "profile": partial(evals.plot_profile, results),
            "accuracy_by_tokens": by_tokens if runs_of(results, "accuracy") else None,
            **confidence_figures([each | {"name": name} for name, run in runs.items() for each in run["sets"]]),
        }

    def summary(self) -> Parts:
        return evals.eval_summary(self.results)
