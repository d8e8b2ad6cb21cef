"""A recipe's way from stage to stage: the model so far, and asking it for data."""

import gc
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import TypeVar

from accelerate import PartialState

from probekit.core.console import warn
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.files import read_if_current, read_json, write_json
from probekit.data.grading.accuracy import is_right
from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.traces import Trace
from probekit.engines.chat import CachedChatClient, Turn
from probekit.engines.constrained import chat_client
from probekit.engines.engine import Engine
from probekit.engines.graders import open_grader
from probekit.engines.interface import Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.engines.registry import open_second_engine
from probekit.engines.requests import GenerationConfig, Requests
from probekit.inference.monitoring.checks import (
    load_live_probe,
    open_probed_model,
    prefer_set_systems,
    require_as_trained,
    require_running_score,
    trained_settings,
)
from probekit.models.model import Model
from probekit.models.modes import ThinkingMode
from probekit.models.text import encode, render_prompt
from probekit.papers.training.formats import Example, TokenRow, tokenizer_for_tags
from probekit.papers.training.options import TrainOptions
from probekit.papers.training.problems import read_training_set
from probekit.papers.training.registry import RECIPES, OptimizerConfig
from probekit.papers.training.results import StageResults
from probekit.papers.training.rollouts import Policy, RolloutFn, plain_turns
from probekit.papers.training.scoring import RewardModel, Scorer
from probekit.papers.training.sharding import require_accelerators
from probekit.papers.training.stages import Stage, StartingModel
from probekit.store.results import FORMAT_VERSION, REPLIES, STAGES, read_records, write_records

Data = TypeVar("Data", Example, TokenRow)
Builder = Callable[["TrainingPipeline", Sequence[Problem]], list[Data]]


