"""The rivals, and what must not fool a verdict."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support.drawing import finding_of, page_text
from support.planted import plant

import probekit
from probekit import ProbekitError
from probekit.core.stats.intervals import Interval, stored
from probekit.probes.outliers import without_outliers
from probekit.probes.outputs import read_predictions
from probekit.probes.targets.number import Number
from probekit.probes.verdict import verdict_of, verdicts_of

pytestmark = pytest.mark.usefixtures("quick_text")
heavy = pytest.mark.heavy


@heavy
def test_a_probe_that_knows_only_the_length_is_not_called_better(tmp_path):
    stores = []
    for seed in (0, 1):
        generator = np.random.default_rng(seed)
        lengths = generator.integers(5, 100, 600)
        middling = (lengths > 35) & (lengths < 65)

        def edit(features, lengths=lengths):
            features[:, 0, 2, 0] = np.abs(lengths - 50)

        correct = generator.random(600) < np.where(middling, 0.9, 0.1)
        options = {"problems": 100, "lengths": lengths, "correct": correct, "edit": edit, "topk": False}
        stores.append(plant(tmp_path / f"{seed}.zarr", seed=seed, start=1000 * seed, **options))
    results = probekit.probe(stores[0], test=stores[1], out=tmp_path / "out")
    for evaluation in results["evaluations"]:
        length = evaluation["baselines"]["length"]
        assert min(evaluation["auc"], length["auc"], length["within_problem_auc"]) > 0.82
        assert "better" not in (evaluation[key]["outcome"] for key in ("verdict", "within_problem_verdict"))


@heavy
@pytest.mark.parametrize("column", [3, 7], ids=["where the signal is", "elsewhere"])
def test_one_massive_activation_moves_the_auc_by_no_more_than_its_trace(tmp_path, column):
    def edit(features):
        features[17, 0, 2, column] = 60_000

    test = plant(tmp_path / "test.zarr", signal=2, start=100, seed=1)
    clean, spiked = (
        probekit.probe(plant(tmp_path / f"{name}.zarr", signal=2, **options), test=test, out=tmp_path / name)
        for name, options in (("clean", {}), ("spiked", {"edit": edit}))
    )
    for before, after in zip(clean["evaluations"], spiked["evaluations"], strict=True):
        assert after["auc"] == pytest.approx(before["auc"], abs=0.015)
        assert after["stacked"]["auc"] == pytest.approx(before["stacked"]["auc"], abs=0.015)
        assert after["brier"] == pytest.approx(before["brier"], abs=0.01)


def test_ordinary_sparse_and_heavy_tailed_columns_are_left_as_they_are():
    generator = np.random.default_rng(0)
    values = np.column_stack(
        [generator.normal(6e4, 1, 1000), generator.lognormal(0, 1, 1000), 5.0 * (np.arange(1000) < 3), np.ones(1000)]
    )
    assert without_outliers(values) is values
    spiked = values.copy()
    spiked[[4, 9], 1] = 6e4, -6e4
    assert np.argwhere(without_outliers(spiked) != spiked).tolist() == [[4, 1], [9, 1]]


@heavy
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_left_out_and_gets_no_score(tmp_path, value):
    def edit(features):
        features[17, 0, 2, 4] = features[18, 0, 2] = value

    def edit_tokens(row, tokens):
        tokens[0, 20] = value if row == 19 else tokens[0, 20]

    options = {"signal": 2, "edit": edit, "edit_tokens": edit_tokens}
    train, test = plant(tmp_path / "a.zarr", **options), plant(tmp_path / "b.zarr", start=100, seed=1, **options)
    results = probekit.probe(train, test=test, out=tmp_path / "out")
    assert min(min(each["auc"], each["stacked"]["auc"]) for each in results["evaluations"]) > 0.85
    own, tested = results["evaluations"]
    assert (own["traces"], own["excluded"]["not_finite"], tested["unscored"], tested["stacked"]["unscored"]) == (
        357,
        3,
        2,
        3,
    )
    assert "3 training trace(s), such as 2-5" in results["notes"][0]
    assert "the stacked probe cannot score 3 of 360 traces" in page_text(results)
    rows = read_predictions(tmp_path / "out").query("set == 'b'")
    for name, column in (("probe", "score"), ("stacked-probe", "stacked_score")):
        saved = probekit.load_probe(tmp_path / "out" / name).probabilities(probekit.open_store(test))
        assert saved == pytest.approx(rows[column].astype(float), abs=1e-5, nan_ok=True)


@heavy
def test_self_consistency_is_the_share_of_other_samples_that_agree_and_counts_in_the_verdict(tmp_path):
    generator = np.random.default_rng(0)
    correct = generator.random(1200) < 0.6
    answers = np.where(correct, 1000, generator.integers(2, 6, 1200)) + np.arange(1200) // 6 * 2000
    store = plant(tmp_path / "s.zarr", problems=200, signal=1.6, correct=correct, answers=answers)
    results = probekit.probe(store, out=tmp_path / "out")
    evaluation = results["evaluations"][0]
    agreeing = (answers.reshape(-1, 6, 1) == answers.reshape(-1, 1, 6)).sum(2).ravel()
    consistency, both = evaluation["baselines"]["self_consistency"], evaluation["stacked"]["with_self_consistency"]
    assert consistency["auc"] == pytest.approx(roc_auc_score(correct, agreeing))
    assert consistency["difference_ci"][1] < 0 and evaluation["verdict"]["outcome"] == "worse"
    assert "clearly loses to self-consistency" in page_text(results).lower()
    for probe in (evaluation, evaluation["stacked"]):  # as earlier results have it
        probe["verdict"] = probe["within_problem_verdict"] = {**probe["verdict"], "outcome": "better"}
    assert finding_of(results).headline.startswith("The stacked probe loses to self-consistency on held-out problems")
    assert both["difference"] == pytest.approx(both["auc"] - consistency["auc"]) and both["difference_ci"][0] > 0


@heavy
def test_your_own_scores_are_rivals_too(tmp_path):
    store = probekit.open_store(plant(tmp_path / "s.zarr", signal=1))
    labels = store.traces["correct"].to_numpy(bool)
    table = store.traces[["id"]].assign(Doubt=np.random.default_rng(0).normal(size=360) - 3 * labels)
    table.assign(partly=table["Doubt"].mask(np.arange(360) < 5))[::-1].to_csv(
        tmp_path / "own.csv", sep=";", index=False
    )
    options = {"scores": tmp_path / "own.csv", "score_column": ["doubt", "partly"]}
    results = probekit.probe(store, out=tmp_path / "out", **options)
    evaluation = results["evaluations"][0]
    assert evaluation["baselines"]["own:doubt"]["auc"] == pytest.approx(roc_auc_score(labels, -table["Doubt"]))
    assert (evaluation["verdict"]["outcome"], evaluation["verdict"]["best_baseline"]) == ("worse", "own:doubt")
    assert evaluation["baselines"]["own:partly"]["auc"] == pytest.approx(roc_auc_score(labels[5:], -table["Doubt"][5:]))
    assert "own:doubt" not in probekit.probe(store, out=tmp_path / "out")["evaluations"][0]["baselines"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_column": "judge"}, "needs --scores"),
        ({"scores": [{"id": "0-0", "judge": 1}]}, "no column 'score'.*--score-column"),
        ({"scores": [{"id": "0-0", "score": "high"}]}, "score is 'high'"),
        ({"scores": [{"id": "0-0", "score": ""}]}, "holds no numbers"),
        ({"scores": [{"id": "0-0", "score": 1}, {"id": "0-0", "score": 2}]}, "Keep one"),
        ({"scores": pd.DataFrame({"id": ["x"], "score": [1]})}, "No id in --scores is one of the stores'"),
    ],
)
def test_a_mistake_in_your_scores_is_named(tmp_path, options, message):
    with pytest.raises(ProbekitError, match=message):
        probekit.probe(plant(tmp_path / "s.zarr", problems=10), out=tmp_path / "out", **options)


def test_a_clear_loss_to_any_baseline_is_a_no_and_is_named():
    gaps = {"text": Interval(-0.1, [-0.25, 0.05]), "logprob": Interval(-0.05, [-0.08, -0.02])}
    verdict = verdict_of(Interval(0.7, [0.6, 0.8]), gaps, 100)
    assert (verdict["outcome"], verdict["best_baseline"]) == ("worse", "text")


def test_a_narrow_loss_to_one_of_many_baselines_is_not_a_no():
    gaps = {name: Interval(-0.1, [-0.25, 0.05]) for name in "abcdefg"} | {"logprob": Interval(-0.05, [-0.095, -0.005])}
    assert verdict_of(Interval(0.7), gaps, 100)["outcome"] == "can't tell"


def test_a_baseline_with_no_interval_is_not_beaten():
    gaps = {"text": Interval(0.2, [0.1, 0.3]), "own:judge": Interval(-0.1)}
    assert verdict_of(Interval(0.7), gaps, 100)["outcome"] == "can't tell"


@pytest.mark.parametrize(("r2", "outcome"), [(0.3, "better"), (-2.0, "can't tell")])
def test_a_number_that_is_ranked_well_but_predicted_worse_than_by_a_constant_is_no_win(r2, outcome):
    constant = stored(difference=Interval(0.8, [0.7, 0.9]), r2=Interval(0.0))
    own = stored(spearman=Interval(0.8, [0.7, 0.9]), r2=Interval(r2))
    assert verdicts_of(own | {"baselines": {"constant": constant}}, Number, 50)["verdict"]["outcome"] == outcome


def test_one_repeated_problem_among_single_samples_makes_no_rival_of_self_consistency(tmp_path):
    first = plant(tmp_path / "a.zarr", problems=60, samples=1, answers=range(60), topk=False)
    again = plant(tmp_path / "b.zarr", problems=1, samples=2, start=60, seed=1, answers=[1, 1], topk=False)
    (found,) = probekit.probe([first, again], out=tmp_path / "out", layers=0)["evaluations"]
    assert found["baselines"]["self_consistency"]["auc"] is None
    assert "only sample" in found["baselines"]["self_consistency"]["reason"]
    assert "self_consistency" not in found["verdict"]["unmeasured"]


def test_a_sample_needs_no_label_to_vote(tmp_path):
    correct = [row % 6 == 0 if row % 3 == 0 else None for row in range(120)]
    answers = [0 if row % 6 < 3 else row for row in range(120)]
    store = plant(tmp_path / "s.zarr", problems=40, samples=3, correct=correct, answers=answers, topk=False)
    (found,) = probekit.probe(store, out=tmp_path / "out", layers=0)["evaluations"]
    assert found["baselines"]["self_consistency"]["auc"] == 1


def test_samples_agree_on_the_answer_that_the_grader_reads(tmp_path, model):
    choices, year = {"choices": ["red", "green", "blue"], "answer": "B"}, {"answer": "1000"}
    replies = [(choices, "Since it has 3 parts, option B is correct."), (choices, "The answer is (B).")]
    replies += [
        (choices, "Since it has 3 parts, option A is correct."),
        (year, "So it is 1,000."),
        (year, "\\boxed{1000.0}"),
    ]
    rows = [
        {"id": str(i), "question": "Which?", "response": text, **problem} for i, (problem, text) in enumerate(replies)
    ]
    answers = probekit.extract(rows, model=model, out=tmp_path / "s.zarr", signals="topk").answers
    assert [list(answers.values()).index(answers[str(i)]) for i in range(5)] == [0, 0, 2, 3, 3]


def test_cant_tell_says_how_many_more_problems_would():
    """A lead of one standard error needs 2.8 of them to show four times in five, so 7.85 times the problems."""
    gaps = {"text": Interval(0.05, [-0.048, 0.148]), "length": Interval(0.2, [0.1, 0.3])}
    assert verdict_of(Interval(0.7), gaps, 100)["more_problems"] == 680
    assert verdict_of(Interval(0.7), {"combined": Interval(0.0, [0.0, 0.0])}, 100)["more_problems"] is None


@heavy
def test_the_learning_curve_rises_to_the_reported_auc(tmp_path):
    train, test = (
        plant(tmp_path / f"{seed}.zarr", signal=0.9, problems=48, seed=seed, start=100 * seed) for seed in (0, 1)
    )
    for evaluation in probekit.probe(train, test=test, out=tmp_path / "out")["evaluations"]:
        curve = evaluation["learning_curve"]
        assert [point["problems"] for point in curve] == [6, 12, 24, 48]
        assert curve[0]["auc"] + 0.03 < curve[-1]["auc"] == evaluation["auc"]
