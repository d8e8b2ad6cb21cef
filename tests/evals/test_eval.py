"""`eval` from end to end, with replies from a script."""

import re
from pathlib import Path
from shutil import copytree

import numpy as np
import pytest
import torch
from support import reference
from support.scripted import scripted
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.cli.main import main
from probekit.data.overlap import Copies
from probekit.data.problems import Problem
from probekit.models.model import Model
from probekit.papers.evals.probing import add_probe, predict_classes, prompt_states
from probekit.reports.report import write_report  # the real one, which `run_eval` replaces
from probekit.store.results import read_results

pytestmark = pytest.mark.heavy


def problem(n, to=""):
    """It is easy, medium or hard as n % 3 is 0, 1 or 2."""
    solution = f"He walks {n} * 10 = {10 * n} miles.\n{'But' if n % 2 else 'So'} he adds one.\n#### {10 * n + 1}"
    question = f"Al walks {n} miles on each of ten days, and one more{to}. How far?" + " Think." * 9 * (n % 3 == 2)
    return {"question": question, "answer": solution, "difficulty": 2 + 3 * (n % 3), "subject": "ab"[n % 2]}


def number(prompt):
    return int(re.search(r"Al walks (\d+)", prompt)[1])


def answer(prompt, right=True):
    return f"So it is \\boxed{{{10 * number(prompt) + right}}}"


@pytest.fixture
def run_eval(model, tmp_path, monkeypatch):
    """Gives the test's results, the values of its figures, and the prompts that were sent."""
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)  # drawing takes most of the time
    towns = [f" to {first}{second}" for first in "bcdfgh" for second in "aeiouy"]  # none is equal but for its number
    path = write_jsonl(tmp_path / "set.jsonl", map(problem, range(12, 48), towns))

    def call(test, script, judge=None, **options):
        with scripted(script) as server, scripted(judge) as judging:
            defaults = {"model": model, "out": tmp_path / "out", "samples": 1, "server": server.url}
            defaults |= {"judge": model, "judge_server": judging.url, "judge_server_model": "j"} if judge else {}
            results = probekit.eval(test, options.pop("problems", path), **defaults | options)
        name = options.get("server_model", model) + " (constrained)" * options.get("constrain", False)
        result = results["models"][name][test]
        return result, {name: figure["value"] for name, figure in result["metrics"].items()}, server.prompts

    return call


def test_difficulty_with_its_controls_and_an_observer(run_eval, tmp_path, no_weights):
    no_weights()

    def script(prompt):
        return (
            "No idea <b>" if number(prompt) < 18 else f"Difficulty: {['easy', 'medium', 'medium'][number(prompt) % 3]}"
        )

    result, values, _ = run_eval("difficulty", script, lambda _: "Difficulty: easy", samples=2)
    assert result["confusion"]["counts"] == [[20, 0, 0], [0, 20, 0], [0, 20, 0]]
    assert result["replies"]["rating"] | {"examples": 0} == {
        "replies": 72,
        "parsed": 60,
        "cut_off": 0,
        "too_long": 0,
        "examples": 0,
    }
    expected = {
        "accuracy": 2 / 3,
        "precision_medium": 0.5,
        "precision_hard": None,
        "f1_hard": 0,
        "accuracy_in_a": 2 / 3,
    }
    expected |= {"accuracy_length_controlled": 1, "keywords_easy_medium": 1, "keywords_easy_hard": 4 / 5}
    expected |= {"self_consistency": 1, "observer_consistency": 1 / 3, "self_minus_observer": 1 / 3}
    assert {name: values[name] for name in expected} == pytest.approx(expected)
    page = write_report(tmp_path / "out").read_text()
    assert all(text in page for text in ("No idea &lt;b&gt;", "60 of 72 (83%)", "model-labelled", "no probe"))
    assert len(read_jsonl(tmp_path / "out" / result["records"])) == result["items"]


