"""Every option of every command, once. Nothing here is slow to import, so `--help` is quick."""

from probekit.commands.options.live import MonitorOptions, ScoreOptions, SolveOptions
from probekit.commands.options.papers import EvalOptions, TemplatesOptions
from probekit.commands.options.pipeline import (
    CompareOptions,
    DemoOptions,
    ExportOptions,
    ExtractOptions,
    GenerateOptions,
    GradeOptions,
    InfoOptions,
    ProbeOptions,
    ReportOptions,
    RunOptions,
    VerifyOptions,
)
from probekit.commands.options.training import TrainOptions
from probekit.commands.schema import Options

COMMANDS: dict[str, type[Options]] = {
    "demo": DemoOptions,
    "run": RunOptions,
    "generate": GenerateOptions,
    "grade": GradeOptions,
    "extract": ExtractOptions,
    "info": InfoOptions,
    "verify": VerifyOptions,
    "export": ExportOptions,
    "probe": ProbeOptions,
    "report": ReportOptions,
    "compare": CompareOptions,
    "monitor": MonitorOptions,
    "score": ScoreOptions,
    "solve": SolveOptions,
    "eval": EvalOptions,
    "train": TrainOptions,
    "templates": TemplatesOptions,
}
