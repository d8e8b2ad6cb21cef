"""The script that samples the study of early exits, beside `generate`."""

from dataclasses import replace

import pytest
from support.tiny import read_jsonl, write_jsonl

import probekit
from experiments.early_exit.sample import STUDY, TOKENS, Protocol, Study
from probekit import ProbekitError
from probekit.engines.batch import Batch


def test_it_resumes_and_rebuilds_what_generate_writes(thinker, tmp_path, monkeypatch, no_weights):
    sampling = {**STUDY.sampling, "thinking_budget": 6, "max_new_tokens": 24, "batch_size": 2}
    protocol, kept = Protocol(thinker, {"first": 5, "second": 2}, sampling), tmp_path / "kept"
    for name, start, answer in (("first", 100, {"choices": ["1", "2"], "answer": 1}), ("second", 200, {"answer": "1"})):
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "test.jsonl", [{"question": f"Pick {start + n}", **answer} for n in range(8)])
    advance, out = Batch.advance, tmp_path / "out"

    def interrupted(batch):
        if (kept / TOKENS).read_bytes().count(b"\n") >= 2:
            raise KeyboardInterrupt
        return advance(batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Batch, "advance", interrupted)
        Study(protocol, tmp_path, kept, out).sample()
    before = (kept / TOKENS).read_bytes()
    (kept / TOKENS).write_bytes(before + b'{"id":"cut sh')
    Study(protocol, tmp_path, kept, out).sample(count=5)
    part = {each["id"] for each in read_jsonl(kept / TOKENS)}
    Study(protocol, tmp_path, kept, out).sample()
    assert part == set(sorted(each["id"] for each in read_jsonl(kept / TOKENS))[:5])
    assert (kept / TOKENS).read_bytes().startswith(before) and before.count(b"\n") < len(read_jsonl(kept / TOKENS)) == 7
    assert not any("Pick" in path.read_text() for path in kept.iterdir())

    for name, count in protocol.sets.items():
        options = {"model": thinker, "dtype": "float32", "limit": count, **sampling}
        probekit.generate(out / f"sets/{name}.jsonl", out=tmp_path / f"{name}.jsonl", **options)
    no_weights()
    finished = Study(protocol, tmp_path, kept, out)
    finished.sample()
    finished.write_traces()
    for name in protocol.sets:
        assert read_jsonl(out / f"traces/{name}.jsonl") == read_jsonl(tmp_path / f"{name}.jsonl")
    assert {each["answer"] for each in read_jsonl(out / "traces/first.jsonl")} == {"B"}
    for budget in (7, None):
        with pytest.raises(ProbekitError, match=f"thinking_budget 6 there, {budget} here"):
            Study(replace(protocol, sampling=sampling | {"thinking_budget": budget}), tmp_path, kept, out)
    with pytest.raises(ProbekitError, match="another problem or prompt"):
        Study(replace(protocol, sets={"first": 5}), tmp_path, kept, out)
