"""Does planning first help? Paper 1, §4.3 and A.4."""

from dataclasses import replace

from probekit.evals.context import EvalContext, EvalResult, with_references
from probekit.generation.chat import Turn, final_text, tokens_of

CONDITIONS = {
    "chain_of_thought": "chain of thought",
    "one_turn": "plan and solve in one turn",
    "two_turns": "plan, then solve",
    "plan_only": "plan only",
}


def decomposition(context: EvalContext, result: EvalResult) -> None:
    problems, subject = with_references(context, result), context.subject

    def each(role: str, template: str) -> list[Turn]:
        return [turn for problem in problems for turn in context.turns(problem, role, template)]

    planning = each("plan", "plan")
    plans, following = subject.ask(planning), []
    for turn, plan in zip(planning, plans, strict=True):
        result.count("plan", plan, bool((final_text(plan) or "").strip()))
        message = context.templates("follow_plan", question=turn.problem.question, plan=plan.reply or "")
        following.append(replace(turn, role="two_turns", message=message))  # as far as the plan got, if it was cut off
    asked = {
        "chain_of_thought": context.plain_turns(problems),
        "one_turn": each("one_turn", "plan_and_solve"),
        "two_turns": following,
        "plan_only": each("plan_only", "plan_only"),
    }
    replies = iter(subject.ask(turn for turns in asked.values() for turn in turns))
    for kind, label in CONDITIONS.items():
        for turn, plan, reply in zip(asked[kind], plans, replies, strict=False):
            record = result.record(kind, reply, **result.answer(label, turn.problem, reply, context.grader))
            if kind == "two_turns":
                record |= {"plan": plan.id, "tokens": record["tokens"] + tokens_of(plan)}
                record |= {} if (plan.reply or "").strip() else {"correct": False}  # there was no plan to follow
        result.share(f"accuracy_{kind}", f"Accuracy, {label}", result.of_kind(kind))
        result.headline.append(f"accuracy_{kind}")
    plain = result.of_kind("chain_of_thought")
    for kind, label in list(CONDITIONS.items())[1:]:
        result.difference(f"gain_{kind}", f"Gain over chain of thought, {label}", result.of_kind(kind), plain)
    for kind, label in CONDITIONS.items():
        result.mean(f"tokens_{kind}", f"Tokens, {label}", result.of_kind(kind), "tokens")
