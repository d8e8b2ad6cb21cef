"""Each trainer learns a toy task, and does not when its rewards or targets are shuffled."""

import random

import numpy as np
import pytest
import torch
from support import reference
from support.scripted import scripted
from support.tiny import make_tokenizer, write_jsonl

from probekit.papers.training import recipes, trainers
from probekit.papers.training.rewards import group_advantages

pytestmark = pytest.mark.slow
TOKENIZER = make_tokenizer()


def shuffled_advantages(sign):
    generator = random.Random(0)

    def advantages(rewards, groups):
        return [sign * each for each in generator.sample(group_advantages(rewards, groups), len(rewards))]

    return advantages


def likelihood(model, question, start, text):
    prompt, ids = (
        TOKENIZER.encode(f"<|start|>user\n{question}<|end|>\n<|start|>assistant\n{start}"),
        TOKENIZER.encode(text),
    )
    with torch.no_grad():
        logits = reference.load(model)(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    return float(logits.log_softmax(-1)[range(len(ids)), ids].sum().exp())


@pytest.mark.parametrize(
    ("recipe", "options", "answer", "roles"),
    [
        ("grpo", {}, 1, ["solution"]),
        ("grpo", {"lora": True, "learning_rate": 1e-3}, 1, ["solution"]),
        ("fork-grpo", {}, 1, ["solution"]),
        ("pam-grpo", {"baseline": True}, 1, ["solution"]),
        ("adaptive", {}, 1, ["solution"]),
        ("mersl", {"stages": "plan", "step_problems": 4, "max_steps": 30}, 1, ["planner", "solver"]),
        ("mersl", {"stages": "correct", "step_problems": 2}, 1, ["solver", "corrector"]),
        # A model this small cannot read a solution, so its verifier can learn only while they all stay wrong.
        ("mersl", {"stages": "correct", "step_problems": 2}, 3, ["verifier"]),
    ],
    ids=str,
)
def test_reward_rises_unless_it_is_shuffled(train, tmp_path, monkeypatch, recipe, options, answer, roles):
    """Adam wanders even on noise, so the control is the mean of a shuffle and its negative, which wander apart."""
    rows = [{"question": f"Pick {n}", "answer": answer, "level": 1, "solution": "It is 1."} for n in range(10, 26)]
    path = write_jsonl(tmp_path / "set.jsonl", rows)
    options = {"max_steps": 16, "step_problems": 8, "samples": 6, "learning_rate": 3e-4, "top_p": 1} | options
    logs = [train(recipe, path, **options)["stages"][-1]["log"]]
    for sign in (1, -1):
        monkeypatch.setattr(trainers, "group_advantages", shuffled_advantages(sign))
        logs.append(train(recipe, path, out=tmp_path / str(sign), **options)["stages"][-1]["log"])
    for role in roles:
        real, *controls = ([step[f"reward/{role}"] for step in log if f"reward/{role}" in step] for log in logs)
        before, shuffled = (np.mean([each[part] for each in controls]) for part in (np.s_[:5], np.s_[-5:]))
        after = np.mean(real[-5:])
        print(f"{recipe} {options} {role}: {before:.2f} at first, {after:.2f} at last, {shuffled:.2f} shuffled")
        assert after > before + 0.15 and shuffled - before < (after - before) / 2


def test_sft_raises_the_held_out_likelihood_unless_its_targets_are_shuffled(train, pupil, tmp_path):
    def fitted(name, answers):
        rows = [
            {"question": f"Pick {n}", "answer": a, "solution": f"It is {a}."}
            for n, a in zip(numbers, answers, strict=True)
        ]
        options = {"baseline": True, "max_steps": 150, "step_problems": 16, "learning_rate": 3e-3}
        return train("sft", write_jsonl(tmp_path / f"{name}.jsonl", rows), out=tmp_path / name, **options)["model"]

    numbers = [n for n in range(100, 300) if n % 7]
    answers = [n // 100 for n in numbers]
    models = pupil, fitted("real", answers), fitted("shuffled", random.Random(0).sample(answers, len(answers)))
    before, after, shuffled = (
        np.mean([likelihood(model, f"Pick {n}", "<think>\nIt is", f" {n // 100}") for n in range(105, 300, 7)])
        for model in models
    )
    print(f"sft: {before:.2f} at first, {after:.2f} at last, {shuffled:.2f} shuffled")
    assert after > 0.9 and max(before, shuffled) < 0.6


def test_dpo_raises_the_preferred_reply_unless_its_pairs_are_shuffled(train, pupil, tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "requests.jsonl", [{"prompt": f"Pick {n}"} for n in range(10, 90)])
    generator, plain = random.Random(0), recipes.preference_pairs

    def swapped(*arguments, **options):
        pairs = plain(*arguments, **options)
        for pair in generator.sample(pairs, len(pairs) // 2):
            pair["chosen_ids"], pair["rejected_ids"] = pair["rejected_ids"], pair["chosen_ids"]
        return pairs

    with scripted(lambda prompt: f"Score: {5 if 'boxed{2}' in prompt else 1}") as server:
        options = {"baseline": True, "judge": pupil, "judge_server": server.url, "max_steps": 20, "step_problems": 32}
        models = [pupil, train("pam-dpo", path, learning_rate=3e-4, **options)["model"]]
        monkeypatch.setattr(recipes, "preference_pairs", swapped)
        models.append(train("pam-dpo", path, learning_rate=3e-4, out=tmp_path / "shuffled", **options)["model"])
    before, after, shuffled = (
        np.mean([likelihood(model, f"Pick {n}", "\\boxed{", "2") for n in range(90, 99)]) for model in models
    )
    print(f"pam-dpo: {before:.2f} at first, {after:.2f} at last, {shuffled:.2f} shuffled")
    assert after > before + 0.15 and shuffled - before < (after - before) / 2
