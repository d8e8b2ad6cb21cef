"""In a chat with several of the assistant's turns, each is a step, and pools cover those turns alone."""

import importlib.util
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import reference
from support.tiny import CHAT, make_tokenizer, read_jsonl

import probekit
from probekit import ProbekitError
from probekit.data.options import TraceOptions
from probekit.data.trace_files import read_traces
from probekit.models.extraction.encoding import Encoder
from probekit.models.model import Model

TAU_BENCH = Path(__file__).parents[3] / "shared/data/tau_bench"
WITH_CALLS = CHAT.replace("<|end|>", "{% for c in m.tool_calls or () %}{{ c.function | tojson }}{% endfor %}<|end|>")
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": {"properties": {}}}}]
CALL = '{"name": "find", "arguments": {"n": 4}}'


def turn(role, content):
    return {"role": role, "content": content}


def calling(content=None):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "find", "arguments": '{"n": 4}'}}
    return turn("assistant", content) | {"tool_calls": [call]}


ASKING, SURE, TOLD = turn("user", "Book?"), turn("user", "Sure? "), turn("assistant", "One.\n\nTwo.")
RESULT = turn("tool", "Seat 9") | {"tool_call_id": "abcdefghi", "name": "find"}
AGENT = [turn("system", "Help."), ASKING, calling(), RESULT, TOLD, SURE, calling(), RESULT, turn("assistant", "Yes.")]
WRITTEN = [CALL, "One.\n\nTwo.", CALL, "Yes."]


def encoded(row, tokenizer, stops=("<|end|>",), **options):
    config, stop_ids = SimpleNamespace(vocab_size=len(tokenizer)), tokenizer.convert_tokens_to_ids(list(stops))
    (trace,) = read_traces(TraceOptions.of({"traces": [row], **options}))
    return Encoder(SimpleNamespace(tokenizer=tokenizer, stop_ids=stop_ids, config=config), 16)(trace).spans


def texts_of(spans):
    """All that is replayed, and each turn that is pooled."""
    ids = np.concatenate([spans.prompt, spans.response])
    turns = spans.turns or [(len(spans.prompt), len(ids))]
    return spans.tokenizer.decode(ids), [spans.tokenizer.decode(ids[start:end]) for start, end in turns]


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer(WITH_CALLS)


@pytest.mark.parametrize(
    ("row", "pooled"),
    [
        ({"messages": AGENT}, WRITTEN),
        ({"traj": [*AGENT, turn("user", "Bye.")]}, WRITTEN),
        ({"traj": AGENT[:-1]}, WRITTEN[:-1]),
        ({"traj": AGENT, "instruction": "Help.", "reward": 1}, WRITTEN),
        ({"messages": AGENT, "response": "Yes."}, WRITTEN),
        ({"messages": [turn("assistant", "Hi!"), ASKING, TOLD]}, ["Hi!", WRITTEN[1]]),
        ({"messages": [ASKING, TOLD, calling("So: "), turn("assistant", "")]}, [WRITTEN[1], f"So: {CALL}", "<|end|>"]),
        ({"prompt": AGENT[:6], "completion": AGENT[6:8]}, [CALL]),
        ({"prompt": AGENT[:6], "completion": AGENT[6:]}, WRITTEN[2:]),
        ({"messages": AGENT[:6], "response": "No."}, ["No."]),  # as with few-shot examples
        ({"messages": AGENT, "question": "Sure?", "response": "Yes."}, WRITTEN[2:]),
    ],
)
def test_the_turns_that_are_pooled(tokenizer, row, pooled):
    assert texts_of(encoded(row, tokenizer))[1] == pooled


