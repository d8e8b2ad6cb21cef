"""Every recipe takes real steps on a tiny model. `test_learning.py` shows that they learn."""

import io
import json
import resource
from pathlib import Path
from shutil import copytree, rmtree

import pytest
import torch
from safetensors.torch import load_file
from support import reference
from support.scripted import _Handler, scripted
from support.tiny import CHAT, make_tokenizer, read_jsonl, taught, write_jsonl
from transformers import AutoModelForSequenceClassification

import probekit
from probekit import ProbekitError
from probekit.models.model import Model
from probekit.models.text import render_prompt
from probekit.papers.training import trainers
from probekit.papers.training.formats import block, directive, read_notes, thought, tokenizer_for_tags
from probekit.reports.report import write_report  # the real one, which `train` replaces

pytestmark = pytest.mark.heavy
TOKENIZER = make_tokenizer()


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def moved(before, after):
    before, after = weights(before), weights(after)
    assert before.keys() == after.keys()
    return max(float((before[name] - after[name]).abs().max()) for name in before)


def data(results, stage):
    return read_jsonl(Path(results["model"]).parent / "stages" / stage / "data.jsonl")


@pytest.fixture
def batches(monkeypatch):
    """What each trainer's loss is given."""
    seen = []
    for trainer in (trainers.SupervisedTrainer, trainers.PreferenceTrainer, trainers.RolloutTrainer):

        def spy(self, model, inputs, plain=trainer.compute_loss, **options):
            seen.append(dict(inputs))
            return plain(self, model, inputs, **options)

        monkeypatch.setattr(trainer, "compute_loss", spy)
    return seen


def test_sft_tunes_on_the_completion_alone_and_other_commands_load_the_model(train, pupil, batches, tmp_path):
    results = train("sft", temperature=0.01, lora=True, limit=1)
    text = "<difficulty> easy </difficulty>\n<plan>\nAdd\n</plan>\n"
    text += "<think>\nIt is 1.\n</think>\n\nThe answer is \\boxed{1}."
    (ids,), (labels,) = batches[0]["input_ids"], batches[0]["labels"]
    assert TOKENIZER.decode(ids[labels != -100]) == text + "<|end|>"
    assert TOKENIZER.decode(ids[labels == -100]).endswith("<|end|>\n<|start|>assistant\n")
    assert moved(pupil, results["model"]) > 1e-5
    assert [line["step"] for line in read_jsonl(tmp_path / "out/stages/sft/log.jsonl")] == [1, 2]
    traces = probekit.generate("builtin", model=results["model"], out=tmp_path / "t.jsonl", limit=1, max_new_tokens=2)
    assert len(probekit.extract(traces, model=results["model"], out=tmp_path / "s.zarr").traces) == 8
    assert ">sft</td>" in write_report(tmp_path / "out").read_text()


def test_a_teacher_writes_the_plans_and_a_leaked_answer_is_cut(train, pupil):
    with scripted(lambda prompt: "\\boxed{1}" if "10" in prompt else "1. Look.\n2. It is \\boxed{1}") as server:
        results = train("sft", teacher=pupil, teacher_server=server.url, parts="plan", max_steps=1)
    assert {(each["completion"][:24], each["labelled_by"]) for each in data(results, "sft")} == {
        ("<plan>\n1. Look.\n</plan>\n", pupil)
    }
    assert "1 of 16 problems gave no example" in results["notes"][0]


@pytest.mark.parametrize("opening", ["{{ '<think>\\n' }}", "\n"])
def test_a_tuned_models_template_opens_no_thinking_for_it(opening):
    tokenizer = tokenizer_for_tags(tokenizer_for_tags(make_tokenizer(CHAT + opening), "think"), "think")
    assert render_prompt(tokenizer, "Why?", "Be") == render_prompt(TOKENIZER, "Why?", "Be")
    assert tokenizer.chat_template.count("Written") <= 1 <= tokenizer.chat_template.count("<think>")


