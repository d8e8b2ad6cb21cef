import pytest
from support import sweeps


def test_a_sweep_is_skipped_only_after_it_passed_with_the_same_inputs(tmp_path, monkeypatch):
    monkeypatch.setattr(sweeps, "ROOT", tmp_path)

    def outcome(source, passes=True):
        (tmp_path / "code.py").write_text(source)
        try:
            with sweeps.unless_passed(tmp_path / "swept.txt", ["*.py"], ["torch"]):
                assert passes
        except pytest.skip.Exception:
            return "skipped"
        except AssertionError:
            return "failed"
        return "passed"

    outcomes = [outcome("a", passes=False), outcome("a"), outcome("a"), outcome("b", passes=False), outcome("b")]
    assert outcomes == ["failed", "passed", "skipped", "failed", "passed"]
