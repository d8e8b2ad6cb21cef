"""The result to which a test adds its items and metrics."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from probekit.core.stats import shares
from probekit.core.stats.shares import Metric
from probekit.data.grading.accuracy import NOT_SAMPLED, UNJUDGED, accuracy, accuracy_difference, is_right
from probekit.data.grading.grader import Grader
from probekit.data.grading.rules import RuleGrader
from probekit.data.traces import Trace
from probekit.data.verdicts import LabelParser
from probekit.engines.chat import TOO_LONG, final_text
from probekit.engines.constraints import forced
from probekit.papers.evals.results import EvalDetails, EvalScores, ParsingCounts
from probekit.papers.replies import tokens_of

Item = dict[str, Any]  # a line of `records/`; each test has fields of its own
_EXAMPLES, _EXAMPLE_LENGTH = 3, 300


@dataclass
class EvalResult:
    seed: int
    grader: Grader = RuleGrader()
    records: list[Item] = field(default_factory=list)
    metrics: dict[str, Metric] = field(default_factory=dict)
    replies: dict[str, ParsingCounts] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    details: EvalDetails = field(default_factory=EvalDetails)
    headline: list[str] = field(default_factory=list)
    reason: str | None = None  # why the test could not be run

    def count(self, kind: str, reply: Trace, parsed: bool) -> None:
        counts = self.replies.setdefault(kind, {"replies": 0, "parsed": 0, "cut_off": 0, "too_long": 0, "examples": []})
        counts["replies"] += 1
        counts["parsed"] += parsed
        counts["cut_off"] += reply.extra.get("was_cut_off", reply.cut_off)
        if forced(reply):
            counts["forced"] = counts.get("forced", 0) + 1
        counts["too_long"] += TOO_LONG in reply.extra.get("warnings", ())
        if not parsed and len(counts["examples"]) < _EXAMPLES:
            counts["examples"].append(reply.response[-_EXAMPLE_LENGTH:])

    def label(self, kind: str, reply: Trace, words: LabelParser) -> str | None:
        label = words.read(final_text(reply))
        self.count(kind, reply, label is not None)
        return label

    def record(self, kind: str, reply: Trace, **fields: Any) -> Item:
        common = {"kind": kind, "problem_id": reply.problem_id, "sample": reply.extra["sample"], "reply": reply.id}
        common |= {"tokens": tokens_of(reply), "cut_off": reply.extra.get("was_cut_off", reply.cut_off)}
        common |= {name: reply.extra[name] for name in ("forced", "likelihoods", NOT_SAMPLED) if name in reply.extra}
        self.records.append(common | fields)
        return self.records[-1]

    def record_solution(self, kind: str, counted_as: str, reply: Trace, **fields: Any) -> Item:
        answer, right = self.grader.answer(reply), is_right(reply, self.grader)
        self.count(counted_as, reply, answer is not None)
        return self.record(kind, reply, **fields, prediction=answer, answer=reply.answer, correct=right)

    def of_kind(self, kind: str) -> list[Item]:
        return [record for record in self.records if record["kind"] == kind]

    def share(self, name: str, label: str, records: Iterable[Item], key: str = "correct") -> None:
        self.metrics[name] = shares.share(label, scores_of(records, key))

    def accuracy(self, name: str, label: str, solutions: Iterable[Item], key: str = "correct") -> None:
        self.metrics[name] = accuracy(label, scores_of(solutions, key))

    def gain(
        self, name: str, label: str, solutions: Iterable[Item], others: Iterable[Item], key: str = "correct"
    ) -> None:
        self.metrics[name] = accuracy_difference(label, scores_of(solutions, key), scores_of(others, key), self.seed)

    def mean(self, name: str, label: str, records: Iterable[Item], key: str) -> None:
        self.metrics[name] = shares.mean(label, scores_of(records, key), self.seed)

    def difference(
        self, name: str, label: str, records: Iterable[Item], others: Iterable[Item], key: str = "correct"
    ) -> None:
        self.metrics[name] = shares.difference(label, scores_of(records, key), scores_of(others, key), self.seed)

    def note_count(self, count: int, what: str) -> None:
        if count:
            self.notes.append(f"{count} {what}")

    def left_out(self, count: int, why: str) -> None:
        self.note_count(count, f"problem(s) are left out: {why}.")

    def scores(self) -> EvalScores:
        solutions = [record for record in self.records if record.get("answer")]
        unjudged = sum(label is None for _, label in scores_of(solutions, "correct"))
        self.note_count(unjudged, UNJUDGED)
        scored = any(self.metrics[name]["value"] is not None for name in self.headline)
        answers = [record["prediction"] for record in self.records if "prediction" in record]
        if not self.records:
            reason = "Nothing could be scored, since no problem suits this test."
        elif not scored and unjudged:
            reason = "Nothing could be scored, since no answer could be judged."
        elif not scored or (answers and not any(answers) and not any(each["correct"] for each in solutions)):
            reason = "Nothing could be scored, since no reply could be parsed."
        else:
            reason = None
            if not any(counts["parsed"] for counts in self.replies.values()):
                self.notes.append("No reply could be parsed, so no figure here is of what the model says.")
        return {
            "reason": self.reason or reason,
            "items": len(self.records),
            "headline": self.headline,
            "metrics": self.metrics,
            "replies": self.replies,
            "notes": self.notes,
            **self.details,
        }


def scores_of(records: Iterable[Item], key: str) -> shares.Scores:
    """What the model was never asked is in no metric."""
    return [(record["problem_id"], record[key]) for record in records if not record.get(NOT_SAMPLED)]
