"""`steer`, against transformers' own sampling with a plain hook."""

import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support.probes import with_head
from support.tiny import make_tokenizer
from transformers import AutoModelForCausalLM

import probekit
from probekit import ProbekitError
from probekit.inference.steering.intervention import Steering
from probekit.inference.steering.measures import repetition
from probekit.models.backends import Hook
from probekit.models.model import Model
from probekit.probes.saved import save_probe
from probekit.store.results import read_records

pytestmark = pytest.mark.heavy
SAMPLING = {"max_new_tokens": 10, "prompt_template": "{question}"}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def tokens(path):
    return {each["id"]: each["response_token_ids"] for each in lines(path)}


@pytest.mark.parametrize("signal", ["mlp", "residual", "neurons"])
def test_greedy_samples_and_their_fluency_equal_a_plain_reference(
    model, probe_for, picks, tmp_path, monkeypatch, signal
):
    monkeypatch.setattr("probekit.inference.steering.job.SteerJob.reported", False)
    folder = probe_for(model, signal)
    options = {"strengths": 0.5, "controls": 1, "temperature": 0, **SAMPLING}
    probekit.steer(picks([1, 22, 333]), model=model, probe=folder, out=tmp_path, **options)
    probe, network = probekit.load_probe(folder), AutoModelForCausalLM.from_pretrained(model)
    centre, direction = (
        torch.tensor(probe.head.centre),
        torch.tensor(probe.head.weight / np.linalg.norm(probe.head.weight)),
    )
    edits = {
        "add+0.5": lambda x: x + 0.5 * centre.norm() * direction,
        "ablate+1": lambda x: x - ((x - centre) @ direction)[..., None] * direction,
    }
    block = network.model.layers[1]
    for name, edit in edits.items():
        assert tokens(tmp_path / f"samples/{name}.jsonl") != tokens(tmp_path / "samples/plain.jsonl")
        records = read_records(tmp_path / f"records/{name}.jsonl")
        for trace, record in zip(lines(tmp_path / f"samples/{name}.jsonl"), records, strict=True):
            prompt, response = trace["prompt_token_ids"], trace["response_token_ids"]
            ids = torch.tensor([prompt + response])
            if signal == "neurons":
                hook = block.mlp.down_proj.register_forward_pre_hook(lambda _, x, edit=edit: edit(x[0]))
            else:
                hook = (block.mlp if signal == "mlp" else block).register_forward_hook(lambda _, x, y, e=edit: e(y))
            with hook, torch.no_grad():
                assert network(ids).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == response
            plain = network(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            assert record["logprob"] == pytest.approx(plain[range(len(response)), response].mean().item(), abs=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "gemma2"])
@pytest.mark.parametrize("signal", ["mlp", "residual"])
def test_what_the_probe_reads_moves_by_just_what_was_asked(model_of, kind, signal):
    model, generator = Model(model_of(kind)), np.random.default_rng(0)
    direction = Steering(signal, 1, np.zeros(32), generator.normal(size=32).astype(np.float32)).at_random(0, 0)

    @torch.inference_mode()
    def read():
        found, layout = [], model.runner.lay_out([(np.arange(5, 9), np.arange(9, 15))])
        model.backend.run(lambda: model.runner.replay(layout), [Hook(1, signal, lambda x: found.append(x.clone()))])
        return found[0].numpy()

    before, along = read(), direction.vector
    for intervention, expected in (
        (replace(direction, kind="add", strength=0), before),
        (replace(direction, kind="add", strength=-2), before - 2 * np.linalg.norm(direction.centre) * along),
        (
            replace(direction, kind="ablate", strength=0.5),
            before - 0.5 * np.outer((before - direction.centre) @ along, along),
        ),
    ):
        with intervention.applied(model):
            assert read() == pytest.approx(expected, abs=1e-4)
    assert np.linalg.norm(along) == pytest.approx(1) and np.array_equal(read(), before)


@pytest.fixture(scope="module")
def steered(thinker, trained, picks, tmp_path_factory):
    """The direction is planted: it makes the model think A, after which it gives the right answer."""
    network, folder = AutoModelForCausalLM.from_pretrained(thinker), tmp_path_factory.mktemp("planted")
    a, b = network.lm_head.weight[make_tokenizer().convert_tokens_to_ids(["A", "B"])]
    weight = ((a - b) * network.model.norm.weight).detach().numpy()
    probe = probekit.load_probe(trained / "probe")
    planted = {
        "feature": probe.features[0]._replace(signal="residual", layer=2),
        "weight": weight,
        "centre": np.ones(32, np.float32),
    }
    save_probe(with_head(probe, **planted), folder)
    options = {"model": thinker, "probe": folder, "strengths": [-3, 0, 3], "controls": 3, "samples": 2}
    options |= {"problems": picks(range(140, 170)), "out": tmp_path_factory.mktemp("steered")}
    return options, probekit.steer(**options)


def test_strength_0_is_plain_sampling_and_each_problem_has_one_random_direction(steered, tmp_path):
    options, results = steered
    sampling = {"samples": 2, "max_new_tokens": 48, "prompt_template": "{question}"}
    plain = probekit.generate(options["problems"], model=options["model"], out=tmp_path / "t.jsonl", **sampling)
    assert lines(plain) == lines(results.folder / "samples/plain.jsonl")
    controls = [lines(path) for path in results.folder.glob("samples/random-add+3/*.jsonl")]
    assert sorted(trace["id"] for each in controls for trace in each) == sorted(tokens(plain))
    assert len({each[0]["sampling"]["steering"]["direction"] for each in controls}) == 3


