"""`solve`, on a tiny model that thinks before it answers."""

import json
import re
import shutil
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest
from support.probes import with_head
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.cli.main import main
from probekit.data.memory import MemoryTable
from probekit.data.options import SetOptions
from probekit.inference.held_out import ProblemSet

pytestmark = pytest.mark.heavy
DEFAULTS = {"samples": 5, "view": 0, "dtype": "float32"}
AT_RISK = {"risk": 0.2, "strategy": "probe-weighted"}


@pytest.fixture
def solve(thinker, trained, picks, tmp_path, monkeypatch):
    problems = picks(range(140, 200))

    def call(out="out", problems=problems, draw=False, **options):
        with monkeypatch.context() as patch:
            if not draw:
                patch.setattr("probekit.reports.report.write_report", lambda *_: None)
            defaults = {"model": thinker, "probe": trained / "probe", **DEFAULTS}
            results = probekit.solve(problems, out=tmp_path / out, **defaults | options)
        return results, read_jsonl(tmp_path / out / "solutions.jsonl")

    return call


@pytest.fixture(scope="module")
def voted(thinker, trained, picks, tmp_path_factory):
    """The results of a plain vote, whose samples other tests take up."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("probekit.inference.solving.job.SolveJob.reported", False)
        options = {"model": thinker, "probe": trained / "probe", **DEFAULTS}
        return probekit.solve(picks(range(140, 200)), out=tmp_path_factory.mktemp("voted"), **options)


def test_strategies_are_measured_on_the_samples_in_the_file(solve, voted, tmp_path, capsys):
    results, solutions = voted, read_jsonl(shutil.copytree(voted.folder, tmp_path / "out") / "solutions.jsonl")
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


def test_earlier_results_stand_until_a_second_call_has_its_views(solve, voted, tmp_path, monkeypatch):
    out = shutil.copytree(voted.folder, tmp_path / "out")
    before = {name: (out / name).read_bytes() for name in ("results.json", "solutions.jsonl", "viewer.json")}
    monkeypatch.setattr("probekit.inference.solving.job.write_views", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        solve(strategy="best-of-n")
    assert {name: (out / name).read_bytes() for name in before} == before


@pytest.mark.parametrize("rule", ["abandon", "settle", "abstain"])
def test_a_rule_does_live_what_its_replay_said(solve, voted, tmp_path, rule):
    shutil.copytree(voted.folder, tmp_path / "replayed")
    replayed, _ = solve("replayed", **AT_RISK)
    live, solutions = solve("live", stop=rule, **AT_RISK)
    expected = next(each for each in replayed["rules"] if each["name"] == rule)
    assert live["rules"][0]["threshold"] == expected["threshold"] is not None
    for key in ("accuracy", "tokens", "coverage"):
        assert live["chosen"][key] == expected["measured"][key]
    assert (live["calibration_problems"], live["problems"]) == (30, 30)
    asked = {solution["problem_id"] for solution in solutions}
    drawn = [trace for path in (tmp_path / "live/samples").glob("*.jsonl") for trace in read_jsonl(path)]
    assert live["tokens"] == sum(len(trace["response_token_ids"]) for trace in drawn if trace["problem_id"] in asked)
    assert rule == "abstain" or live["tokens"] < 0.85 * replayed["tokens"]


def test_a_settled_majority_stands_beside_a_smaller_fixed_one(solve, voted, tmp_path):
    shutil.copytree(voted.folder, tmp_path / "out")
    results, solutions = solve(risk=0.3, draw=True)
    settle = next(each for each in results["rules"] if each["name"] == "settle")
    rival, count = settle["rival"], settle["rival"]["threshold"]
    assert count < 5 and rival["calibration"]["losses"] <= 0.3 * 30
    assert rival["measured"]["tokens"] == pytest.approx(
        sum(sample["tokens"] for each in solutions for sample in each["samples"][:count]) / 30
    )
    assert "fixed" in set(results.to_pandas("rules")["rule"])
    assert "is the rival of settle" in (tmp_path / "out/report.html").read_text()
    (live,) = solve(risk=0.3, stop="settle")[0]["rules"]
    assert live["measured"]["tokens"] == settle["measured"]["tokens"]
    assert (live["rival"]["threshold"], live["rival"]["measured"]) == (count, None)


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


def test_the_report_shows_the_trade_and_keeps_text_as_text(solve, voted, tmp_path):
    shutil.copytree(voted.folder, tmp_path / "out")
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


def prefixed(numbers, prefix, **columns):
    return [{"question": f"{prefix}Pick {number}", "answer": "1", **columns} for number in numbers]


def test_the_probes_training_problems_are_answered_and_in_no_figure(solve, picks):
    mixed, solutions = solve("mixed", picks(range(134, 152)), samples=2)
    new, _ = solve("new", picks(range(140, 152)), samples=2)
    assert [each["trained_on"] for each in solutions] == [True] * 6 + [False] * 12
    assert all(each["prediction"] for each in solutions[:6])
    assert (mixed["problems"], mixed["graded"], mixed["trained_on"]) == (18, 12, 6)
    assert (mixed["chosen"], mixed["comparison"]) == (new["chosen"], new["comparison"])
    seen, _ = solve("seen", picks(range(134, 136)), samples=1)
    assert (seen["answered"], seen["chosen"], seen["comparison"]) == (2, None, None)
    loop = {"strategy": "loop", "token_budget": 4, "samples": 1}
    looped, solutions = solve("loop", picks(range(138, 143)), **loop)
    assert {row["accuracy"]["problems"] for row in looped["loop"]["rows"]} == {3} and len(solutions) == 5


def test_what_cannot_be_measured_or_calibrated_is_refused_before_the_weights_load(solve, picks, no_weights):
    no_weights()
    seen, new, examples = picks(range(100, 140)), picks(range(140, 200)), "1 + 1 = 2\n2 + 2 = 4\n\n"
    with pytest.raises(ProbekitError, match=r"trained on all 40 .* nothing to measure"):
        solve(problems=seen, risk=0.2, calibration=new)
    with pytest.raises(ProbekitError, match="--ablations has nothing to measure"):
        solve(problems=seen, strategy="loop", ablations="no-monitor")
    rows = [{"question": f"Ann must pick {n} pens.", "answer": "1"} for n in range(30)]
    copies = [row | {"question": examples + row["question"]} for row in rows]
    for problems, calibration in ((new, prefixed(range(100, 140), examples)), (rows, copies), (copies, rows)):
        with pytest.raises(ProbekitError, match=r"^0 calibration problem"):
            solve(problems=problems, calibration=calibration, stop="settle", risk=0.2)
    with pytest.raises(ProbekitError, match=r"^1 calibration problem"):
        solve(problems=new, calibration=prefixed(range(200, 260), "", task_id=4), stop="settle", risk=0.2)


def test_the_halves_of_a_set_share_no_task():
    rows = [{"question": f"Pick {n}", "answer": "1", "task_id": n // 3} for n in range(60)]
    halves = ProblemSet(MemoryTable("problems", rows), SetOptions(), 0, None).halves()
    calibrating, asked = ([problem.extra["task_id"] for problem in half] for half in halves)
    assert (len(calibrating), len(asked), len({*calibrating, *asked})) == (10, 30, 20)


def test_another_prompt_needs_transfer_which_the_results_record(solve, trained, picks):
    options = {"problems": picks([150]), "samples": 1, "prompt_template": "Do {question}"}
    with pytest.raises(ProbekitError, match="--transfer"):
        solve(**options)
    results, _ = solve(**options, transfer=True, tolerance=0.1)
    assert (results["options"]["transfer"], results["options"]["tolerance"]) == (True, 0.1)
    assert "prompt" in " ".join(results["notes"])
    probe = probekit.load_probe(trained / "probe")
    stopping = replace(probe, sampling=[each | {"stop_at": ["}"]} for each in probe.sampling])
    with pytest.raises(ProbekitError, match="stop strings, which the loop's turns cannot have"):
        solve("loop", picks([150]), strategy="loop", probe=stopping)


def test_a_second_call_keeps_the_viewers_attributions_unless_their_steps_change(solve, picks, tmp_path, monkeypatch):
    def attributions(steps):
        solve(problems=picks([150]), samples=1, view=1, ig_steps=steps)
        return json.loads((tmp_path / "out/viewer.json").read_text())["traces"][0]["ig"]["attributions"]

    first = attributions(2)
    assert any(first) and attributions(3) != first
    monkeypatch.setattr("probekit.inference.solving.viewer.integrated_gradients", None)
    assert attributions(2) == first


def test_the_viewer_and_the_scores_are_never_those_of_other_references_or_another_probe(
    solve, trained, picks, tmp_path
):
    def view(answer):
        solve(problems=picks([150], answer), samples=1, temperature=0, view=1, ig_steps=2)
        (trace,) = json.loads((tmp_path / "out/viewer.json").read_text())["traces"]
        return trace["reference"], trace["right"]

    assert [view("1"), view("2")] == [("1", True), ("2", False)]
    probe = probekit.load_probe(trained / "probe")
    with pytest.raises(ProbekitError, match="sampled another way"):
        solve(problems=picks([150]), samples=1, temperature=0, probe=with_head(probe, centre=probe.head.centre + 1))
