"""`--stop think`, against the scores and forced answers of the same traces in a store."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.probes import exit_probe, with_head
from support.serving import served
from support.tiny import make_tokenizer, read_jsonl
from transformers import AutoModelForCausalLM

import probekit
from probekit import ProbekitError
from probekit.data.steps import ANSWER_CUE
from probekit.engines.batch import Batch
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.engines.scheduling import SequenceState
from probekit.inference.monitoring.checks import sampling_changes
from probekit.inference.monitoring.observer import ProbeObserver, score_response
from probekit.inference.monitoring.tracker import EarlyStop
from probekit.models.model import Model
from probekit.probes.heads.exit import Combination

TOKENIZER = make_tokenizer()
CLOSING = TOKENIZER.encode("\n</think>\n\n" + ANSWER_CUE)


def asked(count):
    texts = (f"<|start|>user\nPick {100 + 7 * seed}<|end|>\n<|start|>assistant\n" for seed in range(count))
    return [Request(tuple(TOKENIZER.encode(text)), seed) for seed, text in enumerate(texts)]


def stopping(model, probe, threshold, rows=None):
    return LocalEngine(model, rows).with_observer(ProbeObserver(probe, model.checkpoint, EarlyStop("think", threshold)))


@pytest.mark.parametrize(
    ("asynchronous", "packed", "signal", "pool"),
    [(False, True, "topk", "step_mean"), (True, True, "mlp", "step_last"), (True, False, "topk", "step_mean")],
)
def test_it_gives_the_tokens_of_stopping_by_hand(ponderer, asynchronous, packed, signal, pool, monkeypatch):
    """Several tokens are drawn at once on a GPU, and those after the stop are dropped."""
    model, sampling, requests = Model(ponderer), Sampling(96, 0.6), asked(6)
    model.may_pack, probe, plain = packed, exit_probe(model, 0.5, signal, pool), LocalEngine(model)
    whole = [each.token_ids for each in plain.complete(requests, sampling)]
    scores = [np.array(score_response(model, probe, *pair).scores, float) for pair in zip(requests, whole, strict=True)]
    highest = np.unique(list(map(np.nanmax, scores)))
    threshold = highest[np.diff(highest).argmax() :][:2].mean()
    stops = [int((each >= threshold).argmax()) + 1 if (each >= threshold).any() else None for each in scores]
    for place, stop in enumerate(stops):
        if stop:
            opening = (*whole[place][:stop], *CLOSING)
            (greedy,) = plain.complete([replace(requests[place], opening=opening)], Sampling(96, 0.0))
            whole[place] = greedy.token_ids[: greedy.token_ids.index(*TOKENIZER.encode("}"), len(opening)) + 1]
    model.asynchronous, admit, admitted = asynchronous, Batch.admit, []
    monkeypatch.setattr(Batch, "admit", lambda self, rows: admitted.extend(rows) or admit(self, rows))
    found = stopping(model, probe, threshold, 3).complete(requests, sampling)
    assert [(each.token_ids, each.extra.get("thinking_closed_at")) for each in found] == list(
        zip(whole, stops, strict=True)
    )
    assert {each.extra["stopped_thinking"] for each in found} == {True, False}
    assert {each.finish_reason for each in found} == {"stop"}
    assert asynchronous or len(admitted) == len(requests)  # on a CPU, nothing is read twice
    for request, each in zip(requests, found, strict=True):
        offline = score_response(model, probe, request, each.token_ids)
        assert each.extra["scores"] == pytest.approx(offline.scores, abs=2e-4)
        assert signal != "topk" or each.extra["confidences"] == pytest.approx(offline.confidences, abs=2e-3)


@pytest.mark.parametrize(("packed", "budget"), [(True, None), (True, 1), (True, 7), (False, 6)])
def test_drawing_several_tokens_at_once_changes_nothing(ponderer, packed, budget):
    """Budgets and stops fall within those tokens and at their end. A forced one has the model's log-probability."""
    model, sampling, requests = Model(ponderer), Sampling(96, 0.6, thinking_budget=budget), asked(6)
    model.may_pack, probe = packed, exit_probe(model, 0.5, "topk")
    whole = LocalEngine(model).complete(requests, Sampling(96, 0.6))
    pairs = zip(requests, whole, strict=True)
    scores = np.unique([score_response(model, probe, request, each.token_ids).scores[8] for request, each in pairs])
    engine = stopping(model, probe, scores.min() - 1e-3)
    plain = AutoModelForCausalLM.from_pretrained(ponderer)

    def sampled(asynchronous, top_logprobs):
        model.asynchronous, listing = asynchronous, [replace(each, top_logprobs=top_logprobs) for each in requests]
        rows = [
            SequenceState("", each, sampling, 2048, engine.observer.watch("", each, sampling), TOKENIZER)
            for each in listing
        ]
        list(engine.scheduler(4).run(rows))
        return rows

    expected = [row.result() for row in sampled(False, None)]
    assert any(each.extra["stopped_thinking"] for each in expected) == (budget != 1)
    for asynchronous, top_logprobs in ((True, None), (False, 1), (True, 1)):
        for row, wanted in zip(sampled(asynchronous, top_logprobs), expected, strict=True):
            found = row.result()
            assert replace(found, extra={}) == replace(wanted, extra={}) and found.extra.keys() == wanted.extra.keys()
            assert all(found.extra[name] == pytest.approx(value, abs=2e-3) for name, value in wanted.extra.items())
            if top_logprobs:
                with torch.inference_mode():
                    logprobs = plain(torch.tensor([row.ids])).logits[0].log_softmax(-1)
                for position in range(len(row.request.prompt_ids), row.length):
                    token, logprob, _ = row.listed[position]
                    assert (token, logprob) == (
                        row.ids[position],
                        pytest.approx(float(logprobs[position - 1, token]), abs=2e-3),
                    )


