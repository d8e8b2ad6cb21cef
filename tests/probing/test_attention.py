"""`--method attention`, where three tokens of each wrong trace tell it from a right one."""

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from support.planted import LAYERS, WIDTH, plant

import probekit
from probekit import ProbekitError
from probekit.probes import tokens
from probekit.probes.attending import fit_attention, soft_margins
from probekit.probes.dataset import assemble
from probekit.probes.heads.attention import RollingAttention
from probekit.probes.outputs import read_predictions
from probekit.probes.study import Study
from probekit.store.layout import Feature

pytestmark = pytest.mark.usefixtures("quick_text")
ATTENDING = {"method": "attention", "signals": "mlp", "layers": 2, "attention_window": 4}


def haystacks(path, length, seed=0, count=96, **options):
    generator, correct = np.random.default_rng(seed), np.arange(count) % 2 == 0

    def mlp_tokens(row, length):
        values, start = generator.normal(size=(LAYERS, length, WIDTH)), generator.integers(length - 2)
        values[2, start : start + 3, 3] += 5 * (not correct[row])
        return values

    lengths = generator.integers(length, 2 * length, count)
    given = {"correct": correct, "lengths": lengths, "mlp_tokens": mlp_tokens} | options
    return plant(path, problems=count, samples=1, seed=seed, start=1000 * seed, **given)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attention")
    train, test = haystacks(folder / "short.zarr", 8), haystacks(folder / "long.zarr", 200, seed=1, count=40)
    unfinished = haystacks(folder / "unfinished.zarr", 8, seed=2, count=2, cut_off=[True, True])
    return folder, probekit.probe(train, test=[test, unfinished], out=folder / "out", **ATTENDING)


def plain_margin(projected, window):
    def side(logits, values):
        ends = range(1, len(values) + 1) if window else [len(values)]
        spans = (slice(max(end - window, 0) if window else 0, end) for end in ends)
        return max(softmax(logits[span].clip(-6, 6)) @ values[span] for span in spans)

    return side(projected[:, 0], projected[:, 2]) - side(projected[:, 1], projected[:, 3])


@pytest.mark.parametrize("window", [0, 1, 5, 100])
def test_the_running_and_the_trained_margins_are_the_plainly_written_one(window):
    projected, attention = np.random.default_rng(0).normal(0, 4, (40, 4)), RollingAttention(window)
    running = np.concatenate([attention.add(piece) for piece in np.split(projected, [1, 2, 9, 30])])
    assert running == pytest.approx([plain_margin(projected[:end], window) for end in range(1, 41)])
    trained = soft_margins(torch.tensor(projected.T).float(), [1, 9, 30], window, hardness=1e5)
    assert trained.tolist() == pytest.approx([plain_margin(x, window) for x in np.split(projected, [1, 10])], abs=1e-3)
    assert np.isnan(attention.add(np.array([[0, 0, -np.inf, 0], [0, 0, 0, 0]]))).all()


def test_it_finds_what_the_mean_drowns_in_far_longer_traces(study):
    folder, results = study
    assert results["selected"] == {"signal": "mlp", "layer": 2, "pool": "tokens"}
    *measured, unfinished = results["evaluations"]
    assert unfinished["auc"] is None and unfinished["stacked"]["auc"] is None
    for evaluation in measured:
        assert min(evaluation["auc"], evaluation["stacked"]["auc"]) > 0.95
        assert evaluation["verdict"]["outcome"] == "better" and evaluation["baselines"]["shuffled"]["auc"] < 0.7
    store = probekit.open_store(folder / "long.zarr")
    means = np.array([values[:, 3].mean() for _, values in store.sequences("mlp.tokens", 2)])
    assert (means[1::2, None] > means[::2]).mean() < 0.85


def test_the_saved_probes_give_the_reported_scores(study):
    folder, _ = study
    table = read_predictions(folder / "out")
    for name, column in (("probe", "score"), ("stacked-probe", "stacked_score")):
        for saved, store, rows in ((name, "long", "fold < 0"), (f"fold-probes/{name}-1", "short", "fold == 1")):
            own, opened = table.query(rows), probekit.open_store(folder / f"{store}.zarr")
            scores = probekit.load_probe(folder / "out" / saved).scores(opened)
            assert scores[opened.traces["id"].isin(own["id"])] == pytest.approx(own[column], abs=2e-3)
    head, first = probekit.load_probe(folder / "out/probe").head, table.query("fold < 0").iloc[0]
    values = dict(probekit.open_store(folder / "long.zarr").sequences("mlp.tokens", 2))[first["id"]]
    margin = plain_margin((values - head.centre) @ head.weight.T, 4)
    assert expit(margin + head.bias[0]) == pytest.approx(first["score"], abs=1e-5)


def test_a_killed_study_resumes_to_the_same_probes(study, tmp_path, monkeypatch):
    folder, _ = study
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Study, "_offer", lambda *_: 1 / 0)
        probekit.probe(folder / "short.zarr", out=tmp_path, **ATTENDING)
    monkeypatch.setattr("probekit.probes.parallel.fit_candidate", None)
    monkeypatch.setattr("probekit.probes.baselines.binary._SHUFFLES", 1)
    probekit.probe(folder / "short.zarr", out=tmp_path, **ATTENDING)
    for name in ("probe", "fold-probes/stacked-probe-1"):  # and the test set had no say
        assert len({probekit.load_probe(each / name).fingerprint for each in (tmp_path, folder / "out")}) == 1


def test_held_out_labels_and_the_bound_on_memory_change_no_model(study, monkeypatch):
    train, _ = assemble({"short": probekit.open_store(study[0] / "short.zarr")}, {}, "exclude")
    rows = np.arange(len(train)) % 3 > 0
    monkeypatch.setattr("probekit.probes.attending._MOST_EPOCHS", 2)

    def fitted(labels):
        source = tokens.Tokens(train, Feature("mlp", 2, "tokens"))
        fits = fit_attention(source, labels, np.stack([rows, ~rows]), [0.1], 4, torch.device("cpu"), 0)
        return fits.margins[:, 0], sum(each.nbytes for each in source._held.values()), 4 * source.size

    whole, held, size = fitted(train.labels)
    monkeypatch.setattr(tokens, "HELD_BYTES", size // 3)
    streamed, fewer, _ = fitted(train.labels ^ ~rows)
    assert held == size > 2 * fewer
    assert streamed[0] == pytest.approx(whole[0], abs=1e-5) and streamed[1] != pytest.approx(whole[1], abs=0.1)


def test_what_it_cannot_do_is_refused_with_the_remedy(study, tmp_path):
    pooled, short = plant(tmp_path / "s.zarr", problems=10, samples=2), study[0] / "short.zarr"
    for store, given, words in (
        (pooled, {}, "lack those of activations.* --pool tokens"),
        (short, {"signals": "residual"}, "lack those of residual"),
        (short, {"pool": "mean"}, "Drop --pool"),
        (short, {"method": "logistic", "pool": "tokens"}, "no other method does"),
        (short, {"method": "logistic", "attention_window": 3}, "is for --method attention"),
        (short, {"early_exit": True}, "no use for --method"),
        (short, {"label_column": "response_tokens"}, "tell two classes apart"),
    ):
        with pytest.raises(ProbekitError, match=words):
            probekit.probe(store, out=tmp_path / "out", **{"method": "attention"} | given)
    with pytest.raises(ProbekitError, match="no single direction"):
        probekit.load_probe(study[0] / "out/probe").direction()
