"""The options for training and choosing a probe."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.core.options import Address, Options, option, same_as, seed_option
from probekit.core.vocabulary import COMBINED_RULE, PROBE_RULE, UNIT_POOLS
from probekit.data.memory import MemoryTable
from probekit.models.options import ModelOptions

LOGISTIC, MASS_MEAN, ATTENTION = "logistic", "mass-mean", "attention"
WINDOW = 16
PROBE_HELP = (
    "a trained probe, such as DIR/probe or DIR/stacked-probe; its URL, such as hf://OWNER/NAME; or one that comes with "
    "probekit, such as smollm3-first-error"
)


class StudyOptions(Options):
    unit: str = option(
        "what carries a label. For step, --label-column holds the first wrong step (from 0; -1 or null for none), or a "
        "list in which false, 0 or -1 marks a wrong one. For token, it holds quoted spans, or [start, end] characters",
        "trace",
        choices=("trace", *UNIT_POOLS),
    )
    select: str = option(
        "the AUC that chooses the probe: pooled compares all right traces with all wrong ones, and within-problem "
        "only samples of one problem; auto is within-problem if 20 problems have both outcomes",
        "auto",
        choices=("auto", "pooled", "within-problem"),
    )
    cut_off: str = option(
        "whether traces that were cut off are left out, or count as wrong", "exclude", choices=("exclude", "wrong")
    )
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
    score_column: tuple[str, ...] | None = option("the columns of scores in --scores; by default score", None)
    p_true: bool = option(
        "add a baseline: ask the stores' model whether each response is right, and take its probability of True", False
    )
    control_embedding: str | None = option(
        "add a baseline: a probe on this sentence embedding of the question and the response, as a Hub id or a folder",
        None,
    )
    control_model: str | None = option(
        "add a baseline: the same kind of probe on this other model's activations of the same questions and responses",
        None,
    )
    control_stores: tuple[Address, ...] | None = option(
        "in place of --control-model, stores that you have extracted from the same traces with another model", None
    )
    method: str = option(
        "the probe: logistic regression; the difference between the classes' means; or attention, which learns which "
        "tokens to read, from stores extracted with --pool tokens",
        LOGISTIC,
        choices=(LOGISTIC, MASS_MEAN, ATTENTION),
    )
    attention_window: int = option(
        "with --method attention, the tokens in each rolling window, of which the highest counts; 0 for one window "
        "over the whole response",
        WINDOW,
        least=0,
    )
    cross: bool = option("also train on each store alone, and test on each", False)
    classifier: Any = option("a scikit-learn classifier to fit in place of ours", None)
    seed: int = seed_option()
    device: str = same_as(ModelOptions, "device")

    def check(self) -> None:
        if self.classifier is not None and self.method != LOGISTIC:
            raise ProbekitError("A classifier takes the place of the probe's method. Leave one of them out.")
        if self.attention_window != WINDOW and self.method != ATTENTION:
            raise ProbekitError("--attention-window is for --method attention. Add that, or leave it out.")
        if self.control_model and self.control_stores:
            raise ProbekitError("--control-stores takes the place of --control-model. Leave one of them out.")
        if self.score_column and not self.scores:
            raise ProbekitError("--score-column needs --scores, the file that holds it. That may be your traces.")
        if self.unit != "trace" and self.method == ATTENTION:
            raise ProbekitError("--method attention scores whole traces. Leave it out, or leave --unit out.")
        self.require_unused(self, but=("unit", "labels", "label_column", "positive", "method", "seed", "device"))

    def require_unused(self, *groups: Options, but: Collection[str] = (), **others: object) -> None:
        """With labels on steps or tokens, these groups must have their defaults, and the `others` be None."""
        given = [name for name, value in others.items() if value is not None] + not_default(*groups, but=but)
        if self.unit != "trace" and given:
            raise ProbekitError(
                f"--unit {self.unit} learns from labels on the responses that it is given, and has no use for "
                f"--{given[0].replace('_', '-')}. Leave one of them out."
            )


def not_default(*groups: Options, but: Collection[str] = ()) -> list[str]:
    given = ((name, value, group.flat_fields()[name]) for group in groups for name, value in group.keywords().items())
    return [name for name, value, item in given if name not in but and value != item.default]


class ExitOptions(Options):
    early_exit: bool = option("train a probe that tells when to stop thinking, and not one of correctness", False)
    risk: float = option(
        "with --early-exit, the tolerated chance that stopping changes or loses an answer; the defaults need at least "
        "92 problems",
        0.05,
    )
    delta: float = option(
        "with --early-exit, the tolerated chance that the calibration misleads, so that the true risk is above --risk",
        0.1,
    )
    exit_rule: str = option(
        "with --early-exit, whether the saved probe first checks the confidence of a forced answer, or stops by its "
        "score alone",
        COMBINED_RULE,
        choices=(COMBINED_RULE, PROBE_RULE),
    )

    def check(self) -> None:
        require_chances(self.risk, self.delta)
        if not self.early_exit and not_default(self):
            raise ProbekitError(
                "--risk, --delta and --exit-rule are for an exit probe. Add --early-exit, or leave them out."
            )

    def require_plain(self, study: StudyOptions, **others: object) -> None:
        """`others` are further options that have no use in a study of early exits."""
        usual = StudyOptions().keywords() | {name: getattr(study, name) for name in ("method", "seed", "device")}
        usual |= {"method": LOGISTIC} if study.method == ATTENTION else {}
        given = [name for name, value in (study.keywords() | others).items() if value != usual.get(name)]
        if self.early_exit and given:
            raise ProbekitError(
                f"--early-exit learns from forced answers, and has no use for --{given[0].replace('_', '-')}. "
                "Leave one of them out."
            )


def require_chances(risk: float | None, delta: float | None) -> None:
    for name, value in (("--risk", risk), ("--delta", delta)):
        if value is not None and not 0 < value < 1:
            raise ProbekitError(f"{name} must lie between 0 and 1, such as 0.1, not {value}.")
