"""--thinking-budget, against plain sampling that is cut and continued by hand."""

import sys
from dataclasses import replace

import pytest
from support.probes import MEMBERS
from support.scripted import scripted
from support.tiny import make_tokenizer, read_jsonl

import probekit
from probekit import ProbekitError
from probekit.core.console import progress
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.engines.scheduling import SequenceState
from probekit.inference.monitoring.observer import ProbeObserver, score_response
from probekit.models.model import Model

TOKENIZER = make_tokenizer()
(OPEN,), (CLOSE,), CLOSING = (TOKENIZER.encode(text) for text in ("<think>", "</think>", "\n</think>\n\n"))
BARE = {"prompt_template": "{question}", "max_new_tokens": 48}


def asked(count, start=""):
    texts = (f"<|start|>user\nPick {100 + 7 * seed}<|end|>\n<|start|>assistant\n{start}" for seed in range(count))
    return [Request(tuple(TOKENIZER.encode(text)), seed, question=text) for seed, text in enumerate(texts)]


def by_hand(engine, request, sampling):
    """The tokens, and where the closing tag was put, with no budget in the engine."""
    plain = replace(sampling, thinking_budget=None)
    tokens = engine.complete([request], plain)[0].token_ids
    due = sampling.thinking_budget + (request.prompt_ids[-1] != OPEN)
    if OPEN not in (request.prompt_ids[-1], tokens[0]) or CLOSE in tokens[:due] or len(tokens) < due:
        return tokens, None
    return engine.complete([replace(request, opening=(*tokens[:due], *CLOSING))], plain)[0].token_ids, due


