"""The options of the commands that put a probe to work."""

from dataclasses import dataclass
from pathlib import Path

from probekit.commands.options.groups import (
    PROBE,
    SET,
    WithGrader,
    WithLoadedModel,
    WithLoop,
    WithQuestions,
    WithReplay,
    WithServer,
    WithThinking,
    WithTraces,
    require_share,
)
from probekit.commands.schema import option
from probekit.core.errors import ProbekitError
from probekit.core.vocabulary import ABLATIONS, LOOP, PROBE_STRATEGIES, STRATEGIES

_AS_TRAINED = "; by default as in the probe's traces, or"
_FOR_OWN_SAMPLING = (
    "thinking",
    "server",
    "seed",
    "max_new_tokens",
    "temperature",
    "top_p",
    "top_k",
    "system",
    "prompt_template",
)


@dataclass(frozen=True, kw_only=True)
class WatchOptions(WithThinking, WithQuestions, WithLoadedModel):
    seed: int | None = option(f"seed of every random choice{_AS_TRAINED} 0", None, least=0)
    max_new_tokens: int | None = option(f"the longest response{_AS_TRAINED} 16384", None, least=1)
    temperature: float | None = option(f"0 is greedy{_AS_TRAINED} 1", None, least=0)
    top_p: float | None = option(f"sample from the likeliest tokens that reach this probability{_AS_TRAINED} 1", None)
    top_k: int | None = option(f"sample from this many likeliest tokens{_AS_TRAINED} all", None, least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share("--top-p", self.top_p)


@dataclass(frozen=True, kw_only=True)
class MonitorOptions(WithServer, WatchOptions):
    """Stream an answer with the running probability that it will be right."""

    probe: Path = option(PROBE)
    prompt: str | None = option("the question", None)
    prompts: str | None = option(f"several questions: a .txt file with one on each line, or {SET}", None)
    samples: int = option("responses for each question", 1, least=1)
    batch_size: int = option("responses sampled at once", 1, least=1)
    on_event: object | None = option("a function that is given each token and trace", None, python_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is not None and (self.prompts is not None or not self.prompt.strip()):
            raise ProbekitError("Give either --prompt with a question, or --prompts with a file.")
        if self.prompt is None and self.prompts is None:
            if isinstance(self.model, str):
                raise ProbekitError("Give --prompt with a question, or --prompts with a file.")
            if given := [name for name in _FOR_OWN_SAMPLING if getattr(self, name) is not None]:
                raise ProbekitError(f"Without a prompt, your own model.generate does the sampling. Drop {given[0]}.")
        if self.server and self.batch_size > 1:
            raise ProbekitError("With --server, responses are followed one at a time. Leave --batch-size out.")
        if self.on_event is not None and not callable(self.on_event):
            raise ProbekitError("on_event must be a function of one event.")


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(WithReplay, WithTraces):
    """Add a probe's probability of being right to each trace."""

    probe: Path = option(PROBE)
    out: Path = option("the JSONL file of scored traces")


@dataclass(frozen=True, kw_only=True)
class SolveOptions(WithLoop, WithServer, WithGrader, WatchOptions):
    """Answer problems by a vote among samples or by the reasoning loop, and show what each strategy costs."""

    problems: str = option(SET, positional=True)
    out: Path = option("the folder for samples, answers and the report")
    strategy: str = option("how the answer is chosen", "majority", choices=(*STRATEGIES, LOOP))
    probe: Path | None = option(PROBE, None)
    samples: int = option("the most responses for each problem", 8, least=1)
    batch_size: int | None = option("responses sampled at once; by default, as many as fit", None, least=1)
    stop: str | None = option("a rule that stops early", None, choices=("abandon", "settle", "think", "abstain"))
    risk: float | None = option("the tolerated risk of stopping; without --stop, the rules are only replayed", None)
    delta: float = option("the chance that the calibration misleads", 0.1)
    calibration: str | None = option("a set that fixes the threshold; by default half of the problems", None)
    confidence_measure: str = option(
        "a response's confidence, from its windows", "lowest", choices=("lowest", "bottom-tenth", "tail", "mean")
    )
    confidence_window: int = option("tokens in such a window", 2048, least=1)
    keep: float = option("the most confident share of answers that confidence-filtered lets vote", 0.5)
    view: int = option("traces in the report's viewer; each costs one attribution", 2, least=0)
    ig_target: str = option("the span whose log-probability IG explains", "answer", choices=("first", "answer"))
    ig_steps: int = option("points on IG's path", 32, least=2)
    ablations: tuple[str, ...] = option("variants to run beside the loop", (), choices=ABLATIONS)
    trust: float = option("with --probe, the loop accepts a solution of this score or more unverified", 0.9)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share("--trust", self.trust)
        if self.strategy == LOOP and (self.stop or self.risk):
            raise ProbekitError(
                "The loop stops by its own verifier, or by --probe and --trust. Drop --stop and --risk."
            )
        if self.strategy != LOOP and (self.ablations or self.token_budget or self.server):
            raise ProbekitError(
                "--ablations, --token-budget and --server need --strategy loop. "
                "For plain samples from a server, use `probekit generate`."
            )
        require_share("--keep", self.keep)
        for name, value in (("--risk", self.risk), ("--delta", self.delta)):
            if value is not None and not 0 < value < 1:
                raise ProbekitError(f"{name} must lie between 0 and 1, such as 0.1, not {value}.")
        if self.risk is None and (self.stop or self.calibration):
            raise ProbekitError("--stop and --calibration need the risk that you tolerate, such as --risk 0.05.")
        if not self.probe and (self.strategy in PROBE_STRATEGIES or self.stop in ("abandon", "think")):
            needy = self.strategy if self.strategy in PROBE_STRATEGIES else self.stop
            raise ProbekitError(f"{needy} needs a trained probe. Give --probe DIR/probe.")