class TrainingPipeline:
    """Making one checks the problems and the models, and loads no weights."""

    def __init__(self, options: TrainOptions) -> None:
        self.options, self.stages, self.notes = options, list[StageResults](), list[str]()
        self.problems, self.ratings = read_training_set(options, self.notes)
        self.settings = options.settings
        self.templates = Templates(options.templates).only(RECIPES[options.recipe].templates)
        sampling = Sampling(self.settings.max_new_tokens, options.temperature, self.settings.top_p)
        self.probe = probe = load_live_probe(options.probe, transfer=options.transfer) if options.probe else None
        given = {name: value for name, value in options.prompting.keywords().items() if value is not None}
        prompting = trained_settings(probe, given) | given
        system, template = prompting.get("system"), prompting.get("prompt_template")
        generation = GenerationConfig(sampling, self.settings.samples, options.seed, system, template)
        self.generation = prefer_set_systems(generation, options.prompting, self.problems)
        model = open_probed_model(options.loading, probe)
        if probe:
            require_running_score(probe, "--fork-signal probe")
            self.notes += require_as_trained(probe, model, self.generation, self.problems)
        if model.dtype_name == "float16":
            raise ProbekitError("The probe reads float16, which training cannot use. Give --dtype, with --transfer.")
        require_accelerators(model.device)
        requests = Requests(LocalEngine(model, None), self.problems, replace(self.generation, samples=1))
        self.longest_prompt = max(map(requests.prompt_tokens, requests.wanted))
        self.start = StartingModel(model.name, model.revision, "")
        self.processes = PartialState(cpu=model.device.type == "cpu", timeout=timedelta(days=1))
        device = f"cuda:{self.processes.local_process_index}" if model.device.type == "cuda" else str(model.device)
        self._loading = loading = replace(options.loading, device=device, dtype=model.dtype_name)
        teacher = options.teacher, options.teacher_server, options.teacher_server_model
        self.teacher = open_second_engine(teacher, loading, options.batch_size, role="teacher")
        is_both = teacher == options.judging.names and not options.teacher_server  # so it is in memory only once
        self.judge = self.teacher if is_both else open_second_engine(options.judging.names, loading, options.batch_size)
        self.grader = open_grader(options.grading, options.out / REPLIES, options.templates, judge=self.judge)
        self.reward_model = RewardModel(options.reward_model, loading) if options.reward_model else None
        self.inputs = ""  # a digest of what the data and the rewards depend on, beyond the model's lineage
        self._clients: list[CachedChatClient] = []  # of the teacher and the judge, whose servers may refuse a request
        self.unjudged = 0  # replies that the data in the making could not use

    @cached_property
    def model(self) -> Model:
        """The latest, for sampling."""
        return Model(self.start.name, self.start.revision, self._loading.device, self._loading.dtype, is_updated=True)

    def client(self, mode: str | None = None) -> CachedChatClient:
        engine = LocalEngine(self.model, self.options.batch_size)
        return chat_client(engine, self._generation(mode), self.options.out / REPLIES, self.options.judging.constrain)

    def writer(self) -> CachedChatClient:
        """Of plans and blocks: the teacher, or else the model itself."""
        return self._second_client(self.teacher, self.options.teacher_thinking) if self.teacher else self.client()

    def scorer(self) -> Scorer:
        options = self.options
        judge = self._second_client(self.judge, options.judge_thinking) if self.judge else None
        weight = options.fine_weight if options.fine_grained else 0
        return Scorer(self.templates, self.grader, judge, self.reward_model, weight)

    def turn(self, problem: Problem, role: str, template: str, sample: int = 0, **values: str) -> Turn:
        return Turn(problem, role, self.templates(template, question=problem.question, **values), sample)

    def sample(
        self, problems: Sequence[Problem], mode: str | None = None, samples: int | None = None
    ) -> list[tuple[Problem, Trace]]:
        turns = plain_turns(self.generation, problems, samples)
        return [(turn.problem, reply) for turn, reply in zip(turns, self.client(mode).ask(turns), strict=True)]

    def retries(self, problems: Sequence[Problem], done: Container[str]) -> Iterator[tuple[int, list[Problem]]]:
        """Each sample's number, and the problems whose ids the caller has not yet added to `done`."""
        for sample in range(self.generation.samples):
            waiting = [problem for problem in problems if problem.problem_id not in done]
            if waiting:
                yield sample, waiting

    def is_right(self, reply: Trace) -> bool | None:
        right = is_right(reply, self.grader)
        self.unjudged += right is None
        return right

    def example(self, problem: Problem, completion: str, by_writer: bool = False) -> Example:
        """A reply to the plain problem. `by_writer` says that it holds a plan or a block from `writer`."""
        message = plain_turns(self.generation, [problem], 1)[0].message
        teacher = self.teacher.checkpoint.name if self.teacher and by_writer else None
        return Example(problem_id=problem.problem_id, message=message, completion=completion, labelled_by=teacher)

    def build(self, name: str, builder: Builder[Data]) -> list[Data]:
        """A stage's data, built once unless a request was refused.

        Each process draws its share of the replies, and the first builds from all.
        """
        processes, folder = self.processes, self.options.out / STAGES / name
        origin = {"format_version": FORMAT_VERSION, "lineage": self.start.lineage, "inputs": self.inputs}
        built = read_if_current(folder / "data.json", **origin, refused=None)
        if processes.num_processes > 1 and not built:
            builder(self, self.problems[processes.process_index :: processes.num_processes])
        processes.wait_for_everyone()
        if processes.is_main_process and not built:
            (folder / "data.json").unlink(missing_ok=True)
            self.unjudged, self._clients = 0, []
            write_records(folder / "data.jsonl", builder(self, self.problems))
            refused = sum(len(client.refused) for client in self._clients)
            write_json(folder / "data.json", origin | {"unjudged": self.unjudged, "refused": refused or None})
        processes.wait_for_everyone()
        counts = read_json(folder / "data.json")
        if refused := counts.get("refused"):
            self.note(f"{name}: {refused} request(s) were refused. Run the command again to try them again.")
        if unjudged := counts["unjudged"]:
            self.note(f"{name}: {unjudged} answer(s) could not be judged, and gave no example.")
        records = read_records(folder / "data.jsonl")
        for record in records:
            del record["format_version"]
        return records

    def supervise(
        self, name: str, builder: Builder[Example], why_fewer: str, *tags: str, start: StartingModel | None = None
    ) -> None:
        """`tags` are those that the examples teach the model to write before its reply."""
        examples, checkpoint, rows = self.build(name, builder), self.model.checkpoint, []
        tokenizer = tokenizer_for_tags(checkpoint.tokenizer, *tags) if tags else checkpoint.tokenizer
        problems = {problem.problem_id: problem for problem in self.problems}
        for example in examples:
            chat = self.generation.chat(problems[example["problem_id"]])
            prompt = encode(tokenizer, render_prompt(tokenizer, example["message"], chat.system, (), chat.tools))
            completion = [*encode(tokenizer, example["completion"]), checkpoint.end_of_turn]
            mask = [0] * len(prompt) + [1] * len(completion)
            if len(mask) <= checkpoint.context_length:
                rows.append({"input_ids": prompt + completion, "completion_mask": mask})
        if len(rows) < len(examples):
            self.note(f"{name}: {len(examples) - len(rows)} example(s) exceed the model's context, and are left out.")
        self._require_examples(name, len(examples), len(rows), why_fewer)
        stage = replace(
            self._stage(name, self.settings.supervised, len(rows)), start=start or self.start, tokenizer=tokenizer
        )
        self._unload()
        self._advance(stage.supervise(rows))

    def prefer(self, name: str, builder: Builder[TokenRow]) -> None:
        pairs = self.build(name, builder)
        self._require_examples(name, len(pairs), len(pairs), "no two of their samples got different rewards")
        stage = self._stage(name, self.settings.reinforced, len(pairs))
        self._unload()
        self._advance(stage.prefer(pairs))

    def reinforce(self, name: str, rollout_fn: RolloutFn, mode: str | None = None) -> None:
        stage = self._stage(name, self.settings.reinforced, len(self.problems))
        if self.options.engine == "vllm":
            self.model.unload()
        record = stage.reinforce(self.problems, rollout_fn, Policy(self.model, self._generation(mode)))
        if not any(step.get("informative") for step in record["log"]):
            self.note(
                f"{name}: no group had two different rewards, so nothing was learnt. "
                "Use easier problems, or longer responses."
            )
        unscored = sum(step["unscored"] for step in record["log"]) / max(1, len(record["log"]))
        if unscored:
            self.note(
                f"{name}: {unscored:.1%} of the rollouts could not be scored. They earned what a wrong one does, "
                "and are left out of the mean reward."
            )
        self._advance(record)

    def note(self, note: str) -> None:
        if note in self.notes:
            return
        self.notes.append(note)
        if self.processes.is_main_process:
            warn(note)

    def grading_notes(self) -> list[str]:
        notes = self.grader.notes if self.options.grades else []
        if self.judge and "pam" in self.options.recipe:
            return [*notes, f"Any scores from 1 to 5 are model-labelled by {self.judge.checkpoint.name}."]
        return notes

    def _generation(self, mode: str | None) -> GenerationConfig:
        return replace(self.generation, mode=ThinkingMode.of(mode, None, self.templates))

    def _second_client(self, engine: Engine, mode: str | None) -> CachedChatClient:
        generation = replace(self._generation(mode), system=None, template=None)
        client = chat_client(engine, generation, self.options.out / REPLIES, self.options.judging.constrain)
        self._clients.append(client)
        return client

    def _stage(self, name: str, optimizer: OptimizerConfig | None, examples: int) -> Stage:
        assert optimizer
        folder, model, processes = self.options.out / STAGES / name, self.model, self.processes.num_processes
        stage = Stage(folder, self.start, model.tokenizer, model.device, model.dtype, optimizer, self.options)
        taken, asked = stage.per_process(examples) * processes, min(optimizer.step_problems, examples)
        if taken != asked:
            self.note(f"{name}: {processes} processes take {taken} problems a step, not {asked}.")
        return stage

    def _require_examples(self, name: str, built: int, usable: int, why_fewer: str) -> None:
        if not usable:
            raise ProbekitError(
                f"{name}: no problem gave an example, since {'all are too long' if built else why_fewer}. The replies "
                f"are in {self.options.out / REPLIES}. Try more --max-new-tokens or --samples, or a stronger model."
            )
        lost = len(self.problems) - built
        if lost:
            self.note(f"{name}: {lost} of {len(self.problems)} problems gave no example, since {why_fewer}.")

    def _unload(self) -> None:
        """Every model but the one in training makes room for it. Each loads again when it is next asked."""
        vars(self).pop("model", None)
        for other in (self.teacher, self.judge, self.reward_model):
            if other:
                other.unload()
        gc.collect()

    def _advance(self, record: StageResults) -> None:
        self.stages.append(record)
        lineage = digest(record["inputs"], record["steps"])
        self.start = StartingModel(str(self.options.out / STAGES / record["name"] / "model"), None, lineage)
        self._unload()
