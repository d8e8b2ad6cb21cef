import json

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.planted import plant

import probekit
from probekit import ProbekitError
from probekit.probes.crossfit import C_GRID
from probekit.probes.outputs import read_predictions

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("quick_text")]
BASELINES = {"length", "logprob", "confidence", "text", "question_only", "shuffled"}
BASELINES |= {"entropy", "min_logprob", "combined", "self_consistency", "surface"}


@pytest.fixture
def probe(tmp_path):
    def call(train, test=None, out="out", **options):
        stores = [plant(tmp_path / f"{out}-train.zarr", **train)]
        tests = [] if test is None else [plant(tmp_path / f"{out}-test.zarr", **{"start": 1000, "seed": 1} | test)]
        return probekit.probe(stores, test=tests, out=tmp_path / out, **options)

    return call


def test_a_signal_planted_in_one_layer_is_found(probe, tmp_path):
    results = probe({"signal": 2, "problems": 100}, {"signal": 2})
    assert results == json.loads((tmp_path / "out/results.json").read_text())
    assert results["selected"] == {"signal": "mlp", "layer": 2, "pool": "mean"}
    assert results["selection"]["criterion"] == "within-problem"
    assert [each["name"] for each in results["evaluations"]] == ["in-distribution", "out-test"]
    for evaluation in results["evaluations"]:
        assert evaluation["auc_ci"][0] < 0.921 < evaluation["auc_ci"][1]  # the best possible, for a shift of 2
        assert evaluation["within_problem_auc"] > 0.85
        assert evaluation["ece"] < 0.07
        assert set(evaluation["baselines"]) == BASELINES
        assert abs(evaluation["baselines"]["shuffled"]["auc"] - 0.5) < 0.08
        assert evaluation["baselines"]["question_only"]["within_problem_auc"] == 0.5
        assert evaluation["verdict"]["outcome"] == evaluation["within_problem_verdict"]["outcome"] == "better"
    for feature in results["features"]:
        assert all((cell["auc"] > 0.65) == (feature["layer"] == 2) for cell in feature["sets"].values())

    predictions = read_predictions(tmp_path / "out")
    held_out, tested = (rows for _, rows in predictions.groupby("set"))
    assert held_out.groupby("problem_id")["fold"].nunique().max() == 1
    assert roc_auc_score(held_out["correct"], held_out["margin"]) == pytest.approx(results["evaluations"][0]["auc"])
    saved = probekit.load_probe(tmp_path / "out/probe")
    assert saved.sampling == [{"temperature": 0.7}]
    assert saved.probabilities(probekit.open_store(tmp_path / "out-test.zarr")) == pytest.approx(
        tested["score"], abs=1e-5
    )


def test_difficulty_alone_raises_pooled_auc_but_not_within_problem_auc(probe):
    within = []
    for seed in range(4):
        results = probe({"difficulty": 3, "problems": 150, "seed": seed}, out=f"out{seed}", select="pooled")
        evaluation = results["evaluations"][0]
        assert results["selected"]["layer"] == 1
        assert evaluation["auc"] > 0.72
        assert evaluation["within_problem_verdict"]["outcome"] != "better"
        within.append(evaluation["within_problem_auc"])
    assert abs(np.mean(within) - 0.5) < 0.04


def test_noise_stays_at_chance_however_many_features_compete(probe):
    pools = ("first", "last", "mean")
    runs = [probe({"seed": seed, "pools": pools}, out=f"out{seed}")["evaluations"][0] for seed in range(5)]
    assert abs(np.mean([run["auc"] for run in runs]) - 0.5) < 0.035
    assert abs(np.mean([run["within_problem_auc"] for run in runs]) - 0.5) < 0.05
    assert not any(run[key]["outcome"] == "better" for run in runs for key in ("verdict", "within_problem_verdict"))


def test_a_probe_cannot_memorise_problems(probe):
    def identify_problems(features):
        features[:] = np.repeat(features[::6], 6, axis=0)

    correct = np.repeat(np.arange(30) % 2 == 0, 6)
    results = probe({"problems": 30, "correct": correct, "edit": identify_problems})
    assert results["evaluations"][0]["auc_ci"][0] < 0.5
    assert results["evaluations"][0]["within_problem_auc"] is None
    assert results["selection"]["criterion"] == "pooled"
    assert "needs 20" in results["selection"]["reason"]
    assert all(row["constant_within_problems"] == (row["signal"] == "mlp") for row in results["features"])


