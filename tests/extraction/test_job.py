import inspect
import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from support.families import save_family
from support.tiny import CHAT, make_tokenizer, random_traces, read_jsonl, save_model, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.core.cache import cache_key, code_digest
from probekit.models.extraction import job
from probekit.models.extraction.capture import Capture
from probekit.models.signals.spans import Spans
from probekit.store.groups import LABELS, Groups, commit, discard

TRACES = random_traces({9: [12, 17, 30], 20: [33, 5], 4: [40]})


@pytest.fixture
def extract(tmp_path, model):
    def call(traces=TRACES, out="s.zarr", file="t.jsonl", **options):
        path = write_jsonl(tmp_path / file, traces)
        return probekit.extract(path, out=tmp_path / out, **{"model": model, "dtype": "float32"} | options)

    return call


@pytest.fixture
def replayed(monkeypatch):
    """The signals and trace ids of each batch that is replayed."""
    calls, replay = [], job.replay_batches

    def spy(encoder_for, grids, settings, model, batches):
        def watched():
            for batch in batches:
                calls.append((sorted(grids), sorted(trace.id for trace, _ in batch)))
                yield batch

        return replay(encoder_for, grids, settings, model, watched())

    monkeypatch.setattr(job, "replay_batches", spy)
    return calls


def edited_model(model, folder, edit):
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_only_what_is_missing_is_replayed(extract, replayed):
    extract(TRACES[:4], signals="mlp", layers=[0])
    extract(TRACES[:4], signals="mlp", layers=[0])
    extract(TRACES[:4], signals=["residual"], pool=["last"])
    store = extract(signals="mlp", layers=[0])
    first = ["t0", "t1", "t2", "t3"]
    assert replayed == [(["mlp"], first), (["residual"], first), (["mlp", "residual"], ["t4", "t5"])]
    whole = extract(out="whole.zarr", signals=["mlp", "residual"])
    for feature in (("mlp", 0, "mean"), ("residual", 2, "last")):
        assert_allclose(store.features(*feature), whole.features(*feature), atol=1e-4)


def test_an_interrupted_job_keeps_its_work_and_resumes(extract, monkeypatch, tmp_path, replayed):
    batches = job.gather

    def interrupt(*arguments):
        yield from islice(batches(*arguments), 2)
        if len(arguments[0]) > 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job, "gather", interrupt)
        extract(batch_tokens=1)
    assert probekit.info(tmp_path / "s.zarr")["traces"] == 2
    store = extract(batch_tokens=1)
    assert sorted(ids[0] for _, ids in replayed) == list(store.traces["id"]) == [trace["id"] for trace in TRACES]
    assert np.array_equal(store.features("mlp", 1), extract(out="whole.zarr", batch_tokens=1).features("mlp", 1))


def test_labels_are_corrected_and_erased_without_replay_but_not_by_the_file_that_they_were_graded_from(
    extract, replayed
):
    ungraded = [trace | {"correct": None} for trace in TRACES]
    extract()
    flipped = [trace | {"correct": not trace["correct"], "grade_reason": "by hand"} for trace in TRACES]
    extract(flipped)
    assert list(extract(ungraded, file="ungraded.jsonl").traces["correct"]) == [trace["correct"] for trace in flipped]
    assert extract(ungraded).traces["correct"].isna().all()
    assert len(replayed) == 1


def test_each_file_of_a_store_is_brought_up_to_date_by_itself(extract, replayed):
    extract(TRACES[:3], file="a.jsonl")
    extract(TRACES[3:], file="b.jsonl")
    store = extract([TRACES[2], TRACES[0]], file="a.jsonl")
    assert list(store.traces["id"]) == ["t2", "t0", "t3", "t4", "t5"]
    assert store.pending_traces == 0
    assert list(extract(file="joined.jsonl").traces["id"]) == [trace["id"] for trace in TRACES]
    assert list(extract(TRACES[4:], file="joined.jsonl").traces["id"]) == ["t4", "t5"]
    assert len(replayed) == 2


def test_a_moved_folder_still_knows_its_files(model, tmp_path):
    (tmp_path / "old").mkdir()
    probekit.extract(write_jsonl(tmp_path / "old/t.jsonl", TRACES), model=model, out=tmp_path / "old/s.zarr")
    new = (tmp_path / "old").rename(tmp_path / "new")
    assert len(probekit.extract(write_jsonl(new / "t.jsonl", TRACES[:2]), model=model, out=new / "s.zarr").traces) == 2


