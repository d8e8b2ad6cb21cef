"""Why MeRSL's verifier reward falls: `PYTHONPATH=tests python -m experiments.mersl_seeds FOLDER`.

The tests' tiny model is taught each role of a task with one right answer and one wrong. It solves half of the problems,
and its verifier is true two times in three. The `correct` stage then runs with the paper's choice of the solutions to
verify, and with one wrong and one right solution wherever there are both. Nothing else differs.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from support.tiny import make_tokenizer, save_model, taught, write_jsonl

import probekit
from probekit.data.prompts import Templates
from probekit.models.text import render_prompt
from probekit.papers.training import rewards
from probekit.papers.training.formats import directive

RUNS, STEPS, WINDOW = 5, 40, 5
PROMPTS = {
    "loop_planner": "Size {question}",
    "follow_plan": "{plan} {question}",
    "loop_verifier": "{question} {solution} Check",
    "loop_corrector": "{failures} {solution} {report} {question}",
}
wrong_first = rewards.priority_seeds


def balanced(rights: list[bool], count: int, generator: np.random.Generator) -> list[int]:
    order = wrong_first(rights, len(rights), generator)
    return [order[0], order[-1]]


def teach(folder: Path) -> None:
    (folder / "prompts").mkdir(parents=True, exist_ok=True)
    for name, text in PROMPTS.items():
        (folder / "prompts" / f"{name}.txt").write_text(text)
    ask, tokenizer, plan = Templates(folder / "prompts"), make_tokenizer(), directive("easy", "Add").strip()
    question, boxes = "Pick 10", ("\\boxed{1}", "\\boxed{2}")
    turns = [(ask("loop_planner", question=question), plan)]
    for box, (true, false) in zip(boxes, (("correct", "error"), ("error", "correct")), strict=True):
        turns.append((ask("follow_plan", question=question, plan=plan), box))
        turns += [(ask("loop_verifier", question=question, solution=box), said) for said in (true, true, false)]
        faulted = ask("loop_corrector", question=question, solution=box, report="error", failures="1")
        turns += [(faulted, other) for other in boxes]
    rows = [(tokenizer.encode(render_prompt(tokenizer, m, None)), tokenizer.encode(r + "<|end|>")) for m, r in turns]
    taught(save_model(folder / "random"), folder / "taught", rows, 200)
    write_jsonl(folder / "set.jsonl", [{"question": f"Pick {n}", "answer": 1, "level": 1} for n in (10, 11)])


def run(folder: Path, choose: Callable[..., list[int]], seed: int) -> np.ndarray:
    """For each window of steps: the solver's reward, the share of verified solutions that are right, the verifier's."""
    shares = []

    def watched(rights: list[bool], count: int, generator: np.random.Generator) -> list[int]:
        chosen = choose(rights, count, generator)
        shares.append(np.mean([rights[index] for index in chosen]))
        return chosen

    options: dict[str, Any] = {"stages": "correct", "step_problems": 2, "max_new_tokens": 48, "learning_rate": 2e-4}
    options |= {
        "templates": folder / "prompts",
        "max_steps": STEPS,
        "save_every": STEPS,
        "micro_batch": 128,
        "seed": seed,
    }
    with patch.object(rewards, "priority_seeds", watched):
        out = folder / f"{choose.__name__}-{seed}"
        results = probekit.train("mersl", folder / "set.jsonl", model=folder / "taught", out=out, **options)
    solver, verifier = (
        [step[f"reward/{role}"] for step in results["stages"][0]["log"]] for role in ("solver", "verifier")
    )
    return np.array([np.reshape(each, (STEPS // WINDOW, -1)).mean(1) for each in (solver, shares, verifier)])


if __name__ == "__main__":
    root = Path(sys.argv[1])
    root.mkdir(parents=True)  # a finished run would be skipped, and its choices not seen
    teach(root)
    for rule in (wrong_first, balanced):
        runs = np.array([run(root, rule, seed) for seed in range(RUNS)])
        for name, values in zip(("solver", "right seeds", "verifier"), runs.mean(0), strict=True):
            print(rule.__name__, name, values.round(2))
        falls = (np.maximum.accumulate(runs[:, 2], axis=1) - runs[:, 2]).max(1)
        print(rule.__name__, "largest fall in each run", falls.round(2))
