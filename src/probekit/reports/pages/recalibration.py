"""The pages of `recalibrate`."""

from typing import Any

from probekit.core.stats.intervals import Interval
from probekit.probes.heads.exit import Guarantee
from probekit.probes.recalibration import RecalibrationResults
from probekit.reports.page import Finding, Page, Tables, measurement
from probekit.reports.pages.exit import by_prompts, risk_held, saving
from probekit.reports.wording import bracketed, counted

_LOSS = ".3f"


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
        if Interval.read(constant, "more_loss").sign() <= 0:
            details.append(
                f"Giving every trace the share of positives has a log loss of {constant['log_loss']:{_LOSS}}, which "
                "the probe does not clearly beat here. If it ranks badly too, train a new one."
            )
        headline, step = {
            1: ("Recalibrating helped", "give its `probe` folder as `--probe`."),
            -1: ("Recalibrating made the probe worse", "keep the probe that you had."),
            0: ("Recalibrating made no clear difference", "keep the probe that you had, or label more problems."),
        }[gain.sign()]
        return Finding(f"{headline} on held-out labels", [*details, *results["notes"]], step)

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
        return Finding(headline, [*details, *self.results["notes"]], step)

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