def test_a_store_that_names_no_sources_loses_deleted_rows_too(model, tmp_path):
    """Its tables are made as the first release made them."""
    store = probekit.extract(TRACES[:4], model=model, out=tmp_path / "s.zarr").path
    probekit.extract(TRACES[4:], model=model, out=store)
    for name, table in Groups(store, LABELS).sound.items():
        discard(store, f"{LABELS}/{name}")
        old = {key: value for key, value in table.items() if key not in ("current", "source", "left_out", "crc32")}
        commit(store, LABELS, name, old, {"id": table["id"]})
    second = probekit.extract(write_jsonl(tmp_path / "t.jsonl", TRACES[1:3]), model=model, out=store)
    assert list(second.traces["id"]) == ["t1", "t2", "t4", "t5"]


def test_answer_values_of_other_code_are_computed_again_and_never_mixed(extract, monkeypatch):
    traces = [{"id": name, "question": "q", "response": "So it is \\boxed{12}. Bye."} for name in "ab"]
    options = {"signals": "mlp", "layers": 1, "pool": ["answer", "mean"]}
    with monkeypatch.context() as patch:
        patch.setattr(job, "ANSWER_RULE", "earlier")
        positions = Spans.positions
        patch.setattr(Spans, "positions", lambda spans, pool: positions(spans, pool.replace("answer", "last")))
        extract(traces[:1], file="a.jsonl", **options)
        old = extract(traces[1:], file="b.jsonl", **options).features("mlp", 1, "answer")
    with pytest.raises(ProbekitError, match="for 1 of its 2 traces"):
        extract(traces[:1], file="a.jsonl", **options | {"pool": "mean"}).features("mlp", 1, "answer")
    new = extract(traces[1:], file="b.jsonl", **options).features("mlp", 1, "answer")
    assert_allclose(new, extract(traces, out="fresh.zarr", **options).features("mlp", 1, "answer"), atol=1e-4)
    assert not np.allclose(new, old, atol=1e-2)


def test_the_code_that_finds_an_answer_has_not_changed_unnoticed():
    """A replay costs hours, so an edit alone causes none. If yours can move a span, give `ANSWER_RULE` a new value."""
    finders = "answers languages mentions questions replies statements units values words"
    code = code_digest("data/references.py", *(f"data/grading/{name}.py" for name in finders.split()))
    assert cache_key(code=code, span=inspect.getsource(Spans._answer)) == "30c5a01cc78250573b7564c0c92f965c"


def test_other_thinking_tags_give_another_think_pool(extract):
    traces = [{"question": "q", "response": "<hm>one</hm> two"}]
    assert np.isnan(extract(traces, pool="think").features("mlp", 1, "think")).all()
    assert np.isfinite(extract(traces, pool="think", thinking_tags=["<hm>", "</hm>"]).features("mlp", 1, "think")).all()


def test_ids_that_were_left_after_an_edit_are_never_replayed(extract, model, tmp_path):
    own = probekit.generate("builtin", model=model, out=tmp_path / "own.jsonl", limit=1, samples=3, max_new_tokens=9)
    first, second, third = read_jsonl(own)
    edited = [
        first | {"response": "It is 7."},
        second | {"response": second["response"] + " "},
        third | {"prompt": "Be brief. " + third["prompt"]},
        TRACES[0] | {"response": "It is 8.", "prompt": "Another prompt"},
    ]
    read = [make_tokenizer().decode(ids) for _, ids in extract(edited).sequences("token_ids")]
    assert read == [trace["prompt"] + trace["response"] for trace in edited]
    with pytest.raises(ProbekitError, match="is not in the prompt that it was sampled with"):
        extract([first | {"question": "Another question"}])


def test_reasoning_is_replayed_even_if_the_ids_hold_only_the_reply(extract):
    tokenizer = make_tokenizer()
    trace = {"question": "q", "reasoning": "Add 3 and 4.", "response": "It is 7."}
    with_ids = trace | {"response_token_ids": tokenizer.encode("It is 7.", add_special_tokens=False)}
    ((_, ids),) = extract([with_ids]).sequences("token_ids")
    assert "Add 3 and 4." in tokenizer.decode(ids)
    assert np.array_equal(ids, next(extract([trace], out="plain.zarr").sequences("token_ids"))[1])


