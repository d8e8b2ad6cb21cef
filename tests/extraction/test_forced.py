from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from support import reference
from support.stores import assert_same
from support.tiny import make_tokenizer, read_jsonl, taught, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.data.steps import answer_is_complete, forced_box
from probekit.models.runners.branches import PackedBranches
from probekit.models.runners.packed import PackedRunner
from probekit.models.signals import forced

TOKENIZER = make_tokenizer()
CUE = "\n</think>\n\nThe answer is \\boxed"
# What the model is taught to answer, by its last thought. Only the first five can be read.
ANSWERS = {
    "": "{C}",
    "a": "{A}",
    "b": "{B}",
    "h": "{\\frac{1}{2}}",
    "d": "{0.5}",
    "s": "{3<|end|>",
    "l": "{" + "7" * 33,
}
PROMPT = "Pick an answer, quickly.<|start|>"
CHOICES = {"choices": ["red", "green", "blue"]}


def thought(letters):
    return "<think>" + "".join(f"{letter}\n\n" for letter in letters)


TRACES = [
    {"id": "choice", **CHOICES, "answer": "A", "response": thought("babaa") + "a</think>\n\nSo.\n\nIt is \\boxed{red}"},
    {"id": "free", "answer": "2/4", "response": thought("hslhd") + "</think>\\boxed{1/2}"},
    {"id": "changed", **CHOICES, "answer": "B", "response": thought("bb") + "</think>\\boxed{A}"},
    {"id": "unreferenced", "response": thought("ad") + "b</think>\\boxed{0.5}"},
    {"id": "unfinished", "answer": "0.5", "response": thought("ad")},
    {"id": "unthinking", "response": "One.\n\n\\boxed{1}"},
]
TRACES = [{"question": "Pick", "prompt": PROMPT} | trace for trace in TRACES]


@pytest.fixture(scope="module")
def answerer(model_of, tmp_path_factory):
    begun = sorted({letters[:count] for letters in ("babaa", "hslhd", "bb", "ad") for count in range(6)})
    rows = [(TOKENIZER.encode(PROMPT + thought(each) + CUE), TOKENIZER.encode(ANSWERS[each[-1:]])) for each in begun]
    return taught(model_of(), tmp_path_factory.mktemp("answerer"), rows, 150)


def extract(folder, model, traces=TRACES, name="s", **options):
    options = {"signals": "mlp", "layers": 0, "pool": "mean", "force_answers": True, "dtype": "float32"} | options
    return probekit.extract(write_jsonl(folder / "t.jsonl", traces), model=model, out=folder / name, **options)


@torch.no_grad()
def afresh(plain, ids):
    """The text, its probability and the tokens spent, from a whole pass for each token."""
    cue, drawn, probability = TOKENIZER.encode(CUE), [], 1.0
    while True:
        best = plain(torch.tensor([ids + cue + drawn])).logits[0, -1].softmax(-1).max(0)
        drawn, probability = [*drawn, int(best.indices)], probability * float(best.values)
        text = TOKENIZER.decode(drawn)
        if text.count("{") == text.count("}") or text.endswith(("<|end|>", "\n")) or len(drawn) == 32:
            return text, probability, len(cue + drawn)


def assert_as_afresh(store, model):
    plain, tokens = reference.load(model), dict(store.sequences("token_ids"))
    starts, texts = store.traces.set_index("id")["prompt_tokens"], dict(store.sequences("forced_answers.text"))
    at_steps = store.steps.dropna(subset="forced_tokens")
    for name, rows in pd.concat([store.thinking.assign(end=store.thinking["start"]), at_steps]).groupby("id"):
        expected = [afresh(plain, tokens[name][: starts[name] + end].tolist()) for end in rows["end"]]
        text, probabilities, spent = zip(*expected, strict=True)
        assert (texts[name].tobytes().decode(), tuple(rows["forced_tokens"])) == ("".join(text), spent)
        readable = rows["forced_answer"].notna()
        assert list(rows["forced_probability"]) == pytest.approx(list(readable * np.array(probabilities)), rel=1e-3)


@pytest.fixture(scope="module")
def store(answerer, tmp_path_factory):
    return extract(tmp_path_factory.mktemp("forced"), answerer)


def column(store, name, table=None):
    table = store.steps if table is None else table
    return {key: [None if pd.isna(cell) else cell for cell in own] for key, own in table.groupby("id")[name]}


