import json
import shutil

import numpy as np
import pytest
import torch
from support import reference
from support.tiny import CHAT, CONFIGS, make_tokenizer, read_jsonl, write_jsonl
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import probekit
from probekit import ProbekitError
from probekit.core.files import exclusive
from probekit.data.problems import Problem
from probekit.engines.chat import CachedChatClient
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.engines.requests import GenerationConfig
from probekit.engines.sampler import draw
from probekit.models.model import Model
from probekit.models.runners.cache import KVCache


@pytest.fixture
def generate(tmp_path, model):
    def call(out="t.jsonl", problems="builtin", **options):
        defaults = {"model": model, "limit": 3, "samples": 2, "max_new_tokens": 12, "dtype": "float32"}
        return read_jsonl(probekit.generate(problems, out=tmp_path / out, **defaults | options))

    return call


def with_generation_config(model, folder, **settings):
    shutil.copytree(model, folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("kind", CONFIGS)
def test_sampling_equals_one_uncached_forward_pass_for_each_token(model_of, kind):
    model, plain = Model(model_of(kind), dtype="float32"), reference.load(model_of(kind))
    model.stop_ids, model.batch_tokens = frozenset(range(2, 400, 40)), 40  # rows end at different times
    prompts = [tuple(range(10, 10 + length)) for length in (30, 30, 3, 11, 11, 11)]
    requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts)]
    completions = LocalEngine(model).complete(requests, Sampling(80))
    assert len({len(completion.token_ids) for completion in completions}) > 2
    for request, completion in zip(requests, completions, strict=True):
        with torch.no_grad():
            logits = plain(torch.tensor([[*request.prompt_ids, *completion.token_ids]])).logits[0]
        running = logits[len(request.prompt_ids) - 1 :].double().softmax(-1).cumsum(-1).numpy()
        uniforms = np.random.default_rng(request.seed).random(81)
        *drawn, closing = (np.searchsorted(row, uniform) for row, uniform in zip(running, uniforms, strict=False))
        assert completion.token_ids == drawn
        assert closing in model.stop_ids if completion.finish_reason == "stop" else len(drawn) == 80


@pytest.mark.parametrize(
    "sampling",
    [Sampling(1), Sampling(1, 0.5), Sampling(1, 1.3, 0.9), Sampling(1, 1, 0.3), Sampling(1, 0.7, 0.8, 20)],
    ids=str,
)
def test_tokens_follow_the_distribution_that_transformers_defines(sampling):
    logits = 2 * torch.randn(1, 1100, generator=torch.Generator().manual_seed(0))
    expected = TemperatureLogitsWarper(float(sampling.temperature))(None, logits)
    expected = TopPLogitsWarper(sampling.top_p)(None, TopKLogitsWarper(sampling.top_k or 1100)(None, expected))
    count = 8000
    tokens = draw(logits.expand(count, -1), (torch.arange(count).double() + 0.5) / count, sampling)
    shares, probabilities = torch.bincount(tokens, minlength=1100) / count, expected.softmax(-1)[0]
    assert (shares - probabilities).abs().max() <= 1.01 / count
    assert not shares[probabilities == 0].any()


def test_a_cache_that_outgrows_its_limit_is_not_copied_for_every_token():
    cache, columns = KVCache(torch.tensor([3, 2]), 4), set()
    for _ in range(100):
        cache.advance(1)
        cache.store(0, slice(None), *torch.ones(2, 2, 1, 1, 4))
        columns.add(cache._layers[0][0].shape[2])
    assert columns == {7, 72, 137}