@pytest.mark.parametrize("lora", [False, True])
def test_a_grpo_step_is_that_of_the_papers_objective(train, pupil, batches, lora):
    """Forks make the groups ragged, and 3 parts make the last rows filling."""
    results = train("fork-grpo", samples=6, micro_batch=8, fork_share=0.4, kl=0.5, lora=lora, temperature=0.9)
    plain, terms = reference.load(pupil).requires_grad_(True), []
    for batch in batches[:3]:
        for index, advantage in enumerate(batch["advantages"]):
            prompt, completion = (
                batch[f"{n}_ids"][index][batch[f"{n}_mask"][index].bool()] for n in ("prompt", "completion")
            )
            if len(completion):
                logits = plain(torch.cat([prompt, completion]).cpu()[None]).logits[0, len(prompt) - 1 : -1] / 0.9
                logprobs = logits.log_softmax(-1)[range(len(completion)), completion.cpu()]
                assert batch["ref_per_token_logps"][index, : len(completion)].tolist() == pytest.approx(
                    logprobs.tolist(), abs=1e-3
                )
                terms.append(-float(advantage) * logprobs.mean())
    first, second = results["stages"][0]["log"]
    assert 12 < len(terms) < 24 and second["kl"] > 0
    if not lora:
        torch.stack(terms).mean().backward()
        norm = torch.cat([each.grad.flatten() for each in plain.parameters()]).norm()
        assert first["grad_norm"] == pytest.approx(float(norm), rel=1e-3)


