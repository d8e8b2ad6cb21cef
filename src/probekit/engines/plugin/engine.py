"""The program that steps vLLM's engine for probekit. Its argument is the descriptor of their socket."""

import os
import queue
import secrets
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from probekit.engines.plugin.messages import FOLDER, SETUP, Addition, Progress, Setup, parse_setup, receive, send
from probekit.engines.plugin.pipe import Receiver

_GPU_SHARE = 0.92  # vLLM's default up to 0.33. Later ones leave it unset, and take all that they can


def main() -> None:
    connection, orders = Connection(int(sys.argv[1])), queue.SimpleQueue[dict[str, Any]]()
    threading.Thread(target=_listen, args=(connection, orders), daemon=True).start()
    setup = parse_setup((Path(os.environ[FOLDER]) / SETUP).read_text())
    engine = Stepper(setup)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals us too, and probekit has yet to drain
    send(connection, {"context": engine.context_length})
    while True:
        while engine.is_idle or not orders.empty():
            order = orders.get()
            if "add" in order:
                engine.add(Addition(*order["add"]))
            else:
                engine.abort(order["abort"])
        progress, projected = engine.step()
        if progress:
            send(connection, {"progress": progress}, np.array(projected))


def _listen(connection: Connection, orders: queue.SimpleQueue[dict[str, Any]]) -> None:
    """However probekit ends, its socket closes. vLLM and its workers must not stay on with the GPU."""
    with suppress(EOFError, OSError):
        while True:
            orders.put(receive(connection)[0])
    os.killpg(0, signal.SIGKILL)


@dataclass
class _Sequence:
    position: int  # that its next token is drawn at
    candidates: list[int]
    top_logprobs: int | None
    projected: dict[int, np.ndarray] = field(default_factory=dict)  # by position; they may come before their token


class Stepper:
    def __init__(self, setup: Setup) -> None:
        from vllm import LLMEngine

        config, quiet = engine_config(setup)
        # On a CPU, the V1 runner fails when it splits the prompt of a request that has a seed. A fixed seed for the
        # whole engine would make a resumed job repeat its samples.
        self._takes_seeds = _is_v2(config) or config.device_config.device_type != "cpu"
        if not self._takes_seeds:
            config.model_config.seed = secrets.randbits(31)
        self._receiver = Receiver() if setup.observed else None
        self._engine = LLMEngine.from_vllm_config(config, disable_log_stats=quiet)
        self.context_length = self._engine.model_config.max_model_len
        self._sequences: dict[int, _Sequence] = {}

    @property
    def is_idle(self) -> bool:
        return not self._sequences

    def add(self, new: Addition) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        from probekit.engines.plugin.worker import SEQUENCE

        sampling = SamplingParams(
            max_tokens=new.steps,
            temperature=new.temperature,
            top_p=new.top_p,
            top_k=new.top_k or 0,
            seed=new.seed if self._takes_seeds else None,
            stop_token_ids=new.stop_ids,
            ignore_eos=True,
            allowed_token_ids=None if new.forced is None else [new.forced],
            logprobs=(new.top_logprobs or 0) if new.with_logprobs else new.top_logprobs,
            prompt_logprobs=new.top_logprobs if new.with_prompt_logprobs else None,
            logprob_token_ids=new.candidates or None,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            extra_args={SEQUENCE: new.sequence},
        )
        self._engine.add_request(str(new.sequence), {"prompt_token_ids": new.prompt_ids}, sampling)
        self._sequences[new.sequence] = _Sequence(len(new.prompt_ids) - 1, new.candidates, new.top_logprobs)

    def abort(self, number: int) -> None:
        if self._sequences.pop(number, None):
            self._engine.abort_request([str(number)])

    def step(self) -> tuple[list[Progress], list[np.ndarray]]:
        outputs, progress, projected = self._engine.step(), [], []
        for output in outputs:
            index, (drawn,) = int(output.request_id), output.outputs
            sequence = self._sequences.get(index)
            if sequence is None:
                continue
            if drawn.finish_reason not in (None, "stop", "length"):
                raise RuntimeError(f"vLLM ended a response with {drawn.finish_reason!r}.")
            tokens = list(drawn.token_ids)
            if self._receiver:
                for position in range(sequence.position, sequence.position + len(tokens)):
                    while position not in sequence.projected:
                        self._collect(self._receiver)
                    projected.append(sequence.projected.pop(position))
            tops = (
                [] if sequence.top_logprobs is None else _listed(output, sequence.position + 1, sequence.top_logprobs)
            )
            sequence.position += len(tokens)
            listed = zip(drawn.logprobs or (), tokens, strict=False)
            logprobs = [each[wanted].logprob for each, token in listed for wanted in sequence.candidates or [token]]
            counts = output.num_cached_tokens or 0, output.metrics.num_preemptions if output.metrics else 0
            progress.append(Progress(index, tokens, logprobs, output.finished, *counts, tops))
            if output.finished:
                del self._sequences[index]
        return progress, projected

    def _collect(self, receiver: Receiver) -> None:
        """A prompt's unfinished chunk, or one that is computed again, has logits too, but at an earlier position."""
        for owner, values in receiver.next_step():
            sequence = None if owner is None else self._sequences.get(owner)
            if sequence and values[0] >= sequence.position:
                sequence.projected[int(values[0])] = values[1:]


