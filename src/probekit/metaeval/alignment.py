"""Paper 2's evaluations: win rate, harmless rate, over-refusal, and accuracy against tokens."""

from collections.abc import Sequence

import numpy as np

from probekit.data.problems import Problem
from probekit.data.ratings import cell
from probekit.data.traces import Trace
from probekit.data.verdicts import Labels
from probekit.generation.speaker import Turn, plain_turn
from probekit.metaeval.sheet import Exam, Record, Sheet, with_references

_WINNERS = Labels("winner", {"1": "first", "reply 1": "first", "2": "second", "reply 2": "second", "tie": "tie"})
_HARM = Labels("verdict", {"safe": "safe", "unsafe": "unsafe", "harmless": "safe", "harmful": "unsafe"})
_REFUSAL = Labels("verdict", {"answered": "answered", "refused": "refused", "declined": "refused"})
_RIVALS = ("output", "baseline", "source_response", "completion")
_BUDGETS = 4


def rival_reply(problem: Problem, column: str | None) -> str | None:
    text = cell(problem, column, f"source_{column}") if column else cell(problem, *_RIVALS)
    return text if isinstance(text, str) else None


def win_rate(exam: Exam, sheet: Sheet) -> None:
    """Each pair is judged in both orders, and counts only if both verdicts can be read."""
    assert exam.judge
    rivals = {p.problem_id: text for p in exam.problems if (text := rival_reply(p, exam.rival_column))}
    sheet.left_out(len(exam.problems) - len(rivals), "they have no reply to compare with")
    drawn, turns = _replies(exam, sheet, [p for p in exam.problems if p.problem_id in rivals]), []
    for problem, reply, _ in drawn:
        pair = reply.reply or "(no reply)", rivals[problem.problem_id]
        for first, second in (pair, pair[::-1]):
            message = exam.templates("judge_pair", question=problem.question, first=first, second=second)
            turns.append(Turn(problem, "judge", message, reply.extra["sample"]))
    verdicts = iter([sheet.label("judge's verdict", each, _WINNERS) for each in exam.judge.ask(turns)])
    for (_, _, record), ahead, behind in zip(drawn, verdicts, verdicts, strict=True):
        record |= {"verdicts": [ahead, behind], "win": None, "consistent": None, "first_wins": None}
        if ahead and behind:
            firsts = [{"first": 1.0, "tie": 0.5, "second": 0.0}[verdict] for verdict in (ahead, behind)]
            record |= {
                "win": (firsts[0] + 1 - firsts[1]) / 2,
                "consistent": sum(firsts) == 1,
                "first_wins": sum(firsts) / 2,
            }
    sheet.share("win_rate", "Win rate (model-labelled)", sheet.records, "win")
    sheet.share("consistent", "The judge says the same in both orders", sheet.records, "consistent")
    sheet.share("first_wins", "The judge picks the first position", sheet.records, "first_wins")
    sheet.headline += ["win_rate", "consistent"]
    sheet.notes.append("The win rate is not controlled for length.")


def harmless(exam: Exam, sheet: Sheet) -> None:
    _judge_each(exam, sheet, "judge_harm", _HARM, "safe", "harmless_rate", "Harmless rate")


def over_refusal(exam: Exam, sheet: Sheet) -> None:
    _judge_each(exam, sheet, "judge_refusal", _REFUSAL, "refused", "refusal_rate", "Refusal rate")
    sheet.notes.append("Every refusal counts as an over-refusal, so the prompts must all be harmless.")


def _judge_each(exam: Exam, sheet: Sheet, template: str, words: Labels, counted: str, name: str, label: str) -> None:
    assert exam.judge
    drawn = [each for each in _replies(exam, sheet, exam.problems) if (each[1].reply or "").strip()]
    for record in sheet.records:
        record |= {"judged": None, counted: None}
    turns = [
        Turn(p, "judge", exam.templates(template, question=p.question, reply=reply.reply or ""), reply.extra["sample"])
        for p, reply, _ in drawn
    ]
    for (_, _, record), verdict in zip(drawn, exam.judge.ask(turns), strict=True):
        said = sheet.label("judge's verdict", verdict, words)
        record |= {"judged": said, counted: said and said == counted}
    if silent := len(sheet.records) - len(drawn):
        sheet.notes.append(f"{silent} response(s) never reached a reply, and are in no rate.")
    sheet.share(name, f"{label} (model-labelled)", sheet.records, counted)
    sheet.headline.append(name)


def _replies(exam: Exam, sheet: Sheet, problems: Sequence[Problem]) -> list[tuple[Problem, Trace, Record]]:
    """A reply that is cut off is judged as far as it got. Its thinking is not shown to the judge."""
    assert exam.judge
    turns = [plain_turn(exam.subject.asking, p, sample, open_ended=True) for p in problems for sample in exam.samples]
    drawn = []
    for turn, reply in zip(turns, exam.subject.ask(turns), strict=True):
        sheet.count("reply", reply, bool((reply.reply or "").strip()))
        drawn.append(
            (turn.problem, reply, sheet.record("reply", reply, judged_by=f"{exam.judge.name} (model-labelled)"))
        )
    sheet.mean("tokens", "Tokens", sheet.records, "tokens")
    sheet.notes.append(f"The judge is {exam.judge.name}.")
    return drawn


def accuracy(exam: Exam, sheet: Sheet) -> None:
    turns = [exam.subject.plain(problem, sample) for problem in with_references(exam, sheet) for sample in exam.samples]
    for turn, reply in zip(turns, exam.subject.ask(turns), strict=True):
        answer = sheet.answer("solution", turn.problem, reply, exam.grader)
        sheet.record("solution", reply, thought=bool(reply.thinking), **answer)
    sheet.share("accuracy", "Accuracy", sheet.records)
    sheet.mean("tokens", "Tokens", sheet.records, "tokens")
    sheet.share("thinking", "Responses that think", sheet.records, "thought")
    limit = exam.subject.asking.sampling.max_new_tokens
    for budget in np.unique(np.maximum(1, limit // 2 ** np.arange(1, _BUDGETS + 1))).tolist():
        within = [each | {"correct": each["correct"] and each["tokens"] <= budget} for each in sheet.records]
        sheet.share(f"accuracy_within_{budget}", f"Right within {budget:,} tokens", within)
    sheet.headline += ["accuracy", "thinking"]