def test_without_kl_rollouts_with_no_advantage_are_skipped_and_the_step_is_the_same(train, batches, tmp_path):
    rows = [{"question": f"Pick {n}", "answer": 1 if n % 2 else 9} for n in range(10, 14)]  # 9 is never drawn
    path, seen = write_jsonl(tmp_path / "set.jsonl", rows), {}
    for kl in (0, 0.5):  # at the first step, the KL term has no gradient
        batches.clear()
        results = train("fork-grpo", path, out=tmp_path / str(kl), kl=kl, step_problems=4, samples=6, max_steps=1)
        lengths = [int(row.sum()) for batch in batches for row in batch["completion_mask"] if row.any()]
        seen[kl] = results["stages"][0]["log"][0], lengths
    (lean, fewer), (whole, every) = seen.values()
    assert lean["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-3) and lean["grad_norm"] > 0
    assert len(fewer) == round(whole["informative"] * len(every)) < len(every)
    forks = round(whole["forked"] * len(every))
    assert lean["sampled_tokens"] == whole["sampled_tokens"] == round(sum(every) - forks * whole["forked_at"])


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one_and_loads_no_pickle(train, tmp_path, monkeypatch):
    whole = train("grpo", max_steps=4, out=tmp_path / "whole")
    train("grpo", max_steps=2)
    (tmp_path / "out/stages/grpo/checkpoints/checkpoint-3").mkdir()  # as a kill leaves one
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was loaded"))
    resumed = train("grpo", max_steps=4)
    assert moved(whole["model"], resumed["model"]) < 1e-4
    assert [step["reward"] for step in resumed["stages"][0]["log"]] == [
        step["reward"] for step in whole["stages"][0]["log"]
    ]
    assert train("grpo", max_steps=4) == resumed
    rmtree(tmp_path / "out/stages/grpo/model")  # as a kill after the last checkpoint leaves it
    assert train("grpo", max_steps=4) == resumed and moved(whole["model"], resumed["model"]) < 1e-4
    for options, cause in (({"max_steps": 3}, "already taken 4"), ({"seed": 1}, "seed 0 there, 1 here")):
        with pytest.raises(ProbekitError, match=cause):
            train("grpo", **options)


@pytest.mark.slow
def test_a_lora_adapter_can_be_the_start_and_a_lora_run_resumes(train, tmp_path):
    whole = train("sft", baseline=True, lora=True, max_steps=3, out=tmp_path / "whole")
    train("sft", baseline=True, lora=True, max_steps=1)
    assert moved(whole["model"], train("sft", baseline=True, lora=True, max_steps=3)["model"]) < 1e-5
    adapter = tmp_path / "out/stages/sft/checkpoints/checkpoint-3"
    results = train("grpo", model=adapter, out=tmp_path / "next", max_steps=1, learning_rate=1e-9)
    assert moved(whole["model"], results["model"]) < 1e-5
    assert results["stages"][0]["log"][0]["kl"] < 1e-6


@pytest.mark.parametrize("baseline", [False, True])
def test_star_learns_from_its_own_right_answers(train, baseline):
    results = train("meta-star", iterations=2, baseline=baseline, max_steps=1)
    for example in data(results, "round-1"):
        assert "\\boxed{1}" in example["completion"]
        assert example["completion"].startswith("<difficulty>") != baseline
    assert len(results["stages"]) == 2 if baseline else "Round 2 had no example" in results["notes"][-1]


def test_star_asks_no_more_of_a_problem_that_it_has_solved(train, tmp_path):
    examples = data(train("meta-star", iterations=1, baseline=True, max_steps=1), "round-1")
    replies = read_jsonl(tmp_path / "out/replies.jsonl")
    for example in examples:
        *wrong, last = (each["response"] for each in replies if each["problem_id"] == example["problem_id"])
        assert last == example["completion"] and not any(each.endswith("\\boxed{1}") for each in wrong)
    assert 1 < len(examples) < len(replies)


def test_star_can_start_from_a_model_that_writes_the_form_whatever_it_is_asked(train, model_of, tmp_path):
    form, encode = directive("hard", "Add") + thought("So", "\\boxed{1}"), make_tokenizer().encode
    prompts = [
        encode(f"<|start|>user\n{lead} Pick 10<|end|>\n<|start|>assistant\n") for lead in ("Rate", "Plan", "Add")
    ]
    tuned = taught(model_of(), tmp_path / "tuned", [(prompt, encode(f"{form}<|end|>")) for prompt in prompts], 100)
    results = train("meta-star", model=tuned, iterations=1, max_steps=1, temperature=0.1, max_new_tokens=96)
    assert {example["completion"] for example in data(results, "round-1")} == {form}


def test_mersl_alternates_its_levels_and_then_trains_three_roles(train):
    cold, plan, correct = train("mersl", learning_rate=1e-5)["stages"]

    def roles(step):
        return {name.removeprefix("reward/") for name in step if name.startswith("reward/")}

    assert (cold["steps"], list(map(roles, plan["log"]))) == (2, [{"planner"}, {"solver"}])
    assert set.union(*map(roles, correct["log"])) == {"solver", "verifier", "corrector"}
    assert all(step["grad_norm"] > 0 for step in (*plan["log"], *correct["log"]))
    rollouts = 2 * 4  # of the planner's step, whose solutions are sampled and not trained on
    assert plan["log"][0]["sampled_tokens"] > 1.5 * rollouts * plan["log"][0]["tokens"]


@pytest.mark.parametrize("baseline", [False, True])
def test_pam_sft_keeps_right_responses_that_follow_the_block(train, pupil, baseline):
    results = train("pam-sft", baseline=baseline, max_steps=1)
    assert moved(pupil, results["model"]) > 1e-4  # a warm-up must not take the only step
    for example in data(results, "pam-sft"):
        assert example["completion"].endswith("1}")
        assert example["completion"].startswith("<meta_cognition>\n[Task] a") != baseline


@pytest.fixture
def requests(tmp_path):
    return write_jsonl(tmp_path / "requests.jsonl", [{"prompt": f"Pick {n}"} for n in range(10, 18)])


NOTES = "[Task] a [1, 2]\n[Self] b\n[Strategy] c"


@pytest.mark.parametrize(
    ("text", "notes"),
    [
        ("Notes: **[Task]** a [1, 2] **[person]**: b\n- [Strategy] c", NOTES),
        ("[Task: a [1, 2]]\n[Self: b]\n[Strategy: c]\nAnything else?", NOTES),
        (f"[Task] [Self] [Strategy]\n\n{NOTES}\n[Task] again", NOTES),
        ("[Task] [Task: a [1, 2]] [Self: b] [Strategy: c]\n[Self] d\n[Strategy] e", NOTES),
        ("[Task] a\n[Self]\n[Strategy] c", None),
    ],
)
def test_notes_are_read_as_teachers_write_them(text, notes):
    assert read_notes(text) == notes


def test_a_model_that_cannot_think_is_cued_to_reply_and_learns_neither_the_cue_nor_more_notes(
    train, model, requests, tmp_path
):
    prompt = f"<|start|>user\nPick 10<|end|>\n<|start|>assistant\n{block(NOTES)}"
    cued = "\nThat ends my notes. Here is my reply, in plain words:\n"
    replies = [(cued, "Ten"), (cued, "[Self] Ten"), ("", "[Action] Ten")]
    rows = [(TOKENIZER.encode(prompt + cue), TOKENIZER.encode(f"{reply}<|end|>")) for cue, reply in replies]
    unthinking = taught(model, tmp_path / "unthinking", rows, 60)
    for file in Path(unthinking).glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("think>", "other>"))
    with scripted(lambda _: NOTES) as teacher, scripted(lambda said: f"Score: {1 + 4 * ('] Ten' in said)}") as judge:
        others = {"teacher": model, "teacher_server": teacher.url, "judge": model, "judge_server": judge.url}
        results = train("pam-sft", requests, model=unthinking, max_steps=1, **others)
    drawn = {each["response"] for each in read_jsonl(tmp_path / "out" / "replies.jsonl") if each["role"] == "solution"}
    assert "[Self] Ten" in drawn
    assert {example["completion"] for example in data(results, "pam-sft")} == {block(NOTES) + "Ten"}