def test_the_results_are_the_paired_means_of_the_records(steered):
    results = steered[1]
    assert [(each["intervention"], each["strength"]) for each in results["effects"]] == [
        ("add", -3),
        ("add", 3),
        ("ablate", 1),
    ]

    def mean(name, measure):
        return np.mean([each[measure] for each in read_records(results.folder / f"records/{name}.jsonl")])

    effect = results["effects"][0]
    for measure in ("accuracy", "tokens", "cut_off"):
        own, random, plain = (mean(name, measure) for name in ("add-3", "random-add-3", "plain"))
        found = [
            effect[key][measure]["value"] for key in ("steered", "minus_plain", "minus_random", "random_minus_plain")
        ]
        assert found == pytest.approx([own, own - plain, own - random, random - plain])
    graded = lines(probekit.grade(results.folder / "samples/plain.jsonl", out=results.folder / "graded.jsonl"))
    assert results["plain"]["accuracy"]["value"] == np.mean([each["correct"] is True for each in graded])
    assert len(results.to_pandas()) == 5 * (1 + 3 * 5)


def test_a_causal_direction_is_found_to_be_so(steered):
    assert steered[1].summary().startswith("Steering raises accuracy.")
    assert "it raises accuracy (add +3) and lowers accuracy (add -3" in steered[1].summary()


def test_a_second_call_adds_a_strength_and_samples_nothing_again(steered, probe_for, tmp_path, monkeypatch):
    monkeypatch.setattr("probekit.inference.steering.job.SteerJob.reported", False)
    options = steered[0] | {"out": shutil.copytree(steered[1].folder, tmp_path / "copy")}
    with monkeypatch.context() as patch:  # nor is any fluency measured again
        patch.setattr("probekit.inference.steering.measures.replay_batches", None)
        assert probekit.steer(**options | {"strengths": 3, "ablate": 0})["effects"] == steered[1]["effects"][1:2]
    stamps = {path: path.stat().st_mtime_ns for path in options["out"].rglob("samples/**/*.jsonl")}
    again = probekit.steer(**options | {"strengths": [-3, 1]})
    assert again["effects"][0] == steered[1]["effects"][0] and again["effects"][1]["strength"] == 1
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    with pytest.raises(ProbekitError, match=r"sampled another way.*direction"):
        probekit.steer(**options | SAMPLING | {"probe": probe_for(options["model"]), "max_new_tokens": 48})


def test_a_rerun_that_is_interrupted_leaves_the_earlier_results_whole(steered, tmp_path, monkeypatch):
    out = shutil.copytree(steered[1].folder, tmp_path / "copy")
    before = {path: path.read_bytes() for path in (out / "results.json", *out.glob("records/*"))}
    monkeypatch.setattr("probekit.inference.steering.job.levels", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        probekit.steer(**steered[0] | {"out": out, "strengths": 3, "ablate": 0})
    assert before == {path: path.read_bytes() for path in before}


def test_mistakes_are_refused_before_the_weights_load(model, probe_for, picks, tmp_path, no_weights):
    options = {"problems": picks([1]), "model": model, "probe": probe_for(model), "out": tmp_path / "out"}
    mistakes = {
        "not a vector": {"probe": probe_for(model, "topk")},
        "from 0 to 1": {"ablate": 2},
        "no reference answers": {"problems": [{"question": "Why?"}]},
    }
    no_weights()
    for cause, changes in mistakes.items():
        with pytest.raises(ProbekitError, match=cause):
            probekit.steer(**options | changes)
    assert probekit.steer(**options, dry_run=True)["disk_bytes"] > 0 and not options["out"].exists()


def test_repetition():
    assert [repetition(each) for each in ([1, 2, 3], [1, 2, 3, 4, 5], [1, 2] * 5)] == [None, 0, 1 - 2 / 7]


def test_the_probes_training_problems_are_left_out(thinker, trained, picks, tmp_path, monkeypatch, no_weights):
    monkeypatch.setattr("probekit.inference.steering.job.SteerJob.reported", False)
    options = {"model": thinker, "probe": trained / "probe", "strengths": 1, "ablate": 0, "controls": 2}
    mixed = probekit.steer(picks(range(137, 143)), out=tmp_path / "out", **options)
    assert (mixed["problems"], mixed["trained_on"], len(lines(tmp_path / "out/samples/plain.jsonl"))) == (3, 3, 3)
    edited, options = picks(range(140, 143), "2"), options | {"strengths": 2}
    again, fresh = (probekit.steer(edited, out=tmp_path / name, **options) for name in ("out", "fresh"))
    assert (again["plain"], again["effects"]) == (fresh["plain"], fresh["effects"])
    assert again["plain"]["accuracy"]["value"] == pytest.approx(1 - mixed["plain"]["accuracy"]["value"])
    assert {path.stem for path in (tmp_path / "out/records").iterdir()} == {"plain", "add+2", "random-add+2"}
    no_weights()
    with pytest.raises(ProbekitError, match="nothing is left to measure"):
        probekit.steer(picks(range(100, 110)), out=tmp_path / "seen", **options)
    with pytest.raises(ProbekitError, match="--transfer"):
        probekit.steer(edited, out=tmp_path / "other", system="Be brief.", **options)
