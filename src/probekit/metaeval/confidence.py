"""Does the model's confidence move with its correctness? Paper 1, §4.2 and A.3."""

import numpy as np

from probekit.analysis.confidence import SEGMENTS, classify, fill_thresholds, misaligned, segment, summarise
from probekit.generation.client import Refused
from probekit.metaeval.sheet import Exam, Sheet, with_references


def confidence(exam: Exam, sheet: Sheet) -> None:
    assert exam.watched
    turns = [exam.watched.plain(problem, sample) for problem in with_references(exam, sheet) for sample in exam.samples]
    try:
        replies = exam.watched.ask(turns)
    except Refused as refusal:
        sheet.reason = f"Nothing could be scored, since the server streams no probabilities for token ids. {refusal}"
        return
    usable, values = [], []
    for turn, reply in zip(turns, replies, strict=True):
        record = sheet.record("solution", reply, **sheet.answer("solution", turn.problem, reply, exam.grader))
        means = segment(np.array(reply.extra.get("confidences", ()), dtype=float), exam.window)
        record |= {name: None if np.isnan(value) else value for name, value in zip(SEGMENTS, means, strict=True)}
        if record["correct"] is not None and not np.isnan(means).any():
            usable.append(record)
            values.append(means)
    if unmeasured := sum(record["end"] is None or record["mean"] is None for record in sheet.records):
        sheet.notes.append(f"{unmeasured} solution(s) are under three tokens, or lack the top 20 log-probabilities.")
    if usable:
        table, labels = np.array(values), np.array([record["correct"] for record in usable])
        thresholds = fill_thresholds(table[:, 1:], exam.thresholds)
        patterns = classify(table[:, 1:], thresholds)
        for record, pattern, astray in zip(usable, patterns, misaligned(patterns, labels), strict=True):
            record |= {"pattern": str(pattern), "misaligned": bool(astray)}
        problems = np.array([record["problem_id"] for record in usable])
        summary = summarise(exam.subject.name, labels, problems, table, thresholds, exam.seed)
        sheet.details["confidence"] = {"window": exam.window, "thresholds": vars(thresholds), "sets": [summary]}
    sheet.share("misalignment_rate", "Misalignment rate", usable, "misaligned")
    sheet.share("accuracy", "Accuracy", sheet.records)
    for outcome, right in (("right", True), ("wrong", False)):
        own = [record for record in usable if record["correct"] == right]
        sheet.share(f"misaligned_{outcome}", f"Misalignment rate, {outcome} answers", own, "misaligned")
        sheet.mean(f"confidence_{outcome}", f"Mean confidence, {outcome} answers", own, "mean")
    sheet.headline.append("misalignment_rate")
