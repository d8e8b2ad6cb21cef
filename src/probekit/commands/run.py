"""`run`: every stage in turn."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from probekit.commands.extract import extract_with, wanted_features
from probekit.commands.generate import generation_job, read_problems
from probekit.commands.grade import grade
from probekit.commands.model import open_model
from probekit.commands.options import ExtractOptions, GenerateOptions, ProbeOptions, RunOptions
from probekit.commands.probe import probe
from probekit.commands.report import report
from probekit.commands.schema import command
from probekit.console import say
from probekit.data.sets import set_names
from probekit.errors import ProbekitError
from probekit.files import read_json, write_json
from probekit.probing.results import PROBE, earlier_results
from probekit.vocabulary import VECTOR_POOLS


@command(RunOptions)
def run(options: RunOptions) -> dict[str, Any]:
    """Generate, grade and extract each set, then probe and report. Returns the results.

    `out` gets `traces/`, `graded/` and `activations/`, and all that `probe` and `report` write. Running it again
    resumes it.
    """
    earlier_results(options.out, PROBE)
    pools = [pool for pool in options.pool if pool in VECTOR_POOLS]
    if not pools:
        raise ProbekitError("A probe needs one vector for each trace. Add a pool such as mean to --pool.")
    if both := set(options.train) & set(options.test):
        raise ProbekitError(f"{both.pop()} is in both --train and --test. Test on other problems.")
    stores = _fill_stores(options)
    probing = options.for_stage(
        ProbeOptions, stores=stores[: len(options.train)], test=stores[len(options.train) :], pool=pools
    )
    results = probe(**asdict(probing))
    say(f"Wrote {report(options.out)}")
    return results


def _fill_stores(options: RunOptions) -> list[Path]:
    """Every set is checked before the weights load, and those are let go before the probes need the memory."""
    sources = [*options.train, *options.test]
    names = set_names(sources)
    stages = [
        options.for_stage(GenerateOptions, problems=source, out=options.out / "traces" / f"{name}.jsonl")
        for source, name in zip(sources, names, strict=True)
    ]
    sets = [read_problems(stage) for stage in stages]
    for source, problems in zip(sources, sets, strict=True):
        if not any(problem.answer for problem in problems):
            raise ProbekitError(f"{source} has no reference answers to grade against. Name them with --answer-column.")
    model = open_model(options)
    jobs = [generation_job(stage, problems, model) for stage, problems in zip(stages, sets, strict=True)]
    extractions = [
        options.for_stage(
            ExtractOptions,
            traces=options.out / "graded" / f"{name}.jsonl",
            out=options.out / "activations" / f"{name}.zarr",
            limit=None,
            question_column=None,
            answer_column=None,  # these were about the problems
        )
        for name in names
    ]
    wanted_features(model, extractions[0])

    stores = []
    for number, (stage, job, extraction) in enumerate(zip(stages, jobs, extractions, strict=True), 1):
        say(f"Set {number} of {len(sources)}: {stage.problems}")
        job.run(options.batch_size)
        _grade_once(stage.out, extraction.traces, options.grader)
        stores.append(extract_with(model, extraction).path)
    return stores


def _grade_once(traces: Path, graded: Path, grader: str) -> None:
    """Labels that the user has since corrected stay, unless the traces or the grader change."""
    marker = graded.with_name(f".{graded.name}.source")
    with traces.open("rb") as file:
        source = {"grader": grader, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
    if not (graded.exists() and marker.exists() and read_json(marker) == source):
        grade(traces, out=graded, grader=grader)
        write_json(marker, source)
