"""The options of `grade`, `probe`, `run` and `demo`."""

from collections.abc import Sequence
from dataclasses import field
from pathlib import Path
from typing import Any

from probekit.core.errors import ProbekitError
from probekit.core.options import Address, Options, option, same_as, seed_option
from probekit.core.vocabulary import VECTOR_POOLS
from probekit.data.grading.options import GraderOptions
from probekit.data.memory import MemoryTable
from probekit.data.options import SET, SetOptions, TraceOptions
from probekit.engines.options import (
    EngineOptions,
    GenerateOptions,
    ReplyOptions,
    SamplingOptions,
    ServerOptions,
    ThinkingOptions,
)
from probekit.inference.monitoring.options import ProbeSamplingOptions, require_own_engine, stop_option, transfer_option
from probekit.models.extraction.options import ReplayOptions, SignalOptions
from probekit.models.options import ModelOptions
from probekit.models.runtime.options import RayOptions
from probekit.probes.analysis.options import PatternOptions
from probekit.probes.options import ATTENTION, ExitOptions, StudyOptions, not_default, require_chances
from probekit.reports.options import ReportOptions


class _GivenSampling(Options):
    """As the last base, its fields come first, so the help and defaults that are shown are those of plain sampling."""

    given: ProbeSamplingOptions = field(compare=False)


class GenerateOrStopOptions(GenerateOptions, _GivenSampling):
    """Sample responses to a set of problems."""

    probe: Path | Any | None = option(
        "with --stop think, an exit probe, such as DIR/exit-probe. The prompt, the seed and the sampling options then "
        "default to those of its training traces",
        None,
    )
    stop: str | None = stop_option()
    transfer: bool = transfer_option()

    def check(self) -> None:
        super().check()
        require_own_engine(self.stop, self.remote)
        if (self.probe is None) != (self.stop is None) or (self.transfer and not self.stop):
            raise ProbekitError(
                "`generate` takes a probe only to stop thinking. Give both --probe DIR/exit-probe and --stop think, or "
                "add scores afterwards with `probekit score`."
            )


class GradeOptions(Options):
    """Label each trace right or wrong."""

    source: TraceOptions
    out: Path = option("the JSONL file of labelled traces")
    grading: GraderOptions
    device: str = same_as(ModelOptions, "device")
    dtype: str = same_as(ModelOptions, "dtype")
    templates: Path | None = same_as(ThinkingOptions, "templates")

    def check(self) -> None:
        self.grading.check_constrain()


class ProbeOptions(Options):
    """Train a probe on each signal, layer and pool, and test the best against baselines."""

    stores: tuple[Address, ...] = option("the stores to train on, as `extract` wrote them", positional=True)
    out: Path = option("the folder for results and the probe")
    test: tuple[Address, ...] = option("stores to test on, out of distribution", ())
    signals: tuple[str, ...] | None = option("signals to probe; by default all stored", None)
    layers: tuple[int, ...] | None = option("layers to probe; by default all stored", None)
    pool: tuple[str, ...] | None = option(
        "pools to probe; by default all stored", None, choices=(*VECTOR_POOLS, "tokens")
    )
    model: str | Any | None = option(
        "the stores' model, to colour the report's traces token by token and to show the logit lens", None
    )
    tokenizer: Any = same_as(ModelOptions, "tokenizer")
    transfer: bool = option("allow stores of different models", False)
    study: StudyOptions
    exit: ExitOptions
    patterns: PatternOptions

    def check(self) -> None:
        self.exit.require_plain(self.study, pool=self.pool, model=self.model)
        self.study.require_unused(self.patterns, pool=self.pool, model=self.model)
        if self.pool and (set(self.pool) != {"tokens"} if self.study.method == ATTENTION else "tokens" in self.pool):
            raise ProbekitError("--method attention reads the pool tokens, and no other method does. Drop --pool.")


