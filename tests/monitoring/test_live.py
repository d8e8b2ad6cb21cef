"""Live scores equal offline ones, and those of the plain reference."""

import json
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit
from support import reference
from support.probes import MEMBERS, attention_probe
from support.tiny import CONFIGS, make_tokenizer, read_jsonl, write_jsonl
from transformers import AutoModelForCausalLM, StoppingCriteria

import probekit
from probekit import ProbekitError
from probekit.cli.main import main
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.inference.monitoring.observer import ProbeObserver
from probekit.models.model import Model
from probekit.models.runners.cache import KVCache
from probekit.models.signals.spans import Spans

pytestmark = pytest.mark.heavy
TOKENIZER = make_tokenizer()
QUESTIONS = ["How many apples?", "Ann has 3 pens and buys 4 more. How many pens does she have now?", "Why?"]
FLOAT32 = {"dtype": "float32"}


def plain_score(folder, probe, trace):
    probe, prompt, response = probekit.load_probe(probe), trace["prompt_token_ids"], trace["response_token_ids"]
    values = reference.per_token(reference.load(folder), prompt, response)[probe.signal][probe.layer or 0]
    return probe.predict_proba(values[reference.positions(probe.signal, probe.pool, prompt, response)].mean(0)[None])[
        0, 1
    ]


def offline(folder, probe, traces, tmp_path):
    path = write_jsonl(tmp_path / "live.jsonl", traces)
    return [each["score"] for each in read_jsonl(probekit.score(path, model=folder, probe=probe, out=path, **FLOAT32))]


def monitor_events(folder, probe, tmp_path, **options):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("\n\n".join(QUESTIONS))
    defaults = {"max_new_tokens": 40, "batch_size": 3, **FLOAT32}
    return list(probekit.monitor(model=folder, probe=probe, prompts=prompts, **defaults | options))