@pytest.mark.parametrize(("asynchronous", "packed"), [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize(("start", "budget"), [("", 2), ("", 11), ("<think>", 5), ("", 22)])
def test_it_gives_the_tokens_and_scores_of_closing_by_hand(thinker, probe_for, asynchronous, packed, start, budget):
    """Several tokens are drawn at once on a GPU. The span may open among them, or close just before its budget."""
    model, sampling, requests = Model(thinker), Sampling(48, thinking_budget=budget), asked(5, start)
    model.may_pack, probe = packed, probekit.load_probe(probe_for(thinker, "mlp", "mean", 1, "steps", MEMBERS))
    expected = [by_hand(LocalEngine(model), request, sampling) for request in requests]
    assert any(due for _, due in expected) == (budget < 22)
    model.asynchronous, engine = asynchronous, LocalEngine(model, 3)
    plain = engine.complete(requests, sampling)
    observed = engine.with_observer(ProbeObserver(probe, model.checkpoint)).complete(requests, sampling)
    for found in (plain, observed):
        assert [(each.token_ids, each.extra.get("thinking_closed_at")) for each in found] == expected
        assert [each.extra["budget_reached"] for each in found] == [due is not None for _, due in expected]
    for request, each in zip(requests, observed, strict=True):
        offline = score_response(model, probe, request, each.token_ids)
        assert each.extra["scores"] == pytest.approx(offline.scores, abs=2e-4)
        assert each.extra["confidences"] == pytest.approx(offline.confidences, abs=2e-3)


def written(model, text, budget, limit=60, **request):
    """What a response becomes if the model would write this text, and then dots."""
    sampling, wanted = Sampling(limit, thinking_budget=budget), TOKENIZER.encode(text + "." * limit)
    row = SequenceState("", replace(asked(1)[0], **request), sampling, 2048, None, TOKENIZER)
    checkpoint = Model(model).checkpoint
    while not row.completion:
        row.accept([row.forced.get(len(row.tokens), wanted[len(row.tokens)])], [], checkpoint)
    return TOKENIZER.decode(row.tokens).rstrip("."), row.result().extra["budget_reached"]


def test_only_thinking_is_counted_and_a_tag_is_written_once(model):
    block = "<meta_cognition>xxxxxxxx</meta_cognition>"
    assert written(model, f"{block}<think>xxxxxx", 3) == (f"{block}<think>xxx\n</think>\n\n", True)
    assert written(model, "xx <think>xxxxxx", 3, 20) == ("xx <think>xxxxxx", False)  # it only talks of the tag
    assert written(model, "<think>xx</think>xxxx", 3, 20) == ("<think>xx</think>xxxx", False)
    assert written(model, "<think>xxxxxx", 3, 8) == ("<think>xxxxxx", False)  # no reply would fit
    assert written(model, "[[xx]x", 3, 20, thinking_tags=("[[", "]]")) == ("[[xx]]", True)


def test_a_long_trace_gets_a_label_and_its_budget_is_part_of_its_file(thinker, picks, tmp_path, capsys):
    options = {"model": thinker, "samples": 2, "prompt_template": "{question}", "max_new_tokens": 22}
    problems, out = picks(range(100, 104)), tmp_path / "t.jsonl"
    cut = probekit.grade(probekit.generate(problems, out=tmp_path / "cut.jsonl", **options), out=tmp_path / "a.jsonl")
    assert all(each["correct"] is None and "budget_reached" not in each for each in read_jsonl(cut))
    assert "or a --thinking-budget" in capsys.readouterr().err
    probekit.generate(problems, out=out, thinking_budget=4, **options)
    assert "8 of 8 new traces reached the thinking budget" in capsys.readouterr().err
    for each in read_jsonl(probekit.grade(out, out=tmp_path / "b.jsonl")):
        assert (each["correct"], each["budget_reached"]) == ("<think>A" in each["response"], True)
    for path, budget in ((out, 5), (out, None), (tmp_path / "cut.jsonl", 4)):
        with pytest.raises(ProbekitError, match=f"thinking_budget .* there, {budget} here"):
            probekit.generate(problems, out=path, thinking_budget=budget, **options)


def test_a_probe_brings_the_budget_of_its_traces(thinker, probe_for):
    probe = probekit.load_probe(probe_for(thinker))
    probe = replace(probe, sampling=[BARE | {"thinking_budget": 4}])
    for given, due in ((None, 5), (6, 7)):
        *tokens, trace = probekit.monitor(model=thinker, probe=probe, prompt="Pick 100", thinking_budget=given)
        assert trace["thinking_closed_at"] == due and trace["score"] is not None
        assert [each["token_id"] for each in tokens] == trace["response_token_ids"]


def test_eval_keeps_budgets_apart(thinker, picks, tmp_path, monkeypatch):
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)
    for budget in (None, 4):
        probekit.eval("accuracy", picks([100]), model=thinker, out=tmp_path, samples=1, thinking_budget=budget, **BARE)
    assert [each.get("budget_reached") for each in read_jsonl(tmp_path / "replies.jsonl")] == [None, True]
    assert f"{thinker} (thinking budget: 4)" in (tmp_path / "results.json").read_text()


def test_a_budget_that_cannot_be_kept_is_refused(model, tmp_path, no_weights, monkeypatch):
    options = {"model": model, "out": tmp_path / "t.jsonl", "thinking_budget": 64}
    no_weights()
    with pytest.raises(ProbekitError, match="no room for an answer"):
        probekit.generate("builtin", max_new_tokens=64, **options)
    with scripted(str) as server, pytest.raises(ProbekitError, match="cannot be kept on a server"):
        probekit.generate("builtin", server=server.url, **options)
    assert not server.prompts
    monkeypatch.setattr("probekit.models.text.formats", lambda: ())
    with pytest.raises(ProbekitError, match="needs a model that thinks"):
        probekit.generate("builtin", **options)


def test_the_bar_moves_while_no_trace_finishes(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress("generate", 2, "trace") as bar:
        for tokens, finished in ((10, 1), (20, 0), (30, 0)):
            bar.last_print_t -= 1
            bar.set_postfix(tokens=tokens, refresh=False)
            bar.update(finished)
            assert f"tokens={tokens}" in capsys.readouterr().err