def test_a_baseline_keeps_a_reply_that_only_looks_like_notes(train, model, requests, tmp_path):
    prompt = TOKENIZER.encode("<|start|>user\nPick 10<|end|>\n<|start|>assistant\n")
    writer = taught(model, tmp_path / "writer", [(prompt, TOKENIZER.encode("Dear [Person]<|end|>"))], 60)
    with scripted(lambda _: "Score: 5") as judge:
        results = train("pam-sft", requests, model=writer, baseline=True, judge=model, judge_server=judge.url)
    assert "Dear [Person]" in {example["completion"] for example in data(results, "pam-sft")}


def test_pam_dpo_prefers_what_the_judge_scores_highest(train, pupil, requests, batches):
    with scripted(lambda prompt: f"Score: {5 if 'boxed{2}' in prompt else 1}") as server:
        results = train("pam-dpo", requests, baseline=True, judge=pupil, judge_server=server.url)
    texts = [
        TOKENIZER.decode(ids[mask.bool()])
        for ids, mask in zip(batches[0]["input_ids"], batches[0]["completion_mask"], strict=True)
    ]
    assert ["boxed{2}<|end|>" in text and "Pick" not in text for text in texts] == [True, True, False, False]
    assert results["stages"][0]["log"][0]["loss"] == pytest.approx(0.6931, abs=1e-3)


def test_a_teacher_and_a_judge_can_have_their_thinking_off(train, pupil, requests):
    with scripted(lambda _: "[Task] a\n[Self] b\n[Strategy] c") as teacher, scripted(lambda _: "Score: 3") as judge:
        others = {"teacher": pupil, "teacher_server": teacher.url, "judge": pupil, "judge_server": judge.url}
        train("pam-sft", requests, max_steps=1, teacher_thinking="none", **others)
        assert {each.endswith("</think>\n\n") for each in teacher.prompts} == {True}
        assert {each.endswith("</think>\n\n") for each in judge.prompts} == {False}
        with pytest.raises(ProbekitError, match="trained another way: judge_thinking"):
            train("pam-sft", requests, max_steps=1, teacher_thinking="none", judge_thinking="none", **others)


