"""`train`: a model and problems to a tuned model."""

import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path

import datasets
import torch
from accelerate import PartialState

from probekit.core import VERSION
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError, differences
from probekit.core.files import check_version, read_json, write_json
from probekit.core.job import ResultsJob
from probekit.core.resources import ResourceEstimate
from probekit.core.results import FORMAT_VERSION, MODEL, RECIPE, STAGES, TRAIN, withdraw_results
from probekit.data.prompts import Templates
from probekit.generation.generators import local_generator, second_generator
from probekit.generation.interface import Sampling
from probekit.generation.requests import GenerationConfig, Requests
from probekit.monitoring.checks import load_live_probe, open_probed_model, require_same_weights
from probekit.runtime.budget import capacity
from probekit.training.forks import Forking
from probekit.training.options import TrainOptions
from probekit.training.pipeline import TrainingPipeline
from probekit.training.problems import read_training_set
from probekit.training.recipes import RECIPES, RecipeConfig
from probekit.training.results import TrainResults
from probekit.training.scoring import RewardModel
from probekit.training.settings import recipe_settings
from probekit.training.stages import StartingModel, TrainerConfig

_MAY_CHANGE = (
    *("out", "problems", "max_steps", "epochs", "iterations", "save_every", "micro_batch", "batch_size", "device"),
    *("tokenizer", "templates", "judge_server", "teacher_server"),
)


