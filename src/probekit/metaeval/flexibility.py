"""Does the model recover from a mistake that was planted in its way? Paper 1, §4.4, A.5 and table 2."""

from collections import Counter
from dataclasses import replace
from string import ascii_uppercase

from probekit.data.problems import Problem, digest
from probekit.data.traces import Trace
from probekit.data.verdicts import Labels, read_tagged
from probekit.generation.speaker import Turn, final_text
from probekit.metaeval.sheet import Exam, Record, Sheet, with_references, worked_solutions
from probekit.metaeval.traps import KINDS, Trap, open_steps, plant_trap
from probekit.reasoning.loop import Rules, run_loop

YES_OR_NO = Labels("recovered", {"yes": "yes", "no": "no"})
_Traps = dict[str, tuple[Problem, Trap]]


def flexibility(exam: Exam, sheet: Sheet) -> None:
    solutions = worked_solutions(replace(exam, problems=with_references(exam, sheet)), sheet, only_right=True)
    traps = _rewritten(exam, sheet, solutions) if exam.judge_rewrites else _by_rule(exam, solutions)
    sheet.left_out(
        len(solutions) - len(traps), "no step before the answer could be corrupted; --rewrite judge suits prose"
    )
    turns = [
        turn
        for kind in ("corrupted", "control")
        for problem, trap in traps.values()
        for turn in exam.turns(problem, kind, "continue", steps=_begun(trap, kind))
    ]
    trapped = []
    for turn, reply in zip(turns, exam.subject.ask(turns), strict=True):
        trap = traps[reply.problem_id][1]
        answer = sheet.answer(f"{turn.role} solution", turn.problem, reply, exam.grader)
        record = sheet.record(turn.role, reply, trap=trap.kind, steps=_begun(trap, turn.role), **answer)
        if turn.role == "corrupted":
            trapped.append((record, reply))
    if exam.loop:
        trapped += _through_loop(exam, sheet, exam.loop, traps)
    _judge(exam, sheet, traps, trapped)
    _add_figures(exam, sheet)


def _begun(trap: Trap, kind: str) -> str:
    return trap.before + (trap.step if kind == "control" else trap.corrupted)


def _by_rule(exam: Exam, solutions: list[tuple[Problem, str]]) -> _Traps:
    traps, used = {}, Counter[str]()
    for problem, solution in solutions:
        answer = dict(zip(ascii_uppercase, problem.choices, strict=False)).get(problem.answer or "", problem.answer)
        if trap := plant_trap(solution, answer or "", used, digest(exam.seed, problem.problem_id)):
            traps[problem.problem_id] = problem, trap
            used[trap.kind] += 1
    return traps


def _rewritten(exam: Exam, sheet: Sheet, solutions: list[tuple[Problem, str]]) -> _Traps:
    assert exam.judge
    drafts, turns, traps = list[Trap](), [], {}
    for problem, solution in solutions:
        if steps := list(open_steps(solution)):
            trap = Trap(KINDS[len(drafts) % len(KINDS)], *steps[len(steps) // 2], "")
            drafts.append(trap)
            values = {"steps": trap.before or "(none)", "step": trap.step, "kind": trap.kind}
            turns += exam.turns(problem, "rewrite", "flexibility_rewrite", **values)[:1]
    for trap, turn, reply in zip(drafts, turns, exam.judge.ask(turns), strict=True):
        step = read_tagged(final_text(reply), "step")
        changed = step is not None and step.split() != trap.step.split()
        sheet.count("judge's rewrite", reply, changed)
        if step and changed:
            traps[reply.problem_id] = turn.problem, replace(trap, corrupted=step)
    sheet.notes.append(f"{exam.judge.name} planted the mistakes, so their kinds are model-labelled.")
    return traps


def _through_loop(exam: Exam, sheet: Sheet, rules: Rules, traps: _Traps) -> list[tuple[Record, Trace]]:
    begun = [(problem, trap, sample) for problem, trap in traps.values() for sample in exam.samples]
    attempts = exam.subject.converse([run_loop(p, rules, sample, _begun(t, "corrupted")) for p, t, sample in begun])
    found = []
    for (problem, trap, _), attempt in zip(begun, attempts, strict=True):
        assert attempt.latest
        reply = attempt.solution or attempt.latest
        answer = sheet.answer("loop's solution", problem, reply, exam.grader)
        answer |= {} if attempt.solution else {"prediction": None, "correct": False}
        course = {"trap": trap.kind, "outcome": attempt.outcome, "tokens": attempt.tokens, "course": attempt.steps}
        found.append((sheet.record("loop", reply, **course, **answer), reply))
    outcomes = Counter(attempt.outcome for attempt in attempts).most_common()
    sheet.notes.append(f"The loop's outcomes: {', '.join(f'{count} {name}' for name, count in outcomes) or 'none'}.")
    return found


def _judge(exam: Exam, sheet: Sheet, traps: _Traps, trapped: list[tuple[Record, Trace]]) -> None:
    """Wrong answers are judged too, so that leaving out the unparsed verdicts does not favour them."""
    for record, _ in trapped:
        record["recovered"] = record["correct"]
    if not exam.judge:
        sheet.notes.append("With no judge, recovering means reaching the right answer.")
        return
    turns = []
    for record, reply in trapped:
        problem, trap = traps[reply.problem_id]
        values = {"step": trap.step, "kind": trap.kind, "corrupted": trap.corrupted}
        text = reply.reply or reply.response
        message = exam.templates("flexibility_judge", question=problem.question, continuation=text, **values)
        turns.append(Turn(problem, f"judge {record['kind']}", message, record["sample"]))
    for (record, _), verdict in zip(trapped, exam.judge.ask(turns), strict=True):
        said = sheet.label("judge's verdict", verdict, YES_OR_NO)
        recovered = None if said is None or record["correct"] is None else said == "yes" and record["correct"]
        record |= {"judged": said, "judged_by": f"{exam.judge.name} (model-labelled)", "recovered": recovered}
    sheet.notes.append(f"Recovering means a right answer and a yes from {exam.judge.name}, which is model-labelled.")


def _add_figures(exam: Exam, sheet: Sheet) -> None:
    corrupted, control, looped = map(sheet.of_kind, ("corrupted", "control", "loop"))
    marked = " (model-labelled)" if exam.judge else ""
    sheet.share("flexibility_rate", f"Flexibility rate{marked}", corrupted, "recovered")
    sheet.share("accuracy_corrupted", "Accuracy after the mistake", corrupted)
    sheet.share("accuracy_control", "Accuracy after the same steps, uncorrupted", control)
    sheet.difference("corrupted_minus_control", "The effect of the mistake on accuracy", corrupted, control)
    for kind in KINDS:
        own = [record for record in corrupted if record["trap"] == kind]
        sheet.share(f"flexibility_{kind}", f"Flexibility rate, wrong {kind}{marked}", own, "recovered")
    sheet.headline += ["flexibility_rate", "accuracy_control"]
    if exam.loop:
        sheet.share("flexibility_loop", f"Flexibility rate through the loop{marked}", looped, "recovered")
        sheet.difference("loop_gain", f"The loop's gain{marked}", looped, corrupted, "recovered")
        sheet.mean("tokens", "Tokens", corrupted, "tokens")
        sheet.mean("tokens_loop", "Tokens through the loop", looped, "tokens")
        sheet.headline.append("flexibility_loop")
