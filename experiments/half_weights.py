"""The time of a model whose weights stay in bfloat16, over that of float32 weights, on one core.

python -m experiments.half_weights

It has two of SmolLM3's 36 layers, the same share of its vocabulary, and random weights.
"""

import time
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from probekit.models.model import Model

NAME, LAYERS, ROUNDS = "HuggingFaceTB/SmolLM3-3B", 2, 5


def save_model(folder: str) -> None:
    config = AutoConfig.from_pretrained(NAME)
    config.vocab_size, config.pad_token_id = config.vocab_size * LAYERS // config.num_hidden_layers, None
    config.num_hidden_layers, config.layer_types = LAYERS, config.layer_types[:LAYERS]
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(NAME).save_pretrained(folder)


def sampling(model: Model, rows: int) -> Callable[[], Tensor]:
    cache, _ = model.runner.prefill([(5, 6, 7 + row) for row in range(rows)], ROUNDS)
    return lambda: model.logits(model.runner.extend(cache, torch.arange(rows)[:, None]))


def replay(model: Model, tokens: int) -> Callable[[], Tensor]:
    layout = model.runner.lay_out([(np.arange(8), np.arange(8, tokens))])
    return lambda: model.logits(model.runner.replay(layout))


@torch.inference_mode()
def main(folder: str) -> None:
    with patch("probekit.models.half_weights._MEMORY_SHARE", 0):
        models = [Model(folder, device="cpu", is_updated=True), Model(folder, device="cpu")]
    models.append(Model(folder, device="cpu", dtype="bfloat16"))
    cases = {f"sampling {rows} row(s)": partial(sampling, rows=rows) for rows in (1, 8, 32)}
    for name, case in (cases | {"replaying 256 tokens": partial(replay, tokens=256)}).items():
        steps, seconds, logits = list(map(case, models)), [], []
        for step in steps * ROUNDS:
            start = time.process_time()
            logits.append(step())
            seconds.append(time.process_time() - start)
        whole, half, rounded = np.median(np.reshape(seconds, (ROUNDS, -1)), axis=0)
        print(f"{name}: {1000 * whole:.0f} ms; held in 16 bits {half / whole:.2f}; bfloat16 {rounded / whole:.2f}")
        print(f"  the float32 logits differ by {(logits[0] - logits[1]).abs().max():g}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with TemporaryDirectory() as temporary:
        save_model(temporary)
        main(temporary)
