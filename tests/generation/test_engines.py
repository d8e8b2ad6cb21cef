"""A new kind of engine is one class and one line of registration."""

import pytest
from support.serving import assert_offline_scores
from support.tiny import read_jsonl

import probekit
from probekit import ProbekitError
from probekit.engines.engine import Engine
from probekit.engines.interface import Completion, Step
from probekit.engines.options import ENGINES
from probekit.models.text import encode

PROBLEMS = [{"question": f"What is {n} + {n}?", "answer": str(2 * n)} for n in range(1, 5)]


class Parrot(Engine):
    def _settings(self):
        return {"engine": "parrot"}

    def _sample(self, requests, sampling):
        ids = encode(self.checkpoint.tokenizer, "It is \\boxed{4}")
        for name in requests:
            yield Step(len(ids), {name: Completion(ids, "stop")})


@pytest.fixture
def options(model, monkeypatch):
    monkeypatch.setitem(ENGINES, "parrot", f"{__name__}:Parrot")
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)
    return {"model": model, "engine": "parrot", "samples": 1}


def test_it_samples_with_no_weights_and_no_other_engine_resumes_its_file(options, no_weights, tmp_path):
    no_weights()
    traces = read_jsonl(probekit.generate(PROBLEMS, out=tmp_path / "t.jsonl", **options))
    assert [trace["response"] for trace in traces] == ["It is \\boxed{4}"] * 4
    with pytest.raises(ProbekitError, match="engine parrot there"):
        probekit.generate(PROBLEMS, out=tmp_path / "t.jsonl", **options | {"engine": "local"})


def test_a_probe_scores_its_responses(options, model, probe_for, tmp_path):
    probe = probe_for(model)
    probekit.solve(PROBLEMS, probe=probe, view=0, out=tmp_path / "out", **options)
    assert [each["correct"] for each in read_jsonl(tmp_path / "out/solutions.jsonl")] == [False, True, False, False]
    traces = read_jsonl(tmp_path / "out/samples/problems.jsonl")
    scored = [(each["prompt_token_ids"], each["response_token_ids"], each["score"]) for each in traces]
    assert_offline_scores(scored, tmp_path, model=model, probe=probe)
