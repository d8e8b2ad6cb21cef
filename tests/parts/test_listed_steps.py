"""What a store keeps of a response's steps and tokens, for labels on them."""

from itertools import pairwise

import pytest
from support.tiny import make_tokenizer, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.models.text import decode


def extracted(model, tmp_path, rows, pool):
    traces = write_jsonl(tmp_path / "traces.jsonl", [{"question": "Why?", **row} for row in rows])
    return probekit.extract(traces, model=model, out=tmp_path / "store", signals="residual", layers=[0], pool=[pool])


def step_texts(store):
    ids = dict(store.sequences("token_ids"))
    for name, prompt in zip(store.traces["id"], store.traces["prompt_tokens"], strict=True):
        ends = [0, *store.steps["end"][store.steps["id"] == name]]
        yield [decode(make_tokenizer(), ids[name][prompt:][a:b]).strip() for a, b in pairwise(ends)]


def test_a_list_of_steps_has_exactly_those_steps(model, tmp_path):
    lists = [["One.", "Two,\n\nstill two.", "Three é."], ["Only\n\none\n\nstep."], ["a", "a", "a"]]
    rows = [{"steps": each} for each in lists]
    rows.append({"response": "First line\nsecond line\n", "steps": ["First line", "second line"]})
    rows.append({"response": "Not those\n\nsteps", "steps": ["x", "y", "z"]})
    store = extracted(model, tmp_path, rows, "steps")
    assert list(step_texts(store)) == [*lists, ["First line", "second line"], ["Not those", "steps"]]
    assert len(store.step_features("residual", 0)) == 11


@pytest.mark.parametrize("steps", [["", "b"], ["a", " ", "c"], ["a", ""]])
def test_an_empty_step_is_refused_since_it_would_shift_the_labels(model, tmp_path, steps, no_weights):
    no_weights()
    with pytest.raises(ProbekitError, match="has no token of its own"):
        extracted(model, tmp_path, [{"steps": steps}], "steps")


def test_each_stored_token_has_its_characters(model, tmp_path):
    store = extracted(model, tmp_path, [{"response": "So é is 日本."}], "tokens")
    ((_, offsets),), ((_, values),) = store.sequences("token_offsets"), store.sequences("residual.tokens", 0)
    assert len(offsets) == len(values)
    assert "".join("So é is 日本."[a:b] for a, b in dict.fromkeys(map(tuple, offsets))) == "So é is 日本."
