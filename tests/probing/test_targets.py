"""Labels from the traces' own columns: two classes, numbers, and several classes."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.planted import plant

import probekit
from probekit import ProbekitError
from probekit.core.stats.regression import r2, spearman
from probekit.data.labels import interpret_labels
from probekit.probes.crossfit import assign_folds
from probekit.probes.learners import Learner
from probekit.probes.outputs import read_arrays, read_predictions

pytestmark = pytest.mark.usefixtures("quick_text")
CLASSES = np.array(["Easy", "hard", "medium"])


def labelled(path, seed=0, **options):
    """`level` is in layer 3, `tier` in layer 0, and `noise` nowhere."""
    generator = np.random.default_rng(seed + 50)
    level, tier = generator.normal(500, 20, 160), generator.integers(3, size=160)

    def edit(features):
        features[:, 0, 3, 0] += (level - 500) / 8
        features[np.arange(160), 0, 0, tier] += 3

    columns = {"Level": level.tolist(), "tier": CLASSES[tier].tolist(), "noise": generator.random(160).tolist()}
    return probekit.open_store(plant(path, problems=40, samples=4, seed=seed, edit=edit, columns=columns, **options))


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    return labelled(folder / "a.zarr", cut_off=np.arange(160) == 0), labelled(folder / "b.zarr", 1, start=100)


def test_weighted_metrics_equal_those_of_repeated_rows():
    generator = np.random.default_rng(0)
    actual, weights = generator.integers(6, size=40).astype(float), generator.integers(3, size=(40, 5))
    predicted = (actual + generator.normal(0, 2, 40)).round()
    repeated = [(actual.repeat(each), predicted.repeat(each)) for each in weights.T]
    assert spearman(actual, predicted, weights) == pytest.approx([spearmanr(*each).statistic for each in repeated])
    assert r2(actual, predicted, weights) == pytest.approx([r2_score(*each) for each in repeated])


def test_the_solver_does_ridge_regression():
    generator = np.random.default_rng(0)
    x = (generator.normal(size=(80, 50)) * generator.uniform(0.1, 9, 50) + 3).astype(np.float32)
    y, training = x[:, 0] / x[:, 0].std() + generator.normal(size=80), generator.random((3, 80)) < 0.8
    fits = Learner(torch.device("cpu")).fit(x, y, training, [1e-3, 0.1], squared=True)
    for split, (place, c) in zip(range(3), [(0, 1e-3), (1, 0.1), (1, 0.1)], strict=True):
        expected = make_pipeline(StandardScaler(), Ridge(1 / c)).fit(x[training[split]], y[training[split]]).predict(x)
        assert fits.margins[split, place] + fits.intercepts[split, place] == pytest.approx(expected, abs=0.01)


@pytest.mark.heavy
def test_a_number_is_regressed(stores, tmp_path):
    results = probekit.probe(stores[0], test=stores[1], out=tmp_path, label_column="level", cross=True)
    assert (results["target"], results["selected"]["layer"]) == ("number", 3)
    own, test = results["evaluations"]
    assert own["verdict"]["outcome"] == "better" and own["r2_ci"][0] < own["r2"] < own["r2_ci"][1] < 0.95
    assert own["r2"] == pytest.approx(6.25 / 7.25, abs=0.06)  # the planted share of the variance
    assert (own["baselines"]["constant"]["spearman"], abs(own["baselines"]["text"]["spearman"]) < 0.3) == (0, True)
    rows, arrays = read_predictions(tmp_path).query("set == 'b'"), read_arrays(tmp_path)
    predicted = ((stores[1].features("mlp", 3) - arrays["centre"]) @ arrays["weight"].T + arrays["bias"])[:, 0]
    assert rows["prediction"].to_numpy() == pytest.approx(predicted, abs=1e-3)
    assert test["spearman"] == pytest.approx(spearmanr(rows["label"], predicted).statistic, abs=1e-3)
    assert test["r2"] == pytest.approx(r2_score(rows["label"], predicted), abs=1e-4)
    assert [each["r2"] for each in results["cross"][:2]] == pytest.approx([own["r2"], test["r2"]])
    assert "Spearman" in results.summary() and len(results.to_pandas("features")) == 3 * 2 * 5
    saved = probekit.load_probe(tmp_path / "probe")
    assert saved.scores(stores[1]) == pytest.approx(predicted, abs=1e-3)
    with pytest.raises(ProbekitError, match=r"the predicted level.*probe\.scores"):
        saved.probabilities(stores[1])
    with pytest.raises(ProbekitError, match="two classes"):
        probekit.compare([tmp_path, tmp_path / "." / ".." / tmp_path.name], out=tmp_path / "both")


@pytest.mark.heavy
def test_several_classes_are_each_told_from_the_rest(stores, tmp_path):
    results = probekit.probe(stores[0], test=stores[1], out=tmp_path, label_column="tier")
    assert (results["classes"], results["selected"]["layer"]) == (list(CLASSES), 0)
    test, rows = results["evaluations"][1], read_predictions(tmp_path).query("set == 'b'")
    chances = np.array(rows["probabilities"].tolist())
    assert test["auc"] == pytest.approx(roc_auc_score(rows["label"], chances, multi_class="ovr")) and test["auc"] > 0.97
    saved = probekit.load_probe(tmp_path / "probe")
    assert saved.classes == tuple(CLASSES) and saved.probabilities(stores[1]) == pytest.approx(chances, abs=1e-5)
    assert test["accuracy"] == (rows["label"] == rows["prediction"]).mean()
    assert [each["predicted"] for each in test["classes"]] == pd.crosstab(
        rows["label"], rows["prediction"]
    ).values.tolist()
    labels = [cells["tier"] for cells in stores[0].columns.values()]
    reference = make_pipeline(StandardScaler(), LogisticRegression()).fit(stores[0].features("mlp", 0), labels)
    assert (reference.predict(stores[1].features("mlp", 0)) == rows["prediction"]).mean() > 0.95
    assert test["baselines"]["constant"]["auc"] == 0.5
    assert probekit.probe(stores[0], out=tmp_path, label_column="tier", positive="easy")["evaluations"][0]["auc"] > 0.95


@pytest.mark.heavy
def test_a_folds_own_numbers_have_no_say_in_its_predictions(stores, tmp_path):
    ids, values = stores[0].traces["id"], np.array([cells["Level"] for cells in stores[0].columns.values()])

    def predictions(name, labels):
        probekit.probe(stores[0], out=tmp_path / name, labels=pd.DataFrame({"id": ids, "label": labels}))
        return read_predictions(tmp_path / name)

    before = predictions("before", values)
    held = assign_folds(before["problem"].to_numpy(str), 0) == 2
    after = predictions("after", np.where(held, 1000 - values, values))
    assert after["prediction"][held].to_numpy() == pytest.approx(before["prediction"][held].to_numpy(), abs=0.2)
    assert np.abs(after["prediction"] - before["prediction"])[~held].max() > 5


@pytest.mark.heavy
def test_a_pass_rate_and_noise(stores, tmp_path):
    probekit.probe(stores[0], out=tmp_path, label_column="pass rate", layers=0)
    traces = stores[0].traces
    expected = (traces["correct"].astype(bool) & ~traces["cut_off"]).groupby(traces["problem_id"]).transform("mean")
    assert read_predictions(tmp_path)["label"].tolist() == expected.tolist()
    (found,) = probekit.probe(stores[0], out=tmp_path, label_column="noise")["evaluations"]
    assert found["spearman_ci"][0] < 0 < found["spearman_ci"][1] and found["verdict"]["outcome"] != "better"


def test_mistakes_name_their_cause(stores, model, tmp_path, no_weights):
    no_weights()
    for cause, options in {
        "one of: Level, tier, noise": {"label_column": "levl"},
        "tell two classes apart": {"label_column": "level", "method": "mass-mean"},
        "needs two or more": {"cross": True},
        "another model": {"model": model},
    }.items():
        with pytest.raises(ProbekitError, match=cause):
            probekit.probe(stores[0], out=tmp_path, **options)
    problems = [{"question": f"Pick {n}", "answer": "1", "level": n} for n in range(9)]
    for cause, options in {
        "No trace has a value in 'levl'": {"label_column": "levl"},
        "tell two classes apart": {"label_column": "level", "select": "pooled"},
        "no class 'hard'": {"label_column": "level", "positive": "hard"},
        "keeps its own label": {"label_column": "pass_rate", "cut_off": "wrong"},
    }.items():
        with pytest.raises(ProbekitError, match=cause):
            probekit.run(train=problems, model=model, out=tmp_path, **options)


def test_a_missing_label_is_not_a_negative_one():
    assert interpret_labels({"a": "1", "b": "NaN", "c": "0"}, "id", "x", ["0"]).values == {"a": False, "c": True}


@pytest.mark.heavy
def test_a_skewed_number_that_is_read_exactly_ranks_exactly(tmp_path):
    size = np.random.default_rng(0).lognormal(0, 2, 200)

    def edit(features):
        features[:, 0, 0] = size[:, None]

    store = plant(tmp_path / "s.zarr", problems=200, samples=1, edit=edit, columns={"size": size.tolist()}, topk=False)
    (found,) = probekit.probe(store, out=tmp_path / "out", label_column="size", layers=0)["evaluations"]
    rows = read_predictions(tmp_path / "out")
    assert found["spearman"] == pytest.approx(spearmanr(rows["label"], rows["margin"]).statistic)
    assert found["spearman"] == pytest.approx(spearmanr(rows["label"], rows["prediction"]).statistic, abs=0.01)


@pytest.mark.heavy
def test_rare_unseen_and_absent_classes_are_named(tmp_path):
    def store(name, start, third):
        kinds = ["a", "b"] * 14 + [third] * 2
        return plant(
            tmp_path / f"{name}.zarr", problems=30, samples=1, start=start, columns={"kind": kinds}, topk=False
        )

    stores = store("train", 0, "rare"), store("other", 50, "new")
    results = probekit.probe(stores[0], test=stores[1], out=tmp_path / "out", label_column="kind", layers=0, cross=True)
    own, test = results["evaluations"]
    assert (results["classes"], test["unscored"]) == (["a", "b", "rare"], 2) and "10 problems of rare" in own["reason"]
    assert [note.split(", so")[0] for note in results["notes"]] == [
        "other: no training trace is of new",
        "other: no trace is of rare",
    ]
    assert test["auc"] == pytest.approx(np.mean([each["auc"] for each in test["classes"][:2]]))
    assert results["cross"][1]["auc"] == test["auc"]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1", "0", "TRUE", "n/a"], [True, False, True]),
        (["1", "0", "2.5", "NaN", "-1e2"], [1, 0, 2.5, -100]),
        (["Yes", "no", "Maybe", "YES"], ["Yes", "no", "Maybe", "Yes"]),
        (["none", "mild", "NaN", "severe"], ["none", "mild", "severe"]),
        (["n/a", "NaN"], "stands for a missing one"),
        (["0,5", "0,25", "1", "0,75"], "mostly numbers, but also '0,5'"),
        (["1", "2", "3", "?"], r"but also '\?'"),
        (["cat", "dog"], "--positive"),
        (["3", "4"], "--positive"),
        ([f"name {n}" for n in range(21)], "3 to 20 names"),
    ],
)
def test_the_kind_of_a_label(texts, expected):
    cells = {str(place): text for place, text in enumerate(texts)}
    if isinstance(expected, str):
        with pytest.raises(ProbekitError, match=expected):
            interpret_labels(cells, "id", "x", None)
    else:
        assert list(interpret_labels(cells, "id", "x", None).values.values()) == expected


@pytest.mark.heavy
@pytest.mark.parametrize("column", ["kind", "size"])
def test_a_flawless_probe_and_a_test_set_with_no_labels_get_a_report(tmp_path, column):
    kinds = np.arange(30) % 3

    def edit(features):
        features[np.arange(30), 0, 0, kinds] += 50

    columns = {"kind": CLASSES[kinds].tolist(), "size": kinds.tolist()}
    train = plant(tmp_path / "a.zarr", problems=30, samples=1, edit=edit, columns=columns)
    test = plant(tmp_path / "b.zarr", problems=4, samples=1, start=50)
    results = probekit.probe(train, test=test, out=tmp_path / "out", label_column=column, layers=0, cross=True)
    assert "set b, it could not be measured: no finished, labelled traces" in probekit.report(results).read_text()