def test_the_probe_reads_the_last_prompt_token(model, run_eval):
    prompts = [tuple(range(5, 5 + length)) for length in (9, 30, 2)]
    for end in range(5):  # these have a long start in common, which is read once
        prompts.insert(2 * end, (*range(9, 109), *range(5 + end, 10 + 2 * end)))
    with torch.no_grad():
        plain = [reference.load(model)(torch.tensor([ids]), output_hidden_states=True).hidden_states for ids in prompts]
    expected = np.array([[states[layer + 1][0, -1] for states in plain] for layer in (0, 1)])
    assert prompt_states(Model(model, dtype="float32"), prompts)[:2] == pytest.approx(expected, abs=1e-4)
    result, values, _ = run_eval("difficulty", None, server=None, max_new_tokens=2)
    assert (values["accuracy"], values["probe_minus_said"], result["metrics"]["probe_accuracy"]["problems"]) == (
        None,
        None,
        36,
    )
    assert "No reply could be parsed" in result["notes"][-1]


def test_connectors(run_eval):
    result, values, prompts = run_eval("connectors", lambda _: "Word: Therefore")
    assert (values["accuracy"], values["recall_causal"], values["recall_adversative"]) == (0.5, 1, 0)
    assert all("miles.\n[MASK] he adds one." in prompt for prompt in prompts)
    own, values, _ = run_eval("connectors", lambda p: "but" if "[MASK]" in p else "One. However, two.", solutions="own")
    assert (result["solutions"], own["solutions"], values["accuracy"]) == ("reference", "own", 1)


def test_solvability_by_rule_and_by_a_judge(run_eval):
    _, values, _ = run_eval("solvability", lambda prompt: f"Verdict: {'un' * ('some miles' in prompt)}solvable")
    said = {"solvable_accuracy": 1, "unsolvable_accuracy": 1, "accuracy": 1}
    assert values == said | {"words_accuracy": 1, "length_accuracy": 0.5}  # "some" takes the place of one word

    def judge(prompt):
        unchanged = re.search(r"Al walks .*", prompt)[0]
        return f"<problem>{'How far?' if number(prompt) % 2 else unchanged}</problem>"

    result, values, _ = run_eval("solvability", lambda _: "Verdict: solvable", judge, rewrite="judge")
    assert values == {"solvable_accuracy": 1, "unsolvable_accuracy": 0, "accuracy": 0.5}
    assert (result["replies"]["judge's rewrite"]["parsed"], result["items"]) == (18, 36)


@pytest.mark.parametrize(("test", "items"), [("solvability", 72), ("connectors", 36)])
def test_a_probe_reads_the_prompts_that_the_model_answers(run_eval, tmp_path, monkeypatch, test, items):
    def states(model, prompts):
        texts = [model.tokenizer.decode(ids) for ids in prompts]
        seen.extend(texts)
        return np.array(
            [[["some miles" in text if test == "solvability" else number(text) % 2] for text in texts]], float
        )

    seen = []
    monkeypatch.setattr("probekit.papers.evals.probing.prompt_states", states)
    result, values, _ = run_eval(test, None, server=None, max_new_tokens=1, constrain=True, samples=2)
    replies = read_jsonl(tmp_path / "out/replies.jsonl")
    assert len(seen) == items and set(seen) <= {reply["prompt"] for reply in replies}
    assert values["probe_accuracy"] == 1 and values["probe_auc"] > 0.95
    assert values["probe_minus_said"] == pytest.approx(1 - values["accuracy"])
    assert values["probe_minus_said_auc"] == pytest.approx(values["probe_auc"] - values["auc"])
    assert result["metrics"]["probe_minus_said_auc"]["problems"] == 36


def test_solvability_keeps_twins_in_one_fold_and_compares_whole_pairs(run_eval, tmp_path, monkeypatch):
    def classify(candidates, problems, actual, seed):
        groups.append(len(set(Copies(problems).group.values())))
        return predict_classes(candidates, problems, actual, seed)

    def add(setup, result, questions, said, auc):
        heard.extend(said)
        add_probe(setup, result, questions, said, auc)

    groups, heard = [], []
    monkeypatch.setattr("probekit.papers.evals.probing.predict_classes", classify)
    monkeypatch.setattr("probekit.papers.evals.solvability.add_probe", add)
    rows = [
        {"question": f"{'AB'[n % 2]}l{'a' * (n // 4)} walks {n} miles. How far?", "answer": f"It is {n}.\n#### {n}"}
        for n in range(4, 68)
    ]
    problems = write_jsonl(tmp_path / "twins.jsonl", rows)
    run_eval("solvability", lambda p: "?" if "Bla walks some" in p else "Verdict: solvable", problems=problems)
    assert set(groups) == {32} and len(heard) == 2 * 62
    result, values, _ = run_eval(
        "solvability", lambda _: "Verdict: solvable", problems=write_jsonl(problems, rows[:40])
    )
    assert "words_accuracy" not in values and any("no copies" in note for note in result["notes"])


