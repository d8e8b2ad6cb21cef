import pytest
from support.tiny import read_jsonl

import probekit


@pytest.fixture
def said(tmp_path, capsys):
    def grade(*groups):
        rows = [row for count, row in groups for _ in range(count)]
        rows = [{"question": f"Q{n}?", "answer": "4"} | row for n, row in enumerate(rows)]
        probekit.grade(rows, out=tmp_path / "g.jsonl")
        return capsys.readouterr().err

    return grade


RIGHT, WRONG = {"response": "4"}, {"response": "5"}


@pytest.mark.parametrize(
    ("groups", "warning"),
    [
        ([(9, RIGHT)], "9 of 9 answers are right"),
        ([(40, WRONG), (1, RIGHT)], "40 of 41 answers are wrong"),
        ([(3, RIGHT), (3, WRONG), (4, RIGHT | {"finish_reason": "length"})], "4 of 10 traces were cut off"),
        ([(3, RIGHT), (3, WRONG), (4, RIGHT | {"answer": "n/a"})], "4 of 10 traces could not be judged"),
        ([(3, RIGHT), (3, WRONG), (4, {"response": "Hello."})], "4 of 10 traces have no final answer"),
        ([(4, RIGHT | {"correct": False}), (4, WRONG | {"correct": False})], "4 of the file's own 8 labels differ"),
    ],
)
def test_a_pattern_is_named_with_three_examples(said, groups, warning):
    (found,) = said(*groups).split("warning: ")[1:]
    assert found.startswith(warning)
    assert found.count(", against ") == 3


def test_a_sound_file_gets_no_warning_and_keeps_its_own_labels(said, tmp_path):
    text = said((5, RIGHT | {"is_correct": 1}), (5, WRONG | {"is_correct": 0}))
    assert "warning" not in text
    assert "question: 'question'; response: 'response'; reference: 'answer'; label: 'is_correct'" in text
    assert [row["source_correct"] for row in read_jsonl(tmp_path / "g.jsonl")] == [True] * 5 + [False] * 5
