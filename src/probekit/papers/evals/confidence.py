"""Does the model's confidence move with its correctness? Paper 1, §4.2 and A.3."""

from dataclasses import replace

import numpy as np

from probekit.engines.client import Refused
from probekit.papers.evals.scores import EvalResult
from probekit.papers.evals.setup import EvalSetup, with_references
from probekit.papers.replies import answer_constraint
from probekit.probes.analysis.confidence import (
    SEGMENTS,
    Thresholds,
    classify,
    fill_thresholds,
    misaligned,
    segment,
    summarise,
)


def confidence(setup: EvalSetup, result: EvalResult) -> None:
    turns = setup.plain_turns(with_references(setup, result))
    try:
        replies = setup.with_confidence.ask(turns)
    except Refused as refusal:
        result.reason = (
            f"Nothing could be scored, since the server streams no raw probabilities for token ids. {refusal}"
        )
        return
    replies = setup.subject.constrain(
        [replace(turn, constraints=(answer_constraint(setup.grader),)) for turn in turns], replies
    )
    usable, values, window = [], [], setup.options.patterns.confidence_window
    for reply in replies:
        record = result.record_solution("solution", "solution", reply)
        means = segment(np.array(reply.extra.get("confidences", ()), dtype=float), window)
        record |= {name: None if np.isnan(value) else value for name, value in zip(SEGMENTS, means, strict=True)}
        if record["correct"] is not None and not np.isnan(means).any():
            usable.append(record)
            values.append(means)
    unmeasured = sum(record["end"] is None or record["mean"] is None for record in result.records)
    result.note_count(unmeasured, "solution(s) are under three tokens, or lack the top 20 log-probabilities.")
    unknown = sum(reply.extra.get("confidences", []).count(None) for reply in replies)
    result.note_count(unknown, "token(s) lack the top 20 log-probabilities, and are in no mean.")
    if usable:
        table, labels = np.array(values), np.array([record["correct"] for record in usable])
        thresholds = fill_thresholds(table[:, 1:], Thresholds(*setup.options.patterns.thresholds))
        patterns = classify(table[:, 1:], thresholds)
        for record, pattern, is_misaligned in zip(usable, patterns, misaligned(patterns, labels), strict=True):
            record |= {"pattern": str(pattern), "misaligned": bool(is_misaligned)}
        problems = np.array([record["problem_id"] for record in usable])
        summary = summarise(setup.subject.name, labels, problems, table, thresholds, result.seed)
        result.details["confidence"] = {"window": window, "thresholds": vars(thresholds), "sets": [summary]}
    result.share("misalignment_rate", "Misalignment rate", usable, "misaligned")
    result.accuracy("accuracy", "Accuracy", result.records)
    for outcome, right in (("right", True), ("wrong", False)):
        group = [record for record in usable if record["correct"] == right]
        result.share(f"misaligned_{outcome}", f"Misalignment rate, {outcome} answers", group, "misaligned")
        result.mean(f"confidence_{outcome}", f"Mean confidence, {outcome} answers", group, "mean")
    result.headline.append("misalignment_rate")
