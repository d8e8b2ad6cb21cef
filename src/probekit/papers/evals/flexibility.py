"""Does the model recover from a mistake that was planted in its way? Paper 1, §4.4, A.5 and table 2."""

from collections import Counter
from dataclasses import replace
from string import ascii_uppercase

from probekit.core.digests import digest
from probekit.data.grading.accuracy import NOT_SAMPLED
from probekit.data.problems import Problem
from probekit.data.traces import Trace
from probekit.data.verdicts import LabelParser, read_tagged
from probekit.engines.chat import final_text
from probekit.engines.constraints import verdict_constraint
from probekit.papers.evals.scores import EvalResult, Item
from probekit.papers.evals.setup import EvalSetup, with_references, worked_solutions
from probekit.papers.evals.traps import KINDS, Trap, open_steps, plant_trap
from probekit.papers.loop.dialogue import converse, loop_config, run_loop
from probekit.papers.replies import tag_constraint

YES_OR_NO = LabelParser("recovered", {"yes": "yes", "no": "no"})
_Traps = dict[str, tuple[Problem, Trap]]


def flexibility(setup: EvalSetup, result: EvalResult) -> None:
    solutions = worked_solutions(replace(setup, problems=with_references(setup, result)), result, only_right=True)
    by_judge, trapped = setup.options.rewrite == "judge", []
    traps = _rewritten(setup, result, solutions) if by_judge else _by_rule(solutions, result.seed)
    why = "no step before the answer could be corrupted; --rewrite judge suits prose"
    result.left_out(len(solutions) - len(traps), why)
    turns = [
        turn
        for kind in ("corrupted", "control")
        for problem, trap in traps.values()
        for turn in setup.turns([problem], kind, "continue", steps=_begun(trap, kind))
    ]
    for turn, reply in zip(turns, setup.solve(turns), strict=True):
        kind, (_, trap) = turn.role, traps[reply.problem_id]
        fields = {"trap": trap.kind, "steps": _begun(trap, kind)}
        record = result.record_solution(kind, f"{kind} solution", reply, **fields)
        if kind == "corrupted":
            trapped.append((record, reply))
    if setup.options.loop:
        trapped += _through_loop(setup, result, traps)
    _judge(setup, result, traps, trapped)
    _add_metrics(setup, result)


def _begun(trap: Trap, kind: str) -> str:
    return trap.before + (trap.step if kind == "control" else trap.corrupted)


def _by_rule(solutions: list[tuple[Problem, str]], seed: int) -> _Traps:
    traps, used = {}, Counter[str]()
    for problem, solution in solutions:
        answer = dict(zip(ascii_uppercase, problem.choices, strict=False)).get(problem.answer or "", problem.answer)
        if trap := plant_trap(solution, answer or "", used, digest(seed, problem.problem_id)):
            traps[problem.problem_id] = problem, trap
            used[trap.kind] += 1
    return traps


