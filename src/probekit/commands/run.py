"""`run`: every stage in turn."""

from dataclasses import asdict, replace
from itertools import chain, product
from pathlib import Path
from typing import Any

import probekit
from probekit.commands.extract import extract_with, wanted_features
from probekit.commands.generate import generation_job, read_problems
from probekit.commands.grade import write_graded
from probekit.commands.model import open_model
from probekit.commands.options import ExtractOptions, GenerateOptions, ProbeOptions, RunOptions
from probekit.commands.probe import probe
from probekit.commands.report import report
from probekit.commands.schema import command
from probekit.console import say, warn
from probekit.data.grading import grade_traces
from probekit.data.problems import digest
from probekit.data.sets import set_names
from probekit.data.traces import Trace, read_traces
from probekit.errors import ProbekitError
from probekit.extraction.estimate import Tally, estimate
from probekit.files import read_json, write_json
from probekit.models.budget import admit
from probekit.probing.results import PROBE, earlier_results
from probekit.store.layout import plans_for
from probekit.vocabulary import VECTOR_POOLS


@command(RunOptions)
def run(options: RunOptions) -> dict[str, Any]:
    """Generate, grade and extract each set, then probe and report. Returns the results.

    `out` gets `traces/`, `graded/` and `activations/`, and all that `probe` and `report` write. Running it again
    resumes it. A dry run returns its estimate.
    """
    earlier_results(options.out, PROBE)
    pools = [pool for pool in options.pool if pool in VECTOR_POOLS]
    if not pools:
        raise ProbekitError("A probe needs one vector for each trace. Add a pool such as mean to --pool.")
    if both := set(options.train) & set(options.test):
        raise ProbekitError(f"{both.pop()} is in both --train and --test. Test on other problems.")
    stages = _Stages(options)
    needs = stages.admit()
    if options.dry_run:
        return needs
    stores = stages.fill_stores()
    del stages  # and with it the model, before the probes need the memory
    count = len(options.train)
    results = probe(**asdict(options.for_stage(ProbeOptions, stores=stores[:count], test=stores[count:], pool=pools)))
    say(f"Wrote {report(options.out)}")
    return results


class _Stages:
    """Generation, grading and extraction for each set. Every set is checked before the weights load."""

    def __init__(self, options: RunOptions) -> None:
        self._options, sources = options, [*options.train, *options.test]
        self._names = set_names(sources)
        self._generations = [
            options.for_stage(GenerateOptions, problems=source, out=options.out / "traces" / f"{name}.jsonl")
            for source, name in zip(sources, self._names, strict=True)
        ]
        sets = [read_problems(stage) for stage in self._generations]
        for source, problems in zip(sources, sets, strict=True):
            if not any(problem.answer for problem in problems):
                raise ProbekitError(f"{source} has no reference answers to grade by. Name them with --answer-column.")
        self._model = open_model(options)
        self._jobs = [generation_job(*pair, self._model) for pair in zip(self._generations, sets, strict=True)]

    def admit(self) -> dict[str, int]:
        """For the traces still to be sampled. Each extraction is estimated again once its traces exist."""
        options, model = self._options, self._model
        plans = plans_for(wanted_features(model, self._extraction(self._names[0])))
        tallies = [Tally(plan, options.ig_target) for plan in plans]
        for tally, job in product(tallies, self._jobs):
            for lengths in job.longest_traces():
                tally.add(*lengths)
        extraction = estimate(model, tallies, options.batch_tokens or model.batch_tokens)
        sampling = [job.estimate(options.batch_size) for job in self._jobs]
        whole = replace(
            extraction,
            disk=extraction.disk + 2 * sum(each.disk for each in sampling),  # traces, and their graded copy
            disk_is_a_limit=True,
            working=max(each.working for each in (extraction, *sampling)),
            least_working=max(each.least_working for each in sampling),
        )
        return admit("run", whole, options.out, model.devices)

    def fill_stores(self) -> list[Path]:
        for number, (name, stage, job) in enumerate(zip(self._names, self._generations, self._jobs, strict=True), 1):
            say(f"Set {number} of {len(self._jobs)}: {stage.problems}")
            job.run(stage.batch_size)
            extraction = self._extraction(name)
            _grade_new(stage.out, extraction.traces, self._options.grader)
            extract_with(self._model, extraction)
        return list(map(self._store, self._names))

    def _store(self, name: str) -> Path:
        return self._options.out / "activations" / f"{name}.zarr"

    def _extraction(self, name: str) -> ExtractOptions:
        about_problems = dict.fromkeys(("limit", "question_column", "answer_column"))
        graded = self._options.out / "graded" / f"{name}.jsonl"
        return self._options.for_stage(ExtractOptions, traces=graded, out=self._store(name), **about_problems)


def _grade_new(traces: Path, graded: Path, grader: str) -> None:
    """Grade the traces that are new, so that a label which the user has corrected stays."""
    marker = graded.with_name(f".{graded.name}.grader")
    current = {"grader": grader, "probekit": probekit.__version__}
    earlier = read_json(marker) if graded.exists() and marker.exists() else None
    if earlier not in (None, current):
        warn(f"the grader has changed, so every label in {graded} is made anew.")
    known = set(map(_content, read_traces(graded))) if earlier == current else set()
    wanted = set(map(_content, read_traces(traces)))
    if known == wanted:
        return
    kept = (trace for trace in (read_traces(graded) if known else ()) if _content(trace) in wanted)
    new = grade_traces((trace for trace in read_traces(traces) if _content(trace) not in known), grader=grader)
    write_graded(chain(kept, new), traces, graded)
    write_json(marker, current)


def _content(trace: Trace) -> str:
    return digest(trace.id, trace.response, trace.answer)
