"""The worst errors, what the probe sees in each of their tokens, and the logit lens."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit, logit
from support.planted import plant
from support.probes import random_probe
from transformers import AutoModelForCausalLM

import probekit
from probekit.inference.monitoring.explanation import token_scores
from probekit.inference.monitoring.lens import logit_lens
from probekit.models.model import Model
from probekit.models.signals.spans import Spans
from probekit.probes.heads.statistics import STATISTICS
from probekit.probes.outputs import read_predictions

pytestmark = pytest.mark.heavy


def viewer(folder):
    return json.loads((folder / "viewer.json").read_text())


def test_the_worst_errors_in_both_directions_of_each_set(tmp_path):
    test = plant(tmp_path / "test.zarr", problems=20, start=100, signal=-3, seed=1)
    results = probekit.probe(plant(tmp_path / "s.zarr", problems=20, signal=1), test=test, out=tmp_path / "out")
    table, examples = read_predictions(results.folder), viewer(results.folder)["examples"]
    texts = {name: response for name, _, response in probekit.open_store(test).texts()}
    assert all(each["response"] == texts[each["id"]] for each in examples if each["set"] == "test")
    for name, rows in table.groupby("set"):
        listed = {
            way: [e["id"] for e in examples if (e["set"], e["error"]) == (name, way)] for way in ("too high", "too low")
        }
        assert listed["too high"] == rows[~rows["correct"]].nlargest(10, "score")["id"].tolist()
        assert listed["too low"] == rows[rows["correct"]].nsmallest(10, "score")["id"].tolist()


def test_a_model_adds_tokens_to_a_finished_study_and_the_wrong_one_adds_none(thinker, model, trained, tmp_path, capsys):
    folder, store = shutil.copytree(trained, tmp_path / "study"), trained.parent / "s.zarr"
    stamp = (folder / "results.json").stat().st_mtime_ns
    probekit.probe(store, out=folder, model=model)
    assert "its weights differ" in capsys.readouterr().err and viewer(folder)["explanation"] is None
    probekit.probe(store, out=folder, model=thinker)
    assert (folder / "results.json").stat().st_mtime_ns == stamp
    opened, held_out = probekit.open_store(store), read_predictions(folder).set_index("id")
    for key, name, column in (("examples", "probe", "score"), ("stacked_examples", "stacked-probe", "stacked_score")):
        saved = dict(zip(opened.traces["id"], probekit.load_probe(folder / name).probabilities(opened), strict=True))
        examples = viewer(folder)[key]
        assert max(abs(logit(saved[each["id"]]) - logit(each["score"])) for each in examples) > 0.1
        for each in examples:
            assert "".join(each["tokens"]["texts"]) == each["response"]
            assert logit(each["tokens"]["scores"][-1]) == pytest.approx(logit(held_out[column][each["id"]]), abs=0.03)


@pytest.mark.parametrize("budget", [1, 300])
def test_of_long_traces_only_the_worst_of_each_probe_are_replayed(thinker, trained, tmp_path, monkeypatch, budget):
    monkeypatch.setattr("probekit.api.pipeline.viewer._MOST_REPLAYED", budget)
    folder, store = shutil.copytree(trained, tmp_path / "study"), probekit.open_store(trained.parent / "s.zarr")
    probekit.probe(store, out=folder, model=thinker)
    lengths = store.traces.set_index("id").eval("prompt_tokens + response_tokens")
    single, stacked = viewer(folder)["examples"], viewer(folder)["stacked_examples"]
    coloured = list({each["id"] for each in single + stacked if "tokens" in each})
    assert "tokens" in single[0] and "have no colours" in probekit.report(folder).read_text()
    if budget == 1:
        assert len(coloured) == 1
    else:
        for examples in (single, stacked):
            assert all("tokens" in next(e for e in examples if e["error"] == way) for way in ("too high", "too low"))
        assert budget - lengths.max() < lengths[coloured].sum() <= budget


def test_each_folds_saved_probes_give_its_held_out_scores(tmp_path):
    store = plant(tmp_path / "s.zarr", problems=30, samples=4, signal=2)
    results, opened = probekit.probe(store, out=tmp_path / "out"), probekit.open_store(store)
    assert results["stack"]["folds_with_activations"]
    for fold, rows in read_predictions(results.folder).groupby("fold"):
        for name, column in (("probe", "score"), ("stacked-probe", "stacked_score")):
            scores = probekit.load_probe(results.folder / f"fold-probes/{name}-{fold}").probabilities(opened)
            assert scores[rows.index] == pytest.approx(rows[column].to_numpy(), abs=2e-3)


@pytest.mark.parametrize(
    ("signal", "pool"),
    [
        ("mlp", "mean"),
        ("mlp", "first"),
        ("mlp", "answer"),
        ("residual", "last"),
        ("attention", "prompt"),
        ("attention", "mean"),
        ("topk", "mean"),
    ],
)
def test_the_curve_is_the_score_of_the_text_so_far(model, tmp_path, signal, pool):
    loaded = Model(model)
    probe, ids = (
        random_probe(loaded, signal, pool, partial=None),
        loaded.tokenizer.encode("Ann has 3 pens. " * 5 + "\\boxed{34} so"),
    )
    prompt, ends = list(range(7, 19)), [len(ids), *[20] * (pool != "answer" and signal != "attention")]
    rows = [
        {"question": "?", "prompt_token_ids": prompt, "response_token_ids": ids[:end], "id": end}
        | {"response": loaded.tokenizer.decode(ids[:end])}
        for end in ends
    ]
    store = probekit.extract(rows, model=model, out=tmp_path / "s.zarr", signals=signal, pool=pool)
    spans = Spans(loaded.tokenizer, np.array(prompt), np.array(ids), 16)
    expected = probe.predict_proba(store.features(signal, probe.layer, pool))[:, 1]
    for whole in (False, True):
        scores = token_scores(loaded, [probe], spans, whole)[0]["scores"][len(prompt) * whole :]
        assert [scores[end - 1] for end in ends] == pytest.approx(expected, abs=2e-4)
    (found,) = token_scores(loaded, [probe], spans, pool == "prompt")
    read = [each for each in found["margins"] if each is not None]
    assert expit(read[-1] if pool in ("last", "prompt") else np.mean(read)) == pytest.approx(expected[0], abs=2e-4)


def test_a_stacked_probes_curve_is_its_score_of_each_beginning(thinker, trained, tmp_path, monkeypatch):
    loaded, probe = Model(thinker), probekit.load_probe(trained / "stacked-probe")
    weights = np.append(np.full(len(STATISTICS), 0.3), probe.head.coefficients / 10)
    probe = replace(probe, head=replace(probe.head, reads_tokens=True, coefficients=weights))
    prompt, ids = list(range(7, 19)), loaded.tokenizer.encode("Ann has 3 pens. " * 9)[:41]
    rows = [
        {"question": "?", "prompt_token_ids": prompt, "response_token_ids": ids[:end], "id": end}
        | {"response": loaded.tokenizer.decode(ids[:end])}
        for end in (1, 21, 41)
    ]
    store = probekit.extract(rows, model=thinker, out=tmp_path / "s.zarr", signals=["mlp", "topk"])
    expected = logit(probe.probabilities(store, transfer=True))
    for updates in (1000, 3):  # as in a long trace
        monkeypatch.setattr("probekit.inference.monitoring.explanation._MOST_UPDATES", updates)
        (found,) = token_scores(loaded, [probe], Spans(loaded.tokenizer, np.array(prompt), np.array(ids), 16), False)
        assert logit(found["scores"][::20]) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("kind", "signal"), [("qwen3", "mlp"), ("qwen3", "neurons"), ("gpt2", "residual")])
def test_the_lens_is_the_direction_through_the_last_norm_and_the_head(model_of, kind, signal):
    model, network = Model(model_of(kind)), AutoModelForCausalLM.from_pretrained(model_of(kind))
    probe = random_probe(model, signal)
    with torch.no_grad():
        direction, norm = (
            torch.tensor(probe.direction().weight),
            network.transformer.ln_f if kind == "gpt2" else network.model.norm,
        )
        direction = 1e3 * (network.model.layers[1].mlp.down_proj(direction) if signal == "neurons" else direction)
        logits = (network.lm_head(norm(direction)) - network.lm_head(norm(-direction)))[: len(model.tokenizer)] / 2
    lens = logit_lens(model, probe)
    assert [each["logit"] for each in lens["promoted"]] == pytest.approx(logits.topk(15).values.tolist(), abs=1e-3)
    assert lens["suppressed"][0]["text"] == model.tokenizer.decode([int(logits.argmin())])
    assert "not written" in logit_lens(model, random_probe(model, "attention"))["reason"]
