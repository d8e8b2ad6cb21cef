"""What the control of another model says: whether the probe reads something that only this model has."""

from probekit.probes.results import OTHER_MODEL
from probekit.reports.study.metrics import Record, probes_of
from probekit.reports.study.verdicts import contests
from probekit.reports.wording import signed


def other_model_sentences(results: Record) -> list[str]:
    """The single probe meets it on equal terms. Losing to it says little of a probe's use, so that is said apart."""
    held_out = results["evaluations"][0]
    single, others = next(iter(probes_of(held_out).values())), dict(held_out["baselines"])
    control = others.pop(OTHER_MODEL, None)
    measured = [each.metric for each in contests(results, held_out, single) if control and each.metric.lead(control).ci]
    if not measured:
        return []
    metric = min(measured, key=lambda each: (each.lead(control).sign(), each.lead(control).value))
    lead = (
        f"Against the same probe on another model's activations, its lead in {metric} is {signed(metric.lead(control))}"
    )
    if metric.lead(control).sign() > 0:
        return [f"{lead}. So this model's activations tell more than that reader's."]
    outcomes = {each.outcome for each in contests(results, held_out, {**single, "baselines": others})} - {"undefined"}
    useful = " It does beat every other baseline, so it may still be of use." if outcomes == {"better"} else ""
    return [f"{lead}. So nothing shows that this model knows more of its own responses than a reader can tell.{useful}"]
