"""Keeping apart the problems that trained a probe, those that calibrate a rule, and those that are measured."""

from collections.abc import Sequence
from dataclasses import replace

from probekit.core.digests import digest
from probekit.data.options import SetOptions
from probekit.data.overlap import Copies
from probekit.data.problems import Problem
from probekit.data.sets import Set, load_problems, sampled
from probekit.probes.saved import Probe


class ProblemSet:
    """Copies are looked for in the whole set, so `--limit` has no say in what counts as one."""

    def __init__(self, source: Set | tuple[Set, ...], options: SetOptions, seed: int, probe: Probe | None) -> None:
        self.whole = load_problems(source, replace(options, limit=None), seed)
        self.problems = sampled(self.whole, options.limit, seed)
        self.copies, self._seed, self._probe = Copies(self.whole), seed, probe
        keys = () if probe is None or probe.problem_keys is None else probe.problem_keys.tolist()
        self.trained_on = self.copies.among(f"{key:016x}" for key in keys)  # by id

    def unseen(self, problems: Sequence[Problem]) -> list[Problem]:
        return [problem for problem in problems if problem.problem_id not in self.trained_on]

    def measurable(self, problems: Sequence[Problem]) -> list[Problem]:
        return [problem for problem in self.unseen(problems) if problem.answer]

    def notes(self, problems: Sequence[Problem]) -> list[str]:
        """On those of these problems that are left out."""
        unseen, notes = self.unseen(problems), []
        seen, ungraded = len(problems) - len(unseen), sum(not problem.answer for problem in unseen)
        if seen:
            notes.append(f"The probe was trained on {seen} of these problems, so they are left out of every figure.")
        if self._probe is not None and self._probe.problem_keys is None:
            notes.append("The probe does not record which problems trained it, so none could be left out.")
        if ungraded:
            notes.append(f"{ungraded} problem(s) have no reference, and are in no accuracy.")
        return notes

    def halves(self) -> tuple[list[Problem], list[Problem]]:
        """A seeded half to calibrate on, and the rest. No group of copies is parted."""
        group, usable = self.copies.group, self.measurable(self.problems)
        groups = sorted({group[problem.problem_id] for problem in usable}, key=self._rank)
        taken = set(groups[: len(groups) // 2])
        rest = [problem for problem in self.problems if group[problem.problem_id] not in taken]
        return self._one_of_each([problem for problem in usable if group[problem.problem_id] in taken]), rest

    def apart_from(self, keys: set[str]) -> list[Problem]:
        """The problems that can calibrate a rule for those of another set, which have these keys."""
        asked = self.copies.among(keys)
        return self._one_of_each([each for each in self.measurable(self.whole) if each.problem_id not in asked])

    def _one_of_each(self, problems: Sequence[Problem]) -> list[Problem]:
        """Of each group of copies, since a calibration counts its problems as independent trials."""
        names = sorted((problem.problem_id for problem in problems), key=self._rank)
        kept = set({self.copies.group[name]: name for name in names}.values())
        return [problem for problem in problems if problem.problem_id in kept]

    def _rank(self, name: str) -> str:
        return digest("calibration", self._seed, name)
