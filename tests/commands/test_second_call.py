"""After seeded random edits of its inputs, a second call gives what a fresh one would.

Each case makes every kind of edit, a few at a time and in a random order. Only `generate` may refuse, and only those
edits after which its file would hold samples that are not wanted.
"""

import random
from dataclasses import dataclass, field

import pytest
from support.stores import assert_same
from support.tiny import make_tokenizer, read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.engines.job import GenerationJob

pytestmark = pytest.mark.heavy
SIGNALS = {"signals": "mlp", "layers": 1, "pool": ["mean", "answer"]}


@dataclass
class Inputs:
    """Rows of problems or of traces, and options. Each method is one kind of edit."""

    draw: random.Random
    rows: list
    options: dict = field(default_factory=dict)

    def some(self):
        return self.draw.sample(self.rows, 3)

    def reference(self):
        for row in self.some():
            row["answer"] = {"1": "2", "2": "3", "3": "1", None: "1"}[row["answer"]]

    def aliases(self):
        for row in self.some():
            row["aliases"] = None if row.get("aliases") else ["1", "2"]

    def no_reference(self):
        self.some()[0]["answer"] = None

    def column(self):
        for row in self.some():
            row["topic"] = self.draw.choice(["sums", "shapes"])

    def no_column(self):
        nulled, *dropped = self.some()
        nulled["topic"] = None
        for row in dropped:
            row.pop("topic", None)

    def reorder(self):
        self.draw.shuffle(self.rows)

    def add(self):
        number, copied = self.draw.randrange(100, 10_000), self.some()[0]
        ids = {name: f"new-{number}" for name in ("id", "problem_id") if name in copied}
        self.rows.insert(self.draw.randrange(len(self.rows)), copied | ids | {"question": f"Pick {number}"})

    def delete(self):
        self.rows.remove(self.some()[0])

    def question(self):
        self.some()[0]["question"] = f"Pick {self.draw.randrange(100, 10_000)}"

    def system(self):
        self.some()[0]["system"] = "Be brief."

    def more_samples(self):
        self.options["samples"] += 1

    def fewer_samples(self):
        self.options["samples"] -= 1

    def limit(self):
        self.options["limit"] = len(self.rows) - 2

    def grader(self):
        self.options["tolerance"] = 0.4  # 2 then passes for 3
        self.options["grader"] = "math"

    def response(self):
        for row in self.some():  # its token ids stay
            row["response"] = "It is " + row["response"].translate(str.maketrans("12", "21"))

    def label(self):
        for row in self.some():
            row["correct"] = not row["correct"]

    def no_label(self):
        self.some()[0]["correct"] = None

    def edited(self, edits, at_once):
        """Yields the names of the edits that were just made, beginning with none."""
        order = self.draw.sample(edits, len(edits))
        yield []
        for start in range(0, len(order), at_once):
            for name in order[start : start + at_once]:
                getattr(self, name)()
            yield order[start : start + at_once]


OF_ANY_ROWS = ["reference", "aliases", "no_reference", "column", "no_column", "reorder", "add"]
UNWANTING = ["delete", "question", "system", "fewer_samples", "limit"]  # some samples are then not wanted


def problems(seed, count, samples):
    """Odd seeds give them ids, which then stay when a question is edited."""
    draw = random.Random(seed)
    rows = [{"question": f"Pick {n}", "answer": draw.choice("123"), "topic": "none"} for n in range(10, 10 + count)]
    rows = [row | {"problem_id": f"p{n}"} if seed % 2 else row for n, row in enumerate(rows)]
    return Inputs(draw, rows, {"samples": samples, "max_new_tokens": 12, "prompt_template": "{question}"})