def test_a_signal_that_some_traces_lack_is_unfinished_not_filled_in(extract):
    extract(TRACES[:2], signals="mlp")
    extract(TRACES[2:], file="others.jsonl", signals="mlp")
    store = extract(TRACES[:2], signals="residual")
    assert list(store.describe()["unfinished_signals"]) == ["residual"]
    with pytest.raises(ProbekitError, match="for 4 of its 6 traces"):
        store.features("residual", 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [3]}, "no layer 3. Give --layers from 0 to 2"),
        ({"signals": ["logits"]}, "no choice 'logits'"),
        ({"question_column": "body"}, "body"),
        ({"dtype": "bfloat16"}, "dtype float32 there, bfloat16 here"),
        ({"first_tokens": 8}, "first_tokens 16 there, 8 here"),
        ({"signals": "ig", "ig_steps": 3}, "in ig, steps 2 there, 3 here"),
        ({"out": "t.jsonl"}, "not a probekit store"),
        ({"out": "."}, "not a probekit store"),
        ({"device": "cuda:99"}, "cuda:99 is not available"),
        ({"traces": [TRACES[0] | {"response_token_ids": [7, 8]}]}, "another tokenizer made them"),
        ({"traces": [TRACES[2] | {"id": "t0"}], "file": "other.jsonl"}, "t0 has changed since t.jsonl listed it"),
        ({"traces": TRACES[1:], "file": "other.jsonl"}, "2 traces from t.jsonl, and these are only 1 of them"),
        ({"traces": [TRACES[0] | {"id": "new", "response_token_ids": [400]}]}, "knows only 400 tokens"),
        ({"traces": [{"id": "long", "question": "q", "response": "1" * 3000}]}, "long is too long: 30.*holds 2048"),
    ],
)
def test_mistakes_are_refused_before_the_weights_load(extract, no_weights, tmp_path, options, message):
    before = extract(TRACES[:2], signals=["mlp", "ig"], ig_steps=2).describe()
    no_weights()
    with pytest.raises(ProbekitError, match=message):
        extract(**options)
    assert probekit.info(tmp_path / "s.zarr") == before


def test_long_traces_can_be_skipped(extract, capsys):
    store = extract([*TRACES, {"id": "long", "question": "q", "response": "1" * 3000}], skip_long=True)
    assert len(store.traces) == len(TRACES)
    assert "left out 1 trace(s). Trace long is too long" in capsys.readouterr().err


def test_other_weights_are_refused_but_a_moved_model_is_not(extract, model, tmp_path):
    extract(TRACES[:2])
    assert len(extract(TRACES[:3], model=shutil.copytree(model, tmp_path / "moved")).traces) == 3
    edited = edited_model(model, tmp_path / "edited", lambda w: w["model.layers.1.mlp.up_proj.weight"][5, 7].add_(0.1))
    with pytest.raises(ProbekitError, match=r"weights \w+ there, \w+ here"):
        extract(model=edited)


def test_overflow_is_an_error_not_a_stored_infinity(extract, model, tmp_path):
    loud = edited_model(model, tmp_path / "loud", lambda w: w["model.layers.1.mlp.down_proj.weight"].mul_(6e4))
    with pytest.raises(ProbekitError, match="not finite in float16"):
        extract(model=loud, dtype="float16", signals="mlp")
    assert abs(extract(model=loud, out="wide.zarr").features("mlp", 1, "last")).max() > 65504


@pytest.mark.parametrize("signals", ["topk", "mlp"])
def test_only_foreign_tokens_are_called_implausible(extract, model, tmp_path, capsys, signals):
    own = probekit.generate("builtin", model=model, out=tmp_path / "own.jsonl", limit=4, max_new_tokens=20)
    probekit.extract(own, model=model, out=tmp_path / "own.zarr", signals=signals)
    messages = capsys.readouterr().err
    assert "<|start|>assistant" in messages
    assert "implausible" not in messages
    assert "do not spell" not in messages
    extract([TRACES[0] | {"response": "edited"}, *TRACES[1:]], signals=signals)
    messages = capsys.readouterr().err
    assert "implausible" in messages
    assert "in 1 trace(s), such as t0, the token ids do not spell" in messages


def test_a_batch_that_runs_out_of_memory_is_split(extract, monkeypatch):
    expected, run = extract(out="whole.zarr").features("mlp", 2), Capture.launch

    def limited(capture):
        if len(capture._forward.traces) > room:
            raise torch.OutOfMemoryError
        return run(capture)

    monkeypatch.setattr(Capture, "launch", limited)
    room = 2
    assert_allclose(extract().features("mlp", 2), expected, atol=1e-4)
    room = 0
    with pytest.raises(ProbekitError, match="One trace alone does not fit"):
        extract(out="none.zarr")