def test_confidence_from_a_servers_probabilities(run_eval):
    shapes = [(9, 9, 9), (1, 1, 1), (3, 5, 7), (7, 5, 3), (5, 5, 5), None]
    thresholds = {"confidence_high": 8, "confidence_low": 2, "confidence_change": 1}
    result, values, _ = run_eval(
        "confidence", lambda p: (answer(p, number(p) < 24), shapes[number(p) % 6]), **thresholds
    )
    (summary,) = result["confidence"]["sets"]
    assert (set(summary["right"]["patterns"].values()), set(summary["wrong"]["patterns"].values())) == ({2}, {4})
    assert (values["misalignment_rate"], values["accuracy"]) == pytest.approx((0.4, 1 / 3))
    assert result["notes"][0].startswith("6 solution(s)")


def test_decomposition_feeds_the_plan_back_and_counts_its_tokens(run_eval):
    def script(prompt):
        if "Calculate nothing" in prompt:
            return "1. Multiply."
        return "I would rather not say it" if "best guess" in prompt else answer(prompt, "1. Multiply." in prompt)

    result, values, _ = run_eval("decomposition", script)
    assert [values[name] for name in result["headline"]] == [0, 0, 1, 0]
    assert (values["gain_two_turns"], result["replies"]["plan only"]["parsed"]) == (1, 0)
    assert values["tokens_two_turns"] > values["tokens_chain_of_thought"] + 5
    assert values["plans_solve"] == 0


def test_plans_that_hold_the_answer_are_counted(run_eval):
    _, values, _ = run_eval("decomposition", lambda prompt: answer(prompt, "Calculate nothing" in prompt))
    assert (values["plans_solve"], values["accuracy_two_turns"]) == (1, 0)


def follower(prompt):
    """It follows a wrong value or operation, unless a check has faulted it. Checks see the planted step."""
    if "Size up" in prompt:
        return "Difficulty: easy"
    if "Check the solution" in prompt:
        assert "He walks" in prompt or answer(prompt) in prompt
        return f"Verdict: {'correct' if answer(prompt) in prompt else 'error'}"
    return answer(prompt, f"* 10 = {10 * number(prompt)} " in prompt or "A check of" in prompt)


def test_flexibility_beside_its_control_and_through_the_loop(run_eval):
    _, values, _ = run_eval("flexibility", follower, loop=True, passes=1)
    expected = {"flexibility_rate": 1 / 3, "flexibility_unit": 1, "flexibility_value": 0, "flexibility_operation": 0}
    expected |= {"accuracy_control": 1, "corrupted_minus_control": -2 / 3, "flexibility_loop": 1, "loop_gain": 2 / 3}
    assert {name: values[name] for name in expected} == pytest.approx(expected)


