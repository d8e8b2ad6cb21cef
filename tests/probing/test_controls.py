"""P(True), an embedding and another model's activations, each against a plain reference."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import reference
from support.tiny import make_tokenizer
from transformers import AutoModel, BertConfig

import probekit
from probekit import ProbekitError
from probekit.probes.controls import Embedding, OtherStores, PTrue
from probekit.store.layout import Feature

WORDS = np.random.default_rng(0).choice(["so", "4", "add", "7", "is", "no"], (60, 4))
ROWS = [
    {"id": f"t{n}", "question": f"Sum {n // 2}?", "response": " ".join(words), "correct": bool("4" in words)}
    for n, words in enumerate(WORDS)
]
SIGNALS = {"signals": "mlp", "layers": [0, 2], "pool": ["mean", "last"], "system": "Be brief."}
CONTROLS = ("p_true", "embedding", "other_model")


@pytest.fixture(scope="module")
def stores(model_of, tmp_path_factory):
    """The model's and another's, each to train and to test on."""
    folder, halves = tmp_path_factory.mktemp("stores"), {"train": ROWS[:44], "test": ROWS[44:]}
    return [
        [
            probekit.extract(rows, model=each, out=folder / f"{i}/{name}.zarr", **SIGNALS)
            for name, rows in halves.items()
        ]
        for i, each in enumerate((model_of(), model_of("llama")))
    ]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("bert"), {"hidden_size": 16, "intermediate_size": 16}
    torch.manual_seed(0)
    config = BertConfig(vocab_size=400, num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=8, **sizes)
    AutoModel.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def plain_p_true(model, store):
    network, tokenizer = reference.load(model), make_tokenizer()
    asking = "<|end|>\n<|start|>user\nIs your response above correct? Reply with one word: True or False.<|end|>\n"
    true, false = (
        {tokenizer.encode(each)[0] for each in (w, f" {w}", w.lower(), f" {w.lower()}")} for w in ("True", "False")
    )
    found = []
    for _, ids in store.sequences("token_ids"):
        ids = [*ids.tolist(), *tokenizer.encode(f"{asking}<|start|>assistant\n<think>\n\n</think>\n\n")]
        chances = network(torch.tensor([ids])).logits[0, -1].softmax(0).detach()
        found.append(float(chances[list(true - false)].sum().log() - chances[list(false - true)].sum().log()))
    return np.array(found)


@pytest.mark.heavy
def test_each_is_a_baseline_in_the_same_folds(model, model_of, stores, encoder, tmp_path, no_weights, monkeypatch):
    (train, test), (other_train, other_test) = stores
    options = {"p_true": True, "control_embedding": encoder, "control_model": model_of("llama"), "test": test}
    results = probekit.probe(train, out=tmp_path / "a", **options)
    alone = probekit.probe(other_train, test=other_test, out=tmp_path / "b")
    for ours, theirs in zip(results["evaluations"], alone["evaluations"], strict=True):
        assert ours["baselines"]["other_model"]["auc"] == pytest.approx(theirs["auc"])
        for row in map(ours["baselines"].get, CONTROLS):
            assert row["difference"] == pytest.approx(ours["auc"] - row["auc"])
    for row in map(results["evaluations"][0]["baselines"].get, CONTROLS):
        assert row["difference_ci"][0] < row["difference"] < row["difference_ci"][1]
    expected = roc_auc_score(test.traces["correct"].tolist(), plain_p_true(model, test))
    assert abs(results["evaluations"][1]["baselines"]["p_true"]["auc"] - 0.5) == pytest.approx(abs(expected - 0.5))
    no_weights()
    monkeypatch.setattr(Embedding, "_vectors", None)
    again = probekit.probe(train, out=tmp_path / "a", seed=1, **options | {"control_model": None})
    assert again["evaluations"][0]["baselines"].keys() & set(CONTROLS) == {"p_true", "embedding"}


def test_a_probe_does_not_beat_itself_and_a_control_may_lack_traces(model, stores, tmp_path):
    some = probekit.extract(ROWS[43:3:-1], model=model, out=tmp_path / "some.zarr", **SIGNALS)
    numbers = {"labels": [len(row["response"]) + n % 3 for n, row in enumerate(ROWS[:44])]}
    partly = probekit.probe(stores[0][0], out=tmp_path / "a", control_stores=some, **numbers)["evaluations"][0]
    assert (partly["baselines"]["other_model"]["traces"], partly["traces"]) == (40, 44)
    results = probekit.probe(stores[0][0], out=tmp_path / "b", control_stores=stores[0][0])
    (held_out,) = results["evaluations"]
    assert (held_out["baselines"]["other_model"]["difference"], held_out["verdict"]["outcome"] == "better") == (
        0,
        False,
    )
    assert "nothing shows that this model knows more" in " ".join(results.summary().split())


def test_a_control_of_other_signals_is_not_left_with_token_probabilities_alone(model, tmp_path):
    signals = {"signals": ["topk", "residual"], "pool": "mean"}
    store = probekit.extract(ROWS[:4], model=model, out=tmp_path / "s.zarr", **SIGNALS | signals)
    probed = [Feature("topk", None, "mean"), Feature("mlp", 0, "mean")]
    assert {each.signal for each in OtherStores([store]).features(store, probed)} == {"topk", "residual"}


def test_p_true_and_the_embedding_equal_plain_passes(model, stores, encoder, tmp_path):
    store, control = stores[0][1], PTrue(None, "cpu")
    control.check({"test": store}, [])
    found, rows = control.read(store, set(store.traces["id"]), [], tmp_path)
    in_order = [rows[name] for name in store.traces["id"]]
    np.testing.assert_allclose(found.features("p_true")[in_order, 0], plain_p_true(model, store), atol=1e-4)
    text = "It is a response that is much longer than one window"
    ids, network = torch.tensor(make_tokenizer().encode(text)), AutoModel.from_pretrained(encoder)
    mean = torch.cat([network(window[None])[0][0] for window in ids.split(8)]).mean(0).detach()
    assert len(ids) > 16
    np.testing.assert_allclose(Embedding(encoder, "cpu")._embedded(text), mean / mean.norm(), atol=1e-5)


def test_what_cannot_be_a_control_is_refused_before_any_weights_load(model, stores, tmp_path, no_weights):
    others = [row | {"response": "Mine."} for row in ROWS[:8]]
    resampled = probekit.extract(others, model=model, out=tmp_path / "s.zarr", **SIGNALS)
    fewer = probekit.extract(ROWS[:8], model=model, out=tmp_path / "mean.zarr", **SIGNALS | {"pool": "mean"})
    no_weights()
    for cause, options in {
        "too weak a control.*--pool last mean": {"control_stores": fewer},
        "same ids and texts": {"control_stores": resampled},
        "does not exist": {"control_model": tmp_path / "absent"},
        "cannot load": {"control_embedding": tmp_path},
        "has another": {"p_true": True, "test": stores[1][1], "transfer": True},
        "no use for": {"p_true": True, "unit": "step"},
    }.items():
        with pytest.raises(ProbekitError, match=cause):
            probekit.probe(stores[0][0], out=tmp_path / "out", **options)
