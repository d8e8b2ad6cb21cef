"""`recipe.json`: all that decides a tuned model, by which a folder is resumed or refused."""

from dataclasses import replace
from pathlib import Path

from probekit.core.cache import cache_key
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.files import check_version, read_json, write_json
from probekit.data.grading.options import JUDGE
from probekit.models.fingerprints import chat_template_setting
from probekit.papers.problems import content_digest
from probekit.papers.training.pipeline import TrainingPipeline
from probekit.store.migrations.training import upgraded
from probekit.store.results import FORMAT_VERSION, RECIPE, STAGES
from probekit.store.settings import differences

_MAY_CHANGE = (
    *("out", "problems", "max_steps", "epochs", "iterations", "save_every", "micro_batch", "batch_size", "device"),
    *("tokenizer", "templates", "judge_server", "teacher_server", "answer_lists", "engine"),
)
_RECORDED_IF_GIVEN = (  # a new option belongs here
    *("constrain", "tolerance", "transfer", "context_column"),
    *("teacher_thinking", "judge_thinking"),
)


class RecipeFile:
    """Making one refuses a folder that was trained another way, as far as that is known before any weights load.

    The digest of `recipe` names the stages on disk, so it must not change for the same options. Whatever else decides
    the data and the rewards is in `inputs`.
    """

    def __init__(self, pipeline: TrainingPipeline) -> None:
        self._pipeline, self._out = pipeline, pipeline.options.out
        self.recipe, self.inputs = _recipe(pipeline), _inputs(pipeline)
        self._require_same()

    def add_weights(self) -> None:
        """Of every model that writes or scores. A teacher or a judge is unloaded again."""
        pipeline = self._pipeline
        self.recipe |= pipeline.model.weight_settings
        if pipeline.options.grades:
            self.inputs["grader_identity"] = pipeline.grader.identity
        for role, engine in (("teacher", pipeline.teacher), ("judge", pipeline.judge)):
            if engine:
                served_as = engine.settings().get("server_model")
                self.inputs[f"{role}_weights"] = digest(engine.fingerprint()["weights"], served_as)
                engine.unload()
        if pipeline.reward_model:
            self.inputs["reward_model_weights"] = pipeline.reward_model.fingerprint()
        self._require_same()

    def write(self) -> None:
        write_json(self._out / RECIPE, {"format_version": FORMAT_VERSION, **self.recipe, **self.inputs})

    def _require_same(self) -> None:
        out = self._out
        if not (out / RECIPE).exists():
            return
        stored = read_json(out / RECIPE)
        check_version(stored, FORMAT_VERSION, out / RECIPE)
        if not any(any((out / STAGES).glob(f"*/{each}")) for each in ("checkpoints/*", "model")):
            return
        given = {name: list(value) if isinstance(value, tuple) else value for name, value in self.recipe.items()}
        given |= self.inputs
        grader = given.pop("grader_identity", None)
        changed = differences(upgraded(stored, self.inputs), given, (*given, *_RECORDED_IF_GIVEN))
        if changed:
            raise ProbekitError(f"{out} was trained another way: {changed}. Give a new --out.")
        if grader not in (None, stored.get("grader_identity")):
            cause = "Its rules, its function's file or its judge have changed"
            if callable(self._pipeline.options.grading.grader):
                cause = "A function may have changed unseen, so only one that is given as file.py:function resumes"
            raise ProbekitError(f"{out} was trained with another grader. {cause}. Give a new --out.")


def _recipe(pipeline: TrainingPipeline) -> dict[str, object]:
    options, templates = pipeline.options, pipeline.templates
    recipe = options.recorded(name for name in options.flat_fields() if name not in _MAY_CHANGE + _RECORDED_IF_GIVEN)
    recipe |= {
        "grader": JUDGE if options.grading.grader == JUDGE else pipeline.grader.name,
        "probe": pipeline.probe and str(pipeline.probe.folder),
        "problems": digest(*((each.question, each.answer, each.solution) for each in pipeline.problems)),
        "templates": {name: digest(text) for name, text in templates.replaced.items()},
    }
    optional = options.recorded(_RECORDED_IF_GIVEN)
    return recipe | {name: value for name, value in optional.items() if value not in (None, ()) and value is not False}


def _inputs(pipeline: TrainingPipeline) -> dict[str, object]:
    model, checkpoint = pipeline.model, pipeline.model.checkpoint
    inputs: dict[str, object] = {
        "ids_and_columns": content_digest(pipeline.problems),
        "prompts": {name: digest(text) for name, text in pipeline.templates.texts.items()},
        **chat_template_setting(checkpoint.tokenizer),
        "model_config": cache_key(config=checkpoint.config_settings["config"], tokens=model.tokenizer_fingerprint),
        "stop_ids": sorted(checkpoint.stop_ids),
    }
    if pipeline.probe:
        inputs["probe_weights"] = cache_key(probe=replace(pipeline.probe, folder=Path()))
    if pipeline.options.grades and not pipeline.judge:  # a judge's identity needs its weights
        inputs["grader_identity"] = pipeline.grader.identity
    return inputs
