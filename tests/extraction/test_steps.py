import json
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference
from support.stores import assert_same
from support.tiny import make_tokenizer, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.data.steps import LONG_STEP, StepSplitter
from probekit.engines.interface import CONFIDENCE, Request
from probekit.inference.monitoring.tracker import ScoreTracker
from probekit.models.checkpoints import Checkpoint
from probekit.store.groups import _encode

CLOSE = {"atol": 2e-4, "rtol": 2e-4}
TOKENIZER = make_tokenizer()
LONG = "x" * LONG_STEP
# Each is one response, as its steps.
STEPS = [
    ["a\n\n"] * 50,
    ["One step."],
    [],
    [
        "<think>Short. Still.\n\n",
        f"{LONG} is 3.5 or so.",
        f" {LONG}\n",
        "Done</think>\n\n",
        f"{LONG}. It is 7.\n\n",
        "7",
    ],
]


def extract(folder, model, name="s", steps=STEPS, **options):
    traces = [{"id": f"t{i}", "question": f"q{i}", "response": "".join(own)} for i, own in enumerate(steps)]
    options = {"signals": "mlp", "pool": "steps", "dtype": "float32"} | options
    return probekit.extract(write_jsonl(folder / "t.jsonl", traces), model=model, out=folder / name, **options)


def split(pieces, prompt="", **options):
    splitter, steps = StepSplitter(prompt, **options), [""]
    for piece in pieces:
        steps[-1] += piece
        steps += [""] * splitter.add(piece)
    return steps


@pytest.mark.parametrize(
    ("ending", "rest"),
    [
        (" is so.", " Next"),
        (" is 3.5, e.g. by (this).", " Next"),
        (" is it 3?", "\n\nNext"),  # white space alone is no step
        ("\u597d\u3002", "\u597d"),
        (" = 4 \n", "- b"),
    ],
)
def test_a_long_step_of_the_thinking_ends_with_a_sentence_or_a_line(ending, rest):
    text = LONG + ending + rest
    assert split(text, "assistant\n<think>") == [LONG + ending, rest]
    assert LONG + ending not in split(text) + split(text, "assistant\n<think>", rule=None)
    assert split(f"ab{ending}x", "assistant\n<think>") == [f"ab{ending}x"]


@pytest.mark.parametrize("packed", [True, False])
def test_every_step_is_stored_with_its_mean_and_its_last_token(tmp_path, model, monkeypatch, packed):
    monkeypatch.setattr("probekit.models.model.may_pack", lambda _: packed)
    store = extract(tmp_path, model, signals=["mlp", "topk", "attention"])
    assert list(store.steps) == ["id", "step", "end"]
    plain, expected = reference.load(model), {}
    for (name, ids), start, texts in zip(
        store.sequences("token_ids"), store.traces["prompt_tokens"], STEPS, strict=True
    ):
        ids, own = ids.tolist(), store.steps[store.steps["id"] == name]
        spans = [range(start + a, start + b) for a, b in pairwise([0, *own["end"]])]
        assert [TOKENIZER.decode(ids[span.start : span.stop]) for span in spans] == texts
        assert list(own["step"]) == list(range(len(texts)))
        values = reference.per_token(plain, ids[:start], ids[start:])
        for signal, layer in (("mlp", 1), ("topk", None), ("attention", 2)):
            for span in spans:
                read = [p for p in span if signal != "attention" or (p - start) % 32 == 0 or p == span[-1]]
                expected.setdefault((signal, layer, "mean"), []).append(values[signal][layer or 0, read].mean(0))
                expected.setdefault((signal, layer, "last"), []).append(values[signal][layer or 0, span[-1]])
    for feature, values in expected.items():
        assert_allclose(store.step_features(*feature), values, **CLOSE, err_msg=str(feature))
    assert_allclose(store.step_features("mlp", -2, ids=["t1"]), expected["mlp", 1, "mean"][50:51], **CLOSE)
    with pytest.raises(ProbekitError, match="--signals residual"):
        store.step_features("residual", 1)


def test_the_dry_run_counts_every_step(tmp_path, model):
    needed = extract(tmp_path, model, steps=[["a\n\n"] * 300], dry_run=True)["disk_bytes"]
    store = extract(tmp_path, model, steps=[["a\n\n"] * 300])
    assert needed == pytest.approx(store.describe()["bytes"], rel=0.05)


@pytest.mark.parametrize("rule", [2, None])
def test_a_running_score_is_renewed_at_the_steps_that_it_was_trained_on(tmp_path, model, probe_for, rule):
    store, probe = extract(tmp_path, model, steps=STEPS[-1:]), probekit.load_probe(probe_for(model, partial="steps"))
    probe.recipe.update({"step_rule": rule} if rule else {})
    ids, start = next(store.sequences("token_ids"))[1].tolist(), store.traces["prompt_tokens"][0]
    tracker = ScoreTracker(probe, Checkpoint(model, None), Request(tuple(ids[:start]), 0))
    columns = CONFIDENCE + 1 + sum(each.columns for each in (*probe.head.projections, probe.running.projection))
    tracker.take(ids[start:], np.random.default_rng(0).normal(size=(len(ids) - start + 1, columns)) / 9, False)
    renewed = np.flatnonzero(np.diff(tracker.scores)) + 2
    assert list(renewed) == list(store.steps["end"][[0, 1, 2, 3, 4] if rule else [0, 3, 4]])


def test_steps_of_an_earlier_version_are_read_as_they_are_and_then_replaced(tmp_path, model, monkeypatch, capsys):
    frozen = probekit.open_store(Path(__file__).parents[1] / "frozen/store-v1.zarr")
    assert len(dict(frozen.sequences("mlp.steps", 1))) == 12
    with pytest.raises(ProbekitError, match=r"only some of each trace's steps.*--pool steps"):
        _ = frozen.steps

    with monkeypatch.context() as earlier:
        earlier.setattr("probekit.models.signals.spans.Spans._step_ends", np.array([1]))
        path = extract(tmp_path, model, steps=STEPS[:2], signals=["mlp", "topk"], pool=["mean", "steps"]).path
    for file in (*path.glob("parts/*/zarr.json"), *path.glob("labels/*/zarr.json")):
        attributes = json.loads(file.read_text())["attributes"]
        del attributes["settings"]["step_rule"], attributes["crc32"]
        file.write_bytes(_encode(attributes))
    assert [ends.tolist() for _, ends in probekit.open_store(path).sequences("steps")] == [[1], [1]]

    other = write_jsonl(tmp_path / "other.jsonl", [{"id": "o", "question": "q", "response": "a\n\nb"}])
    copy = shutil.copytree(path, tmp_path / "copy")
    mixed = probekit.extract(other, model=model, out=copy, signals="mlp", pool="mean", dtype="float32")
    assert "steps and its like rest on an earlier version" in " ".join(capsys.readouterr().err.split())
    for read in (
        lambda: mixed.steps,
        lambda: list(mixed.sequences("topk.steps")),
        lambda: mixed.step_features("mlp", 0),
    ):
        with pytest.raises(ProbekitError, match="for 2 of its 3 traces"):
            read()
    fresh = extract(tmp_path, model, "fresh", signals=["mlp", "topk"], pool=["mean", "steps"])
    assert_same(extract(tmp_path, model, pool="mean"), fresh, 1e-4)


def test_a_store_without_steps_says_how_to_get_them(tmp_path, model):
    with pytest.raises(ProbekitError, match=r"holds no steps.*--pool steps"):
        _ = extract(tmp_path, model, pool="mean").steps
