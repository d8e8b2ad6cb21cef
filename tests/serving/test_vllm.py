"""Against a real vLLM. Each start takes about twenty seconds, so tests borrow the `shared` one if they can."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
from support.probes import MEMBERS, attention_probe
from support.serving import assert_offline_scores, choices_of, served
from support.tiny import read_jsonl

import probekit
from probekit import ProbekitError
from probekit.api.pipeline.options import RunOptions
from probekit.api.pipeline.run import RunJob
from probekit.engines import vllm_process
from probekit.engines.engine import EngineSetup
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.engines.kinds.vllm import VllmEngine
from probekit.engines.options import EngineOptions
from probekit.engines.plugin.messages import Setup
from probekit.engines.vllm_process import VllmProcess
from probekit.inference.monitoring.observer import ProbeObserver
from probekit.inference.monitoring.tracker import EarlyStop, ScoreTracker
from probekit.models.extraction.job import ExtractionJob
from probekit.models.model import Model
from probekit.models.options import ModelOptions
from probekit.probes.heads.exit import Combination

READABLE = (
    *(each for each in MEMBERS if each[0] != "attention"),
    ("topk", None, "prompt"),
    ("topk", None, "mean"),
    ("neurons", 2, "last"),
)
CONTEXT = 1984  # eval's prompts fit, and eight of the scored responses do not
CROWDED = [
    "block-size=32",
    "num-gpu-blocks-override=64",
    "max-num-batched-tokens=96",
    "max-num-seqs=8",
    f"max-model-len={CONTEXT}",
]


@pytest.fixture
def model(model_of):
    return model_of(head_dim=32)  # the smallest that vLLM's kernels take


@pytest.fixture
def started(monkeypatch):
    """The processes of vLLM, as they start."""
    processes, start = [], VllmProcess.__init__

    def watched(self, *arguments):
        start(self, *arguments)
        processes.append(psutil.Process(self._process.pid))

    monkeypatch.setattr(VllmProcess, "__init__", watched)
    return processes


def probed(vllm, model, probe, options):
    choice = EngineOptions(**vllm | {"vllm_options": options})
    engine = VllmEngine(EngineSetup(ModelOptions(model=model.name), choice=choice, opened=model))
    return engine.with_observer(ProbeObserver(probekit.load_probe(probe), model.checkpoint))


@pytest.fixture
def probe(model, probe_for):
    return probe_for(model, "mlp", "mean", 1, "steps", READABLE)


class Loan:
    """A running vLLM, which stopping only gives back."""

    def __init__(self, process):
        self._process, self.is_stopped = process, False

    def __getattr__(self, name):
        assert not self.is_stopped
        return getattr(self._process, name)

    def stop(self):
        self.is_stopped = True


@pytest.fixture(scope="module")
def lenders():
    engines = []
    yield engines
    for engine in engines:
        engine.unload()


@pytest.fixture
def shared(vllm, model, probe, lenders, monkeypatch):
    """A `Loan` for each start that the test asks for, of `model` in float32, with `probe` or with none."""
    if not lenders:
        lenders.append(probed(vllm, Model(model, dtype="float32"), probe, [*CROWDED, "enforce-eager"]))
    process, loans = lenders[0]._running(), []

    def lend(engine, setup, tensors):
        assert {f"--model={model}", "--dtype=float32"} <= set(setup.arguments)
        assert not setup.observed or setup.gives_topk
        assert not tensors or engine._instance.hooks.observer.settings["probe"] == lenders[0].observer.settings["probe"]
        loans.append(Loan(process))
        return loans[-1]

    monkeypatch.setattr(VllmEngine, "_launch", lend)
    return loans


def assert_misread_prompts_are_refused(instance, process):
    """The check of a start, again on a vLLM that is running, as if its plugin misread the prompt alone."""
    for projected in instance.hooks.reference.projected.values():
        projected[0] = projected[1]
    with pytest.raises(ProbekitError, match="reads other values inside vLLM"):
        instance.hooks.start(lambda *_: instance.process, Setup([], 0))
    assert not process.is_running()


def assert_offline_under_chunks_cached_prefixes_and_preemption(engine, probe, folder, monkeypatch, tolerance):
    opened, draw, schedulers, schedule = engine.model, np.random.default_rng(0), [], engine._scheduler
    monkeypatch.setattr(engine, "_scheduler", lambda *a: schedulers.append(schedule(*a)) or schedulers[-1])
    # `score` takes a prompt as the question, by which it finds the answer's span, unless it holds the trace's own: Q.
    ids = [each for each in range(5, 400) if "Q" not in opened.tokenizer.decode([each])]
    start, longest = draw.choice(ids, 70).tolist(), tuple(draw.choice(ids, CONTEXT).tolist())
    batch = {str(seed): Request((*start, *draw.choice(ids, 210 + seed).tolist()), seed) for seed in range(12)}
    full = {f"full {seed}": Request(longest[:-5], seed) for seed in range(3)}  # any one may stop by itself
    batch |= full | {"over": Request(longest, 0)}
    requests = [replace(each, question=opened.tokenizer.decode(each.prompt_ids)) for each in batch.values()]
    done = dict(zip(batch, engine.complete(requests, Sampling(90)), strict=True))
    assert schedulers[-1].preemptions > 0 and schedulers[-1].cached_tokens > 0 and not opened.is_loaded
    assert f"no room in a context of {CONTEXT - 1}" in done["over"].refusal
    cut_off = [done[name] for name in full if done[name].finish_reason == "length"]
    assert cut_off and all(f"context of {CONTEXT - 1}" in each.warnings[-1] for each in cut_off)
    scored = [
        (batch[name].prompt_ids, each.token_ids, each.extra["score"]) for name, each in done.items() if name != "over"
    ]
    options = {"model": opened.name, "probe": probe, "dtype": opened.dtype_name}
    assert_offline_scores(scored, folder, tolerance, **options, transfer=opened.dtype_name != "float32")


@pytest.mark.slow
def test_scores_are_the_offline_ones(vllm, model, probe, shared, tmp_path, monkeypatch):
    engine = probed(vllm, Model(model, dtype="float32"), probe, [])
    assert_offline_under_chunks_cached_prefixes_and_preemption(engine, probe, tmp_path, monkeypatch, 2e-3)


@pytest.mark.slow
def test_solve_and_eval_get_the_values_of_our_own_sampler(vllm, model, probe, shared, tmp_path, monkeypatch):
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)
    options = {"model": model, "limit": 4, "samples": 1, "max_new_tokens": 12, "temperature": 0, "dtype": "float32"}
    found = []
    for name, engine in (("local", {}), ("vllm", vllm)):
        probekit.solve("builtin", probe=probe, ig_steps=2, out=tmp_path / name, **options, **engine)
        out = tmp_path / f"{name}-eval"
        probekit.eval("all", "builtin", out=out, constrain=True, **options, **engine)
        traces = read_jsonl(tmp_path / name / "samples/problems.jsonl") + read_jsonl(out / "replies.jsonl")
        traces.sort(key=lambda trace: trace["prompt"])
        keys = ("scores", "confidences", "logprobs")
        found.append([value for each in traces for key in keys for value in each.get(key, ())])
        assert all(any(key in each for each in traces) for key in keys)
    assert len(found[0]) > 100 and found[1] == pytest.approx(found[0], abs=5e-3)
    assert len(shared) == 2 and all(each.is_stopped for each in shared)


@pytest.mark.slow
def test_traced_hooks_give_them_in_bfloat16_and_misread_ones_are_refused(
    vllm, model, probe, started, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "0")
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # a CPU then traces the hooks, but skips the slow C++ compiler
    with probed(vllm, Model(model, dtype="bfloat16"), probe, CROWDED) as engine:
        assert_offline_under_chunks_cached_prefixes_and_preemption(engine, probe, tmp_path, monkeypatch, 0.03)
        assert_misread_prompts_are_refused(engine._instance, started[0])


@pytest.mark.slow
def test_a_real_model_gives_the_client_the_same_scores_through_both_engines(vllm, real_model, probe_for, tmp_path):
    probe, questions = probe_for(real_model, "mlp", "mean", 15, "mean"), ["What is 7 + 5?", "Name a colour.", "Hi!"]
    options, found = {"model": real_model, "probe": probe, "dtype": "float32"}, []
    for engine in ({}, vllm):
        with served(tmp_path, **options, **engine) as server, ThreadPoolExecutor(3) as threads:
            found.append(choices_of(threads.map(lambda q: server.chat(q, temperature=0, max_tokens=12), questions)))
            if engine:  # and when vLLM dies, its requests get an error, and the server ends so that it is restarted
                stream = server.chat("Tell a long story.", stream=True, temperature=0, max_tokens=500)
                next(stream)
                psutil.Process(server.command.process.pid).children()[0].kill()
                with pytest.raises(openai.APIError, match="Sampling failed"):
                    list(stream)
                assert server.command.wait() == 2 and "vLLM stopped" in server.command.output
    assert [ids for _, ids, _ in found[0]] == [ids for _, ids, _ in found[1]]
    assert_offline_scores([*found[0], *found[1]], tmp_path, **options)


@pytest.mark.slow
def test_run_starts_it_once_and_stops_it_before_extraction(vllm, model, started, tmp_path, monkeypatch):
    extract, running = ExtractionJob.run, []
    monkeypatch.setattr(ExtractionJob, "run", lambda job: running.append(started[0].is_running()) or extract(job))
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)
    options = {
        "model": model,
        "limit": 12,
        "samples": 4,
        "max_new_tokens": 2000,
        "stop_at": "e",
        "signals": "mlp",
        **vllm,
    }
    options |= {"train": "builtin:easy", "test": "builtin:shifted", "out": tmp_path / "run", "grader": by_length}
    probekit.run(**options)
    probekit.run(**options)
    assert len(started) == 1 and running == [False, False]
    traces = read_jsonl(tmp_path / "run/traces/builtin-easy.jsonl")
    assert len({trace["response"] for trace in traces}) > 40 and traces[0]["sampling"]["engine"] == "vllm"
    tokenizer = Model(model).tokenizer
    assert not any("e" in tokenizer.decode(trace["response_token_ids"][:-1], True) for trace in traces)
    with pytest.raises(ProbekitError, match="engine vllm there"):
        probekit.run(**{name: value for name, value in options.items() if name not in vllm})


@pytest.mark.slow
def test_a_thinking_budget_gives_the_tokens_and_scores_of_our_own_sampler(vllm, model, probe, shared, tmp_path):
    opened, sampling = Model(model, dtype="float32"), Sampling(30, 0.0, thinking_budget=9)
    texts = [f"<|start|>user\nPick {100 + 7 * seed}<|end|>\n<|start|>assistant\n<think>" for seed in range(6)]
    requests = [Request(tuple(opened.tokenizer.encode(text)), 0, question=text) for text in texts]
    with probed(vllm, opened, probe, []) as engine:
        expected = LocalEngine(opened).with_observer(engine.observer).complete(requests, sampling)
        found, engine.observer = engine.complete(requests, sampling), None
        unobserved = engine.complete(requests, sampling)
    assert any(each.extra["budget_reached"] for each in expected)
    for ours, theirs, bare in zip(expected, found, unobserved, strict=True):
        assert ours.token_ids == theirs.token_ids == bare.token_ids
        assert ours.extra["budget_reached"] == theirs.extra["budget_reached"] == bare.extra["budget_reached"]
        for key in ("scores", "confidences"):
            assert theirs.extra[key] == pytest.approx(ours.extra[key], abs=2e-3)
    pairs = zip(requests, found, strict=True)
    scored = [(request.prompt_ids, each.token_ids, each.extra["score"]) for request, each in pairs]
    assert_offline_scores(scored, tmp_path, 2e-3, model=model, probe=probe, dtype="float32")


@pytest.mark.slow
@pytest.mark.parametrize("checks_answers", [False, True])
def test_stopping_the_thinking_gives_the_tokens_and_scores_of_our_own_sampler(
    vllm, model, probe, shared, monkeypatch, checks_answers
):
    """The shared vLLM projects for `probe`, so its running score stands in for an exit probe's."""
    monkeypatch.setattr("probekit.data.steps.LONG_STEP", 4)
    monkeypatch.setattr("probekit.data.steps._SENTENCE_END", re.compile(""))  # a random model writes no sentences
    monkeypatch.setattr("probekit.engines.scheduling.answer_is_complete", lambda text: len(text) > 8)
    opened, sampling, loaded = Model(model, dtype="float32"), Sampling(60, 0.0), probekit.load_probe(probe)
    loaded = replace(loaded, recipe=loaded.recipe | {"step_rule": 2})
    texts = [f"<|start|>user\nPick {100 + 7 * seed}<|end|>\n<|start|>assistant\n<think>" for seed in range(6)]
    requests = [Request(tuple(opened.tokenizer.encode(text)), 0, question=text) for text in texts]
    whole = LocalEngine(opened).with_observer(ProbeObserver(loaded, opened.checkpoint)).complete(requests, sampling)
    scores = np.unique([each.extra["scores"][3:24:4] for each in whole])
    threshold = scores[2 * len(scores) // 3 :][:2].mean()
    observer, offered = ProbeObserver(loaded, opened.checkpoint, EarlyStop("think", threshold)), []
    if checks_answers:  # at every step, and the probe's score decides. A random model closes no box
        monkeypatch.setattr("probekit.models.signals.forced.answer_is_complete", lambda text: len(text) > 8)
        monkeypatch.setattr(type(loaded), "combination", Combination(1.0, 0.0, 0.0, 0.0))
        accepts = ScoreTracker.accepts
        monkeypatch.setattr(ScoreTracker, "accepts", lambda *given: offered.append(given[1:]) or accepts(*given))
    expected = LocalEngine(opened).with_observer(observer).complete(requests, sampling)
    answers, offered[:] = sorted(offered), []
    with probed(vllm, opened, probe, []) as engine:
        found = engine.with_observer(observer).complete(requests, sampling)
    assert len({each.extra.get("thinking_closed_at") for each in expected}) > 2
    assert any(each.extra.get("discarded_tokens") for each in expected) == checks_answers
    for (text, confidence), theirs in zip(answers, sorted(offered), strict=True):
        assert theirs == (text, pytest.approx(confidence, rel=0.02, abs=0))
    for ours, theirs in zip(expected, found, strict=True):
        assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
        for key in ("thinking_closed_at", "discarded_tokens"):
            assert ours.extra.get(key) == theirs.extra.get(key)
        assert theirs.extra["scores"][:-1] == pytest.approx(ours.extra["scores"][:-1], abs=2e-3)
        assert theirs.extra["confidences"] == pytest.approx(ours.extra["confidences"], abs=2e-3)


def by_length(trace):
    return len(trace["response"]) % 2 == 0


@pytest.mark.slow
def test_the_newest_vllm_takes_our_config_plugin_and_requests(vllm, model, tmp_path):
    """`make vllm-cpu` puts that in the folder `newest`. It has no kernels for a CPU, so no engine starts."""
    newest, script = vllm["vllm_python"].parents[1] / "newest", Path(__file__).parents[1] / "support/vllm_configs.py"
    arguments = VllmEngine(
        EngineSetup(ModelOptions(model=model, dtype="float32"), choice=EngineOptions(**vllm))
    )._arguments
    vllm_process.share_package(tmp_path)
    environment = vllm_process._environment(vllm["vllm_python"], tmp_path, Setup([], 0), None)
    if newest.is_dir():
        environment["PYTHONPATH"] = f"{newest}{os.pathsep}{environment['PYTHONPATH']}"
        environment |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}  # Triton then needs no driver
    subprocess.run([vllm["vllm_python"], script, *arguments], env=environment, check=True)
    found = json.loads((tmp_path / "found.json").read_text())
    print(f"vLLM {found['version']}")
    assert not newest.is_dir() or found["version"].startswith("{}.{}.".format(*vllm_process.VERSIONS[1]))
    assert found["shares"] == pytest.approx({"a quarter reserved": 0.67, "the user's": 0.5}, abs=1e-3)
    assert (found["loader"], found["processors"]) == ("ProbeLoader", ["ProjectionProcessor"])
    assert found["sampling"] == [7, 0.5, 3, [4], 2, {"probekit_sequence": 9}]
    for flag, words in {
        "--no-such-flag": "unrecognized arguments: --no-such-flag",
        "--logprobs-mode=processed_logprobs": "under processed log-probabilities",
        "--pipeline-parallel-size=3": "under pipeline parallelism",
        "all reserved": "leaves vLLM no memory",
    }.items():
        assert words in vllm_process._CAUSE.search(found["refusals"][flag])[0]


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """It gives the options for a vLLM that has only its version and this code, and a torch that sees these GPUs."""

    def install(version="0.36.0", code="", gpus=None):
        files = {"vllm/_version.py": f"__version__ = {version!r}", "vllm/__init__.py": code}
        if gpus is not None:
            files["torch/cuda.py"] = f"device_count = lambda: {len(gpus)}; get_device_capability = {gpus}.__getitem__"
            files["torch/__init__.py"] = ""
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        return {"engine": "vllm", "vllm_python": sys.executable}

    vllm_process._gpu_generations.cache_clear()
    yield install
    vllm_process._gpu_generations.cache_clear()


