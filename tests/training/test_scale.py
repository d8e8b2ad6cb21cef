"""Training at the papers' scale: FSDP in two real processes, rollouts from vLLM, and the memory that it needs."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import launched, reference
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import probekit
from probekit import ProbekitError
from probekit.models.model import Model
from probekit.papers.training.estimate import TrainingMemory

FSDP = ["--use_fsdp", "--fsdp_version", "2", "--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP"]
GPUS = torch.cuda.device_count()


def distance(one, other):
    first, second = (load_file(Path(each, "model.safetensors")) for each in (one, other))
    return sum(float((first[name] - second[name]).square().sum()) for name in first) ** 0.5


@pytest.fixture
def command(pupil, picks, prompts):
    def flags(recipe, **options):
        given = {
            "model": pupil,
            "templates": prompts,
            "prompt_template": "{question}",
            "step_problems": 4,
            "samples": 4,
        }
        given |= {"max_new_tokens": 64, "learning_rate": 1e-4, "dtype": "float32"} | options
        pairs = ([f"--{name.replace('_', '-')}", *[str(value)] * (value is not True)] for name, value in given.items())
        return ["train", recipe, str(picks), *(each for pair in pairs for each in pair)]

    return flags


@pytest.mark.slow
@pytest.mark.skipif(GPUS == 1, reason="two processes need two GPUs, or none")
def test_two_processes_whole_or_sharded_and_resumed_end_where_one_does(train, command, pupil, tmp_path):
    """Forks depend on which problems a process has, so theirs is compared between the two launches alone."""
    recipes = {"adaptive": {}, "grpo": {}, "fork-grpo": {"lora": True}}
    for name, flags, stops in (("whole", ["--multi_gpu"], [3]), ("sharded", FSDP, [1, 3])):
        commands = [
            command(recipe, out=tmp_path / name / recipe, max_steps=steps, step_problems=5, **options)
            for recipe, options in recipes.items()
            for steps in (stops[-1:] if recipe == "adaptive" else stops)  # its cosine schedule would begin again
        ]
        launch = [sys.executable, "-m", "accelerate.commands.launch", *flags, "--num_processes", "2", launched.__file__]
        subprocess.run([*launch, json.dumps(commands)], check=True, timeout=600)
    notes = json.loads((tmp_path / "whole/adaptive/results.json").read_text())["notes"]
    assert "adaptive: 2 processes take 4 problems a step, not 5." in notes
    options = {"step_problems": 4, "learning_rate": 1e-4, "max_steps": 3}
    expected = {recipe: train(recipe, out=tmp_path / recipe, **options)["model"] for recipe in ("adaptive", "grpo")}
    expected["fork-grpo"] = tmp_path / "whole/fork-grpo/model"
    for name, recipe in (("whole", "adaptive"), ("whole", "grpo"), *(("sharded", recipe) for recipe in recipes)):
        share = distance(expected[recipe], tmp_path / name / recipe / "model") / distance(expected[recipe], pupil)
        print(f"{recipe}, {name}: off by {share:.1e} of the change")
        assert share < 0.05
    checkpoint = tmp_path / "sharded/adaptive/stages/adaptive/checkpoints/checkpoint-3"
    assert {each.suffix for each in checkpoint.iterdir()} == {".json", ".safetensors"}
    assert (
        len(load_file(checkpoint / "shard-0-of-2.safetensors")["weights.model.layers.0.mlp.up_proj.weight"]) == 48 // 2
    )
    with pytest.raises(ProbekitError, match="saved with FSDP in 2 processes"):
        train("grpo", out=tmp_path / "sharded/grpo", **options | {"max_steps": 4, "step_problems": 5})


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "--fsdp_version 2"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, "--fsdp_version 2"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}, "only over GPUs"),
    ],
)
def test_sharding_that_cannot_work_is_refused(model, tmp_path, monkeypatch, no_weights, variables, words):
    no_weights()
    for name, value in (variables | {"FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ProbekitError, match=words):
        probekit.train("grpo", "builtin", model=model, out=tmp_path / "out", device="cpu")


@pytest.mark.slow
def test_vllm_draws_rollouts_from_the_weights_as_they_learn(vllm, command, wide_pupil, tmp_path):
    """A vLLM in another environment is borrowed from there, behind our own packages."""
    places = "import sysconfig; print(sysconfig.get_path('purelib'))"
    borrowed = (
        [] if find_spec("vllm") else [subprocess.check_output([vllm["vllm_python"], "-c", places], text=True).strip()]
    )
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.path += {borrowed!r}")  # for its subprocesses too
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    options = {"model": wide_pupil, "out": tmp_path / "out", "max_steps": 12, "learning_rate": 3e-4, "micro_batch": 32}
    flags = command("fork-grpo", engine="vllm", **options)
    subprocess.run(
        [sys.executable, "-m", "probekit", *flags],
        check=True,
        timeout=600,
        env=os.environ
        | {"PYTHONPATH": path, "VLLM_CPU_CI_ENV": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"},
    )
    log = json.loads((tmp_path / "out/results.json").read_text())["stages"][0]["log"]
    before, after = (sum(step["reward"] for step in part) / 3 for part in (log[:3], log[-3:]))
    print(f"fork-grpo on vLLM: {before:.2f} at first, {after:.2f} at last")
    assert after > before + 0.15 and log[0]["forked"] > 0


def test_the_estimate_of_activations_is_near_what_a_backward_pass_keeps(model_of):
    folder, kept = model_of(hidden_size=128, intermediate_size=384, head_dim=32), {}
    network, ids = reference.load(folder).train().requires_grad_(), torch.arange(300).view(2, -1)
    network.set_attn_implementation("sdpa")
    weights = {each.untyped_storage().data_ptr() for each in network.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = network(ids, labels=ids).loss
    counted = sum(size for place, size in kept.items() if place not in weights)
    estimated = TrainingMemory(Model(folder, device="cpu"), False, 1).activation_bytes(300)
    assert loss.requires_grad and 0.9 * counted < estimated < 1.4 * counted


@pytest.mark.heavy
def test_a_dry_run_counts_activations_and_the_reward_model(model, tmp_path):
    scorer = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
    scorer.save_pretrained(tmp_path / "scorer")
    AutoTokenizer.from_pretrained(model).save_pretrained(tmp_path / "scorer")

    def memory(**options):
        options = {"model": model, "out": tmp_path / "out", "max_new_tokens": 100, "device": "cpu"} | options
        return probekit.train("pam-grpo", "builtin", dry_run=True, **options)["memory_bytes"]

    assert memory(reward_model=tmp_path / "scorer") - memory() == 4 * scorer.num_parameters()
    assert memory(max_new_tokens=200) - memory() == TrainingMemory(
        Model(model, device="cpu"), False, 1
    ).activation_bytes(200)
    plain = {"model": model, "out": tmp_path / "out", "baseline": True, "dry_run": True}  # which samples nothing
    assert probekit.train("sft", "builtin", **plain) == probekit.train("sft", "builtin", max_new_tokens=8, **plain)


@pytest.mark.heavy
def test_training_is_not_resumed_with_an_edited_grader_or_another_constraint(train, tmp_path):
    (path := tmp_path / "own.py").write_text("def grade(trace):\n    return '1' in trace['response']\n")
    train("grpo", grader=f"{path}:grade", max_steps=1)
    with pytest.raises(ProbekitError, match="constrain None there, True here"):
        train("grpo", grader=f"{path}:grade", constrain=True)
    path.write_text(path.read_text().replace("1", "2"))
    with pytest.raises(ProbekitError, match="another grader"):
        train("grpo", grader=f"{path}:grade")