@pytest.mark.parametrize("hardship", ["little room", "out of memory", "late reads"])
def test_preemption_and_late_reads_change_no_token(model, monkeypatch, hardship):
    engine = LocalEngine(Model(model, dtype="float32"))
    engine.model.stop_ids = frozenset(range(2, 400, 80))
    requests = [Request(tuple(range(10, 13 + seed // 2)), seed) for seed in range(12)]
    expected, sizes, attend = engine.complete(requests, Sampling(70)), [], KVCache.attend

    def watched(cache, call):
        sizes.append(len(call.query) * cache.length)
        if hardship == "out of memory" and sizes[-1] > 150:
            raise torch.OutOfMemoryError
        return attend(cache, call)

    monkeypatch.setattr(KVCache, "attend", watched)
    if hardship == "little room":
        monkeypatch.setattr("probekit.engines.kinds.local.cache_room", lambda _: 150)
    engine.model.asynchronous = hardship == "late reads"
    assert engine.complete(requests, Sampling(70)) == expected
    assert (max(sizes) < 165) if hardship == "little room" else (max(sizes) > 150)


def test_greedy_equals_transformers(generate, model):
    plain = reference.load(model)
    for trace in generate(temperature=0, samples=1):
        prompt = trace["prompt_token_ids"]
        expected = plain.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)[0, len(prompt) :]
        assert trace["response_token_ids"] == [token for token in expected.tolist() if token != 2]


def test_a_trace_records_its_prompt_ids_and_settings(generate):
    tokenizer = make_tokenizer()
    trace = generate(system="Be brief.", prompt_template="Q: {question} \\boxed{}", temperature=0.6, seed=4)[1]
    assert trace["prompt"] == (
        f"<|start|>system\nBe brief.<|end|>\n<|start|>user\nQ: {trace['question']} \\boxed{{}}<|end|>\n"
        "<|start|>assistant\n"
    )
    assert tokenizer.decode(trace["prompt_token_ids"]) == trace["prompt"]
    assert tokenizer.decode(trace["response_token_ids"]) == trace["response"]
    assert trace["id"] == f"{trace['problem_id']}-1"
    assert trace["sampling"].items() >= {"temperature": 0.6, "top_p": 1, "top_k": None, "seed": 4}.items()


def test_the_box_is_asked_for_once(generate, tmp_path):
    problems = write_jsonl(tmp_path / "p.jsonl", [{"question": "1+1?"}, {"question": "2+2? Use \\boxed{}."}])
    assert [trace["prompt"].count("\\boxed{}") for trace in generate(problems=problems, samples=1)] == [1, 1]


def test_samples_depend_on_the_seed_but_not_on_the_batch(generate):
    traces = generate()
    assert len({trace["response"] for trace in traces}) == 6
    assert generate("single.jsonl", batch_size=1) == traces
    assert generate("more.jsonl", samples=3)[:2] == traces[:2]
    other = generate("other.jsonl", problems="builtin:easy", limit=None, samples=1, max_new_tokens=3)
    reseeded = generate("seed.jsonl", problems="builtin:easy", limit=None, samples=1, max_new_tokens=3, seed=1)
    assert sum(a["response"] == b["response"] for a, b in zip(other, reseeded, strict=True)) < 4


def test_the_checkpoint_gives_stop_tokens_and_nothing_else(generate, model, tmp_path):
    plain = generate()
    stop = plain[0]["response_token_ids"][5]
    options = {"do_sample": True, "top_k": 1, "temperature": 0.1, "repetition_penalty": 5.0, "eos_token_id": [2, stop]}
    traces = generate("o.jsonl", model=with_generation_config(model, tmp_path / "m", **options))
    assert traces[0]["finish_reason"] == "stop"
    for before, after in zip(plain, traces, strict=True):
        ids = before["response_token_ids"]
        assert after["response_token_ids"] == (ids[: ids.index(stop)] if stop in ids else ids)


def test_a_response_ends_with_the_context(generate, model_of):
    for trace in generate(
        model=model_of("gpt2", n_positions=64),
        problems="builtin:easy",
        prompt_template="{question}",
        max_new_tokens=500,
    ):
        total = len(trace["prompt_token_ids"]) + len(trace["response_token_ids"])
        assert total == 64 if trace["finish_reason"] == "length" else total < 64


def test_thinking_that_the_prompt_opened_and_the_model_never_closed_is_cut_off(generate, model_of, tmp_path):
    folder = with_generation_config(
        model_of(template=CHAT + "<think>\n"), tmp_path / "m", eos_token_id=[*range(5, 200)]
    )
    assert {trace["finish_reason"] for trace in generate(model=folder)} == {"stop"}
    graded = read_jsonl(probekit.grade(tmp_path / "t.jsonl", out=tmp_path / "g.jsonl"))
    assert {(trace["correct"], trace["grade_reason"]) for trace in graded} == {(None, "cut off while thinking")}


@pytest.mark.parametrize("kept", [0.001, 0.4, 0.999])
def test_a_file_cut_at_any_byte_resumes_to_the_same_traces(generate, tmp_path, kept):
    whole, content = generate(), (tmp_path / "t.jsonl").read_bytes()
    (tmp_path / "t.jsonl").write_bytes(content[: int(kept * len(content))])
    assert generate() == whole


def test_samples_and_problems_can_be_added(generate):
    first, more = generate(), generate(samples=3, limit=4)
    assert more[:6] == first
    assert len({trace["id"] for trace in more}) == len(more) == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0.5}, "temperature 1.0 there, 0.5 here"),
        ({"samples": 1}, "would not make"),
        ({"problems": "builtin:test"}, "would not make"),
        ({"problems": "absent.csv"}, "file not found"),
        ({"out": "mine.jsonl"}, "not a trace that `generate` wrote"),
        ({"out": "t.csv"}, "must end in .jsonl"),
        ({"out": "new.jsonl", "system": "1" * 3000}, "too long"),
        ({"prompt_template": "Solve it."}, "must hold {question}"),
        ({"top_p": 0}, "--top-p must be above 0"),
        ({"samples": 0}, "--samples must be at least 1"),
        ({"temperature": float("nan")}, "--temperature takes"),
    ],
)
def test_mistakes_are_refused_before_the_weights_load(generate, no_weights, tmp_path, options, message):
    generate()
    (tmp_path / "mine.jsonl").write_text('{"question": "mine"}')
    before = {path: path.read_bytes() for path in tmp_path.glob("*.jsonl")}
    no_weights()
    with pytest.raises(ProbekitError, match=message):
        generate(**options)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.jsonl")} == before


