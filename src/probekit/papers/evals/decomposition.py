"""Does planning first help? Paper 1, §4.3 and A.4."""

from dataclasses import replace

from probekit.data.grading.accuracy import NOT_SAMPLED, are_right, was_sampled
from probekit.data.traces import Trace
from probekit.engines.chat import final_text
from probekit.papers.evals.scores import EvalResult, Item
from probekit.papers.evals.setup import EvalSetup, with_references
from probekit.papers.replies import PLAN_CONSTRAINT, plan_of, tokens_of

CONDITIONS = {
    "chain_of_thought": "chain of thought",
    "one_turn": "plan and solve in one turn",
    "two_turns": "plan, then solve",
    "plan_only": "plan only",
}


def decomposition(setup: EvalSetup, result: EvalResult) -> None:
    problems, subject = with_references(setup, result), setup.subject
    planning = setup.turns(problems, "plan", "plan")
    plans, following = subject.ask(planning, replace(PLAN_CONSTRAINT, is_met=_is_whole)), []
    for turn, plan in zip(planning, plans, strict=True):  # one that was cut off is followed as far as it got
        result.count("plan", plan, _is_whole(plan))
        following.append(setup.turn(turn.problem, "two_turns", "follow_plan", turn.sample, plan=plan_of(plan)))
    asked = {
        "chain_of_thought": setup.plain_turns(problems),
        "one_turn": setup.turns(problems, "one_turn", "plan_and_solve"),
        "two_turns": following,
        "plan_only": setup.turns(problems, "plan_only", "plan_only"),
    }
    replies = iter(setup.solve(turn for turns in asked.values() for turn in turns))
    solved = are_right(plans, setup.grader)
    for kind, label in CONDITIONS.items():
        for plan, is_solved in zip(plans, solved, strict=True):
            record = result.record_solution(kind, label, next(replies))
            if kind == "two_turns":
                _add_plan(record, plan, bool(is_solved))
        result.accuracy(f"accuracy_{kind}", f"Accuracy, {label}", result.of_kind(kind))
        result.headline.append(f"accuracy_{kind}")
    plain = result.of_kind("chain_of_thought")
    for kind, label in list(CONDITIONS.items())[1:]:
        result.gain(f"gain_{kind}", f"Gain over chain of thought, {label}", result.of_kind(kind), plain)
    result.share("plans_solve", "Plans that already give the right answer", result.of_kind("two_turns"), "plan_solves")
    for kind, label in CONDITIONS.items():
        result.mean(f"tokens_{kind}", f"Tokens, {label}", result.of_kind(kind), "tokens")


def _add_plan(record: Item, plan: Trace, solves: bool) -> None:
    record |= {"plan": plan.id, "plan_solves": solves, "tokens": record["tokens"] + tokens_of(plan)}
    if not was_sampled(plan):
        record |= {NOT_SAMPLED: True, "correct": None, "plan_solves": None}
    elif not (plan.reply or "").strip():  # there was no plan to follow
        record["correct"] = False


def _is_whole(plan: Trace) -> bool:
    return bool((final_text(plan) or "").strip())
