"""Wherever a function takes a path, the object that it stands for gives the same result."""

import shutil

import numpy as np
import pandas as pd
import pytest
from support.planted import plant
from support.probes import random_probe
from support.stores import assert_same
from support.tiny import random_traces, read_jsonl, write_jsonl
from transformers import AutoModelForCausalLM

import probekit
from probekit import ProbekitError
from probekit.models.model import Model
from probekit.probes.saved import save_probe

pytestmark = pytest.mark.heavy
TRACES = random_traces({9: [12, 17], 20: [33, 5]})
PROBLEMS = [{"question": f"Pick {number}", "answer": 1} for number in range(10, 34)]
SHORT = {"samples": 2, "max_new_tokens": 6, "limit": 3}


@pytest.fixture
def probe(model, tmp_path):
    save_probe(random_probe(Model(model)), tmp_path / "probe")
    return tmp_path / "probe"


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)


@pytest.mark.parametrize("kind", [list, iter, pd.DataFrame, lambda rows: pd.DataFrame(rows).convert_dtypes()])
def test_traces_to_grade(tmp_path, kind):
    rows = [
        {"id": "007", "question": "6 * 7?", "response": "It is 42.", "answer": 42, "level": 0.5},
        {"id": "b", "question": "6 * 8?", "response": "It is 42.", "answer": 48, "level": None},
        {"id": "c", "question": "Why?", "response": "It is 42.", "answer": None, "level": None},
    ]
    graded = read_jsonl(probekit.grade(kind(rows), out=tmp_path / "graded.jsonl"))
    assert [(each["id"], each["correct"], each["level"]) for each in graded] == [
        ("007", True, 0.5),
        ("b", False, None),
        ("c", None, None),
    ]


def test_traces_to_extract_may_hold_arrays_and_have_their_ids_as_index(model, tmp_path):
    frame = pd.DataFrame(TRACES).set_index("id")
    frame["response_token_ids"] = frame["response_token_ids"].map(np.array)
    expected = probekit.extract(write_jsonl(tmp_path / "t.jsonl", TRACES), model=model, out=tmp_path / "file.zarr")
    store = probekit.extract(frame, model=model, out=tmp_path / "frame.zarr")
    assert_same(store, expected)
    assert np.array_equal(store.features("mlp", -1), store.features("mlp", 2))
    assert not np.array_equal(store.features("mlp", -2), store.features("mlp", 2))
    with pytest.raises(ProbekitError, match="no layer -4"):
        store.features("mlp", -4)
    assert len(probekit.extract(TRACES, model=model, out=store, signals="residual").stored) > len(expected.stored)


def test_problems_and_a_loaded_model_to_generate(model, tmp_path):
    path = write_jsonl(tmp_path / "p.jsonl", PROBLEMS)
    expected = probekit.generate(path, model=model, out=tmp_path / "a.jsonl", **SHORT).read_bytes()
    loaded = AutoModelForCausalLM.from_pretrained(model)
    found = probekit.generate(pd.DataFrame(PROBLEMS), model=loaded, out=tmp_path / "b.jsonl", **SHORT)
    assert found.read_bytes() == expected
    with pytest.raises(ProbekitError, match="Workers cannot share a loaded model"):
        probekit.generate(path, model=loaded, out=tmp_path / "c.jsonl", workers=2)


def test_a_loaded_probe_and_model_to_score_monitor_and_solve(model, probe, tmp_path):
    def results(traces, problems, out, **given):
        scored = read_jsonl(probekit.score(traces, out=out / "scored.jsonl", **given))
        events = list(probekit.monitor(prompts=problems, **given, **SHORT))
        solved = probekit.solve(problems, out=out / "solved", strategy="best-of-n", view=0, **given, **SHORT)
        assert all(0 < each["score"] < 1 for each in scored)
        return scored, events, solved["chosen"], read_jsonl(out / "solved/solutions.jsonl")

    files = write_jsonl(tmp_path / "t.jsonl", TRACES), write_jsonl(tmp_path / "p.jsonl", PROBLEMS)
    expected = results(*files, tmp_path / "paths", model=model, probe=probe)
    loaded = {"model": AutoModelForCausalLM.from_pretrained(model), "probe": probekit.load_probe(probe)}
    shutil.rmtree(probe)
    assert results(TRACES, PROBLEMS, tmp_path / "objects", **loaded) == expected


def test_stores_labels_and_results(tmp_path):
    path = plant(tmp_path / "s.zarr", problems=24)
    store, only = probekit.open_store(path), {"layers": 1, "signals": "mlp"}
    table = store.traces[["id"]].assign(label=np.random.default_rng(0).random(len(store.traces)) < 0.5)
    table.to_csv(tmp_path / "labels.csv", index=False)
    expected = probekit.probe(path, out=tmp_path / "paths", labels=tmp_path / "labels.csv", **only)
    shuffled = table.sample(frac=1, random_state=0)
    forms = [shuffled, shuffled.to_dict("records"), shuffled.set_index("id")["label"], table["label"].to_numpy()]
    for number, labels in enumerate([*forms, table["label"].tolist()]):
        found = probekit.probe(store, out=tmp_path / str(number), labels=labels, **only)
        assert found["evaluations"] == expected["evaluations"]
    compared = probekit.compare([expected, found], out=tmp_path / "both")
    assert compared["comparisons"][0]["selected"]["difference"] == 0
    assert probekit.info(store) == probekit.info(path)
    assert probekit.verify(store) == probekit.verify(path)
    assert probekit.export(store, out=tmp_path / "s.h5").is_file()
    with pytest.raises(ProbekitError, match=r"one label for each stored trace, and this has 2 for \d+"):
        probekit.probe(store, out=tmp_path / "short", labels=[True, False])
    with pytest.raises(ProbekitError, match=r"labels\[0\].* id"):  # its rows may be in any order
        probekit.probe(store, out=tmp_path / "unnamed", labels=shuffled["label"])


def test_tables_and_a_loaded_model_to_run_and_eval(model, tmp_path):
    loaded, out = AutoModelForCausalLM.from_pretrained(model), tmp_path / "run"
    with pytest.raises(ProbekitError, match="Cannot train a probe"):  # its answers are random
        probekit.run(model=loaded, train=PROBLEMS[:9], test=[pd.DataFrame(PROBLEMS[9:])] * 2, out=out, **SHORT)
    assert [probekit.info(path)["traces"] for path in sorted(out.glob("activations/*"))] == [6, 6, 6]
    results = probekit.eval("accuracy", PROBLEMS, model=model, out=tmp_path / "eval", **SHORT)
    assert [results["models"][model]["accuracy"][key] for key in ("set", "problems")] == ["problems", 3]


@pytest.mark.parametrize(
    ("traces", "message"),
    [
        (7, "traces takes a path, a DataFrame or a list of dicts, not 7"),
        (TRACES[0], "traces takes a path, a DataFrame or a list of dicts"),
        ([TRACES[0], "text"], r"traces\[1\] is 'text'. Give each row as a dict"),
        ([TRACES[0], {"question": "Q?"}], r"traces\[1\].*response"),
        ([], "traces needs at least one value"),
    ],
)
def test_what_is_no_table_is_refused_by_name(tmp_path, traces, message):
    with pytest.raises(ProbekitError, match=message):
        probekit.grade(traces, out=tmp_path / "graded.jsonl")
