"""The loop's control flow, with replies from a script."""

import random
from itertools import chain, cycle, repeat
from pathlib import Path
from shutil import copytree

import pytest
from support.probes import random_probe
from support.scripted import scripted
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.data.grading.rules import RuleGrader
from probekit.data.problems import Problem
from probekit.data.prompts import Templates
from probekit.data.traces import Trace
from probekit.inference.monitoring.observer import score_response
from probekit.inference.solving.voting import Sample, grouped
from probekit.models.model import Model
from probekit.papers.loop.comparison import _outcomes, checkers
from probekit.papers.loop.dialogue import LoopConfig, run_loop
from probekit.papers.loop.gate import ProbeGate
from probekit.probes.saved import save_probe

pytestmark = pytest.mark.heavy
PASS, FAIL, GAP = "Verdict: correct", "Step 2 is off.\nVerdict: error", "Verdict: gap"


def play(verdicts=(), answers=None, **rules):
    """The attempt, its roles by their initials, and its turns. Each reply costs 10 tokens."""
    solutions = (answer and f"\\boxed{{{answer}}}" for answer in answers or map(str, range(1, 99)))
    scripts = {"p": repeat("Difficulty: hard\n1. Count."), "v": iter(verdicts), "s": solutions, "c": solutions}
    dialogue, turns, reply = (
        run_loop(Problem("p", "How many?", "3"), LoopConfig(Templates(), **{"budget": 999} | rules)),
        [],
        None,
    )
    try:
        while turns.append(turn := dialogue.send(reply)) is None:
            reply = Trace(str(len(turns)), "p", "How many?", next(scripts[turn.role[0]]), response_token_ids=[0] * 10)
    except StopIteration as end:
        return end.value, "".join(turn.role[0] for turn in turns), turns


def test_five_passes_in_a_row_accept():
    attempt, roles, turns = play([PASS] * 4 + [GAP, FAIL] + [PASS] * 5)
    assert (roles, attempt.outcome, attempt.answer) == ("psvvvvvcvcvvvvv", "accepted", "3")
    assert (attempt.difficulty, attempt.tokens) == ("hard", 150)
    assert "1. Count." in turns[1].message
    assert all(text in turns[9].message for text in ("\\boxed{2}", "Step 2 is off.", "failed 2 check", "switch"))
    assert len({turn.role for turn in turns}) == len(turns)  # or each verification would be the same draw


def test_ten_failures_in_a_row_give_up_and_a_pass_starts_the_count_again():
    attempt, roles, _ = play([FAIL] * 9 + [PASS] + [FAIL] * 10)
    assert (roles, attempt.outcome, attempt.answer) == ("ps" + "vc" * 9 + "v" + "vc" * 9 + "v", "gave up", "19")


def test_an_unparsed_verdict_is_neither_a_pass_nor_a_failure():
    attempt, roles, _ = play([PASS, "Hmm."] * 4 + [PASS])
    assert (roles, attempt.outcome) == ("ps" + "v" * 9, "accepted")
    attempt, roles, _ = play(repeat("Hmm."))
    assert (roles, attempt.outcome, attempt.answer) == ("ps" + "v" * 10, "unreadable", "1")


def test_the_budget_ends_a_loop_that_never_settles():
    attempt, _, turns = play(cycle([PASS, FAIL]), budget=95)
    assert attempt.outcome == "out of tokens"
    assert [turn.limit for turn in turns] == list(range(95, 0, -10))


def test_a_solution_without_an_answer_is_not_verified_and_replaces_no_answer():
    attempt, roles, _ = play([FAIL], answers=chain(["7"], repeat("")), failures=3)
    assert (roles, attempt.outcome, attempt.answer) == ("psvcc", "gave up", "7")


def test_the_three_ablations():
    assert play(repeat(PASS), ablation="no-planning")[1] == "svvvvv"
    attempt, roles, turns = play(answers=["1", "2", *["2.0"] * 5], ablation="no-monitor")
    assert (roles, attempt.outcome) == ("ps" + "c" * 6, "accepted")
    assert "check" not in turns[-1].message
    assert play(ablation="no-monitor")[0].outcome == "gave up"
    message = play([FAIL] + [PASS] * 5, ablation="no-strategy")[2][3].message
    assert "Step 2 is off." in message and "switch" not in message


def test_a_trusted_solution_is_not_verified():
    attempt, roles, _ = play(repeat(FAIL), trusts=lambda _, solution: "3" in solution.response)
    assert (roles, attempt.outcome, attempt.answer) == ("psvcvc", "trusted", "3")


def careless(prompt):
    """It answers 1 to everything until a check tells it otherwise."""
    if "Size up" in prompt:
        return "Difficulty: easy"
    if "Check the solution" in prompt:
        return PASS if ("odd" in prompt) == ("boxed{1}" in prompt) else FAIL
    return "So \\boxed{2}" if "A check of" in prompt else "It must be, I should think, \\boxed{1}"


