"""Plain texts and questions alone, from a file to a report."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import probekit
from probekit import ProbekitError
from probekit.data.options import TraceOptions
from probekit.data.trace_files import read_traces
from probekit.probes.outputs import read_predictions

ROWS = [(f"Ann has {n} {'red' if n % 2 else 'blue'} pens.", n % 2) for n in range(40)]


def saved(path, header, rows=ROWS, separator=","):
    path.write_text("\n".join([header, *(f"{text}{separator}{label}" for text, label in rows)]))
    return path


def test_a_file_of_texts_is_read_however_it_was_saved(tmp_path):
    def read(path, **options):
        return list(read_traces(TraceOptions(traces=(path,), **options)))

    clean = read(saved(tmp_path / "a.csv", "text,label"))
    assert [(each.response, each.extra["label"]) for each in clean] == [(text, str(label)) for text, label in ROWS]
    assert read(saved(tmp_path / "b.csv", "My texts\n\nText;label", separator=";")) == clean
    assert read(saved(tmp_path / "c.csv", "Statement,label"), text_column="statement") == clean
    with pytest.raises(ProbekitError, match="--text-column"):
        read(tmp_path / "c.csv")
    with pytest.raises(ProbekitError, match=r"line 2: the text .* is empty"):
        read(saved(tmp_path / "d.csv", "text,label", [(" ", 1)]))


@pytest.mark.heavy
def test_texts_are_read_with_no_template_and_probed_for_their_label(model, tmp_path, capsys):
    texts = saved(tmp_path / "texts.csv", "text,label")
    store = probekit.extract(texts, model=model, out=tmp_path / "s.zarr", signals=["residual", "topk"], layers=1)
    assert "implausible" not in capsys.readouterr().err
    network, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    with torch.no_grad():
        expected = [network(**tokenizer(text, return_tensors="pt"), output_hidden_states=True) for text, _ in ROWS]
    last = np.stack([each.hidden_states[2][0, -1] for each in expected])
    assert store.features("residual", 1, "last") == pytest.approx(last, abs=1e-4)
    results = probekit.probe(store, out=tmp_path / "out", model=model, signals="residual")
    assert results["label"]["column"] == "label" and results["evaluations"][0]["auc"] > 0.95
    assert read_predictions(results.folder)["correct"].tolist() == [bool(label) for _, label in ROWS]
    page = probekit.report(results, skip_embeddings=True).read_text().partition("<body>")[2]
    assert not any(
        each in page for each in ("ithin-problem", "still writing", "Token confidence</h2>", "elf-consistency")
    )
    probe = probekit.load_probe(tmp_path / "out/probe")
    scored = probekit.score(texts, model=model, probe=probe, out=tmp_path / "scored.jsonl")
    scores = [json.loads(line)["score"] for line in scored.read_text().splitlines()]
    assert scores == pytest.approx(probe.probabilities(store), abs=1e-4)
    assert len(probekit.extract(scored, model=model, out=store.path, signals="topk").traces) == 40


@pytest.mark.heavy
def test_questions_need_no_responses_for_the_prompt_pool(model, tmp_path):
    questions = saved(tmp_path / "q.csv", "question,hard")
    with pytest.raises(ProbekitError, match="--pool prompt"):
        probekit.extract(questions, model=model, out=tmp_path / "s.zarr")
    store = probekit.extract(questions, model=model, out=tmp_path / "s.zarr", pool="prompt")
    rows = [{"question": text, "response": "No."} for text, _ in ROWS]
    answered = probekit.extract(rows, model=model, out=tmp_path / "t.zarr", pool="prompt")
    assert store.features("mlp", 1, "prompt") == pytest.approx(answered.features("mlp", 1, "prompt"), abs=1e-4)
    results = probekit.probe(store, out=tmp_path / "out", label_column="hard", model=model)
    (own,) = results["evaluations"]
    assert (own["traces"], own["baselines"]["length"]["auc"], own["auc"] > 0.9) == (40, None, True)
    assert "no responses" not in probekit.report(results, skip_embeddings=True).read_text()
    for name in ("probe", "stacked-probe"):
        scored = probekit.score(questions, model=model, probe=results.folder / name, out=tmp_path / f"{name}.jsonl")
        assert all(json.loads(line)["score"] for line in scored.read_text().splitlines())
    saved(questions, "question,size", [(text, place) for place, (text, _) in enumerate(ROWS)])
    probekit.extract(questions, model=model, out=store.path, pool="prompt")  # a new column, and no new values
    assert probekit.probe(store, out=tmp_path / "out", label_column="size", layers=1)["target"] == "number"
    assert "Spearman" in probekit.report(results.folder).read_text()
    assert np.isfinite(probekit.load_probe(results.folder / "probe").scores(store)).all()
    assert not (results.folder / "figures/calibration.pdf").exists()
    assert next(iter(probekit.open_store(store.path).columns.values())) == {"size": "0"}
    saved(questions, "question,hard", [(text, "") for text, _ in ROWS])
    emptied = probekit.extract(questions, model=model, out=store.path, pool="prompt")
    assert not emptied.columns