def test_one_model_as_teacher_and_judge_is_held_once(train, pupil, model, requests):
    def weights(judge):
        return train("pam-sft", requests, teacher=pupil, judge=judge, lora=True, dry_run=True)["memory_bytes"]

    assert weights(model) - weights(pupil) == Model(model).weight_bytes


def test_pam_grpo_mixes_references_with_a_reward_model_and_fine_scores(train, pupil, picks, requests, tmp_path):
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(pupil, num_labels=1).save_pretrained(tmp_path / "reward")
    TOKENIZER.save_pretrained(tmp_path / "reward")
    chat = write_jsonl(tmp_path / "chat.jsonl", [{"prompt": f"Say {n}"} for n in range(2)])
    with scripted(lambda prompt: "No idea" if "Say 0" in prompt else "Score: 3") as server:
        judging = {"judge": pupil, "judge_server": server.url, "fine_grained": True, "fine_weight": 8}
        results = train(
            "pam-grpo",
            [picks, chat],
            reward_model=tmp_path / "reward",
            limit=2,
            step_problems=4,
            max_steps=1,
            **judging,
        )
    (step,) = results["stages"][0]["log"]
    assert (step["unscored"], step["grad_norm"] > 0) == (0.25, True)
    assert 3 < step["reward"] < 5.5
    assert "prompted for its block" in results["notes"][0]


def test_adaptive_labels_by_replies_without_thinking(train):
    results = train("adaptive")
    kinds = {
        ("conciseness" in each["completion"], "<think>\n\n</think>" in each["completion"])
        for each in data(results, "cold-start")
    }
    assert kinds == {(True, True), (False, False)}
    assert [stage["steps"] for stage in results["stages"]] == [2, 2]


def test_a_right_reply_that_thinks_regardless_does_not_make_a_problem_simple(train, monkeypatch):
    monkeypatch.setattr("probekit.data.traces.Trace.thinking", "Hmm")
    assert not any("conciseness" in each["completion"] for each in data(train("adaptive", max_steps=1), "cold-start"))