def forced_by_hand(plain, ids):
    """The greedy answer after these ids, with no cache, and its probability."""
    answer, probability = [], 1.0
    while "}" not in TOKENIZER.decode(answer):
        with torch.inference_mode():
            top = plain(torch.tensor([[*ids, *CLOSING, *answer]])).logits[0, -1].softmax(-1).max(-1)
        answer, probability = [*answer, int(top.indices)], probability * float(top.values)
    return answer, probability


@pytest.fixture(scope="module")
def tried(ponderer):
    """Whole responses, each with the end, the score, the forced answer and its probability of every step."""
    model, plain, requests = Model(ponderer), AutoModelForCausalLM.from_pretrained(ponderer), asked(8)
    probe, found = exit_probe(model, 0.5, "topk"), []
    for request, each in zip(requests, LocalEngine(model).complete(requests, Sampling(96, 0.6)), strict=True):
        ids, scores = each.token_ids, score_response(model, probe, request, each.token_ids).scores
        texts = [TOKENIZER.decode(ids[:end]) for end in range(len(ids))]
        ends = [end for end, text in enumerate(texts) if text.endswith("\n\n") and "</think>" not in text]
        steps = [(end, scores[end - 1], *forced_by_hand(plain, [*request.prompt_ids, *ids[:end]])) for end in ends]
        found.append((request, ids, steps))
    return probe, found


def between(values, share):
    """A number with about that share of the values below it, and none close to it."""
    values = np.unique(values)
    near = range(max(0, int(share * len(values)) - 2), min(int(share * len(values)) + 2, len(values) - 1))
    place = max(near, key=lambda index: values[index + 1] - values[index])
    return values[place : place + 2].mean()


