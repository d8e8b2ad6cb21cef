"""Commands in real processes that are killed, interrupted, run out of disk or run twice at once."""

import json
import random
import signal
import time

import pytest
from support.planted import plant
from support.processes import Command
from support.stores import assert_same, assert_within, contents
from support.tiny import random_traces, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.cli.main import main

pytestmark = pytest.mark.heavy
TRACES = random_traces({9: [12, 17, 30, 8], 20: [33, 5, 9, 21], 4: [40, 3, 11, 19], 13: [7, 25, 14, 2]})


class Job:
    """A command, and what it leaves when nothing goes wrong."""

    def __init__(self, name, arguments, folder):
        self.name, self._arguments = name, arguments
        started = self.start(folder)
        started.reach(1)
        began = time.monotonic()
        self.steps, self.seconds = started.finish().steps, time.monotonic() - began
        self.expected = self._result(folder)

    def start(self, folder, *more, **fault):
        out = folder / {"generate": "t.jsonl", "extract": "s.zarr", "run": "run"}[self.name]
        return Command([self.name, *self._arguments, "--out", out, *more], folder, **fault)

    def check_partial(self, folder):
        store = folder / "s.zarr"
        if self.name == "extract" and (store / "zarr.json").exists():
            assert probekit.verify(store)["damage"] == []
            assert_within(contents(store), self.expected)

    def check_whole(self, folder):
        if self.name == "extract":
            assert_same(folder / "s.zarr", self.expected)
            assert probekit.verify(folder / "s.zarr")["ok"]
        else:
            assert self._result(folder) == self.expected

    def resume(self, folder):
        self.check_partial(folder)
        self.start(folder).finish()
        self.check_whole(folder)

    def _result(self, folder):
        if self.name == "generate":
            return (folder / "t.jsonl").read_bytes()
        if self.name == "extract":
            return contents(folder / "s.zarr")
        results = json.loads((folder / "run/results.json").read_text())
        files = ("traces/p.jsonl", "graded/p.jsonl", "arrays.safetensors", "probe/probe.safetensors")
        return [results["evaluations"], results["features"], *((folder / "run" / name).read_bytes() for name in files)]


