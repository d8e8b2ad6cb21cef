"""Checking a training job, and running its recipe."""

import os
import shutil
from contextlib import ExitStack
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import datasets
import torch
from accelerate import PartialState

import probekit
from probekit.commands.options import TrainOptions
from probekit.commands.report import report
from probekit.commands.second import second_generator
from probekit.core.console import say
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError, differences
from probekit.core.files import check_version, read_json, write_json
from probekit.core.results import (
    FORMAT_VERSION,
    MODEL,
    RECIPE,
    STAGES,
    TRAIN,
    earlier_results,
    withdraw_results,
    write_results,
    writing_results,
)
from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.ratings import LEVELS, Rating, read_ratings
from probekit.data.sets import load_problems
from probekit.generation.interface import Sampling
from probekit.generation.pool import PoolGenerator
from probekit.generation.requests import GenerationConfig, Requests
from probekit.models.model import Model
from probekit.monitoring.checks import load_live_probe, require_same_setup, require_same_weights
from probekit.reporting.summary import Results
from probekit.runtime.budget import ResourceEstimate, capacity, check_resources
from probekit.runtime.workers import InProcess
from probekit.training.forks import Forking
from probekit.training.pipeline import TrainingPipeline
from probekit.training.recipes import RECIPES, RecipeConfig
from probekit.training.scoring import RewardModel
from probekit.training.settings import DEFAULTS, OptimizerConfig, RecipeSettings
from probekit.training.stages import StartingModel, TrainerConfig

_MAY_CHANGE = (
    *("out", "problems", "max_steps", "epochs", "iterations", "save_every", "micro_batch", "batch_size", "device"),
    *("dry_run", "templates", "judge_server", "teacher_server"),
)


