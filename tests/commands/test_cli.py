import inspect
import json
import shlex
import subprocess
import sys
from dataclasses import fields
from importlib import import_module

import pytest
from packaging.requirements import Requirement
from support.planted import plant
from support.tiny import write_jsonl

import probekit
from probekit.cli.main import main
from probekit.commands.options import COMMANDS


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "probekit", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--max-new-tokens" in done.stdout
    assert "argparse" in imported
    assert not imported & {"numpy", "torch", "pandas", "tqdm"}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_a_function_with_the_same_options(name):
    assert set(inspect.signature(getattr(probekit, name)).parameters) == {item.name for item in fields(COMMANDS[name])}


def test_run_takes_every_stages_options():
    own = {item.name for item in fields(COMMANDS["run"])} | {"problems", "traces", "requests", "stores", "transfer"}
    own |= {"shard", "tokenizer"}  # its probe needs every shard, and it loads the model itself
    assert all(
        item.name in own for name in ("generate", "grade", "extract", "probe") for item in fields(COMMANDS[name])
    )


def test_an_unknown_keyword_is_an_error():
    with pytest.raises(TypeError, match="sample"):
        probekit.generate("builtin", model="m", out="t.jsonl", sample=3)


def test_info_prints_json_or_text(tmp_path, capsys):
    store = str(plant(tmp_path / "s.zarr"))
    assert main(["info", store, "--json"]) == 0
    described = json.loads(capsys.readouterr().out)
    assert (described["format_version"], described["model"], described["traces"]) == (1, "planted-w", 360)
    assert described["signals"]["mlp"] == {"layers": [0, 1, 2, 3], "pools": ["mean"]}
    assert main(["info", store]) == 0
    assert "mlp        layers 0-3; pools mean" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("grade absent.jsonl --out o.jsonl", "absent.jsonl"),
        ("grade t.jsonl --out o.jsonl", "no reference answers"),
        ("grade t.jsonl --out o.jsonl --answer-column gold", "gold"),
        ("grade t.jsonl --out t.jsonl --limit 1", "would lose traces"),
        ("grade t.jsonl --out t.jsonl/o.jsonl", "t.jsonl"),
        ("grade t.jsonl --out s3://bucket/o.jsonl", "Only stores can be at a URL"),
        ("extract absent.jsonl --model nobody/nothing", "absent.jsonl"),
        ("extract t.jsonl --model ./absent", "./absent does not exist"),
        ("extract t.jsonl --model .", "Cannot load the model"),
        ("info absent.zarr", "absent.zarr does not exist"),
        ("probe . --out o", "not a probekit store"),
        ("report .", "holds no results.json"),
        ("compare . --out o", "only one run"),
        ("run --model m --train t.jsonl --out o", "no reference answers"),
        ("run --model m --train builtin --test builtin --out o", "both --train and --test"),
    ],
)
def test_a_mistake_gives_one_paragraph_and_status_2(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "t.jsonl", [{"question": "q", "response": "r"}])
    assert main(arguments.split()) == 2
    printed = capsys.readouterr()
    message = printed.err.splitlines()[-1]
    assert (printed.out, message[:7], cause in message) == ("", "error: ", True)
    assert [path.name for path in tmp_path.iterdir()] == ["t.jsonl"]


def test_a_missing_extra_names_its_own_packages_and_this_python(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(import_module("probekit.commands.train"), "find_spec", lambda _: None)
    assert main(["train", "sft", "builtin", "--model", "any", "--out", str(tmp_path)]) == 2
    python, *words = shlex.split(capsys.readouterr().err.partition("Install them with: ")[2])
    assert (python, words[:3]) == (sys.executable, ["-m", "pip", "install"])
    assert {Requirement(word).name for word in words[3:]} == {"trl", "peft", "datasets", "transformers"}
