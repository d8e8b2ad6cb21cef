"""`run`: every stage in turn."""

from dataclasses import asdict, replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any

import probekit
from probekit.commands.asking import server_generator
from probekit.commands.extract import extract_with, wanted_features
from probekit.commands.generate import generation_job, read_problems
from probekit.commands.grade import write_graded
from probekit.commands.model import open_workers
from probekit.commands.options import ExtractOptions, GenerateOptions, ProbeOptions, RunOptions
from probekit.commands.probe import own_labels, probe
from probekit.commands.report import report
from probekit.commands.schema import command
from probekit.core.console import say, warn
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.files import exclusive, read_json, write_json
from probekit.core.folders import claim, require_free
from probekit.core.results import PROBE, earlier_results
from probekit.core.vocabulary import VECTOR_POOLS
from probekit.data.problems import Problem
from probekit.data.sets import set_names
from probekit.data.traces import Trace, read_traces
from probekit.extraction.estimate import Workload, estimate
from probekit.generation.pool import PoolGenerator
from probekit.grading.grader import grade_traces
from probekit.runtime.budget import capacity, check_resources
from probekit.runtime.workers import Workers
from probekit.store.layout import Feature, plans_for
from probekit.store.reader import Store

_FOLDERS = ("traces", "graded")  # a store protects itself


@command(RunOptions)
def run(options: RunOptions) -> dict[str, Any]:
    """Generate, grade and extract each set, then probe and report. Returns the results.

    `out` gets `traces/`, `graded/` and `activations/`, and all that `probe` and `report` write. Running it again
    resumes it. A dry run returns its estimate.
    """
    require_free(options.out, _FOLDERS)
    earlier_results(options.out, PROBE)
    pools = [pool for pool in options.pool if pool in VECTOR_POOLS]
    if not pools:
        raise ProbekitError("A probe needs one vector for each trace. Add a pool such as mean to --pool.")
    if both := set(options.train) & set(options.test):
        raise ProbekitError(f"{both.pop()} is in both --train and --test. Test on other problems.")
    sets = _read_sets(options)
    own_labels(options)  # so that a mistake in them shows before the sampling
    with open_workers(options, options.backend) as workers:
        stages = _Stages(options, sets, workers)
        needs = stages.check_resources()
        if options.dry_run:
            return needs
        claim(options.out, _FOLDERS)
        stores = stages.fill_stores()
    del stages, workers  # and with them the model, before the probes need the memory
    count = len(options.train)
    probing = asdict(options.for_stage(ProbeOptions, stores=stores[:count], test=stores[count:], pool=pools))
    results = probe(**probing)
    if results["live"] and _add_steps(options, list(sets), Feature(**results["live"]["selected"])):
        results = probe(**probing)
    say(f"Wrote {report(options.out)}")
    return results


def _add_steps(options: RunOptions, names: list[str], live: Feature) -> bool:
    """Store step ends for the running score. At every layer they would take 16 times the room of another pool."""
    steps = live._replace(pool="steps")
    lacking = [name for name in names if steps not in Store(_store(options, name)).stored]
    if live.layer is None or not lacking:
        return False
    say(f"Adding the step ends of {live.signal}, layer {live.layer}, for scores on unfinished responses.")
    with open_workers(options, options.backend) as workers:
        for name in lacking:
            only = {"signals": live.signal, "layers": live.layer, "pool": "steps", "attention_rows": False}
            extract_with(workers, _extraction(options, name, **only), _store(options, name))
    return True


def _store(options: RunOptions, name: str) -> Path:
    return options.out / "activations" / f"{name}.zarr"


def _extraction(options: RunOptions, name: str, **values: Any) -> ExtractOptions:
    values |= dict.fromkeys(("limit", "question_column", "answer_column"))  # these were about the problems
    graded = options.out / "graded" / f"{name}.jsonl"
    return options.for_stage(ExtractOptions, traces=graded, out=_store(options, name), **values)


def _read_sets(options: RunOptions) -> dict[str, tuple[GenerateOptions, list[Problem]]]:
    sources, sets = [*options.train, *options.test], {}
    without_ray = dict.fromkeys(("workers", "ray_address", "gpus_per_worker", "cpus_per_worker"))
    for source, name in zip(sources, set_names(sources), strict=True):
        out = options.out / "traces" / f"{name}.jsonl"
        stage = options.for_stage(GenerateOptions, problems=source, out=out, **without_ray)
        sets[name] = stage, read_problems(stage)
        if not any(problem.answer for problem in sets[name][1]):
            raise ProbekitError(f"{source} has no reference answers to grade by. Name them with --answer-column.")
    return sets


class _Stages:
    """Generation, grading and extraction for each set. Every set is checked before the weights load."""

    def __init__(
        self, options: RunOptions, sets: dict[str, tuple[GenerateOptions, list[Problem]]], workers: Workers
    ) -> None:
        self._options, self._workers = options, workers
        self._sources = {name: stage.problems for name, (stage, _) in sets.items()}
        generator = (
            server_generator(options, options.model) if options.server else PoolGenerator(workers, options.batch_size)
        )
        self._jobs = {name: generation_job(*pair, generator) for name, pair in sets.items()}

    def check_resources(self) -> dict[str, int]:
        """For the traces still to be sampled. Each extraction is estimated again once its traces exist."""
        options, workers = self._options, self._workers
        plans = plans_for(wanted_features(workers.model, _extraction(options, next(iter(self._jobs)))))
        workloads = [Workload(plan, options.ig_target) for plan in plans]
        for workload, job in product(workloads, self._jobs.values()):
            for lengths in job.longest_traces():
                workload.add(*lengths)
        extraction = workers.ask(partial(estimate, workloads=workloads, batch_tokens=options.batch_tokens))
        sampling = [job.estimate()[0] for job in self._jobs.values()]
        whole = replace(
            extraction,
            disk=extraction.disk + 2 * sum(each.disk for each in sampling),  # traces, and their graded copy
            disk_is_a_limit=True,
            working=max(each.working for each in (extraction, *sampling)),
            least_working=max(each.least_working for each in sampling),
        )
        return check_resources("run", whole, options.out, workers.ask(capacity), workers.count)

    def fill_stores(self) -> list[Path]:
        for number, (name, job) in enumerate(self._jobs.items(), 1):
            say(f"Set {number} of {len(self._jobs)}: {self._sources[name]}")
            job.run()
            extraction = _extraction(self._options, name)
            with exclusive(extraction.traces):
                _grade_new(self._options.out / "traces" / f"{name}.jsonl", extraction.traces, self._options.grader)
            extract_with(self._workers, extraction, _store(self._options, name))
        return [_store(self._options, name) for name in self._jobs]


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
