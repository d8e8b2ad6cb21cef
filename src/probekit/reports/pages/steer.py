"""The sentences, tables and figure of `steer`."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np

from probekit.core.stats.intervals import Interval
from probekit.core.stats.results import interval_of
from probekit.inference.steering.results import Effect, Measure, Metrics, SteerResults
from probekit.reports.page import Figures, Finding, Page, Tables, measurement
from probekit.reports.style import BLUE, GREY, GUIDE, error_line, legend_below, panels
from probekit.reports.wording import Parts, Rows, bracketed, listed, number, with_unjudged

_NAMES: dict[Measure, str] = {
    "accuracy": "accuracy",
    "tokens": "length",
    "logprob": "fluency",
    "repetition": "repetition",
    "cut_off": "cut off",
}
_UNITS: dict[Measure, str] = {
    "accuracy": "accuracy",
    "tokens": "length, in tokens",
    "logprob": "fluency, in nats a token",
}
_Comparison = Literal["minus_plain", "minus_random", "random_minus_plain"]
_COMPARISONS: dict[_Comparison, str] = {
    "minus_plain": "probe minus plain",
    "random_minus_plain": "random minus plain",
    "minus_random": "probe minus random",
}


def effect_name(effect: Effect) -> str:
    return f"add {effect['strength']:+g}" if effect["intervention"] == "add" else f"ablate {effect['strength']:g}"


def _cells(metrics: Metrics, sign: str = "") -> dict[Measure, str]:
    specs = {name: sign + (".0f" if name == "tokens" else ".2f") for name in _NAMES}
    return {name: with_unjudged(bracketed(interval_of(metrics[name]), specs[name]), metrics[name]) for name in _NAMES}


def level_rows(results: SteerResults) -> Rows:
    rows: Rows = [["intervention", "direction", *_NAMES.values()], ["plain", "-", *_cells(results["plain"]).values()]]
    for each in results["effects"]:
        rows.append([effect_name(each), "probe", *_cells(each["steered"]).values()])
        rows.append([effect_name(each), "random", *_cells(each["random"]).values()])
    return rows


def difference_rows(results: SteerResults, measures: int = len(_NAMES)) -> Rows:
    rows: Rows = [["intervention", "paired difference", *list(_NAMES.values())[:measures]]]
    for each, (key, name) in product(results["effects"], _COMPARISONS.items()):
        rows.append([effect_name(each), name, *list(_cells(each[key], "+").values())[:measures]])
    return rows


def shift_sentence(results: SteerResults) -> str:
    shifts = [each["log_odds"] / each["strength"] for each in results["effects"] if each["log_odds"] is not None]
    moves = f", which raises the probe's own log-odds by {number(shifts[0], '.3g')}" if shifts else ""
    return f"Strength 1 adds a vector of length {results['unit']:.3g}, that of the mean activation in training{moves}."


def _changes(
    results: SteerResults, measure: Measure, sign: int, rivals: Sequence[_Comparison] = ("minus_plain", "minus_random")
) -> list[str]:
    """Where it differs this way from each rival, allowing for the number of interventions, and of lesser measures."""
    looks = len(results["effects"]) * (1 if measure == "accuracy" else len(_UNITS))
    return [
        effect_name(each)
        for each in results["effects"]
        if all(interval_of(each[rival][measure]).sign(among=looks) == sign for rival in rivals)
    ]


def steer_finding(results: SteerResults) -> Finding:
    plain, effects = results["plain"]["accuracy"], results["effects"]
    shown = bracketed(interval_of(plain))
    details = [f"Plain sampling has an accuracy of {shown} on {plain['problems']:,} problems."]
    if unjudged := plain.get("unjudged"):
        details[0] += f" That leaves out {unjudged} answer(s) that could not be judged."
    if seen := results.get("trained_on"):
        details[0] += f" Another {seen:,} trained the probe, and are left out."
    if not effects:
        return Finding("Nothing was steered", details, "give `--strengths` or `--ablate` a value other than 0.")
    best = max(effects, key=lambda each: each["minus_plain"]["accuracy"]["value"] or 0)
    gain = interval_of(best["minus_plain"]["accuracy"])
    details.append(f"The best intervention, {effect_name(best)}, changes that by {bracketed(gain, '+.2f')}.")
    found = [
        f"{verb} {_NAMES[measure]} ({listed(names)})"
        for measure in _UNITS
        for sign, verb in ((1, "raises"), (-1, "lowers"))
        if (names := _changes(results, measure, sign))
    ]
    details.append(
        f"Against both plain sampling and random directions, it {listed(found, 6)}."
        if found
        else "It changes neither accuracy, length nor fluency clearly more than random directions do."
    )
    if gain.ci is None:
        return Finding("Too few problems to tell what steering does", details[:2], "raise `--limit` to 100 or more.")
    if _changes(results, "accuracy", 1):
        return Finding("Steering raises accuracy", details, "confirm the best strength on other problems.")
    if _changes(results, "accuracy", -1):
        advice = "read `samples/` to see whether the reasoning or only the fluency suffers."
        return Finding("Steering lowers accuracy, and no strength clearly raises it", details, advice)
    for sign, verb, advice in ((1, "raises", "add problems"), (-1, "lowers", "try smaller `--strengths`")):
        if names := _changes(results, "accuracy", sign, ["minus_plain"]):
            headline = f"Steering {verb} accuracy ({listed(names)}), but not clearly more than random directions do"
            return Finding(headline, details, f"{advice}, to tell the direction's own effect from that of any change.")
    advice = "use the probe to choose among samples, with `probekit solve`; or narrow the intervals with more problems."
    return Finding("Steering has no clear effect on accuracy", details, advice)


def plot_steering(results: SteerResults) -> np.ndarray:
    kinds = list(dict.fromkeys(each["intervention"] for each in results["effects"]))
    by_kind = [[each for each in results["effects"] if each["intervention"] == kind] for kind in kinds]
    widths = [len(each) + 1 for each in by_kind]
    axes = panels(len(_UNITS), len(kinds), 3.4, 1.9, sharex="col", sharey="row", width_ratios=widths)
    lines: dict[_Comparison, tuple[str, str, str, int]] = {
        "minus_plain": ("the probe's direction", BLUE, "o", -1),
        "random_minus_plain": ("random directions", GREY, "s", 1),
    }
    for kind, effects, column in zip(kinds, by_kind, axes.T, strict=True):
        strengths = [0, *(each["strength"] for each in effects)]
        for measure, panel in zip(_UNITS, column, strict=True):
            panel.axhline(0, **GUIDE)
            for key, (label, colour, marker, side) in lines.items():
                aside = side * 0.04 * np.ptp(strengths) / len(strengths)
                points = [(each["strength"] + aside, interval_of(each[key][measure])) for each in effects]
                error_line(panel, sorted([(0, Interval(0)), *points], key=lambda p: p[0]), colour, marker, label=label)
        column[-1].set(xticks=strengths, xlabel="strength added" if kind == "add" else "share ablated")
    for name, panel in zip(_UNITS.values(), axes[:, 0], strict=True):
        panel.set_ylabel(f"change in\n{name}")
    legend_below(axes)
    return axes


class SteerPage(Page[SteerResults]):
    template = Path(__file__).with_name("steer.html")

    def finding(self) -> Finding:
        return steer_finding(self.results)

    def tables(self) -> Tables:
        effects = [measurement(self.results["plain"], intervention=None, strength=0.0, of="plain")]
        for each in self.results["effects"]:
            for name in ("steered", "random", "minus_plain", "minus_random", "random_minus_plain"):
                effects.append(
                    measurement(each[name], intervention=each["intervention"], strength=each["strength"], of=name)
                )
        return {"effects": effects}

    def figures(self) -> Figures:
        return {"steering": partial(plot_steering, self.results) if self.results["effects"] else None}

    def summary(self) -> Parts:
        finding = steer_finding(self.results)
        table: Parts = ["", difference_rows(self.results, len(_UNITS))] if self.results["effects"] else []
        return [f"{finding.headline}.", *finding.details, *table]

    shift_sentence, difference_rows, level_rows = map(staticmethod, (shift_sentence, difference_rows, level_rows))
