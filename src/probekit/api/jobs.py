"""The public functions that run a job. Editors and type checkers read their keywords from `jobs.pyi`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from probekit.api.command import command
from probekit.api.pipeline.options import (
    DemoOptions,
    GenerateOrStopOptions,
    GradeOptions,
    ProbeOptions,
    RecalibrateOptions,
    RunOptions,
)
from probekit.engines.doctor.options import DoctorOptions
from probekit.inference.monitoring.options import MonitorOptions, ScoreOptions
from probekit.inference.serving.options import ServeOptions
from probekit.inference.steering.options import SteerOptions
from probekit.models.extraction.options import ExtractOptions
from probekit.papers.evals.options import EvalOptions
from probekit.papers.loop.options import SolveOrLoopOptions
from probekit.papers.training.options import TrainOptions
from probekit.probes.analysis.options import CompareOptions

if TYPE_CHECKING:
    from probekit.engines.doctor.results import Diagnosis
    from probekit.inference.monitoring.job import Monitor
    from probekit.reports.summary import Results
    from probekit.store.reader import Store


@command(DemoOptions, "api.pipeline.demo:open_demo", dry_run=False)
def demo(**options: Any) -> Results:
    """Run every stage on SmolLM2-135M-Instruct and easy built-in problems, and return the results."""


@command(RunOptions, "api.pipeline.run:open_run")
def run(**options: Any) -> Results:
    """Generate, grade and extract each set, then probe and report. Returns the results.

    `out` gets `traces/`, `graded/` and `activations/`, and all that `probe` and `report` write. Running it again
    resumes it. With a `response_column`, or a `unit` of step or token, the sets hold labelled responses, and
    nothing is sampled. A dry run returns its estimate.
    """


@command(GenerateOrStopOptions, "api.pipeline.generate:open_generate")
def generate(**options: Any) -> Path:
    """Sample responses to a set of problems into a JSONL file, and return its path.

    Running it again resumes it, or adds samples and problems. A dry run returns its estimate.
    """


@command(GradeOptions, "api.pipeline.grade:open_grade", dry_run=False, without=("text_column",))
def grade(**options: Any) -> Path:
    """Set each trace's `correct` to true, false, or null with a reason. Returns the new file's path."""


@command(ExtractOptions, "models.extraction.job:ExtractionJob.open")
def extract(**options: Any) -> Store:
    """Replay traces through a model, add its signals to a Zarr store, and return the store.

    Running it again resumes it, mends damage, or adds traces, signals, layers and pools. A dry run returns its
    estimate.
    """


@command(ProbeOptions, "api.pipeline.probe:open_probe")
def probe(**options: Any) -> Results:
    """Train a probe on each signal, layer and pool, choose one, and test it against the baselines.

    Writes `results.json`, `probe/` and `stacked-probe/` in `out`, and returns the results. With `early_exit`,
    it writes `exit-probe/` in place of those two, and with a `unit` of step or token, `probe/` alone.
    A dry run returns its estimate.
    """


@command(RecalibrateOptions, "api.pipeline.recalibrate:RecalibrateJob.open", dry_run=False)
def recalibrate(**options: Any) -> Results:
    """Fit a saved probe's probabilities, or an exit probe's threshold, to a few new traces, and say whether it helped.

    Writes `results.json`, `report.html` and `probe/` or `exit-probe/` in `out`, and returns the results.
    """


@command(CompareOptions, "probes.analysis.comparison:CompareJob.open", dry_run=False)
def compare(**options: Any) -> Results:
    """Give paired differences in AUC, by layer, between the first run and each of the others.

    Writes `results.json`, `report.html` and `figures/` in `out`, and returns the results.
    """


@command(MonitorOptions, "inference.monitoring.job:MonitorJob.open", without=("answer_column", "answer_lists"))
def monitor(**options: Any) -> Monitor:
    """Follow generation with a probe.

    With a prompt, iterate over the result: it gives a dict for each token, and then one for the finished trace.
    With a loaded model and no prompt, use it in a `with` block around your own `model.generate`. Either way, its
    `traces` are the finished ones, and `on_event` sees each dict as it is made. A dry run returns its estimate.
    """


@command(ScoreOptions, "inference.monitoring.score:ScoreJob.open")
def score(**options: Any) -> Path:
    """Add `score`, the probability of being right, to each trace. Returns the new file's path.

    With a probe of a number, `score` is that number. With one of classes, `scores` has the probability of each.
    One of steps adds `step_scores` and `first_error`, and one of tokens `token_scores`, `spans` and `span_texts`.
    A second call resumes one that was stopped. A dry run returns its estimate.
    """


@command(SolveOrLoopOptions, "api.pipeline.solve:open_solve")
def solve(**options: Any) -> Results:
    """Answer each problem from several samples or by the reasoning loop, and return the results.

    `out` gets `solutions.jsonl`, `results.json`, `report.html`, `figures/` and `samples/`. A second call reuses
    the samples, so other strategies are cheap to try. A dry run returns its estimate.
    """


@command(SteerOptions, "inference.steering.job:SteerJob.open")
def steer(**options: Any) -> Results:
    """Sample with a probe's direction added or ablated, and with random ones, and return the paired results.

    `out` gets `samples/`, `records/`, `results.json`, `report.html` and `figures/`. A second call resumes, and may add
    strengths, problems or samples. A dry run returns its estimate.
    """


@command(ServeOptions, "inference.serving.job:ServeJob.open", without=("seed",))
def serve(**options: Any) -> None:
    """Run an OpenAI-style chat server whose every choice carries the probe's score.

    It returns after SIGTERM or Ctrl-C, once the running requests have ended. A dry run returns its estimate.
    """


@command(EvalOptions, "papers.evals.job:EvalJob.open")
def eval(**options: Any) -> Results:
    """Run a test on each model, and return the results.

    `out` gets `replies.jsonl`, `records/`, `results.json`, `report.html` and `figures/`. Earlier tests and models
    in it stay, and replies that it holds are not drawn again. A dry run returns its estimate.
    """


@command(TrainOptions, "papers.training.job:TrainJob.open", without=("tokenizer",))
def train(**options: Any) -> Results:
    """Tune a model by a recipe, save it in `out/model`, and return the results.

    A second call resumes from the last checkpoint, and may raise `max_steps`. A dry run returns its estimate.
    """


@command(DoctorOptions, "engines.doctor.job:DoctorJob.open", dry_run=False)
def doctor(**options: Any) -> Diagnosis:
    """Compare every signal and the sampler with the model's own forward pass, time them, and return the findings."""