@pytest.mark.heavy
def test_its_own_error_is_shown(stand_in, model, tmp_path):
    vllm = stand_in(code="import argparse; argparse.ArgumentParser().parse_args(['--no-such-flag'])")
    with pytest.raises(ProbekitError, match="unrecognized arguments: --no-such-flag"):
        probekit.generate("builtin", model=model, dtype="float32", out=tmp_path / "t.jsonl", **vllm)


@pytest.mark.heavy
@pytest.mark.parametrize(("gpus", "dtype"), [([(9, 0)], "bfloat16"), ([(7, 5), (8, 0)], "float32"), ([], "float32")])
def test_the_dtype_suits_the_gpu_that_vllm_sees(stand_in, model, tmp_path, gpus, dtype):
    vllm = stand_in(gpus=gpus)

    def engine(**loading):
        return VllmEngine(EngineSetup(ModelOptions(model=model, **loading), choice=EngineOptions(**vllm)))

    assert f"--dtype={dtype}" in engine()._arguments and engine().settings()["dtype"] == dtype
    assert "--dtype=float16" in engine(dtype="float16")._arguments
    with RunJob.open(RunOptions.of({"model": model, "train": "builtin", "out": tmp_path / "out", **vllm})) as job:
        assert job._engine.settings()["dtype"] == job._workers.model.dtype_name == dtype
    assert not gpus or engine(device=f"cuda:{len(gpus) - 1}").settings()["dtype"] == "bfloat16"
    with pytest.raises(ProbekitError, match=f"vLLM's torch sees {len(gpus)} GPUs"):
        engine(device=f"cuda:{len(gpus)}")


