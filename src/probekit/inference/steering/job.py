"""`steer`: the same problems and random numbers, sampled plainly, along a probe's direction, and along random ones."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import chain, islice

import numpy as np

from probekit.core import VERSION
from probekit.core.console import say
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.job import ResultsJob, complete
from probekit.core.resources import ResourceEstimate
from probekit.core.results import RECORDS, SAMPLES, STEER, read_records, withdraw_results, write_records
from probekit.data.grading.accuracy import UNJUDGED, are_right
from probekit.data.options import joined_names
from probekit.data.problems import Problem
from probekit.data.trace_files import read_traces
from probekit.data.traces import Trace
from probekit.engines.engine import Engine
from probekit.engines.graders import JUDGE_REPLIES, open_grader
from probekit.engines.job import GenerationJob
from probekit.engines.registry import open_engine
from probekit.engines.requests import sample_name
from probekit.inference.monitoring.checks import (
    generation_like,
    keeping_own_systems,
    open_probed_model,
    require_as_trained,
    require_same_weights,
)
from probekit.inference.solving.held_out import ProblemSet
from probekit.inference.steering.intervention import Direction, Intervention
from probekit.inference.steering.measures import levels, paired, responses
from probekit.inference.steering.options import SteerOptions
from probekit.inference.steering.results import Effect, Response, SteerResults
from probekit.probes.results import as_feature
from probekit.probes.saved import load_probe

_PLAIN, _RANDOM = "plain", "random-"
_INTERVENTION = re.compile(rf"({_RANDOM})?(add|ablate)[-+][\d.e+-]+")
_RECORDED = ("limit", "strengths", "ablate", "controls", "samples", "tolerance", "judge", "transfer")
_GRADED_AT_ONCE = 256


def _name(intervention: Intervention) -> str:
    return f"{intervention.kind}{intervention.strength:+}".removesuffix(".0")


class SteerJob(ResultsJob):
    name, kind = "steer", STEER
    outputs = (SAMPLES, RECORDS)

    def __init__(self, options: SteerOptions) -> None:
        super().__init__(options.out)
        self._options, self._probe = options, replace(load_probe(options.probe), transfer=options.transfer)
        self._direction = direction = Direction.of(self._probe)
        self._generation = generation_like(self._probe, options.sampling, options.samples)
        self._set = given = ProblemSet(options.problems, options.sets, self._generation.seed, self._probe)
        self._problems, source = given.unseen(given.problems), joined_names(options.problems)
        if not any(problem.answer for problem in given.problems):
            raise ProbekitError(f"{source} has no reference answers to grade by. Name them with --answer-column.")
        if not given.measurable(given.problems):
            raise ProbekitError(
                f"The probe was trained on every problem of {source} that has a reference, so nothing is left to "
                "measure. Give other problems."
            )
        self._generation = keeping_own_systems(self._generation, options.sampling.prompting, given.problems)
        self._names = {sample_name(each, sample) for each in self._problems for sample in range(options.samples)}
        loading, templates = options.loading, options.sampling.mode.templates
        self._grader = open_grader(options.grading, self.out / JUDGE_REPLIES, templates, loading.device, loading.dtype)
        self._model = open_probed_model(loading, self._probe)
        self._differences = require_as_trained(self._probe, self._model, self._generation, self._problems)
        self._interventions = [Intervention("add", each, direction) for each in sorted(options.strengths) if each]
        self._interventions += [Intervention("ablate", each, direction) for each in sorted(options.ablate) if each]
        self._engine = open_engine(options, model=self._model)
        self._sampling = {_PLAIN: [self._job(_PLAIN, self._engine, given.problems)]}
        for each in self._interventions:
            self._sampling[_name(each)] = [self._job(_name(each), self._engine.with_intervention(each), given.problems)]
            self._sampling[_RANDOM + _name(each)] = list(self._controls(each))

    def _job(self, name: str, engine: Engine, problems: Sequence[Problem]) -> GenerationJob:
        """Of the problems that trained the probe, it draws no samples, and keeps any that are there."""
        job = GenerationJob(engine, problems, self.out / SAMPLES / f"{name}.jsonl", self._generation)
        return job.only(self._names)

    def _controls(self, intervention: Intervention) -> Iterator[GenerationJob]:
        """Each problem gets one of the random directions, so that all of them together cost as much as the probe's."""
        count, seed, dealt = self._options.controls, self._generation.seed, defaultdict(list)
        for problem in self._set.problems:
            dealt[int(digest("control", seed, problem.problem_id), 16) % count].append(problem)
        for number, problems in sorted(dealt.items()):
            control = replace(intervention, direction=self._direction.random(seed, number))
            if self._set.unseen(problems):
                yield self._job(
                    f"{_RANDOM}{_name(control)}/{number + 1}-of-{count}",
                    self._engine.with_intervention(control),
                    problems,
                )

    def estimate(self) -> ResourceEstimate:
        needs = [job.estimate() for job in chain(*self._sampling.values())]
        largest = max(needs, key=lambda each: each.working)
        disk = sum(each.disk for each in needs)
        return replace(largest, disk=disk, weights=largest.weights + self._grader.weight_bytes())

    def prepare(self) -> None:
        self._differences += require_same_weights(self._probe, self._model, self._model.weight_settings)

    def close(self) -> None:
        self._grader.unload()

    def run(self) -> None:
        self._note_limits()
        withdraw_results(self.out)
        sampled = dict[str, list[Response]]()
        for number, (name, jobs) in enumerate(self._sampling.items(), 1):
            say(f"Sampling {number} of {len(self._sampling)}: {name}")
            sampled[name] = self._measured(name, jobs, sampled.get(_PLAIN, []))
        for path in (self.out / RECORDS).glob("*.jsonl"):
            if path.stem not in sampled and _INTERVENTION.fullmatch(path.stem):  # of an earlier call's strengths
                path.unlink()
        if unjudged := sum(each["has_reference"] and each["accuracy"] is None for each in chain(*sampled.values())):
            self.note(f"{unjudged} {UNJUDGED}")
        self.notes += self._grader.notes
        options, probe, seed = self._options, self._probe, self._generation.seed
        more = {"problems": joined_names(options.problems), "grader": self._grader.name}
        results: SteerResults = {
            "probekit": VERSION,
            "model": self._model.name,
            "options": options.recorded(_RECORDED) | more,
            "probe": as_feature(probe.signal, probe.layer, probe.pool),
            "label": probe.recipe.get("label"),
            "unit": self._direction.unit,
            "problems": len(self._problems),
            "trained_on": len(self._set.problems) - len(self._problems),
            "notes": self.notes,
            "plain": levels(sampled[_PLAIN], seed),
            "effects": [
                self._effect(each, sampled[_name(each)], sampled[_RANDOM + _name(each)], sampled[_PLAIN])
                for each in self._interventions
            ],
        }
        results["options"]["sampling"] = asdict(self._generation)
        self.save(results)

    def _note_limits(self) -> None:
        if self._probe.stack:
            self.note("A stacked probe has several directions, so that of its best single probe is used.")
        for note in (*self._differences, *self._set.notes(self._set.problems)):
            self.note(note)

    def _measured(self, name: str, jobs: Sequence[GenerationJob], plain: list[Response]) -> list[Response]:
        """A weak intervention leaves many responses as the `plain` ones, whose fluency is known."""
        files, path = list(map(complete, jobs)), self.out / RECORDS / f"{name}.jsonl"

        def traces() -> Iterator[Trace]:
            return (trace for file in files for trace in read_traces(file) if trace.id in self._names)

        found = responses(traces, self._model, plain + (read_records(path) if path.exists() else []))
        labels, unread = list[bool | None](), traces()
        while batch := list(islice(unread, _GRADED_AT_ONCE)):
            labels += are_right(batch, self._grader)
        for response, label in zip(found, labels, strict=True):
            response["accuracy"] = label
        write_records(path, found)
        return found

    def _effect(
        self, intervention: Intervention, steered: list[Response], random: list[Response], plain: list[Response]
    ) -> Effect:
        seed, shift = self._generation.seed, intervention.strength * self._direction.unit
        return {
            "intervention": intervention.kind,
            "strength": intervention.strength,
            "log_odds": shift * float(np.linalg.norm(self._probe.weight)) if intervention.kind == "add" else None,
            "steered": levels(steered, seed),
            "random": levels(random, seed),
            "minus_plain": paired(steered, plain, seed),
            "minus_random": paired(steered, random, seed),
            "random_minus_plain": paired(random, plain, seed),
        }