class RecalibrateOptions(Options):
    """Calibrate a saved probe again, on a few new traces."""

    stores: tuple[Address, ...] = option(
        "stores of new traces, extracted with the probe's signals, layers and pools; for an exit probe, with "
        "--pool steps --force-answers",
        positional=True,
    )
    probe: Path | Any = option("the probe, such as DIR/stacked-probe or DIR/exit-probe; it is left as it is")
    out: Path = option("the folder for results and the new probe")
    labels: Path | MemoryTable | None = option(
        "a file of labels by trace id, for all of the traces or some; by default the stores' own", None
    )
    label_column: str | None = option("their column, in that file or else in the traces; by default the probe's", None)
    positive: tuple[str, ...] | None = same_as(StudyOptions, "positive")
    cut_off: str = same_as(StudyOptions, "cut_off")
    risk: float | None = option("for an exit probe, the tolerated risk; by default its own", None)
    delta: float | None = option("for an exit probe, the chance that calibration misleads; by default its own", None)
    transfer: bool = option("allow stores of another model than the probe's", False)
    seed: int = seed_option()

    def check(self) -> None:
        require_chances(self.risk, self.delta)


class RunOptions(Options):
    """Generate, grade, extract, probe and report, resuming where an earlier run stopped."""

    train: tuple[str | MemoryTable, ...] = option(f"the sets to train on: each is {SET}")
    test: tuple[str | MemoryTable, ...] = option("sets to test on, out of distribution", ())
    out: Path = option("the folder for every stage's output")
    response_column: str | None = option(
        "the column of labelled responses or whole chats, to probe those and sample nothing; with --unit step or "
        "token, the usual names need no option",
        None,
    )
    tools_as_text: bool = same_as(TraceOptions, "tools_as_text")
    sets: SetOptions
    loading: ModelOptions
    sampling: SamplingOptions
    reply: ReplyOptions
    remote: ServerOptions
    vllm: EngineOptions
    ray: RayOptions
    grading: GraderOptions
    capture: SignalOptions
    replay: ReplayOptions
    study: StudyOptions
    exit: ExitOptions
    patterns: PatternOptions
    skip_embeddings: bool = same_as(ReportOptions, "skip_embeddings")

    def check(self) -> None:
        self.grading.check_constrain()
        self.vllm.require_no_server(self.remote)
        self.exit.require_plain(self.study)
        unsampled = (self.sampling, self.reply, self.remote, self.vllm, self.grading)
        shared = ("seed", "system", "prompt_template", "thinking_tags")
        self.study.require_unused(*unsampled, self.patterns, but=shared)
        if self.response_column and (given := not_default(*unsampled, self.exit, but=shared)):
            flag = given[0].replace("_", "-")
            raise ProbekitError(
                f"With --response-column nothing is sampled or graded, so --{flag} has no use. Drop it."
            )
        if self.tools_as_text and self.study.unit == "trace" and not self.response_column:
            raise ProbekitError(
                "--tools-as-text is for chats that you bring. Name their column with --response-column."
            )
        adds_its_pool = self.study.method == ATTENTION or self.exit.early_exit or self.study.unit != "trace"
        if set(self.capture.pool).isdisjoint(VECTOR_POOLS) and not adds_its_pool:
            raise ProbekitError("A probe needs one vector for each trace. Add a pool such as mean to --pool.")
        if both := set(self.train) & set(self.test):
            raise ProbekitError(f"{both.pop()} is in both --train and --test. Test on other problems.")

    def probing(self, stores: Sequence[Path]) -> ProbeOptions:
        """For the store of each set in turn. Those may hold more than this call asks for."""
        is_pooled = not (self.exit.early_exit or self.study.method == ATTENTION) and self.study.unit == "trace"
        return ProbeOptions(
            stores=tuple(map(Address, stores[: len(self.train)])),
            test=tuple(map(Address, stores[len(self.train) :])),
            out=self.out,
            signals=self.capture.signals,
            layers=self.capture.layers,
            pool=tuple(pool for pool in self.capture.pool if pool in VECTOR_POOLS) if is_pooled else None,
            study=self.study,
            exit=self.exit,
            patterns=self.patterns,
        )


class DemoOptions(Options):
    """Run the whole job on a small model and built-in problems."""

    out: Path = option("the folder for every stage's output", Path("runs/demo"))
    seed: int = seed_option()
    skip_embeddings: bool = same_as(RunOptions, "skip_embeddings")
