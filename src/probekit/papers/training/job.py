"""`train`: a model and problems to a tuned model."""

import shutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path

import datasets
import torch

from probekit.core import VERSION
from probekit.core.cache import cache_key
from probekit.core.console import warn
from probekit.core.digests import digest
from probekit.core.resources import ResourceEstimate
from probekit.inference.monitoring.checks import require_same_weights
from probekit.models.devices import without_cudnn_attention
from probekit.papers.training import recipes
from probekit.papers.training.estimate import estimate_training
from probekit.papers.training.options import TrainOptions
from probekit.papers.training.pipeline import TrainingPipeline
from probekit.papers.training.recipe_file import RecipeFile
from probekit.papers.training.results import TrainResults
from probekit.papers.training.sharding import prepare_sharding
from probekit.papers.training.stages import StartingModel, failed_writes_explained, on_main
from probekit.store.results import MODEL, RECIPE, REPLIES, STAGES, TRAIN, ResultsJob


class TrainJob(ResultsJob):
    """Under `accelerate launch` every process runs it, and the first writes the folder."""

    name, kind = "train", TRAIN
    outputs = (REPLIES, STAGES, MODEL, RECIPE)

    def __init__(self, options: TrainOptions) -> None:
        super().__init__(options.out)
        prepare_sharding()
        self._options = options
        self._pipeline = pipeline = TrainingPipeline(options)
        self.reported = pipeline.processes.is_main_process
        self._recipe_file = RecipeFile(pipeline)

    def estimate(self) -> ResourceEstimate:
        return estimate_training(self._pipeline)

    def lock(self) -> AbstractContextManager[object]:
        return super().lock() if self._pipeline.processes.is_main_process else nullcontext()

    def prepare(self) -> None:
        model, probe = self._pipeline.model, self._pipeline.probe
        self._recipe_file.add_weights()
        self._pipeline.inputs = cache_key(**self._recipe_file.inputs)
        if probe:
            self._pipeline.notes += require_same_weights(probe, model, model.weight_settings)

    @without_cudnn_attention()
    @failed_writes_explained()
    def run(self) -> None:
        options, pipeline = self._options, self._pipeline
        datasets.disable_progress_bars()
        on_main(self._begin)
        lineage = digest(self._recipe_file.recipe)
        if pipeline.model.checkpoint.is_adapter:
            pipeline.start = StartingModel(str(self.out / STAGES / "start"), None, lineage)
        else:
            pipeline.start = StartingModel(
                str(Path(pipeline.model.name).expanduser()), pipeline.model.revision, lineage
            )
        getattr(recipes, options.recipe.replace("-", "_"))(pipeline)
        pipeline.notes += pipeline.grading_notes()
        results: TrainResults = {
            "probekit": VERSION,
            "recipe": options.recipe,
            "started_from": options.loading.model,
            "model": str(self.out / MODEL),
            "problems": len(pipeline.problems),
            "notes": pipeline.notes,
            "settings": asdict(pipeline.settings),
            "options": self._recipe_file.recipe,
            "stages": pipeline.stages,
        }
        self.results = {"kind": TRAIN, **results}  # for the processes that do not save
        on_main(lambda: self._publish(results))

    def _begin(self) -> None:
        self._recipe_file.write()
        model, merged = self._pipeline.model, self.out / STAGES / "start"
        if model.checkpoint.is_adapter:  # TRL loads by name, so it is first merged into a folder
            model.checkpoint.load_weights(model.dtype, torch.device("cpu")).save_pretrained(merged)
            model.tokenizer.save_pretrained(merged)
        for note in self._pipeline.notes:
            warn(note)

    def _publish(self, results: TrainResults) -> None:
        """The model appears whole or not at all."""
        trained = self._pipeline.start.name
        self.save_with(lambda folder: shutil.copytree(trained, folder / MODEL), results, [MODEL])
