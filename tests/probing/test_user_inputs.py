"""A user's own labels, classifiers and scikit-learn code."""

import re

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.axes import Axes
from sklearn.base import clone
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import check_estimator
from support.planted import plant

import probekit
from probekit import ProbekitError
from probekit.data.labels import read_labels
from probekit.inference.monitoring.checks import load_live_probe
from probekit.probes.crossfit import BinaryCV, assign_folds
from probekit.probes.learners import Learner

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return probekit.open_store(plant(tmp_path_factory.mktemp("own") / "s.zarr", signal=3, cut_off=np.arange(360) < 9))


def labels_file(folder, rows, header="ID;Tone"):
    (folder / "labels.csv").write_text("\n".join([header, *(f"{name};{label}" for name, label in rows)]))
    return folder / "labels.csv"


def test_another_label_is_joined_by_id_and_named_in_the_report(store, tmp_path, no_umap):
    values = store.features("mlp", 0)[:, 7]
    tones = np.select([values > 0.4, values < -0.4], ["Warm", "cold"], "flat")
    rows = [*zip(store.traces["id"][:-5], tones, strict=False), ("stray", "cold")][::-1]
    options = {"out": tmp_path / "out", "labels": labels_file(tmp_path, rows), "label_column": "tone"}
    results = probekit.probe(store.path, positive="warm", **options)
    (found,) = results["evaluations"]
    assert (results["selected"]["layer"], found["auc"] > 0.97) == (0, True)
    assert (found["traces"], found["right"]) == (355, (tones[:-5] == "Warm").sum())
    assert results["notes"] == [
        "5 of 360 traces have no tone, and are left out.",
        "1 label(s) match no trace in the stores.",
    ]
    page = re.sub("<[^>]*>", " ", probekit.report(tmp_path / "out").read_text().partition("<body>")[2])
    assert "positive if that is warm" in page and not re.search(r"\b(right|wrong)\b", page, re.I)
    with pytest.raises(ProbekitError, match=r"tone is warm.*needs a probe of correctness"):
        load_live_probe(tmp_path / "out/probe")
    assert probekit.probe(store.path, positive="cold", **options)["evaluations"][0]["right"] != found["right"]


def test_labels_in_any_spelling_and_their_mistakes(store, tmp_path):
    path = labels_file(tmp_path, enumerate(["TRUE", "no", "1", "0.0", " Yes", ""]), "Problem ID;label")
    own = read_labels(path, "label", None)
    assert (own.key, own.values) == ("problem_id", {"0": True, "1": False, "2": True, "3": False, "4": True})
    assert read_labels(path, "label", ["false"]).values == {name: not value for name, value in own.values.items()}
    mixed = labels_file(tmp_path, enumerate(["yes", "NA", "TRUE", "2.0"]))
    assert list(read_labels(mixed, "tone", ["1", "2"]).values.values()) == [True, True, True]
    for rows, options, cause in (
        ([("0-0", "yes")], {"positive": ["yes", "typo"]}, "no class 'typo'"),
        ([("0-0", "yes"), ("0-0", "no")], {}, "line 3: '0-0' is labelled both"),
        ([("x", "yes")], {}, "Theirs look like '0-0'"),
        ([("0-0", "a")], {"positive": "b"}, "no class 'b'"),
        ([("0-0", "yes")], {"label_column": "mood"}, "The columns are: ID, Tone"),
    ):
        with pytest.raises(ProbekitError, match=cause):
            probekit.probe(
                store.path, out=tmp_path / "o", labels=labels_file(tmp_path, rows), **{"label_column": "tone"} | options
            )
    other = plant(tmp_path / "other.zarr", seed=1, question="another {}")
    with pytest.raises(ProbekitError, match="ambiguous"):
        probekit.probe(
            store.path, test=other, out=tmp_path / "o", labels=labels_file(tmp_path, [("0-0", 1)]), label_column="tone"
        )


def test_a_classifier_finds_what_no_linear_probe_can(tmp_path):
    correct = np.random.default_rng(1).random(360) < 0.5

    def widen(features):
        features[correct, :, 3, :4] *= 4

    train, test = (plant(tmp_path / f"{n}.zarr", correct=correct, edit=widen, seed=n, start=100 * n) for n in (0, 1))
    options = {"test": test, "out": tmp_path / "out", "signals": "mlp"}
    assert max(each["auc"] for each in probekit.probe(train, **options)["evaluations"]) < 0.65
    results = probekit.probe(train, classifier=QuadraticDiscriminantAnalysis(), **options)
    x, other = (probekit.open_store(each).features("mlp", 3) for each in (train, test))
    expected = roc_auc_score(correct, QuadraticDiscriminantAnalysis().fit(x, correct).decision_function(other))
    assert results["evaluations"][1]["auc"] == pytest.approx(expected, abs=1e-3) and expected > 0.95
    assert abs(results["evaluations"][0]["baselines"]["shuffled"]["auc"] - 0.5) < 0.12
    assert not (tmp_path / "out/probe").exists()
    with pytest.raises(ProbekitError, match="an instance of"):
        probekit.probe(train, classifier=LogisticRegression, **options)


@pytest.mark.parametrize("classifier", [DecisionTreeClassifier(), LogisticRegression(C=1e-3)], ids=str)
def test_a_classifier_is_at_chance_on_noise(classifier):
    problems, aucs = np.repeat(np.arange(40), 4).astype(str), []
    for seed in range(24):
        generator = np.random.default_rng(seed)
        labels, values = np.repeat(generator.random(40) < 0.5, 4), generator.normal(size=(160, 3))
        cv = BinaryCV(labels, problems, assign_folds(problems, seed), False)
        fits = Learner(None, classifier).fit(values, labels, cv.training[:5], ())
        aucs.append(roc_auc_score(labels, fits.margins[cv.folds, 0, np.arange(160)]))
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.035)


def test_the_linear_probe_is_an_estimator_and_equals_scikit_learns(store):
    check_estimator(probekit.LinearProbe(C=1.0))
    x, y = store.features("mlp", 2), np.where(store.traces["correct"].astype(bool), "yes", "no")
    expected = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, tol=1e-8)).fit(x, y).predict_proba(x)
    assert probekit.LinearProbe(C=0.1).fit(x, y).predict_proba(x) == pytest.approx(expected, abs=2e-3)


def test_a_saved_probe_and_its_results_work_with_other_tools(store, tmp_path):
    results = probekit.probe(store.path, out=tmp_path)
    probe, x, y = (
        probekit.load_probe(tmp_path / "probe"),
        store.features("mlp", 2),
        store.traces["correct"].astype(bool),
    )
    assert get_scorer("roc_auc")(probe, x, y) == roc_auc_score(y, probe.probabilities(store)) > 0.95
    assert min(probe.score(x, y), clone(probe).fit(x, y).score(x, y)) > 0.85
    assert all("layer" in each._repr_html_() for each in (store, probe))
    assert all(text in results._repr_html_() for text in ("Next: ", f"{results['evaluations'][0]['auc']:.2f} ["))
    axes = probekit.plot(tmp_path, "calibration")
    assert isinstance(axes[0], Axes) and pyplot.gcf() is axes[0].figure
    with pytest.raises(ProbekitError, match="They have: baselines"):
        probekit.plot(results, "layers")
