"""The options for training and choosing a probe."""

from pathlib import Path
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.core.options import Options, option, same_as, seed_option
from probekit.data.memory import MemoryTable
from probekit.models.options import ModelOptions

LOGISTIC = "logistic"
PROBE_HELP = "a trained probe, such as DIR/probe or DIR/stacked-probe"


class StudyOptions(Options):
    select: str = option(
        "the AUC that chooses the probe; auto is within-problem if 20 problems have both outcomes",
        "auto",
        choices=("auto", "pooled", "within-problem"),
    )
    cut_off: str = option("what to do with traces that were cut off", "exclude", choices=("exclude", "wrong"))
    labels: Path | MemoryTable | None = option(
        "a file of your own labels by trace id, to probe in place of correctness", None
    )
    label_column: str | None = option(
        "the column of labels in that file, or else in the traces; numbers are regressed", None
    )
    positive: tuple[str, ...] | None = option(
        "the classes that count as positive, unless they are true and false", None
    )
    scores: tuple[Path | MemoryTable, ...] = option("files of your own scores by trace id, as further baselines", ())
    score_column: tuple[str, ...] | None = option("their columns of scores; by default score", None)
    method: str = option(
        "the probe: logistic regression, or the difference between the classes' means",
        LOGISTIC,
        choices=(LOGISTIC, "mass-mean"),
    )
    cross: bool = option("also train on each store alone, and test on each", False)
    classifier: Any = option("a scikit-learn classifier to fit in place of ours", None)
    seed: int = seed_option()
    device: str = same_as(ModelOptions, "device")

    def check(self) -> None:
        if self.classifier is not None and self.method != LOGISTIC:
            raise ProbekitError("A classifier takes the place of the probe's method. Leave one of them out.")
        if self.score_column and not self.scores:
            raise ProbekitError("--score-column needs --scores, the file that holds it. That may be your traces.")
