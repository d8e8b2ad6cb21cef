"""The page of `probe` and `run` with `--early-exit`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from probekit.core.stats.intervals import Interval
from probekit.core.stats.risk import fewest_trials
from probekit.core.vocabulary import COMBINED_RULE, PROBE_RULE
from probekit.probes.exits.results import ExitResults, ExitSet
from probekit.probes.heads.exit import Guarantee
from probekit.reports.page import Figures, Finding, Page, Tables, measurement
from probekit.reports.style import BLUE, GREEN, GREY, GUIDE, ORANGE, PINK, RED, SKY, legend_below, panels_in_rows, short
from probekit.reports.wording import MORE_PROBLEMS, Rows, bracketed, listed, number, signed

_TOKENS = "+z,.0f"  # a difference in them
_NEED_NO_PROBE = {"budget": "a `--thinking-budget`", "no_thinking": "`--thinking none`"}
_RULES = {  # each one's name, colour and marker
    PROBE_RULE: ("probe alone", BLUE, "o"),
    COMBINED_RULE: ("probe + forced confidence", SKY, "s"),
    "budget": ("fixed budget", GREY, "D"),
    "no_thinking": ("no thinking", RED, "X"),
    "forced_confidence": ("forced confidence", ORANGE, "^"),
    "forced_agreement": ("forced agreement", GREEN, "v"),
    "token_probabilities": ("token probabilities", PINK, "P"),
}


class ExitPage(Page[ExitResults]):
    template = Path(__file__).with_name("exit.html")

    @property
    def sets(self) -> list[ExitSet]:
        return self.results["early_exit"]["sets"]

    @property
    def guarantee(self) -> Guarantee:
        return Guarantee(**self.results["early_exit"]["guarantee"])

    @property
    def rule(self) -> str:
        """That the saved probe stops by."""
        return self.results["early_exit"].get("rule", PROBE_RULE)

    @property
    def rule_name(self) -> str:
        return _RULES[self.rule][0]

    def finding(self) -> Finding:
        guarantee, (own, *tests) = self.guarantee, self.sets
        cut_off = [f"{guarantee.cut_off:,} of the {guarantee.trials:,} calibration traces were cut off."]
        cut_off *= bool(guarantee.cut_off)
        if guarantee.cut_off > guarantee.trials / 2:
            headline = "Most traces were cut off, so this study can't tell what stopping early saves"
            return Finding(headline, cut_off, "give a `--thinking-budget`, or more `--max-new-tokens`.", "more tokens")
        if guarantee.threshold is None:
            headline = f"No threshold of the exit probe keeps to {guarantee}"
            return Finding(headline, cut_off, MORE_PROBLEMS, "more problems")
        probe, (contest, winner) = _rule(own, self.rule), _contest(own)
        details = [f"On {own['problems']:,} problems that did not train it, {_effect(probe)}.", contest, *cut_off]
        if self.rule == COMBINED_RULE:
            alone = saving(_rule(own, PROBE_RULE))
            details.append(f"It checks a forced answer's confidence before it stops. Without that, it saves {alone}.")
        for each in tests:
            found = _rule(each, self.rule)
            details.append(f"On {each['name']}, it saves {saving(found)}. {risk_held(found, guarantee)}")
            if "recalibrations" in each:
                details.append(by_prompts(each["recalibrations"], guarantee))
        if Interval.read(probe, "saved").sign() <= 0:
            headline = f"The exit probe does not clearly save any thinking, at {guarantee}: it saves {saving(probe)}"
            return Finding(headline, details, "allow a larger `--risk`, or add problems.")
        headline = f"The exit probe saves {saving(probe)} of the thinking, at {guarantee}"
        advice = "give its `exit-probe` folder as `--probe`, with `--stop think`."
        if winner:
            headline += f", but {_RULES[winner][0]} saves more"
        if broken := [each["name"] for each in tests if _risk_sign(_rule(each, self.rule), guarantee) > 0]:
            headline += f"; the risk did not hold on {listed(broken, 3)}"
            advice += " For problems like that test set, run `probekit recalibrate` first."
        if winner in _NEED_NO_PROBE:
            return Finding(headline, details, f"use {_NEED_NO_PROBE[winner]}, which needs no probe.")
        return Finding(headline, details, advice, "use")

    def tables(self) -> Tables:
        rules, steps = [], []
        for each in self.sets:
            for row in ({"name": "full", "threshold": None, **each["full"]}, *each["rules"]):
                rules.append(measurement(row, set=each["name"], rule=row["name"], threshold=row["threshold"]))
        for found in self.results["evaluations"]:
            rows = {PROBE_RULE: found, **found["baselines"]}
            steps += [measurement(row, set=found["name"], predictor=name) for name, row in rows.items()]
        anew = [
            measurement(row, set=each["name"], prompts=row["prompts"])
            for each in self.sets
            for row in each.get("recalibrations", ())
        ]
        return {"rules": rules, "steps": steps, "recalibrations": anew}

    def figures(self) -> Figures:
        return {
            "early_exit": self._plot,
            "one_trace": self._plot_trace if "example" in self.results["early_exit"] else None,
        }

    def rule_rows(self, found: ExitSet) -> Rows:
        quality = ("accuracy_change", "change in accuracy") if _is_graded(found) else ("agreement", "agreement")

        def cells(name: str, row: Mapping[str, Any]) -> dict[str, object]:
            threshold, tokens = row.get("threshold"), Interval.read(row, "tokens")
            shown = {"rule": name, "threshold": "none" if threshold is None else number(threshold, ".4g")}
            shown |= {"tokens": number(tokens.value, ",.0f"), "saved": saving(row)}
            shown |= {"risk": bracketed(Interval.read(row, "risk"))}
            gap = bracketed(Interval.read(row, "more_tokens"), _TOKENS) if row["name"] != self.rule else "-"
            change = (signed if _is_graded(found) else bracketed)(Interval.read(row, quality[0]))
            return {**shown, quality[1]: change, "tokens, minus the saved rule's": gap}

        rows = [cells(_RULES[row["name"]][0], row) for row in found["rules"]]
        return [list(rows[0]), *(list(row.values()) for row in rows)]

    def step_rows(self) -> Rows:
        evaluations = self.results["evaluations"]
        names = list(evaluations[0]["baselines"])
        rows: Rows = [["set", "steps", "exit probe", *(name.replace("_", " ") for name in names)]]
        for place, each in enumerate(evaluations):
            aucs = (bracketed(Interval.read(row, "auc")) for row in (each, *map(each["baselines"].get, names)))
            rows.append([each["name"] if place else "training problems", f"{each['steps']:,}", *aucs])
        return rows

    def _plot(self) -> np.ndarray:
        axes = panels_in_rows(len(self.sets), 6.4 if len(self.sets) == 1 else 4.4, 4.2)
        for panel, found in zip(axes, self.sets, strict=True):
            metric = "accuracy" if _is_graded(found) else "agreement"
            panel.axhline(found["full"][metric], **GUIDE)
            whole = found["full"]["tokens"], found["full"][metric]
            panel.plot(*whole, "k*", markersize=11, label="whole thinking", zorder=4)
            for row in reversed(found["rules"]):
                label, colour, marker = _RULES[row["name"]]
                line = {"color": colour, "linewidth": 2 if row["name"] == self.rule else 1, "clip_on": False}
                panel.plot(*np.transpose(row["curve"]), marker=marker, markevery=[-1], mfc="white", label=label, **line)
                if row["threshold"] is not None:
                    (x, *across), (y, *up) = (Interval.read(row, name).numbers() for name in ("tokens", metric))
                    panel.plot(across, [y, y], [x, x], up, color=colour, linewidth=0.9)
                    panel.plot(x, y, marker, color=colour, markersize=8, markeredgecolor="white", zorder=3)
            panel.set(
                title=short(found["name"], 40), xlabel="thinking tokens, with those forced on the way", xlim=(0, None)
            )
            panel.set_ylabel(metric if _is_graded(found) else "agreement with the whole thinking's answer")
        legend_below(axes, 4)
        return axes

    def _plot_trace(self) -> np.ndarray:
        trace, axes = self.results["early_exit"]["example"], panels_in_rows(1, 6.4, 2.8)
        panel, steps = axes[0], trace["steps"]
        panel.axvspan(trace["stop"], trace["tokens"], color=SKY, alpha=0.2, linewidth=0, label="thinking saved")
        panel.axhline(self.guarantee.threshold, **GUIDE, label="threshold")
        panel.plot([step["tokens"] for step in steps], [step["score"] for step in steps], color=GREY, linewidth=1)
        final = short(trace["answer"] or "none", 16)
        for agrees, label, colour, marker in (
            (True, f"would answer {final}, as in the end", BLUE, "o"),
            (False, "would answer otherwise", ORANGE, "X"),
        ):
            if points := [(step["tokens"], step["score"]) for step in steps if step["agrees"] == agrees]:
                panel.plot(*np.transpose(points), marker, color=colour, markersize=6, label=label, clip_on=False)
        if tried := [(step["tokens"], step["combined"]) for step in steps if "combined" in step]:
            label = "with the forced answer's confidence, which decides"
            panel.plot(*np.transpose(tried), "k_", markersize=9, markeredgewidth=2, label=label, clip_on=False)
        panel.set(xlabel="thinking tokens", ylabel="the exit probe's score", xlim=(0, trace["tokens"]), ylim=(0, 1))
        panel.set_title(f"It stops after {trace['stop']:,} of {trace['tokens']:,} tokens")
        legend_below(axes, 2)
        return axes


def _rule(found: ExitSet, name: str) -> Mapping[str, Any]:
    return next(row for row in found["rules"] if row["name"] == name)


def _contest(found: ExitSet) -> tuple[str, str | None]:
    """A sentence, and the rival that is clearly ahead, if any is.

    The probe is ahead only if it is clear of every rival, so that picking the best one costs no rigour.
    """
    rivals = (row for row in found["rules"] if row["name"] not in (PROBE_RULE, COMBINED_RULE))
    gaps = {row["name"]: Interval.read(row, "more_tokens") for row in rivals}
    best = min(gaps, key=lambda name: gaps[name].value or 0)
    winner = best if gaps[best].sign(among=len(gaps)) < 0 else None
    outcome = "that rival is ahead" if winner else "they tie" if gaps[best].value == 0 else "no rule is clearly ahead"
    outcome = "the probe is not clearly ahead of every rival" if gaps[best].sign() > 0 else outcome
    outcome = "the probe is ahead of them all" if all(gap.sign() > 0 for gap in gaps.values()) else outcome
    takes = f"takes {bracketed(gaps[best], _TOKENS)} more tokens a trace"
    return f"Its best rival, {_RULES[best][0]}, {takes}: {outcome}.", winner


def _is_graded(found: ExitSet) -> bool:
    return found["full"]["accuracy"] is not None


def saving(row: Mapping[str, Any]) -> str:
    return bracketed(Interval.read(row, "saved"), ".0%")


def _risk_sign(row: Mapping[str, Any], guarantee: Guarantee) -> int:
    is_a_bound = guarantee.loss == "lost" and row["accuracy"] is None  # any change then counts as a loss
    return min(Interval.read(row, "risk").sign(about=guarantee.risk), 0 if is_a_bound else 1)


def risk_held(row: Mapping[str, Any], guarantee: Guarantee) -> str:
    held = {1: "did not hold", -1: "held", 0: "may or may not hold"}[_risk_sign(row, guarantee)]
    return f"The risk {held} there: {bracketed(Interval.read(row, 'risk'))}."


def by_prompts(rows: Sequence[Mapping[str, Any]], guarantee: Guarantee) -> str:
    """How many new prompts recalibrate the threshold."""
    needs = f"Recalibrating it takes at least {fewest_trials(guarantee.risk, guarantee.delta):,} such prompts"
    if not rows:
        return f"{needs}, and this set is too small to try that."
    tried = [
        f"with {row['prompts']:,} it saves {saving(row)} at a risk of {bracketed(Interval.read(row, 'risk'))}"
        for row in (rows[0], *rows[1:][-1:])
    ]
    return f"{needs}. Measured on the others, {', and '.join(tried)}."


def _effect(row: Mapping[str, Any]) -> str:
    kept = f"it keeps the answer in {bracketed(Interval.read(row, 'agreement'), '.0%')} of the traces"
    change = Interval.read(row, "accuracy_change")
    return kept if change.value is None else f"{kept}, and changes accuracy by {signed(change)}"