def test_each_step_of_the_thinking_has_its_answer_and_whether_that_has_settled(store, answerer):
    assert_as_afresh(store, answerer)
    half = "\\frac{1}{2}"
    assert column(store, "forced_answer") == {
        "choice": [*"BABAA", None, None, None],
        "free": [half, None, None, half, "0.5", None],
        "changed": ["B", "B", None],
        "unreferenced": ["A", "0.5", None],
        "unfinished": ["A", "0.5"],
        "unthinking": [None, None],
    }
    signs = {True: "+", False: "-", None: " "}
    found = {
        name: ["".join(signs[cell] for cell in column(store, name)[trace["id"]]).rstrip() for trace in TRACES]
        for name in ("agrees", "settled", "forced_correct")
    }
    assert found == {
        "agrees": ["-+-++", "+--++", "--", "-+", "", ""],
        "settled": ["---++", "---++", "--", "-+", "", ""],
        "forced_correct": ["-+-++", "+--++", "++", "", "-+", ""],
    }
    free = store.steps.query("id == 'free'").iloc[0]
    assert free["forced_confidence"] ** len(TOKENIZER.encode(half)) == pytest.approx(free["forced_probability"])

    thinking, closed = store.thinking.set_index("id"), len(TOKENIZER.encode(thought("bb")))
    assert list(thinking.index) == [trace["id"] for trace in TRACES[:-1]]
    assert list(thinking.loc["changed", ["start", "end", "final_answer", "settled"]]) == [1, closed, "A", False]
    assert (thinking["final_answer"]["unfinished"], thinking["forced_answer"]["free"]) == (None, "C")


@pytest.mark.parametrize("case", ["stock", "a shared start", "opened by the prompt", "out of memory", "in turns"])
def test_other_ways_to_replay_give_the_answers_of_a_plain_pass(tmp_path, answerer, monkeypatch, case):
    traces = TRACES[2:]
    if case == "stock":
        monkeypatch.setattr("probekit.models.model.may_pack", lambda _: False)
    elif case == "a shared start":
        monkeypatch.setattr("probekit.models.runners.prefixes._LEAST_SAVED", 1)
        monkeypatch.setattr("probekit.models.runners.prefixes._BLOCK", 4)
        monkeypatch.setattr("probekit.models.runners.attention._QUERY_BLOCK", 7)
        monkeypatch.setattr("probekit.models.runners.branches._MOST_BRANCHES", 5)
        traces = [trace | {"prompt": PROMPT + " " * place} for place, trace in enumerate(traces)]
    elif case == "opened by the prompt":
        traces = [{"question": "Pick", "prompt": f"{PROMPT}<think>", "reasoning": "b\n\na", "response": "1"}]
    elif case == "in turns":
        monkeypatch.setattr("probekit.models.runners.branches._MOST_BRANCHES", 2)
        update = PackedBranches.update

        def bounded(layout, call):
            tokens, call = call.query.shape[2], update(layout, call)
            assert tokens <= 2 * len(TOKENIZER.encode(CUE)) and len(set(layout._columns[0].flat) - {-1, -2}) <= 2
            return call

        monkeypatch.setattr(PackedBranches, "update", bounded)
    else:
        run = PackedRunner._run

        def limited(runner, layout, ids, *others):
            if len(getattr(layout, "_forks", ())) > 4:
                raise torch.OutOfMemoryError
            return run(runner, layout, ids, *others)

        monkeypatch.setattr(PackedRunner, "_run", limited)
    found = extract(tmp_path, answerer, traces)
    assert_as_afresh(found, answerer)
    assert list(found.thinking["start"]) == ([0] if case == "opened by the prompt" else [1, 1, 1])


def test_a_trace_that_reached_its_thinking_budget_is_forced_up_to_there(tmp_path, thinker, picks):
    options = {"model": thinker, "samples": 2, "max_new_tokens": 48, "prompt_template": "{question}"}
    traces = read_jsonl(probekit.generate(picks([107]), thinking_budget=6, out=tmp_path / "g.jsonl", **options))
    found = extract(tmp_path, thinker, traces)
    assert all(trace["budget_reached"] for trace in traces)
    assert column(found, "end", found.steps.dropna(subset="settled")) == {trace["id"]: [4] for trace in traces}
    assert set(found.thinking["final_answer"]) <= {"1", "2"}


