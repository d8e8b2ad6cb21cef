"""A program for vLLM's Python. It takes the plugin as far as vLLM's own objects go without an engine."""

import io
import json
import os
import sys
from contextlib import redirect_stderr
from pathlib import Path
from unittest.mock import create_autospec, patch

import vllm
from vllm.model_executor.model_loader import get_model_loader
from vllm.platforms import current_platform

from probekit.engines.plugin.engine import Stepper, engine_config
from probekit.engines.plugin.messages import FOLDER, Addition, Setup


def setup(*flags, reserved=0.0, observed=True):
    return Setup([*sys.argv[1:], *flags], int(reserved * current_platform.get_device_total_memory()), observed)


def refusal(given):
    with redirect_stderr(io.StringIO()) as printed:
        try:
            engine_config(given)
        except SystemExit as stop:
            return f"{printed.getvalue()}\n{stop.code}"
    return ""


def processors(config):
    """As vLLM's runner loads them, which checks their interface."""
    if getattr(config, "use_v2_model_runner", True):
        from vllm.v1.worker.gpu.sample.logits_processor.loader import _load_v2_logitsprocs as load
    else:
        from vllm.v1.sample.logits_processor import _load_custom_logitsprocs as load
    return [type(each(config, None)).__name__ for each in load(config.model_config.logits_processors)]


def main():
    engine = create_autospec(vllm.LLMEngine, instance=True)
    engine.model_config = create_autospec(vllm.config.ModelConfig)
    with patch.object(vllm.LLMEngine, "from_vllm_config", autospec=True, return_value=engine) as start:
        stepper = Stepper(setup(reserved=0.25))
    stepper.add(Addition(9, [1, 2], 7, 0.5, 0.9, 3, 0, [2], True, 4, [], 2, True))
    stepper.abort(9)
    config, sampling = start.call_args.args[-1], engine.add_request.call_args.args[2]
    own, _ = engine_config(setup("--gpu-memory-utilization=0.5", reserved=0.25, observed=False))
    flags = ("--no-such-flag", "--logprobs-mode=processed_logprobs", "--pipeline-parallel-size=3")
    fields = ("max_tokens", "temperature", "top_k", "allowed_token_ids", "prompt_logprobs", "extra_args")
    found = {
        "version": vllm.__version__,
        "shares": {
            "a quarter reserved": config.cache_config.gpu_memory_utilization,
            "the user's": own.cache_config.gpu_memory_utilization,
        },
        "loader": type(get_model_loader(config.load_config)).__name__,
        "processors": processors(config),
        "sampling": [getattr(sampling, name) for name in fields],
        "refusals": {flag: refusal(setup(flag)) for flag in flags} | {"all reserved": refusal(setup(reserved=1))},
    }
    Path(os.environ[FOLDER], "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
