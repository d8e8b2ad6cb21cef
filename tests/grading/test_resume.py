"""`grade` when it is killed, or pointed at a file that matters."""

import signal

import pytest
from support.processes import Command
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.core.job import complete
from probekit.data.grading import journal
from probekit.data.grading.job import IncrementalGradeJob
from probekit.data.grading.rules import RuleGrader

ROWS = [{"question": f"q{n}", "response": f"It is \\boxed{{{n % 3}}}.", "answer": "1"} for n in range(40)]


@pytest.mark.heavy
def test_a_killed_grade_keeps_its_labels_and_leaves_no_stray_file(tmp_path, monkeypatch):
    source, out = write_jsonl(tmp_path / "t.jsonl", ROWS), tmp_path / "out/g.jsonl"
    expected = probekit.grade(source, out=tmp_path / "whole.jsonl").read_bytes()
    assert Command(["grade", source, "--out", out], out.parent, file_limit=3000).wait() == -signal.SIGXFSZ
    assert any(out.parent.glob(".*.partial"))
    graded, grade = [], journal.grade_traces
    monkeypatch.setattr(journal, "grade_traces", lambda traces, **how: graded.extend(traces) or grade(traces, **how))
    assert probekit.grade(source, out=out).read_bytes() == expected
    assert 0 < len(graded) < 30
    assert [each for each in out.parent.iterdir() if each.suffix != ".lock"] == [out]


@pytest.mark.parametrize("extra", [{"correct": True, "score": 0.9}, {"extracted_answer": "1", "score": 0.9}])
def test_scored_traces_are_not_replaced(tmp_path, extra):
    scored = write_jsonl(tmp_path / "scored.jsonl", [ROWS[0] | extra | {"score": None}, ROWS[1] | extra])
    before = scored.read_bytes()
    with pytest.raises(ProbekitError, match="new --out"):
        probekit.grade(write_jsonl(tmp_path / "t.jsonl", ROWS), out=scored)
    assert scored.read_bytes() == before


def test_a_runs_corrections_last_as_long_as_their_response_and_reference(tmp_path):
    out, grader = tmp_path / "g.jsonl", RuleGrader("exact")

    def grade(rows):
        complete(IncrementalGradeJob(write_jsonl(tmp_path / "t.jsonl", rows), out, grader))
        return [(row["correct"], row.get("mine")) for row in read_jsonl(out)]

    assert grade(ROWS[:2]) == [(False, None), (True, None)]
    write_jsonl(out, [row | {"correct": not row["correct"], "mine": 1} for row in read_jsonl(out)])
    assert grade([ROWS[1] | {"topic": "a"}, ROWS[2]]) == [(False, 1), (False, None)]
    assert grade([ROWS[0], ROWS[1] | {"aliases": ["one"]}]) == [(True, 1), (True, None)]
    grader = RuleGrader("math")
    assert grade(ROWS[:1]) == [(True, 1)]
    corrected = out.read_bytes()
    (tmp_path / ".g.jsonl.labels").unlink()
    assert grade(ROWS[:2]) == [(False, None), (True, None)]
    assert (tmp_path / ".g.earlier.jsonl").read_bytes() == corrected
    write_jsonl(out, [row | {"mine": 2} for row in read_jsonl(out)])
    assert grade(ROWS[:1]) == [(False, 2)]
    out.unlink()
    assert grade(ROWS[:1]) == [(False, None)]


@pytest.mark.parametrize(("closing", "label"), [(10, None), (1, True)])
def test_a_response_with_no_tag_is_unfinished_where_prompts_opened_the_thinking(tmp_path, closing, label):
    rows = [ROWS[1] | {"response": "Hm.</think>" * (n < closing) + "\\boxed{1}", "id": n} for n in range(20)]
    labels = [row["correct"] for row in read_jsonl(probekit.grade(rows, out=tmp_path / "g.jsonl"))]
    assert labels == [True] * closing + [label] * (20 - closing)


def test_scored_traces_can_be_graded_again_with_their_scores(tmp_path):
    source = write_jsonl(tmp_path / "scored.jsonl", [row | {"score": 0.9} for row in ROWS[:3]])
    for _ in range(2):
        assert [row["score"] for row in read_jsonl(probekit.grade(source, out=tmp_path / "g.jsonl"))] == [0.9] * 3