@pytest.mark.parametrize(
    ("version", "options", "words"),
    [
        ("0.31.2", {}, "supports 0.32 to 0.36"),
        ("0.37.0.dev5+cu130", {}, "supports 0.32 to 0.36"),
        ("0.36.0", {"vllm_python": "/no/such/python"}, "not a Python that has vLLM"),
        ("0.36.0", {"server": "http://127.0.0.1:9"}, "Give one of them"),
        ("0.36.0", {"vllm_options": "dtype=half"}, "sets vLLM's dtype itself"),
        ("0.36.0", {"engine": "local"}, "need --engine vllm"),
        ("0.36.0", {"stop": "think", "risk": 0.1}, "needs an exit probe"),
        ("0.36.0", {"signal": "attention"}, "reads attention, which vLLM does not show"),
    ],
)
@pytest.mark.heavy
def test_mistakes_show_before_anything_loads(model, probe_for, no_weights, stand_in, tmp_path, version, options, words):
    options = stand_in(version) | options
    probe = probe_for(model, options.pop("signal", "mlp"))
    no_weights()
    with pytest.raises(ProbekitError, match=words):
        probekit.solve("builtin", model=model, probe=probe, out=tmp_path / "out", **options)


@pytest.mark.slow
def test_an_attention_probe_gives_the_offline_scores(vllm, model, tmp_path, monkeypatch):
    opened = Model(model, dtype="float32")
    attention_probe(opened).save(tmp_path / "probe")
    engine = probed(vllm, Model(model, dtype="float32"), tmp_path / "probe", [*CROWDED, "enforce-eager"])
    try:
        assert_offline_under_chunks_cached_prefixes_and_preemption(
            engine, tmp_path / "probe", tmp_path, monkeypatch, 2e-3
        )
    finally:
        engine.unload()
