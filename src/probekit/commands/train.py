"""`train`: a model and problems to a tuned model."""

from importlib.util import find_spec
from typing import Any

from probekit.commands.options import TrainOptions
from probekit.commands.schema import command
from probekit.core.errors import missing_extra


@command(TrainOptions)
def train(options: TrainOptions) -> dict[str, Any]:
    """Tune a model by a recipe, save it in `out/model`, and return the results.

    A second call resumes from the last checkpoint, and may raise `max_steps`. A dry run returns its estimate.
    """
    if not all(map(find_spec, ("trl", "peft", "datasets"))):
        raise missing_extra("Training", "train")
    from probekit.commands.train_job import TrainJob

    job = TrainJob(options)
    needs = job.check_resources()
    return needs if options.dry_run else job.run()