@pytest.fixture(scope="module")
def jobs(model_of, guesser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    problems = write_jsonl(folder / "p.jsonl", [{"question": f"Pick {n}", "answer": "1"} for n in range(10, 16)])
    sampling = ["--samples", 3, "--max-new-tokens", 8, "--batch-size", 4, "--device", "cpu"]
    arguments = {
        "generate": [problems, "--model", model_of(), *sampling],
        "extract": [write_jsonl(folder / "t.jsonl", TRACES), "--model", model_of(), "--batch-tokens", 60],
        "run": ["--train", problems, "--model", guesser, *sampling, "--prompt-template", "{question}"],
    }
    arguments["extract"] += ["--layers", 1, "--pool", "mean", "--device", "cpu"]
    arguments["run"] += ["--signals", "mlp", "--layers", 1, "--pool", "mean", "--batch-tokens", 60]
    arguments["run"] += ["--grader", "exact", "--max-new-tokens", 16]
    return {name: Job(name, each, folder / name) for name, each in arguments.items()}


def cases(**counts):
    return pytest.mark.parametrize(
        ("name", "seed"), [(name, i) for name, count in counts.items() for i in range(count)]
    )


@cases(generate=5, extract=12, run=8)
def test_a_job_killed_twice_at_seeded_steps_ends_as_an_unbroken_one(jobs, tmp_path, name, seed):
    job, draw = jobs[name], random.Random(seed)
    first = draw.randint(1, job.steps - 2)
    for at in (first, draw.randint(1, max(1, (job.steps - first) // 2))):
        assert job.start(tmp_path, fault=signal.SIGKILL, at=at).wait() == -signal.SIGKILL
        job.check_partial(tmp_path)
    job.resume(tmp_path)


@cases(generate=2, extract=3, run=2)
def test_so_does_one_killed_at_a_seeded_moment(jobs, tmp_path, name, seed):
    job = jobs[name]
    started = job.start(tmp_path, fault=signal.SIGSTOP, at=job.steps - 2)  # so that it cannot end before the kill
    started.reach(1)
    time.sleep(random.Random(seed).uniform(0, 0.7) * job.seconds)
    started.process.kill()
    assert started.wait() == -signal.SIGKILL
    job.resume(tmp_path)


@pytest.mark.parametrize(("name", "size"), [("generate", 40), ("generate", 4000), ("extract", 3000), ("run", 7000)])
def test_so_does_one_killed_in_the_middle_of_a_write(jobs, tmp_path, name, size):
    assert jobs[name].start(tmp_path, file_limit=size).wait() == -signal.SIGXFSZ
    jobs[name].resume(tmp_path)


@cases(generate=1, extract=3, run=2)
def test_a_full_disk_is_named_and_loses_nothing(jobs, tmp_path, name, seed):
    job = jobs[name]
    started = job.start(tmp_path, fault="full", at=random.Random(seed).randint(1, job.steps - 4))
    assert started.wait() == 2
    assert "No space left on device" in started.output.splitlines()[-1]
    job.resume(tmp_path)


@pytest.mark.parametrize(
    ("name", "fault"), [("generate", signal.SIGINT), ("extract", signal.SIGINT), ("extract", signal.SIGTERM)]
)
def test_an_interrupt_saves_the_work(jobs, tmp_path, name, fault):
    started = jobs[name].start(tmp_path, fault=fault, at=jobs[name].steps // 2)
    assert started.wait() == 130
    assert started.output.endswith("run the same command to resume.\n")
    assert contents(tmp_path / "s.zarr") if name == "extract" else (tmp_path / "t.jsonl").read_bytes()
    jobs[name].resume(tmp_path)


def test_a_reader_sees_only_complete_traces_while_two_commands_write(jobs, tmp_path):
    job, store, sizes = jobs["extract"], tmp_path / "s.zarr", set()
    paused = job.start(tmp_path, fault=signal.SIGSTOP, at=job.steps // 2)
    paused.reach(job.steps // 2)
    sizes.add(len(contents(store)))
    other = job.start(tmp_path)
    while other.process.is_alive() or paused.process.is_alive():
        if other.steps:
            paused.resume()
        assert_within(seen := contents(store), job.expected)
        sizes.add(len(seen))
    other.finish()
    paused.finish()
    assert 0 < min(sizes) < len(TRACES)
    job.check_whole(tmp_path)


def test_of_two_commands_with_different_recipes_one_is_refused(jobs, tmp_path):
    job = jobs["extract"]
    late = job.start(tmp_path, "--first-tokens", 4, fault=signal.SIGSTOP, at=1)  # it has found no store
    late.reach(1)
    job.start(tmp_path).finish()
    late.resume()
    assert late.wait() == 2
    assert "first_tokens 16 there, 4 here" in late.output
    job.check_whole(tmp_path)


def test_a_second_generate_on_one_file_is_refused(jobs, tmp_path):
    job = jobs["generate"]
    first = job.start(tmp_path, fault=signal.SIGSTOP, at=job.steps // 2)
    first.reach(job.steps // 2)
    second = job.start(tmp_path)
    assert second.wait() == 2
    assert "Another command is writing" in second.output
    first.resume()
    first.finish()
    job.check_whole(tmp_path)


def test_shards_that_run_at_once_make_one_whole(jobs, tmp_path):
    for name in ("generate", "extract"):
        for shard in [jobs[name].start(tmp_path, "--shard", f"{index}/3") for index in (1, 2, 3)]:
            shard.finish()
    assert (tmp_path / "t.jsonl").read_bytes() == jobs["generate"].expected
    assert_same(tmp_path / "s.zarr", jobs["extract"].expected, 1e-4)
    assert sum(len(part.traces["id"]) for part in probekit.open_store(tmp_path / "s.zarr")._index.parts) == len(TRACES)


@pytest.mark.parametrize("shard", ["4/3", "1", "0/0", "-1/2", "a/b"])
def test_a_shard_out_of_range_is_refused(shard):
    with pytest.raises(ProbekitError, match="--shard takes I/N"):
        probekit.extract("t.jsonl", model="m", shard=shard)


@pytest.mark.parametrize(
    ("command", "mine"),
    [
        ("generate builtin --model {model} --out {out}/t.jsonl", "t.jsonl"),
        ("grade {traces} --out {out}/t.jsonl", "t.jsonl"),
        ("extract {traces} --model {model} --out {out}", "notes.txt"),
        ("export {store} --out {out}/s.h5", "s.h5"),
        ("probe {store} --out {out}", "results.json"),
        ("probe {store} --out {out}", "probe/notes.txt"),
        ("probe {store} --out {out}", "predictions.jsonl"),
        ("run --train builtin --model {model} --out {out}", "traces/builtin.jsonl"),
        ("run --train builtin --model {model} --out {out}", "figures/auc_by_layer.png"),
        ("run --train builtin --model {model} --out {out}", "report.html"),
    ],
)
def test_no_command_overwrites_what_is_not_its_own(tmp_path, model, no_weights, capsys, command, mine):
    no_weights()
    path = tmp_path / "out" / mine
    path.parent.mkdir(parents=True)
    path.write_text('{"mine": 1}\n')
    traces = write_jsonl(tmp_path / "in.jsonl", [{"question": "q", "response": "1", "answer": "1"}])
    places = {
        "model": model,
        "out": tmp_path / "out",
        "traces": traces,
        "store": plant(tmp_path / "s.zarr", problems=9),
    }
    assert main(command.format(**places).split()) == 2
    assert str(tmp_path / "out") in capsys.readouterr().err.splitlines()[-1]
    assert [each for each in (tmp_path / "out").rglob("*") if each.is_file() and each.suffix != ".lock"] == [path]
    assert path.read_text() == '{"mine": 1}\n'
