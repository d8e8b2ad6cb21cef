"""`train`: a model and problems to a tuned model."""

import shutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import datasets
import torch

from probekit.core import VERSION
from probekit.core.cache import cache_key
from probekit.core.console import warn
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError, differences
from probekit.core.files import check_version, read_json, write_json
from probekit.core.job import ResultsJob
from probekit.core.resources import ResourceEstimate
from probekit.core.results import FORMAT_VERSION, MODEL, RECIPE, REPLIES, STAGES, TRAIN
from probekit.data.grading.options import JUDGE
from probekit.inference.monitoring.checks import require_same_weights
from probekit.models.devices import without_cudnn_attention
from probekit.models.runtime.workers import capacity
from probekit.models.text import encode
from probekit.papers.problems import content_digest
from probekit.papers.training import recipes
from probekit.papers.training.estimate import TrainingMemory
from probekit.papers.training.examples import reference_solution
from probekit.papers.training.options import TrainOptions
from probekit.papers.training.pipeline import TrainingPipeline
from probekit.papers.training.results import TrainResults
from probekit.papers.training.sharding import is_sharded, prepare_sharding
from probekit.papers.training.stages import StartingModel, failed_writes_explained, on_main

_MAY_CHANGE = (
    *("out", "problems", "max_steps", "epochs", "iterations", "save_every", "micro_batch", "batch_size", "device"),
    *("tokenizer", "templates", "judge_server", "teacher_server", "answer_lists", "engine"),
)
# Recorded only if given, so that earlier folders resume.
_LATER = ("constrain", "tolerance", "transfer", "context_column")


