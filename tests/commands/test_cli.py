import ast
import inspect
import json
import shlex
import subprocess
import sys
from pathlib import Path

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


def declared(path):
    """Each function's last declaration in a file."""
    functions = (node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef))
    return {node.name: node for node in functions}


@pytest.mark.parametrize("name", COMMANDS)
def test_editors_are_shown_the_signature_that_a_call_is_checked_against(name):
    """If this fails after a change to the options, run `make stub`."""
    api = Path(probekit.__file__).parent / "api"
    node = (declared(api / "jobs.pyi") | declared(api / "files.py"))[name]
    shown = [(each, None, "POSITIONAL_OR_KEYWORD") for each in node.args.args]
    shown += [(*each, "KEYWORD_ONLY") for each in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)]
    signature = inspect.signature(getattr(probekit, name))
    assert [each.arg for each, _, _ in shown] == list(signature.parameters)
    assert ast.unparse(node.returns) == signature.return_annotation
    for (each, default, kind), real in zip(shown, signature.parameters.values(), strict=True):
        assert (ast.unparse(each.annotation), kind) == (real.annotation, real.kind.name)
        expected = ... if isinstance(real.default, Path) else real.default
        assert (ast.literal_eval(default) if default else real.empty) == expected, real.name


def test_run_takes_every_stages_options():
    own = {
        *COMMANDS["run"].fields,
        "problems",
        "traces",
        "requests",
        "response_column",
        "text_column",
        "stores",
        "transfer",
    }
    own |= {"shard"}  # its probe needs every shard
    own |= {"probe", "stop"}  # it trains the probe, and on whole traces
    assert all(COMMANDS[name].fields.keys() <= own for name in ("generate", "grade", "extract", "probe"))


def test_an_unknown_keyword_is_an_error():
    with pytest.raises(TypeError, match="sample"):
        probekit.generate("builtin", model="m", out="t.jsonl", sample=3)


def test_info_prints_json_or_text(tmp_path, capsys):
    store = str(plant(tmp_path / "s.zarr"))
    assert main(["info", store, "--json"]) == 0
    described = json.loads(capsys.readouterr().out)
    assert (described["format_version"], described["model"], described["traces"]) == (3, "planted-w", 360)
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
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".lock"] == ["t.jsonl"]


def test_a_missing_extra_names_its_own_packages_and_this_python(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("probekit.papers.training.options.find_spec", lambda _: None)
    assert main(["train", "sft", "builtin", "--model", "any", "--out", str(tmp_path)]) == 2
    python, *words = shlex.split(capsys.readouterr().err.partition("Install them with: ")[2])
    assert (python, words[:3]) == (sys.executable, ["-m", "pip", "install"])
    assert {Requirement(word).name for word in words[3:]} == {"trl", "peft", "datasets", "transformers"}