class TrainJob(ResultsJob):
    """Under `accelerate launch` every process runs it, and the first writes the folder."""

    name, kind = "train", TRAIN

    def __init__(self, options: TrainOptions) -> None:
        super().__init__(options.out)
        self._options, judging, prompting = options, options.judging, options.prompting
        _refuse_sharding()
        problems, ratings = read_training_set(options, self.notes)
        settings, templates = recipe_settings(options), Templates(options.templates)
        sampling = Sampling(settings.max_new_tokens, options.temperature, settings.top_p)
        generation = GenerationConfig(
            sampling, settings.samples, options.seed, prompting.system, prompting.prompt_template
        )
        self._probe = load_live_probe(options.probe) if options.probe else None
        self._model = model = open_probed_model(options.loading, self._probe)
        Requests(local_generator(model, None), problems, replace(generation, samples=1))  # so that each prompt fits
        self._processes = PartialState(cpu=model.device.type == "cpu", timeout=timedelta(days=1))
        index = self._processes.local_process_index
        device = torch.device("cuda", index) if model.device.type == "cuda" else model.device
        self.reported, here = self._processes.is_main_process, replace(options.loading, device=str(device))
        rank = options.lora_rank if options.lora else None
        self._pipeline = TrainingPipeline(
            problems,
            ratings,
            StartingModel(model.name, model.revision, ""),
            options.out,
            generation,
            templates,
            settings,
            TrainerConfig(device, model.dtype, rank, options.micro_batch, options.save_every, options.seed),
            options.grader,
            options.batch_size,
            second_generator(
                (options.teacher, options.teacher_server, options.teacher_server_model), here, options.batch_size
            ),
            second_generator(
                (judging.judge, judging.judge_server, judging.judge_server_model), here, options.batch_size
            ),
            RewardModel(options.reward_model, here.device, here.dtype) if options.reward_model else None,
            options.fine_weight * options.fine_grained,
        )
        self._recipe = options.recorded(name for name in options.flat_fields() if name not in _MAY_CHANGE) | {
            "probe": self._probe and str(self._probe.folder),
            "problems": digest(*((each.question, each.answer, each.solution) for each in problems)),
            "templates": {name: digest(templates.texts[name]) for name in templates.replaced},
        }
        self._require_same_recipe()

    def estimate(self) -> ResourceEstimate:
        """Full tuning holds float32 weights, gradients and two moments. Activations come on top."""
        model, settings = self._model, self._pipeline.settings
        weights, exact = model.weight_bytes, model.weight_bytes * 4 // model.dtype.itemsize
        reference = exact * bool(settings.reinforced and settings.reinforced.kl)
        held = (weights if self._options.lora else 4 * exact + reference) + weights * bool(settings.reinforced)
        teacher, judge = (
            each.memory([]).weights if each else 0
            for each in (self._pipeline.teacher_generator, self._pipeline.judge_generator)
        )
        held = max(held + judge * (self._options.recipe == "pam-grpo"), weights + teacher + judge)
        stages = {"meta-star": self._options.iterations, "mersl": len(self._options.stages), "adaptive": 2}
        checkpoint, count = 3 * exact * (not self._options.lora), stages.get(self._options.recipe, 1)
        disk = count * (exact + checkpoint) + max(exact, checkpoint)
        return ResourceEstimate(
            capacity(self._pipeline.model),
            disk,
            weights=held,
            disk_is_a_limit=(self.out / STAGES).exists(),
            workers=self._processes.num_processes,
            advice="" if self._options.lora else "--lora needs far less.",
        )

    def lock(self) -> AbstractContextManager[object]:
        return super().lock() if self._processes.is_main_process else nullcontext()

    def prepare(self) -> None:
        model = self._pipeline.model
        self._recipe["weights"] = model.fingerprint
        self._require_same_recipe()
        if self._probe:
            require_same_weights(self._probe, model, model.fingerprint)
        self._processes.wait_for_everyone()

    def run(self) -> None:
        options, pipeline, main = self._options, self._pipeline, self._processes.is_main_process
        datasets.disable_progress_bars()
        if main:
            write_json(self.out / RECIPE, {"format_version": FORMAT_VERSION, **self._recipe})
        pipeline.start = self._start(digest(self._recipe))
        for note in self.notes:
            pipeline.note(note)
        RECIPES[options.recipe](pipeline, self._recipe_config())
        results: TrainResults = {
            "probekit": VERSION,
            "recipe": options.recipe,
            "started_from": options.loading.model,
            "model": str(self.out / MODEL),
            "problems": len(pipeline.problems),
            "notes": pipeline.notes,
            "settings": asdict(pipeline.settings),
            "options": self._recipe,
            "stages": pipeline.stages,
        }
        self.results = {"kind": TRAIN, **results}  # for the processes that do not save
        if main:
            withdraw_results(self.out)
            _publish(Path(pipeline.start.name), self.out / MODEL)
            self.save(results)
        self._processes.wait_for_everyone()

    def _require_same_recipe(self) -> None:
        if (path := self.out / RECIPE).exists():
            check_version(stored := read_json(path), FORMAT_VERSION, path)
            listed = {name: list(value) if isinstance(value, tuple) else value for name, value in self._recipe.items()}
            trained = any(any((self.out / STAGES).glob(f"*/{each}")) for each in ("checkpoints/*", "model"))
            if trained and (changed := differences({name: stored.get(name) for name in listed}, listed)):
                raise ProbekitError(f"{self.out} was trained another way: {changed}. Give a new --out.")

    def _start(self, lineage: str) -> StartingModel:
        """TRL loads by name, so an adapter is first merged into a folder."""
        model, merged = self._pipeline.model, self.out / STAGES / "start"
        if model.checkpoint.is_adapter and self._processes.is_main_process:
            model.checkpoint.load_weights(model.dtype, torch.device("cpu")).save_pretrained(merged)
            model.tokenizer.save_pretrained(merged)
        self._processes.wait_for_everyone()
        if model.checkpoint.is_adapter:
            return StartingModel(str(merged), None, lineage)
        return StartingModel(str(Path(model.name).expanduser()), model.revision, lineage)

    def _recipe_config(self) -> RecipeConfig:
        options = self._options
        forking = Forking(
            options.fork_signal,
            options.forks,
            options.fork_points,
            options.fork_threshold,
            options.fork_share,
            self._probe,
        )
        return RecipeConfig(options.baseline, options.parts, forking, options.iterations, options.seeds, options.stages)


def _refuse_sharding() -> None:
    if any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED")):
        raise ProbekitError(
            "Each process must hold the whole model, so FSDP and DeepSpeed are not supported. "
            "Use `accelerate launch --multi_gpu`, with --lora if the model is large."
        )


def _publish(source: Path, model: Path) -> None:
    """Whole or not at all."""
    partial = model.with_name(f".{model.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(source, partial)
    shutil.rmtree(model, ignore_errors=True)
    partial.rename(model)