class TrainJob(ResultsJob):
    """Under `accelerate launch` every process runs it, and the first writes the folder."""

    name, kind = "train", TRAIN
    outputs = (REPLIES, STAGES, MODEL, RECIPE)

    def __init__(self, options: TrainOptions) -> None:
        super().__init__(options.out)
        prepare_sharding()
        self._options = options
        self._pipeline = pipeline = TrainingPipeline(options)
        self.reported, templates = pipeline.processes.is_main_process, pipeline.templates
        self._recipe = options.recorded(
            name for name in options.flat_fields() if name not in (*_MAY_CHANGE, *_LATER)
        ) | {
            "grader": JUDGE if options.grading.grader == JUDGE else pipeline.grader.name,
            "probe": pipeline.probe and str(pipeline.probe.folder),
            "problems": digest(*((each.question, each.answer, each.solution) for each in pipeline.problems)),
            "templates": {name: digest(templates.texts[name]) for name in templates.replaced},
        }
        given = options.recorded(_LATER)
        self._recipe |= {name: value for name, value in given.items() if value not in (None, ()) and value is not False}
        self._inputs = self._known_inputs()
        self._require_same_recipe()

    def estimate(self) -> ResourceEstimate:
        """It assumes that every response runs to its limit, so only the weights can get a job refused."""
        options, pipeline = self._options, self._pipeline
        model, reinforced, processes = pipeline.model, pipeline.settings.reinforced, pipeline.processes.num_processes
        memory = TrainingMemory(model, options.lora, processes if is_sharded() else 1)
        held = memory.state_bytes(bool(reinforced and reinforced.kl))
        if reinforced:
            held += memory.sampler_bytes(options.engine == "vllm", options.recipe == "fork-grpo")
        teacher, judge = (each.memory([]).weights if each else 0 for each in (pipeline.teacher, pipeline.judge))
        scorers = judge + (pipeline.reward_model.weight_bytes if pipeline.reward_model else 0)
        scores_meanwhile = options.recipe == "pam-grpo" or (pipeline.judge and pipeline.settings.reinforced)
        length = min(model.context, pipeline.longest_prompt + self._longest_completion())
        rows = options.micro_batch * (2 if options.recipe == "pam-dpo" else 1)
        count = {"meta-star": options.iterations, "mersl": len(options.stages), "adaptive": 2}.get(options.recipe, 1)
        exact = memory.float32_bytes
        checkpoint = 0 if options.lora else 3 * exact
        return ResourceEstimate(
            capacity(model),
            disk=count * (exact + checkpoint) + max(exact, checkpoint),
            working=memory.activation_bytes(rows * length),
            weights=max(held + scorers * bool(scores_meanwhile), model.weight_bytes + teacher + scorers),
            host=exact * is_sharded(),  # each process loads the whole model before it is sharded
            disk_is_a_limit=(self.out / STAGES).exists(),
            workers=processes,
            advice="" if options.lora else "--lora needs far less, and so does FSDP over several GPUs.",
        )

    def _longest_completion(self) -> int:
        options, pipeline = self._options, self._pipeline
        limit = pipeline.settings.max_new_tokens
        if options.recipe != "sft":
            # A corrector's prompt holds two responses, and a first round's example a plan and a solution.
            return limit * {"mersl": 3, "meta-star": 2}.get(options.recipe, 1)
        solution = max(map(reference_solution, pipeline.problems), key=len)
        return len(encode(pipeline.model.tokenizer, solution)) + limit * ("plan" in options.taught_parts)

    def lock(self) -> AbstractContextManager[object]:
        return super().lock() if self._pipeline.processes.is_main_process else nullcontext()

    def prepare(self) -> None:
        model, probe = self._pipeline.model, self._pipeline.probe
        self._recipe |= model.identity.settings("weights")
        self._inputs |= self._pipeline.fingerprints()
        self._require_same_recipe()
        self._pipeline.inputs = cache_key(**self._inputs)
        if probe:
            self._pipeline.notes += require_same_weights(probe, model, model.weight_settings)

    @without_cudnn_attention()
    @failed_writes_explained()
    def run(self) -> None:
        options, pipeline = self._options, self._pipeline
        datasets.disable_progress_bars()
        on_main(self._begin)
        if pipeline.model.checkpoint.is_adapter:
            pipeline.start = StartingModel(str(self.out / STAGES / "start"), None, digest(self._recipe))
        else:
            name = str(Path(pipeline.model.name).expanduser())
            pipeline.start = StartingModel(name, pipeline.model.revision, digest(self._recipe))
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
            "options": self._recipe,
            "stages": pipeline.stages,
        }
        self.results = {"kind": TRAIN, **results}  # for the processes that do not save
        on_main(lambda: self._publish(results))

    def _known_inputs(self) -> dict[str, object]:
        """What else decides the data and the rewards, as far as that is known before any weights load.

        It is kept apart from the recipe, whose digest names the stages of earlier folders.
        """
        pipeline, checkpoint = self._pipeline, self._pipeline.model.checkpoint
        found: dict[str, object] = {
            "ids_and_columns": content_digest(pipeline.problems),
            "prompts": cache_key(texts=pipeline.templates.texts, chat=checkpoint.tokenizer.chat_template),
            "model_config": cache_key(config=checkpoint.behaviour.current, tokens=pipeline.model.tokenizer_fingerprint),
            "stop_ids": sorted(checkpoint.stop_ids),
        }
        if pipeline.probe:
            found["probe_weights"] = cache_key(probe=replace(pipeline.probe, folder=Path()))
        if self._options.grades and not pipeline.judge:
            found["grader_identity"] = pipeline.grader.identity
        return found

    def _require_same_recipe(self) -> None:
        path, stages = self.out / RECIPE, self.out / STAGES
        if not path.exists():
            return
        check_version(stored := read_json(path), FORMAT_VERSION, path)
        if not any(any(stages.glob(f"*/{each}")) for each in ("checkpoints/*", "model")):
            return
        listed = {name: list(value) if isinstance(value, tuple) else value for name, value in self._recipe.items()}
        listed |= {name: value for name, value in self._inputs.items() if name in stored and name != "grader_identity"}
        if changed := differences(stored, listed, (*listed, *_LATER)):
            raise ProbekitError(f"{self.out} was trained another way: {changed}. Give a new --out.")
        if self._inputs.get("grader_identity") not in (None, stored.get("grader_identity")):
            cause = "Its rules, its function's file or its judge have changed"
            if callable(self._options.grading.grader):
                cause = "A function may have changed unseen, so only one that is given as file.py:function resumes"
            raise ProbekitError(f"{self.out} was trained with another grader. {cause}. Give a new --out.")

    def _begin(self) -> None:
        write_json(self.out / RECIPE, {"format_version": FORMAT_VERSION, **self._recipe, **self._inputs})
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
