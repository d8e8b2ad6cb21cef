"""The models and traces that every contender gets. They are made once, and kept in `runs/bench`."""

import json
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import probekit
from benchmarks.harness import CUDA, DEVICE, DTYPE, once
from probekit.data.trace_files import read_traces
from probekit.data.traces import Trace
from probekit.models.cpu import use_onednn

HOME = Path("runs/bench")
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINKER = "HuggingFaceTB/SmolLM3-3B"
SAMPLES = 8
QWEN_VOCABULARY = 151_936
# A GPU gets the shape of Qwen3-0.6B. A CPU gets one whose eager attention still fits in 24 GB at 16k tokens.
LONG_SHAPE = (
    {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    }
    if CUDA
    else {
        "hidden_size": 512,
        "intermediate_size": 1536,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
)
# Three recurrent layers to one of attention, as wide as Qwen3.5-0.8B's. A CPU gets a third of its layers.
HYBRID_SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24 if CUDA else 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
}


@cache
def real_model() -> str:
    """The real model's folder. With no network and no cached copy, a random model stands in."""
    for local in (True, False):
        try:
            return snapshot_download(REAL, allow_patterns=["*.json", "*.txt", "*.safetensors"], local_files_only=local)
        except Exception as error:  # the Hub's client has no one error for being out of reach
            failure = error
    print(f"  {REAL} is out of reach ({type(failure).__name__}), so this is a RANDOM MODEL.")
    return random_model("long", QWEN_VOCABULARY, **LONG_SHAPE)


@cache
def real_traces() -> Path:
    """The model's own samples: mixed lengths, several for each prompt."""
    out, problems = HOME / f"{Path(real_model()).name}-{DEVICE.type}.jsonl", 64 if CUDA else 3
    options = {"limit": problems, "samples": SAMPLES, "max_new_tokens": 192}
    return once(partial(probekit.generate, "builtin", model=real_model(), out=out, **options))[0]


def random_model(name: str, vocabulary: int, kind: str = "qwen3", **shape: int) -> str:
    """A model with random weights, whose token i is the word `wi`, so that text and ids agree for every peer."""
    folder = HOME / f"{name}-{DEVICE.type}"
    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        config = AutoConfig.for_model(
            kind,
            vocab_size=vocabulary,
            head_dim=128,
            max_position_embeddings=40_960,
            tie_word_embeddings=True,
            eos_token_id=0,
            **shape,
        )
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(1, vocabulary)} | {"<end>": 0}, unk_token="w1"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>").save_pretrained(folder)
    return str(folder)


def random_traces(name: str, vocabulary: int, prompt: int, lengths: Iterable[int]) -> Path:
    generator, path = np.random.default_rng(0), HOME / f"{name}.jsonl"
    with path.open("w") as file:
        for index, length in enumerate(lengths):
            if index % SAMPLES == 0:
                prompt_ids = generator.integers(1, vocabulary, prompt).tolist()
            ids = generator.integers(1, vocabulary, length - prompt).tolist()
            question, response = (" ".join(f"w{i}" for i in each) for each in (prompt_ids, ids))
            record = {
                "id": str(index),
                "question": question,
                "response": response,
                "correct": bool(generator.integers(2)),
            }
            file.write(json.dumps(record | {"prompt_token_ids": prompt_ids, "response_token_ids": ids}) + "\n")
    return path


def random_thinker(layers: int, whole_vocabulary: bool = True) -> str:
    """SmolLM3's shape and tokenizer, with random weights. Its vocabulary may shrink as its depth does."""
    folder = HOME / f"thinker-{layers}{'' if whole_vocabulary else '-in-proportion'}"
    if not (folder / "tokenizer.json").exists():
        config = AutoConfig.from_pretrained(THINKER)
        if not whole_vocabulary:
            config.vocab_size, config.pad_token_id = config.vocab_size * layers // config.num_hidden_layers, None
        config.num_hidden_layers, config.layer_types = layers, config.layer_types[:layers]
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(THINKER).save_pretrained(folder)
    return str(folder)


def thinking_traces(count: int, step_tokens: int) -> Path:
    """Each has a question of 140 tokens, and 1,024 of thinking. To SmolLM3, a word here is a token."""
    generator, path = np.random.default_rng(0), HOME / f"thinking-{count}-{step_tokens}.jsonl"
    with path.open("w") as file:
        for _ in range(count):
            words = [f" {word}" for word in generator.choice(["so", "we", "add", "one", "more"], 140 + 1024)]
            question, thought = "".join(words[:140]), words[140:]
            thought[step_tokens - 1 :: step_tokens] = [".\n\n"] * (1024 // step_tokens)
            response = f"<think>{''.join(thought)}\n</think>\n\n\\boxed{{A}}"
            prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
            file.write(json.dumps({"question": question, "prompt": prompt, "response": response}) + "\n")
    return path


def token_pairs(path: Path) -> list[tuple[list[int], list[int]]]:
    traces: Iterable[Trace] = read_traces(path)
    return [(trace.prompt_token_ids or [], trace.response_token_ids or []) for trace in traces]


def peer_model(folder: str, attention: str = "sdpa") -> Any:
    """A peer gets probekit's faster CPU kernel too, so that a ratio measures the design alone."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE, attn_implementation=attention)
    model = model.to(DEVICE).eval().requires_grad_(False)
    use_onednn(model)
    return model
