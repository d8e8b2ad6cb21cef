"""The memory that one process needs while it trains."""

from dataclasses import dataclass

from probekit.core.resources import ResourceEstimate
from probekit.models.devices import total_memory
from probekit.models.model import Model
from probekit.models.runtime.workers import capacity
from probekit.models.sizes import Sizes
from probekit.models.text import encode
from probekit.papers.training.examples import reference_solution
from probekit.papers.training.pipeline import TrainingPipeline
from probekit.papers.training.sharding import is_sharded
from probekit.papers.training.stages import VLLM_SHARE
from probekit.store.results import STAGES


def estimate_training(pipeline: TrainingPipeline) -> ResourceEstimate:
    """It assumes that every response runs to its limit, so only the weights can get a job refused."""
    options = pipeline.options
    model, reinforced, processes = pipeline.model, pipeline.settings.reinforced, pipeline.processes.num_processes
    memory = TrainingMemory(model, options.lora, processes if is_sharded() else 1)
    held = memory.state_bytes(bool(reinforced and reinforced.kl))
    if reinforced:
        held += memory.sampler_bytes(options.engine == "vllm", options.recipe == "fork-grpo")
    teacher, judge = (each.memory([]).weights if each else 0 for each in (pipeline.teacher, pipeline.judge))
    teacher *= pipeline.teacher is not pipeline.judge
    scorers = judge + (pipeline.reward_model.weight_bytes if pipeline.reward_model else 0)
    scores_meanwhile = options.recipe == "pam-grpo" or (pipeline.judge and pipeline.settings.reinforced)
    length = min(model.context_length, pipeline.longest_prompt + _longest_completion(pipeline))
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
        disk_is_a_limit=(options.out / STAGES).exists(),
        workers=processes,
        advice="" if options.lora else "--lora needs far less, and so does FSDP over several GPUs.",
    )


def _longest_completion(pipeline: TrainingPipeline) -> int:
    options = pipeline.options
    limit = pipeline.settings.max_new_tokens
    if options.recipe != "sft":
        # A corrector's prompt holds two responses, and a first round's example a plan and a solution.
        return limit * {"mersl": 3, "meta-star": 2}.get(options.recipe, 1)
    solution = max(map(reference_solution, pipeline.problems), key=len)
    return len(encode(pipeline.model.tokenizer, solution)) + limit * ("plan" in options.taught_parts)


@dataclass(frozen=True)
class TrainingMemory:
    model: Model
    lora: bool
    shards: int  # 1 without FSDP

    @property
    def float32_bytes(self) -> int:
        return self.model.weight_bytes * 4 // self.model.dtype.itemsize

    def state_bytes(self, has_reference: bool) -> int:
        """Full tuning holds float32 weights, gradients and two moments. A sharded reference is whole while it runs."""
        if self.lora:
            return self.model.weight_bytes // self.shards
        gathered = self.model.weight_bytes * (has_reference and self.shards > 1)
        return (4 + has_reference) * self.float32_bytes // self.shards + gathered

    def sampler_bytes(self, on_vllm: bool, reads_model: bool) -> int:
        model = self.model
        if not on_vllm:
            return model.weight_bytes
        reserved = model.weight_bytes if model.device.type == "cpu" else int(VLLM_SHARE * total_memory(model.device))
        return reserved + model.weight_bytes * reads_model

    def activation_bytes(self, tokens: int) -> int:
        """Of one backward pass. A GPU keeps only each block's input, and works the rest out again."""
        model, sizes = self.model, self.model.sizes
        block = _kept_by_block(sizes, model.dtype.itemsize)
        blocks = model.layers * block if model.device.type == "cpu" else model.layers * sizes.hidden * 4 + 2 * block
        return tokens * (blocks + 3 * 4 * model.config.vocab_size)  # the logits, their softmax and its gradient


def _kept_by_block(sizes: Sizes, itemsize: int) -> int:
    """For a token: the two norms' values, in float32; attention's inputs and output; and the MLP's neurons."""
    return 4 * 4 * sizes.hidden + itemsize * (6 * sizes.hidden + 4 * sizes.neurons)
