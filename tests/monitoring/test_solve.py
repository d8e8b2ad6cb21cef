"""`solve`, on a tiny model that thinks before it answers."""

import json
import re
from collections import Counter

import pytest
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.cli.main import main

pytestmark = pytest.mark.heavy


@pytest.fixture
def solve(thinker, trained, picks, tmp_path, monkeypatch):
    problems = picks(range(140, 200))

    def call(out="out", problems=problems, draw=False, **options):
        with monkeypatch.context() as patch:
            if not draw:
                patch.setattr("probekit.reporting.report.write_report", lambda *_: None)
            defaults = {"model": thinker, "probe": trained / "probe", "samples": 5, "view": 0, "dtype": "float32"}
            results = probekit.solve(problems, out=tmp_path / out, **defaults | options)
        return results, read_jsonl(tmp_path / out / "solutions.jsonl")

    return call


def test_strategies_are_measured_on_the_samples_in_the_file(solve, tmp_path, capsys):
    results, solutions = solve()
    traces = read_jsonl(tmp_path / "out/samples/problems.jsonl")
    responses = [[trace["response"] for trace in traces[start : start + 5]] for start in range(0, 300, 5)]
    answers = [[text[-2] for text in each if re.search(r"</think>.*\\boxed\{\d\}$", text, re.S)] for each in responses]
    majority = [Counter(each).most_common(1)[0][0] for each in answers]
    assert [solution["prediction"] for solution in solutions] == majority
    assert results["tokens"] == sum(len(trace["response_token_ids"]) for trace in traces)
    accuracy = {each["name"]: each["points"][-1]["accuracy"] for each in results["comparison"]["strategies"]}
    assert accuracy["majority"] == results["chosen"]["accuracy"] == pytest.approx(majority.count("1") / 60)
    graded = read_jsonl(probekit.grade(tmp_path / "out/samples/problems.jsonl", out=tmp_path / "graded.jsonl"))
    assert accuracy["pass@1"] == pytest.approx(sum(trace["correct"] is True for trace in graded) / 300)
    assert accuracy["majority"] + 0.1 < accuracy["probe-weighted"] <= accuracy["pass@N"]

    capsys.readouterr()
    assert solve(strategy="best-of-n")[0]["chosen"]["accuracy"] == accuracy["best-of-n"]
    assert "already holds these 300 traces" in capsys.readouterr().err


@pytest.mark.parametrize("rule", ["abandon", "settle", "abstain"])
def test_a_rule_does_live_what_its_replay_said(solve, tmp_path, rule):
    options = {"risk": 0.2, "strategy": "probe-weighted"}
    replayed, _ = solve("replayed", **options)
    live, solutions = solve("live", stop=rule, **options)
    expected = next(each for each in replayed["rules"] if each["name"] == rule)
    assert live["rules"][0]["threshold"] == expected["threshold"] is not None
    for key in ("accuracy", "tokens", "coverage"):
        assert live["chosen"][key] == expected["measured"][key]
    assert (live["calibration_problems"], live["problems"]) == (30, 30)
    asked = {solution["problem_id"] for solution in solutions}
    drawn = [trace for path in (tmp_path / "live/samples").glob("*.jsonl") for trace in read_jsonl(path)]
    assert live["tokens"] == sum(len(trace["response_token_ids"]) for trace in drawn if trace["problem_id"] in asked)
    assert rule == "abstain" or live["tokens"] < 0.85 * replayed["tokens"]


def test_thinking_is_closed_once_the_probe_is_sure(solve, thinker, trained, picks, tmp_path):
    full, _ = solve("full")
    results, _ = solve(stop="think", risk=0.2, calibration=picks(range(130, 230)))
    assert results["calibration_problems"] == 30  # 10 trained the probe, and 60 are asked
    assert results["tokens"] < 0.85 * full["tokens"]
    assert results["chosen"]["accuracy"] >= full["chosen"]["accuracy"] - 0.2
    (path,) = (tmp_path / "out/samples").glob("problems-think-*.jsonl")
    closed = [trace for trace in read_jsonl(path) if "thinking_closed_at" in trace]
    scored = probekit.score(
        write_jsonl(tmp_path / "c.jsonl", closed), model=thinker, probe=trained / "probe", out=tmp_path / "s.jsonl"
    )
    assert len(closed) > 100
    assert all("\n</think>\n\n" in trace["response"] and "pq" not in trace["response"] for trace in closed)
    assert [t["score"] for t in closed] == pytest.approx([t["score"] for t in read_jsonl(scored)], abs=1e-3)


def test_an_unsupported_risk_is_said_and_not_vouched_for(solve, picks, no_weights):
    results, solutions = solve(problems=picks(range(140, 200), answer="3"), stop="abstain", risk=0.2)
    assert "cannot support a risk of 0.2" in results["notes"][0]
    assert {solution["prediction"] for solution in solutions} == {None}
    no_weights()
    with pytest.raises(ProbekitError, match=r"30 calibration problem.* needs at least 230"):
        solve("other", stop="abandon", risk=0.01)
    with pytest.raises(ProbekitError, match="0 calibration problem"):
        solve("other", problems=picks(range(100, 140)), stop="settle", risk=0.3)


def test_cut_off_samples_are_failures(solve):
    results, solutions = solve(max_new_tokens=10, limit=4, draw=True, view=1, ig_steps=2)
    assert (results["chosen"]["accuracy"], results["answered"], solutions[0]["correct"]) == (0, 0, False)


def test_without_a_probe_or_references(thinker, picks, tmp_path, capsys):
    arguments = [picks(range(140, 143), None), "--model", thinker, "--out", str(tmp_path / "o"), "--view", "0"]
    arguments += ["--prompt-template", "{question}", "--max-new-tokens", "48"]
    assert main(["solve", *arguments, "--strategy", "confidence-filtered"]) == 0
    assert "answered 3 of 3 problems" in capsys.readouterr().out
    assert json.loads((tmp_path / "o/results.json").read_text())["chosen"] is None
    assert read_jsonl(tmp_path / "o/solutions.jsonl")[0]["correct"] is None
    assert main(["solve", *arguments, "--strategy", "best-of-n"]) == 2


def test_the_report_shows_the_trade_and_keeps_text_as_text(solve, tmp_path):
    rows = [{"question": f"Pick {number}", "answer": "1"} for number in range(140, 200)]
    problems = write_jsonl(tmp_path / "<i>.jsonl", [{"question": "<script>", "answer": "<b>"}, *rows])
    solve(problems=problems, risk=0.2, draw=True, view=2, ig_steps=4)
    page = (tmp_path / "out/report.html").read_text()
    assert all(text in page for text in ("pass@N (oracle)", "does not carry to other", "Right: answer 1", "&lt;think"))
    assert not any(tag in page for tag in ("<i>", "<b>", "<think")) and page.count("<script") == 1  # its own
    assert {path.stem for path in (tmp_path / "out/figures").iterdir()} == {"accuracy_by_tokens", "risk_by_coverage"}
    for view in json.loads((tmp_path / "out/viewer.json").read_text())["traces"]:
        assert len(view["texts"]) - view["prompt_tokens"] == len(view["scores"]) == len(view["confidences"])
        assert view["ig"]["reason"] is None
        assert any(view["ig"]["attributions"][view["prompt_tokens"] :])