@pytest.mark.parametrize(
    ("asynchronous", "packed", "rows", "budget"),
    [(False, True, 3, None), (True, True, 3, None), (False, True, 1, 40), (True, True, 8, 40), (True, False, 3, None)],
)
def test_an_answer_that_is_not_sure_enough_leaves_no_trace_but_its_cost(
    ponderer, tried, asynchronous, packed, rows, budget, monkeypatch
):
    (probe, found), model, streamed = tried, Model(ponderer), {}
    least = between([step[1] for *_, steps in found for step in steps], 0.2)
    threshold = between([step[3] for *_, steps in found for step in steps], 0.8)
    expected = []
    for _, ids, steps in found:
        forced = [step for step in steps if step[1] >= least]
        stop = next((step for step in forced if step[3] >= threshold), None)
        discarded = sum(len(CLOSING + answer) for end, _, answer, _ in forced if not stop or end < stop[0])
        expected.append((ids[: stop[0]] + CLOSING + stop[2] if stop else ids, bool(stop), discarded))
    assert {(stopped, bool(discarded)) for _, stopped, discarded in expected} >= {(True, True), (False, True)}

    model.may_pack, model.asynchronous, admit, admitted = packed, asynchronous, Batch.admit, []
    monkeypatch.setattr(Batch, "admit", lambda self, rows: admitted.extend(rows) or admit(self, rows))
    probe = with_head(probe, combination=Combination(0.0, 1.0, 0.0, least))
    observer = ProbeObserver(
        probe,
        model.checkpoint,
        EarlyStop("think", threshold),
        lambda name, token: streamed.setdefault(name, []).append(token["token_id"]),
    )
    requests, sampling = [request for request, *_ in found], Sampling(96, 0.6, thinking_budget=budget)
    done = LocalEngine(model, rows).with_observer(observer).complete(requests, sampling)
    assert [
        (each.token_ids, each.extra["stopped_thinking"], each.extra["discarded_tokens"]) for each in done
    ] == expected
    assert sorted(streamed.values()) == sorted(each.token_ids for each in done)
    assert not packed or len(admitted) == len(requests)  # the cache is wound back, and nothing is read twice
    for request, each in zip(requests, done, strict=True):
        offline = score_response(model, probe, request, each.token_ids)
        assert each.extra["scores"] == pytest.approx(offline.scores, abs=2e-4)
        assert each.extra["confidences"] == pytest.approx(offline.confidences, abs=2e-3)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("sampling", [Sampling(96, 0.6, thinking_budget=11), Sampling(len(CLOSING) + 9, 0.6)])
def test_discarded_answers_count_against_no_budget_or_limit(ponderer, asynchronous, sampling):
    model = Model(ponderer)
    model.asynchronous, probe = asynchronous, exit_probe(model, 0.5, combination=Combination(0.0, 0.0, -1.0, 0.0))
    done, plain = (each.complete(asked(6), sampling) for each in (stopping(model, probe, 0.5), LocalEngine(model)))
    assert any(each.extra["discarded_tokens"] for each in done)
    for each, wanted in zip(done, plain, strict=True):
        assert (each.token_ids, each.finish_reason) == (wanted.token_ids, wanted.finish_reason)
        assert wanted.extra.items() <= each.extra.items()


def test_it_stops_only_before_the_budget_and_where_an_answer_fits(ponderer):
    model = Model(ponderer)
    engine = stopping(model, exit_probe(model, 0.0), 0.0)
    for sampling, marks in (
        (Sampling(96, thinking_budget=9), {"stopped_thinking": True, "budget_reached": False}),
        (Sampling(96, thinking_budget=1), {"stopped_thinking": False, "budget_reached": True, "thinking_closed_at": 2}),
        (Sampling(len(CLOSING) + 4), {"stopped_thinking": False}),
    ):
        for each in engine.complete(asked(3), sampling):
            assert marks.items() <= each.extra.items()


