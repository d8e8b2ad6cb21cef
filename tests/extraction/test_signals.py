import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import reference
from support.tiny import CHAT, CONFIGS, make_tokenizer, random_traces, write_jsonl
from torch.utils._python_dispatch import TorchDispatchMode

import probekit
from probekit.models.logits import summarise_logits

CLOSE = {"atol": 2e-4, "rtol": 2e-4}
POOLS = ["first", "last", "mean", "prompt"]
TRACES = random_traces({9: [1, 17, 70], 30: [33, 5], 2: [40]})


def extract(folder, model, traces=TRACES, name="s", **options):
    path = write_jsonl(folder / f"{name}.jsonl", traces)
    return probekit.extract(path, model=model, out=folder / f"{name}.zarr", dtype="float32", **options)


@pytest.mark.parametrize("kind", CONFIGS)
def test_signals_equal_the_eager_reference(tmp_path, model_of, kind):
    signals = ["topk", "mlp", "attention", "residual"] + ["neurons"] * (kind not in ("qwen3_moe", "mixtral"))
    store = extract(tmp_path, model_of(kind), signals=signals, pool=[*POOLS, "tokens"], attention_rows=True)
    plain = reference.load(model_of(kind))
    ids = [(trace["prompt_token_ids"], trace["response_token_ids"]) for trace in TRACES]
    expected = [reference.per_token(plain, *pair) for pair in ids]
    assert list(store.traces["id"]) == [trace["id"] for trace in TRACES]

    for signal in signals:
        for layer in [None] if signal == "topk" else range(3):
            at = [values[signal][layer or 0] for values in expected]
            for pool in POOLS:
                means = [v[reference.positions(signal, pool, *pair)].mean(0) for v, pair in zip(at, ids, strict=True)]
                assert_allclose(store.features(signal, layer, pool), means, **CLOSE, err_msg=f"{signal} {layer} {pool}")
            tokens = dict(store.sequences(f"{signal}.tokens", layer))
            for trace, values, pair in zip(TRACES, at, ids, strict=True):
                assert_allclose(tokens[trace["id"]], values[reference.positions(signal, "tokens", *pair)], **CLOSE)

    rows, top_ids = dict(store.sequences("attention.rows", 2)), dict(store.sequences("topk.ids"))
    for trace, values, (prompt, response) in zip(TRACES, expected, ids, strict=True):
        queries = [len(prompt) - 1, *reference.positions("attention", "tokens", prompt, response)]
        assert_allclose(rows[trace["id"]], values["matrices"][2][:, queries], **CLOSE)
        assert (top_ids[trace["id"]] == values["top_ids"][len(prompt) :]).mean() > 0.995  # near-ties may swap


@pytest.mark.parametrize("kind", ["qwen3", "mistral", "gemma2"])
def test_a_long_trace_is_right_and_builds_no_square_tensor(tmp_path, model_of, kind):
    traces = random_traces({100: [1200]})
    shapes = []

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            shapes.append(getattr(result, "shape", ()))
            return result

    with Shapes():
        store = extract(tmp_path, model_of(kind), traces)
    assert max(sum(size >= 1200 for size in shape[-2:]) for shape in shapes) == 1
    pair = traces[0]["prompt_token_ids"], traces[0]["response_token_ids"]
    expected = reference.per_token(reference.load(model_of(kind)), *pair)
    for signal, layer in (("mlp", 2), ("attention", 1), ("attention", 2), ("topk", None)):
        mean = expected[signal][layer or 0][reference.positions(signal, "mean", *pair)].mean(0)
        assert_allclose(store.features(signal, layer, "mean")[0], mean, **CLOSE)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma2", "gpt2"])
def test_values_do_not_depend_on_batching_or_order(tmp_path, model_of, kind):
    together = extract(tmp_path, model_of(kind), name="together")
    for name, traces, budget in (("alone", TRACES, 1), ("reversed", TRACES[::-1], 90)):
        other = extract(tmp_path, model_of(kind), traces, name, batch_tokens=budget)
        order = other.traces["id"].argsort()
        for signal, layer in (("topk", None), ("mlp", 2), ("attention", 2)):
            for pool in POOLS:
                got = other.features(signal, layer, pool)[order]
                assert_allclose(got, together.features(signal, layer, pool), atol=5e-5, rtol=5e-5)


def test_chosen_layers_equal_the_same_layers_of_a_full_store(tmp_path, model):
    full = extract(tmp_path, model, name="full")
    early = extract(tmp_path, model, name="early", signals=["mlp", "attention"], layers=[1, -3])
    assert early.describe()["signals"]["mlp"]["layers"] == [0, 1]
    for signal in ("mlp", "attention"):
        assert_allclose(early.features(signal, 1), full.features(signal, 1), atol=1e-6)


