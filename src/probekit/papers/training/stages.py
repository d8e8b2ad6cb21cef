"""One stage of a recipe: from a model and its data, through TRL, to a merged model. It resumes from its checkpoint."""

import gc
import json
import math
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import trl
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, fsdp2_prepare_model
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback, TrainerState

from probekit.core.console import progress, say
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.files import read_if_current, write_json
from probekit.data.problems import Problem
from probekit.models.checkpoints import Checkpoint
from probekit.papers.training.formats import TokenRow
from probekit.papers.training.options import TrainOptions
from probekit.papers.training.registry import OptimizerConfig
from probekit.papers.training.results import StageResults
from probekit.papers.training.rollouts import Policy, RolloutFn
from probekit.papers.training.sharding import is_on, is_sharded, require_same_shards, trained_weights
from probekit.papers.training.trainers import PreferenceTrainer, RolloutTrainer, SupervisedTrainer
from probekit.store.results import FORMAT_VERSION, write_records

VLLM_SHARE = 0.3  # of each GPU, for vLLM's weights and cache


@dataclass(frozen=True)
class StartingModel:
    """The model that a stage begins from. `lineage` changes whenever its weights do."""

    name: str
    revision: str | None
    lineage: str


@dataclass(frozen=True)
class Stage:
    folder: Path
    start: StartingModel
    tokenizer: Any
    device: torch.device
    dtype: torch.dtype  # of the computation
    optimizer: OptimizerConfig
    options: TrainOptions

    def supervise(self, rows: Sequence[TokenRow]) -> StageResults:
        config = trl.SFTConfig(**self._settings(len(rows)), max_length=None, completion_only_loss=True)
        return self._run(SupervisedTrainer, config, rows, rows)

    def prefer(self, rows: Sequence[TokenRow]) -> StageResults:
        config = trl.DPOConfig(**self._settings(len(rows)), max_length=None, beta=self.optimizer.kl)
        return self._run(PreferenceTrainer, config, rows, rows)

    def reinforce(self, problems: Sequence[Problem], rollout_fn: RolloutFn, policy: Policy) -> StageResults:
        most = policy.generation.samples * rollout_fn.per_sample
        config = trl.GRPOConfig(
            **self._settings(len(problems), most, rollout_fn.steps_per_batch),
            num_generations=most,
            temperature=policy.generation.sampling.temperature,
            beta=self.optimizer.kl,
            loss_type="grpo",
            use_bias_correction_kl=False,
            disable_dropout=True,
            **_vllm_settings(policy) if self.options.engine == "vllm" else {},
        )
        trainer = partial(RolloutTrainer, rollout_fn, policy, problems, self.per_process(len(problems)))
        return self._run(trainer, config, [{"prompt": ""}], [problem.problem_id for problem in problems])

    def per_process(self, count: int) -> int:
        """The problems or examples that one process takes in a step."""
        processes = PartialState().num_processes
        if count < processes:
            raise ProbekitError(f"{count} example(s) cannot be shared among {processes} processes. Use fewer.")
        return max(1, min(self.optimizer.step_problems, count) // processes)

    def _settings(self, count: int, rows_each: int = 1, steps_per_batch: int = 1) -> dict[str, Any]:
        optimizer, options, each = self.optimizer, self.options, self.per_process(count)
        in_epoch, rows = math.ceil(count / (each * PartialState().num_processes)), each * rows_each
        steps = optimizer.max_steps or steps_per_batch * math.ceil(optimizer.epochs * in_epoch)
        micro = max(size for size in range(1, options.micro_batch + 1) if rows % size == 0)
        weights = self.dtype if options.lora else torch.float32  # bfloat16 would round small updates away
        loading = {"dtype": weights, "device_map": None, "use_safetensors": True, "use_kernels": False}
        return {
            "output_dir": str(self.folder / "checkpoints"),
            "model_init_kwargs": loading | ({"revision": self.start.revision} if self.start.revision else {}),
            "per_device_train_batch_size": micro,
            "gradient_accumulation_steps": rows // micro,
            "learning_rate": optimizer.learning_rate,
            "max_steps": steps,
            "lr_scheduler_type": "cosine" if optimizer.cosine else "constant",
            "warmup_steps": steps // 10 * optimizer.cosine,
            "weight_decay": 0.05 * optimizer.cosine,
            "use_cpu": self.device.type == "cpu",
            "bf16": self.dtype == torch.bfloat16,
            "activation_checkpointing": self.device.type != "cpu" and not is_on("FSDP_ACTIVATION_CHECKPOINTING"),
            "seed": options.seed,
            "save_steps": options.save_every,
            "save_total_limit": 1,
            "logging_steps": 1,
            "report_to": "none",
            "disable_tqdm": True,
            "dataloader_pin_memory": False,
            "ddp_find_unused_parameters": False,
        }

    def _run(
        self, make_trainer: Callable[..., Any], config: Any, rows: Sequence[dict[str, Any]], data: Sequence[object]
    ) -> StageResults:
        """A finished stage is left as it is, unless it is now to run longer. New inputs start it afresh."""
        folder, inputs = self.folder, digest(self.start.lineage, json.dumps(data))
        earlier = read_if_current(folder / "stage.json", inputs=inputs)
        if earlier and earlier.get("steps") == config.max_steps and (folder / "model").is_dir():
            say(f"{folder.name} is already trained, for {earlier['steps']} step(s).")
            return cast(StageResults, earlier)
        checkpoint, state = _latest(folder / "checkpoints") if earlier else (None, TrainerState())
        done = state.global_step
        if done > config.max_steps:
            raise ProbekitError(f"{folder} has already taken {done} steps. Ask for as many, or give a new --out.")
        if checkpoint and self.optimizer.cosine and state.max_steps != config.max_steps:
            say(f"{folder.name} begins again, since its learning rate at each step depends on their number.")
            checkpoint = None
        if checkpoint:
            require_same_shards(checkpoint)
        on_main(partial(self._begin, inputs, checkpoint))
        torch.manual_seed(self.options.seed)  # of the adapter
        config._n_gpu = min(config.n_gpu, 1)  # or one process would copy the model to every GPU at each step
        rank = self.options.lora_rank
        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        trainer = make_trainer(
            model=self.start.name,
            args=config,
            train_dataset=Dataset.from_list(list(rows)),
            processing_class=self.tokenizer,
            peft_config=lora if self.options.lora else None,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_Log(folder))
        if checkpoint and done == config.max_steps:  # the trainer would take a step before it looked at its limit
            if is_sharded():
                fsdp2_prepare_model(trainer.accelerator, trainer.model)
            trainer._load_from_checkpoint(str(checkpoint))
            trainer.state = state
        else:
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        steps, log = trainer.state.global_step, _steps(trainer.state.log_history)
        record = StageResults(
            format_version=FORMAT_VERSION, inputs=inputs, name=folder.name, rows=len(data), steps=steps, log=log
        )
        network = self._gathered(trainer) if is_sharded() else None
        on_main(partial(self._finish, trainer, network, record))
        del trainer, network
        gc.collect()
        torch.cuda.empty_cache()
        return record

    def _begin(self, inputs: str, checkpoint: Path | None) -> None:
        for other in (self.folder / "checkpoints").glob("checkpoint-*"):
            if other != checkpoint:
                shutil.rmtree(other)
        write_json(self.folder / "stage.json", {"format_version": FORMAT_VERSION, "inputs": inputs})

    def _gathered(self, trainer: Any) -> Any:
        """The whole tuned network, on the first process's CPU. The others only give their parts."""
        start, is_first = Checkpoint(self.start.name, self.start.revision), PartialState().is_main_process
        network = start.load_weights(torch.float32, torch.device("cpu")) if is_first else None
        names = broadcast_object_list([network and [name for name, _ in network.named_parameters()]])[0]
        for name, value in zip(names, trained_weights(trainer.model, names), strict=True):
            if network:
                network.get_parameter(name).data = value.cpu()
        return network

    def _finish(self, trainer: Any, network: Any, record: StageResults) -> None:
        if network is None:
            network = trainer.accelerator.unwrap_model(trainer.model).cpu().float()  # bfloat16 would round updates away
            network = network.merge_and_unload() if self.options.lora else network
        network.config.use_cache = True
        shutil.rmtree(self.folder / "model", ignore_errors=True)
        network.save_pretrained(self.folder / "model")
        self.tokenizer.save_pretrained(self.folder / "model")
        write_json(self.folder / "stage.json", record, indent=None)


def _vllm_settings(policy: Policy) -> dict[str, Any]:
    """TRL runs it in each process, and sends it the weights. The loss is the same as with our own sampler."""
    sampling = policy.generation.sampling
    return {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_gpu_memory_utilization": VLLM_SHARE,
        "vllm_max_model_length": policy.vllm_context,
        "vllm_importance_sampling_correction": False,
        "max_completion_length": sampling.max_new_tokens,
        "top_p": sampling.top_p,
        "generation_kwargs": {"stop_token_ids": sorted(policy.model.stop_ids), "detokenize": False},
    }


@contextmanager
def failed_writes_explained() -> Iterator[None]:
    """On a full disk, safetensors, tokenizers and torch each raise something other than an `OSError`."""
    try:
        yield
    except Exception as error:
        if not re.search(r"No space left|quota exceeded|File too large|file write failed|unexpected pos", str(error)):
            raise
        raise ProbekitError(
            f"The weights could not be saved, most likely because the disk is full ({error!s:.200}). "
            "Free some space, and run the command again to resume from the last checkpoint."
        ) from error


def on_main(work: Callable[[], None]) -> None:
    """The first process does it, while the others wait."""
    processes = PartialState()
    processes.wait_for_everyone()
    if processes.is_main_process:
        work()
    processes.wait_for_everyone()


def _latest(folder: Path) -> tuple[Path | None, TrainerState]:
    """The trainer's state is written last, so a checkpoint that a kill cut short lacks it."""
    for path in sorted(folder.glob("checkpoint-*"), key=lambda path: -int(path.name.rpartition("-")[2])):
        with suppress(FileNotFoundError, ValueError):
            return path, TrainerState.load_from_json(str(path / "trainer_state.json"))
    return None, TrainerState()


def _steps(history: list[dict[str, float]]) -> list[dict[str, float]]:
    return [
        {name: value for name, value in entry.items() if value is not None and math.isfinite(value)}
        for entry in history
        if "loss" in entry
    ]


class _Log(TrainerCallback):
    """A progress bar, and a line of `log.jsonl` for each step."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "log.jsonl"

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        quiet = not state.is_world_process_zero
        self._bar = progress(self._path.parent.name, state.max_steps, "step", state.global_step, quiet)
        if not quiet:
            write_records(self._path, _steps(state.log_history))  # without the steps that a kill lost

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for entry in _steps(state.log_history[-1:]) if state.is_world_process_zero else ():
            with self._path.open("a") as file:
                file.write(json.dumps({"format_version": FORMAT_VERSION, **entry}) + "\n")
            self._bar.set_postfix({name: entry[name] for name in ("loss", "reward") if name in entry}, refresh=False)
            self._bar.update()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.close()