class TrainJob:
    """Making one checks everything that can be checked without the weights."""

    def __init__(self, options: TrainOptions) -> None:
        self._options, self._notes = options, list[str]()
        earlier_results(options.out, TRAIN)
        _refuse_sharding()
        problems, ratings = self._read()
        settings, templates = _settings(options), Templates(options.templates)
        sampling = Sampling(settings.max_new_tokens, options.temperature, settings.top_p)
        generation = GenerationConfig(sampling, settings.samples, options.seed, options.system, options.prompt_template)
        self._model = model = Model(options.model, options.revision, options.device, options.dtype)
        Requests(PoolGenerator(InProcess(model), None), problems, replace(generation, samples=1))  # so each prompt fits
        self._processes = PartialState(cpu=model.device.type == "cpu", timeout=timedelta(days=1))
        index = self._processes.local_process_index
        device = torch.device("cuda", index) if model.device.type == "cuda" else model.device
        self._probe = load_live_probe(options.probe) if options.probe else None
        if self._probe:
            require_same_setup(self._probe, model)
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
            second_generator(options, "teacher", str(device)),
            second_generator(options, "judge", str(device)),
            RewardModel(options.reward_model, str(device), options.dtype) if options.reward_model else None,
            options.fine_weight * options.fine_grained,
        )
        self._recipe = {name: value for name, value in asdict(options).items() if name not in _MAY_CHANGE} | {
            "probe": options.probe and str(options.probe),
            "problems": digest(*((each.question, each.answer, each.solution) for each in problems)),
            "templates": {name: digest(templates.texts[name]) for name in templates.replaced},
        }
        self._require_same_recipe(self._recipe)

    def check_resources(self) -> dict[str, int]:
        """Full tuning holds float32 weights, gradients and two moments. Activations come on top."""
        model, settings = self._model, self._pipeline.settings
        weights, exact = model.weight_bytes, model.weight_bytes * 4 // model.dtype.itemsize
        reference = exact * bool(settings.reinforced and settings.reinforced.kl)
        held = (weights if self._options.lora else 4 * exact + reference) + weights * bool(settings.reinforced)
        teacher, judge = (
            each.memory([])[0].weights if each else 0
            for each in (self._pipeline.teacher_generator, self._pipeline.judge_generator)
        )
        held = max(held + judge * (self._options.recipe == "pam-grpo"), weights + teacher + judge)
        stages = {"meta-star": self._options.iterations, "mersl": len(self._options.stages), "adaptive": 2}
        checkpoint, count = 3 * exact * (not self._options.lora), stages.get(self._options.recipe, 1)
        disk = count * (exact + checkpoint) + max(exact, checkpoint)
        estimate = ResourceEstimate(disk, 0, 0, held, disk_is_a_limit=(self._options.out / STAGES).exists())
        try:
            return check_resources(
                "train", estimate, self._options.out, capacity(self._pipeline.model), self._processes.num_processes
            )
        except ProbekitError as error:
            raise ProbekitError(f"{error}{'' if self._options.lora else ' --lora needs far less.'}") from None

    def run(self) -> dict[str, Any]:
        options, pipeline, main = self._options, self._pipeline, self._processes.is_main_process
        datasets.disable_progress_bars()
        with ExitStack() as held:
            recipe = self._recipe | {"weights": pipeline.model.fingerprint}
            self._require_same_recipe(recipe)
            if self._probe:
                require_same_weights(self._probe, pipeline.model, pipeline.model.fingerprint)
            self._processes.wait_for_everyone()
            if main:
                held.enter_context(writing_results(options.out, TRAIN))
                write_json(options.out / RECIPE, {"format_version": FORMAT_VERSION, **recipe})
            pipeline.start = self._start(digest(recipe))
            for note in self._notes:
                pipeline.note(note)
            RECIPES[options.recipe](pipeline, self._recipe_config())
            figures: dict[str, Any] = {
                "kind": TRAIN,
                "probekit": probekit.__version__,
                "recipe": options.recipe,
                "started_from": options.model,
            }
            figures |= {"model": str(options.out / MODEL), "problems": len(pipeline.problems), "notes": pipeline.notes}
            figures |= {"settings": asdict(pipeline.settings), "options": recipe, "stages": pipeline.stages}
            if main:
                withdraw_results(options.out)
                _publish(Path(pipeline.start.name), options.out / MODEL)
                figures = write_results(options.out, TRAIN, figures)
                say(f"Wrote {report(options.out)}")
        self._processes.wait_for_everyone()
        return Results(figures, options.out)

    def _read(self) -> tuple[list[Problem], dict[str, Rating]]:
        """The problems that the recipe can use, each once."""
        options, problems, ratings = self._options, dict[str, Problem](), dict[str, Rating]()
        columns = {"question_column": options.question_column, "answer_column": options.answer_column}
        rated = options.recipe == "mersl" or (
            options.recipe == "sft" and "difficulty" in options.parts and not options.baseline
        )
        for source in options.problems:
            own = self._usable(source, load_problems(source, limit=options.limit, seed=options.seed, **columns))
            if clash := next((p for p in own if problems.get(p.problem_id, p).answer != p.answer), None):
                raise ProbekitError(
                    f"The problem {clash.problem_id} of {source} has another answer in an earlier set. Remove one."
                )
            problems |= {problem.problem_id: problem for problem in own}
            if rated:
                found = read_ratings(own, options.difficulty_column, options.difficulty_bounds).by_problem
                default = Rating(LEVELS.index(options.unrated), options.unrated, frozenset([options.unrated]))
                ratings |= {problem.problem_id: found.get(problem.problem_id, default) for problem in own}
                if len(found) < len(own):
                    self._notes.append(
                        f"{len(own) - len(found)} problem(s) of {source} are unrated, and count as {options.unrated}."
                    )
        return list(problems.values()), ratings

    def _usable(self, source: str, problems: list[Problem]) -> list[Problem]:
        options = self._options
        if options.recipe == "pam-sft" or options.judge or options.reward_model:
            return problems
        needed = "worked solution" if options.recipe == "sft" else "reference answer"
        usable = [problem for problem in problems if problem.answer and (problem.solution or options.recipe != "sft")]
        if not usable:
            remedy = "Name the column with --answer-column" + ", or give --reward-model or --judge" * (
                "pam" in options.recipe
            )
            remedy = "Put them in a column named solution, or use meta-star" if options.recipe == "sft" else remedy
            raise ProbekitError(f"{options.recipe} needs a {needed} for each problem, and {source} has none. {remedy}.")
        if len(usable) < len(problems):
            self._notes.append(
                f"{len(problems) - len(usable)} problem(s) of {source} have no {needed}, and are left out."
            )
        return usable

    def _require_same_recipe(self, recipe: dict[str, Any]) -> None:
        if (path := self._options.out / RECIPE).exists():
            check_version(stored := read_json(path), FORMAT_VERSION, path)
            listed = {name: list(value) if isinstance(value, tuple) else value for name, value in recipe.items()}
            trained = any(any((self._options.out / STAGES).glob(f"*/{each}")) for each in ("checkpoints/*", "model"))
            if trained and (changed := differences({name: stored.get(name) for name in listed}, listed)):
                raise ProbekitError(f"{self._options.out} was trained another way: {changed}. Give a new --out.")

    def _start(self, lineage: str) -> StartingModel:
        """TRL loads by name, so an adapter is first merged into a folder."""
        model, merged = self._pipeline.model, self._options.out / STAGES / "start"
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


def _settings(options: TrainOptions) -> RecipeSettings:
    def given(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(options, name)) is not None}

    def changed(stage: OptimizerConfig | None) -> OptimizerConfig | None:
        values = given("learning_rate", "step_problems", "epochs", "max_steps", "kl")
        values = {"max_steps": None, **values} if options.epochs else values
        return stage and replace(stage, **values)

    usual = replace(DEFAULTS[options.recipe], **given("samples", "max_new_tokens", "top_p"))
    return replace(usual, supervised=changed(usual.supervised), reinforced=changed(usual.reinforced))


def _publish(source: Path, model: Path) -> None:
    """Whole or not at all."""
    partial = model.with_name(f".{model.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(source, partial)
    shutil.rmtree(model, ignore_errors=True)
    partial.rename(model)
