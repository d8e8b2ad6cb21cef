"""TRL's trainers, given our data and rollouts. They override private methods, so TRL's version is pinned."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import trl
from accelerate.utils import gather_object
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils.data import DataLoader
from trl.trainer.utils import pad

from probekit.core.files import read_json
from probekit.data.problems import Problem
from probekit.papers.training.rewards import group_advantages
from probekit.papers.training.rollouts import Policy, Rollout, RolloutFn
from probekit.papers.training.sharding import as_shard_of, is_sharded, local_shard, shard_file

_TENSORS, _REST = "optimizer.safetensors", "optimizer.json"
_VLLM_PACKING = "vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm"


class _SafetensorsCheckpoints:
    """A resumed run loads no pickle, and nothing is sent to the Hub.

    No random state is kept: dropout is off, the order of the data comes from the seed, and rollouts from the step.
    """

    args: Any
    model: Any
    accelerator: Any
    optimizer: Any
    lr_scheduler: Any

    def save_model(self, *arguments: Any, **options: Any) -> None:
        if not is_sharded():
            super().save_model(*arguments, **options)  # type: ignore[misc]

    def _load_from_checkpoint(self, checkpoint: str, *arguments: Any) -> None:
        if not is_sharded():
            return super()._load_from_checkpoint(checkpoint, *arguments)  # type: ignore[misc]
        with safe_open(shard_file(checkpoint), "pt") as saved:
            for name, weight in self._tuned.items():
                local_shard(weight.detach()).copy_(saved.get_tensor(name))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Under FSDP each process writes its own part, with its part of the weights. The first waits for them all."""
        if is_sharded() or self.args.should_save:
            state = self.optimizer.state_dict()
            tensors = {
                f"{index}.{name}": each for index, moments in state["state"].items() for name, each in moments.items()
            }
            tensors |= self._tuned if is_sharded() else {}
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            save_file(
                {name: local_shard(each.detach()).contiguous() for name, each in tensors.items()},
                _tensor_file(output_dir),
            )
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            Path(output_dir, _REST).write_text(json.dumps(self.lr_scheduler.state_dict()))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        for key, tensor in load_file(_tensor_file(checkpoint)).items():
            index, _, name = key.partition(".")
            if index.isdigit():
                state[int(index)][name] = as_shard_of(weights[int(index)], tensor)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": dict(state)})
        schedule = self.lr_scheduler
        schedule.load_state_dict(read_json(Path(checkpoint, _REST)))
        for group, rate, share in zip(self.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True):
            group["lr"] = rate * share(schedule.last_epoch)  # by this run's schedule, which may be longer

    @property
    def _tuned(self) -> dict[str, Tensor]:
        return {f"weights.{name}": weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def _skip(self, *_: Any, **__: Any) -> None:
        pass

    _save_rng_state = _load_rng_state = _send_telemetry = create_model_card = _skip


def _tensor_file(checkpoint: str) -> Path:
    return shard_file(checkpoint) if is_sharded() else Path(checkpoint, _TENSORS)


class SupervisedTrainer(_SafetensorsCheckpoints, trl.SFTTrainer):
    """Its rows have `input_ids` and `completion_mask`."""


class PreferenceTrainer(_SafetensorsCheckpoints, trl.DPOTrainer):
    """Its rows have `prompt_ids`, `chosen_ids` and `rejected_ids`, exactly as they were drawn."""

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset


def batch_at(step: int, count: int, size: int, seed: int) -> list[int]:
    """Each epoch has its own order, and its last batch is filled up from its first."""
    epoch, place = divmod(step, -(-count // size))
    order = np.random.default_rng([seed, epoch]).permutation(count)
    return order.take(range(place * size, (place + 1) * size), mode="wrap").tolist()


def _leave_unpacked(layer: Any, remove_weight: bool) -> None:
    """Where the processor allows, vLLM computes from a packed copy of a layer's weights, which no update reaches."""
    layer.cpu_linear = torch.nn.functional.linear


class RolloutTrainer(_SafetensorsCheckpoints, trl.GRPOTrainer):
    """GRPO on groups of any size and number. The step's number picks its problems; TRL's rows are placeholders."""

    def __init__(
        self, rollout_fn: RolloutFn, policy: Policy, problems: Sequence[Problem], each: int, **options: Any
    ) -> None:
        """Every process takes `each` problems in a step."""
        on_cpu_vllm = options["args"].use_vllm and policy.model.device.type == "cpu"
        with patch(_VLLM_PACKING, _leave_unpacked) if on_cpu_vllm else nullcontext():
            super().__init__(reward_funcs=lambda **_: [], **options)  # TRL asks for one, and never gets to call it
        self._rollout_fn, self._policy, self._problems, self._each = rollout_fn, policy, problems, each
        policy.vllm = self.vllm_generation if self.use_vllm else None

    def get_train_dataloader(self) -> Any:
        blanks: Any = range(self.args.max_steps * self.args.gradient_accumulation_steps)
        return DataLoader(blanks, collate_fn=list)

    def _generate_and_score_completions(self, inputs: object) -> dict[str, Any]:
        step, share = self.state.global_step, self._each
        self._policy.sync_weights(self.accelerator.unwrap_model(self.model), step, self._rollout_fn.reads_model)
        number = step // self._rollout_fn.steps_per_batch
        indices = batch_at(number, len(self._problems), share * self.args.world_size, self.args.seed)
        problems = [self._problems[index] for index in indices[self.args.process_index * share :][:share]]
        rollouts = self._rollout_fn.collect(self._policy, problems)
        kept = [each for each in rollouts if each.completion_ids]
        groups = [(each.problem.problem_id, each.turn.role) for each in kept]
        advantages = group_advantages([each.reward for each in kept], groups)
        self._record(rollouts, advantages)
        batch = self._batch(kept, advantages)
        if self.beta:
            batch["ref_per_token_logps"] = self._reference(batch)
        return batch

    def _batch(self, rollouts: list[Rollout], advantages: list[float]) -> dict[str, Any]:
        """TRL cuts it into equal parts, so it is filled up with rows that no loss covers.

        Under FSDP every pass is joint work, so each process must have as many rows.
        """
        parts, device = self.args.gradient_accumulation_steps, self.accelerator.device
        counts = gather_object([len(rollouts)])
        if not (self.beta or self.aux_loss_enabled):  # then a rollout with no advantage has no gradient
            rollouts = [each for each, advantage in zip(rollouts, advantages, strict=True) if advantage]
            advantages = [advantage for advantage in advantages if advantage]
        rows = max(1, *(gather_object([len(rollouts)]) if is_sharded() else [len(rollouts)]))
        filling = rows + -rows % parts - len(rollouts)
        self._scale = (len(rollouts) + filling) * len(counts) / max(1, sum(counts))  # back to a mean over rollouts
        blank: int = self._tokenizer.pad_token_id
        prompts = [each.trace.prompt_token_ids or [] for each in rollouts]
        completions = [each.completion_ids for each in rollouts]

        def padded(rows: list[list[int]], value: int, side: str) -> Tensor:
            return pad(list(map(torch.tensor, rows)), value, side).to(device)

        mask = padded([[1] * len(each) for each in completions] + [[0]] * filling, 0, "right")
        return {
            "prompt_ids": padded(prompts + [[blank]] * filling, blank, "left"),
            "prompt_mask": padded([[1] * len(each) for each in prompts] + [[1]] * filling, 0, "left"),
            "completion_ids": padded(completions + [[blank]] * filling, blank, "right"),
            "completion_mask": mask,
            "advantages": torch.tensor(advantages + [0.0] * filling, device=device),
            "num_items_in_batch": mask.sum(),
        }

    @torch.no_grad()
    def _reference(self, batch: dict[str, Any]) -> Tensor:
        ids, mask = (torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1) for name in ("ids", "mask"))
        length, rows = batch["completion_ids"].shape[1], self.args.per_device_train_batch_size
        tuned = self.accelerator.unwrap_model(self.model)
        with tuned.disable_adapter() if self.ref_model is None else nullcontext():
            return self._get_per_token_logps_and_entropies(self.ref_model or tuned, ids, mask, length, rows)[0]

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        return super()._compute_loss(model, inputs) * self._scale

    def _record(self, rollouts: list[Rollout], advantages: list[float]) -> None:
        values = defaultdict(list)
        for each in rollouts:
            values["unscored"].append(float(not each.scored))
            values["forked"].append(float(each.forked_at is not None))
            values["cut_off"].append(float(each.trace.cut_off))
            values["tokens"].append(len(each.completion_ids))
            values["forked_at"] += [] if each.forked_at is None else [each.forked_at]
            if each.scored:
                values["reward"].append(each.reward)
                values[f"reward/{each.turn.role.split()[0]}"].append(each.reward)
        values["informative"] = [float(advantage != 0) for advantage in advantages]
        everyones = gather_object([dict(values)])
        for name in sorted({name for process in everyones for name in process}):
            pooled = [value for process in everyones for value in process.get(name, ())]
            if pooled:
                self._metrics["train"][name].append(float(np.mean(pooled)))
        self._metrics["train"]["sampled_tokens"].append(sum(gather_object([self._policy.sampled_tokens])))
