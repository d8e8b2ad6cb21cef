"""The options of the reasoning loop, and those of `solve` with the loop as one more strategy."""

from probekit.core.errors import ProbekitError
from probekit.core.options import Options, option
from probekit.core.vocabulary import LOOP, STRATEGIES
from probekit.inference.solving.options import SolveOptions

LOOP_RESPONSES = 32
ABLATIONS = ("no-planning", "no-monitor", "no-strategy")


class LoopOptions(Options):
    passes: int = option(
        "the loop accepts a solution once its verifier has passed it this many times in a row", 5, least=1
    )
    failures: int = option("the loop gives up after this many failures in a row", 10, least=1)
    token_budget: int | None = option(
        f"the loop's tokens for one problem; by default {LOOP_RESPONSES} longest responses", None, least=1
    )


class SolveOrLoopOptions(SolveOptions):
    """Answer problems by a vote among samples or by the reasoning loop, and show what each strategy costs."""

    strategy: str = option(
        "how the answer is chosen: by the most samples (majority), by the probe's highest score (best-of-n), by the "
        "sum of its scores (probe-weighted), by the sum of token confidence among all samples (confidence-weighted) "
        "or among the most confident (confidence-filtered), or by a loop that plans, verifies and corrects",
        "majority",
        choices=(*STRATEGIES, LOOP),
    )
    ablations: tuple[str, ...] = option(
        "variants to run beside the loop: with no plan, with no verifier (no-monitor), or with a corrector that must "
        "keep the approach (no-strategy)",
        (),
        choices=ABLATIONS,
    )
    trust: float = option(
        "with --probe, the loop accepts a solution of this score or more unverified; --risk calibrates a score instead",
        0.9,
        share=True,
    )
    loop: LoopOptions

    @property
    def constrains_replies(self) -> bool:
        return self.strategy == LOOP

    def check(self) -> None:
        if self.strategy == LOOP and self.stop:
            raise ProbekitError("The loop stops by its own verifier, or when --probe trusts a solution. Drop --stop.")
        if self.strategy == LOOP and self.risk and not self.probe:
            raise ProbekitError("In the loop, --risk is that a probe trusts a wrong solution. Give --probe DIR/probe.")
        if self.strategy == LOOP and any(self.sampling.reply.keywords().values()):
            raise ProbekitError("The loop's turns have forms of their own. Drop --prefill and --stop-at.")
        if self.strategy != LOOP and (self.ablations or self.loop.token_budget):
            raise ProbekitError("--ablations and --token-budget need --strategy loop.")
        super().check()