@pytest.mark.parametrize("vocab", [21, 1344, 1345, 5003])
def test_the_blockwise_top_k_is_exact(vocab):
    logits = 5 * torch.randn(70, vocab, generator=torch.Generator().manual_seed(vocab))
    logits[0, -1], logits[1, :: max(1, vocab // 64)] = 50, logits[1, :: max(1, vocab // 64)] + 30
    values, ids = summarise_logits(logits.clone(), torch.arange(70) % vocab)
    logprobs = logits.double().log_softmax(-1)
    top = logprobs.sort(descending=True)
    assert torch.equal(ids, top.indices[:, :20])
    expected = [top.values[:, :20], logprobs[range(70), torch.arange(70) % vocab], -(logprobs.exp() * logprobs).sum(1)]
    assert_allclose(values, np.column_stack(expected), atol=2e-5)


def test_entropy_stays_exact_for_a_large_vocabulary_with_offset_logits():
    logits = 3 * torch.randn(4, 151_936, generator=torch.Generator().manual_seed(0)) - 150  # as GPT-2's are
    logprobs = logits.double().log_softmax(1)
    assert_allclose(summarise_logits(logits, torch.arange(4))[0][:, 21], -(logprobs.exp() * logprobs).sum(1), atol=1e-4)


def test_a_peaked_distribution_has_the_higher_confidence():
    logits = torch.zeros(2, 100)
    logits[0, 7] = 12
    peaked, flat = -summarise_logits(logits, torch.tensor([7, 7]))[0][:, :20].mean(1)
    assert flat == pytest.approx(np.log(100))
    assert peaked > 2 * flat


THOUGHT, REPLY = "\nAnn has 3 é.\n\nShe buys 4.\n", "\n\nSo she has \\boxed{7} apples."


@pytest.mark.parametrize(
    ("template", "fields"),
    [
        (CHAT, {"response": f"<think>{THOUGHT}</think>{REPLY}<|end|>"}),
        (CHAT, {"response": REPLY.strip(), "reasoning": THOUGHT.strip()}),
        (CHAT + "<think>", {"response": f"{THOUGHT}</think>{REPLY}"}),
        (CHAT + "<think>", {"response": f"<think>{THOUGHT}</think>{REPLY}"}),
    ],
    ids=["inline", "apart", "opened by the prompt", "opened twice"],
)
def test_spans_cover_the_tokens_that_they_name(tmp_path, model_of, template, fields):
    folder, tokenizer = model_of(template=template), make_tokenizer()
    pools = ["first", "last", "think", "answer", "steps"]
    store = extract(tmp_path, folder, [{"question": "How many?", **fields}], pool=pools, first_tokens=4)

    ids = next(store.sequences("token_ids"))[1].tolist()
    text = f"<|start|>user\nHow many?<|end|>\n<|start|>assistant\n<think>{THOUGHT}</think>{REPLY}"
    assert tokenizer.decode(ids) == text
    start = store.traces["prompt_tokens"][0]
    opening, closing = (ids.index(tokenizer.convert_tokens_to_ids(tag)) for tag in ("<think>", "</think>"))
    ends = [p for p in range(start, len(ids)) if tokenizer.decode(ids[: p + 1]).endswith("\n\n")]
    spans = {
        "first": range(opening + 1, opening + 5),
        "last": [len(ids) - 1],
        "think": range(opening + 1, closing),
        "answer": [ids.index(tokenizer.convert_tokens_to_ids("7"))],
    }
    expected = reference.per_token(reference.load(folder), ids[:start], ids[start:])
    for pool, span in spans.items():
        assert_allclose(store.features("mlp", 1, pool)[0], expected["mlp"][1, span].mean(0), **CLOSE)
        assert_allclose(store.features("topk", pool=pool)[0], expected["topk"][0, span].mean(0), **CLOSE)
    assert_allclose(
        store.features("attention", 1, "first")[0], expected["attention"][1, spans["first"]].mean(0), **CLOSE
    )
    assert len(ends) == 2
    ends.append(len(ids) - 1)
    assert (next(store.sequences("steps"))[1] + start).tolist() == ends
    assert_allclose(next(store.sequences("mlp.steps", 2))[1], expected["mlp"][2, ends], **CLOSE)


def test_an_empty_span_is_nan_and_counted(tmp_path, model, capsys):
    traces = [{"question": "q", "response": ""}, {"question": "q", "response": "It is \\boxed{1}."}]
    pools = ["mean", "prompt", "answer", "think", "steps"]
    store = extract(tmp_path, model, traces, signals=["topk", "mlp", "attention", "ig"], pool=pools, ig_steps=2)
    for signal, layer in (("topk", None), ("mlp", 0), ("attention", 0)):
        empty = {pool: np.isnan(store.features(signal, layer, pool)).all(1).tolist() for pool in pools[:4]}
        assert empty == {"mean": [True, False], "prompt": [False] * 2, "answer": [True, False], "think": [True] * 2}
    assert np.isnan(store.features("ig")).all(1).tolist() == [True, False]
    assert "1 for `answer`, 1 for `ig`, 1 for `mean`, 2 for `think`" in capsys.readouterr().err


def test_bfloat16_is_stored_as_float32_and_stays_close(tmp_path, model):
    exact = extract(tmp_path, model).features("mlp", 1)
    rounded = probekit.extract(tmp_path / "s.jsonl", model=model, out=tmp_path / "b.zarr", dtype="bfloat16")
    assert rounded.features("mlp", 1).dtype == np.float32
    assert 0 < np.linalg.norm(rounded.features("mlp", 1) - exact) < 0.05 * np.linalg.norm(exact)