def test_the_model_reads_its_template_up_to_the_last_reply_also_after_grading(tokenizer, tmp_path):
    rendered = tokenizer.apply_chat_template(
        json.loads(json.dumps(AGENT).replace('"{\\"n\\": 4}"', '{"n": 4}')), tokenize=False
    )
    row = {"traj": [*AGENT, turn("user", "Bye.")], "answer": "yes"}
    (graded,) = read_jsonl(probekit.grade([row], out=tmp_path / "g.jsonl"))
    assert graded["later_turns"] == [turn("user", "Bye.")]
    for each in (row, graded):
        assert texts_of(encoded(each, tokenizer)) == (rendered.removesuffix("<|end|>\n"), WRITTEN)


def test_every_pool_equals_the_plain_mean_of_the_assistants_tokens(model_of, tokenizer, tmp_path):
    model, pools = model_of(template=WITH_CALLS), ["mean", "first", "last", "prompt", "steps", "tokens"]
    rows = [{"id": "a", "messages": AGENT}, {"id": "b", "messages": AGENT[:5]}]
    store = probekit.extract(rows, model=model, out=tmp_path / "s.zarr", signals=["topk", "mlp"], layers=1, pool=pools)
    ids, steps = next(store.sequences("token_ids"))[1].tolist(), []
    header, end = tokenizer.encode("<|start|>assistant\n"), tokenizer.eos_token_id
    for start in (i + len(header) for i in range(len(ids)) if ids[i : i + len(header)] == header):
        steps.append(list(range(start, [*ids, end].index(end, start))))
    own, plain = sum(steps, []), reference.per_token(reference.load(model), ids[:1], ids[1:])  # noqa: RUF017
    covered = {"mean": own, "first": steps[0][:16], "last": own[-1:], "prompt": [own[0] - 1]}
    for signal, layer, values in (("mlp", 1, plain["mlp"][1]), ("topk", None, plain["topk"][0])):
        for pool, positions in covered.items():
            np.testing.assert_allclose(store.features(signal, layer, pool)[0], values[positions].mean(0), atol=1e-4)
        np.testing.assert_allclose(next(store.sequences(f"{signal}.tokens", layer))[1], values[own], atol=1e-4)
        means = [values[each].mean(0) for each in steps]
        np.testing.assert_allclose(store.step_features(signal, layer, ids=["a"]), means, atol=1e-4)
    assert store.steps.query("id == 'a'")["end"].tolist() == np.cumsum(list(map(len, steps))).tolist()
    assert store.steps["id"].tolist() == [*"aaaabb"]
    assert store.traces.loc[0, ["prompt_tokens", "response_tokens"]].tolist() == [len(ids) - len(own), len(own)]
    assert np.flatnonzero(next(store.response_masks())[2]).tolist() == own
    (_, question, response), (_, offsets) = next(store.texts()), next(store.sequences("token_offsets"))
    assert (question, response) == ("Book?\n\nSure? ", "\n\n".join(WRITTEN))
    assert [response[start:end] for start, end in offsets] == [tokenizer.decode(ids[each]) for each in own]


def test_a_template_without_tools_is_refused_with_a_remedy_that_works(model, no_weights, tmp_path):
    rows, out = [{"messages": AGENT, "tools": TOOLS}], tmp_path / "s.zarr"
    no_weights()
    with pytest.raises(ProbekitError, match=r"leaves out the chat's tool_calls and tools\..*--tools-as-text"):
        probekit.extract(rows, model=model, out=out)
    text, pooled = texts_of(encoded(rows[0], make_tokenizer(), tools_as_text=True))
    assert pooled == [each.replace(CALL, f"<tool_call>\n{CALL}\n</tool_call>") for each in WRITTEN]
    assert text.index("Help.") < text.index("Finds.") < text.index("Book?")
    assert text.count("<|start|>user\n<tool_response>\nSeat 9\n</tool_response><|end|>") == 2


