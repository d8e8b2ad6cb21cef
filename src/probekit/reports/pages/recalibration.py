"""The pages of `recalibrate`."""

from typing import Any

from probekit.core.stats.intervals import Interval
from probekit.probes.heads.exit import Guarantee
from probekit.probes.recalibration import RecalibrationResults
from probekit.reports.page import Finding, Page, Tables, measurement
from probekit.reports.pages.exit import by_prompts, risk_held, saving
from probekit.reports.wording import Rows, bracketed, counted, number

_LOSS = ".3f"
_ROWS = {"before": "as it was", "after": "recalibrated", "base_rate": "one score for every trace"}


class RecalibrationPage(Page[RecalibrationResults]):
    def finding(self) -> Finding:
        results, (before, after, constant) = self.results, self.results["rows"]
        gain, auc = Interval.read(before, "more_loss"), Interval.read(results["ranking"], "auc")
        details = [
            f"Each of {results['problems']:,} problems, with {counted(results['traces'], 'trace')} in all, was scored "
            f"by a recalibration on the others. The log loss went from {before['log_loss']:{_LOSS}} to "
            f"{after['log_loss']:{_LOSS}}, a gain of {bracketed(gain, '+' + _LOSS)}.",
            f"Before, {_over_half(before)}. Now, {_over_half(after)}.",
            f"The order of the traces is the same, with an AUC of {bracketed(auc)}.",
        ]
        is_useful = Interval.read(constant, "more_loss").sign() > 0
        if not is_useful:
            details.append(
                f"Giving every trace the same score has a log loss of {constant['log_loss']:{_LOSS}}, which the "
                "recalibrated probe does not clearly beat."
            )
        headline, step = {
            1: ("Recalibrating helped", "give its `probe` folder as `--probe`."),
            -1: ("Recalibrating made the probe worse", "keep the probe that you had."),
            0: ("Recalibrating made no clear difference", "keep the probe that you had, or label more problems."),
        }[gain.sign()]
        headline += " on held-out labels"
        if not is_useful and auc.ci and auc.sign(about=0.5) <= 0:
            headline += ", but the probe is not clearly better than chance on them"
            step = "train a new probe, with traces like these among its own."
        return Finding(headline, [*details, *results["notes"]], step)

    def main_rows(self) -> Rows:
        rows: Rows = [["probe", "log loss", "Brier score", "ECE", "log loss, minus the recalibrated one's"]]
        for row in self.results["rows"]:
            losses = (bracketed(Interval.read(row, name), _LOSS) for name in ("log_loss", "brier"))
            gap = "-" if row["name"] == "after" else bracketed(Interval.read(row, "more_loss"), "+" + _LOSS)
            rows.append([_ROWS[row["name"]], *losses, number(row["ece"], _LOSS), gap])
        return rows

    def tables(self) -> Tables:
        return {"scores": [measurement(row, "ece", scores=row["name"]) for row in self.results["rows"]]}


class ThresholdPage(Page[RecalibrationResults]):
    def finding(self) -> Finding:
        stored: Any = self.results["guarantee"]
        guarantee, (before, after) = Guarantee(**stored), self.results["rows"]
        if guarantee.threshold is None:
            headline = f"No threshold of the exit probe keeps to {guarantee} on these problems"
            return Finding(headline, self.results["notes"], "give more problems, or train an exit probe on these.")
        details = [
            f"Each of {guarantee.trials:,} problems was stopped by a threshold from the others. The risk was "
            f"{bracketed(Interval.read(after, 'risk'))}.",
            f"The old threshold saves {saving(before)}. {risk_held(before, guarantee)}",
            by_prompts(self.results["recalibrations"], guarantee),
        ]
        headline = f"The recalibrated exit probe saves {saving(after)} of the thinking, at {guarantee}"
        step = "give its `exit-probe` folder as `--probe`, with `--stop think`."
        if Interval.read(after, "saved").sign() <= 0:
            headline = f"The recalibrated exit probe does not clearly save any thinking, at {guarantee}"
            step = "allow a larger `--risk`, or train an exit probe on these problems."
        return Finding(headline, [*details, *self.results["notes"]], step)

    def main_rows(self) -> Rows:
        rows: Rows = [["exit probe", "threshold", "thinking saved", "risk", "answers kept"]]
        for row in self.results["rows"]:
            threshold = "none" if row["threshold"] is None else number(row["threshold"], ".4g")
            shares = (bracketed(Interval.read(row, name)) for name in ("risk", "agreement"))
            rows.append([_ROWS[row["name"]], threshold, saving(row), *shares])
        return rows

    def tables(self) -> Tables:
        return {
            "thresholds": [
                measurement(row, rule=row["name"], threshold=row["threshold"]) for row in self.results["rows"]
            ],
            "recalibrations": [measurement(row, prompts=row["prompts"]) for row in self.results["recalibrations"]],
        }


def _over_half(row: dict[str, Any]) -> str:
    count = row["over_half"]
    return (
        f"{count:,} scored over 0.5, and {row['positive_over_half']:,} of those were positive"
        if count
        else "none scored over 0.5"
    )
