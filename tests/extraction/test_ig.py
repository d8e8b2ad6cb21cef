import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference
from support.tiny import CONFIGS, make_tokenizer, write_jsonl

import probekit

QUESTION = "Ann has 3 apples and buys 4 more. How many apples does Ann have now?"
RESPONSE = "Ann has 3 apples and buys 4 more, so she has 3 + 4 apples in total. That is \\boxed{71} apples."


def attribute(folder, model, response=RESPONSE, **options):
    path = write_jsonl(folder / "t.jsonl", [{"question": QUESTION, "response": response}])
    store = probekit.extract(path, model=model, out=folder / "s.zarr", signals="ig", dtype="float32", **options)
    return store, *(next(store.sequences(name))[1] for name in ("token_ids", "ig.tokens", "ig.completeness"))


def expected_for(model, ids, targets, steps):
    tokenizer = make_tokenizer()
    kept, (newline,) = len(tokenizer.encode("<|start|>user\n")), tokenizer.encode("\n")
    baseline = [token if place < kept or token < 5 else newline for place, token in enumerate(ids[: max(targets)])]
    return reference.integrated_gradients(reference.load(model), ids, baseline, targets, steps)


@pytest.mark.parametrize("kind", CONFIGS)
def test_attributions_equal_captums(tmp_path, model_of, kind):
    store, ids, tokens, (error, at_input, at_baseline) = attribute(tmp_path, model_of(kind), ig_steps=5)
    start = store.traces["prompt_tokens"][0]
    expected, end, beginning = expected_for(model_of(kind), ids.tolist(), range(start, start + 16), 5)
    tolerance = 1e-3 * abs(expected).max()
    assert_allclose(tokens, expected, atol=tolerance)
    assert (at_input, at_baseline) == pytest.approx((end, beginning), abs=1e-3)
    assert error == pytest.approx(abs(expected.sum() / (end - beginning) - 1), rel=0.02, abs=2e-3)
    bins = [expected[[p for p in range(len(expected)) if p * 16 // len(expected) == b]] for b in range(16)]
    assert_allclose(store.features("ig")[0], [b.sum() for b in bins] + [abs(b).sum() for b in bins], atol=4 * tolerance)


@pytest.mark.parametrize(("kind", "repeats"), [("qwen3", 1), ("qwen3", 30), ("gpt2", 30)])
def test_the_answer_can_be_the_target_even_far_into_a_trace(tmp_path, model_of, kind, repeats):
    response = "Ann has 3 apples and buys 4 more, so we add them up again. " * repeats + "It is \\boxed{71}."
    _, ids, tokens, _ = attribute(tmp_path, model_of(kind), response, ig_steps=3, ig_target="answer")
    targets = [len(ids) - 4, len(ids) - 3]
    assert make_tokenizer().decode(ids[targets]) == "71"
    expected = expected_for(model_of(kind), ids.tolist(), targets, 3)[0]
    assert_allclose(tokens, expected, atol=1e-3 * abs(expected).max())


@pytest.mark.parametrize(("kind", "repeats"), [("qwen3", 1), ("gemma2", 1), ("qwen3", 25)])
def test_samples_that_share_a_prompt_get_their_own_attributions(tmp_path, model_of, kind, repeats):
    responses = [RESPONSE, "7", "", "<think>She buys 4 more.</think>7"]
    path = write_jsonl(tmp_path / "t.jsonl", [{"question": QUESTION * repeats, "response": each} for each in responses])
    store = probekit.extract(
        path, model=model_of(kind), out=tmp_path / "s.zarr", signals="ig", dtype="float32", ig_steps=3
    )
    ids, tokens = dict(store.sequences("token_ids")), dict(store.sequences("ig.tokens"))
    for row, skipped in ((0, 0), (1, 0), (3, 1)):
        name, start = store.traces["id"][row], store.traces["prompt_tokens"][row] + skipped
        expected = expected_for(model_of(kind), ids[name].tolist(), range(start, len(ids[name]))[:16], 3)[0]
        assert_allclose(tokens[name], expected, atol=1e-3 * abs(expected).max())


def test_enough_steps_reach_completeness(tmp_path, model):
    _, _, tokens, (error, at_input, at_baseline) = attribute(tmp_path, model, ig_steps=200)
    assert error < 0.01
    assert np.sum(tokens) == pytest.approx(at_input - at_baseline, rel=0.01)
