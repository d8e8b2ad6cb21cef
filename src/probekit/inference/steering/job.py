"""`steer`: the same problems and random numbers, sampled plainly, along a probe's direction, and along random ones."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from probekit.core.console import progress, say
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.resources import ResourceEstimate
from probekit.data.grading.accuracy import UNJUDGED
from probekit.data.options import joined_names
from probekit.data.problems import Problem
from probekit.engines.job import GenerationJob
from probekit.engines.requests import sample_name
from probekit.inference.monitoring.checks import require_whole_traces
from probekit.inference.problem_job import ProblemJob, graded_samples
from probekit.inference.steering.intervention import Steering
from probekit.inference.steering.measures import levels, measure_responses, paired
from probekit.inference.steering.options import SteerOptions
from probekit.inference.steering.results import Effect, Response, SteerResults
from probekit.probes.results import as_feature
from probekit.probes.saved import load_probe
from probekit.store.results import RECORDS, SAMPLES, STEER, write_records

_PLAIN, _RANDOM = "plain", "random-"
_INTERVENTION = re.compile(rf"({_RANDOM})?(add|ablate)[-+][\d.e+-]+")


class SteerJob(ProblemJob):
    name, kind, outputs = "steer", STEER, (SAMPLES, RECORDS)
    recorded = ("limit", "strengths", "ablate", "controls", "samples", "tolerance", "judge", "transfer")

    def __init__(self, options: SteerOptions) -> None:
        probe = replace(load_probe(options.probe), transfer=options.transfer)
        require_whole_traces(probe)
        self._options, self._direction = options, probe.direction(options.class_name)
        self._label = probe.recipe.get("label")
        self._plain = plain = Steering.along(self._direction, probe.folder)
        super().__init__(options, probe)
        every, source = self._set.problems, joined_names(options.problems)
        if not any(problem.answer for problem in every):
            raise ProbekitError(f"{source} has no reference answers to grade by. Name them with --answer-column.")
        if not self._set.measurable(every):
            raise ProbekitError(
                f"The probe was trained on every problem of {source} that has a reference, so nothing is left to "
                "measure. Give other problems."
            )
        self._problems = self._set.unseen(every)
        self._names = {sample_name(each, sample) for each in self._problems for sample in range(options.samples)}
        if probe.head.kind == "stacked":
            self.note("A stacked probe has several directions, so that of its best single probe is used.")
        self._require_as_trained(self._problems)
        self._note_all(self._set.notes(every))
        self._steerings = [replace(plain, kind="add", strength=each) for each in sorted(options.strengths) if each]
        self._steerings += [replace(plain, kind="ablate", strength=each) for each in sorted(options.ablate) if each]
        self._jobs = {_PLAIN: [self._job(_PLAIN, None, every)]}
        for each in self._steerings:
            self._jobs[each.name] = [self._job(each.name, each, every)]
            self._jobs[_RANDOM + each.name] = list(self._controls(each))

    def _job(self, name: str, steering: Steering | None, problems: Sequence[Problem]) -> GenerationJob:
        """Of the problems that trained the probe, it draws no samples, and keeps any that are there."""
        engine = self._engine.with_intervention(steering) if steering else self._engine
        return GenerationJob(engine, problems, self.out / SAMPLES / f"{name}.jsonl", self._generation).only(self._names)

    def _controls(self, steering: Steering) -> Iterator[GenerationJob]:
        """Each problem gets one of the random directions, so that all of them together cost as much as the probe's."""
        count, dealt = self._options.controls, defaultdict(list)
        for problem in self._set.problems:
            dealt[int(digest("control", self._seed, problem.problem_id), 16) % count].append(problem)
        for number, problems in sorted(dealt.items()):
            if self._set.unseen(problems):
                name = f"{_RANDOM}{steering.name}/{number + 1}-of-{count}"
                yield self._job(name, steering.at_random(self._seed, number), problems)

    def estimate(self) -> ResourceEstimate:
        needs = [job.estimate() for job in chain(*self._jobs.values())]
        largest = max(needs, key=lambda each: each.working)
        disk = sum(each.disk for each in needs)
        return replace(largest, disk=disk, weights=largest.weights + self._grader.weight_bytes())

    def run(self) -> None:
        sampled = dict[str, list[Response]]()
        for number, (name, jobs) in enumerate(self._jobs.items(), 1):
            say(f"Sampling {number} of {len(self._jobs)}: {name}")
            sampled[name] = self._measure(jobs)
        unjudged = sum(each["has_reference"] and each["accuracy"] is None for each in chain(*sampled.values()))
        self._note_any(unjudged, UNJUDGED)
        results: SteerResults = {
            **self._provenance(self._engine.model.name),
            "probe": as_feature(*self._direction.feature),
            "label": self._label,
            "unit": self._plain.unit,
            "problems": len(self._problems),
            "trained_on": len(self._set.problems) - len(self._problems),
            "notes": self.notes,
            "plain": levels(sampled[_PLAIN], self._seed),
            "effects": [self._effect(each, sampled) for each in self._steerings],
        }
        if self._options.class_name is not None:
            results["class_name"] = self._options.class_name

        def write(folder: Path) -> None:
            for name, responses in sampled.items():
                write_records(folder / RECORDS / f"{name}.jsonl", responses)

        self.save_with(write, results, ())
        for path in (self.out / RECORDS).glob("*.jsonl"):
            if path.stem not in sampled and _INTERVENTION.fullmatch(path.stem):  # of an earlier call's strengths
                path.unlink()

    def _measure(self, jobs: Sequence[GenerationJob]) -> list[Response]:
        batches, found = graded_samples(jobs, self._names, self._grader), list[Response]()
        with progress("measure", len(self._names), "trace") as bar:
            for traces, labels in batches:
                found += measure_responses(traces, labels, self._engine.model, self._cache)
                bar.update(len(traces))
        return found

    def _effect(self, steering: Steering, sampled: dict[str, list[Response]]) -> Effect:
        steered, random, plain = sampled[steering.name], sampled[_RANDOM + steering.name], sampled[_PLAIN]
        shift = steering.strength * steering.unit * float(np.linalg.norm(self._direction.weight))
        return {
            "intervention": steering.kind,
            "strength": steering.strength,
            "log_odds": shift if steering.kind == "add" else None,
            "steered": levels(steered, self._seed),
            "random": levels(random, self._seed),
            "minus_plain": paired(steered, plain, self._seed),
            "minus_random": paired(steered, random, self._seed),
            "random_minus_plain": paired(random, plain, self._seed),
        }
