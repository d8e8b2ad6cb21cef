"""A recipe's way from stage to stage: the model so far, and asking it for data."""

import gc
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from accelerate import PartialState

from probekit.core.console import warn
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.files import read_if_current, write_json
from probekit.core.results import FORMAT_VERSION, REPLIES, STAGES, write_records
from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.ratings import Rating
from probekit.generation.chat import CachedChatClient
from probekit.generation.interface import Generator
from probekit.generation.modes import ThinkingMode
from probekit.generation.pool import PoolGenerator
from probekit.generation.requests import GenerationConfig
from probekit.models.model import Model
from probekit.models.text import encode, render_prompt
from probekit.runtime.workers import InProcess
from probekit.training.formats import Example, tokenizer_for_tags
from probekit.training.policy import Policy, RolloutFn
from probekit.training.results import StageResults
from probekit.training.scoring import RewardModel, Scorer
from probekit.training.settings import RecipeSettings
from probekit.training.stages import Stage, StartingModel, TrainerConfig

DataRow = dict[str, Any]


@dataclass
class TrainingPipeline:
    problems: Sequence[Problem]
    ratings: Mapping[str, Rating]
    start: StartingModel
    out: Path
    generation: GenerationConfig
    templates: Templates
    settings: RecipeSettings
    trainer_config: TrainerConfig
    grader: str
    batch_size: int | None = None
    teacher_generator: Generator | None = None
    judge_generator: Generator | None = None
    reward_model: RewardModel | None = None
    fine_weight: float = 0.0
    stages: list[StageResults] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @cached_property
    def model(self) -> Model:
        """The latest, for sampling."""
        dtype = str(self.trainer_config.dtype).removeprefix("torch.")
        return Model(self.start.name, self.start.revision, str(self.trainer_config.device), dtype)

    def client(self, mode: str | None = None) -> CachedChatClient:
        generator = PoolGenerator(InProcess(self.model), self.batch_size)
        return CachedChatClient(generator, self._generation(mode), self.out / REPLIES)

    def teacher(self) -> CachedChatClient | None:
        return self._other(self.teacher_generator)

    def scorer(self) -> Scorer:
        return Scorer(
            self.templates, self.grader, self._other(self.judge_generator), self.reward_model, self.fine_weight
        )

    def build(self, name: str, builder: Callable[[Sequence[Problem]], Sequence[DataRow]]) -> list[DataRow]:
        """A stage's data, built once. Each process draws its share of the replies, and the first builds from all."""
        processes, folder = PartialState(), self.out / STAGES / name
        origin = {"format_version": FORMAT_VERSION, "lineage": self.start.lineage}
        built = read_if_current(folder / "data.json", **origin)
        if processes.num_processes > 1 and not built:
            builder(self.problems[processes.process_index :: processes.num_processes])
        processes.wait_for_everyone()
        if processes.is_main_process and not built:
            (folder / "data.json").unlink(missing_ok=True)
            write_records(folder / "data.jsonl", builder(self.problems))
            write_json(folder / "data.json", origin)
        processes.wait_for_everyone()
        records = map(json.loads, (folder / "data.jsonl").read_bytes().splitlines())
        return [{key: value for key, value in each.items() if key != "format_version"} for each in records]

    def examples(self, name: str, builder: Callable[[Sequence[Problem]], list[Example]]) -> list[Example]:
        return [Example(**each) for each in self.build(name, lambda problems: list(map(vars, builder(problems))))]

    def supervise(
        self, name: str, examples: Sequence[Example], why_fewer: str, *tags: str, start: StartingModel | None = None
    ) -> None:
        """`tags` are those that the examples teach the model to write before its reply."""
        assert self.settings.supervised
        checkpoint, rows = self.model.checkpoint, []
        tokenizer = tokenizer_for_tags(checkpoint.tokenizer, *tags) if tags else checkpoint.tokenizer
        for example in examples:
            prompt = encode(tokenizer, render_prompt(tokenizer, example.message, self.generation.system))
            completion = [*encode(tokenizer, example.completion), checkpoint.end_of_turn]
            if len(prompt) + len(completion) <= checkpoint.context:
                rows.append(
                    {"input_ids": prompt + completion, "completion_mask": [0] * len(prompt) + [1] * len(completion)}
                )
        if len(rows) < len(examples):
            self.note(f"{name}: {len(examples) - len(rows)} example(s) exceed the model's context, and are left out.")
        self._account(name, len(examples), len(rows), why_fewer)
        self._unload()
        stage = Stage(
            self.out / STAGES / name, start or self.start, tokenizer, self.settings.supervised, self.trainer_config
        )
        self._advance(stage.supervise(rows))

    def prefer(self, name: str, pairs: Sequence[dict[str, list[int]]]) -> None:
        self._account(name, len(pairs), len(pairs), "no two of their samples got different rewards")
        stage = self._reinforced(name)
        self._unload()
        self._advance(stage.prefer(pairs))

    def reinforce(self, name: str, rollout_fn: RolloutFn, mode: str | None = None) -> None:
        record = self._reinforced(name).reinforce(self.problems, rollout_fn, Policy(self.model, self._generation(mode)))
        if not any(step.get("informative") for step in record["log"]):
            self.note(
                f"{name}: no group had two different rewards, so nothing was learnt. "
                "Use easier problems, or longer responses."
            )
        if unscored := sum(step["unscored"] for step in record["log"]) / max(1, len(record["log"])):
            self.note(f"{name}: {unscored:.1%} of the rollouts could not be scored, and had no part in the updates.")
        self._advance(record)

    def note(self, note: str) -> None:
        self.notes.append(note)
        if PartialState().is_main_process:
            warn(note)

    def _generation(self, mode: str | None) -> GenerationConfig:
        return replace(self.generation, mode=ThinkingMode.of(mode, None, self.templates))

    def _other(self, generator: Generator | None) -> CachedChatClient | None:
        return (
            CachedChatClient(generator, replace(self.generation, system=None), self.out / REPLIES)
            if generator
            else None
        )

    def _reinforced(self, name: str) -> Stage:
        assert self.settings.reinforced
        return Stage(
            self.out / STAGES / name, self.start, self.model.tokenizer, self.settings.reinforced, self.trainer_config
        )

    def _account(self, name: str, built: int, usable: int, why_fewer: str) -> None:
        if not usable:
            raise ProbekitError(
                f"{name}: no problem gave an example, since {'all are too long' if built else why_fewer}. The replies "
                f"are in {self.out / REPLIES}. Try more --max-new-tokens or --samples, or a stronger model."
            )
        if lost := len(self.problems) - built:
            self.note(f"{name}: {lost} of {len(self.problems)} problems gave no example, since {why_fewer}.")

    def _unload(self) -> None:
        """Every model but the one in training makes room for it. Each loads again when it is next asked."""
        vars(self).pop("model", None)
        for other in (self.teacher_generator, self.judge_generator, self.reward_model):
            if isinstance(other, PoolGenerator | RewardModel):
                other.unload()
        gc.collect()

    def _advance(self, record: StageResults) -> None:
        self.stages.append(record)
        lineage = digest(record["inputs"], record["steps"])
        self.start = StartingModel(str(self.out / STAGES / record["name"] / "model"), None, lineage)
        self._unload()
