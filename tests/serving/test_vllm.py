"""Against a real vLLM. Each start takes about twenty seconds, so a test asks all that it can of one."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import openai
import psutil
import pytest
from support.probes import MEMBERS
from support.serving import assert_offline_scores, choices_of, served
from support.tiny import read_jsonl

import probekit
from probekit import ProbekitError
from probekit.engines.engine import EngineSetup
from probekit.engines.interface import Request, Sampling
from probekit.engines.kinds.vllm import VllmEngine
from probekit.engines.options import EngineOptions
from probekit.engines.plugin.messages import Setup
from probekit.engines.vllm_process import VllmProcess
from probekit.inference.monitoring.observer import ProbeObserver
from probekit.models.extraction.job import ExtractionJob
from probekit.models.model import Model
from probekit.models.options import ModelOptions

READABLE = (*(each for each in MEMBERS if each[0] != "attention"), ("topk", None, "prompt"), ("neurons", 2, "last"))
CROWDED = [
    "block-size=32",
    "num-gpu-blocks-override=14",
    "max-num-batched-tokens=48",
    "max-num-seqs=8",
    "max-model-len=200",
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
    return engine.with_observer(ProbeObserver(probe, model.checkpoint))


def assert_misread_prompts_are_refused(instance, process):
    """The check of a start, again on a vLLM that is running, as if its plugin misread the prompt alone."""
    for projected in instance.hooks.reference.projected.values():
        projected[0] = projected[1]
    with pytest.raises(ProbekitError, match="reads other values inside vLLM"):
        instance.hooks.start(lambda *_: instance.process, Setup([], 0))
    assert not process.is_running()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "compiled"), [("float32", False), ("bfloat16", True)])
def test_scores_are_the_offline_ones_under_chunks_cached_prefixes_and_preemption(
    vllm, model, probe_for, started, tmp_path, monkeypatch, dtype, compiled
):
    folder, opened = probe_for(model, "mlp", "mean", 1, "steps", READABLE), Model(model, dtype=dtype)
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", str(int(not compiled)))
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # a CPU then traces the hooks, but skips the slow C++ compiler
    probe, draw, schedulers = probekit.load_probe(folder), np.random.default_rng(0), []
    engine = probed(vllm, opened, probe, CROWDED + ([] if compiled else ["enforce-eager"]))
    schedule, shared = engine._scheduler, draw.integers(5, 400, 70).tolist()
    monkeypatch.setattr(engine, "_scheduler", lambda *a: schedulers.append(schedule(*a)) or schedulers[-1])
    batch = {
        str(seed): Request((*shared, *draw.integers(5, 400, 3 * (seed // 2)).tolist()), seed) for seed in range(12)
    }
    full = {f"full {seed}": Request(tuple(range(5, 200)), seed) for seed in range(3)}  # any one may stop by itself
    batch |= full | {"over": Request(tuple(range(5, 205)), 0)}
    # `score` takes such a prompt as the question, by which it finds the answer's span.
    requests = [replace(each, question=opened.tokenizer.decode(each.prompt_ids)) for each in batch.values()]
    try:
        done = dict(zip(batch, engine.complete(requests, Sampling(90)), strict=True))
        assert_misread_prompts_are_refused(engine._instance, started[0])
    finally:
        engine.unload()
    assert schedulers[-1].preemptions > 0 and schedulers[-1].cached_tokens > 0 and not opened.is_loaded
    assert "no room in a context of 199" in done["over"].refusal
    cut_off = [done[name] for name in full if done[name].finish_reason == "length"]
    assert cut_off and all("context of 199" in each.warnings[-1] for each in cut_off)
    scored = [
        (batch[name].prompt_ids, each.token_ids, each.extra["score"]) for name, each in done.items() if name != "over"
    ]
    options = {"model": model, "probe": folder, "dtype": dtype, "transfer": dtype != "float32"}
    assert_offline_scores(scored, tmp_path, 0.03 if dtype == "bfloat16" else 2e-3, **options)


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


def by_length(trace):
    return len(trace["response"]) % 2 == 0


@pytest.mark.slow
def test_solve_and_eval_get_the_values_of_our_own_sampler(vllm, model, probe_for, started, tmp_path, monkeypatch):
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)
    options = {"model": model, "limit": 4, "samples": 1, "max_new_tokens": 12, "temperature": 0, "dtype": "float32"}
    found = []
    for name, engine in (("local", {}), ("vllm", vllm)):
        probekit.solve("builtin", probe=probe_for(model), ig_steps=2, out=tmp_path / name, **options, **engine)
        out = tmp_path / f"{name}-eval"
        probekit.eval("all", "builtin", out=out, constrain=True, **options, **engine)
        traces = read_jsonl(tmp_path / name / "samples/problems.jsonl") + read_jsonl(out / "replies.jsonl")
        traces.sort(key=lambda trace: trace["prompt"])
        keys = ("scores", "confidences", "logprobs")
        found.append([value for each in traces for key in keys for value in each.get(key, ())])
        assert all(any(key in each for each in traces) for key in keys)
    assert len(found[0]) > 100 and found[1] == pytest.approx(found[0], abs=5e-3)
    assert len(started) == 2 and not any(each.is_running() for each in started)


@pytest.mark.slow
def test_its_own_error_is_shown(vllm, model, tmp_path):
    with pytest.raises(ProbekitError, match="unrecognized arguments: --no-such-flag"):
        probekit.generate("builtin", model=model, out=tmp_path / "t.jsonl", **vllm | {"vllm_options": "no-such-flag"})


@pytest.mark.parametrize(
    ("version", "options", "words"),
    [
        ("0.31.2", {}, "supports 0.32 to 0.36"),
        ("0.37.0.dev5+cu130", {}, "supports 0.32 to 0.36"),
        ("0.36.0", {"vllm_python": "/no/such/python"}, "not a Python that has vLLM"),
        ("0.36.0", {"server": "http://127.0.0.1:9"}, "Give one of them"),
        ("0.36.0", {"vllm_options": "dtype=half"}, "sets vLLM's dtype itself"),
        ("0.36.0", {"engine": "local"}, "need --engine vllm"),
        ("0.36.0", {"stop": "think", "risk": 0.1}, "needs our own sampler"),
        ("0.36.0", {"signal": "attention"}, "reads attention, which vLLM does not show"),
    ],
)
@pytest.mark.heavy
def test_mistakes_show_before_anything_loads(
    model, probe_for, no_weights, tmp_path, monkeypatch, version, options, words
):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/_version.py").write_text(f"__version__ = {version!r}")
    (tmp_path / "vllm/__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    options = {"engine": "vllm", "vllm_python": sys.executable} | options
    probe = probe_for(model, options.pop("signal", "mlp"))
    no_weights()
    with pytest.raises(ProbekitError, match=words):
        probekit.solve("builtin", model=model, probe=probe, out=tmp_path / "out", **options)
