"""Jobs on a real Ray."""

import subprocess
import sys
import time

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster
from support.stores import assert_same
from support.tiny import random_traces, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.store.writer import Writer

pytestmark = pytest.mark.heavy
TRACES = random_traces({n: [12, 17, 30] for n in range(4, 12)})
OPTIONS = {"batch_tokens": 50, "layers": [1], "signals": ["topk", "mlp", "attention", "ig"], "ig_steps": 2}


def actors():
    found = psutil.Process().children(recursive=True)
    return [each for each in found if each.status() != "zombie" and "ray::_Actor" in " ".join(each.cmdline())]


@pytest.mark.slow
def test_workers_on_a_local_ray_survive_a_kill_and_give_the_store_of_one_process(model, tmp_path, monkeypatch, capsys):
    traces = write_jsonl(tmp_path / "t.jsonl", TRACES)
    alone = probekit.extract(traces, model=model, out=tmp_path / "alone", device="cpu", **OPTIONS)
    add, seen = Writer.add, []

    def add_and_kill(writer, batch):
        add(writer, batch)
        deadline = time.monotonic() + 60
        while not seen and len(actors()) < 2 and time.monotonic() < deadline:  # one may start well before the other
            time.sleep(0.1)
        seen.append(actors())
        if len(seen) == 3:
            for each in seen[-1]:
                each.kill()

    monkeypatch.setattr(Writer, "add", add_and_kill)
    store = probekit.extract(traces, model=model, out=tmp_path / "ray", device="cpu", workers=2, **OPTIONS)
    assert len(seen[2]) == 2
    assert "a Ray worker died" in capsys.readouterr().err
    assert_same(store, alone, 1e-5)
    assert sum(len(part.traces["id"]) for part in store._index.parts) == len(TRACES)
    assert not ray.is_initialized()


@pytest.mark.slow
def test_generate_joins_a_cluster_and_takes_its_gpus(model, tmp_path):
    options = {"model": model, "limit": 5, "samples": 2, "max_new_tokens": 12, "batch_size": 2, "device": "cpu"}
    expected = probekit.generate("builtin", out=tmp_path / "alone.jsonl", **options).read_bytes()
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        cluster.add_node(num_cpus=2, num_gpus=1)  # Ray only counts GPUs, so there need be none
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        arguments += ["--ray-address", cluster.address, "--gpus-per-worker", "0.5", "--out", tmp_path / "t.jsonl"]
        command = [sys.executable, "-m", "probekit", "generate", "builtin", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    finally:
        cluster.shutdown()
    assert done.returncode == 0, done.stderr
    assert "for each of its 2 workers" in done.stderr
    assert (tmp_path / "t.jsonl").read_bytes() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus_per_worker": 1}, "need --workers or --ray-address"),
        ({"workers": 2, "gpus_per_worker": 1.5}, "whole number"),
        ({"workers": 2, "model": "./absent"}, "does not exist"),
        ({"workers": 2, "server": "http://localhost:1"}, "needs no --workers"),
    ],
)
def test_mistakes_are_refused_before_ray_starts(model, tmp_path, monkeypatch, options, message):
    monkeypatch.delattr(ray, "init")
    with pytest.raises(ProbekitError, match=message):
        probekit.generate("builtin", out=tmp_path / "t.jsonl", **{"model": model} | options)
