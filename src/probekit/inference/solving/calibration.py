"""A stopping rule's threshold, from the samples of held-out problems."""

from collections.abc import Sequence

from probekit.data.problems import Problem
from probekit.inference.solving.results import Threshold
from probekit.inference.solving.sampling import SampleFile
from probekit.inference.solving.stopping import StoppingSimulation, choose_threshold, count_losses, thresholds_of
from probekit.inference.solving.voting import Strategy


def calibrate(file: SampleFile, problems: Sequence[Problem], strategy: Strategy, rule: str) -> Threshold:
    """The rule's threshold, from held-out problems."""
    file.draw(problems)
    problems = file.served(problems)
    simulations = [StoppingSimulation(samples, strategy) for samples in file.draw(problems)]
    full = [each.full for each in simulations]

    def losses_at(threshold: float) -> tuple[int, int]:
        return count_losses(rule, [each.under(rule, threshold) for each in simulations], full)

    among = thresholds_of(rule, strategy, file.options.samples)
    return choose_threshold(rule, losses_at, file.options.risk or 0, file.options.delta, among)