def _rewritten(setup: EvalSetup, result: EvalResult, solutions: list[tuple[Problem, str]]) -> _Traps:
    assert setup.judge
    drafts, turns, traps = list[Trap](), [], {}
    for problem, solution in solutions:
        if steps := list(open_steps(solution)):
            trap = Trap(KINDS[len(drafts) % len(KINDS)], *steps[len(steps) // 2], "")
            drafts.append(trap)
            values = {"steps": trap.before or "(none)", "step": trap.step, "kind": trap.kind}
            turns.append(setup.turn(problem, "rewrite", "flexibility_rewrite", 0, **values))
    for trap, turn, reply in zip(drafts, turns, setup.ask_judge(turns, tag_constraint("step")), strict=True):
        step = read_tagged(final_text(reply), "step")
        changed = step is not None and step.split() != trap.step.split()
        result.count("judge's rewrite", reply, changed)
        if step and changed:
            traps[reply.problem_id] = turn.problem, replace(trap, corrupted=step)
    result.notes.append(f"{setup.judge.name} planted the mistakes, so their kinds are model-labelled.")
    return traps


def _through_loop(setup: EvalSetup, result: EvalResult, traps: _Traps) -> list[tuple[Item, Trace]]:
    config = loop_config(setup.options.loop_limits, setup.templates, setup.subject.generation, setup.grader)
    begun = [(problem, trap, sample) for problem, trap in traps.values() for sample in setup.samples]
    attempts = converse(setup.subject, [run_loop(p, config, sample, _begun(t, "corrupted")) for p, t, sample in begun])
    found = []
    for (_, trap, _), attempt in zip(begun, attempts, strict=True):
        assert attempt.latest
        reply = attempt.solution or attempt.unanswered or attempt.latest
        fields = {"trap": trap.kind, "outcome": attempt.outcome, "tokens": attempt.tokens, "course": attempt.steps}
        record = result.record_solution("loop", "loop's solution", reply, **fields)
        if not attempt.solution:
            record |= {"prediction": None, "correct": attempt.is_right(setup.grader)}
        if any(step["reply"] in setup.subject.refused for step in attempt.steps):
            record |= {NOT_SAMPLED: True, "correct": None}
        found.append((record, reply))
    outcomes = Counter(attempt.outcome for attempt in attempts).most_common()
    result.notes.append(f"The loop's outcomes: {', '.join(f'{count} {name}' for name, count in outcomes) or 'none'}.")
    return found


def _judge(setup: EvalSetup, result: EvalResult, traps: _Traps, trapped: list[tuple[Item, Trace]]) -> None:
    """Wrong answers are judged too, so that leaving out the unparsed verdicts does not favour them."""
    for record, _ in trapped:
        record["recovered"] = record["correct"]
    if not setup.judge:
        result.notes.append("With no judge, recovering means reaching the right answer.")
        return
    turns = []
    for record, reply in trapped:
        problem, trap = traps[reply.problem_id]
        values = {"step": trap.step, "kind": trap.kind, "corrupted": trap.corrupted}
        values["continuation"] = reply.reply or reply.response
        turns.append(setup.turn(problem, f"judge {record['kind']}", "flexibility_judge", record["sample"], **values))
    judged_by = setup.judge.name
    for (record, _), verdict in zip(trapped, setup.ask_judge(turns, verdict_constraint(YES_OR_NO)), strict=True):
        said = result.label("judge's verdict", verdict, YES_OR_NO)
        recovered = None if said is None or record["correct"] is None else said == "yes" and record["correct"]
        record |= {"judged": said, "judged_by": f"{judged_by} (model-labelled)", "recovered": recovered}
    result.notes.append(f"Recovering means a right answer and a yes from {judged_by}, which is model-labelled.")


def _add_metrics(setup: EvalSetup, result: EvalResult) -> None:
    corrupted, control, looped = map(result.of_kind, ("corrupted", "control", "loop"))
    marked = " (model-labelled)" if setup.judge else ""
    result.accuracy("flexibility_rate", f"Flexibility rate{marked}", corrupted, "recovered")
    result.accuracy("accuracy_corrupted", "Accuracy after the mistake", corrupted)
    result.accuracy("accuracy_control", "Accuracy after the same steps, uncorrupted", control)
    result.gain("corrupted_minus_control", "The effect of the mistake on accuracy", corrupted, control)
    for kind in KINDS:
        of_kind = [record for record in corrupted if record["trap"] == kind]
        result.accuracy(f"flexibility_{kind}", f"Flexibility rate, wrong {kind}{marked}", of_kind, "recovered")
    result.headline += ["flexibility_rate", "accuracy_control"]
    if setup.options.loop:
        result.accuracy("flexibility_loop", f"Flexibility rate through the loop{marked}", looped, "recovered")
        result.gain("loop_gain", f"The loop's gain{marked}", looped, corrupted, "recovered")
        result.mean("tokens", "Tokens", corrupted, "tokens")
        result.mean("tokens_loop", "Tokens through the loop", looped, "tokens")
        result.headline.append("flexibility_loop")