def test_nested_cross_validation_equals_plain_nested_loops(probe, tmp_path):
    probe({"signal": 0.8, "difficulty": 0.4, "topk": False}, select="pooled", layers=[1, 2])
    table, store = read_predictions(tmp_path / "out"), probekit.open_store(tmp_path / "out-train.zarr")
    y, folds = table["correct"].to_numpy(), table["fold"].to_numpy()
    layers = {layer: store.features("mlp", layer).astype(float) for layer in (1, 2)}

    def margins(layer, c, rows):
        model = make_pipeline(StandardScaler(), LogisticRegression(C=c, tol=1e-10)).fit(layers[layer][rows], y[rows])
        return model.decision_function(layers[layer]) - model[-1].intercept_

    for outer in range(5):
        rows, inner = folds != outer, {}
        for selection in [(layer, c) for layer in layers for c in C_GRID]:
            by_fold = [margins(*selection, rows & (folds != fold)) for fold in range(5)]
            inner[selection] = np.choose(folds, by_fold)[rows]
        aucs = {selection: roc_auc_score(y[rows], values) for selection, values in inner.items()}
        best = [selection for selection, auc in aucs.items() if auc > max(aucs.values()) - 2e-4]
        gaps = [
            abs(margins(*selection, rows) / inner[selection].std() - table["margin"])[~rows].max() for selection in best
        ]
        assert min(gaps) < 0.01


def test_test_data_has_no_say_in_the_probe(probe, tmp_path):
    alone = probe({"signal": 0.5}, out="alone")
    tested = probe({"signal": 0.5}, {"signal": 5, "layer": 0}, out="tested")
    assert (tested["selected"], tested["signals"][1]["layer"]) == (alone["selected"], alone["signals"][1]["layer"])
    assert tested["evaluations"][0]["auc"] == alone["evaluations"][0]["auc"]
    first, second = ((tmp_path / name / "probe/probe.safetensors").read_bytes() for name in ("alone", "tested"))
    assert first == second


def test_a_probe_that_loses_to_a_baseline_is_called_worse(probe):
    results = probe({"length_tells": True}, {"length_tells": True})
    for evaluation in results["evaluations"]:
        assert evaluation["verdict"] == {
            "outcome": "worse",
            "best_baseline": "length",
            "unmeasured": [],
            "reason": None,
        }


def test_baselines_equal_their_plain_definitions(probe, tmp_path):
    baselines = probe({}, {})["evaluations"][1]["baselines"]
    measures = {
        "length": len,
        "logprob": lambda rows: rows[:, 20].mean(),
        "confidence": lambda rows: -rows[:, :20].mean(),
        "entropy": lambda rows: rows[:, 21].mean(),
        "min_logprob": lambda rows: rows[:, 20].min(),
    }
    stores = [probekit.open_store(tmp_path / f"out-{name}.zarr") for name in ("train", "test")]
    for name, measure in measures.items():
        values = []
        for store in stores:
            tokens = dict(store.sequences("topk.tokens"))
            values.append(
                (store.traces["correct"].to_numpy(bool), np.array([measure(tokens[i]) for i in store.traces["id"]]))
            )
        sign = np.sign(roc_auc_score(*values[0]) - 0.5)
        assert baselines[name]["auc"] == pytest.approx(roc_auc_score(values[1][0], sign * values[1][1]), abs=1e-3)


def test_problems_in_a_test_set_leave_the_training_set(probe):
    results = probe({}, {"start": 50})
    assert results["evaluations"][0]["problems"] == 50
    assert results["evaluations"][0]["excluded"]["in_test_set"] == 60
    assert "10 problem(s) occur in both" in results["notes"][0]


def test_each_training_set_is_reported_apart(tmp_path):
    stores = [plant(tmp_path / "a.zarr", signal=3), plant(tmp_path / "b.zarr", start=100, seed=1)]
    results = probekit.probe(stores, out=tmp_path / "out")
    a, b = results["training_sets"]
    assert (a["name"], b["name"], results["evaluations"][0]["problems"]) == ("a", "b", 120)
    assert a["auc"] > 0.9 > 0.6 > b["auc"]
    assert results["signals"][1]["sets"]["a"]["auc"] == a["auc"]


def test_cut_off_and_unlabelled_traces_are_counted_apart(probe):
    correct = [None if row % 6 > 3 else row % 2 == 0 for row in range(360)]
    data = {"correct": correct, "cut_off": np.arange(360) % 6 == 5}
    default, counted = probe(data)["evaluations"][0], probe(data, out="wrong", cut_off="wrong")["evaluations"][0]
    assert (default["wrong"], default["excluded"]["cut_off"], default["excluded"]["unlabelled"]) == (120, 60, 60)
    assert (counted["wrong"], counted["excluded"]["cut_off"], counted["excluded"]["unlabelled"]) == (180, 0, 60)