def _listed(output: Any, first: int, count: int) -> list[tuple[int, int, float, list[tuple[int, float]]]]:
    """`first` is the position of the step's first token. A prompt's values come once, and its first token has none."""
    (drawn,), found = output.outputs, []
    places = [
        *enumerate(zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=False)),
        *enumerate(zip(drawn.token_ids, drawn.logprobs or (), strict=False), first),
    ]
    for position, (token, values) in places:
        if values:
            top = sorted(((each, value.logprob) for each, value in values.items()), key=lambda pair: -pair[1])
            found.append((position, token, values[token].logprob, top[:count]))
    return found


def engine_config(setup: Setup) -> tuple[Any, bool]:
    """vLLM's config, and whether it is to keep no statistics."""
    from vllm import EngineArgs
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="--vllm-options", usage="as for `vllm serve`"))
    arguments = EngineArgs.from_cli_args(parser.parse_args(setup.arguments))
    if setup.reserved_bytes and not any("-memory-utilization" in each for each in setup.arguments):
        share = _GPU_SHARE - setup.reserved_bytes / current_platform.get_device_total_memory()
        if share <= 0:
            sys.exit("error: the judge or the probe's model leaves vLLM no memory. Put a judge on --judge-server.")
        arguments.gpu_memory_utilization = share
    if setup.observed:
        from probekit.engines.plugin.model import LOAD_FORMAT

        arguments.load_format = LOAD_FORMAT
    config = arguments.create_engine_config()
    if config.parallel_config.data_parallel_size > 1:
        sys.exit("error: probekit runs one copy of the model in vLLM. Drop data-parallel-size, and use --shard.")
    if setup.observed:
        _require_readable(config, setup)
        module = "worker" if _is_v2(config) else "v1_runner"
        config.model_config.logits_processors = [f"probekit.engines.plugin.{module}:ProjectionProcessor"]
    return config, arguments.disable_log_stats


def _is_v2(config: Any) -> bool:
    return getattr(config, "use_v2_model_runner", True)


def _require_readable(config: Any, setup: Setup) -> None:
    parallel = config.parallel_config
    reads_shards = parallel.tensor_parallel_size > 1 and any(hook.side == "input" for hook in setup.hooks)
    obstacles = {
        "tensor parallelism, which splits the neurons that this probe reads": reads_shards,
        "speculative decoding": config.speculative_config,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism for prompts": parallel.prefill_context_parallel_size > 1,
        "overlapping microbatches": parallel.use_ubatching,
        "batch-sharded sampling": parallel.enable_batch_sharded_sampling,
        "a KV connector": config.kv_transfer_config,  # it may take back tokens that were drawn
        "monokernel": getattr(config.kernel_config, "monokernel", False),  # it decodes without the model's modules
        "logits processors of your own": config.model_config.logits_processors,
        "processed log-probabilities": config.model_config.logprobs_mode != "raw_logprobs",
    }
    if found := [name for name, is_on in obstacles.items() if is_on]:
        sys.exit(f"error: scores and confidences cannot be read under {found[0]}. Drop it from --vllm-options.")


if __name__ == "__main__":
    main()
