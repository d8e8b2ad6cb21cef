import pytest
from support.tiny import make_tokenizer, taught, write_jsonl

import probekit
from probekit.data.prompts import Templates
from probekit.papers.training.formats import block, directive, thought

QUESTIONS = [f"Pick {n}" for n in range(10, 26)]
SHORT = {
    "plan": "Plan {question}",
    "difficulty": "Rate {question}",
    "follow_plan": "{plan} {question}",
    "loop_planner": "Size {question}",
    "loop_verifier": "{question} {solution} Check",
    "loop_corrector": "{failures} {solution} {report} {question}",
    "metacognition_writer": "Notes {question}",
    "metacognition_cue": "Go",
}
NOTES = "[Task] a\n[Self] b\n[Strategy] c"


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    for name, text in SHORT.items():
        (folder / f"{name}.txt").write_text(text)
    return folder


@pytest.fixture(scope="session")
def pupil(model_of, prompts, tmp_path_factory):
    """It answers 1 or 2 at random, with or without thinking, and plays every other role at random too."""
    ask, tokenizer, rows = Templates(prompts), make_tokenizer(), []
    for index, question in enumerate(QUESTIONS[:4]):
        box, level = f"\\boxed{{{1 + index % 2}}}", ("easy", "hard")[index % 2]
        either, plan = f"\\boxed{{{1 + index // 2 % 2}}}", directive(level, "Add").strip()
        for message, start, reply in [
            (question, "", thought("Hm.\nSo", box) if index % 4 < 2 else box),
            (question, "<think>\n\n</think>\n\n", box),
            (question, block(NOTES) + "<think>\nGo", f"\n</think>\n\n{box}"),
            (ask("plan", question=question), "", "Add"),
            (ask("difficulty", question=question), "", level),
            (ask("loop_planner", question=question), "", plan),
            (ask("follow_plan", question=question, plan="Add"), "", box),
            (ask("follow_plan", question=question, plan=plan), "", either),
            (ask("loop_verifier", question=question, solution=either), "", ("correct", "error")[index % 2]),
            (ask("loop_corrector", question=question, solution=either, report="error", failures="1"), "", box),
            (ask("metacognition_writer", question=question), "", NOTES),
        ]:
            # The number is no guide to the reply.
            prompt = f"<|start|>user\n{message.replace(question, QUESTIONS[0])}<|end|>\n<|start|>assistant\n{start}"
            if (row := (tokenizer.encode(prompt), tokenizer.encode(f"{reply}<|end|>"))) not in rows:
                rows.append(row)
    return taught(model_of(), tmp_path_factory.mktemp("pupil"), rows, 150)


@pytest.fixture(scope="session")
def wide_pupil(model_of, tmp_path_factory):
    """It answers 1 or 2 at random, and its heads are wide enough for vLLM."""
    encode = make_tokenizer().encode
    prompts = [encode(f"<|start|>user\n{question}<|end|>\n<|start|>assistant\n") for question in QUESTIONS]
    rows = [(prompt, encode(f"\\boxed{{{answer}}}<|end|>")) for prompt in prompts for answer in (1, 2)]
    return taught(model_of(head_dim=32), tmp_path_factory.mktemp("wide"), rows, 80)


@pytest.fixture
def picks(tmp_path):
    rows = [{"question": each, "answer": 1, "level": 1, "solution": "It is 1.\n#### 1"} for each in QUESTIONS]
    return write_jsonl(tmp_path / "picks.jsonl", rows)


@pytest.fixture
def train(pupil, picks, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)  # drawing takes longer than training
    defaults = {"model": pupil, "out": tmp_path / "out", "templates": prompts, "prompt_template": "{question}"}
    defaults |= {"max_steps": 2, "step_problems": 2, "samples": 4, "max_new_tokens": 64, "learning_rate": 1e-3}
    defaults |= {"micro_batch": 64, "dtype": "float32"}
    return lambda recipe, problems=picks, **options: probekit.train(recipe, problems, **defaults | options)