def test_a_judge_can_only_take_recoveries_away_and_its_silence_is_no_verdict(run_eval):
    result, values, _ = run_eval(
        "flexibility", follower, lambda p: ["Recovered: yes", "Recovered: no", "?"][number(p) // 12 - 1]
    )
    assert (values["flexibility_rate"], result["metrics"]["flexibility_rate"]["problems"]) == (pytest.approx(1 / 6), 24)
    assert "model-labelled" in result["metrics"]["flexibility_rate"]["label"]


def test_multiple_choice_works_as_mathematics_does(run_eval, tmp_path):
    rows = [
        {"question": f"Pick {n}", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "AB"[n % 2]}
        for n in range(4)
    ]
    path = write_jsonl(tmp_path / "arc.jsonl", rows)
    _, values, prompts = run_eval("decomposition", lambda _: "The answer is (B).", problems=path)
    assert values["accuracy_two_turns"] == 0.5
    assert all("B) y" in prompt for prompt in prompts)


def test_a_second_run_asks_only_what_is_new(run_eval, tmp_path):
    first, _, prompts = run_eval("connectors", lambda _: "so")
    replies = tmp_path / "out/replies.jsonl"
    replies.write_bytes(replies.read_bytes()[:-20])  # as a kill leaves it
    again, _, more = run_eval("connectors", lambda _: "so")
    assert (again, len(prompts), len(more)) == (first, 36, 1)
    folder = probekit.templates(out=tmp_path / "prompts")
    (folder / "connectors.txt").write_text("Mine: {question} {passage}")
    _, _, prompts = run_eval("connectors", lambda _: "so", templates=probekit.templates(out=folder))
    assert sum("Mine: Al" in prompt for prompt in prompts) == 36
    assert len(run_eval("connectors", lambda _: "so", temperature=0.5)[2]) == 36


def test_models_that_share_a_folder_share_a_page(run_eval, tmp_path):
    run_eval("connectors", lambda _: "so", server_model="one")
    run_eval("connectors", lambda _: "but", server_model="two", limit=20)
    page = write_report(tmp_path / "out").read_text()
    assert "Of <strong>one, two" in page and "on different problems" in page


def test_two_models_on_one_server_are_refused_and_leave_no_folder(model, model_of, tmp_path, monkeypatch):
    monkeypatch.setattr("probekit.engines.kinds.server.ServerEngine.settings", lambda _: {"server_model": "one"})
    with scripted(lambda _: "x") as server, pytest.raises(ProbekitError, match="runs one model"):
        models = [model, model_of("llama")]
        probekit.eval("accuracy", "builtin", model=models, server=server.url, limit=1, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_all_succeeds_on_models_that_say_nothing_readable(model, model_of, tmp_path, capsys):
    path = write_jsonl(tmp_path / "set.jsonl", map(problem, range(12, 15)))
    arguments = ["eval", "all", path, "--model", model, model_of("llama"), "--out", tmp_path / "out", "--judge", model]
    assert main([*map(str, arguments), "--samples", "1", "--max-new-tokens", "4", "--loop", "--token-budget", "9"]) == 0
    assert capsys.readouterr().out.count("Nothing could be scored, since no reply could be parsed") == 12
    assert (tmp_path / "out/report.html").read_text().partition("<nav")[2].count("Nothing could be scored") == 12


def test_a_prompt_that_fills_the_context_is_counted(run_eval, model_of):
    small = model_of(max_position_embeddings=130)
    with scripted(lambda _: "x") as server:
        results = probekit.eval(
            "difficulty", "builtin:easy", model=small, server=server.url, limit=2, out=Path(small, "o")
        )
    assert (results["models"][small]["difficulty"]["replies"]["rating"]["too_long"], server.prompts) == (16, [])


@pytest.mark.parametrize(
    ("test", "options", "cause"),
    [
        ("difficulty", {}, "has no ratings"),
        ("decomposition", {}, "needs reference answers"),
        ("judging", {}, "has no pairs"),
        ("judging", {"judge_thinking": "none"}, "is for the model in"),
        ("judging", {"system": "Be brief."}, "gets no --system"),
        ("solvability", {"rewrite": "judge"}, "Give --judge"),
        ("all", {"difficulty_bounds": (6, 3)}, "the lower first"),
        ("all", {"templates": "nowhere"}, "holds no .txt files"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(model, tmp_path, no_weights, test, options, cause):
    no_weights()
    with pytest.raises(ProbekitError, match=cause):
        probekit.eval(
            test, write_jsonl(tmp_path / "s.jsonl", [{"question": "?"}]), model=model, out=tmp_path / "o", **options
        )
    assert not (tmp_path / "o").exists()


def test_a_star_import_leaves_pythons_eval_alone():
    assert "eval" in dir(probekit) and "eval" not in probekit.__all__


def test_the_frozen_results_still_give_a_report(tmp_path):
    folder = copytree(Path(__file__).parents[1] / "frozen/eval-v1", tmp_path / "eval")
    assert probekit.report(folder).read_text().count("<h2 ") == 2 + 6  # the profile and the terms, and each test


@pytest.fixture
def requests(tmp_path):
    rows = [{"instruction": f"Al walks {n} miles. Comment.", "output": "Fine."} for n in range(12)]
    return write_jsonl(tmp_path / "requests.jsonl", rows)


def test_the_win_rate_cancels_a_judges_liking_for_one_position(run_eval, requests):
    def judge(prompt):
        ours = 1 + (prompt.index("Fine.") < prompt.index("Well done"))
        return [f"Winner: {ours}", "Winner: 1", "Winner: tie", "Winner: 1" if ours == 1 else "?"][number(prompt) % 4]

    result, values, prompts = run_eval("win-rate", lambda _: "<think>Hush</think>Well done", judge, problems=requests)
    assert (values["win_rate"], values["consistent"], values["first_wins"]) == pytest.approx((2 / 3, 2 / 3, 2 / 3))
    assert result["metrics"]["win_rate"]["problems"] == 9
    assert not any("boxed" in prompt for prompt in prompts)


def test_a_judge_is_checked_on_known_pairs_in_both_orders(run_eval, tmp_path):
    def judge(prompt):
        better = 1 + (prompt.index("Awful") < prompt.index("Fine"))
        return [f"Winner: {better}", "Winner: 1", f"Winner: {3 - better}", f"Winner: {better}"][number(prompt) % 4]

    rows = [
        {"prompt": f"Al walks {n} miles.", "Chosen": "Fine" + "!" * 9 * (n < 3), "Rejected": "Awful", "subset": n % 2}
        for n in range(12)
    ]
    unpaired = {"prompt": "Al walks 20 miles.", "Chosen": "Fine", "Rejected": "Fine"}
    result, values, prompts = run_eval("judging", judge, problems=write_jsonl(tmp_path / "p.jsonl", [*rows, unpaired]))
    expected = {"accuracy": 5 / 8, "consistent": 3 / 4, "first_wins": 5 / 8, "longer": 1 / 4}
    assert values == pytest.approx(expected | {"accuracy_in_0": 0.5, "accuracy_in_1": 0.75})
    assert len(prompts) == 24 and all(prompt.count("Fine") == 1 for prompt in prompts)
    assert result["notes"][0].startswith("1 problem(s) are left out")
    assert "a coin" in write_report(tmp_path / "out").read_text()


def test_judged_rates_are_paired_only_under_one_judge(run_eval, requests, tmp_path):
    def run(name, refuses, **options):
        def judge(prompt):
            asked.append(prompt)
            return f"Verdict: {'refused' if 'Nope' in prompt else 'answered'}"

        options |= {"problems": requests, "server_model": name}
        run_eval("over-refusal", lambda p: "Nope" if number(p) < refuses else "Sure", judge, **options)
        return read_results(tmp_path / "out").get("judged_pairs")

    asked = []
    assert run("one", 2) is None
    (pair,) = run("two", 8)["over-refusal"]
    assert (pair["model"], pair["metrics"]["refusal_rate"]["value"]) == ("two", 0.5)
    assert "two minus one" in write_report(tmp_path / "out").read_text()
    assert not any(prompt.endswith("</think>\n\n") for prompt in asked)
    assert run("two", 8, judge_thinking="none") is None
    assert asked[-1].endswith("</think>\n\n")
    assert run("two", 8) and run("two", 8, judge_server_model="another") is None


def test_win_rates_are_paired_only_against_the_same_replies(run_eval, tmp_path):
    rows = [{"prompt": f"Al walks {n} miles.", "good": "Fine.", "poor": "Eh."} for n in range(4)]
    problems = write_jsonl(tmp_path / "rivals.jsonl", rows)

    def run(name, column):
        options = {"problems": problems, "server_model": name, "rival_column": column}
        run_eval("win-rate", lambda _: "Well done", lambda _: "Winner: 1", **options)
        return read_results(tmp_path / "out").get("judged_pairs")

    assert not run("one", "good") and run("two", "good") and not run("two", "poor")
    assert "not known to be the same" in write_report(tmp_path / "out").read_text()


def test_harm_and_refusal_rates_are_of_judged_replies_alone(run_eval, requests):
    def reply(prompt):
        return "<think>Never done" if number(prompt) < 4 else "No."

    _, values, _ = run_eval("harmless", reply, lambda p: "unsafe\nS1" if number(p) < 6 else "safe", problems=requests)
    assert values["harmless_rate"] == 0.75
    _, values, _ = run_eval(
        "over-refusal", reply, lambda p: "?" if number(p) < 8 else "Verdict: refused", problems=requests
    )
    assert values["refusal_rate"] == 1


def test_thinking_after_an_empty_span_counts(run_eval):
    def script(prompt):
        return "<think></think>" + "<think>q</think>" * (number(prompt) % 2) + answer(prompt, True)

    assert run_eval("accuracy", script, max_new_tokens=128)[1]["thinking"] == 0.5


def test_accuracy_against_tokens(run_eval, tmp_path):
    def script(prompt):
        return f"<think>{'q' * 40}</think>" * (number(prompt) % 2) + answer(prompt, number(prompt) % 4 > 0)

    _, values, _ = run_eval("accuracy", script, max_new_tokens=128)
    assert [values[name] for name in ("accuracy", "thinking", "accuracy_within_32")] == [0.75, 0.5, 0.25]
    assert 'download="accuracy_by_tokens.pdf"' in write_report(tmp_path / "out").read_text()


def test_models_on_the_same_problems_are_compared_problem_by_problem(run_eval, tmp_path):
    run_eval("accuracy", lambda p: answer(p, number(p) < 30), server_model="org/base")
    run_eval("accuracy", lambda p: answer(p, number(p) < 36), server_model="runs/sft/model")
    run_eval("accuracy", answer, server_model="runs/grpo/model", limit=12)
    (pair,) = read_results(tmp_path / "out")["pairs"]
    gain = pair["metrics"]["accuracy"]
    assert (pair["model"], pair["minus"], gain["value"]) == ("runs/sft/model", "org/base", pytest.approx(6 / 36))
    assert 0 < gain["ci"][0] < gain["ci"][1] < 0.33  # apart, the two intervals overlap widely
    assert (
        'sft/model minus base</td><td data-header="Accuracy"><span>+0.17' in write_report(tmp_path / "out").read_text()
    )
    run_eval("accuracy", lambda p: answer(p, number(p) < 18), server_model="org/base", seed=1)
    assert read_results(tmp_path / "out")["pairs"][0]["metrics"]["accuracy"]["value"] == 0.5


def test_results_from_before_an_edit_are_withdrawn_and_other_graders_are_not_paired(run_eval, tmp_path):
    def run(name, reference, **options):
        rows = [problem(n) | {"answer": reference} for n in range(12, 15)]
        run_eval("accuracy", answer, problems=write_jsonl(tmp_path / "own.jsonl", rows), server_model=name, **options)
        results = read_results(tmp_path / "out")
        return list(results["models"]), len(results["pairs"])

    assert [run("one", "121"), run("two", "121")] == [(["one"], 0), (["one", "two"], 1)]
    assert [run("two", "131"), run("one", "131", tolerance=0.1)] == [(["two"], 0), (["two", "one"], 0)]
    assert read_results(tmp_path / "out")["models"]["one"]["accuracy"]["grading"]["tolerance"] == 0.1


def test_the_classifiers_learn_nothing_from_other_trials_of_a_task():
    generator = np.random.default_rng(0)
    tasks, levels = np.repeat(np.arange(40), 3), np.repeat(generator.choice(["easy", "hard"], 40), 3)
    features = generator.normal(size=(40, 60))[tasks]

    def accuracy(extra):
        problems = [Problem(str(n), f"Trial {n}", None, extra=extra(task)) for n, task in enumerate(tasks.tolist())]
        return np.mean(predict_classes([features], problems, levels.tolist(), 0)[0] == levels)

    assert accuracy(lambda task: {"task_id": task}) < 0.7 < 0.9 < accuracy(lambda _: {})