def test_the_default_store_is_under_activations(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    probekit.extract(write_jsonl(tmp_path / "mine.jsonl", TRACES), model=model)
    assert probekit.info("activations/mine.zarr")["traces"] == len(TRACES)


def test_pools_added_at_other_layers_stay_exactly_as_asked(extract):
    extract(TRACES[:4], signals="mlp", layers=0)
    extract(TRACES[:4], signals="mlp", layers=1, pool="mean")
    described = extract(signals="mlp", layers=0).describe()
    assert not described["unfinished_signals"]
    assert described["signals"]["mlp"] == {
        "layers": [0],
        "pools": ["first", "last", "prompt"],
        "also": [{"layers": [0, 1], "pools": ["mean"]}],
    }


@pytest.mark.parametrize(("other", "cut_off"), [("So 9.\n</think>\n\n9", [True, False]), ("9", [True, True])])
def test_a_span_that_only_the_template_opens_can_show_a_trace_was_cut_off(extract, model_of, capsys, other, cut_off):
    traces = [{"question": "q", "response": response} for response in ("It is 18. But wait, if", other)]
    assert list(extract(traces, model=model_of(template=CHAT + "<think>\n")).traces["cut_off"]) == cut_off
    assert "never close" in capsys.readouterr().err


def test_first_tokens_that_would_show_a_traces_length_are_refused(extract, tmp_path, no_weights):
    longrope = save_family(tmp_path / "phi", "phi3")
    no_weights()
    with pytest.raises(ProbekitError, match=r"LongRoPE.*--pool without first and prompt"):
        extract(model=longrope)


def test_a_dump_of_rendered_prompts_is_not_rendered_again(extract):
    prompt = "<|start|>user\nq1<|end|>\n<|start|>assistant\n"
    store = extract([{"prompt": prompt, "response": "It is 4.<|end|>\n"}])
    assert make_tokenizer().decode(next(store.sequences("token_ids"))[1]) == prompt + "It is 4."


def test_the_same_weights_under_another_config_are_another_model(extract, no_weights, tmp_path):
    stretched = save_model(tmp_path / "yarn", rope_parameters={"rope_type": "yarn", "factor": 4.0})
    store, other = extract(TRACES[:2]), extract(model=stretched, out="other.zarr")
    assert store.recipe["weights"] == other.recipe["weights"]
    no_weights()
    with pytest.raises(ProbekitError, match=r"in config, in rope_parameters, .*rope_type default there, yarn here"):
        extract(model=stretched)
    with pytest.raises(ProbekitError, match="config"):
        probekit.probe(store.path, test=other.path, out=tmp_path / "results")


def test_blocks_in_another_order_are_another_model(extract, model, tmp_path):
    def swap(weights):
        for name in [name for name in weights if "layers.0." in name]:
            other = name.replace("layers.0.", "layers.1.")
            weights[name], weights[other] = weights[other], weights[name]

    extract(TRACES[:2])
    with pytest.raises(ProbekitError, match=r"weights \w+ there"):
        extract(model=edited_model(model, tmp_path / "swapped", swap))


def test_a_job_stopped_between_two_passes_still_gives_new_traces_everything(extract, monkeypatch):
    extract(TRACES[:3])
    extract(TRACES[:3], signals="mlp", pool="tokens", layers=1)
    writers = [job.Writer]
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(job, "Writer", lambda *arguments: writers.pop()(*arguments))
        extract()
    assert len(dict(extract().sequences("mlp.tokens", 1))) == len(TRACES)


def test_a_tool_call_is_replayed_even_if_the_ids_hold_only_the_text(model_of, tmp_path):
    template = CHAT.replace("<|end|>", "{% for c in m.tool_calls or () %}{{ c.function | tojson }}{% endfor %}<|end|>")
    tokenizer, call = make_tokenizer(), {"function": {"name": "delete_all", "arguments": {}}}
    trace = {
        "question": "q",
        "response": "On it.",
        "tool_calls": [call],
        "response_token_ids": tokenizer.encode("On it."),
    }
    store = probekit.extract([trace], model=model_of(template=template), out=tmp_path / "s.zarr", signals="topk")
    assert "delete_all" in tokenizer.decode(next(store.sequences("token_ids"))[1])


def test_a_prompt_option_that_no_trace_would_take_is_refused(extract):
    own = {
        "question": "q",
        "prompt": "<|start|>system\nBe brief.<|end|>\n<|start|>user\nQ: q<|end|>\n",
        "response": "r",
    }
    for option in ({"system": "Be a pirate."}, {"prompt_template": "Ask {question}"}):
        with pytest.raises(ProbekitError, match="would change nothing"):
            extract([own], **option)
    assert len(extract([own], system="Be brief.", prompt_template="Q: {question}").traces) == 1
    assert len(extract([own, {"question": "p", "response": "r"}], system="Be a pirate.").traces) == 2
