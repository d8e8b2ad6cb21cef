"""The options that choose a grader."""

from typing import Any

from probekit.core.errors import ProbekitError
from probekit.core.options import Options, option

GRADERS = ("auto", "math", "choice", "exact")
JUDGE = "judge"


class JudgeOptions(Options):
    judge: str | None = option(
        "a second model, as a Hub id or a folder. It labels the answers that the grader cannot judge, and in `eval` "
        "and `train` it also scores, observes or rewrites. Its labels are marked as a model's",
        None,
    )
    judge_server: str | None = option(
        "an OpenAI-style server that runs the judge; its key comes from PROBEKIT_JUDGE_API_KEY", None
    )
    judge_server_model: str | None = option("the judge's name on its server, if that is not --judge", None)
    constrain: bool = option(
        "after a judge, a test of `eval` or a role of the loop has reasoned freely, make its label, verdict, plan or "
        "answer take the form that was asked for; a judge gets no verdict that it would hardly say",
        False,
    )

    def check(self) -> None:
        if (self.judge_server and not self.judge) or (self.judge_server_model and not self.judge_server):
            raise ProbekitError("--judge-server needs --judge, and --judge-server-model needs both.")

    @property
    def names(self) -> tuple[str | None, str | None, str | None]:
        return self.judge, self.judge_server, self.judge_server_model


class GraderOptions(Options):
    grader: str | Any = option(
        "how an answer is compared with the reference: math reads numbers, dates, lists, words and formulas; choice "
        "reads letters; exact compares text, ignoring case and spacing; auto is choice for a multiple-choice "
        "question, and else math; judge asks the model in --judge. Your own is file.py:function or module:function, "
        "which takes a trace as a dict and returns true, false or null",
        "auto",
    )
    tolerance: float | None = option(
        "numbers within this relative distance are equal, such as 0.01 for 1%", None, least=0
    )
    judging: JudgeOptions = JudgeOptions()

    def check(self) -> None:
        grader = self.grader
        if not (callable(grader) or (isinstance(grader, str) and (grader in (*GRADERS, JUDGE) or ":" in grader))):
            raise ProbekitError(
                f"--grader has no choice {grader!r}. Pick from: {', '.join(GRADERS)}, {JUDGE}, or file.py:function."
            )
        if grader == JUDGE and not self.judging.judge:
            raise ProbekitError(f"--grader {JUDGE} needs a model. Name one with --judge.")
        if self.tolerance is not None and grader not in ("auto", "math"):
            raise ProbekitError("--tolerance is for the graders auto and math, which compare numbers. Leave it out.")
        if (self.tolerance or 0) >= 1:
            raise ProbekitError(f"--tolerance is a share, such as 0.01 for 1%, and not {self.tolerance:g}.")

    def check_constrain(self, constrains_replies: bool = False) -> None:
        """Without a judge, `--constrain` does nothing unless the command constrains other replies."""
        if self.judging.constrain and not (self.judging.judge or constrains_replies):
            raise ProbekitError("--constrain is for a judge, for `eval`, and for the loop. Leave it out here.")