def traces(seed):
    """Odd seeds give them ids."""
    draw, tokenizer, rows = random.Random(seed), make_tokenizer(), []
    for number in range(36):
        response = f"Try {number}. \\boxed{{{draw.choice('12')}}}"
        row = {
            "question": f"Pick {number // 3}",
            "response": response,
            "response_token_ids": tokenizer.encode(response),
        }
        row |= {"answer": "123"[number // 3 % 3], "correct": draw.random() < 0.5, "topic": "none"}
        rows.append(row | {"id": f"t{number}"} if seed % 2 else row)
    return Inputs(draw, rows)


def close_to(value):
    """Other batches round in other ways."""
    if isinstance(value, dict):
        return {name: close_to(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(close_to, value))
    return pytest.approx(value, abs=2e-3) if isinstance(value, float) else value


def assert_same_files(second, fresh, *names):
    for name in names:
        assert read_jsonl(second / name) == close_to(read_jsonl(fresh / name)), name


def assert_same_stores(*paths):
    second, fresh = map(probekit.open_store, paths)
    assert_same(second, fresh, 1e-4)
    assert (second.columns, second.answers, second.sampling) == (fresh.columns, fresh.answers, fresh.sampling)
    assert not second.pending_traces and probekit.verify(second)["ok"]


def samples_in(folder):
    return {(row["id"], row["prompt"], row["response"]) for path in folder.glob("*.jsonl") for row in read_jsonl(path)}


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)


@pytest.fixture
def drawn(monkeypatch):
    """The file, id and prompt of every sample that is drawn."""
    made, run = [], GenerationJob.run

    def noted(job):
        made.extend((job.out, name, job._requests[name].prompt_ids) for name in job._missing)
        run(job)

    monkeypatch.setattr(GenerationJob, "run", noted)
    return made


@pytest.mark.parametrize("seed", range(2))
def test_generate(guesser, tmp_path, drawn, seed):
    inputs, source, out = problems(seed, 6, samples=2), tmp_path / "p.jsonl", tmp_path / "second.jsonl"

    def generate(path):
        probekit.generate(write_jsonl(source, inputs.rows), model=guesser, out=path, **inputs.options)
        return {row["id"]: row for row in read_jsonl(path)}

    for step, edits in enumerate(inputs.edited([*OF_ANY_ROWS, "more_samples"], 2)):
        assert generate(out) == generate(tmp_path / f"{step}.jsonl"), edits
    assert len(set(drawn)) == len(drawn) > 0
    before, rows, options = out.read_bytes(), read_jsonl(source), inputs.options
    for name in UNWANTING:
        inputs.rows, inputs.options = [dict(row) for row in rows], dict(options)
        getattr(inputs, name)()
        with pytest.raises(ProbekitError, match="would not make"):
            generate(out)
        assert out.read_bytes() == before


@pytest.mark.parametrize(("command", "seed"), [("run", 0), ("run", 1), ("solve", 2), ("solve", 3)])
def test_run_and_solve(guesser, tmp_path, drawn, command, seed):
    inputs, source, second = problems(seed, 14, samples=4), tmp_path / "p.jsonl", tmp_path / "second"
    first = [dict(row) for row in inputs.rows], dict(inputs.options)

    def call(out):
        write_jsonl(source, inputs.rows)
        if command == "run":
            return probekit.run(train=source, model=guesser, out=out, **SIGNALS, **inputs.options)["evaluations"]
        return probekit.solve(source, model=guesser, out=out, strategy="majority", **inputs.options)["chosen"]

    kept = set()
    for step, edits in enumerate(inputs.edited([*OF_ANY_ROWS, *UNWANTING, "more_samples", "grader"], 5)):
        results, fresh = call(second), tmp_path / str(step)
        samples = samples_in(second / ("traces" if command == "run" else "samples"))
        assert samples >= kept, edits
        kept = samples
        if not edits:
            continue
        assert results == close_to(call(fresh)), edits
        if command == "run":
            assert_same_files(second, fresh, "traces/p.jsonl", "graded/p.jsonl", "predictions.jsonl")
            assert_same_stores(second / "activations/p.zarr", fresh / "activations/p.zarr")
        else:
            assert_same_files(second, fresh, "samples/problems.jsonl", "solutions.jsonl")
    inputs.rows, inputs.options = first
    call(second)
    assert len(set(drawn)) == len(drawn) > 0  # not even those that were left out for a while


@pytest.mark.parametrize("seed", range(2))
def test_grade_extract_probe_and_score(model, tmp_path, seed):
    inputs, source, second = traces(seed), tmp_path / "t.jsonl", tmp_path / "second"

    def call(out, rows):
        write_jsonl(source, rows)
        probekit.grade(source, out=out / "graded.jsonl", **inputs.options)
        store = probekit.extract(source, model=model, out=out / "s.zarr", **SIGNALS)
        results = probekit.probe(store, out=out / "study")
        probekit.score(source, model=model, probe=out / "study/probe", out=out / "scored.jsonl")
        return results["evaluations"]

    kinds = [*OF_ANY_ROWS, "delete", "question", "system", "response", "label", "no_label", "grader"]
    for step, edits in enumerate(inputs.edited(kinds, 5)):
        results, fresh = call(second, inputs.rows), tmp_path / str(step)
        if edits:
            assert results == close_to(call(fresh, inputs.rows)), edits
            assert_same_files(second, fresh, "graded.jsonl", "study/predictions.jsonl", "scored.jsonl")
            assert_same_stores(second / "s.zarr", fresh / "s.zarr")
    texts_alone = [{name: cell for name, cell in row.items() if name != "response_token_ids"} for row in inputs.rows]
    probekit.extract(texts_alone, model=model, out=tmp_path / "texts.zarr", **SIGNALS)
    assert_same_stores(second / "s.zarr", tmp_path / "texts.zarr")
