"""The public functions. Each names its options and its job: the checks and the work are in the packages."""

from probekit.reports.registry import register_page

register_page("solve.loop", "probekit.papers.loop.page:LoopPage")
register_page("eval", "probekit.papers.evals.page:EvalPage")
register_page("train", "probekit.papers.training.page:TrainPage")
