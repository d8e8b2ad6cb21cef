import inspect
import json
import shlex
import subprocess
import sys
from dataclasses import MISSING

import pytest
from packaging.requirements import Requirement
from support.planted import plant
from support.tiny import write_jsonl

import probekit
from probekit.api.command import COMMANDS
from probekit.cli.main import main


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "probekit", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--max-new-tokens" in done.stdout
    assert "argparse" in imported
    assert not imported & {"numpy", "torch", "pandas", "tqdm"}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_signature_agrees_with_the_options_that_check_it(name):
    """The two are written apart. A keyword with no option would be ignored, and the option's default is used."""
    parameters = inspect.signature(getattr(probekit, name)).parameters
    options = COMMANDS[name].options.flat_fields()
    unused = {"monitor": {"answer_column"}, "train": {"tokenizer"}}.get(name, set())
    assert parameters.keys() - {"dry_run"} == options.keys() - unused
    for key in options.keys() - unused:
        default, positional = options[key].default, options[key].metadata["positional"]
        assert parameters[key].default == (inspect.Parameter.empty if default is MISSING else default), key
        assert (parameters[key].kind != inspect.Parameter.KEYWORD_ONLY) == positional, key


def test_run_takes_every_stages_options():
    own = {*COMMANDS["run"].fields, "problems", "traces", "requests", "stores", "transfer"}
    own |= {"shard"}  # its probe needs every shard
    assert all(COMMANDS[name].fields.keys() <= own for name in ("generate", "grade", "extract", "probe"))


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
    monkeypatch.setattr("probekit.training.options.find_spec", lambda _: None)
    assert main(["train", "sft", "builtin", "--model", "any", "--out", str(tmp_path)]) == 2
    python, *words = shlex.split(capsys.readouterr().err.partition("Install them with: ")[2])
    assert (python, words[:3]) == (sys.executable, ["-m", "pip", "install"])
    assert {Requirement(word).name for word in words[3:]} == {"trl", "peft", "datasets", "transformers"}
