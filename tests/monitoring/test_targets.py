"""Probes of a number and of several classes, in `score`, `monitor` and `steer`."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support import reference
from support.tiny import make_tokenizer, read_jsonl, write_jsonl
from transformers import AutoModelForCausalLM

import probekit
from probekit import ProbekitError
from probekit.cli.main import main

CLASSES = ["algebra", "geometry", "logic"]
KEYS = {"number": "score", "classes": "scores"}
IDS = ("prompt_token_ids", "response_token_ids")
ROW = {"question": "How many?", "response": "Seven of them."}


def plain_score(model, probe, trace):
    """From the probe's file, and the model's own forward pass."""
    saved, prompt, response = load_file(probe / "probe.safetensors"), *map(trace.get, IDS)
    values = reference.per_token(reference.load(model), prompt, response)["mlp"][1, len(prompt) :].mean(0)
    outputs = saved["weight"] @ (values - saved["centre"]) + saved["bias"]
    chances = 1 / (1 + np.exp(-outputs))
    return outputs[0] if len(outputs) == 1 else dict(zip(CLASSES, chances / chances.sum(), strict=True))


def scored(rows, tmp_path, **options):
    return read_jsonl(probekit.score(write_jsonl(tmp_path / "t.jsonl", rows), out=tmp_path / "s.jsonl", **options))


@pytest.mark.parametrize(("target", "key"), KEYS.items())
def test_live_and_offline_scores_are_those_of_a_plain_reference(model, probe_for, tmp_path, target, key):
    probe = probe_for(model, target=target)
    *tokens, last, sampled = probekit.monitor(model=model, probe=probe, prompt="Why?", max_new_tokens=6)
    assert last[key] == sampled[key] and {each.get(key) for each in tokens} == {None}
    network = AutoModelForCausalLM.from_pretrained(model)
    with probekit.monitor(model=network, probe=probe) as monitor:
        network.generate(torch.tensor([make_tokenizer().encode("How many pens?")]), max_new_tokens=6)
    live = [sampled, *monitor.traces]
    unscored = [{name: value for name, value in each.items() if name not in KEYS.values()} for each in live]
    for trace, offline in zip(live, scored(unscored, tmp_path, model=model, probe=probe), strict=True):
        expected = pytest.approx(plain_score(model, probe, trace), abs=1e-4)
        assert trace[key] == expected and offline[key] == expected
    assert live[0][key] != pytest.approx(live[1][key], abs=1e-3)


@pytest.mark.parametrize(("target", "key"), KEYS.items())
def test_an_empty_span_gives_no_score(model, probe_for, tmp_path, target, key):
    options = {"model": model, "probe": probe_for(model, pool="think", target=target)}
    assert list(probekit.monitor(prompt="Why?", max_new_tokens=3, **options))[-1][key] is None
    assert scored([ROW], tmp_path, **options)[0][key] is None


def test_scoring_again_keeps_another_tools_scores_and_none_of_an_earlier_probes(model, probe_for, tmp_path):
    (first,) = scored(
        [ROW | {"score": 7, "scores": [1]}], tmp_path, model=model, probe=probe_for(model, target="classes")
    )
    assert (list(first["scores"]), first["score"]) == (CLASSES, None)
    (second,) = scored([first], tmp_path, model=model, probe=probe_for(model, target="number"))
    assert (second["source_score"], second["source_scores"], "scores" in second) == (7, [1], False)


@pytest.mark.parametrize(("target", "class_name", "row"), [("number", None, 0), ("classes", "geometry", 1)])
def test_steering_adds_the_direction_of_the_number_or_of_the_named_class(
    model, probe_for, picks, tmp_path, target, class_name, row
):
    probe = probe_for(model, target=target)
    options = {"strengths": 0.5, "ablate": 0, "controls": 1, "temperature": 0, "max_new_tokens": 8}
    results = probekit.steer(picks([1]), model=model, probe=probe, class_name=class_name, out=tmp_path, **options)
    saved, network = load_file(probe / "probe.safetensors"), AutoModelForCausalLM.from_pretrained(model)
    weight = saved["weight"][row]
    added = 0.5 * np.linalg.norm(saved["centre"]) * weight / np.linalg.norm(weight)
    network.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output + torch.tensor(added))
    (plain,), (steered,) = (read_jsonl(tmp_path / f"samples/{name}.jsonl") for name in ("plain", "add+0.5"))
    prompt, response = map(steered.get, IDS)
    assert network(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == response
    assert response != plain["response_token_ids"]
    assert (results["effects"][0]["log_odds"], results.get("class_name")) == (pytest.approx(added @ weight), class_name)


@pytest.mark.parametrize("target", KEYS)
def test_the_terminal_shows_the_result_and_calls_it_no_chance_of_being_right(model, probe_for, capsys, target):
    probe = probe_for(model, target=target)
    assert main(["monitor", "--model", model, "--probe", str(probe), "--prompt", "Why?", "--max-new-tokens", "3"]) == 0
    ending = capsys.readouterr().out.rpartition("==")[2]
    trace = list(probekit.monitor(model=model, probe=probe, prompt="Why?", max_new_tokens=3))[-1]
    shown = max(trace["scores"], key=trace["scores"].get) if target == "classes" else f"{trace['score']:.3f}"[:-2]
    assert shown in ending and "P(positive)" not in ending and "P(right)" not in ending


@pytest.mark.parametrize("target", KEYS)
def test_what_needs_a_chance_of_being_right_refuses_before_the_weights_load(
    model, probe_for, picks, tmp_path, no_weights, target
):
    options = {"model": model, "probe": probe_for(model, target=target)}
    no_weights()
    for strategy in ("best-of-n", "loop"):
        with pytest.raises(ProbekitError, match="needs a probe of correctness"):
            probekit.solve(picks([1]), strategy=strategy, out=tmp_path / "out", **options)
    with pytest.raises(ProbekitError, match="needs a probe of two classes"):
        probekit.serve(port=0, **options)
    with pytest.raises(ProbekitError, match="--class-name"):
        probekit.steer(picks([1]), class_name="art", out=tmp_path / "out", **options)


@pytest.mark.heavy
@pytest.mark.parametrize(("target", "key"), KEYS.items())
def test_a_studys_probe_gives_the_labels_that_it_was_trained_on(thinker, trained, picks, tmp_path, target, key):
    store = probekit.open_store(trained.parent / "s.zarr")
    right = store.traces["correct"].to_numpy(bool, na_value=False)
    rare = np.arange(len(right)) % 9 == 0
    labels = np.where(rare, "rare", np.where(right, "one", "two")) if target == "classes" else 50 + 20 * right + rare
    probekit.probe(store, labels=labels.tolist(), out=tmp_path / "study")
    options = {"model": thinker, "probe": tmp_path / "study/probe"}
    live = [each for each in probekit.monitor(prompt="Pick 150", samples=6, **options) if each["event"] == "trace"]
    assert {trace["response"][-2] for trace in live} == {"1", "2"}
    for trace, offline in zip(live, scored(live, tmp_path, **options), strict=True):
        found, is_right = trace[key], trace["response"][-2] == "1"
        assert offline[key] == pytest.approx(found, rel=1e-3, abs=1e-4)
        if target == "classes":
            assert max(found, key=found.get) == ("one" if is_right else "two")
        else:
            assert found == pytest.approx(50 + 20 * is_right, abs=3)
    class_name = "one" if target == "classes" else None
    with pytest.raises(ProbekitError, match="nothing is left to measure"):
        probekit.steer(picks(range(100, 104)), class_name=class_name, out=tmp_path / "out", **options)
