"""What each page opens with."""

import re

import pytest
from support.drawing import finding_of
from support.outcomes import CASES, frozen, steer

from probekit.core.stats.intervals import Interval, stored
from probekit.reports.registry import page_of
from probekit.reports.study.metrics import relabelled
from probekit.reports.study.verdicts import contests, fallback_sentences


def test_solve_names_the_strategy_that_won_and_never_the_oracle():
    results = frozen("solve")
    last = {each["name"]: each["points"][-1] for each in results["comparison"]["strategies"]}
    for point in last.values():
        point["accuracy"] = 0.5
    last["pass@N"]["accuracy"] = 1.0
    assert finding_of(results).headline.startswith("No strategy beat a majority vote")
    last["best-of-n"] |= {"accuracy": 0.7, "difference": 0.2, "difference_ci": [0.15, 0.25]}
    assert finding_of(results).headline.startswith("best-of-n is the most accurate")
    assert finding_of(results).next_step == "use `--strategy best-of-n`."
    last["best-of-n"]["difference_ci"] = [0.01, 0.39]  # clear alone, but not as the best of several
    assert "may be chance" in finding_of(results).details[0] and "not clearly" in finding_of(results).headline


def test_solve_with_a_rule_that_stops_leads_with_its_cost_beside_that_of_whole_samples():
    results = frozen("solve")
    results |= {"tokens": 1200, "problems": 10}
    results["options"] |= {"stop": "settle", "strategy": "majority"}
    results["comparison"] |= {"on": "calibration", "problems": 40}
    next(each for each in results["comparison"]["strategies"] if each["name"] == "majority")["points"][-1]["tokens"] = (
        300
    )
    rule = next(each for each in results["rules"] if each["name"] == "settle")
    rule["threshold"] = 0.9
    assert re.search(r"took 120 tokens, .* 40 calibration problems took 300$", finding_of(results).headline)
    assert finding_of(results | {"comparison": None}).headline.endswith("took 120 tokens")
    rule["threshold"] = None
    assert "--stop" not in finding_of(results).headline


@pytest.mark.parametrize(
    ("gap", "loop", "comparison"),
    [
        (0.2, "A majority vote beats the loop", "the probe does better"),
        (-0.2, "The loop beats a majority vote", "the probe does worse"),
        (0.05, "can't tell the loop", "No run's probe clearly differs"),
    ],
)
def test_the_loop_and_a_comparison_follow_their_paired_difference(gap, loop, comparison):
    results, runs = frozen("loop"), frozen("comparison")
    for row in results["loop"]["rows"]:
        row["difference"] |= {"value": gap, "ci": [gap - 0.1, gap + 0.1]}
    runs["comparisons"][0]["selected"] |= {"difference": gap, "difference_ci": [gap - 0.1, gap + 0.1]}
    assert loop in finding_of(results).headline and comparison in finding_of(runs).headline


def test_eval_says_what_each_test_found_and_warns_of_replies_that_could_not_be_read():
    results = frozen("eval")
    run = results["models"]["tiny"]["difficulty"]
    results["models"]["tiny"], (counts,) = {"difficulty": run}, run["replies"].values()
    run["confusion"]["counts"], counts["parsed"] = [[9, 1, 0], [0, 0, 0], [5, 0, 85]], counts["replies"]
    run["metrics"]["accuracy"] |= {"value": 0.2, "ci": [0.1, 0.3]}  # far under the commonest class's share
    recalls = [(0.2, 0.1, "worse"), (0.55, 0.1, "not clearly better"), (0.8, 0.1, "better")]
    for value, reach, words in [*recalls, (0.5, None, "not clearly better")]:
        run["metrics"]["balanced_accuracy"] |= {"value": value, "ci": reach and [value - reach, value + reach]}
        assert finding_of(results).headline == f"tiny rates difficulty {words} than a constant guess"
    assert "against 0.50 for a constant guess" in finding_of(results).details[0]
    assert "--constrain" not in finding_of(results).next_step
    counts["parsed"] = 0
    assert "--constrain" in finding_of(results).next_step
    results["models"] = {"tiny (constrained)": {"difficulty": run}}
    assert "another `--judge`" in finding_of(results).next_step


def test_steering_that_harms_as_much_as_a_random_direction_is_not_called_harmless():
    results = steer(0.6)
    assert finding_of(results).headline == "Steering has no clear effect on accuracy"
    results["effects"][0]["minus_plain"]["accuracy"] |= {"value": -0.6, "ci": [-0.7, -0.5]}
    assert finding_of(results).headline.startswith(
        "Steering lowers accuracy (add +1 and add +2), but not clearly more than random"
    )


def test_your_own_label_renames_the_classes_and_no_set_or_pool():
    results = {"label": {"column": "tone"}, "stores": {"wrong-answers": {}}}
    text = "wrong-answers: pool answer has no right answers"
    assert relabelled(results, text) == "wrong-answers: pool answer has no positive traces"


def study_with_leads(**leads):
    """Each baseline's name, with the probe's lead over it: pooled, and within problems."""
    results = frozen("results")
    own = results["evaluations"][0]
    own |= stored(auc=Interval(0.8, [0.7, 0.9]), within_problem_auc=Interval(0.8, [0.7, 0.9]))
    own["baselines"] = {
        name: own["baselines"][name] | stored(difference=pooled, within_problem_difference=within)
        for name, (pooled, within) in leads.items()
    }
    return results