def test_another_model_or_a_second_writer_is_refused(generate, model_of, tmp_path):
    generate()
    with pytest.raises(ProbekitError, match="weights"):
        generate(model=model_of(seed=1))
    with exclusive(tmp_path / "t.jsonl"), pytest.raises(ProbekitError, match="Another command is writing"):
        generate(samples=3)


@pytest.mark.parametrize("recorded", [True, False])
def test_samples_from_before_a_change_of_stop_tokens_are_refused(generate, model, tmp_path, no_weights, recorded):
    traces = generate()
    for trace in traces if not recorded else ():
        trace["sampling"] = {
            name: value
            for name, value in trace["sampling"].items()
            if name not in ("stop_token_ids", "context", "tokenizer")
        }
    write_jsonl(tmp_path / "t.jsonl", traces)
    assert generate() == traces
    folder = with_generation_config(model, tmp_path / "m", eos_token_id=[2, traces[0]["response_token_ids"][3]])
    no_weights()
    with pytest.raises(ProbekitError, match="stop_token_ids"):
        generate(model=folder)


def test_stored_replies_are_not_reused_under_other_stop_tokens(model, tmp_path):
    def reply(folder):
        generation = GenerationConfig(Sampling(12), 1, 0, None, None)
        client = CachedChatClient(
            LocalEngine(Model(str(folder), dtype="float32"), None), generation, tmp_path / "r.jsonl"
        )
        return client.ask([client.plain(Problem("p", "1 + 1?", "2"))])[0].response_token_ids

    whole = reply(model)
    folder = with_generation_config(model, tmp_path / "m", eos_token_id=[2, whole[3]])
    for _ in range(2):
        assert (reply(folder), reply(model)) == (whole[: whole.index(whole[3])], whole)
    assert len(read_jsonl(tmp_path / "r.jsonl")) == 2


def test_an_edited_reference_drops_a_label_but_keeps_the_users_own_columns(generate, tmp_path):
    rows = [{"question": "1+1?", "answer": "2", "topic": "sums"}, {"question": "2+2?", "answer": "5", "topic": "sums"}]
    problems = write_jsonl(tmp_path / "p.jsonl", rows)
    graded = [trace | {"correct": False, "grade_reason": "wrong", "mine": 1} for trace in generate(problems=problems)]
    write_jsonl(tmp_path / "t.jsonl", graded)
    write_jsonl(problems, [rows[0], {"question": "2+2?", "answer": "4"}])
    again = generate(problems=problems)
    assert again[:2] == graded[:2]
    kept = {name: cell for name, cell in graded[2].items() if name not in ("correct", "grade_reason", "topic")}
    assert again[2] == kept | {"answer": "4"}


def test_another_template_or_config_is_refused(generate, model_of):
    generate()
    for options, cause in (({"template": CHAT + "<think>"}, "chat_template"), ({"rms_norm_eps": 0.1}, "config")):
        with pytest.raises(ProbekitError, match=rf"{cause} \w+ there"):
            generate(model=model_of(**options), samples=3)


def test_a_template_that_prints_the_date_gives_the_same_prompt_every_day(generate, model_of):
    (trace,) = generate(model=model_of(template="{{ strftime_now('%d %B %Y') }}" + CHAT), limit=1, samples=1)
    assert trace["prompt"].startswith("01 January 2025<|start|>")