def in_own_generate(folder, probe, attention="eager", **options):
    network = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention)
    batch = TOKENIZER(QUESTIONS, padding=True, padding_side="left", return_tensors="pt")
    options = {"do_sample": True, "max_new_tokens": 40, **batch} | options
    torch.manual_seed(0)
    expected = network.generate(**options)
    with probekit.monitor(model=network, probe=probe) as monitor:
        torch.manual_seed(0)
        assert network.generate(**options).tolist() == expected.tolist()
    assert "generate" not in vars(network)
    assert not any(module._forward_hooks for module in network.modules())
    return monitor.traces, expected[:, batch["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("pool", ["first", "last", "mean", "prompt"])
@pytest.mark.parametrize("signal", ["topk", "mlp", "attention", "residual", "neurons"])
def test_the_last_live_score_is_the_offline_one(model, probe_for, tmp_path, signal, pool):
    probe = probe_for(model, signal, pool)
    events = monitor_events(model, probe, tmp_path)
    traces = [event for event in events if event["event"] == "trace"]
    for trace in traces:
        tokens = [event for event in events if event["event"] == "token" and event["id"] == trace["id"]]
        assert [token["token_id"] for token in tokens] == trace["response_token_ids"]
        assert "".join(token["text"] for token in tokens) == trace["response"]
        assert tokens[-1]["score"] == trace["score"]
    traces += in_own_generate(model, probe)[0]
    live = [trace["score"] for trace in traces]
    assert np.ptp(live) > 0.004
    assert live == pytest.approx(offline(model, probe, traces, tmp_path), abs=1e-4)
    assert live[0] == pytest.approx(plain_score(model, probe, traces[0]), abs=1e-4)


@pytest.mark.parametrize("partial", ["mean", "steps", None])
def test_a_stacked_probe_scores_live_as_offline(model, probe_for, tmp_path, partial):
    probe, single = probe_for(model, partial=partial, members=MEMBERS), probe_for(model, partial=partial)
    traces, others = ([e for e in monitor_events(model, p, tmp_path) if e["event"] == "trace"] for p in (probe, single))
    for trace, other in zip(traces, others, strict=True):
        assert trace["scores"][:-1] == other["scores"][:-1] and trace["scores"][-1] == trace["score"] != other["score"]
    stopped = monitor_events(model, probe, tmp_path, prefill="So {question}", stop_at=["e", "a"])[-1]
    assert stopped["finish_reason"] == "stop" and len(stopped["scores"]) == len(stopped["response_token_ids"]) < 30
    traces += [stopped | {"id": "stopped"}, *in_own_generate(model, probe)[0]]
    live = [trace["score"] for trace in traces]
    assert np.ptp(live) > 0.02
    assert live == pytest.approx(offline(model, probe, traces, tmp_path), abs=1e-4)


@pytest.mark.parametrize("stacked", [False, True])
def test_an_attention_probe_scores_live_as_offline(model, tmp_path, stacked):
    probe = attention_probe(Model(model, dtype="float32"), stacked)
    traces = [each for each in monitor_events(model, probe, tmp_path) if each["event"] == "trace"]
    live = [trace["score"] for trace in traces]
    if stacked:
        unguarded = replace(probe, head=replace(probe.head, cheap=None, fallback=None))
        assert live != pytest.approx(offline(model, unguarded, traces, tmp_path), abs=1e-3)
    else:  # each token has the score of the text so far
        ids = traces[0]["response_token_ids"][:7]
        traces.append(traces[0] | {"id": "part", "response_token_ids": ids, "response": TOKENIZER.decode(ids)})
        live.append(traces[0]["scores"][6])
    assert np.ptp(live) > 0.004 and live == pytest.approx(offline(model, probe, traces, tmp_path), abs=1e-4)


def test_an_attention_probes_state_does_not_grow_and_leaves_out_the_stop_token(model):
    probe, rows = attention_probe(Model(model)), np.random.default_rng(0).normal(size=(2000, 36))
    state, sizes, rows[-1, 2] = probe.start(rows[0]), [], 1e3
    for piece in np.split(rows, 4):
        scores = state.add(piece, [False] * len(piece))
        sizes.append(len(pickle.dumps(state)))
    ended = state.finish(Spans(TOKENIZER, np.zeros(3), np.zeros(1999), 16))
    assert len(set(sizes)) == 1 and sizes[0] < 3000 and ended == scores[-2] != scores[-1]


@pytest.mark.parametrize("kind", CONFIGS)
def test_every_architecture_can_be_monitored(model_of, probe_for, tmp_path, kind):
    folder = model_of(kind)
    probe = probe_for(folder, "attention", "mean", layer=2)  # where there are windows, this layer has one
    traces = monitor_events(folder, probe, tmp_path)[-1:] + in_own_generate(folder, probe)[0]
    traces = [trace for trace in traces if trace["response"]]
    assert len(traces) >= 3
    for trace in traces:
        assert trace["score"] == pytest.approx(plain_score(folder, probe, trace), abs=1e-4)


@pytest.mark.parametrize("pool", ["answer", "think"])
def test_spans_that_are_known_only_at_the_end_work_too(thinker, probe_for, tmp_path, pool):
    probe = probe_for(thinker, "mlp", pool)
    options = {"model": thinker, "probe": probe, "prompt": "Pick 150", "prompt_template": "{question}", **FLOAT32}
    whole, cut = (list(probekit.monitor(max_new_tokens=limit, **options))[-1] for limit in (48, 1))
    assert (whole["cut_off"], cut["cut_off"], cut["score"]) == (False, True, None)
    assert [whole["score"], None] == pytest.approx(
        offline(thinker, probe, [whole, cut | {"id": "c"}], tmp_path), abs=1e-4
    )


@pytest.mark.parametrize("partial", ["mean", "steps"])
def test_running_scores_and_confidence_follow_their_definitions(thinker, probe_for, partial):
    probe = probe_for(thinker, partial=partial)
    options = {"prompt": "Pick 150", "prompt_template": "{question}", "max_new_tokens": 48, **FLOAT32}
    trace = list(probekit.monitor(model=thinker, probe=probe, **options))[-1]
    prompt, response, head = trace["prompt_token_ids"], trace["response_token_ids"], probekit.load_probe(probe).running
    values = reference.per_token(reference.load(thinker), prompt, response)
    topk, mlp = values["topk"][0, len(prompt) :], values["mlp"][1, len(prompt) :]
    expected, score = [], 0.3
    for seen in range(1, len(response)):
        if partial == "mean" or TOKENIZER.decode(response[:seen]).endswith("\n\n"):
            margin = ((topk[:seen].mean(0) if partial == "mean" else mlp[seen - 1]) - head.centre) @ head.weight
            score = expit((0.4 * margin - 0.1) * (1 + min(np.log2(seen), 4)))
        expected.append(score)
    assert len(set(expected)) >= 4
    assert trace["scores"][:-1] == pytest.approx(expected, abs=2e-4)
    assert trace["confidences"] == pytest.approx(-topk[:, :20].mean(1), abs=1e-3)
    assert trace["thinking_tokens"] == [1, response.index(TOKENIZER.convert_tokens_to_ids("</think>"))]


@pytest.mark.parametrize("constraint", ["none", "little room", "out of memory", "late reads"])
def test_monitoring_changes_no_token_and_a_constraint_no_score(model, probe_for, monkeypatch, constraint):
    opened, probe = Model(model, **FLOAT32), probekit.load_probe(probe_for(model, "attention"))
    opened.stop_ids = opened.checkpoint.stop_ids = frozenset(range(2, 400, 80))
    requests = [Request(tuple(range(10, 13 + seed // 2)), seed) for seed in range(12)]
    engine, attend = LocalEngine(opened).with_observer(ProbeObserver(probe, opened.checkpoint)), KVCache.attend
    plain = LocalEngine(opened).complete(requests, Sampling(70))
    expected = engine.complete(requests, Sampling(70))

    def limited(cache, call):
        if len(call.query) * cache.length > 150:
            raise torch.OutOfMemoryError
        return attend(cache, call)

    if constraint == "out of memory":
        monkeypatch.setattr(KVCache, "attend", limited)
    if constraint == "little room":
        monkeypatch.setattr("probekit.models.model.total_memory", lambda _: opened.weight_bytes + 600 * 768)
    opened.asynchronous = constraint == "late reads"
    found = engine.complete(requests, Sampling(70))
    assert {each.finish_reason for each in plain} == {"stop", "length"}
    for one, other, unmonitored in zip(found, expected, plain, strict=True):
        assert (one.token_ids, one.finish_reason) == (unmonitored.token_ids, unmonitored.finish_reason)
        assert one.extra["scores"] == pytest.approx(other.extra["scores"], abs=2e-4)


def test_each_token_goes_through_the_model_once(model, probe_for):
    network, fed = AutoModelForCausalLM.from_pretrained(model), []
    with probekit.monitor(model=network, probe=probe_for(model)):
        network.model.layers[0].register_forward_hook(lambda _, __, output: fed.append(output.shape[1]))
        output = network.generate(torch.arange(5, 12)[None], max_new_tokens=9, return_dict_in_generate=True)
    assert fed == [7] + [1] * 9
    assert output.past_key_values.get_seq_length() == 15  # as without the monitor


def test_rows_that_end_early_in_the_users_batch(model, probe_for, tmp_path):
    class StopFirstRow(StoppingCriteria):
        def __call__(self, ids, scores, **_):
            return (torch.arange(len(ids)) == 0) & (ids[0, -6:] != ids[0, -6]).any() & (ids.shape[1] > 30)

    probe, ends = probe_for(model, "attention", "last"), [2, 50, 150, 250, 350]
    options = {"eos_token_id": ends, "num_return_sequences": 3, "stopping_criteria": [StopFirstRow()]}
    traces, rows = in_own_generate(model, probe, "sdpa", **options)
    for trace, row in zip(traces, rows, strict=True):
        end = next((place for place, token in enumerate(row) if token in (0, *ends)), None)
        assert (trace["response_token_ids"], trace["finish_reason"]) == (row[:end], "length" if end is None else "stop")
    assert {trace["finish_reason"] for trace in traces} == {"stop", "length"}
    assert [trace["score"] for trace in traces] == pytest.approx(offline(model, probe, traces, tmp_path), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2}, "num_beams"),
        ({"use_cache": False}, "default cache"),
        ({"attention_mask": torch.tensor([[1, 1, 0]])}, "padded on the left"),
    ],
)
def test_generation_that_cannot_be_followed_is_refused(model, probe_for, options, cause):
    network = AutoModelForCausalLM.from_pretrained(model)
    with pytest.raises(ProbekitError, match=cause), probekit.monitor(model=network, probe=probe_for(model)):
        network.generate(torch.tensor([[7, 8, 9]]), max_new_tokens=3, **options)
    assert not any(module._forward_hooks for module in network.modules())


@pytest.mark.parametrize("command", ["monitor", "score", "solve"])
@pytest.mark.parametrize("cause", ["weights differ", "config differs"])
def test_another_model_is_refused(model, model_of, probe_for, tmp_path, no_weights, command, cause):
    """Another config is refused before any weights load."""
    probe, other = probe_for(model), model_of("llama") if cause == "config differs" else model_of(seed=1)
    traces = write_jsonl(tmp_path / "t.jsonl", [{"question": "q", "response": "r"}])
    options = {
        "monitor": {"prompt": "q"},
        "score": {"traces": traces, "out": tmp_path / "o.jsonl"},
        "solve": {"problems": "builtin", "out": tmp_path / "solved", "limit": 1},
    }
    if cause == "config differs":
        no_weights()
    with pytest.raises(ProbekitError, match=cause):
        getattr(probekit, command)(model=other, probe=probe, **options[command])
    assert not list(tmp_path.glob("*.zarr"))


def test_an_ig_probe_scores_offline_and_says_that_it_cannot_run_live(model, probe_for, tmp_path):
    probe = probe_for(model, "ig", None, partial=None)
    with pytest.raises(ProbekitError, match="cannot run live"):
        probekit.monitor(model=model, probe=probe, prompt="q")
    row = {"question": "How many?", "response": "Seven.", "score": "mine", "cut_off": 0.5}
    traces = write_jsonl(tmp_path / "t.jsonl", [row])
    store = probekit.extract(traces, model=model, out=tmp_path / "s.zarr", signals="ig", ig_steps=2, **FLOAT32)
    (scored,) = read_jsonl(probekit.score(traces, model=model, probe=probe, out=tmp_path / "o.jsonl", **FLOAT32))
    assert scored["score"] == pytest.approx(probekit.load_probe(probe).probabilities(store)[0])
    assert (scored["source_score"], scored["source_cut_off"], scored["cut_off"]) == ("mine", 0.5, False)


def test_a_probe_of_whole_traces_alone_gives_no_running_score(model, probe_for, tmp_path, capsys):
    probe = probe_for(model, partial=None)
    *tokens, trace = monitor_events(model, probe, tmp_path, batch_size=1)
    assert "scores finished responses only" in capsys.readouterr().err
    assert set(trace["scores"][:-1]) == {None} and tokens[-2]["score"] is None
    assert trace["score"] == pytest.approx(plain_score(model, probe, trace), abs=1e-4)


def test_values_far_from_training_are_warned_of(thinker, trained, capsys):
    options = {"model": thinker, "probe": trained / "probe", "prompt": "Pick 150"}
    assert "warnings" not in list(probekit.monitor(**options))[-1]
    assert "warning" not in capsys.readouterr().err
    events = list(probekit.monitor(temperature=50, **options))
    assert "far from the probe's training data" in capsys.readouterr().err
    assert events[-2]["far"]
    assert events[-1]["sampling"].items() >= {"max_new_tokens": 48, "prompt_template": "{question}"}.items()


def test_the_command_prints_colour_or_json_lines(thinker, trained, model, probe_for, capsys, monkeypatch):
    arguments = ["monitor", "--model", thinker, "--probe", str(trained / "probe"), "--prompt", "Pick 150"]
    assert main([*arguments, "--json"]) == 0
    *tokens, trace = map(json.loads, capsys.readouterr().out.splitlines())
    assert len(tokens) == len(trace["response_token_ids"])
    assert (trace["score"] > 0.5) == trace["response"].endswith("\\boxed{1}")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert main(arguments) == 0
    printed = capsys.readouterr().out
    assert "\x1b[38;2;" in printed
    text = re.sub(r"  \[P\(right\).*?\]", "", re.sub(r"\x1b\[[\d;]+m", "", printed))
    assert text.startswith(f"{trace['response']}\n== P(right) {trace['score']:.2f}")

    monkeypatch.delenv("FORCE_COLOR")
    main(["monitor", "--model", model, "--probe", str(probe_for(model)), "--prompt", "q", "--max-new-tokens", "300"])
    printed = capsys.readouterr().out
    assert "\\x" in printed
    assert not re.search(r"[\x00-\x08\x0b-\x1f]", printed)


def test_an_end_token_that_the_user_does_not_stop_at_is_not_pooled(model, probe_for, tmp_path):
    probe = probe_for(model, pool="last")
    traces, _ = in_own_generate(model, probe, eos_token_id=399, forced_eos_token_id=2, max_new_tokens=6)
    assert {trace["response_token_ids"][-1] for trace in traces} == {2}
    assert [trace["score"] for trace in traces] == pytest.approx(offline(model, probe, traces, tmp_path), abs=1e-4)


def test_run_adds_step_ends_at_the_chosen_layer_alone(thinker, picks, tmp_path, monkeypatch):
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)
    options = {"samples": 4, "max_new_tokens": 48, "prompt_template": "{question}", "signals": "mlp", "pool": "mean"}
    live = probekit.run(model=thinker, train=picks(range(100, 120)), out=tmp_path, **options)["live"]
    assert (live["partial"]["pool"], live["partial"]["layer"]) == ("steps", live["selected"]["layer"])
    stored = probekit.open_store(tmp_path / "activations/picks.zarr").describe()["signals"]["mlp"]
    assert stored["also"] == [{"layers": [live["selected"]["layer"]], "pools": ["steps"]}]
