"""How `frozen/released/model` and its problem sets were made: `python tests/released/make_model.py FOLDER`.

Training gives other weights on another processor, so the tests use the frozen ones and never run this.
"""

import json
import random
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import probekit

CHAT = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
ASK = "{question}\n\nWork it out step by step, then give the final answer inside \\boxed{}."
SURE, UNSURE = ["add", "then", "count", "clearly", "take", "sum"], ["add", "then", "count", "maybe", "wait", "hmm"]


def make_problems(rng):
    rows = []
    names, things = ["Ann", "Bo", "Cy", "Di", "Ed"], ["pens", "hats", "cups"]
    for name, thing, had, bought in product(names, things, (4, 5, 6), (2, 3)):
        total, link = had + bought, rng.choice(["So", "But", "Also"])
        rows.append(
            {
                "question": f"{name} has {had} {thing}, buys {bought} more and loses 1. How many are left?",
                "answer": str(total - 1),
                "solution": f"First {had} + {bought} = {total}.\n{link} {total} - 1 = {total - 1}.\n#### {total - 1}",
                "level": had - 3 + rng.randrange(3),
                "subject": thing,
            }
        )
    rng.shuffle(rows)
    return rows


def make_example(problem, templates, rng):
    """A prompt of any role, and a reply of the right form. Wrong answers tend to follow unsure words."""
    right, level = rng.random() < 0.7, rng.choice(["easy", "medium", "hard"])
    box = f"\\boxed{{{problem['answer'] if right else rng.randrange(5, 9)}}}"
    steps = [" ".join(rng.choices(SURE if right else UNSURE, k=rng.randint(2, 5))) for _ in range(rng.randint(2, 3))]
    solution = "<think>\n" + "\n\n".join(steps) + f"\n</think>\n\n{box}"
    plan, verdict = " ".join(rng.choices(SURE, k=3)), f"Verdict: {rng.choice(['correct', 'correct', 'error', 'gap'])}"
    replies = {
        "difficulty": f"Difficulty: {level}",
        "solvability": f"Verdict: {rng.choice(['solvable', 'unsolvable'])}",
        "connectors": f"Word: {rng.choice(['so', 'but', 'also'])}",
        "plan": plan,
        "loop_planner": f"<difficulty>{level}</difficulty>\n<plan>{plan}</plan>",
        "loop_verifier": verdict,
        **dict.fromkeys(["plan_and_solve", "plan_only", "follow_plan", "continue", "loop_corrector"], solution),
    }
    role = rng.choice([*replies, *[None] * 6])
    values = {"question": problem["question"], "plan": plan, "solution": box, "report": verdict, "failures": "1"}
    values |= {"passage": problem["solution"], "steps": problem["solution"].splitlines()[0]}
    message = templates.get(role, ASK)
    for name, value in values.items():
        message = message.replace(f"{{{name}}}", value)
    return f"<|start|>user\n{message}<|end|>\n<|start|>assistant\n", replies.get(role, solution) + "<|end|>"


def make_tokenizer(examples):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=768,
        special_tokens=["<|pad|>", "<|start|>", "<|end|>", "<think>", "</think>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(map("".join, examples), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|pad|>", chat_template=CHAT
    )


def make_network(tokenizer, examples, batch_size=16):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 1024}
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **sizes, **ids, tie_word_embeddings=True))
    optimiser = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=len(examples) // batch_size)
    for start in range(0, len(examples), batch_size):
        batch = [list(map(tokenizer.encode, example)) for example in examples[start : start + batch_size]]
        inputs = torch.nn.utils.rnn.pad_sequence([torch.tensor(a + b) for a, b in batch], True, 0)
        labels = torch.nn.utils.rnn.pad_sequence([torch.tensor([-100] * len(a) + b) for a, b in batch], True, -100)
        hidden, scored = network.model(inputs).last_hidden_state[:, :-1], labels[:, 1:] >= 0
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network.lm_head(hidden[scored]), labels[:, 1:][scored]).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        schedule.step()
    return network.bfloat16()


def main(folder):
    rng = random.Random(0)
    with TemporaryDirectory() as copies:
        probekit.templates(out=copies)
        templates = {path.stem: path.read_text().strip() for path in Path(copies).glob("*.txt")}
    problems = make_problems(rng)
    examples = [make_example(rng.choice(problems), templates, rng) for _ in range(16 * 900)]
    tokenizer = make_tokenizer(examples)
    tokenizer.save_pretrained(folder / "model")
    make_network(tokenizer, examples).save_pretrained(folder / "model")
    for name, rows in {"train": problems[:32], "test": problems[32:44], "new": problems[44:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
