"""The probe for unfinished responses, on stores where the truth shows only late."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support.planted import plant

import probekit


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

    head = probekit.load_probe(tmp_path / "out/probe")._partial
    means = np.array([tokens[:32].mean(0) for _, tokens in sorted_tokens(test) if len(tokens) > 32])
    scores = head.scores((means - head.centre) @ head.weight, np.full(len(means), 32))
    assert rows[32]["auc"] == pytest.approx(roc_auc_score(right[lengths > 32], scores), abs=1e-4)


def sorted_tokens(path):
    opened = probekit.open_store(path)
    tokens = dict(opened.sequences("topk.tokens"))
    return [(name, tokens[name]) for name in sorted(tokens, key=lambda name: list(map(int, name.split("-"))))]


def test_with_nothing_stored_for_it_the_reason_is_given(tmp_path):
    results = probekit.probe(plant(tmp_path / "s.zarr", topk=False), out=tmp_path / "out", layers=2)
    assert "no topk signal" in results["live"]["partial"]["reason"]
    assert probekit.load_probe(tmp_path / "out/live-probe")._partial is None


def test_the_best_probe_that_can_run_live_is_saved_beside_an_ig_one(tmp_path):
    results = probekit.probe(plant(tmp_path / "s.zarr", signal=1, ig=5), out=tmp_path / "out")
    assert results["selected"]["signal"] == "ig"
    live = probekit.load_probe(tmp_path / "out/live-probe")
    assert (live.signal, live.layer) == ("mlp", 2)
    with pytest.raises(probekit.ProbekitError, match="live-probe, the best that can"):
        probekit.monitor(model="never looked up", probe=tmp_path / "out/probe", prompt="q")
