"""`score`, `monitor` and `serve` with a probe of steps or of tokens."""

from dataclasses import replace

import pytest
from support.serving import served
from support.tiny import make_tokenizer, read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.cli.output import print_events
from probekit.probes.outputs import read_predictions


@pytest.fixture(params=["step", "token"])
def probe(request, studies):
    return probekit.load_probe(studies[request.param].folder / "probe")


def assert_same(live, offline, probe):
    scores, *others = probe.locator.fields
    for ours, theirs in zip(live, offline, strict=True):
        assert ours[scores] == pytest.approx(theirs[scores], abs=1e-4)
        assert [ours[name] for name in others] == [theirs[name] for name in others]


def test_score_says_where_each_trace_went_wrong(studies, stores, labelled, model, tmp_path):
    rows = [row | {"spans": "mine"} for row in read_jsonl(labelled[1])]
    options = {"model": model, "out": tmp_path / "out.jsonl"}
    scored = read_jsonl(
        probekit.score(write_jsonl(tmp_path / "t.jsonl", rows), probe=studies["step"].folder / "probe", **options)
    )
    assert [len(each["step_scores"]) for each in scored] == [len(row["steps"]) for row in rows]
    marked = [each for each in scored if each["marked"]]
    assert sum(each["first_error"] == each["label"] for each in marked) > 0.8 * len(marked) and "score" not in scored[0]
    scored = read_jsonl(probekit.score(options["out"], probe=studies["token"].folder / "probe", **options))
    quoted = [[each["response"][a:b] for a, b in each["spans"]] for each in scored]
    assert quoted == [each["span_texts"] for each in scored]
    studied, offsets = read_predictions(studies["token"].folder), dict(stores[1].sequences("token_offsets"))
    for each in scored:
        own = studied[studied["id"] == each["id"]]
        assert each["token_scores"] == pytest.approx(list(own["score"]), abs=1e-3)
        flagged = "".join(each["response"][a:b] for a, b in offsets[each["id"]][own["flagged"]])
        assert "".join("".join(each["span_texts"]).split()) == "".join(flagged.split())
    assert ["########"] in quoted
    assert scored[0]["source_spans"] == "mine" and "step_scores" not in scored[0]


def test_spans_never_count_from_after_a_prefill_that_the_response_repeats(studies, model):
    probe = probekit.load_probe(studies["token"].folder / "probe")
    scorer = probekit.Scorer(replace(probe, sampling=[{"prefill": "Well, ", "prompt_template": "{question}"}]), model)
    assert len(scorer([{"question": "Why?", "response": "so ##"}])[0])
    with pytest.raises(ProbekitError, match="begins with the probe's prefill"):
        scorer([{"question": "Why?", "response": "Well, so ##"}])


def test_live_scores_equal_offline_ones(probe, thinker, tmp_path, capsys):
    probe = replace(probe, head=replace(probe.head, threshold=0.02))
    options = {"model": thinker, "probe": probe, "transfer": True}
    monitor = probekit.monitor(prompt="Pick 107", samples=3, batch_size=2, max_new_tokens=60, **options)
    events = list(monitor)
    rows = [
        {key: each[key] for key in ("id", "question", "response", "prompt_token_ids", "response_token_ids")}
        for each in monitor.traces
    ]
    offline = read_jsonl(probekit.score(write_jsonl(tmp_path / "t.jsonl", rows), out=tmp_path / "s.jsonl", **options))
    assert_same(monitor.traces, offline, probe)
    tokens = [each for each in events if each["event"] == "token" and each["id"] == offline[0]["id"]]
    expected = offline[0][probe.locator.fields[0]]
    ends = [each for each in tokens if probe.unit == "token" or "step_scores" in each]
    assert len(expected) > 2 and [each["score"] for each in ends] == pytest.approx(expected, abs=2e-4)
    assert monitor.traces[0]["score"] is None
    print_events([*tokens, monitor.traces[0]], as_json=False)
    shown = f"[step 1: P(wrong) {expected[1]:.2f}]" if probe.unit == "step" else "\n== flagged "
    assert shown in capsys.readouterr().out


def test_a_server_gives_them_whole_and_streamed(probe, thinker, tmp_path):
    options, question = {"model": thinker, "probe": probe.folder}, "Pick 107"
    with served(tmp_path, model=thinker, probe=[probe.folder, "--transfer"]) as server:
        reply = server.chat(question, seed=1, max_tokens=60)
        chunks = [each.choices[0].probekit for each in server.chat(question, seed=1, max_tokens=60, stream=True)]
    ids = {"prompt_token_ids": reply.prompt_token_ids, "response_token_ids": reply.choices[0].token_ids}
    text = make_tokenizer().decode(ids["response_token_ids"]).removesuffix("<|end|>")
    traces = write_jsonl(tmp_path / "t.jsonl", [{"question": question, "response": text, **ids}])
    offline = read_jsonl(probekit.score(traces, out=tmp_path / "s.jsonl", transfer=True, **options))
    assert_same([reply.choices[0].probekit, chunks[-1]], offline * 2, probe)
    early = [each for chunk in chunks[:-1] for each in chunk.get("new_token_scores", ())]
    early = early or [chunk["step_scores"] for chunk in chunks[:-1] if "step_scores" in chunk][-1]
    assert early == pytest.approx(offline[0][probe.locator.fields[0]][: len(early)], abs=2e-4)


def test_commands_that_need_a_score_of_the_whole_trace_refuse_it(probe, model, tmp_path, no_weights):
    no_weights()
    options = {"model": model, "probe": probe, "out": tmp_path / "out"}
    for command in (probekit.solve, probekit.steer):
        with pytest.raises(ProbekitError, match=f"scores each {probe.unit}"):
            command("builtin:easy", **options)
    with pytest.raises(ProbekitError, match="Only a probe of whole traces"):
        probekit.recalibrate("store.zarr", probe=probe, out=tmp_path / "out")
    with pytest.raises(ProbekitError, match="needs an exit probe"):
        probekit.solve("builtin:easy", stop="think", **options)
    with pytest.raises(ProbekitError, match=f"is a study of {probe.unit}s"):
        probekit.compare([probe.folder.parent, probe.folder.parent / ".." / probe.unit], out=tmp_path / "both")
