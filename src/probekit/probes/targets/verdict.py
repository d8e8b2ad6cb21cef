"""Whether a probe of a number, or of several classes, beats its baselines."""

from probekit.probes.results import Verdict
from probekit.probes.targets.results import METRICS, TargetEvaluation, TargetKind, metric_of
from probekit.probes.verdict import verdict_of


def target_verdict(evaluation: TargetEvaluation, kind: TargetKind) -> Verdict:
    """By the first metric. It is no win if a baseline does as well by the second."""
    (first, second), baselines = METRICS[kind], evaluation["baselines"]
    gaps = {name: metric_of(row, "difference") for name, row in baselines.items()}
    verdict = verdict_of(metric_of(evaluation, first), gaps, evaluation["problems"])
    own = metric_of(evaluation, second).numbers()[0]
    rivals = [name for name, row in baselines.items() if metric_of(row, second).numbers()[0] >= own]
    if verdict["outcome"] != "better" or not rivals:
        return verdict
    reason = f"it leads by {first}, but by {second} it is no better than {', '.join(rivals)}"
    return verdict | {"outcome": "can't tell", "reason": reason, "more_problems": None}