@pytest.mark.parametrize(
    ("recipe", "options", "cause"),
    [
        ("grpo", {}, "needs a reference answer"),
        ("sft", {}, "needs a worked solution"),
        ("pam-dpo", {}, "or give --reward-model or --judge"),
        ("grpo", {"forks": 3}, "--forks is for fork-grpo"),
        ("fork-grpo", {"fork_signal": "probe"}, "go together"),
        ("pam-grpo", {"reward_model": "MODEL"}, "no sequence classifier"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(
    train, pupil, requests, no_weights, tmp_path, recipe, options, cause
):
    no_weights()
    with pytest.raises(ProbekitError, match=cause):
        train(recipe, requests, **{name: pupil if value == "MODEL" else value for name, value in options.items()})
    assert not (tmp_path / "out").exists()


def test_the_frozen_results_still_give_a_report(tmp_path):
    folder = copytree(Path(__file__).parents[1] / "frozen/train-v1", tmp_path / "train")
    assert "reward/solution" in probekit.report(folder).read_text()


@pytest.mark.parametrize("recipe", ["sft", "grpo"])
def test_training_never_allows_cudnn_attention(train, cudnn_allowed, recipe):
    train(recipe, max_steps=1)
    assert set(cudnn_allowed) == {False}


def test_a_write_that_fails_is_named_and_the_job_resumes(train):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, hard))  # less than the weights take
    try:
        with pytest.raises(ProbekitError, match="File too large"):
            train("sft")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert weights(train("sft")["model"])


def test_a_run_is_not_resumed_with_other_labels_grader_or_reward_model(train, pupil, tmp_path):
    def save_reward_model(seed):
        torch.manual_seed(seed)
        AutoModelForSequenceClassification.from_pretrained(pupil, num_labels=1).save_pretrained(tmp_path / "reward")
        TOKENIZER.save_pretrained(tmp_path / "reward")

    def resume(rows, **more):
        options = {"reward_model": tmp_path / "reward", "grader": f"{grader}:grade", "baseline": True, "max_steps": 1}
        return train("pam-grpo", write_jsonl(tmp_path / "set.jsonl", rows), **options | more)

    rows, grader = [{"question": f"Pick {n}", "answer": "1"} for n in (10, 11)], tmp_path / "own.py"
    grader.write_text(source := "def grade(trace):\n    return '1' in trace['reply']\n")
    save_reward_model(0)
    assert resume(rows) == resume(rows)
    for column, cause in (("answer", "problems"), ("aliases", "ids_and_columns"), ("system", "ids_and_columns")):
        with pytest.raises(ProbekitError, match=f"trained another way: {cause}"):
            resume([row | {column: ["2"] if column == "aliases" else "2"} for row in rows])
    with pytest.raises(ProbekitError, match="tolerance"):
        resume(rows, tolerance=0.5)
    grader.write_text(source.replace("'1'", "'2'"))
    with pytest.raises(ProbekitError, match="another grader"):
        resume(rows)
    grader.write_text(source)
    save_reward_model(1)
    with pytest.raises(ProbekitError, match="reward_model_weights"):
        resume(rows)


def test_a_run_is_resumed_unless_a_prompt_of_its_own_recipe_has_changed(train, tmp_path, monkeypatch):
    """As when probekit is upgraded."""
    built_in = Path(probekit.templates(out=tmp_path / "built-in"))
    monkeypatch.setattr("probekit.data.prompts.TEMPLATES", sorted(built_in.glob("*.txt")))

    def reword(name):
        (built_in / f"{name}.txt").write_text("Please. " + (built_in / f"{name}.txt").read_text())

    first = train("pam-sft", baseline=True, max_steps=1)
    reword("judge_refusal")
    assert train("pam-sft", baseline=True, max_steps=1) == first
    reword("score_answer")
    with pytest.raises(ProbekitError, match="trained another way: in prompts, score_answer"):
        train("pam-sft", baseline=True, max_steps=1)


def test_more_steps_under_a_cosine_schedule_give_what_a_fresh_run_does(train, tmp_path):
    options = {"baseline": True, "limit": 4}
    train("pam-sft", max_steps=2, **options)
    longer, fresh = (train("pam-sft", max_steps=4, out=tmp_path / name, **options) for name in ("out", "fresh"))
    assert moved(longer["model"], fresh["model"]) < 1e-6


def test_a_judge_decides_the_rewards_that_the_grader_leaves_null(train, pupil):
    with scripted(lambda _: "Verdict: yes") as server:
        judging = {"judge": pupil, "judge_server": server.url, "grader": lambda _: None}
        results = train("grpo", max_steps=1, **judging)
    (step,) = results["stages"][0]["log"]
    assert (step["unscored"], step["reward"]) == (0, 1 - step["cut_off"])
    assert "model-labelled" in " ".join(results["notes"])


def test_data_that_lacks_a_refused_reply_is_built_again(train, pupil, monkeypatch):
    def filtered(prompt):
        return "Pick 10" in prompt and not allowed

    def respond(handler, plain=_Handler.do_POST):
        body = handler.rfile.read(int(handler.headers["content-length"]))
        if filtered(TOKENIZER.decode(json.loads(body)["prompt"])):
            return handler.send_error(400, explain="content_filter")
        handler.rfile = io.BytesIO(body)
        plain(handler)

    monkeypatch.setattr(_Handler, "do_POST", respond)
    with scripted(lambda _: "1. Look.") as server:
        options, allowed = {"teacher": pupil, "teacher_server": server.url, "max_steps": 1}, False
        first = train("sft", **options)
        assert len(data(first, "sft")) == 15
        allowed = True
        second = train("sft", **options)
    assert (len(data(second, "sft")), second["stages"][0]["rows"], second["notes"]) == (16, 16, [])
    assert "1 request(s) were refused" in first["notes"][0]
