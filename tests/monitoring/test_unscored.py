"""Where a probe gives no score: unclosed thinking, a missing feature, and a response that it is not calibrated for."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.probes import random_probe, with_head
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.inference.monitoring.observer import ProbeObserver
from probekit.inference.monitoring.tracker import EarlyStop
from probekit.models.model import Model
from probekit.models.signals.spans import Spans
from probekit.probes.saved import save_probe

FROZEN = Path(__file__).parents[1] / "frozen"


@pytest.fixture(scope="module")
def opened(model_of):
    return Model(model_of(), dtype="float32")


def scored(rows, tmp_path, **options):
    return read_jsonl(probekit.score(write_jsonl(tmp_path / "t.jsonl", rows), out=tmp_path / "s.jsonl", **options))


def knowing(probe, absent):
    members = tuple(replace(member, absent=absent) for member in probe.head.members)
    return with_head(probe, members=members)


def test_thinking_that_a_stop_string_ends_has_no_final_score(model, opened, tmp_path):
    options = {"model": model, "probe": random_probe(opened)}
    *tokens, trace = probekit.monitor(prompt="Why?", prefill="<think>\nSo", stop_at=["e", "a"], **options)
    assert (trace["finish_reason"], trace["cut_off"], trace["score"], tokens[-1]["score"]) == ("stop", True, None, None)
    rows = [{"question": "Why?", "response": text} for text in ("<think>It is 4", "<think>So</think>It is 4")]
    again, unclosed, closed = scored([trace, *rows], tmp_path, **options)
    assert [(each["score"], each["cut_off"]) for each in (again, unclosed)] == [(None, True)] * 2
    assert 0 < closed["score"] < 1 and "cut_off" not in closed


def test_score_knows_the_thinking_tags_of_the_probes_traces(model, opened, tmp_path):
    probe = replace(random_probe(opened), sampling=[{"thinking_tags": ["<why>", "</why>"]}])
    assert (
        scored([{"question": "Why?", "response": "<why>It is"}], tmp_path, model=model, probe=probe)[0]["score"] is None
    )


def test_a_stack_scores_an_empty_span_only_if_it_was_trained_on_such(model, opened, tmp_path):
    stacked = random_probe(opened, members=(("mlp", 1, "think"), ("mlp", 0, "mean")))
    found = {}
    for absent in (None, 0.0, -2.0):
        save_probe(knowing(stacked, absent), folder := tmp_path / str(absent))
        trace = list(probekit.monitor(model=model, probe=folder, prompt="Why?", max_new_tokens=5))[-1]
        found[absent] = scored([trace], tmp_path, model=model, probe=folder)[0]["score"]
        assert trace["score"] == pytest.approx(found[absent], abs=1e-4)
    log_odds = [np.log(found[each] / (1 - found[each])) for each in (0.0, -2.0)]
    assert found[None] is None and log_odds[0] - log_odds[1] == pytest.approx(2, abs=1e-4)


@pytest.mark.parametrize("broken", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_gives_no_score(opened, broken):
    probe = random_probe(opened, members=(("mlp", 1, "mean"),))
    values = np.zeros((2, len(probe.direction().weight)), np.float32)
    values[1, 3] = broken
    assert np.isnan(replace(probe, head=probe.head.single).predict_proba(values)[:, 1]).tolist() == [False, True]
    spans = Spans(opened.tokenizer, np.array([5]), np.array([6]), 16)
    for margin, has_score in ((0.5, True), (broken, False)):
        rows = np.zeros((2, sum(each.columns for each in probe.projections)), np.float32)
        rows[1, sum(each.columns for each in probe.head.projections) - 1] = margin  # the member's
        state = probe.start(rows[0])
        state.add(rows[1:], [False])
        assert (state.finish(spans).value is not None) == has_score


def test_nothing_stops_on_a_score_that_is_not_calibrated(opened):
    with pytest.raises(ProbekitError, match="--stop abandon needs a running score"):
        ProbeObserver(random_probe(opened, partial=None), opened.checkpoint, EarlyStop("abandon", 0.5))


def test_a_version_3_stack_opens_with_what_it_knows_of_empty_spans():
    stack = probekit.load_probe(FROZEN / "stacked-probe-v3").head
    assert [(member.feature.pool, member.absent) for member in stack.members] == [("think", None), ("answer", -0.5)]