@pytest.fixture
def solve(model, tmp_path):
    rows = [{"question": f"Is {n} {'odd' if n % 2 else 'even'}?", "answer": 2 - n % 2} for n in range(12)]
    path = write_jsonl(tmp_path / "set.jsonl", rows)
    with scripted(careless) as server:
        defaults = {"model": model, "out": tmp_path / "out", "strategy": "loop", "server": server.url}
        yield server, lambda **options: probekit.solve(path, **defaults | options)


def test_the_loop_beside_its_ablations_and_plain_sampling(solve, tmp_path, no_weights):
    no_weights()
    server, call = solve
    results = call(ablations=["no-monitor"], samples=7)
    rows = {row["name"]: row for row in results["loop"]["rows"]}
    one = rows["pass@1"]["tokens"]["value"]
    count = f"{rows['loop']['tokens']['value'] / one:.1f}"
    assert {name: row["accuracy"]["value"] for name, row in rows.items()} == {"loop": 1} | dict.fromkeys(
        [
            "loop, no-monitor",
            "pass@1",
            "majority of 7",
            "pass@7 (oracle)",
            f"majority of {count}, at the exact cost of the loop",
        ],
        0.5,
    )
    assert rows["majority of 7"]["tokens"]["value"] == 7 * one
    assert results["loop"]["rows"][-1]["tokens"]["value"] == pytest.approx(results["chosen"]["tokens"])
    assert rows["pass@1"]["difference"]["value"] == -0.5
    assert results["loop"]["variants"]["loop"]["verdicts"] == {"correct": 60, "error": 6}
    solutions = read_jsonl(tmp_path / "out/solutions.jsonl")
    replies = {reply["id"]: reply for reply in read_jsonl(tmp_path / "out/samples/replies.jsonl")}
    assert [each["prediction"] for each in solutions] == ["2", "1"] * 6
    assert replies[solutions[0]["variants"]["loop"]["steps"][2]["reply"]]["response"] == FAIL
    asked = len(server.prompts)
    assert call(ablations=["no-monitor"], samples=7) == results
    assert len(server.prompts) == asked == len(replies)
    assert "pass@7 (oracle)" in (tmp_path / "out/report.html").read_text()


def test_more_samples_are_drawn_if_equal_tokens_need_them(solve):
    rows = solve[1](samples=1)["loop"]["rows"]
    loop, single, matched = (rows[place]["tokens"]["value"] for place in (0, 1, -1))
    assert matched == pytest.approx(loop) and matched > single


def test_a_probe_saves_the_verification_of_what_it_trusts(solve, model, tmp_path):
    save_probe(random_probe(Model(model, dtype="float32")), tmp_path / "probe")
    options = {"probe": tmp_path / "probe", "samples": 1, "dtype": "float32"}
    solve[1](trust=1e-9, **options)
    solutions = read_jsonl(tmp_path / "out/solutions.jsonl")
    assert {(each["outcome"], len(each["variants"]["loop with the probe"]["steps"])) for each in solutions} == {
        ("trusted", 2)
    }
    plain = [each for each in read_jsonl(tmp_path / "out/samples/replies.jsonl") if each["role"] == "solution"]
    path = write_jsonl(tmp_path / "t.jsonl", [each for each in plain if each["sample"] == 0])
    offline = read_jsonl(probekit.score(path, model=model, probe=tmp_path / "probe", out=path, dtype="float32"))
    scores = {each["problem_id"]: each["score"] for each in offline}
    assert {each["problem_id"]: each["score"] for each in solutions} == pytest.approx(scores, abs=1e-4)
    never = solve[1](trust=1, **options)["loop"]["variants"]
    assert never["loop with the probe"] == never["loop"]


def test_a_second_run_scores_only_what_another_probe_or_dtype_changes(solve, model, tmp_path, monkeypatch):
    scored = []
    monkeypatch.setattr(
        "probekit.papers.loop.gate.score_response", lambda *args: scored.append(args) or score_response(*args)
    )

    def run(**options):
        scored.clear()
        solve[1](**{"probe": tmp_path / "probe", "samples": 1, "dtype": "float32", "trust": 1} | options)
        return len(scored), [each["score"] for each in read_jsonl(tmp_path / "out/solutions.jsonl")]

    save_probe(random_probe(Model(model, dtype="float32")), tmp_path / "probe")
    count, scores = run()
    assert count == 18 and run() == (0, scores)  # 12 solutions and 6 corrections
    assert run(dtype="bfloat16", transfer=True)[0] == count
    save_probe(random_probe(Model(model, dtype="float32"), layer=0), tmp_path / "probe")
    again, others = run()
    assert again == count and others != scores