@pytest.fixture(scope="module")
def offline(studied):
    """The test set's whole traces, each with the step at which its store says that the probe stops it."""
    probe, store = probekit.load_probe(studied.folder / "exit-probe"), studied.folder / "activations/picks.zarr"
    steps = (store := probekit.open_store(store)).steps.assign(score=probe.scores(store))
    steps = steps[steps["forced_tokens"].notna()]
    stops = steps[probe.combination(steps["score"], steps["forced_confidence"]) >= probe.guarantee.threshold]
    stops = stops.drop_duplicates("id").set_index("id").to_dict("index")
    return {
        each["id"]: each | {"stop": stops.get(each["id"])} for each in read_jsonl(studied.folder / "graded/picks.jsonl")
    }


def assert_as_offline(traces, offline):
    assert len(traces) == len(offline) and len({each.get("thinking_closed_at") for each in traces}) > 1
    for trace in traces:
        whole, stop = offline[trace["id"]]["response_token_ids"], offline[trace["id"]]["stop"]
        assert trace["stopped_thinking"] == bool(stop) and trace["finish_reason"] == "stop"
        if stop:
            answer = TOKENIZER.encode(f"{{{stop['forced_answer']}}}")
            assert trace["response_token_ids"] == whole[: stop["end"]] + CLOSING + answer
            assert (trace["thinking_closed_at"], len(CLOSING + answer)) == (stop["end"], stop["forced_tokens"])
            assert trace["score"] == pytest.approx(stop["score"], abs=2e-3)
        else:
            assert trace["response_token_ids"] == whole


def test_generate_monitor_and_solve_stop_where_the_store_says(studied, offline, ponderer, picks, tmp_path):
    options = {"model": ponderer, "probe": studied.folder / "exit-probe", "stop": "think", "samples": 1}
    problems, out = picks(range(200, 230), "2"), tmp_path / "t.jsonl"
    traces = read_jsonl(probekit.generate(problems, out=out, **options))
    assert {each["sampling"]["temperature"] for each in traces} == {0.6}  # as in training, and not generate's default
    assert_as_offline(traces, offline)
    (_, probe, *_) = studied["early_exit"]["sets"][1]["rules"]
    stopped = [each for each in traces if each["stopped_thinking"]]
    assert len(stopped) == 30 and probe["tokens"] == pytest.approx(
        np.mean([each["thinking_closed_at"] - 1 + each["discarded_tokens"] for each in stopped])
    )
    with pytest.raises(ProbekitError, match=r"sampled another way.*stop"):
        probekit.generate(problems, out=out, model=ponderer, samples=1, temperature=0.6, prompt_template="{question}")
    other = probekit.load_probe(options["probe"])
    other = with_head(other, guarantee=replace(other.guarantee, threshold=0.123))
    with pytest.raises(ProbekitError, match=r"sampled another way.*probe"):
        probekit.generate(problems, out=out, temperature=0.6, **options | {"probe": other})
    probekit.extract(out, model=ponderer, out=tmp_path / "s.zarr", signals="topk", pool="steps", force_answers=True)
    with pytest.raises(ProbekitError, match="sampled with --stop think"):
        probekit.probe(tmp_path / "s.zarr", out=tmp_path / "again", early_exit=True, risk=0.3)

    events = list(probekit.monitor(prompts=problems, batch_size=8, **options))
    assert_as_offline([each for each in events if each["event"] == "trace"], offline)
    streamed = [each["token_id"] for each in events if each["event"] == "token" and each["id"] == traces[0]["id"]]
    assert streamed == traces[0]["response_token_ids"]

    results = probekit.solve(problems, out=tmp_path / "solved", view=1, **options)
    assert_as_offline(read_jsonl(*(tmp_path / "solved/samples").glob("*.jsonl")), offline)
    assert results["chosen"]["accuracy"] == pytest.approx(probe["accuracy"])
    assert "the exit probe's own" in (tmp_path / "solved/report.html").read_text()


def test_a_report_promises_nothing_for_other_sampling(studied, ponderer, picks, tmp_path):
    options = {"probe": studied.folder / "exit-probe", "stop": "think", "transfer": True, "temperature": 0.9}
    results = probekit.solve(picks([300]), model=ponderer, out=tmp_path, samples=1, view=0, **options)
    assert any("--temperature is 0.9" in note for note in results["notes"])
    assert "none of that is promised" in (tmp_path / "report.html").read_text()