def test_answers_are_added_to_a_store_resumed_and_regraded_with_no_second_replay(tmp_path, answerer, store):
    options = {"signals": "mlp", "layers": 0, "pool": "mean", "dtype": "float32", "model": answerer}
    plain = extract(tmp_path, answerer, force_answers=False)
    with pytest.raises(ProbekitError, match=r"none of its traces.*--force-answers"):
        _ = plain.thinking
    begun = extract(tmp_path, answerer, shard="0/2")
    with pytest.raises(ProbekitError, match="Run `probekit extract`"):
        _ = begun.steps
    parts = set(begun.path.glob("parts/*/"))
    resumed = extract(tmp_path, answerer)
    assert len(set(resumed.path.glob("parts/*/")) - parts) == 1
    assert_same(resumed, store, 1e-4)
    assert resumed.digest(plain.stored) == plain.digest(plain.stored)

    edited = write_jsonl(tmp_path / "t.jsonl", [TRACES[0] | {"answer": "B"}, *TRACES[1:]])
    regraded = probekit.extract(edited, out=resumed.path, **options)
    assert len(set(resumed.path.glob("parts/*/")) - parts) == 1
    assert column(regraded, "forced_correct")["choice"][:5] == [True, False, True, False, False]
    assert regraded.digest(regraded.stored) != resumed.digest(resumed.stored)


def exact(trace):
    return trace["extracted_answer"] == "7"


def test_forced_answers_are_graded_by_the_rules_that_graded_their_trace_or_not_at_all(tmp_path, answerer):
    """Both traces answer \\frac{1}{2} and then 0.5. The second is cut off."""
    begun = {"question": "Pick", "prompt": PROMPT, "answer": "0.5"}

    def found(final, changes=(), **options):
        traces = [begun | dict(changes) | {"response": thought("hslhd") + end} for end in (f"</think>{final}", "")]
        traces = [trace | {"id": name} for name, trace in zip("ab", traces, strict=True)]
        if options:
            given = write_jsonl(tmp_path / "given.jsonl", traces)
            traces = read_jsonl(probekit.grade(given, out=tmp_path / "graded.jsonl", **options))
        correct = column(extract(tmp_path, answerer, traces), "forced_correct")
        return correct["a"][3:5], correct["b"][3:5]

    seven, near = "\\boxed{7}", {"answer": "0.503"}
    assert found(seven, near, grader="auto") == ([False, False], [False, False])
    assert found(seven, near, tolerance=0.01) == ([True, True], [True, True])
    tables = set(tmp_path.glob("s/labels/*"))
    assert found(seven, near, tolerance=0.01)[0] == [True, True] and set(tmp_path.glob("s/labels/*")) == tables
    stale = near | {"graded_with": {"rules": "auto", "tolerance": 0.01}}
    assert found(seven, stale, grader="auto") == found(seven, stale) == ([False, False], [False, False])
    assert found(seven, grader=exact) == ([None, None], [None, None])
    assert found(seven, {"correct": True})[0] == [None, None]  # as another tool labelled it
    assert found(seven, {"correct": False, "grade_reason": "wrong by mine"})[0] == [None, None]
    assert found("\\boxed{0.5}", grader="exact") == ([False, True], [False, True])
    assert found("\\boxed{0.5}", grader=exact) == ([False, False], [None, None])


def test_traces_that_never_think_are_refused_before_the_weights_load(tmp_path, model, no_weights):
    no_weights()
    with pytest.raises(ProbekitError, match=r"none of these traces has any.*--thinking-tags"):
        extract(tmp_path, model, TRACES[-1:])


def test_no_answer_is_forced_past_the_context(tmp_path, model_of):
    found = extract(tmp_path, model_of("gpt2", n_positions=128), [{"question": "q", "response": thought("a" * 35)}])
    room = 128 - found.traces["prompt_tokens"][0] - len(TOKENIZER.encode(CUE)) - 32
    assert list(found.steps["forced_tokens"].notna()) == list(found.steps["end"] <= room)
    assert found.steps["forced_tokens"].count() > 2


@pytest.mark.parametrize(
    ("text", "box", "complete"),
    [
        ("", None, False),
        ("{\\frac{1}{2}", None, False),
        (" {\\{1\\}}. So", "{\\{1\\}}", True),
        ("{\\left\\{ x \\right.}", "{\\left\\{ x \\right.}", True),
        ("{1\n}", None, True),
        ("7{}", None, True),
    ],
)
def test_an_answer_ends_with_its_brace(text, box, complete):
    assert (forced_box(text), answer_is_complete(text)) == (box, complete)


def test_the_tokens_that_close_the_same_answer_share_its_probability():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["}.", "0}"])
    model, answer = (
        SimpleNamespace(tokenizer=tokenizer, stop_ids=()),
        forced.ForcedAnswer(0, [], tokenizer.encode("{1")),
    )
    assert answer.add(model, tokenizer.convert_tokens_to_ids(["}.", "0}", "}", "0"]), np.log([0.4, 0.3, 0.2, 0.1]))
    assert np.exp(answer.log_probability) == pytest.approx(0.6)
