"""Labels that something cheap gives away, with a probe that reads each perfectly."""

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from support.drawing import finding_of

import probekit
from probekit.core.digests import digest
from probekit.store.groups import start_store
from probekit.store.labels import LabelRow, LabelTable
from probekit.store.layout import Entry, Grid, TraceValues
from probekit.store.parts import write_part

COUNT = 160
LABELS = np.random.default_rng(0).random(COUNT) < 0.4
SETTINGS = {"tokenizer": "t", "dtype": "float32", "first_tokens": 16, "top_k": 20, "weights": "w"}


def prose(generator, words, start="w"):
    return " ".join(f"{start}{word}" for word in generator.zipf(1.2, words) % 3000)


def written(path, edit, labels=LABELS, seed=0):
    """A store of one trace for each problem. `edit(label, trace)` gives what differs from a trace of noise."""
    generator, records, rows = np.random.default_rng(seed), [], {}
    for row, label in enumerate(labels.tolist()):
        trace = {"question": prose(generator, 200), "response": prose(generator, 80), "cut_off": False, "empty": False}
        trace |= {"answer": str(row), "prompt": generator.integers(10, 500, 60), "generator": generator}
        trace |= edit(label, trace)
        values = (generator.normal(size=(2, 1, 3)) + 20 * label).astype(np.float32)
        values[1] = np.nan if trace["empty"] else values[1]
        entry = Entry(f"{seed}-{row}", digest(seed, row), len(trace["prompt"]), 5)
        ids = {"token_ids": np.append(trace["prompt"], [0] * 5).astype(np.int32)}
        records.append(TraceValues(entry, (trace["question"], trace["response"]), {"mlp": values}, ids))
        cells = {"label": label}
        rows[entry.id] = LabelRow(entry.id, None, trace["cut_off"], None, entry.digest, trace["answer"], cells)
    start_store(path, {"model": "written", "revision": None, "layers": 1} | SETTINGS)
    LabelTable(path).update(rows, [], {})
    write_part(path, {"mlp": Grid(("mean", "think"), (0,))}, records, SETTINGS)
    return probekit.open_store(path)


GIVEAWAYS = {
    "cut off": ("cut_off", lambda label, _: {"cut_off": label}),
    "no answer": ("no_answer", lambda label, trace: {"answer": "" if label else trace["answer"]}),
    "no thinking": ("empty_think", lambda label, _: {"empty": label}),
    "one word among many": ("text", lambda label, own: {"response": f"a {['so', 'sorry'][label]} {own['response']}"}),
    "a Chinese word": (
        "text",
        lambda label, own: {"response": f"a {own['answer']}我{'能否'[label]}做 {own['response']}"},
    ),
    "the answer": ("text", lambda label, _: {"answer": "AB"[label]}),
    "a system message": ("text", lambda label, own: {"prompt": np.append(label, own["prompt"])}),
    "capitals": ("surface", lambda label, own: {"response": own["response"].upper() if label else own["response"]}),
    "line breaks": ("surface", lambda label, own: {"response": own["response"].replace(" ", "\n", 3 * label)}),
    "the prompt's length": ("surface", lambda label, own: {"prompt": own["prompt"][: 59 + label]}),
    "copying": ("surface", lambda label, own: {"response": own["question"][:300] if label else own["response"]}),
}


@pytest.mark.heavy
@pytest.mark.parametrize("giveaway", GIVEAWAYS)
def test_a_label_that_something_cheap_gives_away_is_no_win(tmp_path, giveaway):
    name, edit = GIVEAWAYS[giveaway]
    results = probekit.probe(written(tmp_path / "s.zarr", edit), out=tmp_path / "out", pool="mean")
    (found,) = results["evaluations"]
    assert found["auc"] == found["baselines"][name]["auc"] == 1
    assert found["verdict"]["outcome"] == found["stacked"]["verdict"]["outcome"] == "can't tell"
    assert "ties with" in finding_of(results).headline and "ties with" in results.summary()


def test_a_label_that_nothing_cheap_gives_away_is_still_a_win(tmp_path):
    results = probekit.probe(written(tmp_path / "s.zarr", lambda *_: {}), out=tmp_path / "out", pool="mean")
    assert max(each["auc"] or 0 for each in results["evaluations"][0]["baselines"].values()) < 0.62
    assert finding_of(results).headline == "The stacked probe beats every measured baseline on held-out problems"


