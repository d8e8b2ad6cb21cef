import json
import shutil
from types import SimpleNamespace

import pytest
from support.planted import plant
from support.tiny import random_traces, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.cli.main import main


def size(path):
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


@pytest.fixture
def traces(tmp_path):
    return write_jsonl(tmp_path / "t.jsonl", random_traces({20: [5, 90, 200], 45: [33] * 6, 8: [400]}))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"signals": "mlp", "layers": 0, "pool": "last"},
        {"signals": ["residual", "neurons", "attention"], "pool": ["tokens", "steps"]},
        {"signals": "attention", "attention_rows": True},
        {"signals": "ig", "ig_steps": 2},
    ],
    ids=str,
)
def test_the_estimate_of_a_store_is_within_a_fifth(traces, model, tmp_path, options):
    out = tmp_path / "s.zarr"
    needs = probekit.extract(traces, model=model, out=out, dry_run=True, **options)
    assert not out.exists()
    probekit.extract(traces, model=model, out=out, **options)
    assert needs["disk_bytes"] == pytest.approx(size(out), rel=0.2)
    assert probekit.extract(traces, model=model, out=out, dry_run=True, **options)["disk_bytes"] == 0


def test_the_estimate_of_results_is_within_a_fifth(tmp_path):
    stores, out = {"stores": plant(tmp_path / "a.zarr"), "test": plant(tmp_path / "b.zarr", start=99)}, tmp_path / "out"
    needs = probekit.probe(**stores, out=out, dry_run=True)
    assert not out.exists()
    probekit.probe(**stores, out=out)
    assert needs["disk_bytes"] == pytest.approx(size(out), rel=0.2)


def test_the_estimate_of_traces_is_an_upper_limit(model, tmp_path):
    options = {"model": model, "out": tmp_path / "t.jsonl", "limit": 3, "max_new_tokens": 60}
    limit = probekit.generate("builtin", dry_run=True, **options)["disk_bytes"]
    assert 0.5 * limit < size(probekit.generate("builtin", **options)) < limit


@pytest.mark.parametrize("command", ["generate builtin", "extract t.jsonl", "run --train builtin"])
def test_a_dry_run_loads_no_weights_and_writes_nothing(traces, model, no_weights, monkeypatch, capsys, command):
    no_weights()
    monkeypatch.chdir(traces.parent)
    assert main([*command.split(), "--model", model, "--out", "o.jsonl", "--limit", "2", "--dry-run"]) == 0
    printed = capsys.readouterr()
    assert "of disk, and about" in printed.err
    assert json.loads(printed.out)["disk_bytes"] > 0
    assert list(traces.parent.iterdir()) == [traces]


def test_a_job_that_cannot_fit_is_refused_before_the_weights_load(traces, model, no_weights, monkeypatch, tmp_path):
    no_weights()
    with monkeypatch.context() as patch, pytest.raises(ProbekitError, match=r"kB of disk in .*only 50.0 kB is free"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
        probekit.extract(traces, model=model, out=tmp_path / "s.zarr")

    huge = shutil.copytree(model, tmp_path / "huge")
    config = json.loads((huge / "config.json").read_text()) | {"hidden_size": 2**18, "intermediate_size": 2**22}
    (huge / "config.json").write_text(json.dumps(config))
    with pytest.raises(ProbekitError, match=r"TB of (GPU )?memory"):
        probekit.generate("builtin", model=huge, out=tmp_path / "g.jsonl", limit=1)
