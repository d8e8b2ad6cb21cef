"""Real model classes with tiny random weights, and a real tokenizer to go with them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from probekit.core.cache import cache_key
from probekit.data.builtin import builtin_problems

on_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
_TAUGHT = Path(__file__).parents[1] / "__pycache__/taught"
CHAT = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SIZES = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 2048,
}  # fmt: skip
_ALTERNATING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_GEMMA = _SIZES | _ALTERNATING | {"head_dim": 16, "query_pre_attn_scalar": 9}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
CONFIGS = {
    "qwen2": _SIZES | _ALTERNATING | {"use_sliding_window": True},
    "qwen3": _SIZES | {"head_dim": 16},
    "qwen3_moe": _SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "llama": _SIZES,
    "mistral": _SIZES | {"sliding_window": 24},
    "mixtral": _SIZES | {"num_local_experts": 4},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA,
    "gemma3": {"text_config": _GEMMA, "vision_config": _VISION | {"image_size": 16, "patch_size": 4}},
    "gpt2": {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 2048, "scale_attn_by_inverse_layer_idx": True},
    "olmo2": _SIZES,
    "smollm3": _SIZES | {"no_rope_layer_interval": 2},
}


def make_tokenizer(template=CHAT):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|pad|>", "<|start|>", "<|end|>", "<think>", "</think>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([problem.question for problem in builtin_problems("easy")], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|pad|>", chat_template=template
    )


def save_model(folder, kind="qwen3", seed=0, template=CHAT, **overrides):
    tokenizer = make_tokenizer(template)
    text = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | overrides
    settings = CONFIGS[kind]
    settings = settings | ({"text_config": settings["text_config"] | text} if "text_config" in settings else text)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():  # far from the usual initialisation, so that attention and logits are not flat
        for name, parameter in model.named_parameters():
            noise = 0.2 * torch.randn(parameter.shape, generator=generator)
            is_gain = parameter.ndim == 1 and "bias" not in name and "gemma" not in kind
            parameter.copy_(noise + is_gain)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def taught(source, folder, rows, steps):
    """The model in `source`, trained on pairs of given ids and ids to learn, and saved. Each is trained only once."""
    files = [path.read_bytes() for path in (*sorted(Path(source).iterdir()), Path(__file__))]
    kept = _TAUGHT / cache_key(files=files, rows=rows, steps=steps, torch=torch.__version__)
    _TAUGHT.mkdir(parents=True, exist_ok=True)
    with FileLock(kept.with_suffix(".lock")):
        if not kept.exists():
            _teach(source, kept.with_suffix(".part"), rows, steps)
            kept.with_suffix(".part").rename(kept)
    return str(shutil.copytree(kept, folder, dirs_exist_ok=True))


def _teach(source, folder, rows, steps):
    network = AutoModelForCausalLM.from_pretrained(source)
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, each)), True, padding)
        for each, padding in (([a + b for a, b in rows], 0), ([[-100] * len(a) + b for a, b in rows], -100))
    )
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        network(ids, labels=labels).loss.backward()
        optimiser.step()
    network.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def random_traces(lengths_by_prompt, seed=0):
    """Traces of random ids, from {prompt length: [response lengths]}."""
    generator, tokenizer, traces = np.random.default_rng(seed), make_tokenizer(), []
    for prompt_length, lengths in lengths_by_prompt.items():
        prompt = generator.integers(5, 400, prompt_length).tolist()
        for length in lengths:
            response = generator.integers(5, 400, length).tolist()
            traces.append(
                {
                    "id": f"t{len(traces)}",
                    "question": f"question {prompt_length}",
                    "response": tokenizer.decode(response),
                    "prompt_token_ids": prompt,
                    "response_token_ids": response,
                    "correct": len(traces) % 2 == 0,
                }
            )
    return traces


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
