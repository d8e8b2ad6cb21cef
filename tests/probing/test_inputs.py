"""What a study is given: tasks, lists, stores that differ, missing values, and the same folder twice."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.tree import DecisionTreeClassifier
from support.drawing import finding_of, page_text
from support.planted import plant
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.data.options import SetOptions
from probekit.inference.held_out import ProblemSet
from probekit.probes.baselines.words import VIEWS
from probekit.probes.doubts import doubts
from probekit.probes.outputs import read_predictions
from probekit.store.labels import LabelRow, LabelTable

QUICK = {"layers": 2, "signals": "mlp"}
SMALL = {"problems": 40, "samples": 2, "topk": False, "signal": 3}


def test_trials_of_a_task_share_a_fold_and_a_side_of_the_split(tmp_path):
    train = plant(tmp_path / "a.zarr", **SMALL, columns={"task_id": [row // 4 for row in range(80)]})
    test = plant(tmp_path / "b.zarr", **SMALL, start=100, columns={"task_id": [str(17 + row) for row in range(80)]})
    own, _ = probekit.probe(train, test=test, out=tmp_path / "out", **QUICK)["evaluations"]
    assert (own["problems"], own["excluded"]["in_test_set"]) == (17, 12)
    folds = read_predictions(tmp_path / "out")["fold"][:68].to_numpy().reshape(17, 4)
    assert (folds == folds[:, :1]).all() and len(set(folds[:, 0])) > 2


def test_a_saved_probe_knows_its_problems_without_the_examples_that_came_before_them(tmp_path):
    question = "How many pens has Ann, if she has {} red ones and no others?"
    examples = "Question: What is 1 + 1?\nAnswer: 2\n\nQuestion: What is 2 + 5?\nAnswer: 7\n\nQuestion: "
    probekit.probe(plant(tmp_path / "s.zarr", **SMALL, question=examples + question), out=tmp_path / "out", **QUICK)
    probe, others = probekit.load_probe(tmp_path / "out/probe"), examples.replace("2 + 5", "3 + 4")
    for prefix in ("", examples, others):
        rows = [{"problem_id": str(n), "question": prefix + question.format(n), "answer": "1"} for n in (7, 77)]
        assert ProblemSet(write_jsonl(tmp_path / "p.jsonl", rows), SetOptions(), 0, probe).trained_on == {"7"}


def test_a_list_of_labels_goes_by_position_even_where_stores_share_ids(tmp_path):
    stores = [plant(tmp_path / f"{n}.zarr", **SMALL, seed=n, question=f"set {n}, question {{}}") for n in (0, 1)]
    labels = np.concatenate([probekit.open_store(each).features("mlp", 2)[:, 7] > 0 for each in stores])
    results = probekit.probe(stores[0], test=stores[1], labels=labels, out=tmp_path / "out", **QUICK)
    assert read_predictions(tmp_path / "out")["correct"].tolist() == labels.tolist()
    assert results["evaluations"][1]["auc"] > 0.9


@pytest.mark.heavy
@pytest.mark.parametrize("label", [{}, {"labels": np.arange(80.0)}], ids=["correctness", "a number"])
def test_another_prompt_or_dtype_stands_beside_the_figure(tmp_path, model, label):
    def store(name, **options):
        rows = [{"question": f"Is {name} {n} odd?", "response": "Yes.", "correct": bool(n % 2)} for n in range(40)]
        return probekit.extract(rows, model=model, out=tmp_path / f"{name}.zarr", signals="mlp", layers=0, **options)

    train, test = store("home", system="Be brief."), store("away", system="Be <b>bold</b>.", dtype="bfloat16")
    results = probekit.probe(train, test=test, out=tmp_path / "out", pool="mean", **label)
    own, (dtype, prompt) = (each["differences"] for each in results["evaluations"])
    assert not own and "bfloat16" in dtype and "Be <b>bold</b>." in prompt and "Be brief." in prompt
    assert all(each in results.summary() and each in " ".join(finding_of(results).details) for each in (dtype, prompt))
    assert all(each in page_text(results) for each in (dtype, prompt))
    mixed = probekit.probe([train, test], out=tmp_path / "both", pool="mean", cross=True, **label)
    assert mixed["evaluations"][0]["differences"] == [dtype, prompt]
    assert "away (made otherwise)" in page_text(mixed) and "home (made" not in page_text(mixed)


@pytest.mark.parametrize("number", [False, True])
def test_a_score_that_some_traces_lack_is_compared_on_the_rest(tmp_path, number):
    store = probekit.open_store(plant(tmp_path / "s.zarr", **SMALL | {"problems": 80}))
    truth = store.features("mlp", 2)[:, 3] if number else store.traces["correct"].to_numpy(float)
    scores = store.traces[["id"]].assign(score=truth)[::2]
    options = {"labels": truth} if number else {}
    results = probekit.probe(store, out=tmp_path / "out", scores=scores, **options, **QUICK)
    (found,) = results["evaluations"]
    rival = found["baselines"]["own:score"]
    assert rival["traces"] == 80 and rival["spearman" if number else "auc"] > 0.99
    assert found["verdict"]["outcome"] != "better" and "only 80 of 160 traces have your score" in page_text(results)
    if not number:
        rows = read_predictions(tmp_path / "out")[::2]
        assert rival["difference"] == pytest.approx(roc_auc_score(rows["correct"], rows["margin"]) - 1)


def test_a_feature_that_is_often_not_finite_is_left_out_in_place_of_the_traces(tmp_path):
    def edit(features):
        features[::2, 0, 3, 0] = np.inf

    store = plant(tmp_path / "s.zarr", **SMALL, edit=edit)
    results = probekit.probe(store, out=tmp_path / "out", layers=[2, 3])
    assert ([each["layer"] for each in results["features"]], results["evaluations"][0]["traces"]) == ([2], 80)
    assert "layer 3" in results["notes"][0]
    with pytest.raises(ProbekitError, match="NaN or infinite"):
        probekit.probe(store, out=tmp_path / "out", layers=3)


@pytest.mark.heavy
@pytest.mark.parametrize("met_in_training", [True, False])
def test_the_stack_scores_an_empty_span_only_as_training_taught_it(tmp_path, met_in_training):
    correct = np.random.default_rng(3).random(360) < 0.6
    empty = ~correct & (np.arange(360) % 2 == 0)

    def edit(features):
        features[empty, 0] = np.nan

    options = {"signal": 1.5, "pools": ("answer", "mean"), "correct": correct, "topk": False}
    train = plant(tmp_path / "a.zarr", **options, **{"edit": edit} if met_in_training else {})
    test = plant(tmp_path / "b.zarr", **options, edit=edit, start=100, seed=1)
    probekit.probe(train, test=test, out=tmp_path / "out", **QUICK)
    scores = probekit.load_probe(tmp_path / "out/stacked-probe").probabilities(probekit.open_store(test))
    reported = read_predictions(tmp_path / "out").query("set == 'b'")["stacked_score"].astype(float)
    assert scores == pytest.approx(reported, abs=1e-5, nan_ok=True) and not np.isnan(scores[~empty]).any()
    assert scores[empty].mean() < 0.25 if met_in_training else np.isnan(scores[empty]).all()


def test_an_unfinished_extraction_is_refused(tmp_path):
    store = plant(tmp_path / "s.zarr", **SMALL)
    LabelTable(store).update({"late": LabelRow("late", True, False, None, "digest")}, [], {})
    with pytest.raises(ProbekitError, match="unfinished: 1 trace"):
        probekit.probe(store, out=tmp_path / "out")


@pytest.mark.heavy
def test_a_second_study_in_a_folder_gives_what_a_fresh_one_would(tmp_path, monkeypatch):
    monkeypatch.setattr("probekit.probes.baselines.words.VIEWS", dict.fromkeys(VIEWS, (1.0,)))  # for speed
    store, out, generator = tmp_path / "s.zarr", tmp_path / "out", np.random.default_rng(0)
    ids = probekit.open_store(plant(store, **SMALL)).traces[["id"]]

    def replant(**options):
        store.rename(tmp_path / f"earlier-{generator.integers(10**9)}")
        plant(store, **SMALL | options)
        return {}

    def own_file(option, column, values):
        ids.assign(**{column: values}).to_csv(tmp_path / "own.csv", index=False)
        return {option: tmp_path / "own.csv"}

    def files(folder):
        found = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith((".", "config")))
        return {path.relative_to(folder): path.read_bytes() for path in found}

    edits = [
        lambda: replant(),
        lambda: replant(signal=1),  # other values under the same texts and labels
        lambda: replant(signal=1, columns={"task_id": [row // 4 for row in range(80)]}),
        *[lambda: own_file("scores", "score", generator.random(80))] * 2,
        *[lambda: own_file("labels", "label", generator.random(80))] * 2,
    ]
    for step, edit in enumerate(edits):
        options = edit() | QUICK
        for folder in (out, tmp_path / f"fresh-{step}"):
            probekit.probe(store, out=folder, **options)
        assert files(out) == files(folder), step
        (out / "figures").mkdir(exist_ok=True)
        (out / "figures/baselines.png").touch()
    before = probekit.probe(store, out=out, **options)["inputs"]
    monkeypatch.setattr("probekit.api.pipeline.probe.code_digest", lambda *_: "edited")
    assert probekit.probe(store, out=out, **options)["inputs"] != before


@pytest.mark.heavy
def test_a_classifier_that_prints_the_same_is_fitted_again(tmp_path):
    class Tree(DecisionTreeClassifier):
        sign = 1

        def decision_function(self, values):
            return self.sign * self.predict_proba(values)[:, 1]

    store, aucs = plant(tmp_path / "s.zarr", **SMALL), []
    for Tree.sign in (1, -1):
        aucs += [probekit.probe(store, out=tmp_path / "out", classifier=Tree(), **QUICK)["evaluations"][0]["auc"]]
    assert aucs[0] > 0.7 > 0.3 > aucs[1]


@pytest.mark.heavy
def test_chats_of_one_task_stay_together_from_the_file_to_the_folds(tmp_path, model):
    def store(name, tasks):
        rows = [
            {
                "task_id": task,
                "correct": bool(task % 2),
                "messages": [
                    {"role": "user", "content": f"I am {name} {trial}, about booking {task}."},
                    {"role": "assistant", "content": "Done."},
                ],
            }
            for task in tasks
            for trial in range(3)
        ]
        return probekit.extract(rows, model=model, out=tmp_path / f"{name}.zarr", signals="mlp", layers=0, pool="mean")

    train, test = store("Ann", range(14)), store("Bo", range(12, 16))
    own, _ = probekit.probe(train, test=test, out=tmp_path / "out")["evaluations"]
    rows = read_predictions(tmp_path / "out").query("fold >= 0")
    assert (own["problems"], own["excluded"]["in_test_set"]) == (12, 6)
    assert rows["fold"].groupby([train.columns[each]["task_id"] for each in rows["id"]]).nunique().max() == 1


@pytest.mark.heavy
def test_a_study_repeats_what_speaks_against_its_stores(tmp_path, model_of, guesser):
    sampling = {"limit": 24, "samples": 2, "max_new_tokens": 12}
    sampled = read_jsonl(probekit.generate("builtin", model=model_of(), out=tmp_path / "t.jsonl", **sampling))
    rows = [row | {"correct": bool(n % 2), "finish_reason": "stop"} for n, row in enumerate(sampled)]
    foreign = [{"question": row["question"], "response": "It is 7 or 8.", "correct": row["correct"]} for row in rows]

    def notes(name, traces, model, **options):
        store = probekit.extract(traces, model=model, out=tmp_path / f"{name}.zarr", **{"signals": "topk"} | options)
        return " ".join(doubts(name, store, store.stored)), store

    assert notes("own", rows, model_of())[0] == ""
    assert "completeness error" in notes("ig", rows[:6], model_of(), signals="ig", ig_steps=2)[0]
    assert "surprise the model" in notes("foreign", foreign, guesser)[0]
    note, store = notes("other", rows, model_of(seed=1))
    assert "other weights wrote" in note and note in probekit.probe(store, out=tmp_path / "out")["notes"]


def test_a_stacked_probe_of_one_feature_takes_no_array(tmp_path):
    probekit.probe(plant(tmp_path / "s.zarr", **SMALL | {"signal": 0, "topk": False}), out=tmp_path / "out", layers=0)
    probe = probekit.load_probe(tmp_path / "out/stacked-probe")
    assert len(probe.features) == 1
    with pytest.raises(ProbekitError, match="give it a store"):
        probe.predict_proba(probekit.open_store(tmp_path / "s.zarr").features(probe.signal, probe.layer, probe.pool))
