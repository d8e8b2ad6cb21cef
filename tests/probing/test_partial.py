"""The probe for unfinished responses, on stores where the truth shows only late."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support.planted import plant
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit.core.vocabulary import DEFAULT_SIGNALS

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("quick_text")]


def store(path, seed, start=0):
    """A third is cut off at 64 tokens. From token 17 on, top-k tells the failures from the rest."""
    generator = np.random.default_rng(seed)
    cut_off = generator.random(900) < 1 / 3
    right = (generator.random(900) < 0.6) & ~cut_off
    lengths = np.where(cut_off, 64, generator.integers(20, 64, 900))

    def edit(row, tokens):
        tokens[16:, 3] += right[row]

    options = {"correct": right | cut_off, "cut_off": cut_off, "lengths": lengths, "edit_tokens": edit}
    return plant(path, problems=150, seed=seed, start=start, **options), right, lengths


def test_scores_are_calibrated_at_every_length_with_cut_off_traces_as_failures(tmp_path):
    (train, *_), (test, right, lengths) = store(tmp_path / "a.zarr", 0), store(tmp_path / "b.zarr", 1, 500)
    results = probekit.probe(train, test=test, out=tmp_path / "out", layers=2)
    for each in results["live"]["partial"]["sets"]:
        rows = {row["tokens"]: row for row in each["by_tokens"]}
        assert list(rows) == [4, 8, 16, 32]
        assert abs(rows[8]["auc"] - 0.5) < 0.07 < 0.9 < rows[32]["auc"]
        assert max(row["ece"] for row in rows.values()) < 0.07
    assert (rows[4]["traces"], rows[4]["right"], rows[32]["traces"]) == (900, right.sum(), (lengths > 32).sum())

    head = probekit.load_probe(tmp_path / "out/probe").running
    means = np.array([tokens[:32].mean(0) for _, tokens in sorted_tokens(test) if len(tokens) > 32])
    scores = head.log_odds((means - head.centre) @ head.weight, np.full(len(means), 32))
    assert rows[32]["auc"] == pytest.approx(roc_auc_score(right[lengths > 32], scores), abs=1e-4)


def sorted_tokens(path):
    opened = probekit.open_store(path)
    tokens = dict(opened.sequences("topk.tokens"))
    return [(name, tokens[name]) for name in sorted(tokens, key=lambda name: list(map(int, name.split("-"))))]


def test_with_nothing_stored_for_it_the_reason_is_given(tmp_path):
    results = probekit.probe(plant(tmp_path / "s.zarr", topk=False), out=tmp_path / "out", layers=2)
    assert "no topk signal" in results["live"]["partial"]["reason"]
    assert probekit.load_probe(tmp_path / "out/probe").running is None


def test_the_best_probe_that_can_run_live_is_saved_beside_an_ig_one(tmp_path):
    results = probekit.probe(plant(tmp_path / "s.zarr", signal=1, ig=5), out=tmp_path / "out")
    assert results["selected"]["signal"] == "ig"
    live = probekit.load_probe(tmp_path / "out/live-probe")
    assert (live.signal, live.layer) == ("mlp", 2)
    assert "auc" in probekit.load_probe(tmp_path / "out/probe").card and "auc" not in live.card.lower()
    with pytest.raises(probekit.ProbekitError, match="live-probe, the best that can"):
        probekit.monitor(model="never looked up", probe=tmp_path / "out/probe", prompt="q")
    probekit.probe(tmp_path / "s.zarr", out=tmp_path / "out", signals="mlp", layers=2)
    assert probekit.load_probe(tmp_path / "out/probe").running and not (tmp_path / "out/live-probe").exists()


def test_by_default_attention_is_measured_but_no_saved_probe_reads_it(tmp_path):
    """vLLM could not serve such a probe."""
    stores = [plant(tmp_path / f"{n}.zarr", signal=1, attention=2, seed=n, start=100 * n, problems=30) for n in (0, 1)]

    def study(**options):
        results = probekit.probe(stores[0], out=tmp_path / "out", **options)
        probes = [probekit.load_probe(tmp_path / "out" / name) for name in ("probe", "stacked-probe")]
        read = {each.feature.signal for probe in probes for each in probe.projections}
        return results, read | {each["signal"] for each in results["selection"]["by_fold"]}

    for options in ({"test": stores[1], "cross": True}, {"signals": DEFAULT_SIGNALS}):  # as `run` gives them
        results, read = study(**options)
        assert read | {each["selected"]["signal"] for each in results.get("cross", ())} <= {"mlp", "topk"}
        aucs = {each["signal"]: each["sets"]["in-distribution"]["auc"] for each in results["signals"]}
        assert aucs["attention"] > 0.95 > results["evaluations"][0]["auc"]
        assert any("give --signals attention" in note for note in results["notes"])
    results, read = study(signals=["mlp", "attention"])
    assert results["selected"]["signal"] == "attention" and "attention" in read and not results["notes"]


def test_the_stored_steps_do_not_tell_how_long_a_response_will_be(model, tmp_path):
    """Right and wrong responses begin alike, and the wrong ones go on for much longer."""
    generator, rows = np.random.default_rng(0), []
    for index in range(160):
        steps = generator.choice(list("abcdefgh"), 20 if index % 2 else 160)
        response = "".join(f"{letter}\n\n" for letter in steps)
        rows.append({"question": f"Question {index // 4}", "response": response, "correct": bool(index % 2)})
    options = {"signals": "mlp", "layers": 0, "pool": ["last", "steps"], "system": "Be brief."}
    store = probekit.extract(write_jsonl(tmp_path / "t.jsonl", rows), model=model, out=tmp_path / "s.zarr", **options)
    partial = probekit.probe(tmp_path / "s.zarr", out=tmp_path / "out")["live"]["partial"]
    early = [row for row in partial["sets"][0]["by_tokens"] if row["tokens"] <= 32]
    assert (partial["pool"], [row["traces"] for row in early]) == ("steps", [160] * 3)
    assert all(abs(row["auc"] - 0.5) < 0.15 and row["ece"] < 0.15 for row in early)

    # The probe remembers how these prompts were rendered.
    probe = tmp_path / "out/probe"
    scored = read_jsonl(probekit.score(tmp_path / "t.jsonl", model=model, probe=probe, out=tmp_path / "o.jsonl"))
    expected = dict(zip(store.traces["id"], probekit.load_probe(probe).probabilities(store), strict=True))
    assert {trace["id"]: trace["score"] for trace in scored} == pytest.approx(expected, abs=1e-4)
    trace = list(probekit.monitor(model=model, probe=probe, prompt="Why?", max_new_tokens=2))[-1]
    assert trace["prompt"].startswith("<|start|>system\nBe brief.<|end|>\n<|start|>user\nWhy?<|end|>")
