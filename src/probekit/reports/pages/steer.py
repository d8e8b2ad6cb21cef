"""The page of `steer`."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np

from probekit.core.stats.intervals import Interval
from probekit.inference.steering.results import Effect, Measure, Metrics, SteerResults
from probekit.reports.page import Figures, Finding, Page, Tables, measurement
from probekit.reports.style import BLUE, GREY, GUIDE, error_line, legend_below, panels
from probekit.reports.wording import Rows, bracketed, listed, signed, with_unjudged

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
_MOST_CUT_OFF = 0.5  # of the responses, beyond which finding no effect says nothing
_VERBS = {1: "raises", -1: "lowers"}
_Comparison = Literal["minus_plain", "minus_random", "random_minus_plain"]
_COMPARISONS: dict[_Comparison, str] = {
    "minus_plain": "probe minus plain",
    "random_minus_plain": "random minus plain",
    "minus_random": "probe minus random",
}


class SteerPage(Page[SteerResults]):
    template = Path(__file__).with_name("steer.html")

    def finding(self) -> Finding:
        effects, plain, details = self.results["effects"], self.results["plain"], [self._plain_sentence()]
        if not effects:
            return Finding("Nothing was steered", details, "give `--strengths` or `--ablate` a value other than 0.")
        levels = [plain, *(each["steered"] for each in effects)]
        shares = sorted(each["cut_off"]["value"] or 0 for each in levels)
        accuracies = {each["accuracy"]["value"] for each in levels}
        if shares[-1]:
            without, *steered = (each["cut_off"]["value"] or 0 for each in levels)
            extent = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(steered), max(steered))))
            details.append(f"Cut-off responses count as wrong: {without:.0%} without steering, and {extent} with it.")
        gains = {_effect_name(each): Interval.read(each["minus_plain"]["accuracy"]) for each in effects}
        if shares[0] > _MOST_CUT_OFF and not any(gain.sign(among=len(gains)) for gain in gains.values()):
            headline = f"{'Every response was' if shares[0] == 1 else 'Most responses were'} cut off"
            advice = "raise `--max-new-tokens`, with a new `--out`."
            return Finding(f"{headline}, so this run can't tell what steering does", details, advice, "more tokens")
        known = {name: gain.value for name, gain in gains.items() if gain.value is not None}
        if not known:
            return Finding("No answer could be judged", details, "check the references, or give `--judge`.")
        if accuracies in ({0}, {1}):
            outcome, kind = ("wrong", "easier") if 0 in accuracies else ("right", "harder")
            headline = f"Every answer was {outcome}, with steering or without, so this run can't tell what it does"
            return Finding(headline, details, f"give {kind} problems.")
        best = [name for name, value in known.items() if np.isclose(value, max(known.values()))]
        who = f"The best intervention, {best[0]}, changes"
        if best[1:]:
            who = f"The interventions {listed(best)} tie as the best. The first changes"
        details.insert(1, f"{who} accuracy by {signed(gains[best[0]])}.")
        if gains[best[0]].ci is None:
            advice = "raise `--limit` to 100 or more."
            return Finding("Too few problems to tell what steering does", details, advice, "more problems")
        headline, advice = self._conclusion()
        return Finding(headline, [*details, self._changes_sentence()], advice)

    def _plain_sentence(self) -> str:
        plain: Any = self.results["plain"]["accuracy"]
        accuracy = bracketed(Interval.read(plain))
        sentence = f"Plain sampling has an accuracy of {accuracy} on {plain['problems']:,} problems."
        if plain.get("unjudged"):
            sentence += f" That leaves out {plain['unjudged']} answer(s) that could not be judged."
        if self.results.get("trained_on"):
            sentence += f" Another {self.results['trained_on']:,} trained the probe, and are left out."
        return sentence

    def _changes_sentence(self) -> str:
        found = []
        for measure, (sign, verb) in product(_UNITS, _VERBS.items()):
            names = self._changes(measure, sign)
            found += [f"{verb} {_NAMES[measure]} ({listed(names)})"] if names else []
        if found:
            return f"Against both plain sampling and random directions, it {listed(found, 6)}."
        return "No change in accuracy, length or fluency is clear against both plain sampling and random directions."

    def _conclusion(self) -> tuple[str, str]:
        """The headline, and the next step."""
        if self._changes("accuracy", 1):
            return "Steering raises accuracy", "confirm the best strength on other problems."
        if self._changes("accuracy", -1):
            advice = "read `samples/` to see whether the reasoning or only the fluency suffers."
            return "Steering lowers accuracy, and no strength clearly raises it", advice
        for sign, advice in ((1, "add problems"), (-1, "try smaller `--strengths`")):
            names = listed(self._changes("accuracy", sign, ["minus_plain"]))
            if names:
                return (
                    f"Steering {_VERBS[sign]} accuracy ({names}), but not clearly more than random directions do",
                    f"{advice}, to tell the direction's own effect from that of any change.",
                )
        return (
            "Steering has no clear effect on accuracy",
            "use the probe to choose among samples, with `probekit solve`; or narrow the intervals with more problems.",
        )

    def _changes(
        self, measure: Measure, sign: int, rivals: Sequence[_Comparison] = ("minus_plain", "minus_random")
    ) -> list[str]:
        """Where it differs this way from each rival, allowing for how many interventions and measures there are."""
        looks = len(self.results["effects"]) * (1 if measure == "accuracy" else len(_UNITS))
        return [
            _effect_name(each)
            for each in self.results["effects"]
            if all(Interval.read(each[rival][measure]).sign(among=looks) == sign for rival in rivals)
        ]

    def tables(self) -> Tables:
        effects = [measurement(self.results["plain"], intervention=None, strength=0.0, of="plain")]
        for each in self.results["effects"]:
            for name in ("steered", "random", "minus_plain", "minus_random", "random_minus_plain"):
                effects.append(
                    measurement(each[name], intervention=each["intervention"], strength=each["strength"], of=name)
                )
        return {"effects": effects}

    def figures(self) -> Figures:
        return {"steering": partial(_plot, self.results) if self.results["effects"] else None}

    def level_rows(self) -> Rows:
        rows: Rows = [
            ["intervention", "direction", *_NAMES.values()],
            ["plain", "-", *_cells(self.results["plain"]).values()],
        ]
        for each in self.results["effects"]:
            rows.append([_effect_name(each), "probe", *_cells(each["steered"]).values()])
            rows.append([_effect_name(each), "random", *_cells(each["random"]).values()])
        return rows

    def difference_rows(self) -> Rows:
        rows: Rows = [["intervention", "paired difference", *_NAMES.values()]]
        for each, (key, name) in product(self.results["effects"], _COMPARISONS.items()):
            rows.append([_effect_name(each), name, *_cells(each[key], "+").values()])
        return rows

    def direction(self) -> str:
        """What it points towards."""
        label: Any = self.results["label"]
        if not label:
            return "right answers"
        if label.get("kind") == "number":
            return f"a higher {label['column']}"
        return f"{label['column']} being {self.results.get('class_name') or ' or '.join(label['positive'])}"

    def shift_sentence(self) -> str:
        label: Any = self.results["label"] or {}
        output = "prediction" if label.get("kind") == "number" else "log-odds"
        effects, unit = self.results["effects"], self.results["unit"]
        shifts = [each["log_odds"] / each["strength"] for each in effects if each["log_odds"] is not None]
        moves = f", which raises the probe's own {output} by {shifts[0]:.3g}" if shifts else ""
        return f"Strength 1 adds a vector of length {unit:.3g}, that of the mean activation in training{moves}."


def _effect_name(effect: Effect) -> str:
    return f"add {effect['strength']:+g}" if effect["intervention"] == "add" else f"ablate {effect['strength']:g}"


def _cells(metrics: Metrics, sign: str = "") -> dict[Measure, str]:
    specs = {name: sign + (".0f" if name == "tokens" else ".2f") for name in _NAMES}
    return {name: with_unjudged(bracketed(Interval.read(metrics[name]), specs[name]), metrics[name]) for name in _NAMES}


def _plot(results: SteerResults) -> np.ndarray:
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
                points = [(each["strength"] + aside, Interval.read(each[key][measure])) for each in effects]
                error_line(panel, sorted([(0, Interval(0)), *points], key=lambda p: p[0]), colour, marker, label=label)
        column[-1].set(xticks=strengths, xlabel="strength added" if kind == "add" else "share ablated")
    for name, panel in zip(_UNITS.values(), axes[:, 0], strict=True):
        panel.set_ylabel(f"change in\n{name}")
    legend_below(axes)
    return axes