def test_what_is_too_long_is_counted_in_the_store_and_beside_the_figures(model, tmp_path):
    chats = [[turn("user", f"Book {n}?" * (900 if n < 2 else 1)), *AGENT[2:]] for n in range(14)]
    rows = [{"traj": chat, "reward": float(n % 2)} for n, chat in enumerate(chats)]
    extraction = {"signals": ["mlp", "topk"], "layers": 1, "pool": "mean", "tools_as_text": True, "skip_long": True}
    options = extraction | {"train": rows, "response_column": "traj", "model": model, "out": tmp_path / "study"}
    with pytest.raises(ProbekitError, match=r"Give --label-column one of: .*reward"):
        probekit.run(**options)
    probekit.extract(rows, model=model, out=tmp_path / "study/activations/train.zarr", **extraction | {"pool": "last"})
    results = probekit.run(**options, label_column="reward", skip_embeddings=True)
    assert {each["pool"] for each in results["features"]} == {"mean"}
    viewer = json.loads((tmp_path / "study/viewer.json").read_text())
    for each in viewer["examples"] + viewer["stacked_examples"]:
        assert each["tokens"]["scores"][-1] == pytest.approx(each["score"], abs=1e-3)
    shown = viewer["examples"][0]["tokens"]
    read = "".join(text for text, margin in zip(shown["texts"], shown["margins"], strict=True) if margin is not None)
    assert "Seat 9" in "".join(shown["texts"]) and read.split()[-1].endswith("Yes.") and "Seat" not in read
    store = probekit.open_store(tmp_path / "study/activations/train.zarr")
    assert (len(store.traces), probekit.info(store)["too_long"], len(store.turns)) == (12, 2, 12)
    assert any("lacks 2 of 14 traces" in note for note in results["notes"])
    scored = read_jsonl(probekit.score(rows[2:], model=model, probe=tmp_path / "study/probe", out=tmp_path / "o.jsonl"))
    expected = probekit.load_probe(tmp_path / "study/probe").scores(store)
    np.testing.assert_allclose([row["score"] for row in scored], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "stops", "as_text"),
    [
        *((name, ["<|im_end|>"], False) for name in ("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_thinking_2507")),
        ("llama3_1", ["<|eot_id|>"], False),
        ("gptoss", ["<|call|>", "<|return|>"], False),
        ("glm4moe", ["<|user|>"], False),
        ("mistral", ["</s>"], True),
        ("gemma3", ["<end_of_turn>"], True),
        ("smollm2", ["<|im_end|>"], True),
    ],
)
def test_real_templates_give_each_turn_and_nothing_of_another(name, stops, as_text):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("the real templates come with TRL")
    tokenizer = make_tokenizer((Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text())
    tokenizer.add_tokens(stops)
    tokenizer.bos_token = "<|start|>"
    tokenizer.eos_token = stops[0]
    text, pooled = texts_of(encoded({"messages": AGENT, "tools": TOOLS}, tokenizer, stops, tools_as_text=as_text))
    assert text.count("Seat 9") == 2
    for found, inside in zip(pooled, ["find", "One.\n\nTwo.", "find", "Yes."], strict=True):
        assert inside in found
        assert not any(other in found for other in ("Seat", "Book", "Sure", "user", "assistant", *stops))
    assert pooled[1].endswith("Two.")


@pytest.mark.skipif(not TAU_BENCH.is_dir(), reason="the public data is not in ../shared/data")
def test_tau_bench_is_read_as_it_is(real_model):
    traces = list(read_traces(TraceOptions(traces=TAU_BENCH, tools_as_text=True)))
    rows, encoder = json.loads(next(TAU_BENCH.iterdir()).read_text()), Encoder(Model(real_model), 16)
    assert (len(traces), len({trace.problem_id for trace in traces})) == (160, 40)
    for trace, row in list(zip(traces, rows, strict=True))[::40]:
        replies = [each for each in row["traj"] if each["role"] == "assistant"]
        for found, reply in zip(texts_of(encoder(trace).spans)[1], replies, strict=True):
            assert found.partition("<tool_call>")[0].strip() == (reply["content"] or "").strip()
            assert found.endswith("</tool_call>") == bool(reply.get("tool_calls"))