def test_the_token_limit_is_part_of_the_calibration_if_it_cut_a_trace_off(asking, picks, tmp_path):
    """Such a trace had no right answer to lose."""
    options = asking | {"max_new_tokens": 54, "signals": "mlp", "layers": 0, "early_exit": True, "risk": 0.3}
    results = probekit.run(train=picks(range(100, 150)), out=tmp_path, **options)
    probe = probekit.load_probe(results.folder / "exit-probe")
    assert 0 < probe.guarantee.cut_off < probe.guarantee.trials
    assert not any(sampling_changes(probe, Sampling(limit, 0.6)) for limit in (53, 54))
    with pytest.raises(ProbekitError, match="--max-new-tokens is 55, where training had 54"):
        given = {"model": asking["model"], "probe": probe, "stop": "think", "max_new_tokens": 55}
        probekit.monitor(prompt="Pick 100", **given)


def test_serve_stops_the_requests_that_the_calibration_covers(studied, ponderer, tmp_path):
    with served(tmp_path, model=ponderer, probe=studied.folder / "exit-probe", stop="think") as server:
        choices = server.chat("Pick 150", n=6, seed=1, logprobs=True, top_logprobs=2).choices
        chunks = list(server.chat("Pick 150", seed=1, stream=True))
        turns = [{"role": role, "content": "Pick 150"} for role in ("user", "assistant", "user")]
        others = [server.chat("Pick 150", temperature=0), server.chat(messages=turns)]
    for each in choices:
        answer = ("A" in each.message.reasoning) + 2 * ("B" in each.message.reasoning)
        assert each.message.content == f"{ANSWER_CUE}{{{answer}}}"
        assert "hijk" not in each.message.reasoning
        assert min(token.logprob for token in each.logprobs.content) > -100
        assert {len(token.top_logprobs) for token in each.logprobs.content} == {2}
        assert each.finish_reason == "stop" and each.probekit["stopped_thinking"] and each.probekit["final"]
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == choices[0].message.content
    assert not any("stopped_thinking" in each.choices[0].probekit for each in others)
    assert others[0].choices[0].message.reasoning.strip().endswith("hijklmnopq")


def test_what_the_guarantee_does_not_cover_is_refused(ponderer, probe_for, picks, tmp_path, no_weights):
    model, problems, other = Model(ponderer, dtype="float32"), picks([1]), probe_for(ponderer)
    probe, unfit = (
        replace(exit_probe(model, 0.5), sampling=[{"temperature": 0.6, "top_p": 1.0}]),
        exit_probe(model, None),
    )
    options = {"model": ponderer, "probe": probe, "stop": "think", "out": tmp_path / "t.jsonl"}
    no_weights()
    for command, given, words in (
        (probekit.generate, {"temperature": 1.0}, "--temperature is 1.0, where training had 0.6"),
        (probekit.generate, {"stop": None}, "only to stop thinking"),
        (probekit.generate, {"probe": other}, "needs an exit probe"),
        (probekit.generate, {"probe": unfit}, "has no threshold"),
        (probekit.solve, {"thinking_budget": 8}, "--thinking-budget is 8, where training had None"),
        (probekit.solve, {"probe": other, "risk": 0.1}, "run --early-exit"),
        (probekit.solve, {"risk": 0.01}, "calibrated at --risk 0.05"),
        (probekit.solve, {"calibration": problems}, "needs no --calibration"),
        (probekit.solve, {"strategy": "best-of-n"}, "does not predict correctness"),
        (probekit.solve, {"stop": None}, "is an exit probe"),
    ):
        with pytest.raises(ProbekitError, match=words):
            command(problems, **options | given)
    for command in (probekit.score, probekit.steer):
        with pytest.raises(ProbekitError, match="is an exit probe"):
            command(problems, model=ponderer, probe=probe, out=tmp_path / "out")
