"""A stopping rule's threshold, from the samples of held-out problems."""

from collections.abc import Sequence

from probekit.data.problems import Problem
from probekit.inference.solving.results import Threshold
from probekit.inference.solving.sampling import SampleFile
from probekit.inference.solving.stopping import StoppingSimulation, choose_threshold, count_losses, thresholds_of
from probekit.inference.solving.voting import Sample, Strategy, grouped


def calibrate(file: SampleFile, problems: Sequence[Problem], strategy: Strategy, rule: str) -> Threshold:
    """The rule's threshold, from held-out problems."""
    file.draw(problems)
    problems = file.served(problems)
    drawn = file.draw(problems)
    simulations = [StoppingSimulation(samples, strategy) for samples in drawn]
    full = [each.full for each in simulations]
    tried: dict[tuple[str, int], Sample] = {}  # by name, and the tokens after which its thinking was closed

    def simulated(threshold: float) -> tuple[int, int]:
        return count_losses(rule, [each.under(rule, threshold) for each in simulations], full)

    def with_thinking_closed(threshold: float) -> tuple[int, int]:
        """A problem whose answer was wrong cannot be lost, so it is not tried."""
        places = [place for place, decision in enumerate(full) if decision.right is not False]
        solved = [file.names(problems[place]) for place in places]
        crossed = ((name, file.samples[name].crossings.get((rule, threshold))) for each in solved for name in each)
        counts = {name: count for name, count in crossed if count}
        new = {name: count for name, count in counts.items() if (name, count) not in tried}
        tried.update({(name, new[name]): sample for name, sample in file.closed_early(threshold, new).items()})
        closed = file.samples | {name: tried[name, count] for name, count in counts.items()}
        decisions = [strategy(grouped([closed[name] for name in each])) for each in solved]
        return count_losses(rule, decisions, [full[place] for place in places])[0], len(full)

    if rule == "think" and not any(key[0] == rule for each in drawn for sample in each for key in sample.crossings):
        reason = "no calibration sample has a thinking span in which its score reaches any threshold"
        return Threshold(value=None, losses=0, trials=len(full), reason=reason)
    losses_at = with_thinking_closed if rule == "think" else simulated
    among = thresholds_of(rule, strategy, file.options.samples)
    return choose_threshold(rule, losses_at, file.options.risk or 0, file.options.delta, among)
