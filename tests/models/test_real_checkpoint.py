import pytest
from numpy.testing import assert_allclose
from support import reference
from support.tiny import read_jsonl, write_jsonl

import probekit

pytestmark = pytest.mark.heavy


def test_a_real_model_answers_and_its_signals_equal_the_reference(tmp_path, real_model):
    question = "Kim had 11 apples and lost 6. How many apples does Kim have now?"
    problems = write_jsonl(tmp_path / "p.jsonl", [{"question": question, "answer": "5"}])
    options = {"model": real_model, "dtype": "float32", "prompt_template": "{question}"}
    traces = probekit.generate(
        problems, out=tmp_path / "t.jsonl", samples=1, temperature=0, max_new_tokens=120, **options
    )
    (trace,) = read_jsonl(probekit.grade(traces, out=traces))
    assert (trace["finish_reason"], trace["correct"]) == ("stop", True)

    store = probekit.extract(traces, out=tmp_path / "s.zarr", **options)
    pair = trace["prompt_token_ids"], trace["response_token_ids"]
    expected = reference.per_token(reference.load(real_model), *pair)
    for signal, layer in (("topk", None), ("mlp", 29), ("attention", 15)):
        mean = expected[signal][layer or 0][reference.positions(signal, "mean", *pair)].mean(0)
        assert_allclose(store.features(signal, layer)[0], mean, atol=1e-4 * abs(mean).max())
