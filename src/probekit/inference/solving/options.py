"""The options of `solve`."""

from pathlib import Path
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.core.options import option, same_as
from probekit.core.vocabulary import PROBE_STRATEGIES, STRATEGIES
from probekit.data.memory import MemoryTable
from probekit.engines.options import EngineOptions, ServerOptions
from probekit.inference.monitoring.options import require_own_engine, transfer_option
from probekit.inference.options import ProblemOptions
from probekit.models.extraction.options import SignalOptions
from probekit.probes.options import PROBE_HELP, require_chances


class SolveOptions(ProblemOptions):
    """Answer problems by a vote among samples, and show what each strategy costs."""

    strategy: str = option("how the answer is chosen", "majority", choices=STRATEGIES)
    probe: Path | Any | None = option(PROBE_HELP, None)
    transfer: bool = transfer_option()
    samples: int = option("the most responses for each problem", 8, least=1)
    batch_size: int | None = option("responses sampled at once; by default, as many as fit", None, least=1)
    stop: str | None = option(
        "a rule that saves tokens or errors: abandon ends a sample whose running score falls too low; settle draws no "
        "more once an answer is far enough ahead; abstain withholds an answer with too little support. Those need "
        "--risk. think closes the thinking once an exit probe says that the answer has settled",
        None,
        choices=("abandon", "settle", "think", "abstain"),
    )
    risk: float | None = option(
        "the tolerated chance, such as 0.05, that stopping loses a right answer, or for abstain and the loop that "
        "an accepted answer is wrong; without --stop, each rule is replayed on the full samples",
        None,
    )
    delta: float = option(
        "the tolerated chance that the calibration misleads, so that the true risk is above --risk", 0.1
    )
    calibration: str | MemoryTable | None = option(
        "a set of problems that fixes the rule's threshold; by default half of the problems, which then are not "
        "answered",
        None,
    )
    confidence_measure: str = option(
        "a response's confidence, from the mean token confidence in each of its windows: the lowest, the mean of the "
        "lowest tenth, or the last; or the mean over all its tokens",
        "lowest",
        choices=("lowest", "bottom-tenth", "tail", "mean"),
    )
    confidence_window: int = option("tokens in each window of --confidence-measure", 2048, least=1)
    keep: float = option("the most confident share of answers that confidence-filtered lets vote", 0.5, share=True)
    view: int = option(
        "traces to explain token by token in the report; each costs one run of Integrated Gradients", 2, least=0
    )
    ig_target: str = option(
        "the tokens whose log-probability Integrated Gradients explains, for --view",
        "answer",
        choices=("first", "answer"),
    )
    ig_steps: int = same_as(SignalOptions, "ig_steps")
    remote: ServerOptions
    vllm: EngineOptions

    @property
    def constrains_replies(self) -> bool:
        """Whether --constrain has a use beside a judge."""
        return False

    def check(self) -> None:
        self.grading.check_constrain(self.constrains_replies)
        self.vllm.require_no_server(self.remote)
        require_own_engine(self.stop, self.remote)
        require_chances(self.risk, self.delta)
        if self.stop == "think":
            return self._check_think()
        if self.risk is None and (self.stop or self.calibration):
            raise ProbekitError("--stop and --calibration need the risk that you tolerate, such as --risk 0.05.")
        if not self.probe and (self.strategy in PROBE_STRATEGIES or self.stop == "abandon"):
            needy = self.strategy if self.strategy in PROBE_STRATEGIES else self.stop
            raise ProbekitError(f"{needy} needs a trained probe. Give --probe DIR/probe.")

    def _check_think(self) -> None:
        if not self.probe or self.calibration:
            raise ProbekitError(
                "--stop think takes an exit probe, which has its own threshold and needs no --calibration. Train one "
                "with `probekit run --early-exit`, and give --probe DIR/exit-probe."
            )
        if self.strategy in PROBE_STRATEGIES:
            raise ProbekitError(
                f"An exit probe does not predict correctness, so it cannot weigh {self.strategy}. Use majority."
            )