@pytest.mark.parametrize(
    ("test", "reason"),
    [
        ({"correct": np.zeros(360, bool)}, "one class only: all 360 traces are wrong"),
        ({"cut_off": np.ones(360, bool)}, "no finished, labelled traces"),
        ({"pools": ("last",)}, "mlp, layer 2, pool mean is not stored for out-test"),
    ],
)
def test_an_undefined_figure_is_null_with_a_reason(probe, test, reason):
    evaluation = probe({"signal": 2}, test)["evaluations"][1]
    assert (evaluation["auc"], evaluation["auc_ci"], evaluation["reason"]) == (None, None, reason)
    assert evaluation["verdict"]["outcome"] == "undefined"


def test_few_problems_give_no_interval_and_no_verdict(probe):
    evaluation = probe({"signal": 4, "problems": 8})["evaluations"][0]
    assert evaluation["auc"] > 0.8
    assert evaluation["auc_ci"] is None
    assert evaluation["verdict"]["outcome"] == "can't tell"


def test_a_pool_that_some_traces_lack_is_measured_but_cannot_win(probe):
    def edit(features):
        features[:, 1, 2] = np.random.default_rng(5).normal(size=features[:, 1, 2].shape)
        features[::7, 0] = np.nan

    results = probe({"signal": 4, "pools": ("answer", "mean"), "edit": edit})
    (planted,) = (row for row in results["features"] if (row["layer"], row["pool"]) == (2, "answer"))
    assert (planted["competes"], planted["undefined_traces"]) == (False, 52)
    assert planted["sets"]["in-distribution"]["auc"] > 0.95
    assert results["selected"]["pool"] == "mean"


def test_another_models_store_needs_transfer(probe, tmp_path):
    with pytest.raises(ProbekitError, match=r"another model.*--transfer"):
        probe({}, {"weights": "other"})
    assert "another model" in probe({}, {"weights": "other"}, out="moved", transfer=True)["notes"][0]
    with pytest.raises(ProbekitError, match="another model"):
        probekit.load_probe(tmp_path / "moved/probe").probabilities(probekit.open_store(tmp_path / "moved-test.zarr"))


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        ({"correct": np.ones(360, bool)}, {}, "one class only: all 360 traces are right"),
        ({"correct": [None] * 360}, {}, "360 unlabelled.*probekit grade"),
        ({"correct": np.arange(360) < 2}, {}, r"only 1 problem\(s\) have a right answer"),
        ({}, {"layers": [9]}, "no layer 9"),
        ({}, {"signals": ["ig"]}, r"signal ig is not in .*\(stored: mlp, topk\)"),
        ({}, {"pool": ["last"]}, "pool last is not in"),
        ({"samples": 1}, {"select": "within-problem"}, "no within-problem AUC"),
        ({}, {"confidence_low": 9}, "above that for high"),
    ],
)
def test_mistakes_name_their_cause(probe, train, options, message):
    with pytest.raises(ProbekitError, match=message):
        probe(train, **options)


def test_results_are_reused_only_for_the_same_inputs(tmp_path):
    store, out = plant(tmp_path / "s.zarr", signal=1), tmp_path / "out"
    first, written = probekit.probe(store, out=out), (out / "results.json").stat().st_mtime_ns
    assert probekit.probe(store, out=out) == first
    assert (out / "results.json").stat().st_mtime_ns == written
    plant(store, start=60, problems=5)
    assert probekit.probe(store, out=out)["evaluations"][0]["traces"] == 390
    assert probekit.probe(store, out=out, layers=[0], signals="mlp")["selected"]["layer"] == 0


def test_someone_elses_results_are_not_replaced(probe, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.json").write_text("[1]")
    with pytest.raises(ProbekitError, match="from something else"):
        probe({})


def test_training_on_identical_samples_does_not_flatten_a_test_set(probe):
    def greedy(features):
        features[:] = np.repeat(features[::6], 6, axis=0)

    train = {"signal": 4, "correct": np.repeat(np.arange(60) % 2 == 0, 6), "edit": greedy}
    results = probe(train, {"signal": 4})
    assert results["selection"]["constant_within_problems"]
    assert results["evaluations"][1]["within_problem_auc"] > 0.95


def test_a_baseline_may_point_one_way_between_problems_and_the_other_within(probe):
    hard = np.repeat(np.arange(60) % 2 == 0, 6)
    correct = np.where(hard, np.arange(360) % 6 == 0, np.arange(360) % 6 > 0)
    length = probe({"correct": correct, "lengths": 10 + 30 * hard + 5 * correct})["evaluations"][0]["baselines"][
        "length"
    ]
    assert length["auc"] > 0.65
    assert length["within_problem_auc"] == 1


def test_copies_of_a_question_that_differ_in_punctuation_are_one_problem(probe):
    results = probe(
        {"question": "Sam has 2,479 pounds. Box {}?"}, {"start": 55, "question": "sam has 2479 pounds box {}"}
    )
    assert results["evaluations"][0]["excluded"]["in_test_set"] == 30
