"""Calibrating a stopping rule on held-out problems, and answering others under it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from probekit.data.problems import Problem
from probekit.monitoring.generator import EarlyStop
from probekit.solving.risk import Threshold, choose_threshold, count_losses
from probekit.solving.sampling import SampleFile, grouped
from probekit.solving.stopping import StoppingSimulation, is_settled
from probekit.solving.voting import Decision, Sample, Strategy


@dataclass(frozen=True)
class Answers:
    """By problem: the samples that were drawn, and what was made of them."""

    file: SampleFile
    samples: list[list[Sample]]
    decisions: list[Decision]
    whole: bool  # whether every sample was drawn, and ran to its end


@dataclass(frozen=True)
class Solver:
    strategy: Strategy
    scored: bool  # whether there is a probe
    most: int  # samples for a problem

    def simulate(self, samples: Sequence[Sequence[Sample]]) -> list[StoppingSimulation]:
        return [StoppingSimulation(each, self.strategy, self.scored) for each in samples]

    def calibrate(
        self, rule: str, file: SampleFile, problems: Sequence[Problem], risk: float, delta: float
    ) -> Threshold:
        simulations = self.simulate(file.draw(problems))
        full = [each.full for each in simulations]
        if rule != "think":
            return choose_threshold(
                rule, lambda at: count_losses(rule, [each.under(rule, at) for each in simulations], full), risk, delta
            )
        if not any(key[0] == "think" for each in simulations for sample in each.samples for key in sample.crossings):
            reason = "no calibration sample has a thinking span in which its score reaches any threshold"
            return Threshold(None, 0, len(full), reason)
        return choose_threshold(rule, partial(self._losses_of_closing, file, problems, full, {}), risk, delta)

    def answer(self, file: SampleFile, problems: Sequence[Problem], rule: str | None, at: float | None) -> Answers:
        if rule == "settle" and at is not None:
            samples = self._until_settled(file, problems, at)
        elif rule in ("abandon", "think") and at is not None:
            file = file.with_cut(EarlyStop(rule, at))
            samples = file.draw(problems)
        else:
            samples = file.draw(problems)
            decisions = [each.under(rule, at) if rule else each.full for each in self.simulate(samples)]
            return Answers(file, samples, decisions, True)
        return Answers(file, samples, list(map(self.strategy, samples)), False)

    def _until_settled(self, file: SampleFile, problems: Sequence[Problem], threshold: float) -> list[list[Sample]]:
        """In rounds of one sample for each open problem, so that batches stay wide."""
        samples: dict[int, list[Sample]] = {}
        going, count = list(range(len(problems))), 0
        while going:
            count += 1
            samples |= zip(going, file.draw([problems[index] for index in going], count), strict=True)
            going = [i for i in going if not is_settled(self.strategy(samples[i]), self.strategy, threshold, self.most)]
        return list(samples.values())

    def _losses_of_closing(
        self,
        file: SampleFile,
        problems: Sequence[Problem],
        full: Sequence[Decision],
        tried: dict[tuple[str, int], Sample],
        threshold: float,
    ) -> tuple[int, int]:
        """Only a problem that was solved can be lost, so the others are not tried."""
        solved = [file.names(problem) for problem, decision in zip(problems, full, strict=True) if decision.right]
        crossed = ((name, file.samples[name].crossings.get(("think", threshold))) for each in solved for name in each)
        counts = {name: count for name, count in crossed if count}
        new = {name: count for name, count in counts.items() if (name, count) not in tried}
        tried |= {(name, new[name]): sample for name, sample in file.closed_early(threshold, new).items()}
        closed = [
            [tried[name, counts[name]] if name in counts else file.samples[name] for name in each] for each in solved
        ]
        return sum(not self.strategy(grouped(samples)).right for samples in closed), len(full)