def test_a_probes_headline_owns_up_if_it_wins_only_by_knowing_the_problem():
    clear, unclear = Interval(0.2, [0.1, 0.3]), Interval(0.05, [-0.05, 0.15])
    headline = finding_of(study_with_leads(text=(clear, clear))).headline
    assert "beats every" in headline and "pooled" not in headline
    headline = finding_of(study_with_leads(text=(clear, unclear))).headline
    assert "within problems, the verdict differs" in headline and "beats every" not in headline


def test_a_loss_is_put_down_to_the_baseline_that_clearly_wins():
    widest, clearest = Interval(-0.1, [-0.25, 0.05]), Interval(-0.05, [-0.08, -0.02])
    results = study_with_leads(text=(widest, widest), logprob=(clearest, clearest))
    own = results["evaluations"][0]
    contest = contests(results, own, own)[0]
    assert contest.answer == "No"
    assert "clearly loses to mean log-probability, by -0.05 [-0.08, -0.02]" in contest.in_full()
    assert finding_of(results).headline == "The probe loses to mean log-probability on held-out problems"


def test_a_comparisons_headline_keeps_a_loss_among_many_gains():
    results = frozen("comparison")
    first = results["comparisons"][0]
    results["comparisons"] = [
        first | {"set": name, "selected": stored(difference=Interval(gap, [gap - 0.05, gap + 0.05]))}
        for name, gap in zip("abcdefghij", [0.2] * 8 + [-0.3, 0.06], strict=True)
    ]
    assert finding_of(results).headline.endswith("and 5 more, but worse in after (i, pooled)")
    results["comparisons"] = results["comparisons"][-3:]
    assert "may be chance" in finding_of(results).details[2]


@pytest.mark.parametrize("value", [0.4, None])
def test_a_comparison_with_no_interval_does_not_call_the_runs_alike(value):
    results = frozen("comparison")
    gap = Interval(value, reason="too few problems")
    results["comparisons"][0]["selected"] |= stored(difference=gap, within_problem_difference=gap)
    headline, details, *_ = finding_of(results)
    assert "can't tell" in headline and "too few problems" in details[0]


@pytest.mark.parametrize("case", CASES)
def test_a_finding_owns_up_to_results_that_are_cut_off_without_signal_or_tied(case):
    make, headline, advice = CASES[case]
    finding = finding_of(make())
    assert headline in finding.headline and advice in finding.next_step
    assert not any(word in " ".join([finding.headline, *finding.details]).split() for word in ("nan", "None"))
    assert not any(line.startswith(finding.headline.partition(", with")[0]) for line in finding.details)


def test_solve_states_the_winners_cost_and_the_loop_explains_its_own_fraction():
    assert "It takes 163 tokens a problem; one sample takes 33," in " ".join(finding_of(frozen("solve")).details)
    assert page_of(frozen("loop")).fractional_votes() == ""
    assert "3.1 is an average: 1 in 10 problems get 4" in page_of(frozen("loop", 2)).fractional_votes()


def test_a_comparisons_figure_shows_the_tables_difference():
    results = frozen("comparison")
    results["comparisons"][0]["selected"]["difference"] = 0.08
    lines = page_of(results).figures()["difference_by_layer"]()[0, 0].lines
    assert [line.get_ydata()[0] for line in lines if line.get_label() == "selected probes"] == [0.08]
    assert "in every fold, after differs by +0.00 in pooled AUC" in finding_of(results).details[-1]


def test_a_probes_headline_has_each_way_of_failing_after_the_shift():
    clear = Interval(0.2, [0.1, 0.3])
    results = study_with_leads(text=(clear, clear))
    own = results["evaluations"][0]
    bins = [{"traces": 150, "predicted": 0.7, "observed": 8 / 150}]
    results["evaluations"] = [own, own | {"name": "new", "calibration": bins}]
    finding = finding_of(results)
    assert finding.headline.endswith("; its scores mislead on new") and "recalibrate" in finding.next_step
    assert "Its scores mislead on new: of 150 traces that it scored over 0.5, 8 were right." in finding.details
    flat = study_with_leads(text=[Interval(0.01, [-0.1, 0.1])] * 2)["evaluations"][0]
    results["evaluations"][1] = flat | {"name": "new"} | stored(auc=Interval(0.55, [0.45, 0.65]))
    assert "not clearly better than chance on new" in finding_of(results).headline


def test_the_page_says_where_the_stacked_probe_fell_back():
    (sentence,) = fallback_sentences({"stack": {"trust": {"near": 0.97, "far": 0.39}}})
    assert sentence.startswith("far lies far") and "61%" in sentence


@pytest.mark.parametrize("name", ["recalibration", "threshold"])
def test_a_recalibrations_table_has_words_and_rounded_numbers(name):
    cells = [str(cell) for row in page_of(frozen(name, 2)).main_rows() for cell in row]
    assert not any("_" in cell or re.search(r"\d{6}", cell) for cell in cells)


def test_a_single_layers_bars_stay_beside_their_points():
    for panel in page_of(frozen("steps", 2)).figures()["by_layer"]().flat:
        assert panel.get_xlim() == (-0.5, 0.5)