@pytest.mark.parametrize(
    "right, wrong, gate, outcomes",
    [
        (0.35, 0.25, (0.3, 0, 30), {"trusted": 12}),  # though no score comes near the default
        (0.25, 0.35, (None, 15, 30), {"accepted": 12}),  # a right correction comes too late to be the trusted one
    ],
)
def test_a_risk_calibrates_the_gate_on_other_problems(
    solve, model, tmp_path, monkeypatch, right, wrong, gate, outcomes
):
    save_probe(random_probe(Model(model, dtype="float32")), tmp_path / "probe")
    monkeypatch.setattr(ProbeGate, "_score", lambda _, p, s: right if f"{{{p.answer}}}" in s.response else wrong)
    rows = [{"question": f"Is {n} {'odd' if n % 2 else 'even'}?", "answer": 2 - n % 2} for n in range(6, 42)]
    options = {"probe": tmp_path / "probe", "samples": 1, "dtype": "float32", "risk": 0.2}
    with pytest.raises(ProbekitError, match=r"6 calibration problem.*the loop's gate needs at least 22"):
        solve[1](**options)
    assert not solve[0].prompts
    results = solve[1](calibration=write_jsonl(tmp_path / "other.jsonl", rows), **options)
    assert tuple(results["loop"]["gate"][key] for key in ("value", "losses", "trials")) == gate
    assert results["loop"]["variants"]["loop with the probe"]["outcomes"] == outcomes
    assert (results["graded"], results["chosen"]["accuracy"]) == (12, 1)
    page = (tmp_path / "out/report.html").read_text()
    assert ("scores 0.3 or more" in page, "every solution is verified" in page) == (bool(gate[0]), not gate[0])


def test_a_local_model_that_answers_nothing_still_gets_a_report(solve, tmp_path):
    results = solve[1](server=None, max_new_tokens=4, token_budget=10, samples=1, limit=3)
    assert (results["tokens"], results["loop"]["variants"]["loop"]["outcomes"]) == (30, {"out of tokens": 3})
    assert "Nothing could be scored" in (tmp_path / "out/report.html").read_text()


def test_options_that_do_not_fit_the_loop(solve):
    with pytest.raises(ProbekitError, match="Drop --stop"):
        solve[1](risk=0.1, stop="settle")
    with pytest.raises(ProbekitError, match="Give --probe"):
        solve[1](risk=0.1)
    with pytest.raises(ProbekitError, match="need --strategy loop"):
        solve[1](strategy="majority", ablations="no-monitor")


def test_the_frozen_results_still_give_a_report(tmp_path):
    folder = copytree(Path(__file__).parents[1] / "frozen/loop-v1", tmp_path / "loop")
    assert "The loop answered 2 of 2" in probekit.report(folder).read_text()


def driven(problem, config, reply_to):
    dialogue, reply = run_loop(problem, config), None
    try:
        while True:
            turn = dialogue.send(reply)
            reply = Trace(problem.problem_id + turn.role, problem.problem_id, "?", answer="3", **reply_to(turn))
    except StopIteration as end:
        return end.value


def test_a_verifier_that_tosses_a_coin_has_a_recall_of_a_half():
    """The loop stops at its first pass, so a mean within each problem would give 0.69."""
    coin, config = random.Random(0), LoopConfig(Templates(), 999, passes=1, ablation="no-planning")

    def reply_to(turn):
        return {"response": coin.choice([PASS, FAIL]) if "verifier" in turn.role else "\\boxed{3}"}

    attempts = [driven(Problem(str(n), "?", "3"), config, reply_to) for n in range(300)]
    low, high = checkers(attempts, None, RuleGrader(), 0)[0]["recall"]["ci"]
    assert 0.42 < low < 0.5 < high < 0.58


def test_a_forced_guess_that_the_budget_cut_short_does_not_replace_an_answer():
    replies = {"s": {"response": "\\boxed{3}"}, "v": {"response": FAIL}}
    replies["c"] = {"response": "\\boxed{1}", "extra": {"forced": ["answer"], "was_cut_off": True}}
    for budget, answer in ((21, "3"), (31, "1")):
        config = LoopConfig(Templates(), budget, ablation="no-planning")
        attempt = driven(
            Problem("p", "?", "3"), config, lambda t: replies[t.role[0]] | {"response_token_ids": [0] * 10}
        )
        assert (attempt.answer, attempt.outcome) == (answer, "out of tokens")


def test_a_part_of_a_sample_is_a_mix_of_the_votes_on_either_side():
    wrong, right = Sample("1", None, False, 10), Sample("3", None, True, 30)
    drawn = [grouped([wrong, right, right]), grouped([right, right, wrong])]
    assert _outcomes(drawn, 1.25, oracle=True).tolist() == [[0.25, 17.5], [1, 37.5]]
