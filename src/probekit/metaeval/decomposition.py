"""Does planning first help? Paper 1, §4.3 and A.4."""

from dataclasses import replace

from probekit.generation.speaker import Turn, final_text, tokens_of
from probekit.metaeval.sheet import Exam, Sheet, with_references

CONDITIONS = {
    "chain_of_thought": "chain of thought",
    "one_turn": "plan and solve in one turn",
    "two_turns": "plan, then solve",
    "plan_only": "plan only",
}


def decomposition(exam: Exam, sheet: Sheet) -> None:
    problems, subject = with_references(exam, sheet), exam.subject

    def each(role: str, template: str) -> list[Turn]:
        return [turn for problem in problems for turn in exam.turns(problem, role, template)]

    planning = each("plan", "plan")
    plans, following = subject.ask(planning), []
    for turn, plan in zip(planning, plans, strict=True):
        sheet.count("plan", plan, bool((final_text(plan) or "").strip()))
        message = exam.templates("follow_plan", question=turn.problem.question, plan=plan.reply or "")
        following.append(replace(turn, role="two_turns", message=message))  # as far as the plan got, if it was cut off
    asked = {
        "chain_of_thought": [subject.plain(problem, sample) for problem in problems for sample in exam.samples],
        "one_turn": each("one_turn", "plan_and_solve"),
        "two_turns": following,
        "plan_only": each("plan_only", "plan_only"),
    }
    replies = iter(subject.ask(turn for turns in asked.values() for turn in turns))
    for kind, label in CONDITIONS.items():
        for turn, plan, reply in zip(asked[kind], plans, replies, strict=False):
            record = sheet.record(kind, reply, **sheet.answer(label, turn.problem, reply, exam.grader))
            if kind == "two_turns":
                record |= {"plan": plan.id, "tokens": record["tokens"] + tokens_of(plan)}
                record |= {} if (plan.reply or "").strip() else {"correct": False}  # there was no plan to follow
        sheet.share(f"accuracy_{kind}", f"Accuracy, {label}", sheet.of_kind(kind))
        sheet.headline.append(f"accuracy_{kind}")
    plain = sheet.of_kind("chain_of_thought")
    for kind, label in list(CONDITIONS.items())[1:]:
        sheet.difference(f"gain_{kind}", f"Gain over chain of thought, {label}", sheet.of_kind(kind), plain)
    for kind, label in CONDITIONS.items():
        sheet.mean(f"tokens_{kind}", f"Tokens, {label}", sheet.of_kind(kind), "tokens")