def test_a_label_that_only_names_the_store_is_no_win(tmp_path):
    stores = [written(tmp_path / f"{n}.zarr", lambda *_: {}, np.full(40, bool(n)), seed=n) for n in (0, 1)]
    (found,) = probekit.probe(stores, out=tmp_path / "out", pool="mean")["evaluations"]
    assert found["baselines"]["surface"]["auc"] == 1 and found["verdict"]["outcome"] != "better"


@pytest.mark.heavy
@pytest.mark.parametrize("column", ["prompt_tokens", "kind"])
def test_numbers_and_classes_meet_the_same_facts(tmp_path, column):
    def edit(label, trace):
        return {"cut_off": label == 1, "answer": "" if label == 2 else "7", "prompt": trace["prompt"][: 50 + label]}

    kinds = np.arange(90) % 3
    options = {"labels": np.array(["a", "b", "c"])[kinds]} if column == "kind" else {"label_column": column}
    store = written(tmp_path / "s.zarr", edit, kinds)
    (found,) = probekit.probe(store, out=tmp_path / "out", pool="mean", **options)["evaluations"]
    assert found["baselines"]["surface"]["auc" if column == "kind" else "spearman"] > 0.9
    assert found["verdict"]["outcome"] != "better" and {"cut_off", "no_answer"} < found["baselines"].keys()


@pytest.mark.heavy
@pytest.mark.parametrize("telling", [["response"], ["question"], ["question", "response"]], ids=" and ".join)
def test_the_text_baseline_is_as_strong_as_plain_tf_idf_of_any_part(tmp_path, telling):
    """No one word tells, and the part that says nothing is long."""

    def edit(label, trace):
        def hints():
            return " ".join(f"h{word}" for word in trace["generator"].integers(0, 60, 12) + 15 * label)

        return {part: hints() for part in telling}

    stores = [written(tmp_path / f"{seed}.zarr", edit, np.tile(LABELS, 2), seed) for seed in (0, 1)]
    found = probekit.probe(stores[0], test=stores[1], out=tmp_path / "out", pool="mean")["evaluations"][1]
    references = []
    for part in (slice(1, 2), slice(2, 3), slice(1, 3)):
        train, test = ([" ".join(texts[part]) for texts in store.texts()] for store in stores)
        words = TfidfVectorizer().fit(train)
        model = LogisticRegression().fit(words.transform(train), np.tile(LABELS, 2))
        references.append(roc_auc_score(np.tile(LABELS, 2), model.decision_function(words.transform(test))))
    assert found["baselines"]["text"]["auc"] > max(references) - 0.01 > 0.9


@pytest.mark.heavy
def test_text_baselines_see_the_text(tmp_path, model):
    rows = [
        {
            "question": f"{'easy' if p % 2 else 'hard'} question {p}",
            "response": f"{s} {'sure' if right else 'hmm'}",
            "correct": right,
        }
        for p in range(40)
        for s in range(4)
        for right in [bool(s) if p % 2 else not s]
    ]
    probekit.extract(rows, model=model, out=tmp_path / "s.zarr", signals="mlp", layers=0, pool="prompt")
    results = probekit.probe(tmp_path / "s.zarr", out=tmp_path / "out")
    evaluation = results["evaluations"][0]
    assert evaluation["baselines"]["text"]["within_problem_auc"] == 1
    assert evaluation["baselines"]["question_only"]["auc"] == pytest.approx(0.75, abs=0.01)
    assert evaluation["baselines"]["logprob"]["auc"] is None
    assert evaluation["baselines"]["logprob"]["reason"] == "the topk signal is not stored"
    assert evaluation["verdict"]["unmeasured"] == ["logprob", "confidence", "entropy", "min_logprob", "combined"]
    assert evaluation["within_problem_auc"] == 0.5
    assert results["selection"]["constant_within_problems"]


@pytest.mark.heavy
def test_the_question_baseline_knows_that_long_questions_are_hard(tmp_path, model):
    rows = [
        {"question": " ".join(f"p{p}w{w}" for w in range(3 + p)), "response": "x", "correct": p < 15} for p in range(30)
    ]
    probekit.extract(rows, model=model, out=tmp_path / "s.zarr", signals="mlp", layers=0, pool="last")
    evaluation = probekit.probe(tmp_path / "s.zarr", out=tmp_path / "out")["evaluations"][0]
    assert evaluation["baselines"]["question_only"]["auc"] > 0.9
