"""Memory limits below the machine's own."""

import psutil
import pytest
from support.tiny import random_traces, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.core import memory
from probekit.store import writer

GB = 2**30
FIRST = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
VERSIONS = {
    "0::/slurm/job/step": ("slurm/job", "memory.max", "memory.current", ""),
    "5:cpu:/\n4:memory:/slurm/job/step": ("memory/slurm/job", *FIRST),
    "4:memory:/docker/not-visible": ("memory", *FIRST),
}


@pytest.fixture(autouse=True)
def groups(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_MOUNT", tmp_path)


@pytest.mark.parametrize("listed", VERSIONS)
def test_the_limit_of_a_container_counts_and_its_cached_files_do_not(tmp_path, listed):
    folder, limit, usage, lead = VERSIONS[listed]
    (tmp_path / "cgroup").write_text(listed + "\n")
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / "step" / limit).write_text("max\n")
    counters = f"{lead}anon 5\n{lead}active_file {GB // 8}\n{lead}inactive_file {GB // 8}\n"
    for name, content in {limit: GB, usage: GB - 7, "memory.stat": counters}.items():
        (tmp_path / folder / name).write_text(str(content))
    assert memory.host_memory() == (GB, GB // 4 + 7)


@pytest.mark.parametrize(
    "given", [{"MEM_PER_NODE": 1024}, {"MEM_PER_CPU": 256, "CPUS_ON_NODE": 4}, {"MEM_PER_NODE": 0}]
)
def test_so_does_that_of_a_slurm_job(monkeypatch, given):
    for name, value in given.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert memory.host_memory().total == (GB if any(given.values()) else psutil.virtual_memory().total)


def test_a_job_past_that_limit_is_refused_before_the_weights_load(model, no_weights, tmp_path, monkeypatch):
    no_weights()
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    with pytest.raises(ProbekitError, match="of memory"):
        probekit.generate("builtin", model=model, out=tmp_path / "t.jsonl", limit=1, device="cpu")


def test_with_little_memory_a_store_is_written_in_smaller_parts(model, tmp_path, monkeypatch):
    traces = write_jsonl(tmp_path / "t.jsonl", random_traces({length: [40] for length in range(9, 17)}))
    options, parts, write = {"model": model, "batch_tokens": 64, "device": "cpu"}, [], writer.write_part
    monkeypatch.setattr(writer, "write_part", lambda *given: parts.append(given) or write(*given))
    monkeypatch.setattr(writer, "monotonic", lambda: 0)
    roomy = probekit.extract(traces, out=tmp_path / "roomy.zarr", **options)
    assert len(parts) == 1
    monkeypatch.setattr(writer, "host_memory", lambda: memory.Memory(1024, 1024))
    tight = probekit.extract(traces, out=tmp_path / "tight.zarr", **options)
    assert len(parts) > 4 and (tight.features("mlp", 1, "mean") == roomy.features("mlp", 1, "mean")).all()
